"""Following elements back through views, copies and joins, to where they were computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rope_jit._patch.expressions import NotShownError
from rope_jit._patch.recognise import indices
from rope_jit._patch.recognise.indices import IRREGULAR, ZERO, Box, Index
from rope_jit._patch.recognise.phantoms import Layout, Memory, Phantom, Read, Write

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Origin(NamedTuple):
    """Elements of an input, or of an operator's result."""

    tensor: Phantom
    box: Box  # It ends in the part, if the tensor is complex.
    write: Write | None  # None for an input, and for what the caller said to stop at.
    copies: tuple[Write, ...]  # What moved the elements on from there, in order.

    def dtypes(self) -> list[torch.dtype]:
        """Return each type that the elements had, from here on."""
        return [x.dtype.to_real() for x in (self.tensor, *[w.target for w in self.copies])]


def trace(read: Read, box: Box, stops: Callable[[Memory], bool] | None = None) -> Origin:
    """Return where the elements `box` of a tensor come from."""
    copies: tuple[Write, ...] = ()
    while True:
        layout, memory = read.tensor.layout_, read.tensor.memory
        address = indices.combine(box, layout.strides, layout.offset)
        if memory.slot is not None or (stops is not None and stops(memory)):
            return Origin(memory.base, _coordinates(address, memory.base.layout_), None, copies)
        for write in memory.writes[read.version - 1 : 0 : -1]:
            if (inside := _inside(address, write.target.layout_)) is not None:
                box = inside
                break
        else:
            write = memory.writes[0]
            if read.tensor is not memory.base:
                box = _coordinates(address, memory.base.layout_)
        moved = _MOVES[write.name](write, box) if write.name in _MOVES else None
        if moved is None:
            return Origin(write.target, box, write, copies)
        (read, box), dtype = moved, write.target.dtype
        if dtype.to_real() not in _FLOATS or dtype.is_complex != read.tensor.is_complex():
            raise write.refusal(f"it converts {read.tensor.dtype} to {dtype}")
        copies = (write, *copies)


def _coordinates(address: Index, layout: Layout) -> Box:
    box, rest = indices.unravel(address, layout.strides, layout.dims)
    if rest != ZERO or any(box[dim].last() >= layout.shape[dim] for dim in layout.dims):
        raise NotShownError("it was given a tensor whose elements overlap")
    return box


def _inside(address: Index, layout: Layout) -> Box | None:
    """Return the coordinates of an address in a view that was written, if it is among them."""
    if any(size == 0 for size in layout.shape):
        return None
    first, first_rest = indices.unravel(Index(layout.offset, {}), layout.strides, layout.dims)
    for outer, dim in zip(layout.dims, layout.dims[1:], strict=False):
        if (first[dim].start + layout.shape[dim] - 1) * layout.strides[dim] >= layout.strides[
            outer
        ]:
            raise NotShownError(IRREGULAR)
    box, rest = indices.unravel(address, layout.strides, layout.dims)
    for dim in layout.dims:
        if not indices.is_within(box[dim], first[dim].start, layout.shape[dim]):
            return None
    if not indices.is_within(rest, first_rest.start, 1):
        return None
    return tuple([index.shifted(-start.start) for index, start in zip(box, first, strict=True)])


def broadcast(read: Read, box: Box) -> Box:
    """Return the elements of an operand that go with `box` of an elementwise result."""
    shape = read.tensor.layout_.shape
    own = box[len(box) - len(shape) :]
    return tuple([ZERO if size == 1 else index for size, index in zip(shape, own, strict=True)])


def with_index(box: Box, dim: int, index: Index) -> Box:
    """Return the box with another coordinate."""
    return (*box[:dim], index, *box[dim + 1 :])


def _dim(write: Write, at: int) -> int:
    dim: int = (*write.arguments, 0)[at] % write.target.dim()
    return dim


