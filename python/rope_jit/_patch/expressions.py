"""Tensors without their data, and what is done to them, as plain tuples.

Plain values can be compared, printed as Python, and handed through `torch.compile`. Their sizes may
be symbolic there, so none is ever hashed or sorted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
Sizes = tuple[int, ...]


class NotShownError(BaseException):
    """Says why a call is left to the model. No `except Exception` of the model's can catch it."""


class Facts(NamedTuple):
    """All that can be known of a tensor without reading it."""

    kind: type
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    unfit: str = ""  # Why the engine cannot take it.


class Slot(NamedTuple):
    """One of the real tensors that an expression is given."""

    number: int
    facts: Facts


class Cut(NamedTuple):
    """A `slice`, which cannot be hashed before Python 3.12."""

    start: int | None = None
    stop: int | None = None
    step: int | None = None
    kind: str = "slice"  # So that it equals no index of three numbers.


class Call(NamedTuple):
    """An operator such as "aten.neg.default", one of `FUNCTIONS`, or a tensor's method."""

    name: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


Expression = Slot | Call


def _rearrange(x: torch.Tensor, pattern: str, **sizes: int) -> Any:
    from einops import rearrange  # The model has imported it.

    return rearrange(x, pattern, **sizes)


def _written(x: torch.Tensor, index: Any, value: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[index] = value
    return x


def _join(tables: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Copy tables into one, which has their columns side by side whatever their strides."""
    sizes = [each.shape[dim] for each in tables]
    joined = tables[0].new_empty([*tables[0].shape[:dim], sum(sizes), *tables[0].shape[dim + 1 :]])
    for at, table in enumerate(tables):
        joined.narrow(dim, sum(sizes[:at]), sizes[at]).copy_(table)
    return joined


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cat": torch.cat,
    "index": lambda x, index: x[index],
    "join": _join,
    "part": lambda x, name, at, *given, **named: invoke(name, (x, *given), named)[at],
    "rearrange": _rearrange,
    "written": _written,
}


def call(name: str, *arguments: Any, **keywords: Any) -> Call:
    """Return a `Call`."""
    return Call(name, arguments, tuple(keywords.items()))


def invoke(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Do what a `Call` of this name says."""
    if name in FUNCTIONS:
        return FUNCTIONS[name](*arguments, **keywords)
    if name.startswith("aten."):
        _, packet, overload = name.split(".")
        return getattr(getattr(torch.ops.aten, packet), overload)(*arguments, **keywords)
    return getattr(arguments[0], name)(*arguments[1:], **keywords)


def encode(value: Any) -> Any:
    """Return an index or another argument with tuples in the place of its lists and slices."""
    if type(value) is slice:
        return Cut(value.start, value.stop, value.step)
    if type(value) in (tuple, list, torch.Size):
        return tuple([encode(each) for each in value])
    return value


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if type(value) is Cut:
        return slice(value.start, value.stop, value.step)
    return tuple([decode(each) for each in value]) if type(value) is tuple else value


def replace_slots(value: Any, replace: Callable[[Slot], Any]) -> Any:
    """Return an expression, or a tuple that holds some, with others in the place of its slots."""
    if type(value) is Slot:
        return replace(value)
    if type(value) is Call:
        return Call(value.name, *replace_slots((value.arguments, value.keywords), replace))
    if type(value) is tuple:
        return tuple(replace_slots(each, replace) for each in value)
    return value


def strides_in(order: Sequence[int], shape: Sequence[int]) -> Sizes:
    """Return the strides of a dense tensor whose dimensions lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * (1 if shape[dim] == 0 else shape[dim])
    return tuple(strides)


def memory_order(shape: Sequence[int], operands: Sequence[Sizes]) -> list[int]:
    """Return the order that PyTorch gives a result, from its operands' broadcast strides."""

    def is_outside(one: int, other: int) -> bool | None:
        for strides in operands:
            if strides[one] != 0 and strides[other] != 0:
                if strides[one] != strides[other]:
                    return bool(strides[one] > strides[other])
                if shape[one] > shape[other]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for at in range(1, len(order)):
        for before in reversed(range(at)):
            outside = is_outside(order[before], order[at])
            if outside:
                order[before], order[at], at = order[at], order[before], before
            elif outside is not None:
                break
    return order[::-1]


def lies_in(order: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether a tensor is dense in this order. A size of 1 may have any stride."""
    dense = strides_in(order, shape)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def covers(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Tell whether one type holds every value of another."""
    return torch.promote_types(wide, narrow) == wide
