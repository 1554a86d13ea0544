#include "cli/program.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "cli/launch_text.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"
#include "generator/schedule.hpp"
#include "measure/verdict.hpp"
#include "ropejit/runtime.hpp"
#include "runtime/host/scalar.hpp"
#include "runtime/launch/launcher.hpp"

namespace ropejit::cli {
namespace {

// Large buffers repeat after so many elements. It is prime, so neighbouring heads and tokens
// differ.
constexpr std::size_t kPeriod = 251;
constexpr int kMultiprocessors = 132;  // An H100's. They only set how far threads prefetch.
constexpr int kCheckedTokens = 8, kChecksOfAToken = 16;

constexpr const char* kProgram = R"(
// ---- The host's side. Build it with: nvcc {options} -arch=native FILE.cu

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// Queues the call for exactly these shapes. Members of Params that it leaves out are 0, and ~0u marks
// a place that no tensor takes.
{arguments_help}void launch_{symbol}(char* const* buffers, cudaStream_t stream) {{
  {params} p{{}};
{launches}}}

// ---- Made-up data, and the check.

namespace check {{

struct Buffer {{
  size_t bytes;
  const char* pattern;  // Hexadecimal, and repeated to fill them.
}};

// An element of the result, with its value in fp64 and the error that rope-jit allows.
struct Element {{
  int buffer;
  size_t offset;
  int exponent_bits, fraction_bits;  // An int8 has no exponent.
  double wanted, allowed;
}};

const Buffer kBuffers[] = {{
{buffers}}};

const Element kElements[] = {{
{elements}}};

void require(cudaError_t status) {{
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::exit(2);
}}

char* upload(const Buffer& buffer) {{
  std::vector<unsigned char> bytes(buffer.bytes);
  const size_t period = std::strlen(buffer.pattern) / 2;
  for (size_t i = 0; i < period; ++i) {{
    const char digits[] = {{buffer.pattern[2 * i], buffer.pattern[2 * i + 1], 0}};
    bytes[i] = (unsigned char)std::strtoul(digits, nullptr, 16);
  }}
  for (size_t i = period; i < bytes.size(); ++i) bytes[i] = bytes[i - period];
  char* memory = nullptr;
  require(cudaMalloc(&memory, bytes.size()));
  require(cudaMemcpy(memory, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  return memory;
}}

// A NaN reads as a number beyond its type's range.
double download(const char* memory, const Element& element) {{
  const int e = element.exponent_bits, f = element.fraction_bits;
  unsigned bits = 0;
  require(cudaMemcpy(&bits, memory + element.offset, (1 + e + f) / 8, cudaMemcpyDeviceToHost));
  if (e == 0) return (signed char)bits;
  const int exponent = bits >> f & ((1u << e) - 1), bias = (1 << (e - 1)) - 1;
  const double digits = (bits & ((1u << f) - 1)) + (exponent == 0 ? 0 : 1u << f);
  return (bits >> (e + f) ? -1 : 1) * std::ldexp(digits, (exponent == 0 ? 1 : exponent) - bias - f);
}}

}}  // namespace check

int main() {{
  std::vector<char*> buffers;
  for (const check::Buffer& buffer : check::kBuffers) buffers.push_back(check::upload(buffer));
  launch_{symbol}(buffers.data(), nullptr);
  check::require(cudaGetLastError());
  check::require(cudaDeviceSynchronize());
  int count = 0, wrong = 0;
  for (const check::Element& element : check::kElements) {{
    ++count;
    const double found = check::download(buffers[element.buffer], element);
    if (std::fabs(found - element.wanted) <= element.allowed) continue;
    ++wrong;
    std::printf("buffers[%d] has %g at byte %zu, not %g\n", element.buffer, found, element.offset,
                element.wanted);
  }}
  std::printf("%d of %d sampled elements are right\n", count - wrong, count);
  return wrong == 0 ? 0 : 1;
}}
)";

/// Exponent and fraction.
std::pair<int, int> bits_of(DType output) {
  constexpr std::pair<DType, int> kExponents[]{{DType::fp16, 5},     {DType::bf16, 8},
                                               {DType::fp32, 8},     {DType::fp8_e4m3, 4},
                                               {DType::fp8_e5m2, 5}, {DType::int8, 0}};
  const int exponent = std::ranges::find(kExponents, output, &std::pair<DType, int>::first)->second;
  return {exponent, 8 * size_of(output) - 1 - exponent};
}

/// A sample whose buffers the program can make again from a short pattern each.
class ProgramWriter {
 public:
  explicit ProgramWriter(const Workload& workload)
      : sample_(workload), on_gpu_(sample_.invocation) {
    on_gpu_.for_each_tensor([&](Tensor& tensor) {
      for (Buffer& buffer : sample_.buffers) {
        if (buffer.use == Buffer::Use::host_only || !buffer.holds(tensor.data)) continue;
        tensor.device = 0;
        if (std::ranges::count(parts_, &buffer, &Part::buffer) == 0)
          parts_.push_back({&buffer, tensor, make_periodic(buffer, tensor.dtype)});
      }
    });
    if (on_gpu_.shift) add_workspace(workspace_size(*on_gpu_.shift));
  }

