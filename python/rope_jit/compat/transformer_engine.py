"""Transformer Engine's rotary functions."""

from collections.abc import Sequence

from torch import Tensor

from rope_jit._apply import apply
from rope_jit._call.options import Options
from rope_jit.compat._groups import Order, split_qkv

__all__ = ["apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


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


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` [S, B, groups, (n + 2) * D] by [n * D, D, D], and rotate q and k.

    q has groups * n heads. Angles are [M, 1, 1, R], and `tensor_format` is "sbhd" or "bshd".
    """
    if tensor_format not in ("sbhd", "bshd") or cu_seqlens is not None:
        found = "cu_seqlens is given" if cu_seqlens is not None else f"it is {tensor_format!r}"
        raise ValueError(
            f"tensor_format must be 'sbhd' or 'bshd', with no packing, but {found}; split qkv and "
            "call apply_rotary_pos_emb with 'thd'"
        )
    sizes = list(qkv_split_arg_list)
    if len(sizes) != 3 or sizes[1] != sizes[2] or min(sizes) <= 0 or sizes[0] % sizes[1] != 0:
        raise ValueError(f"qkv_split_arg_list is {sizes}, but must be [n * D, D, D]")
    if qkv.dim() != 4 or qkv.shape[-1] != sum(sizes):
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}, but needs four dimensions, the last of {sum(sizes)}"
        )
    order: Order = "bshd" if tensor_format == "bshd" else "sbhd"
    options: Options = {
        "layout": order,
        "interleaved": interleaved,
        "context_parallel": (cp_size, cp_rank),
    }
    tables = q_freqs, None if k_freqs is q_freqs else k_freqs
    mixed = qkv.view(*qkv.shape[:3], sizes[0] // sizes[1] + 2, sizes[1])
    return split_qkv(mixed, *tables, start_positions, options, order, repeat=False)
