"""Transformer Engine's rotary function."""

from torch import Tensor

from rope_jit._apply import apply

__all__ = ["apply_rotary_pos_emb"]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate `t` by the angles `freqs` [M, 1, 1, R]. `fused` changes nothing.

    `tensor_format` is "sbhd", "bshd", or "thd" with the `cu_seqlens` of all ranks together.
    """
    if tensor_format not in ("sbhd", "bshd", "thd"):
        raise ValueError(f"tensor_format is {tensor_format!r}; use 'sbhd', 'bshd' or 'thd'")
    if t.dim() != len(tensor_format):
        raise ValueError(f"t has shape {list(t.shape)}, but tensor_format is {tensor_format!r}")
    if tensor_format == "thd" and cu_seqlens is None:
        raise ValueError("tensor_format is 'thd', which needs cu_seqlens")
    batch_first = tensor_format == "bshd"
    return apply(
        t,
        angles=freqs.transpose(0, 1) if batch_first else freqs,
        rotary_dim=freqs.shape[-1],
        layout="bshd" if batch_first else "sbhd",
        out_layout="bshd" if batch_first else "sbhd",
        offset=start_positions,
        cu_seqlens=cu_seqlens if tensor_format == "thd" else None,
        interleaved=interleaved,
        context_parallel=(cp_size, cp_rank),
    )
