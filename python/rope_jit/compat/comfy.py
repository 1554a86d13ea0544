"""The rotations of Flux, ComfyUI and comfy-kitchen, by a 2x2 matrix for each pair.

`freqs_cis` is [B or 1, 1, S, D/2, 2, 2] for tensors [B, H, S, D], and [B or 1, S, 1, D/2, 2, 2] for
[B, S, H, D]. Pairs are interleaved, or with `split_half` in the name j and j + D/2. A name with `1`
takes one tensor, and one that ends in `_` overwrites and returns its tensors.
"""

import torch
from torch import Size, Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options, for_each
from rope_jit._torch.operators import check_shapes
from rope_jit.compat._common import refuse_rows

__all__ = [
    "apply_rope",
    "apply_rope1",
    "apply_rope1_",
    "apply_rope_",
    "apply_rope_split_half",
    "apply_rope_split_half1",
    "apply_rope_split_half1_",
    "apply_rope_split_half_",
    "rms_rope",
    "rms_rope1",
    "rms_rope1_",
    "rms_rope_",
    "rms_rope_split_half",
    "rms_rope_split_half1",
    "rms_rope_split_half1_",
    "rms_rope_split_half_",
]


def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `xq` and `xk`."""
    return _two(xq, xk, freqs_cis, {"interleaved": True})


def apply_rope_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `apply_rope` does, in place."""
    return _two(xq, xk, freqs_cis, {"interleaved": True, "inplace": True})


def apply_rope1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Do what `apply_rope` does, for one tensor."""
    return _one(x, freqs_cis, {"interleaved": True})


def apply_rope1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Do what `apply_rope1` does, in place."""
    return _one(x, freqs_cis, {"interleaved": True, "inplace": True})


