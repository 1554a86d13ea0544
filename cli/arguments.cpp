#include "cli/arguments.hpp"

#include <algorithm>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <sstream>

#include "base/home.hpp"
#include "base/text.hpp"
#include "cli/spelling.hpp"

namespace ropejit::cli {
namespace {

namespace po = boost::program_options;

constexpr unsigned kHelpWidth = 100;

std::string long_name(const Option& option) { return std::string(split_text(option.name, ',')[0]); }

po::options_description description_of(const std::vector<OptionGroup>& groups) {
  po::options_description all(kHelpWidth);
  for (const OptionGroup& group : groups) {
    po::options_description part(group.title, kHelpWidth);
    for (const auto& [name, value, help, rare] : group.options) {
      if (value == nullptr) {
        part.add_options()(name, help);
      } else {
        part.add_options()(name, po::value<std::string>()->value_name(value), help);
      }
    }
    all.add(part);
  }
  return all;
}

std::vector<po::option> parse_words(const std::vector<OptionGroup>& groups,
                                    const std::vector<std::string>& words) {
  // An abbreviation that works today would break when an option is added.
  const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  const po::options_description description = description_of(groups);
  try {
    return po::command_line_parser(words).options(description).style(style).run().options;
  } catch (const po::unknown_option& error) {
    std::vector<std::string> known;
    for (const OptionGroup& group : groups) {
      for (const Option& option : group.options) known.push_back("--" + long_name(option));
    }
    const std::string typed(split_text(error.get_option_name(), '=')[0]);
    misuse("there is no option {}; did you mean {}?", typed, nearest(typed, known));
  } catch (const po::error& error) {
    misuse("{}", error.what());
  }
}

}  // namespace

Arguments::Arguments(const std::vector<OptionGroup>& groups,
                     const std::vector<std::string>& words) {
  for (const po::option& option : parse_words(groups, words)) {
    std::vector<std::string>& place =
        option.position_key >= 0 ? operands_ : values_[option.string_key];
    for (const std::string& value : option.value) {
      // An unset shell variable must not stand for a default, and a forgotten value must not
      // swallow the next option.
      if (option.position_key < 0 && (value.empty() || value.starts_with("--"))) {
        misuse("--{} needs a value", option.string_key);
      }
      place.push_back(value);
    }
  }
}

std::optional<std::string> Arguments::text(const std::string& name) const {
  if (!has(name)) return std::nullopt;
  const std::vector<std::string>& values = values_.at(name);
  if (values.size() > 1) misuse("--{} is given {} times, but takes one value", name, values.size());
  return values[0];
}

std::optional<std::string> Arguments::path(const std::string& name) const {
  const std::optional<std::string> value = text(name);
  if (!value) return std::nullopt;
  return expand_home(*value);
}

std::optional<std::int64_t> Arguments::integer(const std::string& name, std::int64_t least,
                                               std::int64_t most) const {
  const std::optional<std::string> value = text(name);
  if (!value) return std::nullopt;
  return read_integer(name, *value, least, most);
}

std::vector<std::string> Arguments::list(const std::string& name) const {
  std::vector<std::string> items;
  if (!has(name)) return items;
  for (std::string value : values_.at(name)) {
    std::replace_if(
        value.begin(), value.end(), [](char c) { return c == ';' || c == ' '; }, ',');
    for (const std::string_view item : split_text(value, ',')) {
      if (!item.empty()) items.emplace_back(item);
    }
  }
  if (items.empty()) misuse("--{} needs a value", name);
  return items;
}

std::vector<std::int64_t> Arguments::integers(const std::string& name, std::int64_t least,
                                              std::int64_t most) const {
  std::vector<std::int64_t> numbers;
  for (const std::string& item : list(name)) {
    numbers.push_back(read_integer(name, item, least, most));
  }
  return numbers;
}

std::vector<std::string> Arguments::given(const OptionGroup& group) const {
  std::vector<std::string> names;
  for (const Option& option : group.options) {
    if (has(long_name(option))) names.push_back(long_name(option));
  }
  return names;
}

void Arguments::allow_one_of(const std::vector<std::string>& names) const {
  const std::string* first = nullptr;
  for (const std::string& name : names) {
    if (!has(name)) continue;
    if (first != nullptr) misuse("--{} and --{} exclude each other; give one", *first, name);
    first = &name;
  }
}

std::string options_help(const std::vector<OptionGroup>& groups) {
  std::ostringstream stream;
  stream << description_of(groups);
  return stream.str();
}

}  // namespace ropejit::cli
