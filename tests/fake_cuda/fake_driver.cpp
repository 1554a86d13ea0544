#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>

#include "generator/params.hpp"
#include "runtime/cuda/driver.hpp"
#include "tests/fake_cuda/executor.hpp"
#include "tests/fake_cuda/fake_cuda.hpp"

// NOLINTBEGIN(readability-identifier-naming, performance-no-int-to-ptr): the driver's own types.

struct CUctx_st {
  int device;
};
struct CUlib_st {
  std::string source;
};
struct CUkern_st {
  const CUlib_st* library;
  std::string entry_point;
  std::once_flag compiled{};
  fake_cuda::HostKernel host{};
  std::atomic<unsigned> most_shared_bytes = 48 << 10;
};
struct CUgraphNode_st {
  fake_cuda::LaunchRecord record;
  std::function<void()> run;  ///< Empty where nothing is executed.
  CUgraphNode after = nullptr;
};
struct CUgraphExec_st {
  std::vector<std::function<void()>> steps;
};
struct CUgraph_st {
  CUgraphExec_st captured;
  std::deque<CUgraphNode_st> added;
};
struct CUmemPoolHandle_st {
  int device;
};
struct CUstream_st {
  CUgraph capture = nullptr;
  bool global = false;
  int faults_before = 0;
};
struct CUevent_st {
  double microseconds = 0.0;
};

