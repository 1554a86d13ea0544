#pragma once

#include <vector>

#include "ropejit/shift.hpp"
#include "runtime/problem.hpp"

namespace ropejit {

/// Checks a shift, and returns the problems that do it when run in order. One takes several layers
/// that are alike. Where results may overwrite rows that are still to be read, one problem rotates
/// them into `workspace`, and the next copies them to their places.
std::vector<Problem> resolve_shift(const Shift& shift, const Tensor& workspace = {});

/// The first layers in one pass. That has their kernel, and their result if no row is written
/// before it is read. The workspace is not checked, and only a launch needs it.
Problem first_problem(const Shift& shift, const Tensor& workspace = {});

}  // namespace ropejit
