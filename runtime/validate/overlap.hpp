#pragma once

#include "runtime/validate/arguments.hpp"

// Cheap and conservative: exotic views may be taken to overlap although they do not. Arrays must
// not be empty.

namespace ropejit {

bool may_overlap_itself(const Array& array);

/// For arrays whose ranges of bytes intersect: whether they are sure to share no element.
bool interleaved_apart(const Array& a, const Array& b);

}  // namespace ropejit
