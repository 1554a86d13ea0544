#include <algorithm>
#include <numeric>

#include "base/fail.hpp"
#include "measure/maker.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

using Use = Buffer::Use;

Tensor allocate_heads(Maker& maker, Use use, const TensorSpec& spec, DType dtype,
                      std::int64_t batch, std::int64_t tokens, std::int64_t heads) {
  const Workload& workload = maker.workload;
  const Dimensions at = dimensions_of(workload.layout);
  Extents shape{0, 0, 0, spec.channels.head_dim};
  shape[at.batch] = batch;
  shape[at.tokens] = tokens;
  shape[at.heads] = heads;
  const std::int64_t head = shape[3] * workload.channel_stride + workload.padding;
  Extents strides{head * shape[2] * shape[1], head * shape[2], head, workload.channel_stride};
  if (maker.sometimes(4)) strides[maker.pick(3)] *= -1;
  return maker.allocate(use, dtype, shape, strides, workload.shift);
}

/// Heads [first, first + count) of each of the `groups` groups of heads in `whole`.
Tensor slice_heads(const Tensor& whole, Layout layout, std::int64_t groups, std::int64_t first,
                   std::int64_t count) {
  const auto heads = static_cast<std::size_t>(dimensions_of(layout).heads);
  Tensor slice = advanced(whole, first * whole.strides[heads]);
  slice.shape = slice.strides = {};
  for (std::size_t d = 0; d < 4; ++d) {
    if (d == heads && groups > 1) {
      slice.shape.push_back(groups);
      slice.strides.push_back(whole.shape[d] / groups * whole.strides[d]);
    }
    slice.shape.push_back(d == heads ? count : whole.shape[d]);
    slice.strides.push_back(whole.strides[d]);
  }
  return slice;
}

/// One tensor for each entry of `heads`. Fused and grouped, they alternate within each group.
std::vector<Tensor> allocate_set(Maker& maker, Use use, DType TensorSpec::*role,
                                 const std::vector<std::int64_t>& heads, bool fused) {
  const Workload& workload = maker.workload;
  const auto allocate = [&](std::size_t i, std::int64_t count) {
    const TensorSpec& spec = maker.operation.tensors[i];
    const auto [begin, end] = tokens_of(workload, i);
    return allocate_heads(maker, use, spec, spec.*role, workload.batch, end - begin, count);
  };
  std::vector<Tensor> tensors;
  if (!fused) {
    for (std::size_t i = 0; i < heads.size(); ++i) tensors.push_back(allocate(i, heads[i]));
    return tensors;
  }
  const Tensor whole = allocate(0, std::accumulate(heads.begin(), heads.end(), std::int64_t{0}));
  std::int64_t groups = maker.operation.grouped ? 0 : 1;
  for (const std::int64_t count : heads) groups = std::gcd(groups, count);
  std::int64_t first = 0;
  for (const std::int64_t count : heads) {
    tensors.push_back(slice_heads(whole, workload.layout, groups, first, count / groups));
    first += count / groups;
  }
  return tensors;
}

std::int64_t page_rows(const Workload& workload) { return workload.scramble != 0 ? 3 : 16; }

std::vector<std::int64_t> shuffled(Maker& maker, std::int64_t count) {
  std::vector<std::int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (std::int64_t i = 1; i < count; ++i) std::swap(numbers[i], numbers[maker.pick(i + 1)]);
  return numbers;
}

