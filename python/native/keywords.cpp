#include "python/native/keywords.hpp"

#include <algorithm>

namespace ropejit::python {
namespace {

std::size_t index_of_keyword(nb::handle name) {
  // Names in Python source are interned, so comparing pointers finds nearly all of them.
  static const auto interned = [] {
    std::array<PyObject*, std::size(kWords)> names{};
    std::ranges::transform(kWords, names.begin(), [](const Word& word) {
      if (word.keyword == nullptr) return static_cast<PyObject*>(nullptr);
      return checked(PyUnicode_InternFromString(word.keyword)).release().ptr();
    });
    return names;
  }();
  if (const auto* found = std::ranges::find(interned, name.ptr()); found != interned.end()) {
    return static_cast<std::size_t>(found - interned.begin());
  }
  return key_named(to_text(name, "an option's name")).index();
}

}  // namespace

Keywords::Keywords(const PyTorch& torch, const nb::dict& options, Access access)
    : torch_(torch), access_(access) {
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t next = 0; PyDict_Next(options.ptr(), &next, &name, &value) != 0;) {
    const std::size_t index = index_of_keyword(name);
    if (value != Py_None) set(Key::at(index), value);
  }
}

}  // namespace ropejit::python
