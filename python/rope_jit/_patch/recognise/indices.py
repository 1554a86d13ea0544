"""Reasoning about all elements of a tensor at once, at a cost that does not grow with its size.

A box is a set of elements whose coordinates are affine in a few counters. Where a question has no
single answer for a box, such as which half of a `cat` it lies in, the box is split and asked again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from rope_jit._patch.expressions import Cut, Expression, NotShownError, Sizes, call

T = TypeVar("T")

_MOST_BOXES = 4096
IRREGULAR = "it picks elements in no regular pattern"


class Counter:
    """Takes each value from 0 to `count - 1`, which is at least 1."""

    __slots__ = ("count",)

    def __init__(self, count: int) -> None:
        self.count = count


class Index(NamedTuple):
    """`start` plus each counter times its step, which is positive."""

    start: int
    steps: dict[Counter, int]

    def last(self) -> int:
        """Return the largest value."""
        return self.start + sum([step * (each.count - 1) for each, step in self.steps.items()])

    def shifted(self, by: int) -> "Index":
        return Index(self.start + by, self.steps)


Box = tuple[Index, ...]
ZERO = Index(0, {})


class SplitError(Exception):
    """Asks for the same question about each box that has one of `parts` for the counter."""

    def __init__(self, counter: Counter, *parts: Index) -> None:
        self.counter, self.parts = counter, parts


def span(start: int, count: int) -> Index:
    """Return `count` values in a row."""
    return Index(start, {} if count == 1 else {Counter(count): 1})


def combine(indices: Sequence[Index], factors: Sequence[int], start: int = 0) -> Index:
    """Return `start` plus each index times its factor."""
    steps: dict[Counter, int] = {}
    for (first, own), factor in zip(indices, factors, strict=True):
        if factor != 0:
            start = start + first * factor
            for counter, step in own.items():
                steps[counter] = (
                    steps[counter] + step * factor if counter in steps else step * factor
                )
    return Index(start, steps)


def split_at(counter: Counter, at: int) -> SplitError:
    """Return the request for the counter's first `at` values, and for the others."""
    return SplitError(counter, span(0, at), span(at, counter.count - at))


