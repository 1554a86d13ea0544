"""The fused rotations of ixformer. Tables hold a value for each rotated channel."""

from torch import Tensor

from rope_jit._apply import apply
from rope_jit._call.options import flag
from rope_jit.compat._common import refuse_rank
from rope_jit.compat._groups import Order, split_qkv
from rope_jit.compat.apex import fused_apply_rotary_pos_emb

__all__ = [
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_cache",
    "fused_apply_split_rotary_pos_emb",
]


def fused_apply_rotary_pos_emb_cache(
    t: Tensor, cos: Tensor, sin: Tensor, imp_mode: int = 1
) -> Tensor:
    """Rotate `t` [B, S, H, D] by tables [M, R]: mode 1 is interleaved, and 0 half-split."""
    if t.ndim != 4:
        refuse_rank(t, "t", "BSHD")
    if imp_mode not in (0, 1):
        raise ValueError(f"imp_mode is {imp_mode}; use 1 for interleaved pairs or 0 for half-split")
    return apply(
        t, cos=cos, sin=sin, rotary_dim=cos.shape[-1], interleaved=imp_mode == 1, out_layout="bshd"
    )


def fused_apply_split_rotary_pos_emb(
    mixed_q_k_v: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [S, B, kv, g + 2, D] into q, k and v, each [S, B, kv * g, D], and rotate q and k."""
    if mixed_q_k_v.dim() != 5 or mixed_q_k_v.shape[3] < 3:
        raise ValueError(
            f"mixed_q_k_v has shape {list(mixed_q_k_v.shape)}, but must be [S, B, kv, g + 2, D]"
        )
    batch_first = flag(transpose_output_memory, "transpose_output_memory")
    order: Order = "bshd" if batch_first else "sbhd"
    return split_qkv(mixed_q_k_v, freqs, None, None, {"layout": "sbhd"}, order, repeat=True)
