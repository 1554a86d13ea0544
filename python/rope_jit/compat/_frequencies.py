"""Frequencies for the drop-ins that are given a base and no table."""

from collections.abc import Callable

import torch
from torch import Tensor

from rope_jit._call.rows import resident


def frequencies_for(
    x: Tensor, width: int, base: float, rescale: Callable[..., Tensor], *settings: float
) -> Tensor:
    """Return `rescale(ladder, *settings)` on the device of `x`, where it is computed only once."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return _compute(x.device, width, base, rescale, settings)
    return resident(_compute, x.device, width, base, rescale, settings)


def _compute(
    device: torch.device,
    width: int,
    base: float,
    rescale: Callable[..., Tensor],
    settings: tuple[float, ...],
) -> Tensor:
    if width <= 0 or width % 2 != 0:
        raise ValueError(f"rotary_dim is {width}, but must be even and positive")
    if base <= 0:
        raise ValueError(
            f"the base of the frequencies (rope_theta) is {base}, but must be positive"
        )
    channels = torch.arange(0, width, 2, dtype=torch.float64, device=device)
    return rescale(torch.pow(base, -channels / width), *settings)
