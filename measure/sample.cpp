#include "measure/sample.hpp"

#include <cstring>

#include "base/dtype.hpp"
#include "measure/maker.hpp"
#include "runtime/buffers.hpp"
#include "runtime/host/scalar.hpp"
#include "runtime/validate/resolve.hpp"
#include "runtime/validate/shift.hpp"

namespace ropejit {
namespace {

/// Calls `visit` with the start of each run along the last dimension.
void for_each_run(const Tensor& tensor, std::size_t dimension, char* start,
                  const std::function<void(char*)>& visit) {
  if (dimension + 1 == tensor.shape.size()) return visit(start);
  const std::int64_t step = tensor.strides[dimension] * size_of(tensor.dtype);
  for (std::int64_t i = 0; i < tensor.shape[dimension]; ++i)
    for_each_run(tensor, dimension + 1, start + i * step, visit);
}

void describe_pairs(Maker& maker) {
  const Operation& operation = maker.operation;
  const Channels& widest = operation.widest_window();
  const Pairing pairing = (operation.backward ? widest.reversed() : widest).pairing;
  maker.set("pairing", kPairingNames[static_cast<int>(pairing)]);
  if (pairing == Pairing::half_by_axis) {
    const bool one_axis = widest.sections[0] == widest.pairs();
    maker.set("split", Plain::list_of(std::span(widest.sections).first(one_axis ? 1 : kMaxAxes)));
  }
  if (operation.axes > 1) {
    maker.set("split", Plain::list_of(std::span(operation.split).first(operation.axes)));
    maker.set("round_robin", operation.axis_order == AxisOrder::round_robin);
  }
}

void describe_rotation(Maker& maker) {
  const Operation& operation = maker.operation;
  describe_pairs(maker);
  // `Runtime::backward` is told of the forward, and transposes by itself.
  maker.set("conjugate", operation.conjugate != operation.backward);
  maker.set("rounding", kRoundingNames[static_cast<int>(operation.rounding)]);
  Plain::List widths;
  Plain::List offsets;
  for (std::size_t i = 0; i < maker.workload.heads.size(); ++i) {
    const int width = operation.tensors[i].channels.rotary_dim;
    Plain& own = widths.emplace_back();
    if (width != 0) own.value = std::int64_t{width};
    offsets.emplace_back(operation.tensors[i].channels.rotary_offset);
  }
  maker.set("rotary_dim", widths);
  maker.set("rotary_offset", offsets);
}

}  // namespace

Tensor advanced(Tensor tensor, std::int64_t elements) {
  tensor.data = static_cast<char*>(tensor.data) + elements * size_of(tensor.dtype);
  return tensor;
}

Tensor Maker::allocate(Buffer::Use use, DType dtype, const Extents& shape, Extents strides,
                       std::int64_t shift) {
  if (strides.empty()) strides = dense_strides(shape);
  std::int64_t before = shift;
  std::int64_t after = 1;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    (strides[d] < 0 ? before : after) +=
        std::abs(strides[d]) * std::max<std::int64_t>(shape[d] - 1, 0);
  }
  Buffer& buffer = sample_.buffers.emplace_back(
      Buffer{use, std::vector<char>((before + after) * size_of(dtype), kUnwritten)});
  return advanced({buffer.bytes.data(), dtype, shape, strides, kHost}, before);
}

void Maker::fill(const Tensor& tensor, const std::function<double(std::int64_t)>& value) {
  const std::size_t last = tensor.shape.size() - 1;
  const std::int64_t step = tensor.strides[last] * size_of(tensor.dtype);
  std::int64_t index = 0;
  for_each_run(tensor, 0, static_cast<char*>(tensor.data), [&](char* run) {
    for (std::int64_t i = 0; i < tensor.shape[last]; ++i)
      store_real(run + i * step, tensor.dtype, value(index++));
  });
}

void Maker::fill_random(const Tensor& tensor, double mean, double deviation) {
  // Runs are cut from a pool at random places, so no two heads or tokens are alike.
  constexpr std::int64_t kPlaces = 4093;
  const std::size_t last = tensor.shape.size() - 1;
  const std::int64_t length = tensor.shape[last];
  const std::int64_t bytes = size_of(tensor.dtype);
  std::vector<char> pool((kPlaces + length) * bytes);
  std::normal_distribution<double> normal(mean, deviation);
  for (std::int64_t i = 0; i < kPlaces + length; ++i)
    store_real(&pool[i * bytes], tensor.dtype, normal(random_));
  const std::int64_t piece = tensor.strides[last] == 1 ? length : 1;
  for_each_run(tensor, 0, static_cast<char*>(tensor.data), [&](char* run) {
    const char* source = &pool[pick(kPlaces) * bytes];
    for (std::int64_t i = 0; i < length; i += piece)
      std::memcpy(run + i * tensor.strides[last] * bytes, source + i * bytes, piece * bytes);
  });
}

void Invocation::for_each_tensor(const std::function<void(Tensor&)>& visit) {
  if (shift) return for_each_buffer(*shift, visit);
  for_each_buffer(call, gradients, visit);
}

Problem Invocation::problem() const {
  if (shift) return first_problem(*shift, workspace);
  return gradients.empty() ? resolve(call) : resolve_backward(call, gradients, workspace);
}

Sample::Sample(const Workload& workload) {
  const Operation& operation = workload.operation;
  validate(Spec{operation});
  Maker maker(workload, *this);
  maker.set("layout", kLayoutNames[static_cast<int>(workload.layout)]);
  if (operation.shift) {
    make_layers(maker);
    describe_pairs(maker);
    make_coefficients(maker, 0);
    make_distances(maker);
    invocation.shift = make_shift(maker.inputs, maker.outputs, maker.keywords);
    return;
  }
  make_operands(maker, invocation.gradients);
  if (operation.table != TableKind::none) {
    describe_rotation(maker);
    make_coefficients(maker, std::max(make_positions(maker), workload.table_rows));
  }
  if (workload.first_stream != 0) {
    Plain::List offsets;
    for (std::size_t i = 0; i < workload.heads.size(); ++i)
      offsets.emplace_back(workload.token_offset + tokens_of(workload, i).begin);
    maker.set("token_offset", offsets);
  }
  invocation.call = make_call(maker.inputs, maker.outputs, maker.keywords);
  for (const auto& add : maker.additions) add(invocation.call);
  static_cast<void>(invocation.problem());
}

}  // namespace ropejit
