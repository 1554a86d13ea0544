#pragma once

// What a kernel that was compiled for the CPU and the executor know of each other. No header is
// included, as in generated source.

struct ExecutorThread {
  unsigned thread, block, block_size;
  float* shared;
  float (*shuffle_xor)(float value, unsigned distance);
  void (*barrier)();
};

struct ExecutorKernel {
  /// Runs one CUDA thread.
  void (*run)(ExecutorThread* thread, void** arguments);
  unsigned argument_count;
  unsigned argument_bytes[3];
};