namespace fake_cuda {
namespace {

struct Machine {
  std::mutex mutex;
  std::deque<CUctx_st> contexts;
  std::deque<CUlib_st> libraries;
  std::deque<CUkern_st> kernels;
  std::atomic<int> global_captures = 0;
  std::atomic<bool> shut_down = false;
};

// Never destroyed: calls may come from static destructors, if only to be refused.
Machine& machine() {
  static Machine& instance = *new Machine;
  return instance;
}

// No destructor, which would run before the exit handlers that still launch.
thread_local std::array<CUcontext, 8> context_stack;
thread_local std::size_t contexts = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local double clock_microseconds = 0.0;

/// Calls that allocate, load or wait break a global capture, unless this thread is relaxed.
CUresult unsafe_call() {
  if (machine().global_captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
    return CUDA_SUCCESS;
  ++tally().broken_captures;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  if (contexts == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream != nullptr && stream->capture != nullptr) {
    stream->capture->captured.steps.push_back(std::move(work));
  } else {
    work();
  }
  return CUDA_SUCCESS;
}

template <class T, class Value>
CUresult give(T* out, Value value) {
  *out = value;
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* object) {
  delete object;
  return CUDA_SUCCESS;
}

bool fits(CUfunction function, unsigned blocks, unsigned block_size, unsigned shared_bytes) {
  return blocks != 0 && blocks <= 0x7fffffff && block_size <= 512 &&
         shared_bytes <= reinterpret_cast<CUkern_st*>(function)->most_shared_bytes;
}

/// A launch with copies of its arguments.
CUgraphNode_st prepare(CUfunction function, unsigned blocks, unsigned block_size,
                       unsigned shared_bytes, void** arguments) {
  CUkern_st& kernel = *reinterpret_cast<CUkernel>(function);
  const std::string& source = kernel.library->source;
  CUgraphNode_st node{{kernel.entry_point, current_device(), block_size, false}, {}};
  const std::size_t name = source.find(": ") + 2;
  node.record.kernel = source.substr(name, source.find('\n') - name);
  if (!kernel.entry_point.ends_with("_weight_gradient")) {
    const auto& params = *static_cast<const ropejit::kernel::Params*>(arguments[0]);
    node.record.tokens_ahead = params.sections[0].tokens_ahead;
    node.record.early_trigger = params.early_trigger != 0;
  } else {
    node.record.early_trigger =
        static_cast<const ropejit::kernel::WalkParams*>(arguments[0])->early_trigger != 0;
  }
  if (!script().execute) return node;

  std::call_once(kernel.compiled,
                 [&] { kernel.host = compile_for_host(source, kernel.entry_point); });
  std::vector<std::vector<char>> copies;
  for (unsigned i = 0; i < kernel.host.entry->argument_count; ++i) {
    const char* bytes = static_cast<const char*>(arguments[i]);
    copies.emplace_back(bytes, bytes + kernel.host.entry->argument_bytes[i]);
  }
  node.run = [&kernel, copies, blocks, block_size, shared_bytes]() mutable {
    std::vector<void*> pointers;
    pointers.reserve(copies.size());
    for (auto& copy : copies) pointers.push_back(copy.data());
    execute(kernel.host, blocks, block_size, shared_bytes, pointers.data());
  };
  return node;
}

/// Tells the script of a launch, and returns its work.
std::function<void()> announce(const CUgraphNode_st& node) {
  if (script().on_launch) script().on_launch(node.record);
  const double cost = script().cost(node.record);
  return [run = script().execute ? node.run : nullptr, cost] {
    if (run) run();
    clock_microseconds += cost;
  };
}

/// A real driver shuts down in an exit handler of its own, so objects that were made before it
/// started cannot call it from their destructors.
template <auto kFunction>
struct UntilShutdown;

template <class... Arguments, CUresult (*kFunction)(Arguments...)>
struct UntilShutdown<kFunction> {
  static CUresult call(Arguments... arguments) {
    if (!machine().shut_down) return kFunction(arguments...);
    std::fputs("the driver was called after it shut down\n", stderr);
    return CUDA_ERROR_DEINITIALIZED;
  }
};

// One function for each member of ropejit::Driver, under the member's name.
namespace api {

CUresult init(unsigned /*flags*/) {
  static std::once_flag once;
  std::call_once(once, [] { std::atexit([] { machine().shut_down = true; }); });
  ++tally().inits;
  return script().architectures.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult get_error_name(CUresult error, const char** name) {
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return give(name, "CUDA_ERROR_OUT_OF_MEMORY");
  return error == CUDA_ERROR_INVALID_IMAGE ? give(name, "CUDA_ERROR_INVALID_IMAGE")
                                           : CUDA_ERROR_INVALID_VALUE;
}

CUresult device_count(int* count) {
  return give(count, static_cast<int>(script().architectures.size()));
}
CUresult device_get(CUdevice* device, int ordinal) { return give(device, ordinal); }

CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int arch = script().architectures[device];
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 2);
  if (attribute == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) return give(value, script().l2_bytes);
  if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
    return give(value, script().memory_pools ? 1 : 0);
  if (attribute == CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)
    return give(value, script().reads_host_memory ? 1 : 0);
  return give(value,
              attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? arch / 10 : arch % 10);
}

CUresult device_name(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "Fake GPU %d", script().architectures[device]);
  return CUDA_SUCCESS;
}

CUresult retain_primary_context(CUcontext* context, CUdevice device) {
  const std::lock_guard lock(machine().mutex);
  return give(context, &machine().contexts.emplace_back(CUctx_st{device}));
}

CUresult current_context(CUcontext* context) {
  return give(context, contexts == 0 ? nullptr : context_stack[contexts - 1]);
}

CUresult current_device(CUdevice* device) {
  return contexts == 0 ? CUDA_ERROR_INVALID_CONTEXT
                       : give(device, context_stack[contexts - 1]->device);
}

CUresult push_context(CUcontext context) {
  context_stack.at(contexts++) = context;
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* context) {
  *context = context_stack[contexts - 1];
  --contexts;
  return CUDA_SUCCESS;
}

CUresult load_library(CUlibrary* library, const void* image, CUjit_option* /*options*/,
                      void** /*values*/, unsigned /*count*/, CUlibraryOption* /*more*/,
                      void** /*more_values*/, unsigned /*more_count*/) {
  const std::lock_guard lock(machine().mutex);
  const char* const text = static_cast<const char*>(image);
  char* source = nullptr;
  const long version = std::strtol(text, &source, 10);
  if (version == 0 || version / 1000 > script().driver_version / 1000)
    return CUDA_ERROR_INVALID_IMAGE;
  return give(library, &machine().libraries.emplace_back(CUlib_st{source + 1}));
}

CUresult library_kernel(CUkernel* kernel, CUlibrary library, const char* name) {
  if (library->source.find(std::string(name) + '(') == std::string::npos)
    return CUDA_ERROR_NOT_FOUND;
  const std::lock_guard lock(machine().mutex);
  CUkern_st& made = machine().kernels.emplace_back();
  made.library = library;
  made.entry_point = name;
  return give(kernel, &made);
}

CUresult kernel_function(CUfunction* function, CUkernel kernel) {
  return contexts == 0 ? CUDA_ERROR_INVALID_CONTEXT
                       : give(function, reinterpret_cast<CUfunction>(kernel));
}

CUresult set_function_attribute(CUfunction function, CUfunction_attribute /*attribute*/,
                                int bytes) {
  reinterpret_cast<CUkern_st*>(function)->most_shared_bytes = bytes;
  return CUDA_SUCCESS;
}

CUresult occupancy(int* blocks, CUfunction /*function*/, int /*block_size*/, size_t /*shared*/) {
  return give(blocks, 2);
}

CUresult launch(const CUlaunchConfig* config, CUfunction function, void** arguments,
                void** /*extra*/) {
  if (!fits(function, config->gridDimX, config->blockDimX, config->sharedMemBytes))
    return CUDA_ERROR_INVALID_VALUE;
  CUgraphNode_st node =
      prepare(function, config->gridDimX, config->blockDimX, config->sharedMemBytes, arguments);
  node.record.dependent = config->numAttrs > 0;
  return enqueue(config->hStream, announce(node));
}

CUresult is_capturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, stream != nullptr && stream->capture != nullptr
                          ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                          : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult exchange_capture_mode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult create_stream(CUstream* stream, unsigned /*flags*/) {
  return give(stream, new CUstream_st);
}
CUresult destroy_stream(CUstream stream) { return destroy(stream); }

CUresult synchronize(CUstream stream) {
  ++tally().synchronisations;
  if (stream == nullptr || stream->capture == nullptr) return unsafe_call();
  ++tally().broken_captures;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode) {
  *stream = {new CUgraph_st, mode == CU_STREAM_CAPTURE_MODE_GLOBAL, tally().broken_captures};
  ++tally().captures;
  if (stream->global) ++machine().global_captures;
  return CUDA_SUCCESS;
}

CUresult end_capture(CUstream stream, CUgraph* graph) {
  if (stream->global) --machine().global_captures;
  *graph = std::exchange(stream->capture, nullptr);
  if (stream->faults_before == tally().broken_captures) return CUDA_SUCCESS;
  delete std::exchange(*graph, nullptr);
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult create_graph(CUgraph* graph, unsigned /*flags*/) { return give(graph, new CUgraph_st); }

CUresult add_kernel_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                         const CUDA_KERNEL_NODE_PARAMS* p) {
  if (count > 1 || !fits(p->func, p->gridDimX, p->blockDimX, p->sharedMemBytes))
    return CUDA_ERROR_INVALID_VALUE;
  *node = &graph->added.emplace_back(
      prepare(p->func, p->gridDimX, p->blockDimX, p->sharedMemBytes, p->kernelParams));
  return give(&(*node)->after, count == 0 ? nullptr : *after);
}

CUresult add_edges(CUgraph /*graph*/, const CUgraphNode* from, const CUgraphNode* to,
                   const CUgraphEdgeData* edge, size_t count) {
  if (count != 1 || (*to)->after != nullptr) return CUDA_ERROR_INVALID_VALUE;
  (*to)->record.dependent = edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC &&
                            edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
  return give(&(*to)->after, *from);
}

/// Added nodes have to form one chain.
CUresult instantiate_graph(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  CUgraphExec_st made = graph->captured;
  CUgraphNode last = nullptr;
  for (CUgraphNode_st& node : graph->added) {
    if (node.after != std::exchange(last, &node)) return CUDA_ERROR_INVALID_VALUE;
    made.steps.push_back(announce(node));
  }
  return give(executable, new CUgraphExec_st(std::move(made)));
}

CUresult launch_graph(CUgraphExec graph, CUstream /*stream*/) {
  for (const auto& step : graph->steps) step();
  return CUDA_SUCCESS;
}

CUresult destroy_graph(CUgraph graph) { return destroy(graph); }
CUresult destroy_executable_graph(CUgraphExec graph) { return destroy(graph); }
CUresult create_event(CUevent* event, unsigned /*flags*/) { return give(event, new CUevent_st); }
CUresult record_event(CUevent event, CUstream /*stream*/) {
  return give(&event->microseconds, clock_microseconds);
}
CUresult destroy_event(CUevent event) { return destroy(event); }

CUresult elapsed_time(float* milliseconds, CUevent start, CUevent end) {
  return give(milliseconds, static_cast<float>((end->microseconds - start->microseconds) / 1000.0));
}

CUresult allocate(CUdeviceptr* address, size_t bytes) {
  if (const CUresult result = unsafe_call(); result != CUDA_SUCCESS) return result;
  void* memory = nullptr;  // Exactly as long as asked for, so that ASan sees any overrun.
  if (script().out_of_memory || posix_memalign(&memory, 256, bytes) != 0)
    return CUDA_ERROR_OUT_OF_MEMORY;
  ++tally().allocations;
  ++tally().live_allocations;
  return give(address, reinterpret_cast<CUdeviceptr>(memory));
}

CUresult free(CUdeviceptr address) {
  --tally().live_allocations;
  std::free(reinterpret_cast<void*>(address));
  return unsafe_call();
}

CUresult create_pool(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (!script().memory_pools) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = unsafe_call(); result != CUDA_SUCCESS) return result;
  ++tally().live_pools;
  return give(pool, new CUmemPoolHandle_st{properties->location.id});
}

CUresult destroy_pool(CUmemoryPool pool) {
  --tally().live_pools;
  delete pool;
  return unsafe_call();
}

CUresult allocate_from_pool(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                            CUstream /*stream*/) {
  return pool->device == fake_cuda::current_device() ? allocate(address, bytes)
                                                     : CUDA_ERROR_INVALID_VALUE;
}

CUresult free_to_pool(CUdeviceptr address, CUstream /*stream*/) { return free(address); }

CUresult pointer_attribute(void* value, CUpointer_attribute /*attribute*/, CUdeviceptr address) {
  if (reinterpret_cast<void*>(address) == script().unknown_address) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<unsigned*>(value), CU_MEMORYTYPE_DEVICE);
}

