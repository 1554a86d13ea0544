"""Finding the views of a model's tables that hold the coefficients as `apply` takes them."""

from typing import NamedTuple

import torch

from rope_jit._patch.expressions import Expression, NotShownError, Slot, call, covers, replace_slots
from rope_jit._patch.recognise import indices
from rope_jit._patch.recognise.indices import Box, Counter, Index
from rope_jit._patch.recognise.phantoms import Phantom
from rope_jit._patch.recognise.products import Coefficient, Product

NO_ROTATION = "its products and sums are not those of a rotation"

_FUSED = "PyTorch may fuse or reorder its arithmetic, so the bits depend on the size and the device"
_OTHER_BITS = "no rounding of ours gives its very bits"

Place = tuple[int, ...]


class Reading(NamedTuple):
    """A table, and how a place in it moves along each dimension of `x` but the channels."""

    coefficient: Coefficient
    steps: tuple[Place, ...]


class Entry(NamedTuple):
    """One of the two products of a channel, for the first token that rotates."""

    source: int  # The channel of `x`.
    sign: int
    reading: int
    place: Place


Channel = tuple[Entry, Entry]


def reading(coefficient: Coefficient, box: Box, on_grid: bool) -> tuple[Reading, Box]:
    """Return how a table is read, and its coordinates at the start of the box."""
    own = (indices.ZERO, *coefficient.box[1:]) if on_grid else coefficient.box
    counters = [next(iter(index.steps), None) for index in box[:3]]
    steps = tuple(
        tuple(index.steps.get(each, 0) if each else 0 for index in own) for each in counters
    )
    if on_grid and any(not index.steps.keys() <= box[3].steps.keys() for index in own):
        raise NotShownError(NO_ROTATION)
    inner = [{each: n for each, n in index.steps.items() if each in box[3].steps} for index in own]
    starts = tuple(Index(index.start, each) for index, each in zip(own, inner, strict=True))
    return Reading(coefficient, steps), starts


def is_same(one: Reading, other: Reading) -> bool:
    """Tell whether two readings differ at most in their places."""
    a, b = one.coefficient, other.coefficient
    return a.table is b.table and a.function == b.function and one.steps == other.steps


class Array(NamedTuple):
    """A view of a table, with a step for each of its last dimensions."""

    reading: Reading
    start: Place
    steps: tuple[tuple[Place, int], ...]  # With the count.
    negated: bool = False


