"""vLLM's rotary operators. `cos_sin_cache` [M, R] holds the cosines, then the sines."""

import torch
from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import SCALED_TYPES, Options, flag
from rope_jit.compat._common import flat_head_dim, norms_within_qkv

__all__ = [
    "concat_and_cache_mla_rope_fused",
    "fused_qk_norm_rope",
    "fused_qknorm_rope_cache",
    "rotary_embedding",
    "rotary_embedding_out",
]

_FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_PLAIN_CACHES = ("auto", "float16", "bfloat16")


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate `query` and `key`: the shape of `positions`, [T] or [B, S], then [H * D] or [H, D]."""
    if key is not None and key.ndim != query.ndim:
        query, key = _by_heads(query, positions, head_size), _by_heads(key, positions, head_size)
    options: Options = {
        "head_dim": flat_head_dim(query, positions, head_size),
        "table": cos_sin_cache,
        "positions": positions,
        "interleaved": not flag(is_neox, "is_neox"),
        "rotary_offset": rope_dim_offset,
        "conjugate": inverse,
        "inplace": True,
    }
    dispatch((query,) if key is None else (query, key), options)


def rotary_embedding_out(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Do what `rotary_embedding` does, but write to outputs of the inputs' shapes."""
    if (key is None) != (key_out is None):
        raise ValueError("only one of key and key_out is None; give both or neither")
    options: Options = {
        "head_dim": flat_head_dim(query, positions, head_size),
        "table": cos_sin_cache,
        "positions": positions,
        "interleaved": not flag(is_neox, "is_neox"),
        "out": (query_out,) if key is None else (query_out, key_out),
    }
    dispatch((query,) if key is None else (query, key), options)


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """Normalise each head of q and k in `qkv` [T, all heads * head_dim], and rotate them.

    With neither `cos_sin_cache` nor `position_ids`, nothing rotates. `forced_token_heads_per_warp`
    picks one of vLLM's kernels, which all have this result.
    """
    if (cos_sin_cache is None) != (position_ids is None):
        raise ValueError("only one of cos_sin_cache and position_ids is None; give both or neither")
    heads = num_heads_q, num_heads_k, num_heads_v
    options = norms_within_qkv(heads, head_dim, eps, q_weight, k_weight)
    options["table"], options["positions"] = cos_sin_cache, position_ids
    options["interleaved"] = not flag(is_neox, "is_neox") and cos_sin_cache is not None
    dispatch((qkv,), options)


