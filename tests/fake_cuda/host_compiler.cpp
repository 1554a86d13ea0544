#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <sstream>

#include "tests/fake_cuda/executor.hpp"

namespace fake_cuda {
namespace {

std::string text_of(const char* name) {
  std::ostringstream text;
  text << std::ifstream(std::filesystem::path(PRELUDE_DIR) / name).rdbuf();
  return text.str();
}

[[noreturn]] void give_up(const std::string& reason) {
  fmt::print(stderr, "fake CUDA: {}\n", reason);
  std::abort();
}

}  // namespace

HostKernel compile_for_host(const std::string& source, const std::string& entry_point) {
  std::string whole = source;
  const std::string first = entry_point.substr(0, entry_point.rfind("_weight_gradient"));
  for (const std::string& name : {first, first + "_weight_gradient"}) {
    if (source.find(fmt::format(" {}(const", name)) == std::string::npos) continue;
    whole +=
        fmt::format("extern \"C\" const ExecutorKernel {0}_entry = Entry<{0}>::kKernel;\n", name);
  }
  // Without -fno-gnu-unique, all loaded kernels would share the first one's inline variables.
  const std::string command = fmt::format(
      "{} -std=c++17 -shared -fPIC -fno-gnu-unique -Wl,-Bsymbolic -fno-strict-aliasing "
      "-ffp-contract=off "
      "-fno-exceptions {} -include {}/prelude.h",
      HOST_COMPILER, HOST_FLAGS, PRELUDE_DIR);
  const std::size_t key = std::hash<std::string>()(whole + command + text_of("prelude.h") +
                                                   text_of("executor_interface.h"));
  const std::string library = fmt::format("{}/{:016x}.so", COMPILED_DIR, key);

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!std::filesystem::exists(library)) {
    std::filesystem::create_directories(COMPILED_DIR);
    const std::string own = fmt::format("{}.{}", library, getpid());
    std::ofstream(own + ".cpp") << whole;
    // NOLINTNEXTLINE(cert-env33-c): every part of the command comes from the build.
    if (std::system(fmt::format("{0} '{1}.cpp' -o '{1}'", command, own).c_str()) != 0)
      give_up(own + ".cpp does not compile");
    std::filesystem::rename(own + ".cpp", library + ".cpp");
    std::filesystem::rename(own, library);
  }
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) give_up(dlerror());
  return {static_cast<const ExecutorKernel*>(dlsym(handle, (entry_point + "_entry").c_str())),
          source.find("__shfl_xor_sync") != std::string::npos ||
              source.find("__syncthreads") != std::string::npos};
}

}  // namespace fake_cuda
