// The host time of a warm decode step through ropejit.h, beside the same step through C++. The
// target is under 2 us more. It needs a GPU:
//
//   nvcc -O2 -std=c++20 bench/c_call.cpp -I$prefix/include -L$prefix/lib -lropejit -o c_call
//   LD_LIBRARY_PATH=$prefix/lib ./c_call

#include <cuda_runtime_api.h>
#include <ropejit/ropejit.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ropejit/ropejit.hpp>
#include <stdexcept>
#include <vector>

namespace {

using namespace ropejit;

constexpr int kCalls = 200;  // Fewer than fill the stream's queue.
constexpr int kRounds = 101;
constexpr double kTargetMicroseconds = 2.0;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// Zeros on the GPU, as both interfaces see them.
struct Zeros {
  Zeros(DType dtype, DLDataType type, const Extents& shape) : cpp{nullptr, dtype, shape} {
    std::size_t bytes = type.bits / 8;
    for (const std::int64_t size : shape) bytes *= size;
    check(cudaMalloc(&cpp.data, bytes));
    check(cudaMemset(cpp.data, 0, bytes));
    c = {cpp.data, {kDLCUDA, 0}, static_cast<int>(shape.size()), type, cpp.shape.begin()};
  }
  explicit Zeros(const Extents& shape) : Zeros(DType::bf16, {kDLBfloat, 16, 1}, shape) {}
  Zeros(const Zeros&) = delete;

  [[nodiscard]] RopejitValue value() const { return {.kind = ROPEJIT_TENSOR, .tensor = &c}; }

  Tensor cpp;
  DLTensor c{};
};

template <class Step>
double microseconds(const Step& step) {
  check(cudaDeviceSynchronize());
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) step();
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count() / kCalls;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main() try {
  const Zeros q({1, 32, 128}), k({1, 8, 128}), v({1, 8, 128}), weight({128});
  const Zeros k_cache({4, 16, 8, 128}), v_cache({4, 16, 8, 128}), table({4096, 128});
  const Zeros index(DType::int64, {kDLInt, 64, 1}, {1});

  Runtime runtime;
  const Call call{
      .tensors =
          {{.input = q.cpp, .output = q.cpp, .norm_weight = weight.cpp},
           {.input = k.cpp, .output = k_cache.cpp, .norm_weight = weight.cpp, .to_slots = true},
           {.input = v.cpp, .output = v_cache.cpp, .rotate = false, .to_slots = true}},
      .coefficients = packed_table(table.cpp),
      .positions = Ids{index.cpp},
      .norm = {NormScope::per_head},
      .slots = index.cpp};

  RopejitRuntime* c_runtime = nullptr;
  const RopejitValue no{.kind = ROPEJIT_INTEGER}, yes{.kind = ROPEJIT_INTEGER, .integer = 1};
  const RopejitValue rotate[]{yes, yes, no}, to_slots[]{no, yes, yes};
  const RopejitOption options[]{
      {ropejit_key("table"), table.value()},
      {ropejit_key("positions"), index.value()},
      {ropejit_key("slots"), index.value()},
      {ropejit_key("norm"), {.kind = ROPEJIT_TEXT, .text = "per_head"}},
      {ropejit_key("norm_weight"), weight.value()},
      {ropejit_key("rotate"), {.kind = ROPEJIT_LIST, .items = rotate, .length = 3}},
      {ropejit_key("to_slots"), {.kind = ROPEJIT_LIST, .items = to_slots, .length = 3}}};
  const DLTensor tensors[]{q.c, k.c, v.c}, outputs[]{q.c, k_cache.c, v_cache.c};
  const RopejitCall c_call{tensors, outputs, 3, options, std::size(options)};
  if (ropejit_create(nullptr, &c_runtime) != ROPEJIT_OK)
    throw std::runtime_error(ropejit_last_error());

  std::vector<double> from_cpp, from_c;
  for (int round = 0; round < kRounds; ++round) {
    from_cpp.push_back(microseconds([&] { runtime.apply(call); }));
    from_c.push_back(microseconds([&] {
      if (ropejit_apply(c_runtime, &c_call, nullptr) != ROPEJIT_OK)
        throw std::runtime_error(ropejit_last_error());
    }));
  }
  const double more = median(from_c) - median(from_cpp);
  std::printf("C++ %.2f us, C %.2f us: %.2f us more, target %s\n", median(from_cpp), median(from_c),
              more, more < kTargetMicroseconds ? "met" : "missed");
  ropejit_destroy(c_runtime);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
