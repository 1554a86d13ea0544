#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "base/dtype.hpp"
#include "base/names.hpp"

namespace ropejit {

/// As PyTorch and the configs of models spell them, in the order of `DType`.
inline constexpr std::array<std::string_view, kDTypes.size()> kTorchDTypeNames{
    "float16",    "bfloat16", "float32", "float64",     "float8_e4m3fn", "complex64",
    "complex128", "int32",    "int64",   "float8_e5m2", "int8"};

/// Takes "bfloat16" and "torch.bfloat16" alike.
constexpr std::optional<DType> torch_dtype_named(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  return find_named<DType>(kTorchDTypeNames, name);
}

}  // namespace ropejit
