#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "generator/words.hpp"

namespace ropejit {

/// For a name that is no keyword, throws an `Error` that suggests the nearest.
Key key_named(std::string_view name);

/// The keywords of one call with their values, which stay in the caller's own form. A subclass says
/// how that form is read, so a request is never copied on its way to a `Call`.
class Request {
 public:
  /// Null stands for a keyword that is not given.
  using Value = const void*;

  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  [[nodiscard]] Value get(Key key) const { return values_[key.index()]; }
  [[nodiscard]] bool has(Key key) const { return get(key) != nullptr; }
  [[nodiscard]] bool flag(Key key) const { return has(key) && as_flag(get(key), key.text()); }

  [[nodiscard]] std::int64_t integer(Key key) const {
    return has(key) ? as_integer(get(key), key.text()) : 0;
  }

  [[nodiscard]] double real(Key key, double otherwise) const {
    return has(key) ? as_real(get(key), key.text()) : otherwise;
  }

  [[nodiscard]] std::string_view text(Key key, std::string_view otherwise) const {
    return has(key) ? as_text(get(key), key.text()) : otherwise;
  }

  /// The value for tensor `index` of a keyword that has one value for all `count`, or one for each.
  [[nodiscard]] Value of_tensor(Key key, std::size_t index, std::size_t count) const;

  /// The items of a list of `least` to `most`. Throws `Error` for anything else.
  std::size_t count_items(Value list, std::string_view name, std::size_t least,
                          std::size_t most) const;

  [[nodiscard]] virtual bool is_none(Value value) const = 0;
  [[nodiscard]] virtual bool is_zero(Value value) const = 0;
  [[nodiscard]] virtual bool is_real(Value value) const = 0;  ///< A number, and no integer.
  [[nodiscard]] virtual bool is_text(Value value) const = 0;
  [[nodiscard]] virtual bool is_list(Value value) const = 0;
  [[nodiscard]] virtual bool is_tensor(Value value) const = 0;
  [[nodiscard]] virtual Value item(Value list, std::size_t index) const = 0;

  /// Each throws an `Error` with `name` for a value of another type.
  [[nodiscard]] virtual std::size_t length(Value list, std::string_view name) const = 0;
  [[nodiscard]] virtual bool as_flag(Value value, std::string_view name) const = 0;
  [[nodiscard]] virtual std::int64_t as_integer(Value value, std::string_view name) const = 0;
  [[nodiscard]] virtual double as_real(Value value, std::string_view name) const = 0;
  [[nodiscard]] virtual std::string_view as_text(Value value, std::string_view name) const = 0;
  /// Fills a default `tensor`, with at least one dimension and with its strides.
  virtual void read(Value value, std::string_view name, Tensor& tensor) const = 0;

 protected:
  Request() = default;
  ~Request() = default;

  void set(Key key, Value value) { values_[key.index()] = value; }

 private:
  std::array<Value, std::size(kWords)> values_{};
};

}  // namespace ropejit
