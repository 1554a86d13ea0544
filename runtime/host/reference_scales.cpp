#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <span>

#include "base/dtype.hpp"
#include "runtime/host/reference.hpp"
#include "runtime/host/scalar.hpp"

// The scales of `Reference`, given and dynamic.

namespace ropejit {
namespace {

/// An infinity counts as infinitely large, and so does a NaN that `dtype` cannot store.
void raise_to(Exact& largest, const Exact& x, DType dtype) {
  if (!std::isfinite(static_cast<float>(x.value))) {
    if (!std::isnan(x.value) || dtype == DType::int8)
      largest.value = std::numeric_limits<double>::infinity();
    return;
  }
  largest.value = std::max(largest.value, std::abs(x.value));
  if (std::isfinite(x.slack)) largest.slack = std::max(largest.slack, x.slack);
}

double dynamic_scale(double largest, DType dtype, const DynamicScaling& scaling) {
  if (std::isinf(largest)) return std::numeric_limits<double>::quiet_NaN();
  const double scale = static_cast<float>(std::max(largest / largest_of(dtype), scaling.floor));
  return scaling.power_of_two ? std::exp2(std::ceil(std::log2(scale))) : scale;
}

}  // namespace

void store_least_scales(const Problem& problem, const Task& task) {
  const View& found = task.found;
  for (std::int64_t i = 0; i < found.batch * found.heads; ++i) {
    store_real(found.head(i / found.heads, 0, i % found.heads), DType::fp32,
               dynamic_scale(0.0, task.output.dtype, problem.scaling));
  }
}

double Reference::input_scale(std::int64_t head, std::int64_t channel) const {
  const View& scales = task_.input_scales;
  if (scales.heads == 0) return 1.0;
  const std::int64_t block = channel * task_.spec.scale_blocks / head_dim_;
  return load_real(source_in(scales, head) + block * scales.channel_stride, DType::fp32);
}

void Reference::measure(std::vector<Exact>& largest) const {
  const std::size_t block = head_dim_ / task_.spec.scale_blocks;
  for (std::size_t i = 0; i < row_.size(); ++i)
    raise_to(largest[i / block], row_[i], task_.output.dtype);
}

void Reference::measure_sequence(std::int64_t sample) {
  std::vector<Exact> largest(heads_);
  for (std::int64_t token = 0; token < task_.input.tokens; ++token) {
    transform(sample, token);
    measure(largest);
  }
  const std::int64_t members = heads_ / task_.found.heads;
  for (std::int64_t first = 0; first < heads_; first += members) {
    const std::span<Exact> group = std::span(largest).subspan(first, members);
    Exact shared;
    for (const Exact& own : group) raise_to(shared, own, task_.output.dtype);
    std::ranges::fill(group, shared);
  }
  set_scales(largest);
  measured_ = sample;
}

void Reference::set_scales(const std::vector<Exact>& largest) {
  const auto scale_of = [&](double value) {
    return dynamic_scale(value, task_.output.dtype, problem_.scaling);
  };
  scales_.clear();
  for (const auto [value, slack] : largest) {
    const auto [head, block] = std::div(std::ssize(scales_), std::int64_t{task_.spec.scale_blocks});
    const std::int64_t channel = block * head_dim_ / task_.spec.scale_blocks;
    if (problem_.operation.shift && !is_shifted(channel)) {
      scales_.push_back({input_scale(head, channel)});
      continue;
    }
    const double scale = scale_of(value);
    scales_.push_back(
        {scale, std::max(scale_of(value + slack) - scale, scale - scale_of(value - slack))});
  }
}

void Reference::divide_by_scales() {
  const int blocks = task_.spec.scale_blocks;
  const std::int64_t width = head_dim_ / std::max(blocks, 1);
  for (std::int64_t nth = 0; nth * width < std::ssize(row_); ++nth) {
    Exact scale = blocks != 0 ? scales_[nth] : Exact{task_.scale};
    if (task_.scale_tensor != nullptr)
      scale.value *= load_real(task_.scale_tensor + nth * task_.scale_stride, DType::fp32);
    // A kernel divides by the scale that it found, which may be the next power of two.
    const double scale_error = 2 * scale.slack / scale.value;
    for (Exact& x : std::span(row_).subspan(nth * width, width)) {
      x = {x.value / scale.value, x.slack / std::abs(scale.value)};
      if (scale_error > 0.0) x.slack += (std::abs(x.value) + x.slack) * scale_error;
    }
  }
}

char* Reference::scale_destination(std::int64_t head, int block) const {
  const View& found = task_.found;
  if (problem_.scaling.span == ScaleSpan::sequence) {
    const std::int64_t members = heads_ / found.heads;
    return token_ == 0 && head % members == 0 ? found.head(sample_, 0, head / members) : nullptr;
  }
  char* const row = row_in(found, head);
  return row == nullptr ? nullptr : row + block * found.channel_stride;
}

}  // namespace ropejit
