// The wall time of warm calls through ropejit.h, beside the same calls through C++, feature by
// feature. The host bounds the small ones, for which the target is under 2 us more. It needs a GPU:
//
//   nvcc -O2 -std=c++20 bench/c_call.cpp -I$prefix/include -L$prefix/lib -lropejit -o c_call
//   LD_LIBRARY_PATH=$prefix/lib ./c_call

#include <cuda_runtime_api.h>
#include <ropejit/ropejit.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <ropejit/ropejit.hpp>
#include <stdexcept>
#include <vector>

namespace {

using namespace ropejit;

constexpr int kCalls = 200;  // Fewer than fill the stream's queue.
constexpr int kRounds = 101;
constexpr std::int64_t kFewTokens = 8, kManyTokens = 8192;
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

/// With `waits`, until the GPU has ended too.
template <class Step>
double microseconds(bool waits, const Step& step) {
  check(cudaDeviceSynchronize());
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) step();
  if (waits) check(cudaDeviceSynchronize());
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count() / kCalls;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Each has all that those before it have.
enum Feature : std::uint8_t { kIds, kCache, kNorm, kFp8 };
constexpr std::array kFeatureNames{"ids", "cache", "step", "step-fp8"};

/// Returns whether the target is met.
bool compare(Runtime& runtime, RopejitRuntime* c_runtime, Feature feature, std::int64_t tokens) {
  const Zeros q({tokens, 32, 128}), k({tokens, 8, 128}), v({tokens, 8, 128}), weight({128});
  const Zeros table(DType::fp32, {kDLFloat, 32, 1}, {tokens, 128});
  const Zeros index(DType::int64, {kDLInt, 64, 1}, {tokens});
  std::vector<std::int64_t> counting(tokens);
  std::iota(counting.begin(), counting.end(), 0);
  check(cudaMemcpy(index.cpp.data, counting.data(), 8 * tokens, cudaMemcpyHostToDevice));
  const auto new_cache = [&] {
    const Extents shape{tokens / 8, 8, 8, 128};
    return feature == kFp8 ? Zeros(DType::fp8_e4m3, {kDLFloat8_e4m3fn, 8, 1}, shape) : Zeros(shape);
  };
  const Zeros k_cache = new_cache(), v_cache = new_cache();

  Call call{.tensors = {{.input = q.cpp, .output = q.cpp}, {.input = k.cpp, .output = k.cpp}},
            .coefficients = packed_table(table.cpp),
            .positions = Ids{index.cpp}};
  std::vector<DLTensor> inputs{q.c, k.c}, outputs = inputs;
  std::vector<RopejitOption> options{{ropejit_key("table"), table.value()},
                                     {ropejit_key("positions"), index.value()}};
  const RopejitValue no{.kind = ROPEJIT_INTEGER}, yes{.kind = ROPEJIT_INTEGER, .integer = 1};
  const RopejitValue rotate[]{yes, yes, no}, to_slots[]{no, yes, yes};
  if (feature >= kCache) {
    call.tensors[1] = {.input = k.cpp, .output = k_cache.cpp, .to_slots = true};
    call.tensors.push_back(
        {.input = v.cpp, .output = v_cache.cpp, .rotate = false, .to_slots = true});
    call.slots = index.cpp;
    inputs = {q.c, k.c, v.c};
    outputs = {q.c, k_cache.c, v_cache.c};
    options.insert(
        options.end(),
        {{ropejit_key("slots"), index.value()},
         {ropejit_key("rotate"), {.kind = ROPEJIT_LIST, .items = rotate, .length = 3}},
         {ropejit_key("to_slots"), {.kind = ROPEJIT_LIST, .items = to_slots, .length = 3}}});
  }
  if (feature >= kNorm) {
    call.tensors[0].norm_weight = call.tensors[1].norm_weight = weight.cpp;
    call.norm = {NormScope::per_head};
    options.insert(options.end(),
                   {{ropejit_key("norm"), {.kind = ROPEJIT_TEXT, .text = "per_head"}},
                    {ropejit_key("norm_weight"), weight.value()}});
  }
  const RopejitCall c_call{inputs.data(), outputs.data(), inputs.size(), options.data(),
                           options.size()};

  std::vector<double> from_cpp, from_c;
  for (int round = 0; round < (tokens == kFewTokens ? kRounds : 5); ++round) {
    const bool waits = tokens != kFewTokens;
    from_cpp.push_back(microseconds(waits, [&] { runtime.apply(call); }));
    from_c.push_back(microseconds(waits, [&] {
      if (ropejit_apply(c_runtime, &c_call, nullptr) != ROPEJIT_OK)
        throw std::runtime_error(ropejit_last_error());
    }));
  }
  const bool met = median(from_c) - median(from_cpp) < kTargetMicroseconds;
  std::printf("%-8s %4d tokens: C++ %.2f us, C %.2f us, target %s\n", kFeatureNames[feature],
              static_cast<int>(tokens), median(from_cpp), median(from_c), met ? "met" : "missed");
  return met;
}

}  // namespace

int main() try {
  Runtime runtime;
  RopejitRuntime* c_runtime = nullptr;
  if (ropejit_create(nullptr, &c_runtime) != ROPEJIT_OK)
    throw std::runtime_error(ropejit_last_error());
  bool met = true;
  for (const Feature feature : {kIds, kCache, kNorm, kFp8}) {
    for (const std::int64_t tokens : {kFewTokens, kManyTokens})
      met &= compare(runtime, c_runtime, feature, tokens);
  }
  ropejit_destroy(c_runtime);
  return met ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
