"""What several drop-ins need."""

from typing import NoReturn

import torch
from torch import Tensor

from rope_jit._call.options import Options


def is_capturing(x: Tensor) -> bool:
    """Tell whether work on `x` now goes into a CUDA graph."""
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )


def uploaded(table: Tensor, name: str, x: Tensor) -> Tensor:
    """Return `table`, copied to the device of `x` if it was left on the CPU."""
    if not table.is_cpu or x.is_cpu:
        return table
    if is_capturing(x):
        raise ValueError(
            f"{name} is on the CPU, and a CUDA graph cannot upload it; move it to {x.device} first"
        )
    return table.to(x.device)


def refuse_rows(rows: int, x: Tensor, dim: int, other_layout: str) -> NoReturn:
    """Refuse a table whose `rows` differ from the tokens, which are dimension `dim` of `x`."""
    raise ValueError(
        f"the table has {rows} rows, but a tensor {list(x.shape)} is read as {x.shape[dim]} "
        f"tokens; pass one row for each, or {other_layout} if its tokens and heads are swapped"
    )


def refuse_rank(x: Tensor, name: str, dims: str) -> NoReturn:
    """Refuse an `x` whose dimensions are not `dims`, such as "BSHD"; `apply` would misread it."""
    raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{', '.join(dims)}]")


def norms_within_qkv(
    heads: tuple[int, int, int], head_dim: int, eps: float, q_weight: Tensor, k_weight: Tensor
) -> Options:
    """Return the options that normalise each head of q and k, in place in [T, all heads * D]."""
    return {
        "head_dim": head_dim,
        "fused": heads,
        "rotate": (True, True, False),
        "norm": "per_head",
        "norm_weight": (q_weight, k_weight, None),
        "norm_eps": eps,
        "inplace": True,
    }


def flat_head_dim(x: Tensor, positions: Tensor, head_size: int) -> int | None:
    """Return the option `head_dim` for an `x` that ends in either [H * D] or [H, D]."""
    if x.ndim == positions.ndim + 1:
        return head_size
    if x.shape[-1] != head_size:
        raise ValueError(f"head_size is {head_size}, but a tensor has shape {list(x.shape)}")
    return None
