#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/config_text.hpp"

namespace ropejit::models {

/// A table of rows, in the format that families.jsonc explains.
class Families {
 public:
  explicit Families(Json rows) : rows_(std::move(rows)) {}

  /// The rows of families.jsonc and derived/.
  static const Families& built_in();

  /// The row with this name, with the keys that it inherits through "@like".
  [[nodiscard]] Json row(const std::string& name) const;
  /// The same for a name from a config or a user. Names that begin with a dot are not found.
  [[nodiscard]] std::optional<Json> find(const std::string& type) const;
  /// The type that a class of transformers is named after, as qwen3_moe for Qwen3MoeForCausalLM, or
  /// an empty string.
  [[nodiscard]] std::string type_of_class(const std::string& name) const;
  /// An entry that is a table and not a family, such as ".formats". Empty if there is none.
  [[nodiscard]] Json table(const std::string& name) const;
  /// The types that have a RoPE, sorted.
  [[nodiscard]] std::vector<std::string> types() const;

 private:
  Json rows_;
};

}  // namespace ropejit::models
