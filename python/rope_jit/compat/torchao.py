"""torchao's rotation and quantisation before FP8 attention."""

import torch
from torch import Tensor

from rope_jit._apply import apply
from rope_jit._call.options import flag
from rope_jit.compat._common import refuse_rank

__all__ = ["triton_fp8_rope_sdpa_quantize"]


def triton_fp8_rope_sdpa_quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    num_chunks: int | None = None,
    rope_interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Rotate `q` and `k` [B, S, H, D] by tables [S, D], and quantise them and `v` to e4m3.

    Returns the three as [B, H, S, D], and then their scales, each [B, heads of k].
    `num_chunks` only divides torchao's work, so it is ignored.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 4:
            refuse_rank(x, name, "BSHD")
    wanted = (q.shape[1], q.shape[3])
    for name, table in (("cos", cos), ("sin", sin)):
        if table.shape != wanted:
            raise ValueError(f"{name} has shape {list(table.shape)}, but must be {list(wanted)}")
    interleaved = flag(rope_interleaved, "rope_interleaved")
    firsts = slice(None, None, 2) if interleaved else slice(q.shape[3] // 2)
    scales = [k.new_empty((k.shape[0], k.shape[2]), dtype=torch.float32) for _ in range(3)]
    outputs = apply(
        q,
        k,
        v,
        cos=cos[:, firsts],
        sin=sin[:, firsts],
        rotary_dim=q.shape[3],
        interleaved=interleaved,
        rotate=(True, True, False),
        out_dtype=torch.float8_e4m3fn,
        out_layout="bhsd",
        dynamic_scale=scales,
        scale_span="sequence",
    )
    q, k, v = (y.transpose(1, 2) for y in outputs)
    return q, k, v, scales[0], scales[1], scales[2]
