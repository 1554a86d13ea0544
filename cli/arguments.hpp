#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/usage.hpp"

namespace ropejit::cli {

struct Option {
  const char* name;   ///< "output,o" has a short form.
  const char* value;  ///< How the help calls its value; null for a switch.
  const char* help;
  bool rare = false;  ///< Only --help-all shows it.
};

struct OptionGroup {
  const char* title;
  std::vector<Option> options;
};

/// A parsed command line. Whatever is wrong with it throws `UsageError`.
class Arguments {
 public:
  Arguments(const std::vector<OptionGroup>& groups, const std::vector<std::string>& words);

  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  [[nodiscard]] std::optional<std::string> text(const std::string& name) const;
  [[nodiscard]] std::optional<std::int64_t> integer(const std::string& name, std::int64_t least,
                                                    std::int64_t most) const;
  /// With a leading `~` expanded.
  [[nodiscard]] std::optional<std::string> path(const std::string& name) const;
  /// Items are separated by commas, semicolons or spaces, and the option may be repeated.
  [[nodiscard]] std::vector<std::string> list(const std::string& name) const;
  [[nodiscard]] std::vector<std::int64_t> integers(const std::string& name, std::int64_t least,
                                                   std::int64_t most) const;
  /// The words that belong to no option.
  [[nodiscard]] const std::vector<std::string>& operands() const { return operands_; }

  /// The names of the group's options that were given.
  [[nodiscard]] std::vector<std::string> given(const OptionGroup& group) const;
  void allow_one_of(const std::vector<std::string>& names) const;

 private:
  std::map<std::string, std::vector<std::string>> values_;
  std::vector<std::string> operands_;
};

std::string options_help(const std::vector<OptionGroup>& groups);

}  // namespace ropejit::cli
