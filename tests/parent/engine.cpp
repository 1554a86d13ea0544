// Uses every public header as C++17, under the host's compiler and under nvcc.

#include <ropejit/ropejit.h>

#include <cstdio>
#include <ropejit/ropejit.hpp>

static_assert(__cplusplus == 201703L);

int main() try {
  float pair[] = {1.0F, 0.0F};
  double frequency = 1.0;
  const ropejit::Tensor x{pair, ropejit::DType::fp32, {1, 1, 2}, {}, ropejit::kHost};
  ropejit::Call call;
  call.tensors.push_back({x, x});
  call.coefficients =
      ropejit::frequencies({&frequency, ropejit::DType::fp64, {1}, {}, ropejit::kHost});
  call.positions = ropejit::Linear{18};
  ropejit::Runtime().apply(call);
  std::printf("(%.4f, %.4f)\n", pair[0], pair[1]);
  return ropejit_key("norm") < 0 ? 1 : 0;
} catch (const ropejit::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
