#include "runtime/host/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "base/axes.hpp"
#include "base/dtype.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/host/scalar.hpp"

namespace ropejit {
namespace {

/// A 16-bit type is reached through fp32, as in PyTorch.
double rounded(double value, DType dtype) {
  if (dtype == DType::fp64) return value;
  std::array<char, sizeof(float)> bits{};
  store_real(bits.data(), dtype, static_cast<float>(value));
  return load_real(bits.data(), dtype);
}

Matrix frequency_matrix(const Table& table, int pair, double coordinate) {
  const double frequency =
      load_real(table.first.data + pair * table.first.column_stride, table.dtype);
  // The product has more bits than a double holds; the rest enters to first order.
  const double angle = coordinate * frequency;
  const double rest = std::fma(coordinate, frequency, -angle);
  const double cos = table.scale * (std::cos(angle) - rest * std::sin(angle));
  const double sin = table.scale * (std::sin(angle) + rest * std::cos(angle));
  return {cos, -sin, sin, cos};
}

}  // namespace

Matrix pair_matrix(const Table& table, const Channels& channels, std::int64_t sample,
                   std::int64_t head, int pair, double coordinate) {
  if (table.kind == TableKind::frequencies) return frequency_matrix(table, pair, coordinate);
  const auto entry = [&](const TablePlane& plane, int column, std::int64_t extra = 0) {
    return load_real(plane.data + sample * plane.batch_stride + head * plane.head_stride +
                         static_cast<std::int64_t>(coordinate) * plane.row_stride +
                         column * plane.column_stride + extra,
                     table.dtype);
  };
  if (table.kind == TableKind::matrices) {
    const std::int64_t down = table.matrix_row_stride;
    const std::int64_t right = table.matrix_column_stride;
    return {entry(table.first, pair), entry(table.first, pair, right),
            entry(table.first, pair, down), entry(table.first, pair, down + right)};
  }
  const auto [c0, c1] = table.per_channel ? channels.columns(pair, static_cast<int>(table.pairs))
                                          : std::array{pair, pair};
  if (table.kind == TableKind::angles) {
    const double a0 = entry(table.first, c0);
    const double a1 = entry(table.first, c1);
    return {std::cos(a0), -std::sin(a0), std::sin(a1), std::cos(a1)};
  }
  return {entry(table.first, c0), -entry(table.second, c0), entry(table.second, c1),
          entry(table.first, c1)};
}

Reference::Reference(const Problem& problem, const Task& task)
    : problem_(problem),
      task_(task),
      head_dim_(task.head_dim()),
      heads_(std::min(task.input.heads, task.output.heads)),
      repeats_(heads_ == 0 ? 1 : task.output.heads / heads_),
      summed_(heads_ == 0 ? 1 : task.input.heads / heads_),
      norm_length_(task.normalise ? task.reduced_length() : 0),
      vector_length_(task.normalise ? task.vector_length(problem.operation) : 0),
      row_(heads_ * head_dim_),
      matrices_(problem.table.heads * task.spec.channels.pairs()) {
  if (problem.operation.backward) gradients_.fill(std::vector<Exact>(vector_length_));
}

void Reference::compute(std::int64_t sample, std::int64_t token) {
  const bool dynamic = task_.spec.scale_blocks != 0;
  const bool by_token = problem_.scaling.span == ScaleSpan::token;
  if (dynamic && !by_token && measured_ != sample) measure_sequence(sample);
  transform(sample, token);
  if (source_ < 0) return;
  if (task_.write_back) unscaled_ = row_;
  if (dynamic && by_token) {
    std::vector<Exact> largest(heads_ * task_.spec.scale_blocks);
    measure(largest);
    set_scales(largest);
  }
  divide_by_scales();
}

void Reference::transform(std::int64_t sample, std::int64_t token) {
  sample_ = sample;
  token_ = token;
  find_rows();
  if (source_ < 0) return;
  load();
  find_matrices();
  const Operation& operation = problem_.operation;
  const bool rotates_first = operation.norm_after != operation.backward;
  const Hadamard hadamard = task_.spec.hadamard;
  if (hadamard == (operation.shift ? Hadamard::after : Hadamard::before)) apply_hadamard();
  if (rotates_first) rotate(row_, false);
  if (task_.normalise) operation.backward ? backpropagate_norm() : normalise();
  if (!rotates_first) rotate(row_, false);
  if (hadamard == Hadamard::after) apply_hadamard();

  const TableKind kind = problem_.table.kind;
  const bool takes_sine = kind == TableKind::angles || kind == TableKind::frequencies;
  const bool many_steps = takes_sine || task_.normalise || hadamard != Hadamard::none;
  double tolerance = many_steps ? 0x1p-19 : 0x1p-21;
  if (operation.rounding == Rounding::stepwise) {
    // From exact values each step is defined. Otherwise one may fall on the other side of a tie.
    const bool norm_first = task_.normalise && !operation.norm_after;
    const DType step = step_type(task_.input.dtype, kind, problem_.table.dtype);
    if (takes_sine || task_.normalise || summed_ != 1 || hadamard == Hadamard::before) {
      tolerance += 3 * unit_in_last_place(norm_first ? task_.input.dtype : step, 1.0);
    } else if (!many_steps && !kScaledTypes.has(task_.output.dtype)) {
      tolerance = 0.0;
    }
  }
  for (Exact& element : row_) element.slack *= tolerance;
}

const char* Reference::kept(std::int64_t head, std::int64_t channel) const {
  const View& input = task_.input;
  if (problem_.operation.shift)
    return is_shifted(channel) ? nullptr : source_in(input, head) + channel * input.channel_stride;
  if (rotated_ && task_.spec.channels.rotates(channel)) return nullptr;
  if (task_.normalise || task_.spec.channels.reorders()) return nullptr;
  if (!task_.only_copies() && task_.spec.changes_all_channels()) return nullptr;
  if (summed_ != 1 || task_.input.dtype != task_.output.dtype) return nullptr;
  return source_in(input, head / repeats_) + channel * input.channel_stride;
}

char* Reference::destination(std::int64_t head) const { return row_in(task_.output, head); }

char* Reference::row_in(const View& view, std::int64_t head) const {
  if (source_ < 0 || slot_ < 0) return nullptr;
  if (!task_.to_slots) return view.head(sample_, token_, head);
  return view.head(slot_ / view.tokens, slot_ % view.tokens, head);
}

const char* Reference::source_in(const View& view, std::int64_t head) const {
  if (!task_.from_slots) return view.head(sample_, token_, head);
  const std::int64_t rows = problem_.source_cache.page_rows;
  return view.head(source_ / rows, source_ % rows, head);
}

void Reference::find_rows() {
  if (problem_.sources.data != nullptr)
    source_ = cache_row(problem_, problem_.sources, problem_.source_cache, sample_, token_);
  if (task_.to_slots && source_ >= 0)
    slot_ = cache_row(problem_, problem_.slots, problem_.cached, sample_, token_);
}

bool Reference::is_shifted(std::int64_t channel) const {
  const TensorSpec& spec = task_.spec;
  const std::int64_t together = spec.hadamard != Hadamard::none ? head_dim_
                                : spec.scale_blocks != 0        ? head_dim_ / spec.scale_blocks
                                                                : 1;
  const std::int64_t first = channel - channel % together - spec.channels.rotary_offset;
  return task_.rotate && first + together > 0 && first < spec.channels.rotary_dim;
}

void Reference::load() {
  const View& input = task_.input;
  for (std::int64_t head = 0; head < input.heads; ++head) {
    const char* source = source_in(input, head);
    Exact* target = &row_[head / summed_ * head_dim_];
    const bool first = head % summed_ == 0;
    for (std::int64_t c = 0; c < head_dim_; ++c) {
      const double x =
          load_real(source + c * input.channel_stride, input.dtype) * input_scale(head, c);
      target[c] =
          first ? Exact{x, std::abs(x)} : Exact{target[c].value + x, target[c].slack + std::abs(x)};
    }
  }
}

void Reference::standardise(std::vector<Exact>& values) {
  const NormKind kind = problem_.operation.norm_kind;
  const auto length = static_cast<double>(norm_length_);
  factors_.clear();
  clamped_.clear();
  for (std::size_t start = 0; start < values.size(); start += norm_length_) {
    const std::span<Exact> group = std::span(values).subspan(start, norm_length_);
    Exact mean;
    for (const Exact& x : group) {
      if (kind == NormKind::layer)
        mean = {mean.value + x.value / length, mean.slack + x.slack / length};
    }
    double squares = 0.0;
    for (const Exact& x : group) squares += (x.value - mean.value) * (x.value - mean.value);
    clamped_.push_back(kind == NormKind::l2 && std::sqrt(squares) < problem_.epsilon);
    const double size =
        kind == NormKind::l2 ? std::sqrt(squares) : std::sqrt(squares / length + problem_.epsilon);
    const double factor = factors_.emplace_back(1.0 / (clamped_.back() ? problem_.epsilon : size));
    for (Exact& x : group) x = {(x.value - mean.value) * factor, (x.slack + mean.slack) * factor};
  }
}

std::optional<double> Reference::element_of(kernel::Vector vector, std::size_t index) const {
  const std::optional<DType> dtype = task_.spec.vectors[vector];
  if (!dtype || task_.vectors[vector] == nullptr) return std::nullopt;
  return load_real(task_.vectors[vector] + index * size_of(*dtype), *dtype);
}

double Reference::weight(std::size_t element) const {
  const std::optional<double> given = element_of(kernel::kWeight, element % vector_length_);
  return given ? *given + problem_.weight_offset : 1.0;
}

void Reference::normalise() {
  standardise(row_);
  const Operation& operation = problem_.operation;
  const bool rounds = operation.rounding == Rounding::stepwise && !operation.norm_after;
  for (std::size_t i = 0; i < row_.size(); ++i) {
    const double bias = element_of(kernel::kBias, i % vector_length_).value_or(0.0);
    const double x = row_[i].value * weight(i) + bias;
    row_[i] = {rounds ? rounded(x, task_.input.dtype) : x,
               row_[i].slack * std::abs(weight(i)) + std::abs(bias)};
  }
}

void Reference::find_matrices() {
  const auto at =
      task_.rotate ? locate(problem_, sample_, task_.first_token + token_) : std::nullopt;
  rotated_ = at && table_covers(problem_, *at);
  if (!at || !rotated_) return;
  const Operation& operation = problem_.operation;
  const Channels& channels = task_.spec.channels;
  for (std::size_t i = 0; i < matrices_.size(); ++i) {
    const auto [head, pair] = std::div(static_cast<int>(i), channels.pairs());
    const std::size_t axis =
        axis_of_pair(operation.split, operation.axes, operation.axis_order, pair);
    Matrix& m = matrices_[i] =
        pair_matrix(problem_.table, channels, sample_, head, pair, (*at)[axis]);
    if (operation.conjugate) std::swap(m[1], m[2]);
  }
}

void Reference::rotate(std::vector<Exact>& values, bool back) const {
  if (!task_.rotate) return;
  const Channels from = back ? task_.spec.channels.reversed() : task_.spec.channels;
  const Channels to = from.reversed();
  const bool stepwise = problem_.operation.rounding == Rounding::stepwise;
  const DType step = step_type(task_.input.dtype, problem_.table.kind, problem_.table.dtype);
  const auto combine = [&](double a, double x0, double b, double x1) {
    if (!stepwise) return a * x0 + b * x1;
    const double sum = rounded(rounded(a * x0, step) + rounded(b * x1, step), step);
    return rounded(sum, DType::fp32);
  };
  std::vector<Exact> given(from.rotary_dim);
  for (std::int64_t head = 0; head < heads_; ++head) {
    Exact* window = &values[head * head_dim_ + from.rotary_offset];
    std::copy_n(window, given.size(), given.begin());
    for (int pair = 0; pair < from.pairs(); ++pair) {
      const auto [c0, c1] = from.partners(pair);
      const auto [d0, d1] = to.partners(pair);
      const Exact x0 = window[d0] = given[c0];
      const Exact x1 = window[d1] = given[c1];
      if (!rotated_) continue;
      Matrix m = matrices_[(problem_.table.heads > 1 ? head : 0) * from.pairs() + pair];
      if (back) std::swap(m[1], m[2]);
      const double size =
          std::max({1.0, std::abs(m[0]), std::abs(m[1]), std::abs(m[2]), std::abs(m[3])});
      const double magnitude = (x0.slack + x1.slack) * size;
      window[d0] = {combine(m[0], x0.value, m[1], x1.value), magnitude};
      window[d1] = {combine(m[2], x0.value, m[3], x1.value), magnitude};
    }
  }
}

void Reference::apply_hadamard() {
  const double half_root = std::sqrt(0.5);
  for (std::size_t bit = 1; std::cmp_less(bit, head_dim_); bit *= 2) {
    for (std::size_t i = 0; i < row_.size(); ++i) {
      if ((i & bit) != 0) continue;
      const Exact low = row_[i];
      const Exact high = row_[i + bit];
      const double magnitude = (low.slack + high.slack) * half_root;
      row_[i] = {(low.value + high.value) * half_root, magnitude};
      row_[i + bit] = {(low.value - high.value) * half_root, magnitude};
    }
  }
}

// With n the standardised input, r its factor, and u the gradient of n * weight + bias:
//   d weight = sum(u n)    d bias = sum(u)    dx = r (u weight - n mean(u weight n))
// A LayerNorm also takes away r mean(u weight), and an L2 norm has a sum for the mean.
void Reference::backpropagate_norm() {
  const View& saved = task_.saved;
  saved_.clear();
  for (std::int64_t head = 0; head < heads_; ++head) {
    const char* source = saved.head(sample_, token_, head);
    for (std::int64_t c = 0; c < head_dim_; ++c) {
      const double x = load_real(source + c * saved.channel_stride, saved.dtype);
      saved_.push_back({x, std::abs(x)});
    }
  }
  if (problem_.operation.norm_after) rotate(saved_, true);
  standardise(saved_);
  const NormKind kind = problem_.operation.norm_kind;
  const auto add = [](Exact& sum, const Exact& a, const Exact& b, double tolerance = 1.0) {
    sum = {sum.value + a.value * b.value, sum.slack + a.slack * b.slack * tolerance};
  };
  for (std::size_t start = 0; start < row_.size(); start += norm_length_) {
    const std::size_t group = start / norm_length_;
    const double share = clamped_[group]        ? 0.0
                         : kind == NormKind::l2 ? 1.0
                                                : 1.0 / static_cast<double>(norm_length_);
    Exact along;
    Exact mean;
    for (std::size_t i = start; i < start + norm_length_; ++i) {
      add(gradients_[kernel::kWeight][i % vector_length_], row_[i], saved_[i], 0x1p-19);
      add(gradients_[kernel::kBias][i % vector_length_], row_[i], {1.0, 1.0}, 0x1p-19);
      row_[i] = {row_[i].value * weight(i), row_[i].slack * std::abs(weight(i))};
      add(along, row_[i], {saved_[i].value * share, saved_[i].slack * share});
      if (kind == NormKind::layer) add(mean, row_[i], {share, share});
    }
    for (std::size_t i = start; i < start + norm_length_; ++i) {
      row_[i] = {(row_[i].value - saved_[i].value * along.value - mean.value) * factors_[group],
                 (row_[i].slack + saved_[i].slack * along.slack + mean.slack) * factors_[group]};
    }
  }
}

namespace {

void store_token(const Reference& reference, const View& output, std::int64_t head_dim) {
  for (std::int64_t head = 0; head < output.heads; ++head) {
    char* target = reference.destination(head);
    for (std::int64_t c = 0; c < head_dim && target != nullptr; ++c) {
      char* element = target + c * output.channel_stride;
      if (const char* kept = reference.kept(head, c)) {
        std::memmove(element, kept, size_of(output.dtype));
      } else {
        store_real(element, output.dtype, reference.result(head, c).value);
      }
    }
  }
}

void store_scales(const Reference& reference, const Task& task) {
  for (std::int64_t head = 0; head < task.output.heads; ++head) {
    for (int block = 0; block < task.spec.scale_blocks; ++block) {
      if (char* target = reference.scale_destination(head, block))
        store_real(target, DType::fp32, reference.scale(head, block).value);
    }
  }
}

void write_back(const Reference& reference, const Task& task, std::int64_t row) {
  const View& input = task.input;
  for (std::int64_t head = 0; head < input.heads; ++head) {
    char* target = input.head(row / input.tokens, row % input.tokens, head);
    for (std::int64_t c = 0; c < task.head_dim(); ++c) {
      if (reference.kept(head, c) == nullptr)
        store_real(target + c * input.channel_stride, input.dtype,
                   reference.unscaled(head, c).value);
    }
  }
}

}  // namespace

void run_on_host(const Problem& problem) {
  for (const Task& task : problem.tasks) {
    if (task.input.tokens == 0 && problem.scaling.span == ScaleSpan::sequence)
      store_least_scales(problem, task);
    Reference reference(problem, task);
    for (std::int64_t row = 0; row < task.rows() && task.input.heads > 0; ++row) {
      reference.compute(row / task.input.tokens, row % task.input.tokens);
      store_token(reference, task.output, task.head_dim());
      store_scales(reference, task);
      if (task.write_back) write_back(reference, task, row);
    }
    for (int vector = 0; vector < kernel::kVectors; ++vector) {
      char* target = task.totals.data[vector];
      if (target == nullptr) continue;
      const DType dtype = task.spec.vectors[vector].value();
      for (const Exact& element : reference.gradients()[vector]) {
        store_real(target, dtype, element.value);
        target += size_of(dtype);
      }
    }
  }
}

}  // namespace ropejit
