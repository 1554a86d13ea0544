#pragma once

#include "python/native/pytorch.hpp"
#include "python/native/values.hpp"
#include "request/request.hpp"

namespace ropejit::python {

/// The options of one call, borrowed from their dict. An option set to None counts as not given.
class Keywords final : public Request {
 public:
  Keywords(const PyTorch& torch, const nb::dict& options, Access access = {});

  /// A null handle where the option is not given.
  nb::handle operator[](Key key) const { return handle_of(get(key)); }

  bool is_none(Value value) const override { return value == Py_None; }
  bool is_text(Value value) const override { return PyUnicode_Check(handle_of(value).ptr()); }
  bool is_list(Value value) const override { return is_sequence(handle_of(value)); }
  bool is_tensor(Value value) const override { return torch_.is_tensor(handle_of(value)); }

  bool is_real(Value value) const override {
    PyObject* const object = handle_of(value).ptr();
    return PyNumber_Check(object) != 0 && PyIndex_Check(object) == 0;
  }

  bool is_zero(Value value) const override {
    return PyLong_Check(handle_of(value).ptr()) && !is_true(handle_of(value));
  }

  Value item(Value list, std::size_t index) const override {
    return item_of(handle_of(list), index).ptr();
  }

  std::size_t length(Value list, std::string_view name) const override {
    if (!is_list(list)) refuse_type(name, "a tuple or list", handle_of(list));
    return length_of(handle_of(list));
  }

  bool as_flag(Value value, std::string_view name) const override {
    return to_flag(handle_of(value), name);
  }

  std::int64_t as_integer(Value value, std::string_view name) const override {
    return to_integer(handle_of(value), name);
  }

  double as_real(Value value, std::string_view name) const override {
    return to_real(handle_of(value), name);
  }

  std::string_view as_text(Value value, std::string_view name) const override {
    return to_text(handle_of(value), name);
  }

  void read(Value value, std::string_view name, Tensor& tensor) const override {
    torch_.read(handle_of(value), name, access_, tensor);
  }

 private:
  const PyTorch& torch_;
  Access access_;
};

}  // namespace ropejit::python