/// Each sample brings `each` pages, which the table lists in any order.
void make_page_table(Maker& maker, std::int64_t each) {
  const std::int64_t batch = maker.workload.batch;
  const std::int64_t tokens = maker.workload.tokens;
  const auto make = [&](Key key, const Extents& shape, bool may_pad, const auto& entry) {
    const Tensor made =
        maker.allocate(Use::table, maker.sometimes() ? DType::int64 : DType::int32, shape);
    Maker::fill(made, [&](std::int64_t i) {
      return may_pad && maker.sometimes(10) ? -1.0 : static_cast<double>(entry(i));
    });
    maker.set(key, made);
  };
  const std::vector<std::int64_t> pages = shuffled(maker, batch * each);
  const bool dense = maker.sometimes();
  make("page_table", dense ? Extents{batch, each} : Extents{batch * each}, true,
       [&](std::int64_t i) { return pages[i]; });
  if (!dense) make("page_bounds", {batch + 1}, false, [&](std::int64_t i) { return i * each; });
  if (!maker.sometimes()) {
    make("sequence_ids", {batch, tokens}, true,
         [&](std::int64_t i) { return (i / tokens + i % tokens) % batch; });
  }
  make("slots", {batch, tokens}, true, [&](std::int64_t i) { return i % tokens + 1; });
}

/// Different rows of a cache of `rows` for each token, in any order. Some mark padding.
void make_slots(Maker& maker, Key key, std::int64_t rows) {
  const std::vector<std::int64_t> order = shuffled(maker, rows);
  const Tensor slots = maker.allocate(Use::table, maker.sometimes() ? DType::int32 : DType::int64,
                                      {maker.workload.batch, maker.workload.tokens});
  maker.set(key, slots);
  Maker::fill(slots, [&](std::int64_t i) {
    return maker.sometimes(6) ? -1.0 : static_cast<double>(order[i]);
  });
}

/// Every tensor but the first goes into a paged cache with a little room to spare.
void make_caches(Maker& maker, const std::vector<std::int64_t>& heads) {
  const Workload& workload = maker.workload;
  const std::int64_t tokens = workload.batch * workload.tokens;
  const std::int64_t page = page_rows(workload);
  const std::int64_t each = workload.tokens / page + 2;
  const std::int64_t pages = maker.operation.page_table ? workload.batch * each : tokens / page + 2;
  Plain::List to_slots(heads.size(), false);
  for (std::size_t i = heads.size() > 1 ? 1 : 0; i < heads.size(); ++i) {
    maker.outputs[i] = allocate_heads(maker, Use::written, maker.operation.tensors[i],
                                      maker.operation.tensors[i].output, pages, page, heads[i]);
    to_slots[i] = true;
  }
  maker.set("to_slots", to_slots);
  if (maker.operation.page_table) return make_page_table(maker, each);
  make_slots(maker, "slots", pages * page);
}

/// The values of the keywords that have one for each tensor.
struct Extras {
  Plain::List rotate, norms, hadamard, scales;
  std::array<std::vector<Tensor>, kernel::kVectors> vectors;
};

void make_extras(Maker& maker, std::size_t i, Extras& extras) {
  const TensorSpec& spec = maker.operation.tensors[i];
  const Workload& workload = maker.workload;
  const bool copied = i + workload.copied >= maker.inputs.size();
  const bool rotates = !copied && spec.channels.rotary_dim != 0;
  const bool normed = spec.norm != NormScope::none && (!copied || workload.norm_on_copied);
  extras.rotate.emplace_back(rotates);
  const Hadamard place = maker.operation.backward ? reversed(spec.hadamard) : spec.hadamard;
  extras.hadamard.push_back(place == Hadamard::before ? Plain(std::string_view("before"))
                                                      : Plain(place == Hadamard::after));
  extras.norms.push_back(normed ? Plain(kNormNames[static_cast<int>(spec.norm)]) : Plain());
  for (const VectorWord& vector : kVectorWords) {
    Tensor& made = extras.vectors[vector.place].emplace_back();
    const std::optional<DType> dtype = spec.vectors[vector.place];
    if (!dtype || !(vector.of_norm() ? normed : rotates) || (i != 0 && maker.sometimes(4)))
      continue;
    const bool by_head = spec.norm == NormScope::across_heads || maker.operation.head_vectors;
    const std::int64_t length =
        (vector.of_norm() && by_head ? workload.heads[i] : 1) * spec.channels.head_dim;
    made = maker.allocate(Use::table, *dtype, {length}, {}, maker.workload.shift);
    maker.fill_random(made, 1.0, 0.2);
  }
  extras.scales.emplace_back();
  if (!kScaledTypes.has(spec.output) || spec.scale_blocks != 0) return;
  const double scale = maker.sometimes() ? 1.0 / 300 : 0.05;
  extras.scales.back() = scale;
  const bool by_head = maker.operation.head_scales && !maker.sometimes(4);
  if (by_head || maker.sometimes()) {
    const std::int64_t heads = std::min(workload.heads[i], output_heads(workload)[i]);
    const Tensor on_device = maker.allocate(Use::table, DType::fp32, {by_head ? heads : 1});
    maker.fill_random(on_device, 1.0, 0.1);
    extras.scales.back() = on_device;
    maker.additions.emplace_back([=](Call& call) { call.tensors[i].scale = scale; });
  }
}