  std::string write(const std::function<Spec(const Plan&)>& choose) {
    const Problem problem = on_gpu_.problem();
    const Plan plan = make_plan(problem);
    const Spec spec = choose(plan);
    if (!can_serve(spec, plan.regime.load().heads))
      refuse("{} cannot serve so many heads; leave its knobs out", name_of(spec));
    const std::string launches = launches_text(problem, plan, spec);
    return generate(spec) +
           fmt::format(fmt::runtime(kProgram), fmt::arg("symbol", entry_point(spec)),
                       fmt::arg("options", fmt::format("{}", fmt::join(kCompileOptions, " "))),
                       fmt::arg("params", spec.operation.shift ? "ShiftParams" : "Params"),
                       fmt::arg("arguments_help", arguments_text()), fmt::arg("launches", launches),
                       fmt::arg("buffers", buffers_text()), fmt::arg("elements", elements_text()));
  }

 private:
  struct Part {
    const Buffer* buffer;
    Tensor tensor;  ///< The first that lies in it.
    std::size_t period;
    std::string role{};  ///< The first parameter that points into it.
  };

  void add_workspace(std::size_t floats) {
    if (floats == 0) return;
    Buffer& buffer = sample_.buffers.emplace_back(
        Buffer{Buffer::Use::table, std::vector(floats * sizeof(float), kUnwritten)});
    on_gpu_.workspace = {
        buffer.bytes.data(), DType::fp32, {static_cast<std::int64_t>(floats)}, {1}};
    parts_.push_back({&buffer, on_gpu_.workspace, 1});
  }

  /// Returns the period in bytes. Indices and small buffers keep their values.
  std::size_t make_periodic(Buffer& buffer, DType dtype) {
    std::vector<char>& bytes = buffer.bytes;
    if (std::ranges::count(bytes, kUnwritten) == std::ssize(bytes)) return 1;
    if (kComplexTypes.has(dtype)) dtype = dtype == DType::complex64 ? DType::fp32 : DType::fp64;
    const std::size_t period = kPeriod * size_of(dtype);
    if (!kRealTypes.has(dtype) || bytes.size() <= period) return bytes.size();
    std::uniform_real_distribution<double> uniform(-1.0, 1.0);
    for (std::size_t i = 0; i < period; i += size_of(dtype))
      store_real(&bytes[i], dtype, uniform(random_));
    for (std::size_t i = period; i < bytes.size(); ++i) bytes[i] = bytes[i - period];
    return period;
  }

  /// The index of the part that holds `address`, and the offset in it.
  std::pair<std::size_t, std::ptrdiff_t> place_of(const void* address) const {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const Buffer& buffer = *parts_[i].buffer;
      if (buffer.holds(address))
        return {i, static_cast<const char*>(address) - buffer.bytes.data()};
    }
    throw std::logic_error("a parameter points into no buffer");
  }

