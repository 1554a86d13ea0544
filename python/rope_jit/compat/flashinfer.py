"""FlashInfer's rotations of packed tokens."""

import math

from torch import Tensor

from rope_jit._apply import apply
from rope_jit._call.options import flag
from rope_jit.compat._common import flat_head_dim
from rope_jit.compat._flashinfer_fp8 import (
    mla_rope_quantize_fp8,
    rope_quantize_fp8,
    rope_quantize_fp8_append_paged_kv_cache,
)
from rope_jit.compat._frequencies import frequencies_for

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "mla_rope_quantize_fp8",
    "rope_quantize_fp8",
    "rope_quantize_fp8_append_paged_kv_cache",
]


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key` [T, H * head_size] by a table [M, R] of cosines, then sines."""
    return _by_table(positions, query, key, head_size, cos_sin_cache, is_neox, False)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """Do what `apply_rope_with_cos_sin_cache` does, in place."""
    _by_table(positions, query, key, head_size, cos_sin_cache, is_neox, True)


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` [T, H, D]: token i of sequence b is at `(offsets[b] + i) / rope_scale`."""
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _linear, rope_scale)
    return _by_sequence(q, k, indptr, offsets, frequencies, interleave, False)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Do what `apply_rope` does, in place."""
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _linear, rope_scale)
    _by_sequence(q, k, indptr, offsets, frequencies, interleave, True)


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` [T, H, D], with no table, at the positions `pos_ids / rope_scale`."""
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _linear, rope_scale)
    return apply(q, k, frequencies=frequencies, positions=pos_ids, interleaved=interleave)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Do what `apply_rope_pos_ids` does, in place."""
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _linear, rope_scale)
    apply(q, k, frequencies=frequencies, positions=pos_ids, interleaved=interleave, inplace=True)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """Do what `apply_rope` does, but let `rope_scale` slow only Llama 3.1's low frequencies."""
    band = low_freq_factor, high_freq_factor, old_context_len
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _llama31, rope_scale, *band)
    return _by_sequence(q, k, indptr, offsets, frequencies, interleave, False)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """Do what `apply_llama31_rope` does, in place."""
    band = low_freq_factor, high_freq_factor, old_context_len
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _llama31, rope_scale, *band)
    _by_sequence(q, k, indptr, offsets, frequencies, interleave, True)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """Do what `apply_llama31_rope` does, at the positions `pos_ids`."""
    band = low_freq_factor, high_freq_factor, old_context_len
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _llama31, rope_scale, *band)
    return apply(q, k, frequencies=frequencies, positions=pos_ids, interleaved=interleave)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """Do what `apply_llama31_rope_pos_ids` does, in place."""
    band = low_freq_factor, high_freq_factor, old_context_len
    frequencies = frequencies_for(q, _width(q, rotary_dim), rope_theta, _llama31, rope_scale, *band)
    apply(q, k, frequencies=frequencies, positions=pos_ids, interleaved=interleave, inplace=True)


def _by_table(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    head_size: int,
    table: Tensor,
    neox: bool,
    inplace: bool,
) -> tuple[Tensor, Tensor]:
    head_dim = flat_head_dim(q, positions, head_size)
    return apply(
        q,
        k,
        head_dim=head_dim,
        layout="thd",
        table=table,
        positions=positions,
        interleaved=not flag(neox, "is_neox"),
        inplace=inplace,
    )


def _by_sequence(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    frequencies: Tensor,
    interleave: bool,
    inplace: bool,
) -> tuple[Tensor, Tensor]:
    return apply(
        q,
        k,
        frequencies=frequencies,
        cu_seqlens=indptr,
        offset=offsets,
        interleaved=interleave,
        inplace=inplace,
    )


def _width(q: Tensor, rotary_dim: int | None) -> int:
    return q.shape[-1] if rotary_dim is None else rotary_dim


def _linear(ladder: Tensor, scale: float) -> Tensor:
    if scale <= 0:
        raise ValueError(f"rope_scale is {scale}, but must be positive")
    return ladder / scale


def _llama31(ladder: Tensor, scale: float, low: float, high: float, length: int) -> Tensor:
    if low == high:
        raise ValueError(f"low_freq_factor and high_freq_factor are both {low}, but must differ")
    turns = ladder * (length / (2 * math.pi))
    return _linear(ladder, scale).lerp(ladder, ((turns - low) / (high - low)).clamp(0, 1))
