#pragma once

#include <cstddef>
#include <limits>
#include <vector>

#include "cli/arguments.hpp"

namespace ropejit::cli {

inline constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

struct Command {
  const char* name;
  const char* summary;
  const char* operands = "";  ///< As the usage line shows them.
  std::size_t most_operands = 0;
  const char* about;
  const char* examples;
  /// The first group also gets --help.
  std::vector<OptionGroup> options;
  /// Returns the exit status.
  int (*run)(const Arguments&);
};

Command bench_command();
Command cache_command();
Command demo_command();
Command describe_command();
Command doctor_command();
Command precompile_command();
Command source_command();
Command tune_command();

}  // namespace ropejit::cli
