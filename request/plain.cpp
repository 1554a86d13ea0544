#include "request/plain.hpp"

#include "base/fail.hpp"
#include "request/translate.hpp"

namespace ropejit {
namespace {

template <class T>
const T* held(Request::Value value) {
  return std::get_if<T>(&static_cast<const Plain*>(value)->value);
}

template <class T>
const T& required(Request::Value value, std::string_view name, std::string_view wanted) {
  const T* const found = held<T>(value);
  if (found == nullptr) fail(ErrorCode::invalid_type, "{} must be {}", name, wanted);
  return *found;
}

class PlainRequest final : public Request {
 public:
  PlainRequest(const std::vector<Keyword>& keywords, const Plain* outputs) {
    for (const auto& [key, value] : keywords)
      set(key, held<std::monostate>(&value) != nullptr ? nullptr : &value);
    set("out", outputs);
  }

  bool is_none(Value value) const override { return held<std::monostate>(value) != nullptr; }
  bool is_text(Value value) const override { return held<std::string_view>(value) != nullptr; }
  bool is_list(Value value) const override { return held<Plain::List>(value) != nullptr; }
  bool is_tensor(Value value) const override { return held<Tensor>(value) != nullptr; }

  bool is_real(Value value) const override { return held<double>(value) != nullptr; }

  bool is_zero(Value value) const override {
    const auto* const number = held<std::int64_t>(value);
    return number != nullptr && *number == 0;
  }

  Value item(Value list, std::size_t index) const override {
    return &required<Plain::List>(list, "the value", "a list").at(index);
  }

  std::size_t length(Value list, std::string_view name) const override {
    return required<Plain::List>(list, name, "a list").size();
  }

  bool as_flag(Value value, std::string_view name) const override {
    return required<std::int64_t>(value, name, "a bool") != 0;
  }

  std::int64_t as_integer(Value value, std::string_view name) const override {
    return required<std::int64_t>(value, name, "an integer");
  }

  double as_real(Value value, std::string_view name) const override {
    const auto* const whole = held<std::int64_t>(value);
    return whole != nullptr ? static_cast<double>(*whole)
                            : required<double>(value, name, "a number");
  }

  std::string_view as_text(Value value, std::string_view name) const override {
    return required<std::string_view>(value, name, "text");
  }

  void read(Value value, std::string_view name, Tensor& tensor) const override {
    tensor = required<Tensor>(value, name, "a tensor");
    complete_extents(tensor);
  }
};

}  // namespace

Call make_call(const std::vector<Tensor>& tensors, const std::vector<Tensor>& outputs,
               const std::vector<Keyword>& keywords) {
  const Plain inputs = Plain::list_of(tensors);
  const Plain results = Plain::list_of(outputs);
  return translate(PlainRequest(keywords, &results), &inputs, &results);
}

Shift make_shift(const std::vector<Tensor>& keys, const std::vector<Tensor>& outputs,
                 const std::vector<Keyword>& keywords) {
  const Plain inputs = Plain::list_of(keys);
  const Plain results = Plain::list_of(outputs);
  return translate_shift(PlainRequest(keywords, outputs.empty() ? nullptr : &results), &inputs);
}

void complete_extents(Tensor& tensor) {
  if (tensor.shape.empty()) tensor.shape.push_back(1);
  if (tensor.strides.empty()) tensor.strides = dense_strides(tensor.shape);
}

Extents dense_strides(const Extents& shape) {
  Extents strides = shape;
  std::int64_t step = 1;
  for (std::size_t d = shape.size(); d-- > 0; step *= shape[d]) strides[d] = step;
  return strides;
}

}  // namespace ropejit
