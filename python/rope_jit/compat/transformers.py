"""The rotary functions of transformers' Llama and Qwen2-VL, in half-split pairs.

Tables hold a value for each of R rotated channels; channels from R on are copied, as in Phi-3.
"""

from collections.abc import Sequence

from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options
from rope_jit.compat._common import refuse_rows
from rope_jit.compat._hugging_face import OTHER_LAYOUT, by_axes, checked_in_graph, layout_of

__all__ = ["apply_multimodal_rotary_pos_emb", "apply_rotary_pos_emb"]


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | int | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` by tables [B or 1, S, R] that lack the heads' dimension `unsqueeze_dim`.

    It takes the call of every version of transformers. An int in fifth place is `unsqueeze_dim`.
    `position_ids` choose the rows of tables [M, R], and are ignored for other tables.
    """
    if isinstance(position_ids, Tensor):
        if cos.dim() == 2:  # Indexed here: to transformers, a negative id counts from the end.
            cos, sin = cos[position_ids], sin[position_ids]
    elif position_ids is not None:
        unsqueeze_dim = position_ids
    table, shape = cos.shape, q.shape
    layout = layout_of(q, len(table), unsqueeze_dim)
    tokens = -2 if layout == "bhsd" else -3
    if len(table) > 1 and len(shape) > 2 and table[-2] != shape[tokens]:
        refuse_rows(table[-2], q, tokens, OTHER_LAYOUT[len(table), layout])
    options: Options = {"cos": cos, "sin": sin, "rotary_dim": table[-1], "layout": layout}
    if table[-1] != shape[-1]:
        options["sin"], options["check_columns"] = checked_in_graph(sin, shape[-1]), True
    q, k = dispatch((q, k), options)
    return q, k


def apply_multimodal_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` by tables [3, B or 1, S, R], with `mrope_section` pairs from each."""
    options = by_axes(cos, sin, mrope_section)
    options["rotary_dim"] = cos.shape[-1]
    options["layout"] = layout_of(q, 3, unsqueeze_dim)
    q, k = dispatch((q, k), options)
    return q, k
