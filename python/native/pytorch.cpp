#include "python/native/pytorch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <utility>

#include "base/torch_dtypes.hpp"
#include "request/dlpack.hpp"

namespace ropejit::python {
namespace {

/// Tests a value that may be null, or each item if it is a sequence.
template <class Test>
bool every_item(nb::handle value, const Test& test) {
  if (!value.is_valid()) return true;
  if (!is_sequence(value)) return test(value);
  for (std::size_t index = 0; index < length_of(value); ++index) {
    if (!test(item_of(value, index))) return false;
  }
  return true;
}

DType known_dtype(nb::handle tensor, std::string_view name, std::optional<DType> dtype) {
  if (dtype) return *dtype;
  fail(ErrorCode::invalid_type,
       "{} is {}; convert data and tables to a float type, and indices to int32 or int64", name,
       nb::repr(tensor.attr("dtype")).c_str());
}

nb::object call_with(nb::handle function, nb::handle argument) {
  PyObject* const only = argument.ptr();
  return checked(PyObject_Vectorcall(function.ptr(), &only, 1, nullptr));
}

bool ask(nb::handle question) { return is_true(checked(PyObject_CallNoArgs(question.ptr()))); }

nb::object intern(const char* text) { return checked(PyUnicode_InternFromString(text)); }

const DLPackExchangeAPI* find_exchange(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

}  // namespace

Unreadable::Unreadable(std::string_view name)
    : Error(ErrorCode::invalid_argument,
            fmt::format("{} has no strided memory on the CPU or a CUDA device; move it there",
                        name)) {}

PyTorch::PyTorch(nb::handle hooks) : hooks_(nb::borrow(hooks)) {
  const nb::object torch = nb::module_::import_("torch");
  exchange_ = find_exchange(hook("exchange_api")());
  tensor_type_ = torch.attr("Tensor");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  empty_like_ = torch.attr("empty_like");
  new_empty_strided_ = tensor_type_.attr("new_empty_strided");
  const nb::object quick = hook("quick_allocator")();
  quick_allocator_ = nb::borrow(item_of(quick, 0));
  current_gpu_ = nb::borrow(item_of(quick, 1));
  dtype_type_ = torch.attr("dtype");
  dtype_name_ = intern("dtype");
  is_grad_enabled_ = torch.attr("is_grad_enabled");
  increment_version_ = hook("increment_version");
  is_conj_ = tensor_type_.attr("is_conj");
  is_neg_ = tensor_type_.attr("is_neg");
  is_contiguous_ = tensor_type_.attr("is_contiguous");
  interceptors_ = hook("INTERCEPTORS");
  const nb::object hooks_of_modules = hook("MODULE_HOOKS");
  hook_names_ = nb::borrow(item_of(hooks_of_modules, 0));
  global_hook_holder_ = nb::borrow(item_of(hooks_of_modules, 1));
  global_hook_names_ = nb::borrow(item_of(hooks_of_modules, 2));
  const nb::object level = hook("DUAL_LEVEL");
  level_holder_ = nb::borrow(item_of(level, 0));
  level_name_ = nb::borrow(item_of(level, 1));
  requires_grad_name_ = intern("requires_grad");
  dtype_keyword_ = nb::make_tuple(dtype_name_);
}

bool PyTorch::is_tensor(nb::handle value) const {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool PyTorch::is_observed() const {
  for (std::size_t index = 0; index < length_of(interceptors_); ++index) {
    if (ask(item_of(interceptors_, index))) return true;
  }
  const nb::object level = checked(PyObject_GetAttr(level_holder_.ptr(), level_name_.ptr()));
  return PyLong_AsLong(level.ptr()) >= 0;
}

bool PyTorch::are_plain(const nb::tuple& tensors) const {
  if (is_observed()) return false;
  const bool grad_enabled = is_grad_enabled();
  return every_item(tensors, [&](nb::handle value) {
    return is_exact_tensor(value) && is_plain_data(value, grad_enabled);
  });
}

bool PyTorch::is_conjugated(nb::handle tensor) const {
  return is_true(call_with(is_conj_, tensor));
}

bool PyTorch::is_plain(const nb::tuple& tensors, const Request& request) const {
  if (is_observed()) return false;
  const bool grad_enabled = is_grad_enabled();
  const auto plain_data = [&](nb::handle value) { return is_plain_data(value, grad_enabled); };
  const auto plain_index = [&](nb::handle value) { return is_plain_index(value); };
  if (!every_item(tensors, plain_data)) return false;
  // Each question to a tensor costs about 0.1 us. Integers have neither gradients nor lazy views,
  // and only `table` may be complex.
  for (std::size_t index = 0; index < std::size(kWords); ++index) {
    const nb::handle value = handle_of(request.get(Key::at(index)));
    if (!value.is_valid() || kWords[index].holds == Holds::no_array) continue;
    const bool data = kWords[index].holds == Holds::data;
    if (!(data ? every_item(value, plain_data) : every_item(value, plain_index))) return false;
  }
  const nb::handle table = handle_of(request.get("table"));
  return !(table.is_valid() && is_tensor(table) && is_conjugated(table));
}

bool PyTorch::is_exact_tensor(nb::handle value) const {
  return value.type().is(tensor_type_) || value.type().is(parameter_type_);
}

bool PyTorch::is_plain_index(nb::handle value) const {
  return is_exact_tensor(value) || value.is_none() || PyLong_Check(value.ptr()) ||
         PyFloat_CheckExact(value.ptr()) || !is_array(value);
}

bool PyTorch::is_plain_data(nb::handle value, bool grad_enabled) const {
  if (!is_exact_tensor(value)) return is_plain_index(value);
  if (grad_enabled && is_true(checked(PyObject_GetAttr(value.ptr(), requires_grad_name_.ptr())))) {
    return false;
  }
  return !is_true(call_with(is_neg_, value));
}

void PyTorch::read(nb::handle value, std::string_view name, Access access, Tensor& tensor) const {
  if (!is_tensor(value)) refuse_type(name, "a tensor", value);
  if (exchange_ != nullptr && access.memory()) {
    read_exchanged(value, name, tensor);
  } else {
    read_described(value, name, access, tensor);
  }
  if (tensor.shape.empty()) {
    tensor.shape.push_back(1);
    tensor.strides.push_back(1);
  }
  if (access.memory() && tensor.data == nullptr &&
      std::ranges::find(tensor.shape, 0) == tensor.shape.end()) {
    throw Unreadable(name);
  }
}

void PyTorch::read_exchanged(nb::handle value, std::string_view name, Tensor& tensor) const {
  DLTensor view{};
  if (exchange_->dltensor_from_py_object_no_sync(value.ptr(), &view) != 0) {
    PyErr_Clear();
    throw Unreadable(name);
  }
  if (!dlpack::is_reachable(view.device)) throw Unreadable(name);
  dlpack::read_view(view, name, tensor);
  tensor.dtype = known_dtype(value, name, dlpack::dtype_of(view.dtype));
}

void PyTorch::read_described(nb::handle value, std::string_view name, Access access,
                             Tensor& tensor) const {
  const nb::object fields = access.memory() ? hook("describe")(value) : access.describe(value);
  if (fields.is_none()) throw Unreadable(name);
  const std::string_view dtype = to_text(item_of(fields, 1), name);
  const nb::handle shape = item_of(fields, 2);
  const nb::handle strides = item_of(fields, 3);
  dlpack::require_rank(static_cast<std::int64_t>(length_of(shape)), name);

  tensor.data = PyLong_AsVoidPtr(item_of(fields, 0).ptr());
  tensor.device = static_cast<int>(to_integer(item_of(fields, 4), name));
  tensor.dtype = known_dtype(value, name, torch_dtype_named(dtype));
  for (std::size_t dim = 0; dim < length_of(shape); ++dim) {
    tensor.shape.push_back(to_integer(item_of(shape, dim), name));
    tensor.strides.push_back(to_integer(item_of(strides, dim), name));
  }
}

Stream PyTorch::prepare_work(int device) const {
  if (device == kHost) {
    // OpenMP keeps the count for each thread, and PyTorch sets it when that first asks for it.
    thread_local bool asked = false;
    if (!std::exchange(asked, true)) hook("get_num_threads")();
    return nullptr;
  }
  void* stream = nullptr;
  if (exchange_ == nullptr) {
    stream = PyLong_AsVoidPtr(hook("current_stream")(device).ptr());
  } else if (exchange_->current_work_stream(kDLCUDA, device, &stream) != 0) {
    throw nb::python_error();
  }
  return static_cast<Stream>(stream);
}

nb::object PyTorch::empty_like(nb::handle tensor, nb::handle dtype) const {
  const std::array<PyObject*, 2> arguments{tensor.ptr(), dtype.ptr()};
  return checked(PyObject_Vectorcall(empty_like_.ptr(), arguments.data(), 1,
                                     dtype.is_valid() ? dtype_keyword_.ptr() : nullptr));
}

nb::object PyTorch::quick_empty_like(nb::handle tensor, nb::handle dtype) const {
  if (exchange_ == nullptr || !is_exact_tensor(tensor)) return {};
  if (dtype.is_valid() && !dtype.type().is(dtype_type_)) return {};
  DLTensor view{};
  if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return {};
  }
  if (view.device.device_type != kDLCUDA || view.data == nullptr) return {};
  if (!allocates_quickly(view.device.device_id)) return {};

  const nb::object shape = checked(PyTuple_New(view.ndim));
  const nb::object strides = checked(PyTuple_New(view.ndim));
  std::int64_t stride = 1;
  for (int dim = view.ndim - 1; dim >= 0; stride *= view.shape[dim--]) {
    if (view.shape[dim] != 1 && view.strides[dim] != stride) return {};
    set_item(shape, dim, checked(PyLong_FromLongLong(view.shape[dim])));
    set_item(strides, dim, checked(PyLong_FromLongLong(stride)));
  }
  const nb::object type = dtype.is_valid()
                              ? nb::borrow(dtype)
                              : checked(PyObject_GetAttr(tensor.ptr(), dtype_name_.ptr()));
  return allocate_quickly({shape, strides, type});
}

nb::object PyTorch::allocate(const NewTensor& wanted, nb::handle beside, int device) const {
  if (allocates_quickly(device)) return allocate_quickly(wanted);
  const std::array arguments{beside.ptr(), wanted.shape.ptr(), wanted.strides.ptr(),
                             wanted.dtype.ptr()};
  return checked(
      PyObject_Vectorcall(new_empty_strided_.ptr(), arguments.data(), 3, dtype_keyword_.ptr()));
}

bool PyTorch::allocates_quickly(int device) const {
  if (device == kHost || quick_allocator_.is_none()) return false;
  // With no function to ask, the process has a single GPU.
  return current_gpu_.is_none() ||
         PyLong_AsLong(checked(PyObject_CallNoArgs(current_gpu_.ptr())).ptr()) == device;
}

nb::object PyTorch::allocate_quickly(const NewTensor& wanted) const {
  const std::array arguments{wanted.shape.ptr(), wanted.strides.ptr(), wanted.dtype.ptr()};
  return checked(
      PyObject_Vectorcall(quick_allocator_.ptr(), arguments.data(), arguments.size(), nullptr));
}

bool PyTorch::is_contiguous(nb::handle tensor) const {
  return is_true(call_with(is_contiguous_, tensor));
}

Fingerprint PyTorch::fingerprint(nb::handle value) const {
  DLTensor view{};
  if (exchange_ == nullptr || !is_exact_tensor(value) ||
      exchange_->dltensor_from_py_object_no_sync(value.ptr(), &view) != 0 ||
      static_cast<std::size_t>(view.ndim) > Fingerprint::kMostDimensions) {
    PyErr_Clear();
    return {};
  }
  Fingerprint found;
  auto& facts = found.words;
  const std::array<std::uint8_t, sizeof facts[0]> traits{
      static_cast<std::uint8_t>(value.type().is(tensor_type_)),
      static_cast<std::uint8_t>(
          is_true(checked(PyObject_GetAttr(value.ptr(), requires_grad_name_.ptr())))),
      static_cast<std::uint8_t>(view.device.device_type),
      static_cast<std::uint8_t>(view.device.device_id),
      view.dtype.code,
      view.dtype.bits};
  facts[0] = std::bit_cast<std::int64_t>(traits);
  auto* end = std::copy_n(view.shape, view.ndim, facts.begin() + 1);
  end = std::copy_n(view.strides, view.ndim, end);
  found.size = static_cast<std::size_t>(end - facts.begin()) * sizeof facts[0];
  return found;
}

bool PyTorch::is_grad_enabled() const { return ask(is_grad_enabled_); }

bool PyTorch::has_hooks(nb::handle module) const {
  const auto has_any = [](nb::handle holder, nb::handle names) {
    const nb::object members = checked(PyObject_GenericGetDict(holder.ptr(), nullptr));
    return !every_item(names, [&](nb::handle name) {
      PyObject* const hooks = PyDict_GetItemWithError(members.ptr(), name.ptr());
      if (hooks != nullptr && PyDict_Check(hooks)) return PyDict_Size(hooks) == 0;
      return !is_true(holder.attr(name));
    });
  };
  return has_any(module, hook_names_) || has_any(global_hook_holder_, global_hook_names_);
}

void PyTorch::mark_written(const nb::tuple& tensors) const {
  call_with(increment_version_, tensors);
}

}  // namespace ropejit::python