void make_dynamic_scales(Maker& maker) {
  const Workload& workload = maker.workload;
  const ScaleSpan span = maker.operation.scale_span;
  std::vector<Tensor> scales(maker.outputs.size());
  for (std::size_t i = 0; i < scales.size(); ++i) {
    const int blocks = maker.operation.tensors[i].scale_blocks;
    if (blocks == 0) continue;
    const std::int64_t heads = workload.heads[i];
    Extents shape = maker.outputs[i].shape;
    shape[shape.size() - 1] = blocks;
    if (span == ScaleSpan::sequence)
      shape = {workload.batch, heads % 2 == 0 && maker.sometimes() ? heads / 2 : heads};
    scales[i] = maker.allocate(Use::written, DType::fp32, shape);
  }
  maker.set("dynamic_scale", Plain::list_of(scales));
  maker.set("scale_span", kScaleSpanNames[static_cast<int>(span)]);
  maker.set("scale_pow2", maker.sometimes());
  if (maker.sometimes(3)) maker.set("scale_floor", 0.005);
}

/// As a server has it: k, where there is a q before it.
void choose_write_back(Maker& maker) {
  const std::size_t count = maker.inputs.size();
  Plain::List chosen(count, false);
  chosen[count > 1U + maker.workload.copied ? 1 : 0] = true;
  maker.set("write_back", chosen);
}

/// What was the input becomes the output's gradient, and the forward gets an input of its own.
void turn_into_backward(Maker& maker, const Extras& extras, Gradients& gradients) {
  const auto saved = allocate_set(maker, Use::data, &TensorSpec::output, maker.workload.heads,
                                  maker.workload.fused);
  for (std::size_t i = 0; i < saved.size(); ++i) {
    gradients.push_back({.output = maker.inputs[i], .input = maker.outputs[i]});
    maker.fill_random(saved[i]);
    for (const VectorWord& vector : kVectorWords) {
      const Tensor& own = extras.vectors[vector.place][i];
      if (!own.given() || !vector.of_norm() || maker.sometimes(5)) continue;
      gradients[i].*vector.gradient = maker.allocate(Use::written, own.dtype, own.shape);
    }
  }
  maker.inputs = saved;
}

/// One side of a shift: a tensor for each layer, and its dynamic scales.
struct Side {
  std::vector<Tensor> keys, scales;
};

/// All layers have the last tensor's heads, as keys do. With no `pages` they are dense.
Side allocate_side(Maker& maker, Use use, std::int64_t pages) {
  const Workload& workload = maker.workload;
  const TensorSpec& spec = maker.operation.tensors[0];
  Side side;
  for (std::size_t i = 0; i < workload.heads.size(); ++i) {
    const Tensor& keys = side.keys.emplace_back(
        allocate_heads(maker, use, spec, spec.input, pages != 0 ? pages : workload.batch,
                       pages != 0 ? page_rows(workload) : workload.tokens, workload.heads.back()));
    maker.fill_random(keys, 0.0, kScaledTypes.has(spec.input) ? 40.0 : 1.0);
    Tensor& scales = side.scales.emplace_back();
    if (spec.scale_blocks == 0) continue;
    Extents shape = keys.shape;
    shape[3] = spec.scale_blocks;
    scales = maker.allocate(use, DType::fp32, shape);
    maker.fill_random(scales, 0.02, 0.003);
  }
  return side;
}

}  // namespace

