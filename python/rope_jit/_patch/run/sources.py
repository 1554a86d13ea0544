"""The real tensors that a launch will read, and keeping other code from writing to them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rope_jit import _internals

# The tensor, and a second item once no other code can reach it. Lazy tensors share the list, and so
# the copy that may take the tensor's place. An object would cost a decode step too much.
Source = list[Any]


def is_private(source: Source) -> bool:
    """Tell whether nothing else can reach a source's memory."""
    if len(source) > 1:
        return True
    is_countable = not is_compiling() and type(source[0]) is Tensor
    return is_countable and _count_references(source) in _unshared()


def make_private(source: Source) -> None:
    """Make sure that no code of the model's can change what the launch will read."""
    if not is_private(source):
        with _internals.outside_selective_checkpoint():
            source[0] = source[0].clone()
    if len(source) == 1:
        source.append(True)


def _count_references(source: Source) -> tuple[int, ...]:
    return _internals.references(source[0])


@functools.cache
def _unshared() -> list[tuple[int, ...]]:
    """Return the counts of a tensor and of a view that only a source refers to."""
    with _internals.unobserved(False):
        sources = [[torch.empty(1, device="cpu")], [torch.empty(1, device="cpu")[:]]]
    return [_count_references(each) for each in sources]
