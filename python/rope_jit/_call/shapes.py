"""What the dimensions of a call's tensors are, and the shapes of its new outputs."""

import math

import torch
from torch import Tensor

from rope_jit._call.options import AnyOptions


def new_output(
    x: Tensor,
    dtype: torch.dtype | None,
    heads: int | None,
    layout: str | None,
    out_layout: str | None,
    head_dim: int | None,
) -> Tensor:
    """Allocate the output for `x`, by the options `out_dtype`, `out_heads` and `out_layout`."""
    if heads is None and out_layout is None:
        return torch.empty_like(x, dtype=dtype)
    layout = layout or "bshd"
    dims = dimension_names(x, layout, head_dim)
    shape = list(x.shape)
    if heads is not None:
        if heads < 0:
            raise ValueError(f"out_heads is {heads}, but cannot be negative")
        first = dims.index("h")
        shape[first : first + dims.count("h")] = [heads * (head_dim or 1)]
        dims = dims.replace("hh", "h")
    if out_layout is None or out_layout == layout:
        return x.new_empty(shape, dtype=dtype)
    if out_layout not in ("bshd", "bhsd", "sbhd") or "t" in dims:
        raise ValueError(
            f"out_layout is {out_layout!r} for a tensor {list(x.shape)}; use 'bshd', 'bhsd' or "
            "'sbhd', and a tensor with a batch"
        )
    order = [dim for letter in out_layout for dim, name in enumerate(dims) if name == letter]
    dtype = x.dtype if dtype is None else dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def dimension_names(x: Tensor, layout: str | None, head_dim: int | None) -> str:
    """Return a letter for each dimension of `x`, such as "bshd", "thd", "bshhd" or "th"."""
    layout = layout or "bshd"
    rank = x.dim() + (head_dim is not None)
    if rank not in (3, 4, 5) or layout not in ("bshd", "bhsd", "sbhd", "thd"):
        raise ValueError(f"a tensor {list(x.shape)} does not fit the layout {layout!r}")
    names = "thd" if rank == 3 else layout.replace("h", "h" * (rank - 3))
    return names[: x.dim()]


def count_heads(x: Tensor, options: AnyOptions) -> int:
    """Return how many heads the engine sees in a tensor of this call."""
    names = dimension_names(x, options.get("layout"), options.get("head_dim"))
    size = math.prod(n for n, name in zip(x.shape, names, strict=True) if name == "h")
    return size if options.get("head_dim") is None else size // options["head_dim"]