void make_layers(Maker& maker) {
  const Workload& workload = maker.workload;
  const Operation& operation = maker.operation;
  const std::int64_t page = page_rows(workload);
  const std::int64_t each = workload.tokens / page + 2;
  // Half of a cache's rows stay where they are.
  const std::int64_t pages = workload.batch * each * (operation.page_table ? 1 : 2);
  const bool gathers = operation.page_table || !maker.sometimes(4);
  const bool scatters = !workload.in_place && !operation.page_table && !maker.sometimes(3);
  if (operation.page_table) {
    make_page_table(maker, each);
  } else if (gathers) {
    make_slots(maker, "slots", pages * page);
  }
  if (scatters) make_slots(maker, "out_slots", pages * page);

  const Side read =
      allocate_side(maker, workload.in_place ? Use::written : Use::data, gathers ? pages : 0);
  maker.inputs = read.keys;
  if (operation.finds_scales()) {
    maker.set("dynamic_scale", Plain::list_of(read.scales));
    maker.set("scale_pow2", maker.sometimes());
  }
  if (!workload.in_place) {
    const Side written = allocate_side(maker, Use::written, gathers || scatters ? pages : 0);
    maker.outputs = written.keys;
    maker.set("out_dynamic_scale", Plain::list_of(written.scales));
  }
  Plain::List rotate;
  for (std::size_t i = 0; i < read.keys.size(); ++i)
    rotate.emplace_back(i + workload.copied < read.keys.size());
  maker.set("rotate", rotate);
  maker.set("rotary_offset", operation.tensors[0].channels.rotary_offset);
  maker.set("hadamard", operation.has_hadamard());
}

void make_operands(Maker& maker, Gradients& gradients) {
  const Workload& workload = maker.workload;
  if (workload.heads.empty() || workload.heads.size() > kMaxTensors) {
    refuse("a workload has 1 to {} tensors, not {}", kMaxTensors, workload.heads.size());
  }
  const std::vector<std::int64_t> heads = output_heads(workload);
  maker.inputs = allocate_set(
      maker, workload.in_place || maker.operation.write_back ? Use::written : Use::data,
      &TensorSpec::input, workload.heads, workload.fused);
  maker.outputs = workload.in_place ? maker.inputs
                                    : allocate_set(maker, Use::written, &TensorSpec::output, heads,
                                                   workload.fused_outputs);
  Extras extras;
  for (std::size_t i = 0; i < maker.inputs.size(); ++i) {
    maker.fill_random(maker.inputs[i]);
    make_extras(maker, i, extras);
  }
  maker.set("rotate", extras.rotate);
  maker.set("hadamard", extras.hadamard);
  maker.set("out_scale", extras.scales);
  for (const VectorWord& vector : kVectorWords) {
    if (std::ranges::none_of(extras.vectors[vector.place], &Tensor::given)) continue;
    maker.set(Key::at(vector.row), Plain::list_of(extras.vectors[vector.place]));
  }
  if (maker.operation.shared_norm() != NormScope::none) {
    maker.set("norm", extras.norms);
    maker.set("norm_kind", kNormKindNames[static_cast<int>(maker.operation.norm_kind)]);
    maker.set("norm_after", maker.operation.norm_after);
    if (maker.sometimes() && std::ranges::any_of(extras.vectors[kernel::kWeight], &Tensor::given))
      maker.set("norm_offset", 1.0);
    if (maker.sometimes())
      maker.set("norm_eps", maker.operation.norm_kind == NormKind::l2 ? 8.0 : 0.25);
  }
  if (maker.operation.head_map != HeadMap::same) maker.set("out_heads", Plain::list_of(heads));
  if (maker.operation.slots) make_caches(maker, heads);
  if (maker.operation.finds_scales()) make_dynamic_scales(maker);
  if (maker.operation.write_back) choose_write_back(maker);
  if (maker.operation.backward) turn_into_backward(maker, extras, gradients);
}

}  // namespace ropejit
