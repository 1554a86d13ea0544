#include "capi/values.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "request/dlpack.hpp"
#include "request/plain.hpp"

namespace ropejit::capi {
namespace {

constexpr std::array kOutputKeys{Key("out"), Key("inplace"), Key("out_dtype"), Key("out_layout"),
                                 Key("streams")};

bool is_option(std::int32_t key) {
  return key >= 0 && key < std::ssize(kWords) && kWords[key].keyword != nullptr &&
         std::ranges::count(kOutputKeys, Key::at(key)) == 0;
}

const RopejitValue& value_at(Request::Value value) {
  return *static_cast<const RopejitValue*>(value);
}

const RopejitValue& of_kind(Request::Value value, RopejitKind kind, std::string_view name) {
  constexpr std::array<std::string_view, 6> kKinds{"ROPEJIT_NONE",   "ROPEJIT_INTEGER",
                                                   "ROPEJIT_REAL",   "ROPEJIT_TEXT",
                                                   "ROPEJIT_TENSOR", "ROPEJIT_LIST"};
  const auto found = static_cast<std::size_t>(value_at(value).kind);
  if (found == kind) return value_at(value);
  fail(ErrorCode::invalid_type, "{} must be of kind {}, not {}", name, kKinds[kind],
       found < kKinds.size() ? kKinds[found] : "an unknown one");
}

void read_tensor(const DLTensor* view, std::string_view name, Tensor& tensor) {
  if (view == nullptr || (view->ndim > 0 && view->shape == nullptr))
    refuse("{} is null, or its shape is", name);
  if (!dlpack::is_reachable(view->device)) {
    refuse("{} is on device {} of DLPack's type {}; move it to the CPU or a CUDA device", name,
           view->device.device_id, static_cast<int>(view->device.device_type));
  }
  const std::optional<DType> dtype = dlpack::dtype_of(view->dtype);
  if (!dtype) {
    fail(
        ErrorCode::invalid_type,
        "{} has DLPack's type code {}, of {} bits and {} lanes; data and tables take a float type, "
        "and indices int32 or int64",
        name, view->dtype.code, view->dtype.bits, view->dtype.lanes);
  }
  tensor.dtype = *dtype;
  dlpack::read_view(*view, name, tensor);
  complete_extents(tensor);
}

RopejitValue tensor_value(const DLTensor* tensor) {
  RopejitValue value{};
  value.kind = ROPEJIT_TENSOR;
  value.tensor = tensor;
  return value;
}

RopejitValue list_value(const RopejitValue* items, std::size_t length) {
  RopejitValue value{};
  value.kind = ROPEJIT_LIST;
  value.items = items;
  value.length = length;
  return value;
}

/// The tensors of one call as a list.
class TensorList {
 public:
  TensorList(const DLTensor* tensors, std::size_t count, std::string_view name) {
    if (tensors == nullptr) refuse("{} is null", name);
    if (count < 1 || count > kMaxTensors)
      refuse("count is {}, but a call has 1 to {} tensors", count, kMaxTensors);
    for (std::size_t index = 0; index < count; ++index)
      items_[index] = tensor_value(&tensors[index]);
    list_ = list_value(items_.data(), count);
  }
  TensorList(const TensorList&) = delete;
  TensorList& operator=(const TensorList&) = delete;

  [[nodiscard]] Request::Value value() const { return &list_; }
  void leave_out(std::size_t index) { items_[index].kind = ROPEJIT_NONE; }

 private:
  std::array<RopejitValue, kMaxTensors> items_;
  RopejitValue list_;
};

class CRequest final : public Request {
 public:
  CRequest(const RopejitCall& call, Value out) {
    if (call.options == nullptr && call.option_count != 0) refuse("options is null");
    for (std::size_t index = 0; index < call.option_count; ++index) {
      const auto& [key, value] = call.options[index];
      if (key == -1) {
        refuse(
            "options[{}].key is -1, which ropejit_key gives for a name that it does not know; "
            "ropejit_last_error then suggests the nearest",
            index);
      }
      if (!is_option(key))
        refuse("options[{}].key is {}, which ropejit_key never gave", index, key);
      set(Key::at(key), value.kind == ROPEJIT_NONE ? nullptr : &value);
    }
    set("out", out);
  }

  bool is_none(Value value) const override { return value_at(value).kind == ROPEJIT_NONE; }
  bool is_real(Value value) const override { return value_at(value).kind == ROPEJIT_REAL; }
  bool is_text(Value value) const override { return value_at(value).kind == ROPEJIT_TEXT; }
  bool is_list(Value value) const override { return value_at(value).kind == ROPEJIT_LIST; }
  bool is_tensor(Value value) const override { return value_at(value).kind == ROPEJIT_TENSOR; }

