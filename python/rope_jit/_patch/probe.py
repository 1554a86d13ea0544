"""Comparing two pieces of code on small tensors. It stays on the CPU and leaves the seed alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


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


def supported(x: Tensor, *tables: Tensor) -> bool:
    """Tell whether rope-jit takes `x` with these tables, which get no gradient from it."""
    if not (x.is_cuda or x.is_cpu) or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return False
    # Distributed tensors, torch.func and forward-mode derivatives need PyTorch's own operators.
    if not torch.compiler.is_compiling() and (
        type(x) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    return all(table.device == x.device and not table.requires_grad for table in tables)
