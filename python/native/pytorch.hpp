#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <string_view>

#include "python/native/values.hpp"
#include "request/request.hpp"
#include "ropejit/runtime.hpp"

namespace ropejit::python {

/// How to read a tensor: by default, with the address of its memory.
struct Access {
  /// Or through this function, which serves meta and fake tensors too. Its addresses only tell
  /// which tensors overlap.
  nb::handle describe{};

  [[nodiscard]] bool memory() const { return !describe.is_valid(); }
};

/// Thrown for a tensor with no memory that the engine could use, such as a meta or sparse one.
struct Unreadable : Error {
  explicit Unreadable(std::string_view name);
};

/// The Python objects that say which tensor to allocate.
struct NewTensor {
  nb::object shape;
  nb::object strides;
  nb::object dtype;
};

/// It is equal for two tensors only if they have the same class, sizes, strides, dtype, device and
/// `requires_grad`.
struct Fingerprint {
  static constexpr std::size_t kMostDimensions = 8;

  std::array<std::int64_t, 1 + 2 * kMostDimensions> words{};
  std::size_t size = 0;  ///< In bytes.
};

/// PyTorch, reached through Python objects and DLPack so that one build serves every version.
/// Everything here needs the GIL.
class PyTorch {
 public:
  /// `hooks` is the module rope_jit._hooks.
  explicit PyTorch(nb::handle hooks);

  [[nodiscard]] bool is_tensor(nb::handle value) const;

  /// True when neither autograd, a tracer, a mode nor a subclass needs to see the call, and every
  /// tensor's memory holds its values.
  [[nodiscard]] bool is_plain(const nb::tuple& tensors, const Request& request) const;
  /// The same for a call of these tensors alone, but for `is_conjugated`.
  [[nodiscard]] bool are_plain(const nb::tuple& tensors) const;
  [[nodiscard]] bool is_conjugated(nb::handle tensor) const;

  /// Fills the default-constructed `tensor`. One of no dimensions gets the shape [1].
  void read(nb::handle value, std::string_view name, Access access, Tensor& tensor) const;

  /// Returns a GPU's current stream. For the host, gives this thread PyTorch's count of threads.
  [[nodiscard]] Stream prepare_work(int device) const;

  /// `dtype` may be null.
  [[nodiscard]] nb::object empty_like(nb::handle tensor, nb::handle dtype) const;
  /// The same at half the cost, for a contiguous tensor on the current GPU. Null for any other.
  [[nodiscard]] nb::object quick_empty_like(nb::handle tensor, nb::handle dtype) const;
  /// `device` is that of the tensor `beside`.
  [[nodiscard]] nb::object allocate(const NewTensor& wanted, nb::handle beside, int device) const;
  [[nodiscard]] bool is_contiguous(nb::handle tensor) const;

  /// It is empty for anything but a plain tensor that is quick to read.
  [[nodiscard]] Fingerprint fingerprint(nb::handle value) const;

  [[nodiscard]] bool is_grad_enabled() const;
  /// Tells whether calling a module does more than run its forward.
  [[nodiscard]] bool has_hooks(nb::handle module) const;

  /// Tells autograd that these tensors have new values.
  void mark_written(const nb::tuple& tensors) const;

  [[nodiscard]] nb::object hook(const char* name) const { return hooks_.attr(name); }

 private:
  [[nodiscard]] bool is_observed() const;
  [[nodiscard]] bool allocates_quickly(int device) const;
  [[nodiscard]] nb::object allocate_quickly(const NewTensor& wanted) const;
  [[nodiscard]] bool is_exact_tensor(nb::handle value) const;
  [[nodiscard]] bool is_plain_index(nb::handle value) const;
  [[nodiscard]] bool is_plain_data(nb::handle value, bool grad_enabled) const;
  void read_exchanged(nb::handle value, std::string_view name, Tensor& tensor) const;
  void read_described(nb::handle value, std::string_view name, Access access, Tensor& tensor) const;

  nb::object hooks_;
  const DLPackExchangeAPI* exchange_ = nullptr;  ///< Null before PyTorch 2.10.
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object empty_like_;
  nb::object new_empty_strided_;
  nb::object quick_allocator_;  ///< None where this PyTorch has none.
  nb::object current_gpu_;
  nb::object dtype_type_;
  nb::object dtype_name_;
  nb::object is_grad_enabled_;
  nb::object increment_version_;
  nb::object is_conj_;
  nb::object is_neg_;
  nb::object is_contiguous_;
  nb::object interceptors_;
  nb::object hook_names_;
  nb::object global_hook_names_;
  nb::object global_hook_holder_;
  nb::object level_holder_;
  nb::object requires_grad_name_;
  nb::object level_name_;
  nb::object dtype_keyword_;
};

}  // namespace ropejit::python
