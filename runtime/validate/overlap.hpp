#pragma once

#include "runtime/validate/arguments.hpp"

// Cheap and conservative: "no" is certain, "yes" may be said of exotic views that are disjoint.
// Arrays must not be empty.

namespace ropejit {

bool may_overlap_itself(const Array& array);
bool may_overlap(const Array& a, const Array& b);

}  // namespace ropejit
