"""Wan's rotation by frame, height and width.

`x` is [B, S, H, D] with interleaved pairs, and `grid_sizes` [B, 3] on the CPU or on the device of
`x`. Tokens beyond a sample's grid pass through. Results are contiguous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rope_jit._apply import apply, dispatch
from rope_jit._call.options import Options
from rope_jit.compat._common import uploaded

__all__ = ["causal_rope_apply", "causal_rope_apply_triton", "rope_apply", "rope_apply_triton"]


def rope_apply(x: Tensor, grid_sizes: Tensor, freqs: Tensor) -> Tensor:
    """Rotate `x` by the complex table `freqs` [M, D/2], and return fp32."""
    return apply(
        x,
        table=freqs,
        grid=grid_sizes,
        interleaved=True,
        out_dtype=torch.float32,
        out_layout="bshd",
    )


def causal_rope_apply(
    x: Tensor, grid_sizes: Tensor, freqs: Tensor, start_frame: int | Tensor = 0
) -> Tensor:
    """Rotate frames from `start_frame` on by the complex table `freqs` [M, D/2]."""
    options: Options = {
        "table": freqs,
        "grid": grid_sizes,
        "origin": (start_frame, 0, 0),
        "interleaved": True,
        "out_layout": "bshd",
    }
    return dispatch((x,), options)[0]


def causal_rope_apply_triton(
    x: Tensor, grid_sizes: Tensor, freqs: Tensor, start_frame: int | Tensor = 0
) -> Tensor:
    """Do what `causal_rope_apply` does, uploading `freqs` if it is on the CPU."""
    if freqs.is_cpu:
        freqs = uploaded(freqs, "freqs", x)
    return causal_rope_apply(x, grid_sizes, freqs, start_frame)


def rope_apply_triton(
    x: Tensor,
    grid_sizes: Tensor,
    freqs: Sequence[Tensor],
    sp_size: int | None = None,
    sp_rank: int | None = None,
) -> Tensor:
    """Rotate shard `sp_rank` by `freqs`, a pair (real, imag) of [M, D/2], and return fp32."""
    if sp_rank is not None and (sp_rank < 0 or (sp_size is not None and sp_rank >= sp_size)):
        raise ValueError(f"sp_rank is {sp_rank}, but must be from 0 to below sp_size {sp_size}")
    options: Options = {
        "cos": freqs[0],
        "sin": freqs[-1],
        "grid": grid_sizes,
        "token_offset": None if sp_rank is None else sp_rank * x.shape[1],
        "interleaved": True,
        "out_dtype": torch.float32,
        "out_layout": "bshd",
    }
    return dispatch((x,), options)[0]
