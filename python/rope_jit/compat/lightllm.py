"""LightLLM's in-place rotation."""

from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options
from rope_jit.compat._common import refuse_rows

__all__ = ["rotary_embedding_fwd"]


def rotary_embedding_fwd(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate `q` [T, H, D] in place by the first D/2 columns of tables with a row per token."""
    shape, table = q.shape, cos.shape
    if table[0] != shape[0]:
        refuse_rows(table[0], q, 0, "q.transpose(0, 1)")
    head_dim = shape[-1]
    if table[-1] > head_dim // 2 or sin.shape[-1] > head_dim // 2:
        cos, sin = cos[:, : head_dim // 2], sin[:, : head_dim // 2]
    options: Options = {
        "cos": cos,
        "sin": sin,
        "rotary_dim": head_dim,
        "layout": "thd",
        "inplace": True,
    }
    dispatch((q,), options)
