#include "runtime/validate/arguments.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/fail.hpp"
#include "runtime/validate/overlap.hpp"

namespace ropejit {
namespace {

// Far beyond any memory, and low enough that sums of a few such numbers cannot overflow.
constexpr std::int64_t kMaxSpan = std::int64_t{1} << 56;

[[gnu::cold, gnu::noinline]] std::string device_text(int device) {
  return device == kHost ? "the host" : fmt::format("device {}", device);
}

/// Reads shape and strides into `array`. False where they overflow.
bool measure(const Tensor& tensor, Array& array) {
  const std::int64_t bytes = size_of(tensor.dtype);
  const bool dense = tensor.strides.empty();
  std::int64_t elements = 1;
  std::int64_t span = bytes;
  std::int64_t below = 0;
  bool nested = true;
  for (int d = array.rank - 1; d >= 0; --d) {
    const std::int64_t size = array.size[d] = tensor.shape[d];
    std::int64_t stride = 0;
    if (size > 1) {
      std::int64_t reach = 0;
      if (__builtin_mul_overflow(dense ? elements : tensor.strides[d], bytes, &stride) ||
          __builtin_mul_overflow(stride, size - 1, &reach) || reach > kMaxSpan ||
          reach < -kMaxSpan) {
        return false;
      }
      nested &= stride >= span;
      span += std::abs(reach);
      below += std::min<std::int64_t>(reach, 0);
    } else if (size < 0) {
      refuse("{} has the negative size {} in dimension {}", array.name, size, d);
    }
    array.stride[d] = stride;
    if (__builtin_mul_overflow(elements, size, &elements)) return false;
  }
  array.elements = elements;
  array.nested = nested;
  array.begin = reinterpret_cast<std::uintptr_t>(tensor.data) + below;
  array.end = array.begin + (elements == 0 ? 0 : span);
  return elements <= kMaxSpan;
}

bool is_view_of(const Tensor& tensor, const Array& array) {
  if (tensor.data != array.data || tensor.dtype != array.dtype ||
      static_cast<int>(tensor.shape.size()) != array.rank)
    return false;
  const bool dense = tensor.strides.empty();
  if (!dense && tensor.strides.size() != tensor.shape.size()) return false;
  const int shift = std::countr_zero<unsigned>(size_of(array.dtype));
  for (int d = 0; d < array.rank; ++d) {
    if (tensor.shape[d] != array.size[d]) return false;
    if (!dense && array.size[d] > 1 && tensor.strides[d] != array.stride[d] >> shift) return false;
  }
  return !dense || array.dense();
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
  if (!measure(tensor, array)) refuse("{} has sizes or strides that overflow an address", name);
  return array;
}

const Array& Arguments::read(const Tensor& tensor, Name name, DTypeSet allowed) {
  return add(tensor, name, allowed, device_);
}

const Array& Arguments::read_from_host(const Tensor& tensor, Name name, DTypeSet allowed) {
  return add(tensor, name, allowed, kHost);
}

const Array& Arguments::write(const Tensor& tensor, Name name, DTypeSet allowed) {
  Array& array = add(tensor, name, allowed, device_);
  array.written = true;
  return array;
}

const Array& Arguments::write_or_reuse(const Tensor& tensor, Name name, DTypeSet allowed,
                                       const Array& input) {
  // Empty tensors all have the same null pointer, which does not make them one.
  if (input.elements == 0 || tensor.device != device_ || !is_view_of(tensor, input))
    return write(tensor, name, allowed);
  arrays_[count_ - 1].written = true;
  return input;
}

void check_arrays(std::span<const Array> arrays, bool (*excused)(const Array&, const Array&)) {
  for (const Array& array : arrays) {
    if (array.elements == 0) continue;
    check_pointer(array);
    if (!array.written) continue;
    if (!array.nested && may_overlap_itself(array)) {
      refuse("{} may hold one element at several indices; give an output memory of its own",
             array.name);
    }
    for (const Array& other : arrays) {
      const bool seen = other.written && &other <= &array;
      if (seen || !may_overlap(array, other) || (excused != nullptr && excused(array, other)))
        continue;
      refuse(
          "{} is written and may overlap {}; an output is the very view of its own input, or "
          "shares no element with anything else",
          array.name, other.name);
    }
  }
}

}  // namespace ropejit
