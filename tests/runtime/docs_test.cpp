#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "ropejit/ropejit.hpp"

namespace {

TEST(Docs, CppFragmentsRun) {
  std::deque<std::vector<double>> memory;
  const auto zeros = [&] { return static_cast<void*>(memory.emplace_back(1 << 17).data()); };
  void *q_data = zeros(), *k_data = zeros(), *q_out_data = zeros(), *freqs_data = zeros();
  void *weight_data = zeros(), *workspace_data = zeros(), *weight_gradient_data = zeros();
  const int device = ropejit::kHost;
  ropejit::Stream stream = nullptr;

#include "cpp_fragments.inc"

  EXPECT_EQ(runtime.statistics().host_calls, 2);
}

}  // namespace
