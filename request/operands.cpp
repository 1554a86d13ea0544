#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "base/names.hpp"
#include "request/reader.hpp"

namespace ropejit {
namespace {

constexpr std::array<std::string_view, kMaxTensors> kInputNames{
    "tensors[0]", "tensors[1]", "tensors[2]", "tensors[3]", "tensors[4]", "tensors[5]"};
constexpr std::array<std::string_view, kMaxTensors> kOutputNames{"out[0]", "out[1]", "out[2]",
                                                                 "out[3]", "out[4]", "out[5]"};

class OperandReader : OptionReader {
 public:
  OperandReader(const Request& request, Call& call) : OptionReader(request), call_(call) {}

  void read_operands(Value tensors, Value outputs, std::size_t count) {
    call_.layout = read_layout();
    const bool packed_tokens = request_.text("layout", "") == "thd";
    for (std::size_t index = 0; index < count; ++index) {
      Operand& operand = call_.tensors.emplace_back();
      read_heads(request_.item(tensors, index), kInputNames[index], operand.input, false);
      if (packed_tokens && operand.input.shape.size() != 3) {
        refuse("layout 'thd' takes [tokens, heads, head_dim], but {} is [{}]", kInputNames[index],
               fmt::join(operand.input.shape, ", "));
      }
      if (request_.item(outputs, index) == request_.item(tensors, index)) {
        operand.output = operand.input;
      } else {
        read_heads(request_.item(outputs, index), kOutputNames[index], operand.output);
      }
    }
    if (request_.has("streams"))
      refuse("streams is for new outputs; give each tensor a token_offset and its part in out");
    if (request_.has("fused")) split_fused();
    read_caches();
    read_scaling(call_.scaling);
    for (std::size_t index = 0; index < call_.tensors.size(); ++index) read_treatment(index);
  }

 private:
  void read_caches() {
    for (const Key key : {Key("to_slots"), Key("cache_layout"), Key("page_table")})
      require(key, "slots");
    read_option("slots", call_.slots);
    read_pages(call_.pages, call_.cache_layout);
  }

  /// Replaces the one operand by its parts along the heads.
  void split_fused() {
    SmallList<std::int64_t, kMaxTensors> parts;
    read_integers("fused", parts);
    const struct { Tensor input, output; } whole{call_.tensors[0].input, call_.tensors[0].output};
    const Extents& shape = whole.input.shape;
    if (call_.tensors.size() != 1 || shape.size() < 3 || whole.output.shape != shape) {
      refuse("fused takes one tensor with heads, and an output of the same shape");
    }
    const std::size_t dim = shape.size() == 3 || call_.layout == Layout::bhsd ? 1 : 2;
    const std::int64_t all = shape[dim] * (shape.size() == 5 ? shape[dim + 1] : 1);
    if (const Value asked = request_.of_tensor("out_heads", 0, 1);
        asked != nullptr && request_.as_integer(asked, "out_heads") != all)
      refuse("fused keeps the tensor's {} heads; leave out out_heads", all);
    const auto refuse_parts = [&] {
      refuse("fused is ({}), which does not add up to the {} heads of a tensor [{}]",
             fmt::join(parts, ", "), shape[dim], fmt::join(shape, ", "));
    };
    std::int64_t first = 0;
    for (std::size_t index = 0; index < parts.size(); ++index) {
      const std::int64_t heads = parts[index];
      if (heads < 0 || heads > shape[dim] - first) refuse_parts();
      Operand& part = index == 0 ? call_.tensors[0] : call_.tensors.emplace_back();
      part.input = whole.input;
      part.output = whole.output;
      for (Tensor* tensor : {&part.input, &part.output}) {
        tensor->shape[dim] = heads;
        if (tensor->data == nullptr || heads == 0) continue;
        tensor->data = static_cast<char*>(tensor->data) +
                       first * tensor->strides[dim] * size_of(tensor->dtype);
      }
      first += heads;
    }
    if (first != shape[dim]) refuse_parts();
  }

  [[nodiscard]] Hadamard read_hadamard(Value place) const {
    if (!request_.is_text(place))
      return request_.as_flag(place, "hadamard") ? Hadamard::after : Hadamard::none;
    const std::string_view word = request_.as_text(place, "hadamard");
    if (word != "before") refuse("hadamard is '{}'; use True, False or 'before'", word);
    return Hadamard::before;
  }

  /// The options that may differ from one operand to the next.
  void read_treatment(std::size_t index) {
    const std::size_t count = call_.tensors.size();
    const auto value_of = [&](Key key) { return request_.of_tensor(key, index, count); };
    Operand& operand = call_.tensors[index];
    if (const Value rotate = value_of("rotate"); rotate != nullptr) {
      operand.rotate = request_.as_flag(rotate, "rotate");
    }
    if (request_.has("norm") && request_.is_list(request_.get("norm")))
      operand.normalise = value_of("norm") != nullptr;
    for (const VectorWord& vector : kVectorWords) {
      // A single vector is meant for the tensors that can use it.
      const bool treated =
          vector.of_norm() ? operand.normalise.value_or(operand.rotate) : operand.rotate;
      const Key key = Key::at(vector.row);
      if (const Value given = value_of(key);
          given != nullptr && (treated || request_.is_list(request_.get(key)))) {
        request_.read(given, key.text(), operand.*vector.member);
      }
    }
    // So is a single transform.
    if (const Value place = value_of("hadamard");
        place != nullptr && (operand.rotate || request_.is_list(request_.get("hadamard")))) {
      operand.hadamard = read_hadamard(place);
    }
    read_scale(value_of("out_scale"), operand.scale, operand.scale_tensor);
    if (const Value heads = request_.has("fused") ? nullptr : value_of("out_heads"))
      operand.out_heads = request_.as_integer(heads, "out_heads");
    if (const Value scales = value_of("dynamic_scale"); scales != nullptr)
      request_.read(scales, "dynamic_scale", operand.dynamic_scale);
    if (const Value back = value_of("write_back"); back != nullptr) {
      operand.write_back = request_.as_flag(back, "write_back");
      if (operand.write_back && request_.has("fused"))
        refuse("write_back and fused exclude each other; pass the parts as tensors");
    }
    if (request_.has("slots")) {
      const Value to_slots = value_of("to_slots");
      operand.to_slots = to_slots == nullptr || request_.as_flag(to_slots, "to_slots");
      if (operand.to_slots && (request_.has("fused") || value_of("out") == nullptr)) {
        refuse("slots choose rows of a cache, but {} has none; pass it in out, or unset to_slots",
               kInputNames[index]);
      }
    }
  }

  Call& call_;
};

}  // namespace

void read_operands(const Request& request, Request::Value tensors, Request::Value outputs,
                   std::size_t count, Call& call) {
  OperandReader(request, call).read_operands(tensors, outputs, count);
}

}  // namespace ropejit
