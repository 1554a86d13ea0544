#include "request/translate.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "base/names.hpp"
#include "request/reader.hpp"

namespace ropejit {
namespace {

/// Reads what is done to the operands: coefficients, positions, channels and the norm.
class ArithmeticReader : OptionReader {
 public:
  ArithmeticReader(const Request& request, Call& call) : OptionReader(request), call_(call) {}

  void read_coefficients() {
    using Kind = Coefficients::Kind;
    require("cos", "sin");
    require("sin", "cos");
    constexpr std::array<std::pair<Key, Kind>, 5> kSources{
        {{Key("cos"), Kind::cos_sin},
         {Key("table"), Kind::packed},
         {Key("angles"), Kind::angles},
         {Key("matrices"), Kind::matrices},
         {Key("frequencies"), Kind::frequencies}}};
    Coefficients& coefficients = call_.coefficients;
    const Key* chosen = nullptr;
    for (const auto& [key, kind] : kSources) {
      if (!request_.has(key)) continue;
      if (chosen != nullptr) exclude(*chosen, {key});
      chosen = &key;
      coefficients.kind = kind;
      read_option(key, coefficients.first);
    }
    if (chosen == nullptr && !request_.has("norm")) {
      refuse(
          "the call has no coefficients; give cos and sin as keywords, as in apply(q, k, cos=cos, "
          "sin=sin), or one of table, angles, matrices and frequencies");
    }
    read_option("sin", coefficients.second);

    if (request_.has("table") && kComplexTypes.has(coefficients.first.dtype)) {
      coefficients.kind = Kind::complex;
    }
    coefficients.scale = request_.real("scale", 1.0);
    if (request_.has("check_columns")) coefficients.check_columns = request_.flag("check_columns");
    call_.conjugate = request_.flag("conjugate");
    read_choice("rounding", kRoundingNames, call_.rounding);
  }

  void read_positions() {
    require("origin", "grid");
    require("step", "grid");
    if (request_.has("positions")) {
      exclude("positions", {"grid", "cu_seqlens", "offset"});
      read_option("positions", call_.positions.emplace<Ids>().ids);
    } else if (request_.has("grid")) {
      exclude("grid", {"cu_seqlens", "offset"});
      read_grid(call_.positions.emplace<Grid>());
    } else if (request_.has("cu_seqlens")) {
      auto& packed = call_.positions.emplace<Packed>();
      read_option("cu_seqlens", packed.cu_seqlens);
      read_offset(request_.get("offset"), "offset", packed.offset, packed.offsets);
    } else {
      auto& linear = std::get<Linear>(call_.positions);
      read_offset(request_.get("offset"), "offset", linear.offset, linear.offsets);
    }
    read_each("token_offset", call_.shard.token_offset, &Operand::token_offset);
    call_.shard.partial = request_.has("token_offset");
    read_pair("context_parallel", call_.shard.context_size, call_.shard.context_rank);
    read_pair("token_range", call_.token_range.begin, call_.token_range.end);
  }

  /// After the operands and positions, on which the default split depends.
  void read_channels() {
    call_.pairing = read_pairing();
    refuse_empty_windows();
    read_each("rotary_dim", call_.rotary_dim, &Operand::rotary_dim);
    read_each("rotary_offset", call_.rotary_offset, &Operand::rotary_offset);
    if (request_.flag("round_robin")) call_.axis_order = AxisOrder::round_robin;
    if (request_.has("split")) {
      read_integers("split", call_.split);
    } else if (grid_axes() == 3) {
      const std::int64_t head_dim = *(call_.tensors[0].input.shape.end() - 1);
      std::int64_t width = call_.rotary_dim;
      for (const Operand& each : call_.tensors)
        width = std::max(width, each.rotary_dim.value_or(0));
      const std::int64_t pairs = (width != 0 ? width : head_dim) / 2;
      call_.split = {pairs - 2 * (pairs / 3), pairs / 3, pairs / 3};
    }
  }

