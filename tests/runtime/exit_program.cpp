// A global runtime, one launch, and one more from an exit handler. The runtime outlives the driver,
// and the program must end silently with 0.

#include <array>
#include <cstdlib>

#include "ropejit/runtime.hpp"
#include "runtime/cuda/driver.hpp"

namespace {

ropejit::Runtime runtime;
std::array<float, 2> probe{1.0F, 0.0F};
double frequency = 1.0;

void rotate() {
  const ropejit::Tensor x{probe.data(), ropejit::DType::fp32, {1, 1, 2}};
  runtime.apply({.tensors = {{x, x}},
                 .coefficients = ropejit::frequencies({&frequency, ropejit::DType::fp64, {1}}),
                 .positions = ropejit::Linear{1}});
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): one that escapes fails the test.
  const ropejit::Driver started(ropejit::kDriverLibrary);  // As a framework would have done.
  std::atexit(rotate);
  rotate();
  return probe[1] > 0.84F && probe[1] < 0.85F ? 0 : 1;
}
