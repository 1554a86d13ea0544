#pragma once

#include <cstddef>
#include <vector>

#include "python/native/keywords.hpp"
#include "runtime/engine.hpp"

namespace ropejit::python {

/// A call that is made again and again on other memory. Its keywords are read once, and its tensors
/// are kept as offsets into the tensors of which they are views, so PyTorch never makes those
/// views.
class Prepared {
 public:
  /// Each tensor of `call` lies in one of `inputs` or `outputs`, at the addresses that `access`
  /// gives.
  Prepared(const PyTorch& torch, const Call& call, const nb::tuple& inputs,
           const nb::tuple& outputs, Access access);

  /// Allocates the outputs, runs the call and returns them. Returns None instead if the inputs
  /// differ from the first ones in more than their memory, or if PyTorch must see the call.
  [[nodiscard]] nb::object run(Engine& engine, const nb::args& inputs) const;

 private:
  struct Place {
    std::size_t owner;  ///< Counts through the inputs, and then the outputs.
    std::ptrdiff_t offset;
  };

  const PyTorch& torch_;
  Call call_;
  std::vector<Tensor> inputs_;
  std::vector<NewTensor> outputs_;
  std::vector<Place> places_;  ///< In the order of `for_each_buffer`.
};

}  // namespace ropejit::python
