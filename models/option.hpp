#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include <fmt/format.h>

namespace ropejit::models {

/// A field of `RopeOptions` as its users spell it: "--head-dim (Python: head_dim=)".
inline std::string option(std::string_view field) {
  std::string flag(field);
  std::replace(flag.begin(), flag.end(), '_', '-');
  return fmt::format("--{} (Python: {}=)", flag, field);
}

/// The one option whose Python keyword has another name.
inline constexpr const char* kPairingOption = "--pairing (Python: interleaved=)";

inline constexpr std::string_view kTryPatch =
    "try rope_jit.patch on the loaded model, which needs no description";

/// Why a RoPE cannot be described, and the way out.
inline std::string refusal(std::string_view reason) {
  return fmt::format("{}; {}", reason, kTryPatch);
}

}  // namespace ropejit::models
