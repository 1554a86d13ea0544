#include "cli/inspection.hpp"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "cli/process.hpp"

namespace ropejit::cli {
namespace {

/// From the first `start` up to the next `end`. Empty without a `start`.
std::string_view section(std::string_view text, const std::string& start, std::string_view end) {
  const std::size_t first = text.find(start);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find(end, first + start.size()) - first);
}

/// The 24 of "24 registers".
Json number_before(std::string_view text, std::string_view unit) {
  const std::size_t end = text.find(unit);
  if (end == std::string_view::npos) return nullptr;
  const std::string_view head = text.substr(0, end);
  return parse_integer<int>(head.substr(head.find_last_not_of("0123456789") + 1)).value_or(0);
}

/// "ld.global.cs.v4.u32" moves 128.
int access_bits(std::string_view instruction) {
  const std::vector<std::string_view> parts = split_text(instruction, '.');
  int bits = parse_integer<int>(parts.back().substr(1)).value_or(0);
  for (const std::string_view part : parts) {
    if (part.starts_with('v')) bits *= parse_integer<int>(part.substr(1)).value_or(1);
  }
  return bits;
}

Json count_accesses(std::string_view ptx, std::string_view opcode) {
  std::map<int, int, std::greater<>> counts;
  for (std::size_t at = ptx.find(opcode); at != std::string_view::npos;
       at = ptx.find(opcode, at + 1)) {
    ++counts[access_bits(ptx.substr(at, ptx.find_first_of(" \t", at) - at))];
  }
  Json by_bits = Json::object();
  for (const auto& [bits, count] : counts) by_bits[std::to_string(bits)] = count;
  return by_bits;
}

std::filesystem::path find_nvdisasm(const std::filesystem::path& nvrtc) {
  std::vector<std::filesystem::path> folders;
  if (const char* path = std::getenv("PATH")) {
    for (const std::string_view folder : split_text(path, ':')) folders.emplace_back(folder);
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = std::getenv(variable)) folders.emplace_back(std::string(root) + "/bin");
  }
  folders.insert(folders.end(), {nvrtc.parent_path() / "../bin", "/usr/local/cuda/bin"});
  for (const std::filesystem::path& folder : folders) {
    std::filesystem::path program = folder / "nvdisasm";
    if (folder.is_absolute() && ::access(program.c_str(), X_OK) == 0) return program;
  }
  fail(ErrorCode::unavailable,
       "--emit sass needs nvdisasm, which is neither on the PATH nor in a CUDA toolkit. Put it on "
       "the PATH, or use --emit ptx or cubin");
}

}  // namespace

Json kernel_statistics(const Compiled& compiled, const std::string& symbol) {
  const std::string_view log =
      section(compiled.log, fmt::format("entry function '{}'", symbol), "entry function");
  const std::string_view ptx = section(compiled.ptx, fmt::format(".entry {}(", symbol), "\n}");
  return {{"registers", number_before(log, " registers")},
          {"stack_bytes", number_before(log, " bytes stack frame")},
          {"spill_store_bytes", number_before(log, " bytes spill stores")},
          {"spill_load_bytes", number_before(log, " bytes spill loads")},
          {"loads", count_accesses(ptx, "ld.global.")},
          {"stores", count_accesses(ptx, "st.global.")}};
}

std::string disassemble(const std::string& cubin, const std::filesystem::path& nvrtc) {
  const std::filesystem::path program = find_nvdisasm(nvrtc);
  const ScratchDirectory scratch;
  const std::filesystem::path file = scratch.path() / "rope.cubin";
  write_file(file, cubin);
  return output_of({program, "--print-code", file});
}

}  // namespace ropejit::cli
