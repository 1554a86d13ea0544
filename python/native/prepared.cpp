#include "python/native/prepared.hpp"

#include <array>
#include <cstdint>

#include "runtime/buffers.hpp"
#include "runtime/validate/resolve.hpp"

namespace ropejit::python {
namespace {

/// The stride of a dimension of one element means nothing.
bool has_same_layout(const Tensor& one, const Tensor& other) {
  if (one.dtype != other.dtype || one.shape != other.shape) return false;
  for (std::size_t dim = 0; dim < one.shape.size(); ++dim) {
    if (one.shape[dim] != 1 && one.strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

std::intptr_t address_of(const Tensor& tensor) {
  return reinterpret_cast<std::intptr_t>(tensor.data);
}

}  // namespace

Prepared::Prepared(const PyTorch& torch, const Call& call, const nb::tuple& inputs,
                   const nb::tuple& outputs, Access access)
    : torch_(torch), call_(call) {
  std::vector<Tensor> owners;
  for (const nb::handle tensor : inputs + outputs) {
    torch.read(tensor, "a prepared tensor", access, owners.emplace_back());
  }
  if (owners.size() > kMostBuffers) refuse("a call cannot have {} tensors", owners.size());
  inputs_.assign(owners.begin(), owners.begin() + static_cast<std::ptrdiff_t>(inputs.size()));
  for (const nb::handle tensor : outputs) {
    // The quick allocator takes no torch.Size.
    const nb::object shape = checked(PySequence_Tuple(tensor.attr("shape").ptr()));
    outputs_.push_back({shape, tensor.attr("stride")(), tensor.attr("dtype")});
  }

  Gradients none;
  for_each_buffer(call_, none, [&](const Tensor& tensor) {
    Place nearest{owners.size(), PTRDIFF_MAX};
    for (std::size_t owner = 0; owner < owners.size(); ++owner) {
      const std::ptrdiff_t offset = address_of(tensor) - address_of(owners[owner]);
      if (offset >= 0 && offset < nearest.offset) nearest = {owner, offset};
    }
    if (nearest.owner == owners.size()) refuse("a prepared call has a tensor of no owner");
    places_.push_back(nearest);
  });
}

nb::object Prepared::run(Engine& engine, const nb::args& inputs) const {
  if (inputs.size() != inputs_.size() || !torch_.are_plain(inputs)) return nb::none();
  struct Memory {
    void* data;
    int device;
  };
  std::array<Memory, kMostBuffers> owners;  // NOLINT(*-member-init): only those set are read.
  std::size_t count = 0;
  const auto add = [&](nb::handle value) {
    Tensor tensor;
    torch_.read(value, "a prepared tensor", Access{}, tensor);
    owners[count++] = {tensor.data, tensor.device};
    return tensor;
  };
  for (const Tensor& expected : inputs_) {
    const nb::handle input = item_of(inputs, count);
    const bool is_complex =
        expected.dtype == DType::complex64 || expected.dtype == DType::complex128;
    if (is_complex && torch_.is_conjugated(input)) return nb::none();
    if (!has_same_layout(add(input), expected)) return nb::none();
  }

  const std::size_t first = places_.front().owner;
  nb::object outputs = checked(PyTuple_New(static_cast<Py_ssize_t>(outputs_.size())));
  for (std::size_t index = 0; index < outputs_.size(); ++index) {
    nb::object output =
        torch_.allocate(outputs_[index], item_of(inputs, first), owners[first].device);
    add(output);
    set_item(outputs, index, std::move(output));
  }

  Call call = call_;
  Gradients none;
  auto place = places_.begin();
  for_each_buffer(call, none, [&](Tensor& tensor) {
    const auto [owner, offset] = *place++;
    tensor.data = static_cast<char*>(owners[owner].data) + offset;
    tensor.device = owners[owner].device;
  });
  Stream stream = torch_.prepare_work(owners[first].device);
  {
    const nb::gil_scoped_release release;
    engine.run(resolve(call), stream);
  }
  return outputs;
}

}  // namespace ropejit::python
