#include "python/native/sites.hpp"

#include <algorithm>
#include <array>

namespace ropejit::python {
namespace {

template <std::size_t kSize>
struct Text {
  consteval Text(const char (&text)[kSize]) {  // NOLINT(*-explicit-*): it stands for a literal.
    std::copy_n(text, kSize, letters);
  }
  char letters[kSize]{};
};

template <Text kText>
nb::handle interned() {
  static PyObject* const text = checked(PyUnicode_InternFromString(kText.letters)).release().ptr();
  return text;
}

template <Text kName>
nb::object get(nb::handle object) {
  return checked(PyObject_GetAttr(object.ptr(), interned<kName>().ptr()));
}

template <Text kName>
void set(nb::handle object, nb::handle value) {
  if (PyObject_SetAttr(object.ptr(), interned<kName>().ptr(), value.ptr()) != 0) {
    throw nb::python_error();
  }
}

template <class... Items>
nb::object tuple_of(const Items&... items) {
  return checked(PyTuple_Pack(sizeof...(items), items.ptr()...));
}

template <class... Arguments>
nb::object invoke(nb::handle function, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> given{arguments.ptr()...};
  return checked(PyObject_Vectorcall(function.ptr(), given.data(), given.size(), nullptr));
}

/// Null where the dict lacks the key, or the key cannot be hashed.
nb::object look_up(nb::handle dict, nb::handle key) {
  PyObject* const found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::borrow(found);
}

/// A tuple of `change(item)` for each item of a tuple or a list. Null if one of those is.
template <class Change>
nb::object map_items(nb::handle items, const Change& change) {
  nb::object tuple = checked(PyTuple_New(Py_SIZE(items.ptr())));
  for (std::size_t index = 0; index < length_of(items); ++index) {
    nb::object item = change(item_of(items, index));
    if (!item.is_valid()) return {};
    set_item(tuple, index, std::move(item));
  }
  return tuple;
}

/// What equals `expressions.encode(value)`. Null for all but ints, text, slices and their tuples.
nb::object encode(nb::handle value, bool takes_lists) {
  PyObject* const object = value.ptr();
  if (PyLong_CheckExact(object) || PyUnicode_CheckExact(object) || value.is_none() ||
      object == Py_Ellipsis) {
    return nb::borrow(value);
  }
  if (PySlice_Check(object)) {
    return encode(
        tuple_of(get<"start">(value), get<"stop">(value), get<"step">(value), interned<"slice">()),
        false);
  }
  if (!PyTuple_Check(object) && !(takes_lists && PyList_CheckExact(object))) return {};
  return map_items(value, [&](nb::handle item) { return encode(item, takes_lists); });
}

nb::object new_object(nb::handle type) {
  static const auto create =
      reinterpret_cast<newfunc>(PyType_GetSlot(&PyBaseObject_Type, Py_tp_new));
  return checked(create(reinterpret_cast<PyTypeObject*>(type.ptr()), nb::tuple().ptr(), nullptr));
}

nb::object new_source(nb::handle tensor) {
  nb::object source = checked(PyList_New(1));
  PyList_SetItem(source.ptr(), 0, tensor.inc_ref().ptr());
  return source;
}

}  // namespace

struct Sites::Inputs {
  nb::dict sources;
  nb::list numbers;  ///< Of the tensors that are real.
  bool is_waiting = false;
};

Sites::Sites(const PyTorch& (*torch)(), nb::handle lazy_type, nb::handle family_type,
             nb::handle describe)
    : torch_(torch),
      lazy_type_(nb::borrow(lazy_type)),
      family_type_(nb::borrow(family_type)),
      describe_(nb::borrow(describe)) {}

/// The value of a `Lazy` that is not real yet and that nothing has been written to, or else null.
nb::object Sites::current(nb::handle lazy) const {
  const nb::object family = get<"family">(lazy);
  const bool is_current = get<"root">(lazy).is(get<"root">(family)) &&
                          get<"_tensor">(lazy).is_none() &&
                          get<"grad">(family).is(torch_().is_grad_enabled() ? Py_True : Py_False);
  return is_current ? get<"value">(lazy) : nb::object();
}

nb::object Sites::key_of(nb::handle read) const {
  const nb::object tensors = map_items(item_of(read, 1), [&](nb::handle value) {
    nb::object key = value.type().is(lazy_type_) ? current(value) : torch_().fingerprint(value);
    return key.is_valid() ? key : invoke(describe_, value);
  });
  return tuple_of(item_of(read, 0), tensors);
}

nb::object Sites::recall(nb::handle prover, nb::handle callee, nb::handle given,
                         nb::handle named) const {
  const nb::object known = get<"known">(prover);
  for (std::size_t index = 0; index < length_of(known); ++index) {
    const nb::handle entry = item_of(known, index);
    const nb::object read = invoke(item_of(entry, 0), callee, given, named);
    if (read.is_none()) continue;
    if (const nb::object plan = look_up(item_of(entry, 1), key_of(read)); plan.is_valid()) {
      set<"credit">(prover, nb::float_(PyFloat_AsDouble(get<"credit">(prover).ptr()) + 1));
      return tuple_of(plan, item_of(read, 1));
    }
  }
  return nb::none();
}

Sites::Inputs Sites::gather(nb::handle site, nb::handle scope, nb::handle tensors) const {
  Inputs inputs;
  inputs.is_waiting = is_true(get<"waits">(site));
  const nb::object shared = is_true(get<"shares">(site)) ? get<"shared">(scope) : nb::object();
  long count = PyLong_AsLong(get<"count">(scope).ptr());
  const auto number_and_source = [&](nb::handle tensor) {
    for (std::size_t index = 0; shared.is_valid() && index < length_of(shared); ++index) {
      const nb::handle earlier = item_of(shared, index);
      if (item_of(item_of(earlier, 1), 0).is(tensor)) return nb::borrow(earlier);
    }
    nb::object added = tuple_of(nb::int_(++count), new_source(tensor));
    if (shared.is_valid()) nb::borrow<nb::list>(shared).append(added);
    return added;
  };
  for (std::size_t index = 0; index < length_of(tensors); ++index) {
    const nb::handle tensor = item_of(tensors, index);
    if (tensor.type().is(lazy_type_)) {
      const nb::object family = get<"family">(tensor);
      inputs.sources.update(get<"sources">(family));
      inputs.is_waiting |= is_true(get<"is_waiting">(family));
      set<"is_waiting">(family, Py_False);
      set<"is_taken">(family, Py_True);
    } else {
      const nb::object pair = number_and_source(tensor);
      inputs.sources[item_of(pair, 0)] = item_of(pair, 1);
      inputs.numbers.append(item_of(pair, 0));
    }
  }
  set<"count">(scope, nb::int_(count));
  return inputs;
}

nb::object Sites::call(nb::handle site, nb::handle scope, nb::handle callee, nb::handle given,
                       nb::handle named) const {
  const nb::object found = recall(site, callee, given, named);
  if (found.is_none() || !is_true(get<"is_usual">(item_of(found, 0)))) {
    return invoke(get<"take">(site), scope, callee, given, named, found);
  }
  const nb::handle plan = item_of(found, 0);
  const nb::handle tensors = item_of(found, 1);
  const Inputs inputs = gather(site, scope, tensors);
  const nb::object numbers = checked(PyList_AsTuple(inputs.numbers.ptr()));
  nb::object values = look_up(get<"values">(plan), numbers);
  if (!values.is_valid()) values = invoke(get<"values_of">(site), plan, tensors, numbers);

  if (!is_true(get<"is_lazy">(site))) {
    return invoke(get<"launch">(site), scope, plan, values, inputs.sources, callee, given, named);
  }
  const auto lazy_of = [&](nb::handle value) {
    return new_lazy(new_family(scope, value, inputs), value, value, nb::tuple());
  };
  return get<"container">(plan).is_none() ? lazy_of(item_of(values, 0))
                                          : map_items(values, lazy_of);
}

nb::object Sites::new_family(nb::handle scope, nb::handle value, const Inputs& inputs) const {
  nb::object family = new_object(family_type_);
  set<"scope">(family, scope);
  set<"sources">(family, inputs.sources);
  set<"grad">(family, torch_().is_grad_enabled() ? Py_True : Py_False);
  set<"is_waiting">(family, inputs.is_waiting ? Py_True : Py_False);
  set<"root">(family, value);
  set<"base">(family, Py_None);
  set<"tensor">(family, Py_None);
  set<"is_taken">(family, Py_False);
  nb::borrow<nb::list>(get<"pending">(scope))
      .append(checked(PyWeakref_NewRef(family.ptr(), nullptr)));
  return family;
}

nb::object Sites::new_lazy(nb::handle family, nb::handle root, nb::handle value,
                           nb::handle steps) const {
  nb::object lazy = new_object(lazy_type_);
  set<"family">(lazy, family);
  set<"root">(lazy, root);
  set<"value">(lazy, value);
  set<"steps">(lazy, steps);
  set<"_tensor">(lazy, Py_None);
  return lazy;
}

nb::object Sites::view(nb::handle lazy, nb::handle name, nb::handle given, nb::handle named) const {
  const nb::object value = current(lazy);
  // In an index, a list gathers.
  const bool takes_lists = !name.equal(interned<"index">());
  const nb::object arguments = encode(given, takes_lists);
  const nb::object keywords = encode(checked(PyDict_Items(named.ptr())), true);
  if (!value.is_valid() || !arguments.is_valid() || !keywords.is_valid()) return nb::none();
  const nb::object found = look_up(get<"plans">(value), tuple_of(name, arguments, keywords));
  if (!found.is_valid() || found.is_none()) return nb::none();

  const nb::object family = get<"family">(lazy);
  const auto lazy_of = [&](nb::handle result) {
    const nb::object step = tuple_of(item_of(result, 1));
    const nb::object steps = checked(PySequence_Concat(get<"steps">(lazy).ptr(), step.ptr()));
    return new_lazy(family, get<"root">(lazy), item_of(result, 0), steps);
  };
  const nb::handle results = item_of(found, 0);
  const nb::handle kind = item_of(found, 1);
  if (kind.equal(interned<"view">())) return lazy_of(item_of(results, 0));
  return kind.equal(interned<"views">()) ? map_items(results, lazy_of) : nb::none();
}

}  // namespace ropejit::python
