#include "cli/patch_kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <string>

#include "generator/name.hpp"
#include "models/families.hpp"

namespace ropejit::cli {
namespace {

using Operations = std::vector<Operation>;

/// Keeps `ops`, and adds each once more with a change.
void add_changed(Operations& ops, const std::function<void(Operation&)>& change) {
  for (Operation op : Operations(ops)) {
    change(op);
    ops.push_back(op);
  }
}

/// The same change to each tensor.
template <class Change>
auto in_each_tensor(Change change) {
  return [change](Operation& op) { std::ranges::for_each(op.tensors, change); };
}

/// Sets the widths that the sizes allow, and drops what they make impossible.
Operations possible(Operations ops, const RopeDescription& rope) {
  add_changed(ops, [](Operation& op) { op.width = static_cast<std::uint8_t>(widest_access(op)); });
  // The rotated channels may be a slice of the heads.
  const auto edges = static_cast<std::uint64_t>(rope.head_dim | rope.rotary_offset);
  Operations valid;
  for (Operation op : ops) {
    op.width = static_cast<std::uint8_t>(std::min<int>(op.width, widest_access(op)));
    for (const int width : {int{op.width}, 1 << std::countr_zero(edges | op.width)}) {
      op.width = static_cast<std::uint8_t>(width);
      try {
        validate(Spec{op});
        valid.push_back(op);
      } catch (const Error&) {  // It was recorded for another of the family's RoPEs.
      }
    }
  }
  return valid;
}

/// `patch` cuts a norm that is wider than a head can be into heads, and takes it across them.
void cut_into_heads(TensorSpec& tensor) {
  const int width = tensor.channels.head_dim;
  if (width <= kMaxHeadDim) return;
  std::vector<int> sizes{128, 256, 64, 512};
  for (int size = kMaxHeadDim; size > 1; size -= 2) sizes.push_back(size);
  const auto found = std::ranges::find_if(sizes, [&](int size) { return width % size == 0; });
  if (found != sizes.end()) tensor.channels.head_dim = static_cast<std::uint16_t>(*found);
  tensor.norm = NormScope::across_heads;
}

/// Where the config does not say, each count that fits into one head, and a usual one beyond.
std::vector<std::int64_t> head_counts(const RopeDescription& rope) {
  if (rope.heads != 0) return {rope.heads, rope.kv_heads != 0 ? rope.kv_heads : rope.heads};
  std::vector<std::int64_t> counts{32};
  for (std::int64_t count = 2; count * rope.head_dim <= kMaxHeadDim; ++count)
    counts.push_back(count);
  return counts;
}

Operations from_patterns(const models::Json& patterns, const RopeDescription& rope) {
  Operations ops;
  for (const models::Json& pattern : patterns) {
    for (const std::int64_t heads : head_counts(rope)) {
      // No norm is wider, and a name has no room for one.
      const auto fitting = std::min<std::int64_t>(heads * rope.head_dim, UINT16_MAX);
      Operation op = parse_loosely(
          fmt::format(fmt::runtime(pattern.get<std::string>()), fmt::arg("head", rope.head_dim),
                      fmt::arg("rotary", rope.rotary_dim), fmt::arg("offset", rope.rotary_offset),
                      fmt::arg("token", fitting),
                      fmt::arg("split", fmt::format("{}", fmt::join(rope.split, ".")))));
      std::ranges::for_each(op.tensors, cut_into_heads);
      if (std::ranges::count(ops, op) == 0) ops.push_back(op);
    }
  }
  return ops;
}

void replace_bf16(Operation& op, DType dtype) {
  const auto replace = [&](DType& own) { own = own == DType::bf16 ? dtype : own; };
  replace(op.table_dtype);
  for (TensorSpec& tensor : op.tensors) {
    replace(tensor.input);
    replace(tensor.output);
    for (std::optional<DType>& vector : tensor.vectors) {
      if (vector) replace(*vector);
    }
  }
}

void remove_norm(Operation& op) {
  op.norm_kind = NormKind::rms;
  op.norm_after = op.head_vectors = false;
  for (TensorSpec& tensor : op.tensors) {
    tensor.norm = NormScope::none;
    tensor.vectors = {};
  }
}

}  // namespace

Operations recorded_operations(const RopeDescription& rope, DType dtype, PatchMode mode) {
  constexpr std::array kModeNames{"half", "autocast", "exact"};
  const char* const key = dtype == DType::fp32 ? "fp32" : kModeNames[static_cast<int>(mode)];
  const models::Json row = models::Families::built_in().find(rope.model_type).value_or(nullptr);
  if (!row.contains("@kernels") || !row.at("@kernels").contains(key)) return {};
  Operations ops = from_patterns(row.at("@kernels").at(key), rope);
  // Whether the rest of a head can come along depends on the strides, and so on the head count.
  add_changed(ops, [&](Operation& op) {
    Channels window = op.widest_window();
    const auto is_slice = [&](const TensorSpec& tensor) {
      return tensor.channels.head_dim == rope.rotary_dim && tensor.norm == NormScope::none;
    };
    if (!std::ranges::all_of(op.tensors, is_slice)) return;
    window.head_dim = static_cast<std::uint16_t>(rope.head_dim);
    window.rotary_offset = static_cast<std::uint16_t>(rope.rotary_offset);
    op.share(window);
  });
  if (mode == PatchMode::autocast) {
    // The census runs on the CPU. On a GPU, autocast also widens the results of norms.
    add_changed(ops, [](Operation& op) {
      if (op.shared_norm() == NormScope::none) return;
      for (TensorSpec& tensor : op.tensors) tensor.output = DType::fp32;
    });
    add_changed(ops, [](Operation& op) {
      if (op.table_dtype == DType::bf16) op.table_dtype = DType::fp32;
    });
  }
  if (dtype != DType::fp32) {
    for (Operation& op : ops) replace_bf16(op, dtype);
  }
  return possible(ops, rope);
}

Operations alternatives_to(const Operation& operation, const RopeDescription& rope) {
  if (operation.table == TableKind::none) return {};
  Operations ops{operation};
  remove_norm(ops[0]);
  if (operation.shared_norm() != NormScope::none)
    add_changed(ops, in_each_tensor([](TensorSpec& tensor) { tensor.input = tensor.output; }));
  add_changed(ops, in_each_tensor([](TensorSpec& tensor) {
                Channels& channels = tensor.channels;
                channels.head_dim = channels.rotary_dim;
                channels.rotary_offset = 0;
              }));
  add_changed(ops, [](Operation& op) { op.rounding = Rounding::stepwise; });
  ops.push_back(operation);
  add_changed(ops, [](Operation& op) {
    if (op.per_channel || op.positions != PositionKind::linear) return;
    op.strided_table = !op.strided_table;
    if (op.table == TableKind::complex) op.table = TableKind::cos_sin;
  });
  return possible(ops, rope);
}

}  // namespace ropejit::cli
