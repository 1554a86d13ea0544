#pragma once

#include <csignal>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cli/table.hpp"

// What the commands need from the operating system.

namespace ropejit::cli {

/// From now on SIGINT ends the process at once with `kInterrupted`, and a file size limit fails a
/// write as a full disk does.
void set_up_signals();

/// From now on the first SIGINT or SIGTERM only makes `interrupted` true. A second one kills.
void catch_interrupts();
bool interrupted();
/// Throws after an interrupt.
void stop_if_interrupted();

/// Calls `task` for each index below `count` in a forked process, and `receive` here with what it
/// returned. A kernel's fault ruins CUDA for its whole process, so a task that throws or dies
/// gives {"failure": reason}, and the rest go to a new process. An interrupt ends it early.
/// This process must not have opened the driver.
void run_isolated(std::size_t count, const std::function<Json(std::size_t)>& task,
                  const std::function<void(std::size_t, const Json&)>& receive);

/// One task in a process of its own. Throws its failure.
Json run_isolated(const std::function<Json()>& task);

/// The standard output of a program. Throws unless it succeeds.
std::string output_of(std::vector<std::string> command);

/// Replaces a file whole or not at all, and keeps its mode. For a link, writes the link's target.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// The cores that this process may run on.
int usable_cores();

/// A new private directory, which the destructor removes. So that no signal skips the destructor,
/// this calls `catch_interrupts`, and blocks SIGHUP and SIGPIPE while it lives.
class ScratchDirectory {
 public:
  ScratchDirectory();
  ~ScratchDirectory();
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  sigset_t blocked_before_{};
};

/// Rewrites one line of stderr where that is a terminal. Empty text clears it.
void show_progress(std::string_view text);

}  // namespace ropejit::cli
