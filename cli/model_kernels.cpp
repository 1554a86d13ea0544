#include "cli/model_kernels.hpp"

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <string_view>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "cli/patch_kernels.hpp"
#include "request/plain.hpp"
#include "runtime/plan/plan.hpp"
#include "runtime/validate/resolve.hpp"
#include "runtime/validate/shift.hpp"

// Makes the requests of `Rope` and of the drop-ins for engines on small tensors, and asks the
// planner for their kernels. tests/cli/test_deployment.py checks that none is missing.

namespace ropejit::cli {
namespace {

using Keywords = std::vector<Keyword>;

Keywords operator+(Keywords first, const Keywords& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Collects the calls of one RoPE.
class CallList {
 public:
  CallList(const RopeDescription& rope, std::vector<ModelCall>& calls)
      : rope_(rope), calls_(calls) {}

  void add_rope_module(DType dtype, DType weight) {
    for (const Keywords& positions : placements(true)) {
      for (const Pairing pairing : {rope_.pairing, rope_.model_pairing}) {
        const Keywords keywords = positions + frequencies() + channels(pairing);
        add(keywords, dtype, dtype);
        add(keywords, dtype, dtype, weight);
        add_narrow_key(keywords, dtype);
      }
    }
  }

  /// Engines pass v along, and have `Rope`'s frequencies or a table of their own.
  void add_serving(DType dtype, DType weight) {
    std::vector<Keywords> rotations;
    for (const Keywords& positions : placements(true))
      rotations.push_back(positions + frequencies());
    for (const DType table : {DType::fp32, dtype}) {
      const Keywords packed{{"table", tensor(table, {kTokens, rope_.rotary_dim})}};
      for (const Keywords& positions : placements(false)) rotations.push_back(positions + packed);
      rotations.push_back(sections() + packed);
      // Of a table with a value for each channel, every other column.
      if (rope_.pairing == Pairing::interleaved)
        rotations.push_back(coefficients(table, false, true));
    }
    const Keywords normed = norm(weight, rope_.head_dim);
    for (const Keywords& rotation : rotations) {
      const Keywords keywords = rotation + channels(rope_.pairing);
      for (const Parts& parts : arrangements()) add_parts(keywords, parts, dtype);
      if (!normed.empty()) add_parts(keywords + normed, whole_heads(rope_.rotary_offset), dtype);
    }
    if (!normed.empty()) add_parts(normed, whole_heads(std::nullopt), dtype);
  }

  /// Caches hold whole heads, the rotated channels alone, or latent rows.
  void add_shifts(DType dtype, DType /*weight*/) {
    std::vector<Keywords> axes{split()};
    if (rope_.ladder == Ladder::shared) axes.push_back(sections());
    const Parts caches{{rope_.head_dim, rope_.rotary_offset},
                       {rope_.rotary_dim},
                       {rope_.latent_dim + rope_.rotary_dim, rope_.latent_dim}};
    for (const Part& cache : caches) {
      if (cache.channels > kMaxHeadDim) continue;
      const Tensor keys = tensor(dtype, {kTokens, 1, cache.channels});
      const Keywords own = frequencies() + Keywords{{"by", 1}, {"rotary_offset", *cache.offset}};
      for (const Keywords& keywords : axes) {
        for (const Pairing pairing : {rope_.pairing, rope_.model_pairing})
          keep(make_plan(first_problem(make_shift({keys}, {}, own + keywords + channels(pairing))))
                   .operation);
      }
    }
  }

  /// `weight` is the dtype of the model's parameters, and so that of tables made from them.
  void add_patch(DType dtype, DType weight) {
    const std::vector<Operation> ops = recorded(dtype, weight);
    // An option may have given the model another pairing than its family's.
    const auto pairs_alike = [&](const Operation& op) {
      return op.widest_window().pairing == rope_.model_pairing;
    };
    if (std::ranges::none_of(ops, pairs_alike)) add_usual_patch(dtype, weight);
    for (const Operation& op : ops) keep(op);
    for (ModelCall& call : calls_) {
      if (std::ranges::count(ops, call.operation) != 0)
        call.likelihood = ModelCall::Likelihood::recorded;
    }
    for (const Operation& op : recorded_operations(rope_, dtype, PatchMode::exact)) keep(op);
    for (const Operation& op : ops) {
      for (const Operation& other : alternatives_to(op, rope_)) keep(other);
    }
  }

  void add_recorded_patch(DType dtype, DType weight) {
    const std::vector<Operation> ops = recorded(dtype, weight);
    if (ops.empty()) {
      fail(ErrorCode::unsupported,
           "what patch runs in {} with {} weights is not on record; leave --only-patch out, or run "
           "the job once and pass its cache to --from",
           rope_.model_type.empty() ? "an unknown type" : rope_.model_type, name_of(weight));
    }
    for (const Operation& op : ops) keep(op);
  }

 private:
  static constexpr std::int64_t kTokens = 2;

  [[nodiscard]] std::vector<Operation> recorded(DType dtype, DType weight) const {
    return recorded_operations(rope_, dtype,
                               weight == dtype ? PatchMode::plain : PatchMode::autocast);
  }

  /// For code that the census has not run: what most language models, or most others, do.
  void add_usual_patch(DType dtype, DType weight) {
    // The functions that reorder read the first half of each row.
    const bool per_channel = rope_.model_pairing != Pairing::interleaved_to_half;
    const bool of_images =
        per_channel && (rope_.name.starts_with("vision") || rope_.name.starts_with("transformer"));
    const Keywords keywords = coefficients(of_images ? DType::fp32 : weight, per_channel, false) +
                              channels(rope_.model_pairing) + sections();
    for (const DType output : {dtype, of_images ? dtype : weight}) {
      add(keywords, dtype, output);
      add(keywords + Keywords{{"rounding", std::string_view("stepwise")}}, dtype, output);
      add(keywords, dtype, output, weight);
    }
    // A norm's result may take its weight's dtype.
    if (rope_.qk_norm.norm.scope != NormScope::none) add(keywords, dtype, weight, weight);
  }

  /// One tensor of a call. Without an offset, the call has no rotation.
  struct Part {
    std::int64_t channels;
    std::optional<std::int64_t> offset = 0;
    bool only_copied = false;
  };
  using Parts = std::vector<Part>;

  [[nodiscard]] Parts whole_heads(std::optional<std::int64_t> offset) const {
    return {{rope_.head_dim, offset}, {rope_.head_dim, offset}, {rope_.head_dim, offset, true}};
  }

  /// The ways in which engines divide q, k and v into tensors. The last part may repeat.
  [[nodiscard]] std::vector<Parts> arrangements() const {
    const Part rotated{rope_.rotary_dim};
    if (const std::int64_t latent = rope_.latent_dim; latent != 0) {
      return {{{rope_.head_dim, rope_.rotary_offset}, {latent + rope_.rotary_dim, latent}},
              {rotated, rotated, {latent, 0, true}}};
    }
    const Part rest{rope_.head_dim - rope_.rotary_dim, 0, true};
    if (rest.channels < 2) return {whole_heads(rope_.rotary_offset)};
    return {whole_heads(rope_.rotary_offset),
            {rotated, rotated, rest},
            {rotated, rotated, rest, rest, {rope_.head_dim, 0, true}}};
  }

  void add_parts(const Keywords& keywords, const Parts& parts, DType dtype) {
    const auto too_wide = [](const Part& part) { return part.channels > kMaxHeadDim; };
    if (std::ranges::any_of(parts, too_wide)) return;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    Plain::List rotate;
    Plain::List offsets;
    for (const Part& part : parts) {
      for (auto* list : {&inputs, &outputs})
        list->push_back(tensor(dtype, {kTokens, heads(), part.channels}));
      rotate.emplace_back(!part.only_copied);
      if (part.offset) offsets.emplace_back(*part.offset);
    }
    const Keywords own{{"rotate", rotate}, {"rotary_offset", offsets.empty() ? Plain() : offsets}};
    keep(make_call(inputs, outputs, keywords + own));
  }

  /// Each way to give the model's positions. Only frequencies serve `fractional` ones.
  std::vector<Keywords> placements(bool fractional) {
    std::vector<Keywords> all;
    const auto axes = static_cast<std::int64_t>(rope_.split.size());
    // Text alone is at one position on all axes of a shared ladder.
    if (axes == 1 || rope_.ladder == Ladder::shared) {
      all.push_back(sections());
      if (sections().empty()) all.push_back({{"positions", tensor(DType::int64, {kTokens})}});
      all.push_back(sections() + Keywords{{"cu_seqlens", tensor(DType::int64, {2})}});
    }
    if (axes == 1) return all;
    all.push_back(split() + Keywords{{"positions", tensor(DType::int64, {axes, kTokens})}});
    all.push_back(grid());
    if (fractional && !rope_.trained_grid.empty())
      all.push_back(grid() + Keywords{{"step", Plain::List(rope_.split.size(), 2)}});
    return all;
  }

  Keywords frequencies() { return {{"frequencies", tensor(DType::fp64, {rope_.rotary_dim / 2})}}; }

  Tensor tensor(DType dtype, const Extents& shape) {
    const Extents strides = dense_strides(shape);
    return {memory_.emplace_back(shape[0] * strides[0] * size_of(dtype)).data(), dtype, shape,
            strides};
  }

  [[nodiscard]] Keywords split() const {
    return {{"split", Plain::list_of(rope_.split)},
            {"round_robin", rope_.axis_order == AxisOrder::round_robin}};
  }

  [[nodiscard]] Keywords grid() const {
    return split() + Keywords{{"grid", Plain::List(rope_.split.size(), 1)}};
  }

  /// The split, where the pairing needs it even without axes.
  [[nodiscard]] Keywords sections() const {
    return rope_.pairing == Pairing::half_by_axis ? split() : Keywords{};
  }

  [[nodiscard]] Keywords channels(Pairing pairing) const {
    return {{"pairing", kPairingNames[static_cast<int>(pairing)]},
            {"rotary_dim", rope_.rotary_dim}};
  }

  /// The model's norm on heads of so many channels, if it has one.
  Keywords norm(DType weight, std::int64_t channels) {
    const ModelNorm& own = rope_.qk_norm;
    if (own.norm.scope == NormScope::none) return {};
    Keywords keywords{{"norm", kNormNames[static_cast<int>(own.norm.scope)]},
                      {"norm_kind", kNormKindNames[static_cast<int>(own.norm.kind)]},
                      {"norm_after", own.norm.after_rotation}};
    const std::int64_t length = channels * (own.head_weights ? heads() : 1);
    if (own.weight) keywords.push_back({"norm_weight", tensor(weight, {length})});
    if (own.bias) keywords.push_back({"norm_bias", tensor(weight, {length})});
    return keywords;
  }

  /// Weights for each head show only with several.
  [[nodiscard]] std::int64_t heads() const { return rope_.qk_norm.head_weights ? 2 : 1; }

  Keywords coefficients(DType dtype, bool per_channel, bool strided) {
    const auto table = [&] {
      Tensor made = tensor(dtype, {kTokens, rope_.rotary_dim / (per_channel ? 1 : 2)});
      if (strided) made.strides = {1, kTokens};
      return made;
    };
    return {{"cos", table()}, {"sin", table()}};
  }

  /// For whole heads, and for the rotated channels alone: on their own or as a slice of the heads.
  /// With a `weight`, after the model's norm if it has one.
  void add(const Keywords& keywords, DType input, DType output, std::optional<DType> weight = {}) {
    const auto keep_heads = [&](std::int64_t head_dim, std::int64_t start, std::int64_t channels,
                                std::int64_t offset) {
      Tensor q = tensor(input, {kTokens, heads(), head_dim});
      q.data = static_cast<char*>(q.data) + start * size_of(input);
      q.shape[2] = channels;
      Keywords own{{"rotary_offset", offset}};
      if (weight) own = own + norm(*weight, channels);
      keep(make_call({q}, {tensor(output, q.shape)}, keywords + own));
    };
    keep_heads(rope_.head_dim, 0, rope_.head_dim, rope_.rotary_offset);
    keep_heads(rope_.rotary_dim, 0, rope_.rotary_dim, 0);
    keep_heads(rope_.head_dim, rope_.rotary_offset, rope_.rotary_dim, 0);
  }

  /// Latent attention's whole q beside a k of the rotated channels alone.
  void add_narrow_key(const Keywords& keywords, DType dtype) {
    if (rope_.rotary_offset == 0) return;
    const auto q = [&] { return tensor(dtype, {kTokens, 1, rope_.head_dim}); };
    const auto k = [&] { return tensor(dtype, {kTokens, 1, rope_.rotary_dim}); };
    const Keywords offsets{{"rotary_offset", Plain::list_of(PerAxis{rope_.rotary_offset, 0})}};
    keep(make_call({q(), k()}, {q(), k()}, keywords + offsets));
  }

  void keep(const Call& call) { keep(make_plan(resolve(call)).operation); }

  void keep(const Operation& op) {
    const auto same = [&](const ModelCall& known) { return known.operation == op; };
    if (std::any_of(calls_.begin(), calls_.end(), same)) return;
    calls_.push_back({op, {}});
    if (rope_.heads == 0) return;
    calls_.back().heads = {rope_.heads, rope_.kv_heads == 0 ? rope_.heads : rope_.kv_heads};
  }

  const RopeDescription& rope_;
  std::vector<ModelCall>& calls_;
  std::deque<std::vector<char>> memory_;  // Never read: planning follows no pointer.
};

/// Calls `add(list, dtype, weight)` for each RoPE and each pair of types.
template <class Add>
std::vector<ModelCall> collect(const ModelDescription& model, const std::vector<DType>& dtypes,
                               bool autocast, const Add& add) {
  std::vector<ModelCall> calls;
  for (const RopeDescription& rope : model.ropes) {
    CallList list(rope, calls);
    for (const DType dtype : dtypes) {
      add(list, dtype, dtype);
      if (!autocast) continue;
      add(list, dtype, DType::fp32);
      // A norm of the model's own, with fp32 weights, hands on fp32.
      add(list, DType::fp32, DType::fp32);
    }
  }
  return calls;
}

}  // namespace

std::vector<ModelCall> model_calls(const ModelDescription& model, const std::vector<DType>& dtypes,
                                   bool autocast) {
  return collect(model, dtypes, autocast, [](CallList& list, DType dtype, DType weight) {
    list.add_patch(dtype, weight);
    list.add_rope_module(dtype, weight);
  });
}

std::vector<ModelCall> patch_calls(const ModelDescription& model, const std::vector<DType>& dtypes,
                                   bool autocast) {
  return collect(model, dtypes, autocast, std::mem_fn(&CallList::add_recorded_patch));
}

std::vector<ModelCall> serving_calls(const ModelDescription& model,
                                     const std::vector<DType>& dtypes, bool autocast) {
  return collect(model, dtypes, autocast, std::mem_fn(&CallList::add_serving));
}

std::vector<ModelCall> shift_calls(const ModelDescription& model,
                                   const std::vector<DType>& dtypes) {
  return collect(model, dtypes, false, std::mem_fn(&CallList::add_shifts));
}

}  // namespace ropejit::cli