  void read_norm() {
    for (const Key key : {Key("norm_weight"), Key("norm_bias"), Key("norm_kind"), Key("norm_eps"),
                          Key("norm_offset")})
      require(key, "norm");
    call_.norm.epsilon = request_.real("norm_eps", call_.norm.epsilon);
    call_.norm.weight_offset = request_.real("norm_offset", 0.0);
    if (request_.flag("norm_after")) require("norm_after", "norm");
    call_.norm.after_rotation = request_.flag("norm_after");
    read_choice("norm_kind", kNormKindNames, call_.norm.kind);
    for (std::size_t index = 0; index < call_.tensors.size() && request_.has("norm"); ++index) {
      const Value given = request_.of_tensor("norm", index, call_.tensors.size());
      if (given == nullptr) continue;
      if (!request_.is_text(given))
        fail(ErrorCode::invalid_type, "norm must be 'per_head', 'across_heads' or None");
      const std::string_view word = request_.as_text(given, "norm");
      const NormScope scope = find_named<NormScope>(kNormNames, word).value_or(NormScope::none);
      if (scope == NormScope::none)
        refuse("norm is '{}'; use 'per_head', 'across_heads' or None", word);
      if (call_.norm.scope != NormScope::none && call_.norm.scope != scope)
        refuse("norm has both 'per_head' and 'across_heads'; make a call for each");
      call_.norm.scope = scope;
    }
    if (request_.has("norm") && call_.norm.scope == NormScope::none)
      refuse("norm has None for every tensor; leave it out");
  }

  /// [batch, tokens, heads * head_dim] also reads as [tokens, heads, head_dim], of which a part
  /// rotates. A table with a row for each of those "heads" suggests the first.
  void refuse_flattened_heads() const {
    const Extents& shape = call_.tensors[0].input.shape;
    const Coefficients& table = call_.coefficients;
    const std::size_t trailing = table.kind == Coefficients::Kind::matrices ? 4 : 2;
    if (shape.size() != 3 || table.first.shape.size() < trailing) return;
    for (const Key key : {Key("layout"), Key("head_dim"), Key("rotary_dim"), Key("fused"),
                          Key("positions"), Key("cu_seqlens"), Key("grid")}) {
      if (request_.has(key)) return;
    }
    const std::int64_t* const sizes = table.first.shape.end() - trailing;
    const std::int64_t rows = sizes[0];
    const std::int64_t columns = sizes[1];
    const std::int64_t channels_per_column = table.kind == Coefficients::Kind::packed ? 1 : 2;
    if (rows != shape[1] || rows == shape[0] || columns < 1 || shape[2] % columns != 0 ||
        shape[2] / columns <= channels_per_column) {
      return;
    }
    refuse(
        "a tensor [{}] under a table of {} rows may be [batch, tokens, heads * head_dim] or "
        "[tokens, heads, head_dim]; pass head_dim for the first, or layout='thd' for the second",
        fmt::join(shape, ", "), rows);
  }

 private:
  /// In a `Call`, 0 stands for the default.
  void refuse_empty_windows() const {
    const std::size_t count = request_.has("rotary_dim") ? call_.tensors.size() : 0;
    for (std::size_t index = 0; index < count; ++index) {
      const Value width = request_.of_tensor("rotary_dim", index, count);
      if (width == nullptr || !call_.tensors[index].rotate) continue;
      if (request_.as_integer(width, "rotary_dim") != 0) continue;
      refuse(
          "rotary_dim is 0, which may mean no channel or all; pass rotate=False for none, or None "
          "for as many as the coefficients have");
    }
  }

  /// One integer for the call, or a list with one for each operand, where None counts as 0.
  void read_each(Key key, std::int64_t& shared, std::optional<std::int64_t> Operand::*own) {
    if (!request_.has(key)) return;
    if (!request_.is_list(request_.get(key))) {
      shared = request_.integer(key);
      return;
    }
    for (std::size_t index = 0; index < call_.tensors.size(); ++index) {
      const Value value = request_.of_tensor(key, index, call_.tensors.size());
      call_.tensors[index].*own = value == nullptr ? 0 : request_.as_integer(value, key.text());
    }
  }

