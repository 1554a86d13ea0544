"""Showing that the rows of a table are chosen by a grid of frames, height and width."""

from typing import Any, NamedTuple

import torch

from rope_jit._patch.expressions import Expression, NotShownError, Slot, call
from rope_jit._patch.recognise import indices
from rope_jit._patch.recognise.indices import Box, Index, SplitError
from rope_jit._patch.recognise.products import Product

Boxes = list[tuple[Box, list[Product]]]


class Grid(NamedTuple):
    """An input whose values the function has read, with three sizes for each sample."""

    slot: Slot
    sizes: list[list[int]]


class OnGrid(NamedTuple):
    """Tokens from `token_offset` on, of a grid whose frames start at `origin`."""

    grid: Grid
    axes: str
    token_offset: int
    origin: int
    choices: dict[int, set[int]]  # For each channel, the axes whose coordinate its row is.

    def options(self, channels: list[int]) -> dict[str, Any]:
        """Return the options of `apply`, given the first channel of each pair."""
        third = len(channels) // 3
        usual = [0] * (len(channels) - 2 * third) + [1] * third + [2] * third
        found: list[int] = []
        for channel, axis in zip(channels, usual, strict=True):
            choices = {each for each in self.choices[channel] if each >= max(found, default=0)}
            if not choices:
                raise NotShownError("the axes of its grid do not take the pairs in turn")
            found.append(axis if axis in choices else min(choices))
        options = {"token_offset": self.token_offset, "origin": (self.origin, 0, 0)}
        return (
            options if found == usual else {**options, "split": tuple(map(found.count, range(3)))}
        )

    def tensor(self) -> Expression:
        """Return the grid. The model has done with it, but our backward reads it again."""
        return call("clone", self.grid.slot) if torch.is_grad_enabled() else self.grid.slot


def recognise(
    boxes: Boxes, turned: Boxes, shape: list[int], grids: list[Grid], numbers: list[int]
) -> OnGrid | None:
    """Return the grid of the rotated boxes, if any fits. `numbers` may hold a shard's rank."""
    coefficients = [term.coefficient for _, terms in turned for term in terms]
    if not grids or not all(each and each.table.dim() == 2 for each in coefficients):
        return None
    for grid in grids:
        for axes in ("bsh", "bhs"):
            offsets = dict.fromkeys([0, *[n * shape[axes.index("s")] for n in numbers], *numbers])
            for offset in offsets if len(grid.sizes) == shape[0] else ():
                try:
                    if offset >= 0 and (found := _fit(boxes, turned, grid, axes, offset)):
                        return found
                except SplitError:
                    continue
    return None


def _fit(boxes: Boxes, turned: Boxes, grid: Grid, axes: str, offset: int) -> OnGrid | None:
    window = {channel for box, _ in turned for channel in _channels(box[3])}
    if not all(min(sizes) > 0 for sizes in grid.sizes):
        return None
    box, (term, _) = min(turned, key=lambda each: each[0][3].start)  # It goes by the frame.
    assert term.coefficient is not None
    _, height, width = grid.sizes[box[0].start]
    origin = term.coefficient.box[0].start - (box[axes.index("s")].start + offset) // (
        height * width
    )

    choices: dict[int, set[int]] = {}
    for box, terms in boxes:
        token = box[axes.index("s")].shifted(offset)
        rows = [term.coefficient.box[0] for term in terms if term.coefficient]
        channels = window.intersection(_channels(box[3]))
        for frames, height, width in (
            grid.sizes[box[0].start : box[0].last() + 1] if channels else ()
        ):
            if indices.is_below(token, frames * height * width) != bool(rows):
                return None
            own = token.shifted(origin * height * width)
            matching = {axis for axis in range(3) if _is_coordinate(axis, own, rows, height, width)}
            for channel in channels:
                choices[channel] = choices.get(channel, matching) & matching
    return (
        OnGrid(grid, axes, offset, origin, choices)
        if origin >= 0 and all(choices.values())
        else None
    )


def _channels(index: Index) -> list[int]:
    return indices.values(index, list(index.steps))


def _is_coordinate(axis: int, token: Index, rows: list[Index], height: int, width: int) -> bool:
    """Tell whether the rows are the tokens' frame, their row or their column in the grid."""
    step, size = ((height * width, 0), (width, height), (1, width))[axis]

    def ask(box: Box) -> None:
        coordinate = indices.divide(box[0], step)[0]
        coordinate = indices.divide(coordinate, size)[1] if size else coordinate
        if any(row != coordinate for row in box[1:]):
            raise NotShownError

    try:
        indices.refine((token, *rows), ask)
    except NotShownError:
        return False
    return True
