"""The common rotary function of diffusers."""

from collections.abc import Sequence

from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options, flag
from rope_jit.compat._common import refuse_rank, refuse_rows, uploaded

__all__ = ["apply_rotary_emb"]


def apply_rotary_emb(
    x: Tensor,
    freqs_cis: Tensor | Sequence[Tensor],
    use_real: bool = True,
    use_real_unbind_dim: int = -1,
    sequence_dim: int = 2,
) -> Tensor:
    """Rotate `x`, whose tokens are in dimension `sequence_dim`, by (cos, sin) of [S, D].

    `use_real_unbind_dim` is -1 for interleaved pairs and -2 for half-split ones. Without
    `use_real`, `x` is [B, S, H, D] and `freqs_cis` complex [B or 1, S, D/2].
    """
    options: Options
    shape = x.shape
    if len(shape) != 4:
        refuse_rank(x, "x", "BHSD" if use_real and sequence_dim == 2 else "BSHD")
    if not flag(use_real, "use_real"):
        if not isinstance(freqs_cis, Tensor) or not freqs_cis.is_complex():
            raise TypeError("freqs_cis must be a complex tensor when use_real is False")
        if freqs_cis.ndim in (2, 3) and freqs_cis.shape[-2] != shape[1]:
            refuse_rows(freqs_cis.shape[-2], x, 1, "x.transpose(1, 2)")
        options = {"table": freqs_cis, "rotary_dim": shape[3], "interleaved": True}
        return dispatch((x,), options)[0]
    if sequence_dim not in (1, 2):
        raise ValueError(f"sequence_dim is {sequence_dim}, but must be 1 or 2")
    if use_real_unbind_dim not in (-1, -2):
        raise ValueError(f"use_real_unbind_dim is {use_real_unbind_dim}, but must be -1 or -2")
    cos, sin = freqs_cis
    table = cos.shape
    if len(table) != 2:
        refuse_rank(cos, "cos", "SD")
    if table[0] != shape[sequence_dim]:
        refuse_rows(table[0], x, sequence_dim, f"sequence_dim={3 - sequence_dim}")
    if cos.is_cpu or sin.is_cpu:
        cos, sin = uploaded(cos, "freqs_cis", x), uploaded(sin, "freqs_cis", x)
    options = {
        "cos": cos,
        "sin": sin,
        "rotary_dim": shape[3],
        "interleaved": use_real_unbind_dim == -1,
        "layout": "bhsd" if sequence_dim == 2 else "bshd",
    }
    return dispatch((x,), options)[0]
