#pragma once

// The `__slots__` of the package's own objects, read and written where they lie. Looking them up by
// name would take a third of the time of a repeated call of `patch`.

#include <algorithm>
#include <cstring>
#include <utility>

#include "python/native/values.hpp"

#if PY_VERSION_HEX < 0x030C0000
#include <structmember.h>
#endif

namespace ropejit::python {

/// One slot of one class, and of its subclasses. It is found in the first object that it is given.
class Slot {
 public:
  constexpr explicit Slot(const char* name) : name_(name) {}

  nb::handle operator()(nb::handle object) { return place(object); }

  void set(nb::handle object, nb::handle value) {
    Py_XDECREF(std::exchange(place(object), value.inc_ref().ptr()));
  }

 private:
  PyObject*& place(nb::handle object) {
    if (offset_ == 0) offset_ = find(Py_TYPE(object.ptr()));
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  Py_ssize_t find(PyTypeObject* type) const {
    for (; type != nullptr; type = static_cast<PyTypeObject*>(PyType_GetSlot(type, Py_tp_base))) {
      const auto* member = static_cast<PyMemberDef*>(PyType_GetSlot(type, Py_tp_members));
      for (; member != nullptr && member->name != nullptr; ++member) {
        if (std::strcmp(member->name, name_) == 0) return member->offset;
      }
    }
    refuse("the extension expects a slot '{}'; rebuild it", name_);
  }

  const char* name_;
  Py_ssize_t offset_ = 0;
};

}  // namespace ropejit::python