class Tables:
    """The tables of one rotation. `dims` are those of `x` that are batch, tokens and heads.

    `counts` says how much of each dimension rotates. On a grid they are 0, and any row may be read.
    """

    def __init__(
        self, named: dict[str, Array], conjugate: bool, dims: list[int], counts: list[int]
    ) -> None:
        self.named, self.conjugate, self._dims, self._counts = named, conjugate, dims, counts
        varying = {tuple(any(a.reading.steps[dim]) for dim in dims) for a in named.values()}
        if len(varying) > 1 or len({a.reading.coefficient.table.dtype for a in named.values()}) > 1:
            raise NotShownError("its cosines and sines differ in shape or dtype")
        self._by_sample, _, self.by_head = varying.pop()
        # The engine can start at any row, so q and k share a table of which they use other rows.
        rows = [self._rows(array) for array in named.values()]
        self._whole = all(each and rows[0] and each[1:] == rows[0][1:] for each in rows)
        self.first_row = rows[0][1] if rows[0] and self._whole else 0

    def _rows(self, array: Array) -> tuple[int, int, int] | None:
        """Return the dimension that has a row for each token, the first row and the count."""
        coefficient, steps = array.reading
        if not self._counts[self._dims[1]]:
            return 0, 0, coefficient.table.shape[0]
        moving = [dim for dim, step in enumerate(steps[self._dims[1]]) if step != 0]
        others = [*[steps[dim] for dim in self._dims[::2]], *[step for step, _ in array.steps]]
        if len(moving) != 1 or steps[self._dims[1]][moving[0]] != 1 or _needs_copy(coefficient):
            return None
        if any(step[moving[0]] != 0 for step in others):
            return None
        return moving[0], array.start[moving[0]], coefficient.table.shape[moving[0]]

    def arrays(self, device: torch.device) -> list[tuple[str, Expression]]:
        """Return each option's name, and how to get it from the function's inputs."""
        return [(name, self._array(array, device)) for name, array in self.named.items()]

    def _array(self, array: Array, device: torch.device) -> Expression:
        coefficient, steps = array.reading
        table, start = coefficient.table, [*array.start]
        moves = [*[(steps[dim], self._counts[dim]) for dim in self._dims], *array.steps]
        if (rows := self._rows(array)) is not None and self._whole:
            start[rows[0]] = 0
            moves[1] = tuple(int(dim == rows[0]) for dim in range(len(start))), rows[2]
        axes = [Counter(count) if any(step) and count != 1 else None for step, count in moves]
        box = tuple(
            Index(
                start[dim],
                {c: m[0][dim] for c, m in zip(axes, moves, strict=True) if c and m[0][dim] != 0},
            )
            for dim in range(table.dim())
        )
        if not self.by_head:
            del axes[2]
            # [M, C] serves as well as [1, M, C], so take what needs no view.
            first = next(iter(self.named.values())).reading.coefficient.table
            axes = axes[1:] if not self._by_sample and first.dim() != len(axes) else axes
        source = table.recorder.expression(table)

        def require_constant(slot: Slot) -> Slot:
            if slot.facts.requires_grad and torch.is_grad_enabled():
                raise NotShownError("a table needs a gradient")
            return slot

        found = indices.view(replace_slots(source, require_constant), tuple(table.shape), box, axes)
        if table.device != device:  # Pipelines leave tables on the host, and models upload them.
            found = call("to", found, device)
        elif _needs_copy(coefficient) and not array.negated:
            found = call("clone", found)
        return call("neg", found) if array.negated else found


def _needs_copy(coefficient: Coefficient) -> bool:
    """The model's backward reads a copy, so its program is free to overwrite the table before."""
    is_input = coefficient.table.memory.slot is not None
    return coefficient.is_copy and is_input and torch.is_grad_enabled()


def recognise(
    channels: dict[int, Channel],
    first: int,
    pairs: list[tuple[int, int]],
    readings: list[Reading],
    dims: list[int],
    counts: list[int],
) -> Tables:
    """Return the tables, given where each pair is written from the channel `first` on."""
    a, b, c, d = ([channels[first + pair[i]][j] for pair in pairs] for i in (0, 1) for j in (0, 1))
    signs = [{entry.sign for entry in column} for column in (a, b, c, d)]
    conjugate = signs == [{1}, {1}, {-1}, {1}]

    def array(entries: list[Entry]) -> Array:
        start = entries[0].place
        step = tuple(y - x for x, y in zip(start, entries[len(entries) > 1].place, strict=True))
        expected = [
            tuple(x + at * n if n else x for x, n in zip(start, step, strict=True))
            for at in range(len(entries))
        ]
        same = all(entry.reading == entries[0].reading for entry in entries)
        rises = len(entries) == 1 or (any(step) and min(step) >= 0)
        if not (same and rises and [entry.place for entry in entries] == expected):
            raise NotShownError("it reads its table in an order that rope-jit does not have")
        return Array(readings[entries[0].reading], start, ((step, len(entries)),))

    if signs == [{1}] * 4:
        return Tables({"matrices": _matrices(*map(array, (a, b, c, d)))}, False, dims, counts)
    if not conjugate and signs != [{1}, {-1}, {1}, {1}]:
        raise NotShownError(NO_ROTATION)
    per_pair = all(x[2:] == y[2:] for x, y in (*zip(a, d, strict=True), *zip(b, c, strict=True)))
    if per_pair:
        cos, sin = array(a), array(c)
    else:
        order = sorted(
            range(2 * len(pairs)), key=[pair[i] for i in (0, 1) for pair in pairs].__getitem__
        )
        cos, sin = (array([both[at] for at in order]) for both in (a + d, b + c))

    one, other = cos.reading.coefficient, sin.reading.coefficient
    together = one.table is other.table and (cos.reading.steps, cos.steps) == (
        sin.reading.steps,
        sin.steps,
    )
    if one.table.is_complex() or other.table.is_complex():
        if (
            together
            and per_pair
            and (cos.start, sin.start) == ((*cos.start[:-1], 0), (*cos.start[:-1], 1))
        ):
            return Tables({"table": cos}, conjugate, dims, counts)
    elif one.function or other.function:
        is_angle = (
            together and cos.start == sin.start and (one.function, other.function) == ("cos", "sin")
        )
        if is_angle and (per_pair or not conjugate):
            return Tables({"angles": cos}, conjugate, dims, counts)
    else:
        # With a sine for each channel, the transpose is not the rotation by its negative.
        sin = sin._replace(negated=conjugate and not per_pair)
        return Tables({"cos": cos, "sin": sin}, conjugate and per_pair, dims, counts)
    raise NotShownError(NO_ROTATION)


