#pragma once

#include <span>
#include <string>

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// What was made of one tower.
struct Outcome {
  std::span<const RopeDescription> ropes;
  const Readings& readings;
  const RopeOptions& options;
  /// Of an unknown family, nobody knows which keys matter or where they stand.
  bool known_family;
  /// Where in the config the tower's fields stand.
  std::string path;
};

/// Throws for the first key about RoPE, in `config` or in the object of `RopeOptions::scaling`,
/// that went into no description, says something else than they do, and that no option replaces.
/// Either object may be absent.
void refuse_unread_keys(const Field& config, const Field& scaling, const Outcome& outcome);

}  // namespace ropejit::models
