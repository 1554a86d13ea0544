/* Decode steps of one attention layer, each a single call: RMSNorm and RoPE on q and k, with q in
 * place, and k and v written to a paged cache. It runs on the host, or with -DON_GPU as a CUDA
 * graph that is captured once and replayed for each step. */

#include <math.h>
#include <ropejit/ropejit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef ON_GPU
#include <cuda_runtime_api.h>
#endif

enum { Q_HEADS = 8, KV_HEADS = 2, HEAD_DIM = 128, PAGES = 4, PAGE_ROWS = 16 };

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "decode: %s\n", otherwise);
  exit(1);
}

static void check(int32_t status) { require(status == ROPEJIT_OK, ropejit_last_error()); }

#ifdef ON_GPU
static void check_cuda(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}
#endif

static void copy(void* to, const void* from, size_t bytes) {
#ifdef ON_GPU
  check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#else
  memcpy(to, from, bytes);
#endif
}

/* A dense tensor, whose values are not set. */
static DLTensor new_tensor(uint8_t code, uint8_t bits, int ndim, int64_t* shape) {
  DLTensor tensor = {.ndim = ndim, .dtype = {code, bits, 1}, .shape = shape};
  size_t bytes = bits / 8;
  for (int dim = 0; dim < ndim; ++dim) bytes *= (size_t)shape[dim];
#ifdef ON_GPU
  tensor.device.device_type = kDLCUDA;
  check_cuda(cudaMalloc(&tensor.data, bytes));
#else
  tensor.device.device_type = kDLCPU;
  tensor.data = malloc(bytes);
  require(tensor.data != NULL, "out of memory");
#endif
  return tensor;
}

static void fill(DLTensor tensor, int count, float value) {
  float values[Q_HEADS * HEAD_DIM];
  for (int i = 0; i < count; ++i) values[i] = value;
  copy(tensor.data, values, (size_t)count * sizeof value);
}

static float element(DLTensor tensor, int64_t index) {
  float value;
  copy(&value, (const float*)tensor.data + index, sizeof value);
  return value;
}

/* Names are looked up here, once, and not in each call. */
static RopejitOption option(const char* name, RopejitValue value) {
  const int32_t key = ropejit_key(name);
  require(key >= 0, ropejit_last_error());
  return (RopejitOption){key, value};
}

#define INTEGER(x) ((RopejitValue){.kind = ROPEJIT_INTEGER, .integer = (x)})
#define TEXT(x) ((RopejitValue){.kind = ROPEJIT_TEXT, .text = (x)})
#define TENSOR(x) ((RopejitValue){.kind = ROPEJIT_TENSOR, .tensor = &(x)})
#define LIST(x) \
  ((RopejitValue){.kind = ROPEJIT_LIST, .items = (x), .length = sizeof(x) / sizeof *(x)})

int main(void) {
  int64_t q_shape[] = {1, Q_HEADS, HEAD_DIM}, kv_shape[] = {1, KV_HEADS, HEAD_DIM};
  int64_t cache_shape[] = {PAGES, PAGE_ROWS, KV_HEADS, HEAD_DIM};
  int64_t tokens = 1, channels = HEAD_DIM, pairs = HEAD_DIM / 2;
  const DLTensor q = new_tensor(kDLFloat, 32, 3, q_shape);
  const DLTensor k = new_tensor(kDLFloat, 32, 3, kv_shape);
  const DLTensor v = new_tensor(kDLFloat, 32, 3, kv_shape);
  const DLTensor k_cache = new_tensor(kDLFloat, 32, 4, cache_shape);
  const DLTensor v_cache = new_tensor(kDLFloat, 32, 4, cache_shape);
  const DLTensor positions = new_tensor(kDLInt, 64, 1, &tokens);
  const DLTensor slots = new_tensor(kDLInt, 64, 1, &tokens);
  const DLTensor weight = new_tensor(kDLFloat, 32, 1, &channels);
  const DLTensor frequencies = new_tensor(kDLFloat, 64, 1, &pairs);
  fill(weight, HEAD_DIM, 0.5F);
  double radians[HEAD_DIM / 2];
  for (int pair = 0; pair < pairs; ++pair) radians[pair] = pow(1e6, -2.0 * pair / HEAD_DIM);
  copy(frequencies.data, radians, sizeof radians);

  const DLTensor tensors[] = {q, k, v};
  const DLTensor outputs[] = {q, k_cache, v_cache};
  const RopejitValue rotate[] = {INTEGER(1), INTEGER(1), INTEGER(0)};
  const RopejitValue to_slots[] = {INTEGER(0), INTEGER(1), INTEGER(1)};
  const RopejitOption options[] = {option("frequencies", TENSOR(frequencies)),
                                   option("positions", TENSOR(positions)),
                                   option("norm", TEXT("per_head")),
                                   option("norm_weight", TENSOR(weight)),
                                   option("rotate", LIST(rotate)),
                                   option("slots", TENSOR(slots)),
                                   option("to_slots", LIST(to_slots))};
  const RopejitCall call = {tensors, outputs, 3, options, sizeof options / sizeof *options};

  RopejitRuntime* runtime = NULL;
  check(ropejit_create(NULL, &runtime));
#ifdef ON_GPU
  cudaStream_t stream = NULL;
  cudaGraph_t graph = NULL;
  cudaGraphExec_t step = NULL;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(ropejit_apply(runtime, &call, stream));
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&step, graph, 0));
#endif

  for (int token = 0; token < 3; ++token) {
    /* These stand for the projections and the scheduler. */
    fill(q, Q_HEADS * HEAD_DIM, -3.0F);
    fill(k, KV_HEADS * HEAD_DIM, 4.0F);
    fill(v, KV_HEADS * HEAD_DIM, (float)token + 1.0F);
    const int64_t position = 100 + token, slot = 2 * PAGE_ROWS - 1 + token;
    copy(positions.data, &position, sizeof position);
    copy(slots.data, &slot, sizeof slot);
#ifdef ON_GPU
    check_cuda(cudaGraphLaunch(step, stream));
    check_cuda(cudaStreamSynchronize(stream));
#else
    check(ropejit_apply(runtime, &call, NULL));
#endif
    const int64_t row = slot * KV_HEADS * HEAD_DIM;
    printf("position %d: q %.4f, cached k %.4f, cached v %.4f\n", (int)position, element(q, 0),
           element(k_cache, row), element(v_cache, row));
  }

  const char* kernel = NULL;
  check(ropejit_kernel_name(&call, NULL, &kernel));
  printf("to ship it: rope-jit precompile --kernel %s\n", kernel);
  ropejit_destroy(runtime);
  return 0;
}
