"""Comparing two pieces of code on small tensors. It stays on the CPU and leaves the seed alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@contextmanager
def probing() -> Iterator[None]:
    """Make random tensors repeatable, and free of the caller's device, dtype and autocast."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return values with no structure, so that only the same formula gives the same result."""
    return torch.randn(shape, dtype=dtype)


def attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Return the function's result, or None if these arguments do not suit it."""
    try:
        return function(*arguments, **keywords)
    except Exception:  # Other people's code, on arguments that it may never have expected.
        return None


def agree(ours: Any, theirs: Any) -> bool:
    """Tell whether two results are tensors, or tuples of them, that differ only by rounding."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return False
    same_kind = ours.shape == theirs.shape and ours.dtype == theirs.dtype
    return same_kind and torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def supported(tensors: Sequence[Any], tables: Sequence[Any]) -> bool:
    """Tell whether rope-jit takes these tensors and tables, which get no gradient from it."""
    # Distributed tensors, torch.func and forward-mode derivatives need PyTorch's own operators.
    first = tensors[0]
    if type(first) is not Tensor and not (is_compiling() and isinstance(first, Tensor)):
        return False
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    for x in tensors:
        if not isinstance(x, Tensor) or x.dtype not in _DTYPES:
            return False
    device = first.device
    for table in tables:
        if not isinstance(table, Tensor) or table.requires_grad or table.device != device:
            return False
    return first.is_cuda or first.is_cpu