def apply_rope_split_half(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `xq` and `xk` in half-split pairs."""
    return _two(xq, xk, freqs_cis, {"rotary_dim": xq.shape[-1]})


def apply_rope_split_half_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `apply_rope_split_half` does, in place."""
    return _two(xq, xk, freqs_cis, {"rotary_dim": xq.shape[-1], "inplace": True})


def apply_rope_split_half1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Do what `apply_rope_split_half` does, for one tensor."""
    return _one(x, freqs_cis, {"rotary_dim": x.shape[-1]})


def apply_rope_split_half1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Do what `apply_rope_split_half1` does, in place."""
    return _one(x, freqs_cis, {"rotary_dim": x.shape[-1], "inplace": True})


def rms_rope(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Apply an RMSNorm per head with weights [D], then rotate. `k_scale` defaults to `q_scale`."""
    options: Options = {"interleaved": True}
    return _two(q, k, freqs_cis, _with_norm(options, epsilon, q_scale, k_scale))


def rms_rope_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Do what `rms_rope` does, in place."""
    options: Options = {"interleaved": True, "inplace": True}
    return _two(q, k, freqs_cis, _with_norm(options, epsilon, q_scale, k_scale))


def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Do what `rms_rope` does, for one tensor."""
    options: Options = {"interleaved": True}
    return _one(x, freqs_cis, _with_norm(options, epsilon, scale))


def rms_rope1_(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Do what `rms_rope1` does, in place."""
    options: Options = {"interleaved": True, "inplace": True}
    return _one(x, freqs_cis, _with_norm(options, epsilon, scale))


def rms_rope_split_half(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """Do what `rms_rope` does in half-split pairs of the first `rot_dim` channels, or of all."""
    options: Options = {"rotary_dim": rot_dim or q.shape[-1]}
    return _two(q, k, freqs_cis, _with_norm(options, epsilon, q_scale, k_scale))


def rms_rope_split_half_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """Do what `rms_rope_split_half` does, in place."""
    options: Options = {"rotary_dim": rot_dim or q.shape[-1], "inplace": True}
    return _two(q, k, freqs_cis, _with_norm(options, epsilon, q_scale, k_scale))


def rms_rope_split_half1(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """Do what `rms_rope_split_half` does, for one tensor."""
    options: Options = {"rotary_dim": x.shape[-1]}
    return _one(x, freqs_cis, _with_norm(options, epsilon, scale))


def rms_rope_split_half1_(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """Do what `rms_rope_split_half1` does, in place."""
    options: Options = {"rotary_dim": x.shape[-1], "inplace": True}
    return _one(x, freqs_cis, _with_norm(options, epsilon, scale))


def _with_norm(options: Options, epsilon: float, *scales: Tensor | None) -> Options:
    # The engine reads weights densely. NumPy's arrays come here too.
    dense = [w.contiguous() if isinstance(w, Tensor) else w for w in scales]
    options["norm"] = "per_head"
    options["norm_weight"] = [dense[0] if w is None else w for w in dense]
    options["norm_eps"] = epsilon
    return options


def _one(x: Tensor, freqs_cis: Tensor, options: Options) -> Tensor:
    return dispatch((x,), _with_table(options, x, freqs_cis))[0]


def _two(q: Tensor, k: Tensor, freqs_cis: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    q_shape, k_shape = q.shape, k.shape
    longest = q
    if q_shape != k_shape and len(q_shape) == len(k_shape) == 4:
        tokens_first = _has_tokens_first(q_shape, freqs_cis.shape)
        tokens = 1 if tokens_first else 2
        k_is_longer = k_shape[tokens] > q_shape[tokens]
        uneven = q_shape[tokens] != k_shape[tokens]
        if q_shape[0] != k_shape[0] or (
            uneven and tokens_first != _has_tokens_first(k_shape, freqs_cis.shape)
        ):
            return _one_by_one(q, k, freqs_cis, options, k_is_longer)
        if uneven:
            options["token_offset"] = (0, 0)
            longest = k if k_is_longer else q
    q, k = dispatch((q, k), _with_table(options, longest, freqs_cis))
    return q, k


def _one_by_one(
    q: Tensor, k: Tensor, freqs_cis: Tensor, options: Options, k_is_longer: bool
) -> tuple[Tensor, Tensor]:
    """Serve tensors that differ in their batch or layout, which one launch cannot."""
    weights = for_each(options, "norm_weight", 2)
    calls = [
        (x, _with_table({**options, "norm_weight": weight}, x, freqs_cis))
        for x, weight in zip((q, k), weights, strict=True)
    ]
    # An error must come before any write. The table may be too short for the longer tensor alone,
    # so that one goes first.
    first, second = calls[::-1] if k_is_longer else calls
    if options.get("inplace") and not torch.compiler.is_compiling():
        _require_apart(q, k)
        check_shapes((second[0],), second[1])
    a, b = [dispatch((x,), own)[0] for x, own in (first, second)]
    return (b, a) if k_is_longer else (a, b)


def _require_apart(q: Tensor, k: Tensor) -> None:
    def end(x: Tensor) -> int:
        reach = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (reach + 1) * x.element_size()

    real = q.data_ptr() and k.data_ptr() and q.device == k.device
    if real and q.data_ptr() < end(k) and k.data_ptr() < end(q):
        raise ValueError(
            f"q {list(q.shape)} and k {list(k.shape)} may overlap in memory, and their shapes need "
            "a launch each; pass separate tensors, or call the function that is not in place"
        )


def _has_tokens_first(shape: Size, table: Size) -> bool:
    if len(shape) != 4 or len(table) < 4 or (len(table) == 5 and table[0] != 1):
        raise ValueError(
            f"a tensor is {list(shape)} and freqs_cis {list(table)}; give tensors four dimensions "
            "and freqs_cis six"
        )
    return table[-4] == 1 and shape[2] != 1


def _with_table(options: Options, x: Tensor, freqs_cis: Tensor) -> Options:
    shape, table = x.shape, freqs_cis.shape
    tokens_first = _has_tokens_first(shape, table)
    if tokens_first and shape[1] != 1 and (len(table) == 4 or table[-5] == 1):
        # A single row serves all tokens.
        freqs_cis = freqs_cis.expand(table[0] if len(table) == 6 else 1, shape[1], 1, *table[-3:])
    elif len(table) == 6 or not tokens_first:
        tokens = 1 if tokens_first else 2
        rows = table[tokens - 6]
        # The original drops a table's extra rows only for interleaved pairs in [B, H, S, D].
        # As many rows as heads suggest that tokens and heads are swapped.
        is_cut = "interleaved" in options and not tokens_first and shape[2] != 1
        if rows > shape[tokens] and (not is_cut or rows == shape[1]):
            refuse_rows(rows, x, tokens, "freqs_cis.transpose(-4, -5)")
    options["matrices"] = freqs_cis
    options["layout"] = "bshd" if tokens_first else "bhsd"
    return options
