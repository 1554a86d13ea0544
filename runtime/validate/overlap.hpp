#pragma once

#include "runtime/validate/arguments.hpp"

// Cheap and conservative: exotic views may be taken to overlap although they do not.

namespace ropejit {

/// For an array that is not empty.
bool may_overlap_itself(const Array& array);

/// For arrays whose ranges of bytes intersect: whether they are sure to share no element.
bool interleaved_apart(const Array& a, const Array& b);

inline bool may_overlap(const Array& a, const Array& b) {
  return a.begin < b.end && b.begin < a.end && a.elements != 0 && b.elements != 0 &&
         !interleaved_apart(a, b);
}

}  // namespace ropejit