def split_rows(counter: Counter, width: int) -> SplitError:
    """Return the request to count in rows of `width`, once what fills no row is split off."""
    if (rest := counter.count % width) != 0:
        return split_at(counter, counter.count - rest)
    return SplitError(
        counter, combine((span(0, counter.count // width), span(0, width)), (width, 1))
    )


def _split_below(index: Index, bound: int) -> tuple[Counter, int]:
    """Return the outermost counter that can take `index` to `bound`, and its values that do not."""
    steps = dict(index.steps)
    while True:
        counter = max(steps, key=steps.__getitem__)
        step = steps.pop(counter)
        if (inner := Index(index.start, steps).last()) < bound:
            return counter, (bound - 1 - inner) // step + 1


def is_below(index: Index, bound: int) -> bool:
    """Tell whether all values are below `bound`, or none."""
    if index.last() < bound:
        return True
    if index.start >= bound:
        return False
    raise split_at(*_split_below(index, bound))


def is_within(index: Index, start: int, count: int) -> bool:
    """Tell whether all values are among `count` from `start` on, or none."""
    return not is_below(index, start) and is_below(index, start + count)


def divide(index: Index, by: int) -> tuple[Index, Index]:
    """Return the quotient and the remainder."""
    if by == 1:
        return index, ZERO
    whole, rest = {}, {}
    for counter, step in index.steps.items():
        if step < by:
            rest[counter] = step
        else:
            whole[counter] = step // by
            if (left := step % by) != 0:
                rest[counter] = left
    quotient, start = (
        (0, index.start) if index.start < by else (index.start // by, index.start % by)
    )
    if Index(start, rest).last() < by:
        return Index(quotient, whole), Index(start, rest)
    counter, fitting = _split_below(Index(start, rest), by)
    raise (split_rows if fitting * rest[counter] == by else split_at)(counter, fitting)


def constant(index: Index) -> int:
    """Return the one value, of a box that is split until there is only one."""
    for counter in index.steps:
        raise split_at(counter, counter.count // 2)
    return index.start


def outermost_first(shape: Sizes, strides: Sizes) -> list[int]:
    """Return the dimensions along which an address changes."""
    varying = [dim for dim in range(len(shape)) if shape[dim] != 1 and strides[dim] != 0]
    return sorted(varying, key=strides.__getitem__, reverse=True)


def unravel(address: Index, strides: Sizes, dims: Sequence[int]) -> tuple[Box, Index]:
    """Return the coordinates of an address, and what is left. `dims` is `outermost_first`."""
    box = [ZERO] * len(strides)
    for dim in dims:
        box[dim], address = divide(address, strides[dim])
    return tuple(box), address


def cover(shape: Sequence[int], ask: Callable[[Box], T]) -> list[tuple[Box, T]]:
    """Return boxes that hold each element of this shape once, with the answer for each."""
    return refine(tuple([span(0, size) for size in shape]), ask)


def refine(whole: Box, ask: Callable[[Box], T]) -> list[tuple[Box, T]]:
    """Split a box until each part has one answer."""
    waiting, found = [whole], []
    for _ in range(_MOST_BOXES):
        box = waiting.pop()
        try:
            found.append((box, ask(box)))
        except SplitError as split:
            if not any(split.counter in index.steps for index in box):
                break
            waiting += [_with(box, split.counter, part) for part in reversed(split.parts)]
        if not waiting:
            return found
    raise NotShownError(IRREGULAR)


def _with(box: Box, counter: Counter, part: Index) -> Box:
    def one(index: Index) -> Index:
        others = {each: step for each, step in index.steps.items() if each is not counter}
        return combine((Index(index.start, others), part), (1, index.steps.get(counter, 0)))

    return tuple(map(one, box))


def values(index: Index, counters: Sequence[Counter]) -> list[int]:
    """Return an index at each setting of these counters, which must be few."""
    found = [int(index.start) if index.steps else index.start]
    for counter in counters:
        step, count = int(index.steps.get(counter, 0)), int(counter.count)
        found = [value + at * step if step else value for value in found for at in range(count)]
    return found


def as_range(index: Index) -> tuple[int, int]:
    """Return the start and the count of values that lie in a row."""
    if not index.steps:
        return index.start, 1
    (counter, step), *others = index.steps.items()
    if others or step != 1:
        raise NotShownError(IRREGULAR)
    return index.start, counter.count


def view(x: Expression, shape: Sizes, box: Box, axes: Sequence[Counter | None]) -> Expression:
    """Return `x[box]` in the fewest views, with a dimension for each counter and 1 for None."""
    cuts: list[Cut] = []
    dims: list[Counter | None] = []
    for size, index in zip(shape, box, strict=True):
        steps = sorted(index.steps.items(), key=lambda each: -each[1])
        outer, (counter, step) = steps[:-1], steps[-1] if steps else (None, 1)
        if len(outer) > 1 or (outer and size % outer[0][1] != 0):
            raise NotShownError(IRREGULAR)
        start = index.start
        for row, width in outer:
            x = call("unflatten", x, len(dims), (-1, width))
            cuts.append(_cut(size // width, start // width, row.count, 1))
            dims.append(row)
            size, start = width, start % width
        cuts.append(_cut(size, start, 1 if counter is None else counter.count, step))
        dims.append(counter)
    if len([each for each in dims if each]) != len(
        [each for each in axes if each in dims and each]
    ):
        raise NotShownError(IRREGULAR)

    wanted = [each if each in dims else None for each in axes]
    if len(dims) != len(wanted) or any(each.stop is not None for each in cuts):
        # One index drops each dimension that has no counter, and adds those that are wanted.
        parts: list[Cut | int | None] = []
        fresh = [*wanted]
        kept: list[Counter | None] = []
        for cut, own in (*zip(cuts, dims, strict=True), (None, None)):
            while fresh and fresh[0] is None and (own is not None or cut is None):
                parts.append(fresh.pop(0))  # type: ignore[arg-type]
                kept.append(None)
            if cut is not None:
                parts.append(cut if own else cut.start or 0)
            if own is not None:
                kept.append(own)
                del fresh[0]
        x, dims = call("index", x, tuple(parts)), kept
    ones = iter([at for at, each in enumerate(dims) if each is None])
    return permuted(x, [next(ones) if each is None else dims.index(each) for each in wanted])


def _cut(size: int, start: int, count: int, step: int) -> Cut:
    stop = start + step * (count - 1) + 1
    if stop > size:
        raise NotShownError(IRREGULAR)
    return Cut() if count == size else Cut(start, stop, step)


def permuted(x: Expression, order: Sequence[int]) -> Expression:
    """Return `x.permute(order)`, or what costs the host less."""
    moved = [at for at, dim in enumerate(order) if at != dim]
    if len(moved) > 2:
        return call("permute", x, tuple(order))
    return call("transpose", x, *moved) if moved else x
