#pragma once

#include <fmt/core.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "base/dtype.hpp"
#include "runtime/buffers.hpp"

namespace ropejit {

/// How a message refers to an argument: "cos", or "tensors[1].output". No string until needed.
struct Name {
  const char* field;
  const char* list;
  std::size_t index;
};

constexpr Name named(const char* field) { return {field, nullptr, 0}; }

/// One checked tensor of a call. Strides are in bytes, and 0 where the size is 1.
struct Array {
  static constexpr std::size_t kMaxRank = Extents::capacity();

  Name name;
  char* data;
  DType dtype;
  int rank;
  std::array<std::int64_t, kMaxRank> size, stride;
  std::int64_t elements;
  std::uintptr_t begin, end;  ///< Its bytes lie in this range, which is empty for an empty array.
  bool nested;                ///< Each dimension steps over all that the later ones reach.
  bool written;

  [[nodiscard]] bool dense() const;

  [[nodiscard, gnu::cold, gnu::noinline]] std::string shape() const;
};

/// Takes in the tensors of one call, with the checks that all of them need, and remembers them
/// for the test of their memory.
class Arguments {
 public:
  explicit Arguments(int device) : device_(device) {}

  const Array& read(const Tensor& tensor, Name name, DTypeSet allowed);
  const Array& read_from_host(const Tensor& tensor, Name name, DTypeSet allowed);
  const Array& write(const Tensor& tensor, Name name, DTypeSet allowed);
  /// The same, but returns `input`, the array taken in last, if the output is its very view.
  const Array& write_or_reuse(const Tensor& tensor, Name name, DTypeSet allowed,
                              const Array& input);

  [[nodiscard]] std::span<const Array> arrays() const { return {arrays_.data(), count_}; }

 private:
  Array& add(const Tensor& tensor, Name name, DTypeSet allowed, int device);

  int device_;
  std::size_t count_ = 0;
  std::array<Array, kMostBuffers> arrays_;  // Not cleared: that would cost every call.
};

/// Refuses null and misaligned pointers, and written arrays that may overlap any other, unless
/// `excused` allows it.
void check_arrays(std::span<const Array> arrays,
                  bool (*excused)(const Array& written, const Array& other) = nullptr);

}  // namespace ropejit

template <>
struct fmt::formatter<ropejit::Name> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const ropejit::Name& name, format_context& context) {
    if (name.list == nullptr) return fmt::format_to(context.out(), "{}", name.field);
    return fmt::format_to(context.out(), "{}[{}].{}", name.list, name.index, name.field);
  }
};