  /// An item that is None keeps its default.
  void read_pair(Key key, std::int64_t& first, std::int64_t& second) const {
    if (!request_.has(key)) return;
    const Value pair = request_.get(key);
    request_.count_items(pair, key.text(), 2, 2);
    if (!request_.is_none(request_.item(pair, 0)))
      first = request_.as_integer(request_.item(pair, 0), key.text());
    if (!request_.is_none(request_.item(pair, 1)))
      second = request_.as_integer(request_.item(pair, 1), key.text());
  }

  void read_offset(Value value, std::string_view name, std::int64_t& number, Tensor& tensor) const {
    if (value == nullptr) return;
    if (request_.is_tensor(value)) {
      request_.read(value, name, tensor);
    } else {
      number = request_.as_integer(value, name);
    }
  }

  void read_grid(Grid& grid) const {
    if (request_.is_tensor(request_.get("grid"))) {
      read_option("grid", grid.sample_sizes);
    } else {
      read_integers("grid", grid.sizes);
    }
    if (const Value steps = request_.get("step"); steps != nullptr) {
      const std::size_t axes = request_.count_items(steps, "step", 1, kMaxAxes);
      for (std::size_t axis = 0; axis < axes; ++axis)
        grid.step.push_back(request_.as_real(request_.item(steps, axis), "step"));
    }
    if (!request_.has("origin")) return;
    const std::size_t axes = request_.count_items(request_.get("origin"), "origin", 1, kMaxAxes);
    bool fractional = false;
    for (std::size_t axis = 0; axis < axes; ++axis) {
      const Value start = request_.item(request_.get("origin"), axis);
      std::int64_t& whole = grid.origin.emplace_back();
      double& shift = grid.shift.emplace_back();
      if (!request_.is_tensor(start) && request_.is_real(start)) {
        shift = request_.as_real(start, "origin");
        fractional = true;
      } else if (axis == 0) {
        read_offset(start, "origin[0]", whole, grid.start_frames);
      } else {
        whole = request_.as_integer(start, "origin");
      }
    }
    if (!fractional) grid.shift = {};
  }

  [[nodiscard]] std::int64_t grid_axes() const {
    const auto* grid = std::get_if<Grid>(&call_.positions);
    if (grid == nullptr) return 0;
    if (grid->sample_sizes.given()) return *(grid->sample_sizes.shape.end() - 1);
    return static_cast<std::int64_t>(grid->sizes.size());
  }

  Call& call_;
};

}  // namespace

Call translate(const Request& request, Request::Value tensors, Request::Value outputs) {
  const std::size_t count = request.count_items(tensors, "tensors", 1, kMaxTensors);
  request.count_items(outputs, "out", count, count);
  for (const Key key : {Key("by"), Key("out_slots"), Key("out_dynamic_scale")}) {
    if (request.has(key))
      fail(ErrorCode::invalid_type, "{} is an option of Rope.shift and ropejit_shift alone",
           key.text());
  }
  Call call;
  read_operands(request, tensors, outputs, count, call);
  ArithmeticReader reader(request, call);
  reader.read_coefficients();
  reader.read_positions();
  reader.read_channels();
  reader.read_norm();
  reader.refuse_flattened_heads();
  if (request.has("dependent_launch")) call.dependent_launch = request.flag("dependent_launch");
  return call;
}

Backward translate_backward(const Request& request, Request::Value tensors,
                            Request::Value output_gradients, Request::Value input_gradients) {
  // Gradients are shaped like outputs, so `head_dim` and `fused` divide them in the same way.
  Backward backward{translate(request, tensors, output_gradients)};
  const Call written = translate(request, tensors, input_gradients);
  for (std::size_t index = 0; index < written.tensors.size(); ++index) {
    backward.gradients.push_back(
        {backward.forward.tensors[index].output, written.tensors[index].output});
  }
  return backward;
}

}  // namespace ropejit
