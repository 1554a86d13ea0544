#pragma once

#include <functional>
#include <string>

#include "generator/params.hpp"

namespace ropejit::cli {

/// Gives the expression for a pointer, which is not null, of the member at `path`.
using PointerText = std::function<std::string(const std::string& path, const void* address)>;

/// A statement for each member that differs from `before`, which together make `p` into `params`.
std::string assignments(const kernel::ShiftParams& params, const kernel::ShiftParams& before,
                        const PointerText& pointer_text);

}  // namespace ropejit::cli
