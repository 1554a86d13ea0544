// Rotates a small video chunk in place, with Wan's split and no table. The tensors are on the host,
// so this runs anywhere; for a GPU, pass device pointers, their device and a stream.

#include <cstdio>
#include <ropejit/ropejit.hpp>
#include <vector>

int main() try {
  const ropejit::RopeDescription wan = ropejit::describe_rope(
      {.pairing = ropejit::Pairing::interleaved, .head_dim = 128, .split = {22, 21, 21}});
  std::vector<double> ladder = ropejit::pair_frequencies(wan).radians_per_position;

  std::vector<float> memory(std::size_t{3} * 4 * 5 * 2 * 128);
  memory[0] = 1.0F;
  const ropejit::Tensor q{.data = memory.data(),
                          .dtype = ropejit::DType::fp32,
                          .shape = {1, 60, 2, 128},
                          .device = ropejit::kHost};
  const ropejit::Tensor frequencies{.data = ladder.data(),
                                    .dtype = ropejit::DType::fp64,
                                    .shape = {64},
                                    .device = ropejit::kHost};

  ropejit::Runtime runtime;
  runtime.apply({.tensors = {{q, q}},
                 .coefficients = ropejit::frequencies(frequencies),
                 .positions = ropejit::Grid{.sizes = {3, 4, 5}, .origin = {18, 0, 0}},
                 .split = wan.split,
                 .pairing = wan.pairing});
  std::printf("(1, 0) at frame 18 becomes (%.4f, %.4f)\n", memory[0], memory[1]);
} catch (const ropejit::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
