#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <new>
#include <string>
#include <type_traits>

#include "ropejit/error.hpp"

namespace ropejit {

/// A list of at most `Capacity` items, held inline so that describing a call allocates nothing.
template <class T, std::size_t Capacity>
class SmallList {
 public:
  using value_type = T;

  SmallList() {}  // Clearing unused places would cost every call.
  SmallList(std::initializer_list<T> items) : SmallList(items.begin(), items.end()) {}
  template <class Iterator, class = typename std::iterator_traits<Iterator>::iterator_category>
  SmallList(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  /// Throws `Error` when the list is full.
  void push_back(const T& item) { emplace_back() = item; }

  /// Appends a default item and returns it. Throws `Error` when the list is full.
  T& emplace_back() {
    if (size_ == Capacity) overflow();
    return *new (&items_[size_++]) T{};
  }

  [[nodiscard]] static constexpr std::size_t capacity() { return Capacity; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T& operator[](std::size_t index) { return items_[index]; }
  [[nodiscard]] const T& operator[](std::size_t index) const { return items_[index]; }
  [[nodiscard]] T* begin() { return items_.data(); }
  [[nodiscard]] T* end() { return items_.data() + size_; }
  [[nodiscard]] const T* begin() const { return items_.data(); }
  [[nodiscard]] const T* end() const { return items_.data() + size_; }

  friend bool operator==(const SmallList& a, const SmallList& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator!=(const SmallList& a, const SmallList& b) { return !(a == b); }

 private:
  static_assert(std::is_trivially_copyable_v<T>);

  [[noreturn, gnu::cold, gnu::noinline]] static void overflow() {
    throw Error(ErrorCode::invalid_argument,
                "this list holds at most " + std::to_string(Capacity) + " items");
  }

  union {
    std::array<T, Capacity> items_;
  };
  std::size_t size_ = 0;
};

}  // namespace ropejit
