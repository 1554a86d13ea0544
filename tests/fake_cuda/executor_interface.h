#pragma once

// What a kernel that was compiled for the CPU and the executor know of each other. No header is
// included, as in generated source.

struct ExecutorThread {
  unsigned thread, block, block_size, blocks;
  float* shared;
  /// The value of lane `source`. All lanes must give the same `step`.
  float (*shuffle)(float value, unsigned source, int step);
  void (*barrier)();
  /// Does not return.
  void (*fail)(const char* message, const char* function);
};

struct ExecutorKernel {
  /// Runs one CUDA thread.
  void (*run)(ExecutorThread* thread, void** arguments);
  unsigned argument_count;
  unsigned argument_bytes[3];
};
