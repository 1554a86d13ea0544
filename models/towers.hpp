#pragma once

#include <string>
#include <vector>

#include "models/families.hpp"
#include "models/fields.hpp"
#include "ropejit/model.hpp"

// From a config to its towers.

namespace ropejit::models {

/// A part of a model that one row describes.
struct Tower {  // NOLINT(bugprone-exception-escape): moving a Json does not throw.
  std::string name{};
  std::string type{};
  Field config{};
  Json row{};
  /// Whether the config names this row's type, so that the row lists all that its class reads.
  bool known = true;
  /// The "@idle" fields of the wrappers around it.
  std::vector<Field> idle{};
  /// Why a tower other than the main one cannot be described.
  std::string failure{};
};

/// The main tower, then the others that may rotate. Only a failure of the main one throws.
std::vector<Tower> find_towers(const Field& config, const Families& families,
                               const RopeOptions& options);

}  // namespace ropejit::models
