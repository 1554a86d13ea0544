#include "python/native/sites.hpp"

#include <array>

#include "python/native/slots.hpp"

namespace ropejit::python {
namespace {

// NOLINTBEGIN(*-non-const-global-variables): each finds its offset at its first use, under the GIL.
struct {
  Slot storage{"storage"}, root{"root"}, value{"value"}, steps{"steps"}, tensor{"_tensor"};
} of_lazy;
struct {
  Slot scope{"scope"}, sources{"sources"}, grad{"grad"}, root{"root"}, base{"base"};
  Slot tensor{"tensor"}, is_waiting{"is_waiting"}, is_taken{"is_taken"};
} of_storage;
struct {
  Slot plans{"plans"};
} of_value;
struct {
  Slot count{"count"}, pending{"pending"}, shared{"shared"};
} of_scope;
struct {
  Slot known{"known"}, latest{"latest"}, credit{"credit"};
  Slot is_lazy{"is_lazy"}, waits{"waits"}, shares{"shares"};
} of_site;
struct {
  Slot is_usual{"is_usual"}, values{"values"}, container{"container"};
} of_plan;
// NOLINTEND(*-non-const-global-variables)

nb::handle truth(bool value) { return value ? Py_True : Py_False; }

/// Text that lives as long as the process.
nb::handle text(const char* letters) {
  return checked(PyUnicode_InternFromString(letters)).release();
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

void append(nb::handle list, nb::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) != 0) throw nb::python_error();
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
    static const nb::handle kind = text("slice");
    return encode(tuple_of(value.attr("start"), value.attr("stop"), value.attr("step"), kind),
                  false);
  }
  if (!PyTuple_Check(object) && !(takes_lists && PyList_CheckExact(object))) return {};
  return map_items(value, [&](nb::handle item) { return encode(item, takes_lists); });
}

nb::object new_object(nb::handle type) {
  return checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
}

nb::object new_source(nb::handle tensor) {
  nb::object source = checked(PyList_New(1));
  PyList_SetItem(source.ptr(), 0, tensor.inc_ref().ptr());
  return source;
}

}  // namespace

struct Sites::Found {
  nb::object plan;  ///< Null if there is none.
  nb::object tensors;
};

struct Sites::Inputs {
  nb::dict sources;
  nb::object numbers;  ///< Of the tensors that are real.
  bool is_waiting = false;
};

Sites::Sites(const PyTorch& (*torch)(), nb::handle lazy_type, nb::handle storage_type,
             nb::handle describe)
    : torch_(torch),
      lazy_type_(nb::borrow(lazy_type)),
      storage_type_(nb::borrow(storage_type)),
      describe_(nb::borrow(describe)) {}

/// The value of a `Lazy` that is not real yet and that nothing has been written to, or else null.
nb::handle Sites::current(nb::handle lazy) const {
  const nb::handle storage = of_lazy.storage(lazy);
  const bool is_current = of_lazy.root(lazy).is(of_storage.root(storage)) &&
                          of_lazy.tensor(lazy).is_none() &&
                          of_storage.grad(storage).is(truth(torch_().is_grad_enabled()));
  return is_current ? of_lazy.value(lazy) : nb::handle();
}

nb::object Sites::key_of(nb::handle read) const {
  const nb::object tensors = map_items(item_of(read, 1), [&](nb::handle value) -> nb::object {
    const Fingerprint found = torch_().fingerprint(value);
    if (found.size == 0) return invoke(describe_, value);
    return nb::bytes(found.words.data(), found.size);
  });
  return tuple_of(item_of(read, 0), tensors);
}

