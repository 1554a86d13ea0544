"""The engine's norm in PyTorch's operations, which autograd can differentiate to any order."""

import torch
from torch import Tensor

from rope_jit._hooks import dimension_names
from rope_jit._options import AnyOptions, OptionalTensors, Tensors, rotated


def normalise(tensors: Tensors, weights: OptionalTensors, options: AnyOptions) -> list[Tensor]:
    """Return in fp32 what the call rotates: `tensors` after its norm, in their own shapes."""
    head_dim, fused = options.get("head_dim"), options.get("fused")
    parts = [
        x.float() if head_dim is None else x.float().unflatten(-1, (-1, head_dim)) for x in tensors
    ]
    first_head = dimension_names(parts[0], options.get("layout"), None).index("h")
    if fused is not None:
        parts = list(parts[0].split(list(fused), first_head))
    for index, rotates in enumerate(rotated(options, len(parts))):
        if rotates:
            parts[index] = _rms_norm(parts[index], weights[index], options)
    if fused is not None:
        parts = [torch.cat(parts, first_head)]
    return [y.reshape(x.shape) for x, y in zip(tensors, parts, strict=True)]


def _rms_norm(x: Tensor, weight: Tensor | None, options: AnyOptions) -> Tensor:
    letters = "d" if options["norm"] == "per_head" else "hd"
    names = dimension_names(x, options.get("layout"), None)
    dims = [dim for dim, name in enumerate(names) if name in letters]
    y: Tensor = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + options.get("norm_eps", 1e-6))
    if weight is None:
        return y
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    offset: float = options.get("norm_offset", 0.0)
    return y * (weight.float().reshape(shape) + offset)
