#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ropejit/call.hpp"
#include "ropejit/error.hpp"
#include "ropejit/shift.hpp"

struct CUstream_st;

namespace ropejit {

/// A `CUstream` or `cudaStream_t` of the tensors' device. Null is the default stream.
using Stream = CUstream_st*;

struct ROPEJIT_API Options {
  /// Where kernels and tuning records are stored. Empty keeps them in memory only.
  std::filesystem::path cache_dir{};
  /// More caches to read, after `cache_dir`. They are never written.
  std::vector<std::filesystem::path> read_only_caches{};
  /// NVRTC libraries, or directories that hold one. Empty searches the usual places.
  std::vector<std::filesystem::path> nvrtc{};
  /// False makes a kernel that is in no cache an error.
  bool compile = true;
  /// False uses stored tuning records and defaults, and times nothing.
  bool tune = true;
  /// True waits for the stream before each call outside a capture, and throws `Error` for an index
  /// that would end the job with a device-side assertion.
  bool check = false;
  /// True prints a line to stderr for each compile, cache hit, tuning and narrow access path.
  bool log = false;
  /// From sm_90 on, lets a kernel start while the one before it drains. It reads nothing until
  /// then.
  bool dependent_launch = true;
  /// With that, true also lets the next kernel start before ours has stored its results. One that
  /// has the attribute of dependent launch and does not wait then reads stale values.
  bool early_trigger = false;

  /// Reads the ROPE_JIT_* variables. Throws `Error` for a value that it does not know.
  static Options from_environment();
};

/// What a `Runtime` has done so far.
struct Statistics {
  std::uint64_t launches = 0;    ///< Kernel launches for callers; tuning trials do not count.
  std::uint64_t host_calls = 0;  ///< Calls computed on the CPU.
  std::uint64_t compiles = 0;
  std::uint64_t cache_hits = 0;  ///< Kernels read from disk.
  std::uint64_t tunings = 0;
};

class Engine;

/// Compiles, caches, tunes and launches kernels. Any number of threads may share one.
/// Constructing it loads neither the driver nor NVRTC.
class ROPEJIT_API Runtime {
 public:
  explicit Runtime(const Options& options = Options::from_environment());
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  /// Queues `call` on `stream`, which may be capturing. Tensors on the host are computed before
  /// this returns. Throws `Error`; for bad input, before anything is written.
  void apply(const Call& call, Stream stream = nullptr);

  /// Queues the backward of `forward`, with one `Gradient` for each of its operands. The outputs
  /// of `forward` are ignored, and its inputs are read only under a norm. Weight gradients need
  /// `workspace`: dense fp32, `workspace_size(forward)` elements or more, 16-byte aligned. They
  /// have the same bits on every run.
  void backward(const Call& forward, const Gradients& gradients, const Tensor& workspace = {},
                Stream stream = nullptr);

  /// Queues `shift` as `apply` queues a call, in one launch for up to six layers. Where results may
  /// overwrite rows that are read, it takes two launches. `workspace` is dense fp32 of
  /// `workspace_size(shift)` elements or more, 16-byte aligned, on the keys' device. It may hold
  /// anything.
  void shift(const Shift& shift, const Tensor& workspace = {}, Stream stream = nullptr);

  /// Compiles a `kernel_name` for an architecture (90 for sm_90) into `Options::cache_dir`, in each
  /// variant that a call may pick and no cache has. It needs NVRTC and no GPU, and compiles
  /// whatever `Options::compile` says. Throws `Error`, also where a kernel cannot be stored.
  void precompile(std::string_view kernel, int arch);

  [[nodiscard]] Statistics statistics() const;

 private:
  std::unique_ptr<Engine> engine_;
};

/// The fp32 elements of scratch memory that `Runtime::backward` needs for weight gradients. It
/// follows from the shapes of the inputs and the norm alone.
[[nodiscard]] ROPEJIT_API std::size_t workspace_size(const Call& forward);

/// The same for `Runtime::shift`. It covers the rows that must be read before they are overwritten,
/// and with slots on a GPU, one element for each row of a cache.
[[nodiscard]] ROPEJIT_API std::size_t workspace_size(const Shift& shift);

/// The kernel that `call` needs on a GPU of any architecture, by the name that `precompile` and the
/// command's `--kernel` take. It needs no GPU: of a GPU's tensors, the addresses count only for
/// their alignment and overlap. Throws `Error` for a call that is invalid or has nothing to do.
[[nodiscard]] ROPEJIT_API std::string kernel_name(const Call& call);

/// The same for the arguments of `Runtime::backward`.
[[nodiscard]] ROPEJIT_API std::string kernel_name(const Call& forward, const Gradients& gradients,
                                                  const Tensor& workspace = {});

/// The same for a shift's first layer, and for all of its type and shape.
[[nodiscard]] ROPEJIT_API std::string kernel_name(const Shift& shift);

/// This library's version, as "major.minor.patch".
[[nodiscard]] ROPEJIT_API const char* version();

}  // namespace ropejit