/// True only if `key_of(read)` would equal `key`, which this finds out without making it.
bool Sites::has_key(nb::handle read, nb::handle key) const {
  const nb::handle tensors = item_of(read, 1);
  const nb::handle keys = item_of(key, 1);
  for (std::size_t index = 0; index < length_of(tensors); ++index) {
    const nb::handle value = item_of(tensors, index);
    const nb::handle expected = item_of(keys, index);
    if (value.type().is(lazy_type_)) {
      if (!current(value).is(expected)) return false;
      continue;
    }
    const Fingerprint found = torch_().fingerprint(value);
    if (!PyBytes_CheckExact(expected.ptr()) || length_of(expected) != found.size ||
        std::memcmp(PyBytes_AsString(expected.ptr()), found.words.data(), found.size) != 0) {
      return false;
    }
  }
  // A setting may have become a tensor, whose comparison would run a kernel.
  const nb::handle settings = item_of(read, 0);
  const nb::handle earlier = item_of(key, 0);
  for (std::size_t index = 0; index < length_of(settings); ++index) {
    const nb::handle value = item_of(settings, index);
    const nb::handle expected = item_of(earlier, index);
    if (!value.type().is(expected.type()) ||
        PyObject_RichCompareBool(value.ptr(), expected.ptr(), Py_EQ) != 1) {
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

Sites::Found Sites::find(nb::handle prover, nb::handle callee, nb::handle given,
                         nb::handle named) const {
  const nb::object known = nb::borrow(of_site.known(prover));
  for (std::size_t index = 0; index < length_of(known); ++index) {
    const nb::handle entry = item_of(known, index);
    const nb::object read = invoke(item_of(entry, 0), callee, given, named);
    if (read.is_none()) continue;
    nb::object latest = nb::borrow(of_site.latest(prover));
    if (latest.is_none() || !item_of(latest, 0).is(entry) || !has_key(read, item_of(latest, 1))) {
      const nb::object key = key_of(read);
      const nb::object plan = look_up(item_of(entry, 1), key);
      if (!plan.is_valid()) continue;
      latest = tuple_of(entry, key, plan);
      of_site.latest.set(prover, latest);
    }
    of_site.credit.set(prover, nb::float_(PyFloat_AsDouble(of_site.credit(prover).ptr()) + 1));
    return {nb::borrow(item_of(latest, 2)), nb::borrow(item_of(read, 1))};
  }
  return {};
}

nb::object Sites::recall(nb::handle prover, nb::handle callee, nb::handle given,
                         nb::handle named) const {
  const Found found = find(prover, callee, given, named);
  return found.plan.is_valid() ? tuple_of(found.plan, found.tensors) : nb::none();
}

Sites::Inputs Sites::gather(nb::handle site, nb::handle scope, nb::handle tensors) const {
  Inputs inputs;
  inputs.is_waiting = is_true(of_site.waits(site));
  const nb::handle shared = is_true(of_site.shares(site)) ? of_scope.shared(scope) : nb::handle();
  const auto add_source = [&](nb::handle number, nb::handle source) {
    if (PyDict_SetItem(inputs.sources.ptr(), number.ptr(), source.ptr()) != 0) {
      throw nb::python_error();
    }
    return nb::borrow(number);
  };
  const auto number_of = [&](nb::handle tensor) {
    for (std::size_t index = 0; shared.is_valid() && index < length_of(shared); ++index) {
      const nb::handle source = item_of(item_of(shared, index), 1);
      if (item_of(source, 0).is(tensor))
        return add_source(item_of(item_of(shared, index), 0), source);
    }
    const nb::int_ number(PyLong_AsLong(of_scope.count(scope).ptr()) + 1);
    const nb::object source = new_source(tensor);
    of_scope.count.set(scope, number);
    if (shared.is_valid()) append(shared, tuple_of(number, source));
    return add_source(number, source);
  };

  Py_ssize_t real = 0;
  for (std::size_t index = 0; index < length_of(tensors); ++index) {
    real += item_of(tensors, index).type().is(lazy_type_) ? 0 : 1;
  }
  inputs.numbers = checked(PyTuple_New(real));
  for (std::size_t index = 0, place = 0; index < length_of(tensors); ++index) {
    const nb::handle tensor = item_of(tensors, index);
    if (!tensor.type().is(lazy_type_)) {
      set_item(inputs.numbers, place++, number_of(tensor));
      continue;
    }
    const nb::handle storage = of_lazy.storage(tensor);
    inputs.sources.update(of_storage.sources(storage));
    inputs.is_waiting |= is_true(of_storage.is_waiting(storage));
    of_storage.is_waiting.set(storage, Py_False);
    of_storage.is_taken.set(storage, Py_True);
  }
  return inputs;
}

nb::object Sites::call(nb::handle site, nb::handle scope, nb::handle callee, nb::handle given,
                       nb::handle named) const {
  const auto [plan, tensors] = find(site, callee, given, named);
  if (!plan.is_valid() || !is_true(of_plan.is_usual(plan))) {
    const nb::object found = plan.is_valid() ? tuple_of(plan, tensors) : nb::none();
    return site.attr("take")(scope, callee, given, named, found);
  }
  const Inputs inputs = gather(site, scope, tensors);
  nb::object values = look_up(of_plan.values(plan), inputs.numbers);
  if (!values.is_valid()) values = site.attr("values_of")(plan, tensors, inputs.numbers);

  if (!is_true(of_site.is_lazy(site))) {
    static const nb::handle launch = text("launch");
    return invoke(site.type().attr(launch), site, scope, plan, values, inputs.sources, callee,
                  given, named);
  }
  const auto lazy_of = [&](nb::handle value) {
    return new_lazy(new_storage(scope, value, inputs), value, value, nb::tuple());
  };
  return of_plan.container(plan).is_none() ? lazy_of(item_of(values, 0))
                                           : map_items(values, lazy_of);
}

nb::object Sites::new_storage(nb::handle scope, nb::handle value, const Inputs& inputs) const {
  nb::object storage = new_object(storage_type_);
  of_storage.scope.set(storage, scope);
  of_storage.sources.set(storage, inputs.sources);
  of_storage.grad.set(storage, truth(torch_().is_grad_enabled()));
  of_storage.is_waiting.set(storage, truth(inputs.is_waiting));
  of_storage.root.set(storage, value);
  of_storage.base.set(storage, Py_None);
  of_storage.tensor.set(storage, Py_None);
  of_storage.is_taken.set(storage, Py_False);
  append(of_scope.pending(scope), checked(PyWeakref_NewRef(storage.ptr(), nullptr)));
  return storage;
}

nb::object Sites::new_lazy(nb::handle storage, nb::handle root, nb::handle value,
                           nb::handle steps) const {
  nb::object lazy = new_object(lazy_type_);
  of_lazy.storage.set(lazy, storage);
  of_lazy.root.set(lazy, root);
  of_lazy.value.set(lazy, value);
  of_lazy.steps.set(lazy, steps);
  of_lazy.tensor.set(lazy, Py_None);
  return lazy;
}

nb::object Sites::view(nb::handle lazy, nb::handle name, nb::handle given, nb::handle named) const {
  static const nb::handle index = text("index");
  const nb::handle value = current(lazy);
  // In an index, a list gathers.
  const nb::object arguments = encode(given, !name.equal(index));
  const nb::object keywords =
      is_true(named) ? encode(checked(PyDict_Items(named.ptr())), true) : nb::object(nb::tuple());
  if (!value.is_valid() || !arguments.is_valid() || !keywords.is_valid()) return nb::none();
  const nb::object found = look_up(of_value.plans(value), tuple_of(name, arguments, keywords));
  if (!found.is_valid() || found.is_none()) return nb::none();

  const auto lazy_of = [&](nb::handle result) {
    const nb::object step = tuple_of(item_of(result, 1));
    const nb::object steps = checked(PySequence_Concat(of_lazy.steps(lazy).ptr(), step.ptr()));
    return new_lazy(of_lazy.storage(lazy), of_lazy.root(lazy), item_of(result, 0), steps);
  };
  static const nb::handle one = text("view");
  static const nb::handle several = text("views");
  const nb::handle results = item_of(found, 0);
  if (item_of(found, 1).is(one)) return lazy_of(item_of(results, 0));
  return item_of(found, 1).is(several) ? map_items(results, lazy_of) : nb::none();
}

}  // namespace ropejit::python