  std::string launches_text(const Problem& problem, const Plan& plan, const Spec& spec) {
    const PointerText pointer_text = [&](const std::string& path, const void* address) {
      const auto [index, offset] = place_of(address);
      if (parts_[index].role.empty()) parts_[index].role = path;
      return offset == 0 ? fmt::format("buffers[{}]", index)
                         : fmt::format("(buffers[{}] + {})", index, offset);
    };
    Launches launches(
        problem, plan, spec.knobs,
        {kDefaultBlockSize, kUsualLookahead, kMultiprocessors, Launches::kMaxThreads, true});
    std::string text;
    for (kernel::ShiftParams before{}; launches.next(); before = launches.current().params) {
      const Launch& launch = launches.current();
      text += assignments(launch.params, before, pointer_text);
      text += fmt::format("  {}<<<{}, {}, {}, stream>>>(p);\n", entry_point(spec),
                          launch.blocks + launch.params.check_blocks, launch.block_size,
                          launch.shared_bytes);
    }
    return text;
  }

  [[nodiscard]] std::string arguments_text() const {
    std::string text;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const Tensor& tensor = parts_[i].tensor;
      text += fmt::format("//   buffers[{}]: {} [{}] with strides [{}], for {}\n", i,
                          name_of(tensor.dtype), fmt::join(tensor.shape, ", "),
                          fmt::join(tensor.strides, ", "), parts_[i].role);
    }
    return text;
  }

  [[nodiscard]] std::string buffers_text() const {
    constexpr std::size_t kBytesOfALine = 46;
    std::string text;
    for (const Part& part : parts_) {
      const auto* const bytes = reinterpret_cast<const unsigned char*>(part.buffer->bytes.data());
      text += fmt::format("    {{{},", part.buffer->bytes.size());
      for (std::size_t i = 0; i < part.period; i += kBytesOfALine) {
        const std::size_t end = std::min(i + kBytesOfALine, part.period);
        text += fmt::format("\n     \"{:02x}\"", fmt::join(bytes + i, bytes + end, ""));
      }
      text += "},\n";
    }
    return text;
  }

  /// Of each output: random elements of its first token, its last, and some between.
  std::string elements_text() {
    const Problem problem = sample_.invocation.problem();
    std::string text;
    for (const Task& task : problem.tasks) {
      Reference reference(problem, task);
      const DType dtype = task.output.dtype;
      const auto [exponent, fraction] = bits_of(dtype);
      for (int step = 0; step < kCheckedTokens; ++step) {
        const std::int64_t row = (task.rows() - 1) * step / (kCheckedTokens - 1);
        reference.compute(row / task.input.tokens, row % task.input.tokens);
        for (int check = 0; check < kChecksOfAToken; ++check) {
          const auto head = static_cast<std::int64_t>(random_() % task.output.heads);
          const auto channel = static_cast<std::int64_t>(random_() % task.head_dim());
          const char* const start = reference.destination(head);
          if (start == nullptr) continue;
          const auto [index, offset] = place_of(start + channel * task.output.channel_stride);
          const Exact& exact = reference.result(head, channel);
          text += fmt::format("    {{{}, {}, {}, {}, {:#}, {:#}}},\n", index, offset, exponent,
                              fraction, saturated(dtype, exact.value), allowed_error(dtype, exact));
        }
      }
    }
    return text;
  }

  Sample sample_;
  Invocation on_gpu_;  ///< The same memory, called a GPU's.
  std::vector<Part> parts_;
  std::mt19937_64 random_;
};

}  // namespace

std::string program_for(const Workload& workload, const std::function<Spec(const Plan&)>& choose) {
  if (schedule_of(workload.operation).walks) {
    fail(ErrorCode::unsupported,
         "the backward of a norm sizes its launch by the GPU, so it has no fixed program; use "
         "--emit cuda, or run it with 'rope-jit bench'");
  }
  return ProgramWriter(workload).write(choose);
}

}  // namespace ropejit::cli
