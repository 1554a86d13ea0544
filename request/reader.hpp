#pragma once

#include <array>
#include <initializer_list>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "request/translate.hpp"

namespace ropejit {

/// What the readers of a request's options share.
class OptionReader {
 public:
  explicit OptionReader(const Request& request) : request_(request) {}

 protected:
  using Value = Request::Value;

  void require(Key key, Key needed) const {
    if (request_.has(key) && !request_.has(needed)) {
      refuse("{} is given without {}; give both or neither", key.text(), needed.text());
    }
  }

  void exclude(Key key, std::initializer_list<Key> others) const {
    for (const Key other : others) {
      // An offset of 0 is the default, which wrappers pass along with any kind of positions.
      if (request_.has(other) && !request_.is_zero(request_.get(other))) {
        refuse("{} and {} exclude each other; give one of them", key.text(), other.text());
      }
    }
  }

  template <class Choice, std::size_t kCount>
  void read_choice(Key key, const std::array<std::string_view, kCount>& names,
                   Choice& choice) const {
    if (request_.has(key))
      choice = require_named<Choice>(names, key.text(), request_.text(key, ""));
  }

  void read_option(Key key, Tensor& tensor) const {
    if (request_.has(key)) request_.read(request_.get(key), key.text(), tensor);
  }

  template <class List>
  void read_integers(Key key, List& list) const {
    const Value values = request_.get(key);
    const std::size_t count = request_.count_items(values, key.text(), 1, List::capacity());
    for (std::size_t index = 0; index < count; ++index) {
      list.push_back(request_.as_integer(request_.item(values, index), key.text()));
    }
  }

  /// "thd" is bshd, for tensors of three dimensions.
  [[nodiscard]] Layout read_layout() const;
  [[nodiscard]] Pairing read_pairing() const;
  void read_pages(Pages& pages, std::optional<Layout>& cache_layout) const;
  void read_scaling(DynamicScaling& scaling) const;
  /// A value of `out_scale`, which may be null.
  void read_scale(Value value, double& number, Tensor& tensor) const;
  /// Reads a tensor, whose last dimension `head_dim` divides into heads. A cache whose layout is
  /// given may have its four dimensions already.
  void read_heads(Value value, std::string_view name, Tensor& tensor,
                  bool may_be_cache = true) const;

  const Request& request_;
};

/// Reads the `count` tensors, their outputs, and the options on how they are laid out and stored.
void read_operands(const Request& request, Request::Value tensors, Request::Value outputs,
                   std::size_t count, Call& call);

}  // namespace ropejit
