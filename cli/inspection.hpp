#pragma once

#include <filesystem>
#include <string>

#include "cli/table.hpp"
#include "runtime/cuda/nvrtc.hpp"

namespace ropejit::cli {

/// Registers, stack and spills of the main kernel, from the log of a compile with `report`; and
/// its global loads and stores in the PTX, counted by their bits.
Json kernel_statistics(const Compiled& compiled, const std::string& symbol);

/// Runs nvdisasm from the PATH or the toolkit, or from beside `nvrtc`.
std::string disassemble(const std::string& cubin, const std::filesystem::path& nvrtc);

}  // namespace ropejit::cli