def _copy(write: Write, box: Box) -> tuple[Read, Box]:
    read = write.arguments[write.name == "copy"]
    is_alike = read.tensor.is_complex() == write.target.is_complex()  # Or else `trace` refuses.
    return read, broadcast(read, box) if is_alike else box


def _cat(write: Write, box: Box) -> tuple[Read, Box]:
    dim, start = _dim(write, 1), 0
    *others, last = [read for read in write.arguments[0] if read.tensor.numel() != 0]
    for read in others:
        if indices.is_below(box[dim], start + read.tensor.shape[dim]):
            return read, with_index(box, dim, box[dim].shifted(-start))
        start += read.tensor.shape[dim]
    return last, with_index(box, dim, box[dim].shifted(-start))


def _stack(write: Write, box: Box) -> tuple[Read, Box]:
    dim = _dim(write, 1)
    return write.arguments[0][indices.constant(box[dim])], box[:dim] + box[dim + 1 :]


def _flip(write: Write, box: Box) -> tuple[Read, Box]:
    for dim in [each % write.target.dim() for each in write.arguments[1]]:
        box = with_index(
            box, dim, Index(write.target.shape[dim] - 1 - indices.constant(box[dim]), {})
        )
    return write.arguments[0], box


def _roll(write: Write, box: Box) -> tuple[Read, Box] | None:
    if len(write.arguments) < 3:
        return None
    for shift, each in zip(*write.arguments[1:], strict=True):
        dim = each % write.target.dim()
        size = write.target.shape[dim]
        box = with_index(box, dim, indices.divide(box[dim].shifted(-shift % size), size)[1])
    return write.arguments[0], box


def _repeat(write: Write, box: Box) -> tuple[Read, Box]:
    shape = write.arguments[0].tensor.layout_.shape
    own = box[len(box) - len(shape) :]
    return write.arguments[0], tuple(
        indices.divide(*each)[1] for each in zip(own, shape, strict=True)
    )


def _index(write: Write, box: Box) -> tuple[Read, Box] | None:
    """Follow `x[..., ids]` where the ids are one constant vector."""
    read, *rest = write.arguments
    every: list[Any] = [None] * (rest[0] % read.tensor.dim()) + rest[1:] if rest[1:] else rest[0]
    *skipped, ids = every
    if any(skipped) or ids.tensor.memory.inputs or ids.tensor.dim() != 1:
        return None
    if ids.tensor.dtype not in (torch.int32, torch.int64):
        return None
    dim = len(skipped)
    found = constants(ids.tensor, (box[dim],), True)
    if not (found.start >= 0 and found.last() < read.tensor.shape[dim]):
        return None
    return read, with_index(box, dim, found)


def constants(x: Phantom, box: Box, may_rise: bool) -> Index:
    """Return the values of a constant in a box, which is split until they are affine or equal."""
    values = x.recorder.values(x)
    address = indices.combine(box, values.stride(), values.storage_offset())
    counters = list(address.steps)
    sizes = [each.count for each in counters]
    values = values.as_strided(sizes, list(address.steps.values()), address.start)
    steps: dict[indices.Counter, int] = {}
    for dim, counter in enumerate(counters):
        rises = values.diff(dim=dim).movedim(dim, 0).reshape(counter.count - 1, -1)
        step = max(rises[0, 0].item(), 0) if may_rise else 0
        if len(breaks := (rises != step).any(1).nonzero()):
            at = int(breaks[0]) + 1
            if at > 1 and counter.count % at == 0:
                raise indices.split_rows(counter, at)
            raise indices.split_at(counter, at)
        steps |= {counter: step} if step else {}
    return Index(values.flatten()[0].item(), steps)


_MOVES: dict[str, Callable[[Write, Box], tuple[Read, Box] | None]] = {
    **dict.fromkeys(("clone", "_to_copy", "copy", "detach"), _copy),
    **dict.fromkeys(("index", "index_select"), _index),
    "cat": _cat,
    "stack": _stack,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
}