  bool is_zero(Value value) const override {
    return value_at(value).kind == ROPEJIT_INTEGER && value_at(value).integer == 0;
  }

  Value item(Value list, std::size_t index) const override { return &value_at(list).items[index]; }

  std::size_t length(Value list, std::string_view name) const override {
    const RopejitValue& own = of_kind(list, ROPEJIT_LIST, name);
    if (own.items == nullptr && own.length != 0) refuse("the items of {} are null", name);
    return own.length;
  }

  bool as_flag(Value value, std::string_view name) const override {
    return as_integer(value, name) != 0;
  }

  std::int64_t as_integer(Value value, std::string_view name) const override {
    return of_kind(value, ROPEJIT_INTEGER, name).integer;
  }

  double as_real(Value value, std::string_view name) const override {
    const RopejitValue& own = value_at(value);
    return own.kind == ROPEJIT_INTEGER ? static_cast<double>(own.integer)
                                       : of_kind(value, ROPEJIT_REAL, name).real;
  }

  std::string_view as_text(Value value, std::string_view name) const override {
    const char* const text = of_kind(value, ROPEJIT_TEXT, name).text;
    if (text == nullptr) refuse("the text of {} is null", name);
    return text;
  }

  void read(Value value, std::string_view name, Tensor& tensor) const override {
    read_tensor(of_kind(value, ROPEJIT_TENSOR, name).tensor, name, tensor);
  }
};

void read_gradients(const Request& request, const RopejitValue& list, std::string_view name,
                    Tensor Gradient::*member, Gradients& gradients) {
  if (request.is_none(&list)) return;
  request.count_items(&list, name, gradients.size(), gradients.size());
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Request::Value given = request.item(&list, index);
    if (!request.is_none(given)) request.read(given, name, gradients[index].*member);
  }
}

}  // namespace

Key option_named(std::string_view name) {
  const Key key = key_named(name);
  if (std::ranges::count(kOutputKeys, key) != 0) {
    refuse("{} is an option only in Python; pass each output in RopejitCall's outputs", name);
  }
  return key;
}

Call call_of(const RopejitCall& call) {
  const TensorList tensors(call.tensors, call.count, "tensors");
  const TensorList outputs(call.outputs, call.count, "outputs");
  // As in Python, `out` has nothing for a tensor in place, which slots then cannot scatter.
  TensorList out(call.outputs, call.count, "outputs");
  for (std::size_t index = 0; index < call.count; ++index) {
    const DLTensor& input = call.tensors[index];
    const DLTensor& output = call.outputs[index];
    if (input.data != nullptr && input.data == output.data &&
        input.byte_offset == output.byte_offset) {
      out.leave_out(index);
    }
  }
  return translate(CRequest(call, out.value()), tensors.value(), outputs.value());
}

bool is_shift(const RopejitCall& call) { return CRequest(call, nullptr).has("by"); }

Shift shift_of(const RopejitCall& call) {
  if (call.tensors == nullptr) refuse("tensors is null");
  std::vector<RopejitValue> items;
  for (const DLTensor* tensors : {call.tensors, call.outputs}) {
    for (std::size_t index = 0; index < call.count && tensors != nullptr; ++index)
      items.push_back(tensor_value(&tensors[index]));
  }
  const RopejitValue keys = list_value(items.data(), call.count);
  const RopejitValue out = list_value(items.data() + call.count, call.count);
  return translate_shift(CRequest(call, call.outputs == nullptr ? nullptr : &out), &keys);
}

Tensor workspace_of(const DLTensor* workspace) {
  Tensor tensor;
  if (workspace != nullptr) read_tensor(workspace, "workspace", tensor);
  return tensor;
}

Call without_outputs(const RopejitCall& call) {
  const TensorList tensors(call.tensors, call.count, "tensors");
  return translate(CRequest(call, tensors.value()), tensors.value(), tensors.value());
}

Backward backward_of(const RopejitCall& forward, const RopejitGradients& gradients) {
  const TensorList tensors(forward.tensors, forward.count, "tensors");
  const TensorList outputs(gradients.outputs, forward.count, "gradients.outputs");
  const TensorList inputs(gradients.inputs, forward.count, "gradients.inputs");
  const CRequest request(forward, outputs.value());
  Backward backward = translate_backward(request, tensors.value(), outputs.value(), inputs.value());
  read_gradients(request, gradients.norm_weight, "gradients.norm_weight", &Gradient::norm_weight,
                 backward.gradients);
  read_gradients(request, gradients.norm_bias, "gradients.norm_bias", &Gradient::norm_bias,
                 backward.gradients);
  backward.workspace = workspace_of(gradients.workspace);
  return backward;
}

}  // namespace ropejit::capi
