"""apex's fused rotations, in half-split pairs. Tables hold a value for each rotated channel."""

import torch
from torch import Tensor

from rope_jit._apply import apply
from rope_jit._call.options import flag

__all__ = [
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_thd",
]


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotate `t` [S, B, H, D] by the angles `freqs` [M, 1, 1, R], in half-split pairs.

    The result is contiguous, or with `transpose_output_memory` its `transpose(0, 1)` is.
    """
    batch_first = flag(transpose_output_memory, "transpose_output_memory")
    return apply(
        t,
        angles=freqs,
        rotary_dim=freqs.shape[-1],
        layout="sbhd",
        out_layout="bshd" if batch_first else "sbhd",
    )


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Do what `fused_apply_rotary_pos_emb` does, by the cosines and sines of its angles."""
    batch_first = flag(transpose_output_memory, "transpose_output_memory")
    return apply(
        t,
        cos=cos_,
        sin=sin_,
        rotary_dim=cos_.shape[-1],
        layout="sbhd",
        out_layout="bshd" if batch_first else "sbhd",
    )


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate the packed sequences of `t` [T, H, D] by the angles `freqs` [M, 1, 1, R]."""
    return apply(
        t,
        angles=freqs,
        rotary_dim=freqs.shape[-1],
        cu_seqlens=cu_seqlens,
        layout="sbhd",
        out_layout="sbhd",
    )


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate one half of each head of `t` [B, S, H, D] by the token's row, and one by its column.

    Tables are [1, M, 1, D/2], and each half is paired within itself.
    """
    if t.dim() != 4 or t.shape[1] != img_h * img_w or t.shape[3] % 4 != 0:
        raise ValueError(
            f"t has shape {list(t.shape)}, but must be [B, img_h * img_w = {img_h * img_w}, H, D] "
            "with D a multiple of 4"
        )
    half = t.shape[3] // 2
    tables = ("cos_h", cos_h), ("sin_h", sin_h), ("cos_w", cos_w), ("sin_w", sin_w)
    sizes = img_h, img_h, img_w, img_w
    parts = [
        _rows_of(table, name, size, max(img_h, img_w), half)
        for (name, table), size in zip(tables, sizes, strict=True)
    ]
    return apply(
        t,
        cos=torch.cat(parts[0::2], -1),
        sin=torch.cat(parts[1::2], -1),
        rotary_dim=2 * half,
        pairing="half_by_axis",
        grid=(img_h, img_w),
        split=(half // 2, half // 2),
        out_layout="bshd",
    )


def _rows_of(table: Tensor, name: str, used: int, rows: int, columns: int) -> Tensor:
    """Return `table` as [B, rows, H, columns], cut or padded behind the rows that are `used`."""
    if table.dim() not in (2, 3, 4) or table.shape[-1] != columns:
        raise ValueError(f"{name} has shape {list(table.shape)}, but must be [1, M, 1, {columns}]")
    table = table[None] if table.dim() == 2 else table
    table = table[:, :, None] if table.dim() == 3 else table
    given = table.shape[1]
    if given < used:
        raise ValueError(f"{name} has {given} rows, but the image needs {used}")
    if given >= rows:
        return table[:, :rows]
    return torch.nn.functional.pad(table, (0, 0, 0, 0, 0, rows - given))
