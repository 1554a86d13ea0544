#pragma once

#include <array>
#include <string>

#include "generator/spec.hpp"

namespace ropejit {

/// The kernel's symbol, as a profiler shows it: "rope_" and its name, with '_' between all words.
std::string entry_point(const Spec& spec);

/// Added to that, it names the second kernel of a schedule that walks.
inline constexpr const char* kTotalsSuffix = "_weight_gradient";

/// The compiler options that affect code, apart from the architecture.
inline constexpr std::array<const char*, 2> kCompileOptions{"--std=c++17", "--fmad=false"};

/// The CUDA source of a kernel: a pure function of the spec. Throws `Error` for an invalid one.
std::string generate(const Spec& spec);

/// The same with no comment but the first line, which has the name. It is what is compiled and
/// keys the cache, so that rewording a comment empties no cache.
std::string generate_for_compiler(const Spec& spec);

}  // namespace ropejit
