"""Liger Kernel's rotary functions. Results are new tensors, dense as [B, S, H, D]."""

from collections.abc import Sequence

from torch import Tensor

from rope_jit._apply import apply, dispatch
from rope_jit._call.options import Options
from rope_jit.compat._common import refuse_rank, refuse_rows, uploaded
from rope_jit.compat._hugging_face import OTHER_LAYOUT, by_axes, checked_in_graph, layout_of

__all__ = [
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
]


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | int | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate R channels of `q` and `k` [B, H, S, D] by the first R/2 columns of [B or 1, S, C].

    R is `rotary_dim`, or by default C. The tables have a row for each token, so `position_ids` are
    not needed. An int in their place is `unsqueeze_dim`, as transformers 5 passes it.
    """
    if isinstance(position_ids, int):
        unsqueeze_dim, position_ids = position_ids, None
    layout = layout_of(q, 3, unsqueeze_dim)
    tokens, heads = (-2, -3) if layout == "bhsd" else (-3, -2)
    shape, table = q.shape, cos.shape
    rows = table[tokens if len(table) == 4 else -2]
    # Like Liger, take the first rows of a long table. That is a mistake if ids were meant to choose
    # the rows, or if there is one for each head: then tokens and heads are swapped.
    if rows > shape[tokens] and (rows == shape[heads] or position_ids is not None):
        refuse_rows(rows, q, tokens, OTHER_LAYOUT[3, layout])
    options = _first_columns(cos, sin, shape[-1], rotary_dim)
    options["layout"], options["out_layout"] = layout, "bshd"
    q, k = dispatch((q, k), options)
    return q, k


def liger_rotary_pos_emb_gpt_oss(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Rotate whole heads of `q` and `k` [B, H, S, D] by tables [B or 1, S, D/2]."""
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Do what `liger_rotary_pos_emb` does to `q` and `k` [S, H, D], by tables [S, C]."""
    if q.ndim != 3:
        refuse_rank(q, "q", "SHD")
    return liger_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)


def liger_multimodal_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` [B, H, S, D] by `mrope_section` pairs from each table of [3, B, S, D]."""
    pairs = q.shape[-1] // 2
    if cos.shape[-1] != pairs and cos.shape[-1] < 2 * pairs:
        raise ValueError(
            f"cos has {cos.shape[-1]} columns, but head_dim {2 * pairs} needs as many or {pairs}; "
            "to rotate a part of each head, use rope_jit.compat.transformers"
        )
    options = by_axes(cos[..., :pairs], sin[..., :pairs], mrope_section)
    options["layout"] = layout_of(q, 3, unsqueeze_dim)
    options["out_layout"] = "bshd"
    q, k = dispatch((q, k), options)
    return q, k


def liger_llama4_text_rotary_pos_emb(
    xq: Tensor, xk: Tensor, freqs_cis: Tensor
) -> tuple[Tensor, Tensor]:
    """Rotate `xq` and `xk` [B, S, H, D] in interleaved pairs, by a complex [B or 1, S, D/2]."""
    if not freqs_cis.is_complex():
        raise TypeError(f"freqs_cis is {freqs_cis.dtype}; pass a complex tensor")
    return apply(
        xq, xk, table=freqs_cis, rotary_dim=xq.shape[-1], interleaved=True, out_layout="bshd"
    )


def liger_llama4_vision_rotary_pos_emb(
    query: Tensor, key: Tensor, freqs_ci: Tensor
) -> tuple[Tensor, Tensor]:
    """Do what the function for text does, by [S, 1, D/2], [B or 1, S, 1, D/2] or [S, D/2]."""
    if freqs_ci.is_complex():
        table = freqs_ci[None] if freqs_ci.dim() == 3 else freqs_ci
        return liger_llama4_text_rotary_pos_emb(query, key, table)
    # Casting the model leaves only the table's real part, by which transformers then multiplies.
    cos = uploaded(freqs_ci, "freqs_ci", query).reshape(query.shape[1], query.shape[-1] // 2)
    sin = cos.new_zeros(cos.shape)
    width = query.shape[-1]
    return apply(
        query, key, cos=cos, sin=sin, rotary_dim=width, interleaved=True, out_layout="bshd"
    )


def _first_columns(cos: Tensor, sin: Tensor, head_dim: int, width: int | None) -> Options:
    columns = cos.shape[-1]
    if width is None and 2 * columns <= head_dim:
        # Either a partial rotation, whose columns repeat, or GPT-OSS's column for each pair.
        sin = checked_in_graph(sin, head_dim)
        return {"cos": cos, "sin": sin, "rotary_dim": columns, "check_columns": True}
    width = min(columns, head_dim) // 2 * 2 if width is None else width
    if columns > width // 2:
        cos, sin = cos[..., : width // 2], sin[..., : width // 2]
    return {"cos": cos, "sin": sin, "rotary_dim": width}
