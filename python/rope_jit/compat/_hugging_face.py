"""The conventions of transformers' rotary functions, which Liger's have too."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from rope_jit._call.options import Options
from rope_jit._internals import assert_async

# What an error suggests if tokens and heads seem swapped, by the tables' rank and the layout.
OTHER_LAYOUT = {
    (3, "bhsd"): "unsqueeze_dim=2",
    (3, "bshd"): "unsqueeze_dim=1",
    (2, "bhsd"): "unsqueeze_dim=1",
    (2, "bshd"): "cos[None] and sin[None], with tensors [B, H, S, D],",
}
# An older Inductor may drop assertions. A wrong table then gives NaN, which nobody will overlook.
_KEEPS_ASSERTIONS = bool(torch.__version__ >= "2.11.0.dev")


def layout_of(q: Tensor, table_rank: int, unsqueeze_dim: int) -> Literal["bshd", "bhsd"]:
    """Return the layout of `q`, given that `unsqueeze_dim` adds its heads to a table."""
    from_end = unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - table_rank - 1
    if table_rank <= 3 and from_end == -2:
        return "bshd"
    if table_rank <= 3 and from_end == -3 and q.dim() == 4:
        return "bhsd"
    raise ValueError(
        f"unsqueeze_dim is {unsqueeze_dim} for tables of {table_rank} dimensions and q "
        f"{list(q.shape)}; it must name the heads of [B, H, S, D], [B, S, H, D] or [T, H, D]"
    )


def checked_in_graph(sin: Tensor, head_dim: int) -> Tensor:
    """Return `sin`, and have a compiled graph stop if it has a column per pair, not per channel.

    Such a table would rotate half as many channels as were meant. An eager call is refused by
    the option `check_columns`, which graphs drop because it waits for the GPU.
    """
    half, is_odd = sin.shape[-1] // 2, sin.shape[-1] % 2 != 0
    if not torch.compiler.is_compiling() or is_odd or 4 * half > head_dim:
        return sin

    def differ(a: Tensor, b: Tensor) -> Tensor:
        return ((a < b) | (a > b)).any()  # Unlike `!=`, this ignores NaN.

    repeats = ~(differ(sin[..., :half], sin[..., half:]) & differ(sin[..., ::2], sin[..., 1::2]))
    assert_async(
        repeats,
        "the columns of sin are read as one for each rotated channel, but they do not repeat; for "
        "a table with a column per pair, repeat its values or pass rotary_dim to a function that "
        "takes it",
    )
    return sin if _KEEPS_ASSERTIONS else torch.where(repeats, sin, torch.nan)


def by_axes(cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> Options:
    """Return the options that take `mrope_section` pairs from each of the tables [3, B, S, C]."""
    if cos.dim() != 4 or sin.shape != cos.shape:
        raise ValueError(
            f"cos and sin are {list(cos.shape)} and {list(sin.shape)}, but must be [3, B, S, R]"
        )
    # With the axes' tables end to end, the kernel picks each pair's row, and none is gathered.
    rows = torch.arange(cos.shape[0] * cos.shape[1] * cos.shape[2], device=cos.device)
    return {
        "cos": cos.flatten(0, 2),
        "sin": sin.flatten(0, 2),
        "positions": rows.view(cos.shape[:3]),
        "split": mrope_section,
    }
