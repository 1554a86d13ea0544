/* Everything that rope-jit offers to C, and to the languages that call C.
 *
 * A function that returns an int32_t status gives ROPEJIT_OK or the kind of its failure, and then
 * ropejit_last_error has the message. None keeps a pointer to its arguments, and none throws. */
#ifndef ROPEJIT_H
#define ROPEJIT_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum RopejitStatus {
  ROPEJIT_OK = 0,
  ROPEJIT_INVALID_ARGUMENT = 1, /* A value, shape or device is wrong. Nothing was written. */
  ROPEJIT_INVALID_TYPE = 2,     /* A dtype or a value's kind is wrong. Nothing was written. */
  ROPEJIT_UNSUPPORTED = 3,
  ROPEJIT_UNAVAILABLE = 4, /* The driver, a GPU or NVRTC is missing or does not fit. */
  ROPEJIT_NOT_CACHED = 5,  /* A kernel is in no cache, and compiling is switched off. */
  ROPEJIT_COMPILE_FAILED = 6,
  ROPEJIT_DRIVER_FAILED = 7,
  ROPEJIT_IO_FAILED = 8,
  ROPEJIT_FAILED = 9 /* Anything else, such as a lack of memory. */
};

enum RopejitKind {
  ROPEJIT_NONE = 0,    /* As Python's None: not given. */
  ROPEJIT_INTEGER = 1, /* Also a switch, as 0 or 1. */
  ROPEJIT_REAL = 2,
  ROPEJIT_TEXT = 3,
  ROPEJIT_TENSOR = 4,
  ROPEJIT_LIST = 5
};

/* The value of an option. Only the members that `kind` names are read. */
typedef struct RopejitValue {
  int32_t kind;
  int64_t integer;
  double real;
  const char* text;
  const DLTensor* tensor;
  const struct RopejitValue* items; /* A list has `length` of them. */
  size_t length;
} RopejitValue;

typedef struct RopejitOption {
  int32_t key; /* From ropejit_key. Of a key that is repeated, the last value counts. */
  RopejitValue value;
} RopejitOption;

/* What rope_jit.apply(*tensors, out=outputs, **options) is to Python. Tensors are on a CUDA device
 * or on the CPU, and null strides mean a dense one. */
typedef struct RopejitCall {
  const DLTensor* tensors;
  const DLTensor* outputs; /* One for each tensor: the same view for a call in place. */
  size_t count;
  const RopejitOption* options;
  size_t option_count;
} RopejitCall;

typedef struct RopejitGradients {
  const DLTensor* outputs; /* Given: the gradient of each output. */
  const DLTensor* inputs;  /* Written: that of each of the call's tensors. */
  /* Optional, written: a list with a tensor or nothing for each tensor, or each part of a fused
   * one. They need `workspace`: dense fp32 of ropejit_workspace_size elements, 16-byte aligned. */
  RopejitValue norm_weight;
  RopejitValue norm_bias;
  const DLTensor* workspace;
} RopejitGradients;

/* Compiles, caches, tunes and launches kernels. Any number of threads may share one. */
typedef struct RopejitRuntime RopejitRuntime;

/* Takes its settings from the ROPE_JIT_* variables. A `cache_dir` that is not null wins. */
int32_t ropejit_create(const char* cache_dir, RopejitRuntime** runtime);
void ropejit_destroy(RopejitRuntime* runtime);

/* The key of a keyword of rope_jit.apply or Rope.shift, or -1 with an error. It holds for this
 * process. */
int32_t ropejit_key(const char* name);

/* Queues the call on `stream`, a CUstream or cudaStream_t that may be null or capturing. Tensors on
 * the CPU are computed before it returns. */
int32_t ropejit_apply(RopejitRuntime* runtime, const RopejitCall* call, void* stream);

/* The same for the backward. The outputs of `forward` are not read, and may be null. */
int32_t ropejit_backward(RopejitRuntime* runtime, const RopejitCall* forward,
                         const RopejitGradients* gradients, void* stream);

/* Moves cached keys by the option "by", as Rope.shift does, with "frequencies" and the other
 * options with which they were written. The call's tensors are the keys of any number of layers,
 * and null outputs mean in place. `workspace` is as for gradients, and may be null where its size
 * is 0. */
int32_t ropejit_shift(RopejitRuntime* runtime, const RopejitCall* call, const DLTensor* workspace,
                      void* stream);

/* The workspace of a call's backward, or of a shift if the call has the option "by". */
int32_t ropejit_workspace_size(const RopejitCall* call, size_t* elements);

/* The kernel that a call or a shift needs on a GPU, or with `gradients` that a backward needs. It
 * needs no GPU. The name lasts until this thread asks for another. */
int32_t ropejit_kernel_name(const RopejitCall* call, const RopejitGradients* gradients,
                            const char** name);

/* Compiles that kernel for an architecture (90 for sm_90) into the runtime's cache, with no GPU. */
int32_t ropejit_precompile(RopejitRuntime* runtime, const char* kernel, int32_t arch);

/* The message of this thread's last failure, which lasts until its next one; empty before any. */
const char* ropejit_last_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
