#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "generator/words.hpp"
#include "ropejit/shift.hpp"

// Requests of C++ values, for callers that have no framework's.

namespace ropejit {

/// Nothing, a number, text, a tensor, or a list of those. A `Tensor` that is not given is nothing.
struct Plain {
  using List = std::vector<Plain>;

  Plain() = default;
  template <std::integral Integer>
  Plain(Integer number) : value(static_cast<std::int64_t>(number)) {}
  Plain(double number) : value(number) {}
  Plain(std::string_view text) : value(text) {}
  Plain(const Tensor& tensor) {
    if (tensor.given()) value = tensor;
  }
  Plain(List items) : value(std::move(items)) {}

  template <class Range>
  static Plain list_of(const Range& items) {
    return List(items.begin(), items.end());
  }

  std::variant<std::monostate, std::int64_t, double, std::string_view, Tensor, List> value;
};

struct Keyword {
  Key key;
  Plain value;
};

/// What `rope_jit.apply(*tensors, out=outputs, **keywords)` runs. Of a keyword that is repeated,
/// the last value counts.
Call make_call(const std::vector<Tensor>& tensors, const std::vector<Tensor>& outputs,
               const std::vector<Keyword>& keywords);

/// The same for a shift. Without `outputs` it is in place.
Shift make_shift(const std::vector<Tensor>& keys, const std::vector<Tensor>& outputs,
                 const std::vector<Keyword>& keywords);

/// Gives a tensor what `Request::read` promises: at least one dimension, and its strides.
void complete_extents(Tensor& tensor);

/// What the empty strides of a `Tensor` stand for.
Extents dense_strides(const Extents& shape);

}  // namespace ropejit
