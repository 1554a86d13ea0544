#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "ropejit/runtime.hpp"

namespace ropejit::cli {
namespace {

std::vector<Command> all_commands() {
  std::vector<Command> commands{source_command(),   precompile_command(), cache_command(),
                                describe_command(), tune_command(),       bench_command(),
                                doctor_command(),   demo_command()};
  for (Command& command : commands) {
    command.options[0].options.push_back({"help,h", nullptr, "show this help"});
    command.options[0].options.push_back({"help-all", nullptr, "show every option", true});
  }
  return commands;
}

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "Usage: rope-jit COMMAND [OPTIONS]\n\n"
      "Generates, compiles, caches and tunes CUDA kernels for rotary position embeddings.\n\n"
      "Commands:\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<12}{}\n", command.name, command.summary);
  }
  return text + R"(
Options:
  -h, --help  show this help; after a command, that command's
  --help-all  after a command, show its rarer options too
  --version   show the version
  --prefix    show the folder that holds the library's include/ and lib/

Examples:
  rope-jit doctor
  rope-jit source --head-dim 128 --split 22,21,21 --interleaved --dtype bf16
  rope-jit precompile --model config.json --arch sm_80,sm_90 --cache-dir kernels
  rope-jit bench wan-causal

The exit status is 0 for success, 1 for a failure and 2 for bad usage.
)";
}

void print_help(const Command& command, bool all) {
  std::vector<OptionGroup> groups = command.options;
  std::size_t hidden = 0;
  for (OptionGroup& group : groups)
    hidden += std::erase_if(group.options, [&](const Option& o) { return o.rare && !all; });
  std::erase_if(groups, [](const OptionGroup& group) { return group.options.empty(); });
  // One of them is --help-all itself.
  const std::string more =
      hidden > 1 ? fmt::format("\n--help-all shows {} more options.\n", hidden - 1) : "";
  fmt::print("Usage: rope-jit {}{}{} [OPTIONS]\n\n{}\n{}{}\nExamples:\n", command.name,
             command.most_operands == 0 ? "" : " ", command.operands, command.about,
             options_help(groups), more);
  for (const std::string_view line : split_text(command.examples, '\n')) fmt::print("  {}\n", line);
}

const Command& command_named(const std::vector<Command>& commands, const std::string& name) {
  std::vector<std::string> known{"--help", "--prefix", "--version"};
  for (const Command& command : commands) {
    if (name == command.name) return command;
    known.emplace_back(command.name);
  }
  misuse("there is no {} '{}'; did you mean {}?", name.starts_with('-') ? "option" : "command",
         name, nearest(name, known));
}

int run_command(const Command& command, const std::vector<std::string>& words) {
  const Arguments arguments(command.options, words);
  if (arguments.has("help") || arguments.has("help-all")) {
    print_help(command, arguments.has("help-all"));
    return kSuccess;
  }
  if (arguments.operands().size() > command.most_operands) {
    misuse("'{}' belongs to no option; lists are written with commas, as in 64,128",
           arguments.operands()[command.most_operands]);
  }
  return command.run(arguments);
}

std::filesystem::path installation_prefix() {
  auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  if (!std::filesystem::exists(prefix / "include/ropejit/ropejit.h")) {
    fail(ErrorCode::io_failed, "{} has no include/ropejit; install with pip or cmake --install",
         prefix.string());
  }
  return prefix;
}

/// `help` becomes the command line that explains a `UsageError`.
int dispatch(const std::vector<std::string>& words, std::string& help) {
  const std::vector<Command> commands = all_commands();
  if (words.empty()) {
    fmt::print(stderr, "{}", overview(commands));
    return kBadUsage;
  }
  if (words[0] == "--version") {
    fmt::print("rope-jit {}\n", version());
    return kSuccess;
  }
  if (words[0] == "--prefix") {
    fmt::print("{}\n", installation_prefix().string());
    return kSuccess;
  }
  if (words[0] == "--help" || words[0] == "--help-all" || words[0] == "-h" || words[0] == "help") {
    if (words.size() > 1)
      return run_command(command_named(commands, words[1]),
                         {words[0] == "--help-all" ? words[0] : "--help"});
    fmt::print("{}", overview(commands));
    return kSuccess;
  }
  const Command& command = command_named(commands, words[0]);
  help = fmt::format("rope-jit {} --help", command.name);
  return run_command(command, {words.begin() + 1, words.end()});
}

int run_program(const std::vector<std::string>& words) {
  set_up_signals();
  // Rows show as they come, and in order with the messages, through a pipe too.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::string help = "rope-jit --help";
  try {
    const int status = dispatch(words, help);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail(ErrorCode::io_failed, "cannot write to the standard output");
    }
    return interrupted() ? kInterrupted : status;
  } catch (const UsageError& error) {
    log_line("{}\nSee '{}'.", error.what(), help);
    return kBadUsage;
  } catch (const std::exception& error) {
    show_progress("");
    log_line("{}", error.what());
    return interrupted() ? kInterrupted : kFailure;
  }
}

}  // namespace
}  // namespace ropejit::cli

int main(int argc, char** argv) { return ropejit::cli::run_program({argv + 1, argv + argc}); }