CUresult fill(CUdeviceptr target, unsigned char byte, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] {
    if (script().execute) std::memset(reinterpret_cast<void*>(target), byte, bytes);
  });
}

CUresult copy(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] {
    if (script().execute)
      std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes);
    clock_microseconds += 10.0;
  });
}

}  // namespace api
}  // namespace

Script& script() {
  static Script& instance = *[] {
    const char* execute = std::getenv("FAKE_CUDA_EXECUTE");
    return new Script{.execute = execute == nullptr || std::string_view(execute) != "0"};
  }();
  return instance;
}

Tally& tally() {
  static Tally instance;
  return instance;
}

int current_device() { return contexts == 0 ? -1 : context_stack[contexts - 1]->device; }

}  // namespace fake_cuda

CUresult cuDriverGetVersion(int* driverVersion) {
  return fake_cuda::give(driverVersion, fake_cuda::script().driver_version);
}

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*symbolStatus*/) {
  // The assignment checks each function against the typedef of the version that it is asked for at.
#define OFFER(member, name, version)                                   \
  if (std::string_view(symbol) == #name && cudaVersion == (version)) { \
    const PFN_##name##_v##version function =                           \
        fake_cuda::UntilShutdown<fake_cuda::api::member>::call;        \
    return fake_cuda::give(pfn, reinterpret_cast<void*>(function));    \
  }
  if (cudaVersion > fake_cuda::script().driver_version) return CUDA_ERROR_INVALID_VALUE;
  ROPEJIT_DRIVER_FUNCTIONS(OFFER)
#undef OFFER
  return CUDA_ERROR_NOT_FOUND;
}

// NOLINTEND(readability-identifier-naming, performance-no-int-to-ptr)
