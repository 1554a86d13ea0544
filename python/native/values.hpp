#pragma once

// Python values as C++ ones. A value of the wrong type is an error that names its argument.
// The whole extension keeps to the stable ABI of Python 3.12, in the builds for other versions too.

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/fail.hpp"

namespace ropejit::python {

namespace nb = nanobind;

[[noreturn]] inline void refuse_type(std::string_view name, std::string_view wanted,
                                     nb::handle value) {
  const nb::str found(value.type().attr("__name__"));
  fail(ErrorCode::invalid_type, "{} must be {}, not {}", name, wanted, found.c_str());
}

/// A value of a request, which may be null.
inline nb::handle handle_of(const void* value) {
  return static_cast<PyObject*>(const_cast<void*>(value));
}

/// Takes over the result of a CPython call, which is null after an exception.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline bool is_sequence(nb::handle value) {
  return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

/// `length_of` and `item_of` take what `is_sequence` accepts.
inline std::size_t length_of(nb::handle sequence) {
  return static_cast<std::size_t>(Py_SIZE(sequence.ptr()));
}

inline nb::handle item_of(nb::handle sequence, std::size_t index) {
  PyObject* const items = sequence.ptr();
  const auto at = static_cast<Py_ssize_t>(index);
  const bool tuple = PyTuple_CheckExact(items) || !PyList_Check(items);
  return tuple ? PyTuple_GetItem(items, at) : PyList_GetItem(items, at);
}

/// Fills a place in a tuple from `PyTuple_New`.
inline void set_item(nb::handle tuple, std::size_t index, nb::object item) {
  PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(index), item.release().ptr());
}

inline bool is_true(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

/// Takes bools and numbers. A string such as "False", or a list, would be true by accident.
inline bool to_flag(nb::handle value, std::string_view name) {
  if (!PyLong_Check(value.ptr()) &&
      (PyNumber_Check(value.ptr()) == 0 || PyUnicode_Check(value.ptr()))) {
    refuse_type(name, "a bool", value);
  }
  return is_true(value);
}

/// Arrays are refused as numbers: converting one on a GPU would wait for its stream.
inline bool is_array(nb::handle value) { return nb::hasattr(value, "__dlpack__"); }

inline std::int64_t to_integer(nb::handle value, std::string_view name) {
  if (!PyLong_Check(value.ptr()) && (PyIndex_Check(value.ptr()) == 0 || is_array(value))) {
    refuse_type(name, "an int", value);
  }
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) refuse("{} is {}, which does not fit 64 bits", name, nb::repr(value).c_str());
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return number;
}

inline double to_real(nb::handle value, std::string_view name) {
  if (!PyFloat_Check(value.ptr()) && (PyNumber_Check(value.ptr()) == 0 || is_array(value))) {
    refuse_type(name, "a float", value);
  }
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1.0 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return number;
}

inline std::string_view to_text(nb::handle value, std::string_view name) {
  if (!PyUnicode_Check(value.ptr())) refuse_type(name, "a str", value);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

}  // namespace ropejit::python
