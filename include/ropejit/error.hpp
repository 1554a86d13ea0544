#pragma once

#include <stdexcept>
#include <string>

#define ROPEJIT_API __attribute__((visibility("default")))

namespace ropejit {

enum class ErrorCode {
  invalid_argument,  ///< A value, shape or device is wrong. Nothing was written.
  invalid_type,      ///< A dtype is wrong. Nothing was written.
  unsupported,       ///< Well-formed input that rope-jit does not cover, such as an unknown model.
  unavailable,       ///< The driver, a GPU or NVRTC is missing or does not fit.
  not_cached,        ///< A kernel is not in the cache and compiling is switched off.
  compile_failed,    ///< NVRTC rejected a kernel; the message carries its log.
  driver_failed,     ///< A CUDA driver call failed.
  io_failed,         ///< A file could not be read or written.
};

/// The one exception that rope-jit throws. The message names the cause and the way out.
class ROPEJIT_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace ropejit
