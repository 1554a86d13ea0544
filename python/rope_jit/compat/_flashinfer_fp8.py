"""FlashInfer's rotations that quantise to FP8. `flashinfer` exports them."""

import math

import torch
from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options, flag

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_CACHE_LAYOUTS: dict[str, Options] = {
    "NHD": {"cache_layout": "bshd"},
    "HND": {"cache_layout": "bhsd"},
}

# An input, its output, whether it rotates, what divides it, and whether the output is a cache.
_Part = tuple[Tensor, Tensor, bool, float, bool]


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotate the `rope` parts [T, H, R], and return all four times their scale in FP8.

    The parts of k may lack the dimension of heads, as in latent attention.
    """
    if backend not in ("cuda", "cutile"):
        raise ValueError(f"backend is {backend!r}; use 'cuda' or 'cutile'")
    dtype = _chosen_type(quantize_dtype, q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    q_nope, k_nope = _or_empty(q_nope, q_rope), _or_empty(k_nope, k_rope)
    q_rope_out = _output(q_rope_out, "q_rope_out", q_rope, dtype)
    k_rope_out = _output(k_rope_out, "k_rope_out", k_rope, dtype)
    q_nope_out = _output(q_nope_out, "q_nope_out", q_nope, dtype)
    k_nope_out = _output(k_nope_out, "k_nope_out", k_nope, dtype)
    of_q, of_k = (
        _divisor(quant_scale_q, "quant_scale_q"),
        _divisor(quant_scale_kv, "quant_scale_kv"),
    )
    parts = [
        (q_rope, q_rope_out, True, of_q, False),
        (_with_heads(k_rope), _with_heads(k_rope_out), True, of_k, False),
        (q_nope, q_nope_out, False, of_q, False),
        (_with_heads(k_nope), _with_heads(k_nope_out), False, of_k, False),
    ]
    _run(parts, cos_sin_cache, pos_ids, is_neox, {"dependent_launch": enable_pdl})
    return q_rope_out, k_rope_out, q_nope_out, k_nope_out


def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Do what `rope_quantize_fp8` does."""
    inputs = q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids
    settings = is_neox, quantize_dtype, quant_scale_q, quant_scale_kv
    outputs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    return rope_quantize_fp8(*inputs, *settings, *outputs, enable_pdl)


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return q as `rope_quantize_fp8` does, and write k and v to row `positions` of their sequence.

    The caches are those of k and v, or for a k without heads those of `k_nope` and `k_rope`.
    """
    if kv_layout not in _CACHE_LAYOUTS:
        raise ValueError(f"kv_layout is {kv_layout!r}; use 'NHD' or 'HND'")
    latent = k_rope.ndim == 2
    if latent != (v is None):
        raise ValueError(
            f"k_rope has shape {list(k_rope.shape)}, so v must {'' if latent else 'not '}be None"
        )
    dtype = _chosen_type(quantize_dtype, q_rope_out, q_nope_out)
    q_nope, k_nope = _or_empty(q_nope, q_rope), _or_empty(k_nope, k_rope)
    q_rope_out = _output(q_rope_out, "q_rope_out", q_rope, dtype)
    q_nope_out = _output(q_nope_out, "q_nope_out", q_nope, dtype)
    of_q, of_k = (
        _divisor(quant_scale_q, "quant_scale_q"),
        _divisor(quant_scale_kv, "quant_scale_kv"),
    )

    order = "NHD" if latent else kv_layout
    heads = () if latent else (k_rope.shape[1],)
    page = (page_size, *heads) if order == "NHD" else (*heads, page_size)
    rope, nope = k_rope.shape[-1], k_nope.shape[-1]
    widths = (nope, rope) if v is None else (rope + nope, v.shape[-1])
    if len(paged_kv_cache) != 2:
        raise ValueError(f"paged_kv_cache has {len(paged_kv_cache)} items, but needs 2")
    for cache, width in zip(paged_kv_cache, widths, strict=True):
        if cache.shape[1:] != (*page, width) or cache.dtype != dtype:
            raise ValueError(
                f"a cache is {cache.dtype} with pages of {list(cache.shape[1:])}, but the "
                f"arguments need {dtype} and {[*page, width]}"
            )
    first, second = paged_kv_cache
    if v is None:
        rope_cache, nope_cache = second.unsqueeze(2), first.unsqueeze(2)
    else:
        rope_cache, nope_cache = first[..., :rope], first[..., rope:]
    # Side by side, the parts that rotate share each row of the table.
    parts = [
        (q_rope, q_rope_out, True, of_q, False),
        (_with_heads(k_rope), rope_cache, True, of_k, True),
        (q_nope, q_nope_out, False, of_q, False),
        (_with_heads(k_nope), nope_cache, False, of_k, True),
    ]
    if v is not None:
        parts.append((v, second, False, of_k, True))
    tokens = q_rope.shape[0]
    if positions.shape[0] > tokens or batch_indices.shape[0] > tokens:
        positions, batch_indices = positions[:tokens], batch_indices[:tokens]
    options: Options = {
        "dependent_launch": enable_pdl,
        "slots": positions,
        "page_table": kv_indices,
        "page_bounds": kv_indptr,
        "sequence_ids": batch_indices,
        **_CACHE_LAYOUTS[order],
    }
    _run(parts, cos_sin_cache, pos_ids, is_neox, options)
    return q_rope_out, q_nope_out


def _run(parts: list[_Part], table: Tensor, ids: Tensor, is_neox: bool, options: Options) -> None:
    used = [part for part in parts if part[0].shape[-1] != 0]
    options["out"] = [part[1] for part in used]
    options["rotate"] = [part[2] for part in used]
    options["out_scale"] = [part[3] for part in used]
    if "slots" in options:
        options["to_slots"] = [part[4] for part in used]
    options["table"], options["positions"] = table, ids
    options["interleaved"] = not flag(is_neox, "is_neox")
    dispatch(tuple([part[0] for part in used]), options)


def _chosen_type(dtype: torch.dtype | None, *outputs: Tensor | None) -> torch.dtype:
    if dtype is None:
        dtype = [*(out.dtype for out in outputs if out is not None), _FP8[0]][0]
    if dtype not in _FP8:
        raise TypeError(f"the outputs' type is {dtype}, but must be {_FP8[0]} or {_FP8[1]}")
    return dtype


def _output(out: Tensor | None, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if out is None:
        return torch.empty_like(x, dtype=dtype)
    if out.shape != x.shape or out.dtype != dtype:
        raise ValueError(
            f"{name} is {out.dtype} {list(out.shape)}, but must be {dtype} {list(x.shape)}"
        )
    return out


def _divisor(factor: float, name: str) -> float:
    if not 0 < factor < math.inf:
        raise ValueError(f"{name} is {factor}, but must be positive and finite")
    return 1 / factor


def _or_empty(nope: Tensor | None, rope: Tensor) -> Tensor:
    return rope[..., :0] if nope is None else nope


def _with_heads(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.ndim == 2 else x
