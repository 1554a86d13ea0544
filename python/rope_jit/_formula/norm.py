"""The engine's norm in PyTorch's operations, which autograd can differentiate to any order."""

import torch
from torch import Tensor

from rope_jit import _native
from rope_jit._call.options import AnyOptions


def normalise(
    x: Tensor, scope: str, weight: Tensor | None, bias: Tensor | None, options: AnyOptions
) -> Tensor:
    """Return the norm of [B, S, H, D] in fp32."""
    x, kind, eps = x.float(), options.get("norm_kind"), options.get("norm_eps")
    dims, eps = (
        (3,) if scope == "per_head" else (2, 3),
        _native.default_norm_eps if eps is None else eps,
    )
    if kind == "layer":
        x = x - x.mean(dims, keepdim=True)
    if kind == "l2":
        x = x * torch.rsqrt(x.square().sum(dims, keepdim=True).clamp(min=eps * eps))
    else:
        x = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + eps)
    if weight is not None:
        x = x * (weight.float().reshape(-1, x.shape[3]) + (options.get("norm_offset") or 0.0))
    return x if bias is None else x + bias.float().reshape(-1, x.shape[3])
