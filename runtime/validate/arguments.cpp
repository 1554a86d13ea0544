#include "runtime/validate/arguments.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.hpp"
#include "runtime/validate/overlap.hpp"

namespace ropejit {
namespace {

// Far beyond any memory, and low enough that sums of a few such numbers cannot overflow.
constexpr std::int64_t kMaxSpan = std::int64_t{1} << 56;

std::int64_t bounded_product(std::int64_t a, std::int64_t b, const Name& name) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxSpan || product < -kMaxSpan) {
    refuse("{} has sizes or strides that overflow an address", name);
  }
  return product;
}

std::string device_text(int device) {
  return device == kHost ? "the host" : fmt::format("device {}", device);
}

void check_pointer(const Array& array) {
  if (array.data == nullptr) refuse("{} has shape {} but no data", array.name, array.shape());
  const int alignment = size_of(array.dtype) / (kComplexTypes.has(array.dtype) ? 2 : 1);
  if ((reinterpret_cast<std::uintptr_t>(array.data) & (alignment - 1)) != 0) {
    refuse("{} is not aligned to {} bytes, as {} must be", array.name, alignment,
           name_of(array.dtype));
  }
}

}  // namespace

bool Array::dense() const {
  std::int64_t expected = size_of(dtype);
  for (int d = rank - 1; d >= 0; --d) {
    if (size[d] > 1 && stride[d] != expected) return elements == 0;
    expected *= size[d];
  }
  return true;
}

bool Array::same_view(const Array& other) const {
  if (data != other.data || dtype != other.dtype || rank != other.rank) return false;
  for (int d = 0; d < rank; ++d) {
    if (size[d] != other.size[d] || stride[d] != other.stride[d]) return false;
  }
  return true;
}

std::string Array::shape() const {
  return fmt::format("[{}]", fmt::join(size.begin(), size.begin() + rank, ", "));
}

Array& Arguments::add(const Tensor& tensor, Name name, DTypeSet allowed, int device) {
  if (!tensor.given()) refuse("{} is missing", name);
  if (!allowed.has(tensor.dtype)) {
    fail(ErrorCode::invalid_type, "{} is {}, but must be {}", name, name_of(tensor.dtype),
         allowed.text());
  }
  if (tensor.device != device) {
    refuse("{} is on {}, but the tensors are on {}; move it there", name,
           device_text(tensor.device), device_text(device));
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    refuse("{} has {} dimensions but {} strides", name, tensor.shape.size(), tensor.strides.size());
  }

  Array& array = arrays_[count_++];
  array.name = name;
  array.data = static_cast<char*>(tensor.data);
  array.dtype = tensor.dtype;
  array.rank = static_cast<int>(tensor.shape.size());
  array.written = false;
  array.twin = nullptr;
  const int bytes = size_of(tensor.dtype);
  std::int64_t elements = 1;
  std::int64_t lowest = 0;
  std::int64_t highest = bytes;
  for (int d = array.rank - 1; d >= 0; --d) {
    const std::int64_t size = tensor.shape[d];
    if (size < 0) refuse("{} has the negative size {} in dimension {}", name, size, d);
    const std::int64_t step = tensor.strides.empty() ? elements : tensor.strides[d];
    array.size[d] = size;
    array.stride[d] = 0;
    if (size == 1) continue;
    elements = bounded_product(elements, size, name);
    if (size == 0) continue;
    array.stride[d] = bounded_product(step, bytes, name);
    const std::int64_t reach = bounded_product(array.stride[d], size - 1, name);
    (reach < 0 ? lowest : highest) += reach;
  }
  array.elements = elements;
  array.lowest = lowest;
  array.highest = highest;
  return array;
}

const Array& Arguments::read(const Tensor& tensor, Name name, DTypeSet allowed) {
  return add(tensor, name, allowed, device_);
}

const Array& Arguments::read_from_host(const Tensor& tensor, Name name, DTypeSet allowed) {
  return add(tensor, name, allowed, kHost);
}

const Array& Arguments::write(const Tensor& tensor, Name name, DTypeSet allowed,
                              const Array* input) {
  Array& array = add(tensor, name, allowed, device_);
  array.written = true;
  if (input != nullptr && array.same_view(*input)) array.twin = input;
  return array;
}

void Arguments::check_memory() const {
  for (std::size_t i = 0; i < count_; ++i) {
    const Array& array = arrays_[i];
    if (array.elements == 0) continue;
    check_pointer(array);
    if (array.written && may_overlap_itself(array)) {
      refuse("{} may hold one element at several indices; give an output memory of its own",
             array.name);
    }
    // The input of an in-place operand has been, or will be, tested against everything else.
    if (array.twin != nullptr) continue;
    const bool changes = array.written || (i + 1 < count_ && arrays_[i + 1].twin == &array);
    if (!changes) continue;
    for (std::size_t j = 0; j < count_; ++j) {
      const Array& other = arrays_[j];
      if (j == i || other.twin != nullptr || other.elements == 0) continue;
      if (may_overlap(array, other)) {
        refuse(
            "{} is written and may overlap {}; an output is the very view of its own input, or "
            "shares no element with anything else",
            array.name, other.name);
      }
    }
  }
}

}  // namespace ropejit
