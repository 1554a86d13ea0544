#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "models/config_text.hpp"

namespace ropejit::models {

/// The path and value of each field that has gone into a description.
using Readings = std::set<std::pair<std::string, Json>>;

/// A value of a config, or its absence; `null` is absent. Reading it as the wrong type throws an
/// `Error` that names it.
class Field {
 public:
  Field() = default;
  /// `value` must outlive this. `name` is its path in the config, empty for the config itself.
  /// Reading it, or a member of it, adds to `readings`.
  Field(const Json& value, std::string name, Readings* readings = nullptr);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] const std::string& name() const { return name_; }
  /// This field, or `other` where this is absent.
  [[nodiscard]] Field otherwise(const Field& other) const { return *this ? *this : other; }

  /// The same field, but reading it adds to `readings`. With null, it does not count as read.
  [[nodiscard]] Field recorded_in(Readings* readings) const;
  /// Counts this field as read, with all that it holds.
  void record() const;

  /// A member of this object. All members of an absent object are absent.
  [[nodiscard]] Field operator[](const std::string& key) const;
  /// Whether this object has the member, even as `null`.
  [[nodiscard]] bool mentions(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool is_object() const { return value_ != nullptr && value_->is_object(); }
  [[nodiscard]] bool is_number() const { return value_ != nullptr && value_->is_number(); }
  [[nodiscard]] bool is_list() const { return value_ != nullptr && value_->is_array(); }
  /// Whether this field has that value, of whatever type.
  [[nodiscard]] bool is(const Json& value) const;
  [[nodiscard]] const Json& object() const;
  /// The value, of whatever type, or null.
  [[nodiscard]] Json json() const;
  /// The member that `path` names; "a.b" is b within a.
  [[nodiscard]] Field at_path(const std::string& path) const;
  /// The elements of this list, of which there may be a few thousand at most.
  [[nodiscard]] std::vector<Field> elements() const;

  [[nodiscard]] double number() const;
  [[nodiscard]] double number_or(double fallback) const { return *this ? number() : fallback; }
  /// A whole number from `least` to 2^40, however it is written: 4096, 4096.0, 4.096e3.
  [[nodiscard]] std::int64_t integer(std::int64_t least = 1) const;
  [[nodiscard]] bool flag_or(bool fallback) const;
  [[nodiscard]] std::string text_or(const std::string& fallback) const;

 private:
  [[noreturn]] void must_be(const std::string& expected) const;

  const Json* value_ = nullptr;
  std::string name_;
  Readings* readings_ = nullptr;
};

/// Whether this part of a config says how many heads it has or how large they are, by any name.
bool holds_heads(const Field& config);

/// The layers of one type.
struct Layers {
  Field settings{};                    ///< What the config sets for them alone.
  std::vector<std::size_t> indices{};  ///< Empty for all layers.
};

/// One tower's part of a config, as the class of its family reads it.
class Fields {
 public:
  using Names = std::initializer_list<const char*>;

  Fields(Field config, const Json& row, Layers layers = {});

  /// The first of `names` that the row lists and that the config or the row has a value for.
  [[nodiscard]] Field find(Names names) const { return first(names, true); }
  [[nodiscard]] Field operator[](const char* name) const { return find({name}); }
  /// The same, but a `null` in the config does not take the default: the caller derives the value.
  [[nodiscard]] Field find_derivable(Names names) const { return first(names, false); }

  /// What the model's code multiplies this field by.
  [[nodiscard]] std::int64_t times(const char* name) const;

  [[nodiscard]] bool reads(const char* name) const { return row_.mentions(name); }
  [[nodiscard]] const Field& config() const { return config_; }

 private:
  [[nodiscard]] Field first(Names names, bool null_takes_default) const;
  [[nodiscard]] bool counts(const char* name) const;
  [[nodiscard]] bool is_set(const std::string& name) const;
  /// What the config has for `name`, under any of the row's names for it.
  [[nodiscard]] Field given(const std::string& name) const;
  /// What the config has under a name that other formats use for the same size.
  [[nodiscard]] Field under_other_name(std::string_view name) const;
  [[nodiscard]] Field of_these_layers(const Field& list) const;

  Field config_;
  Field row_;
  Layers layers_;
};

}  // namespace ropejit::models