def _matrices(a: Array, b: Array, c: Array, d: Array) -> Array:
    plain = not (a.reading.coefficient.function or a.reading.coefficient.table.is_complex())
    if not (plain and all(x.reading is a.reading and x.steps == a.steps for x in (b, c, d))):
        raise NotShownError(NO_ROTATION)
    column, row = (
        tuple(y - x for x, y in zip(a.start, each.start, strict=True)) for each in (b, c)
    )
    corner = tuple(map(sum, zip(a.start, row, column, strict=True)))
    if not (d.start == corner and any(row) and any(column) and min(row + column) >= 0):
        raise NotShownError(NO_ROTATION)
    return a._replace(steps=(*a.steps, (row, 2), (column, 2)))


def rounding(
    found: Tables, boxes: list[tuple[Box, list[Product]]], x: Phantom, out: torch.dtype
) -> list[torch.dtype]:
    """Return the casts of the tables after which `rounding="stepwise"` gives the model's bits."""
    if "angles" in found.named:
        raise NotShownError("the last bit of a sine differs from one implementation to the next")
    choices = set()
    for term in [term for _, terms in boxes for term in terms]:
        names = [name for name, _ in term.steps]
        if "fused" in names:
            raise NotShownError(_FUSED)
        at, end = (names.index("mul"), names.index("add")) if term.coefficient else (0, -1)
        dtype = term.steps[at][1] if term.coefficient else x.dtype
        before, within, after = term.steps[:at], term.steps[at : end + 1], term.steps[end + 1 :]
        if not (
            all(covers(each, x.dtype) for _, each in before)
            and all(each == dtype for _, each in within)
            and all(name == "copy" and (covers(each, dtype) or each == out) for name, each in after)
            and (dtype != torch.float64 or out == torch.float32 or _narrows_by_fp32(x.device, out))
        ):
            raise NotShownError(_OTHER_BITS)
        if term.coefficient is not None:
            table, *others = term.coefficient.dtypes
            casts = [each for each in dict.fromkeys(others) if not covers(each, table)]
            last = casts[-1] if casts else table
            choices.add((dtype, *casts, *[dtype] * (torch.promote_types(x.dtype, last) != dtype)))
    if len(choices) > 1:
        raise NotShownError(_OTHER_BITS)
    return [*choices.pop()[1:]]


def _narrows_by_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """The engine does. Newer versions of PyTorch round fp64 in one step."""
    near_a_tie = torch.tensor(
        1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64, device="cpu"
    )
    return device.type == "cpu" and bool(near_a_tie.to(dtype) == near_a_tie.float().to(dtype))


def cast(array: Expression, dtypes: list[torch.dtype]) -> Expression:
    """Return a table after each cast in turn."""
    for dtype in dtypes:
        array = call("to", array, dtype)
    return array
