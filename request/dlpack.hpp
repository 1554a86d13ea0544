#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <string_view>

#include "base/fail.hpp"
#include "ropejit/tensor.hpp"

// DLPack's tensors as ours, for the requests that hold them.

namespace ropejit::dlpack {

inline std::optional<DType> dtype_of(DLDataType type) {
  // DLPack 1.1 named these, and distributions ship older headers.
  constexpr std::uint8_t kE4m3 = 10;
  constexpr std::uint8_t kE5m2 = 12;
  static constexpr struct {
    std::uint8_t code, bits;
    DType dtype;
  } kRows[]{{kDLBfloat, 16, DType::bf16},
            {kDLFloat, 32, DType::fp32},
            {kDLFloat, 16, DType::fp16},
            {kDLInt, 64, DType::int64},
            {kDLInt, 32, DType::int32},
            {kDLFloat, 64, DType::fp64},
            {kDLComplex, 64, DType::complex64},
            {kDLComplex, 128, DType::complex128},
            {kE4m3, 8, DType::fp8_e4m3},
            {kE5m2, 8, DType::fp8_e5m2},
            {kDLInt, 8, DType::int8}};
  for (const auto& row : kRows) {
    if (row.code == type.code && row.bits == type.bits && type.lanes == 1) return row.dtype;
  }
  return std::nullopt;
}

inline bool is_reachable(DLDevice device) {
  const DLDeviceType place = device.device_type;
  return (place == kDLCUDA && device.device_id >= 0) || place == kDLCPU || place == kDLCUDAHost;
}

inline void require_rank(std::int64_t rank, std::string_view name) {
  if (rank < 0 || rank > static_cast<std::int64_t>(Extents::capacity())) {
    refuse("{} has {} dimensions, but at most {} are possible", name, rank, Extents::capacity());
  }
}

/// Fills all of a default `tensor` but its dtype. The device must be reachable.
inline void read_view(const DLTensor& view, std::string_view name, Tensor& tensor) {
  require_rank(view.ndim, name);
  tensor.data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
  tensor.device = view.device.device_type == kDLCUDA ? view.device.device_id : kHost;
  for (int dim = 0; dim < view.ndim; ++dim) {
    tensor.shape.push_back(view.shape[dim]);
    if (view.strides != nullptr) tensor.strides.push_back(view.strides[dim]);
  }
}

}  // namespace ropejit::dlpack
