#pragma once

#include <span>
#include <string>

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// The descriptions of one tower, and what went into them.
struct DescribedTower {
  std::span<const RopeDescription> ropes;
  const Readings& readings;
  const RopeOptions& options;
  /// False where no row says which keys matter and where they stand.
  bool known_family;
  /// Where in the config the tower's fields stand.
  std::string path;
};

/// Throws if a key about RoPE was not read and contradicts the descriptions, unless an option
/// replaces it. It searches `config` and the object of `RopeOptions::scaling`; either may be
/// absent.
void refuse_unread_keys(const Field& config, const Field& scaling, const DescribedTower& tower);

}  // namespace ropejit::models
