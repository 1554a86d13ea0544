#include "cli/process.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>
#include <system_error>

#include "base/fail.hpp"
#include "cache/files.hpp"

namespace ropejit::cli {
namespace {

std::atomic<bool> interrupt_seen = false;

[[noreturn]] void fail_with_errno(const std::string& action) {
  fail(ErrorCode::io_failed, "cannot {}: {}", action, std::generic_category().message(errno));
}

/// A forked process whose standard output comes here. It does not outlive this one.
class Child {
 public:
  explicit Child(const std::function<int()>& body) {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) fail_with_errno("make a pipe");
    std::fflush(nullptr);
    id_ = ::fork();
    if (id_ < 0) fail_with_errno("start a process");
    if (id_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      std::signal(SIGINT, SIG_DFL);
      std::signal(SIGTERM, SIG_DFL);
      ::dup2(ends[1], STDOUT_FILENO);
      for (const int end : ends) ::close(end);
      ::_exit(body());
    }
    ::close(ends[1]);
    output_ = ends[0];
  }
  ~Child() {
    if (id_ > 0) {
      ::kill(id_, SIGKILL);
      wait();
    }
    ::close(output_);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Nothing at the end of the output, or after an interrupt.
  std::optional<std::string> read_line() {
    std::array<char, 4096> chunk{};
    while (unread_.find('\n') == std::string::npos) {
      const ssize_t count = interrupted() ? 0 : ::read(output_, chunk.data(), chunk.size());
      if (count <= 0) return std::nullopt;
      unread_.append(chunk.data(), count);
    }
    std::string line = unread_.substr(0, unread_.find('\n') + 1);
    unread_.erase(0, line.size());
    return line;
  }

  /// How it ended; empty for success.
  std::string wait() {
    int status = 0;
    ::waitpid(std::exchange(id_, 0), &status, 0);
    if (WIFSIGNALED(status)) return fmt::format("was ended by signal {}", WTERMSIG(status));
    return status == 0 ? "" : fmt::format("exited with status {}", WEXITSTATUS(status));
  }

 private:
  pid_t id_ = 0;
  int output_ = -1;
  std::string unread_;
};

int serve_tasks(std::size_t first, std::size_t count,
                const std::function<Json(std::size_t)>& task) {
  // What a library or a profiler prints must not get among the answers.
  std::FILE* answers = ::fdopen(::dup(STDOUT_FILENO), "w");
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  const auto answer = [&](const Json& value) {
    std::fputs((dump(value) + '\n').c_str(), answers);
    std::fflush(answers);
  };
  try {
    for (std::size_t index = first; index < count; ++index) answer(task(index));
  } catch (const std::exception& error) {
    answer({{"failure", error.what()}});
  }
  return std::fclose(answers);
}

}  // namespace

void set_up_signals() {
  std::signal(SIGINT, [](int) { ::_exit(kInterrupted); });
  std::signal(SIGXFSZ, SIG_IGN);
}

void catch_interrupts() {
  struct sigaction action {};
  action.sa_handler = [](int) { interrupt_seen = true; };
  action.sa_flags = SA_RESETHAND;
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
}

bool interrupted() { return interrupt_seen; }

void stop_if_interrupted() {
  if (interrupted()) throw std::runtime_error("interrupted");
}

void run_isolated(std::size_t count, const std::function<Json(std::size_t)>& task,
                  const std::function<void(std::size_t, const Json&)>& receive) {
  for (std::size_t next = 0; next < count && !interrupted();) {
    Child child([&] { return serve_tasks(next, count, task); });
    bool failure_told = false;
    while (const std::optional<std::string> line = child.read_line()) {
      const Json answer = Json::parse(*line);
      failure_told = answer.contains("failure");
      receive(next++, answer);
    }
    if (interrupted()) return;
    const std::string ending = child.wait();
    if (next < count && !failure_told) receive(next++, {{"failure", "its process " + ending}});
  }
}

Json run_isolated(const std::function<Json()>& task) {
  Json answer{{"failure", "interrupted"}};
  run_isolated(
      1, [&](std::size_t) { return task(); },
      [&](std::size_t, const Json& value) { answer = value; });
  if (answer.contains("failure")) throw std::runtime_error(answer["failure"].get<std::string>());
  return answer;
}

std::string output_of(std::vector<std::string> command) {
  std::vector<char*> words(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  Child child([&] { return ::execv(words[0], words.data()); });
  std::string output;
  while (const std::optional<std::string> line = child.read_line()) output += *line;
  stop_if_interrupted();
  const std::string ending = child.wait();
  if (!ending.empty()) fail(ErrorCode::io_failed, "{} {}", command[0], ending);
  return output;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  namespace fs = std::filesystem;
  const std::string action = "write " + path.string();
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  if (!fs::status_known(old)) fail(ErrorCode::io_failed, "cannot {}: {}", action, error.message());
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    // A device or a pipe must not be replaced by a regular file.
    std::ofstream stream(path, std::ios::binary);
    if (!(stream << bytes << std::flush)) fail_with_errno(action);
    return;
  }
  if (fs::exists(old) && ::access(path.c_str(), W_OK) != 0) fail_with_errno(action);
  fs::path target = path;
  while (fs::is_symlink(target, error)) target = target.parent_path() / fs::read_symlink(target);
  error = cache::replace_file(target, bytes, fs::exists(old) ? 0600 : 0666);
  if (error) fail(ErrorCode::io_failed, "cannot {}: {}", action, error.message());
  if (fs::exists(old)) fs::permissions(target, old.permissions() & fs::perms::all, error);
}

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

ScratchDirectory::ScratchDirectory() {
  catch_interrupts();
  const char* root = std::getenv("TMPDIR");
  std::string name =
      fmt::format("{}/rope-jit-XXXXXX", root != nullptr && *root != 0 ? root : "/tmp");
  if (::mkdtemp(name.data()) == nullptr) fail_with_errno("make " + name + " (see TMPDIR)");
  path_ = name;
  sigset_t held;
  sigemptyset(&held);
  for (const int signal : {SIGHUP, SIGPIPE}) sigaddset(&held, signal);
  ::pthread_sigmask(SIG_BLOCK, &held, &blocked_before_);
}

ScratchDirectory::~ScratchDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  ::pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
}

void show_progress(std::string_view text) {
  // A line that wraps could not be rewritten.
  constexpr std::size_t kLongest = 78;
  if (::isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K{}", text.substr(0, kLongest));
}

}  // namespace ropejit::cli
