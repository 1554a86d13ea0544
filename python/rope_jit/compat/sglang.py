"""SGLang's rotations in place: alone, after a norm, or with a write to the cache."""

import torch
from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options, flag
from rope_jit.compat._common import norms_within_qkv
from rope_jit.compat._frequencies import frequencies_for

__all__ = ["apply_rope_inplace", "apply_rope_inplace_with_kvcache", "fused_qk_norm_rope"]


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
) -> None:
    """Rotate `q` and `k` [T, H, D] in place. A `rope_dim` of 0 is the width of the table."""
    dispatch((q, k), {**_by_table(cos_sin_cache, positions, rope_dim, is_neox), "inplace": True})


def apply_rope_inplace_with_kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    out_loc: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
) -> None:
    """Rotate `q` and `k` [T, H, D] in place, and write k and v to caches [rows, H * D]."""
    heads = k.shape[1:]
    options: Options = {
        **_by_table(cos_sin_cache, positions, rope_dim, is_neox),
        "rotate": (True, True, False),
        "out": (q, _by_heads(k_cache, "k_cache", heads), _by_heads(v_cache, "v_cache", heads)),
        "write_back": (False, True, False),
        "slots": out_loc,
        "to_slots": (False, True, True),
    }
    dispatch((q, k, v if v.shape == k.shape else v.view_as(k)), options)


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    base: float,
    is_neox: bool,
    position_ids: Tensor,
    factor: float,
    low: float,
    high: float,
    attention_factor: float,
    rotary_dim: int | None = None,
) -> None:
    """Normalise each head of q and k in `qkv` [T, all heads * head_dim], and rotate them in place.

    Pairs up to number `low` keep their frequency, those from `high` on are `factor` times slower,
    and those between are blended. `attention_factor` multiplies the rotated channels.
    """
    width = head_dim if rotary_dim is None else rotary_dim
    heads = num_heads_q, num_heads_k, num_heads_v
    options = norms_within_qkv(heads, head_dim, eps, q_weight, k_weight)
    options["frequencies"] = frequencies_for(qkv, width, base, _yarn, factor, low, high)
    options["scale"], options["positions"] = attention_factor, position_ids
    options["interleaved"] = not flag(is_neox, "is_neox")
    dispatch((qkv,), options)


def _by_table(table: Tensor, positions: Tensor, rope_dim: int, is_neox: bool) -> Options:
    return {
        "table": table,
        "positions": positions,
        "rotary_dim": rope_dim or None,
        "interleaved": not flag(is_neox, "is_neox"),
    }


def _by_heads(cache: Tensor, name: str, heads: torch.Size) -> Tensor:
    shape = cache.shape
    if len(heads) != 2 or len(shape) != 2 or shape[1] != heads[0] * heads[1]:
        raise ValueError(
            f"{name} has shape {list(cache.shape)}, but must be [rows, H * D] for a k [T, H, D] "
            f"that ends in {list(heads)}"
        )
    return cache.view(shape[0], heads[0], heads[1])


def _yarn(ladder: Tensor, factor: float, low: float, high: float) -> Tensor:
    if factor <= 0:
        raise ValueError(f"factor is {factor}, but must be positive")
    pairs = torch.arange(ladder.shape[0], dtype=ladder.dtype, device=ladder.device)
    # YaRN widens a ramp of length 0 to 0.001.
    length = high - low if abs(high - low) > 1e-6 else 1e-3
    return ladder.lerp(ladder / factor, ((pairs - low) / length).clamp(0, 1))