def fused_qknorm_rope_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    eps: float,
    norm_weight_bias: float = 0.0,
    *,
    q_dtype: torch.dtype | None = None,
    kv_cache_dtype: str = "auto",
    q_scale: float = 1.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v of `qkv` [T, all heads * head_dim], and write k and v to their caches too.

    q and k are normalised per head, and their first `rotary_dim` channels rotate in half-split
    pairs. Caches are [pages, rows, H, D]. Tokens beyond `slot_mapping` are not cached.
    """
    heads = [num_q_heads, num_kv_heads, num_kv_heads]
    if qkv.ndim != 2 or qkv.shape[1] != sum(heads) * head_dim:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}, but must be [T, {sum(heads)} heads * {head_dim}]"
        )
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if cache.shape[2:] != (num_kv_heads, head_dim):
            raise ValueError(
                f"{name} has shape {list(cache.shape)}, but must be "
                f"[pages, rows, {num_kv_heads}, {head_dim}]"
            )
    key_cache, k_scale = _typed_cache(key_cache, "key_cache", kv_cache_dtype, k_scale)
    value_cache, v_scale = _typed_cache(value_cache, "value_cache", kv_cache_dtype, v_scale)
    tokens, cached = qkv.shape[0], slot_mapping.shape[0]
    q, k, v = qkv.view(tokens, sum(heads), head_dim).split_with_sizes(heads, 1)
    of_q = q_scale if q_dtype in SCALED_TYPES else None
    options: Options = {
        "rotate": (True, True, False, True, False),
        "token_offset": (0, 0, 0, 0, 0),
        "norm": "per_head",
        "norm_weight": (q_weight, k_weight, None, k_weight, None),
        "norm_eps": eps,
        "norm_offset": norm_weight_bias,
        "out": (None, None, None, key_cache, value_cache),
        "out_dtype": (q_dtype, None, None, None, None),
        "out_scale": (of_q, None, None, k_scale, v_scale),
        "slots": slot_mapping,
        "to_slots": (False, False, False, True, True),
        **_first_pairs(cos_sin_cache, rotary_dim, positions),
    }
    to_cache = (k, v) if cached == tokens else (k[:cached], v[:cached])
    results = dispatch((q, k, v, *to_cache), options)
    return results[0].flatten(1), results[1].flatten(1), results[2].flatten(1)


def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    """Rotate `q_pe` [T, H, R] and `k_pe` [T, R] in place, and cache `kv_c` [T, L], then `k_pe`.

    `kv_cache` is [pages, rows, L + R]. Tokens beyond `slot_mapping` are padding, and left alone.
    """
    kv_cache, scale = _typed_cache(kv_cache, "kv_cache", kv_cache_dtype, kv_cache_scale)
    tokens, latent = slot_mapping.shape[0], kv_c.shape[-1]
    if tokens < q_pe.shape[0]:
        positions, q_pe, k_pe, kv_c = (x[:tokens] for x in (positions, q_pe, k_pe, kv_c))
    if kv_cache.ndim != 3 or kv_cache.shape[2] != latent + k_pe.shape[-1]:
        raise ValueError(
            f"kv_cache has shape {list(kv_cache.shape)}, but must be "
            f"[pages, rows, {latent} + {k_pe.shape[-1]}]"
        )
    rows = kv_cache.unsqueeze(2)
    options: Options = {
        "table": cos_sin_cache,
        "positions": positions,
        "interleaved": not flag(is_neox, "is_neox"),
        "rotate": (True, True, False),
        "out": (q_pe, rows[..., latent:], rows[..., :latent]),
        "out_scale": (None, scale, scale),
        "write_back": (False, True, False),
        "slots": slot_mapping,
        "to_slots": (False, True, True),
    }
    dispatch((q_pe, k_pe.unsqueeze(1), kv_c.unsqueeze(1)), options)


def _typed_cache(
    cache: Tensor, name: str, kind: str, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the cache in the type that `kind` names, and its scale if that type has one."""
    if kind in _FP8_CACHES:
        if cache.element_size() != 1:
            raise TypeError(f"{name} is {cache.dtype}, but {kind!r} needs bytes")
        if scale is None:
            raise ValueError(f"kv_cache_dtype is {kind!r}, so {name} needs a scale")
        return cache.view(_FP8_CACHES[kind]), scale
    if kind not in _PLAIN_CACHES:
        known = [*_PLAIN_CACHES, *_FP8_CACHES]
        raise ValueError(f"kv_cache_dtype is {kind!r}; use one of {known}")
    if cache.element_size() == 1:
        raise TypeError(f"{name} is {cache.dtype}, but kv_cache_dtype is {kind!r}")
    return cache, None


def _first_pairs(table: Tensor, rotary_dim: int, positions: Tensor) -> Options:
    """Return the options that rotate `rotary_dim` channels, or none, by a table's first pairs."""
    if table.ndim != 2 or table.shape[1] % 2 != 0 or not 0 <= rotary_dim <= table.shape[1]:
        raise ValueError(
            f"rotary_dim is {rotary_dim} and cos_sin_cache has shape {list(table.shape)}; it must "
            "be [M, R] with an even R of at least rotary_dim"
        )
    if rotary_dim == 0:
        return {}
    if rotary_dim == table.shape[1]:
        return {"table": table, "rotary_dim": rotary_dim, "positions": positions}
    pairs, sines = rotary_dim // 2, table.shape[1] // 2
    cos, sin = table[:, :pairs], table[:, sines : sines + pairs]
    return {"cos": cos, "sin": sin, "rotary_dim": rotary_dim, "positions": positions}


def _by_heads(x: Tensor, positions: Tensor, head_size: int) -> Tensor:
    if flat_head_dim(x, positions, head_size) is None:
        return x
    return torch.unflatten(x, -1, (-1, head_size))
