"""Finding the one launch that gives a lazy tensor, however it was cut, reshaped and joined."""

from collections.abc import Sequence
from typing import NamedTuple

from rope_jit._patch.expressions import Expression, NotShownError, Slot, covers
from rope_jit._patch.recognise import indices, norms, origins
from rope_jit._patch.recognise.indices import Box, Counter, Index
from rope_jit._patch.recognise.norms import MOST_HEADS, Norm
from rope_jit._patch.recognise.phantoms import Phantom, Write
from rope_jit._patch.recognise.rotations import Rotation
from rope_jit._patch.run.stages import APART, Stage, side_by_side

Ranges = list[tuple[int, int]]  # A start and a count for each of four dimensions.


class _Visit(NamedTuple):
    """The elements of a stage's result, or of an input, that a box of the result comes from."""

    tensor: Phantom
    write: Write | None
    box: Box

    @property
    def stage(self) -> Stage:
        assert self.write is not None
        stage: Stage = self.write.arguments[1]
        return stage


class _Part(NamedTuple):
    """A box of the result whose elements all have the same history."""

    box: Box
    ranges: Ranges
    source: _Visit
    norm: _Visit | None
    rotation: _Visit | None
    norm_after: bool


class Operand(NamedTuple):
    """One tensor of a launch. It gives the result's `length` tokens from `start` on."""

    x: Expression  # In the result's four dimensions.
    slot: Slot
    start: int
    length: int
    norm: Stage | None
    norm_after: bool
    across_heads: bool
    rotation: Stage | None
    rotary_offset: int = 0
    tokens: tuple[int, int] = (0, 0)  # Of the result: the first that rotates, and the end.
    first_row: int = 0


class Region(NamedTuple):
    """A result, seen in four dimensions of which the last is the channels."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axes: str  # What the others are, with "." where that is free.
    operands: list[Operand]


def region_of(result: Phantom, head_dim: int) -> Region:
    """Return the operands of a result. A flat one is split into heads of `head_dim`."""
    shape, strides, rank = [*result.shape], [*result.stride()], result.dim()
    if rank > 4 or result.numel() == 0 or shape[-1] % head_dim != 0:
        raise NotShownError(APART)
    if rank < 4:
        shape = [*[1] * (3 - rank), *shape[:-1], shape[-1] // head_dim, head_dim]
        strides = [*[0] * (3 - rank), *strides[:-1], strides[-1] * head_dim, strides[-1]]

    def ask(box: Box) -> _Part:
        own = box if rank == 4 else (*box[3 - rank : 2], indices.combine(box[2:], (head_dim, 1)))
        return _part(result, box, own)

    parts = [part for _, part in indices.cover(shape, ask)]
    groups: list[list[_Part]] = []
    for part in sorted(parts, key=lambda part: (part.rotation is None, -len(_counters(part.box)))):
        homes = [each for each in groups if _continues(each[0], part)]
        homes = [h for h in homes if part.rotation is None or h[0].ranges[:3] == part.ranges[:3]]
        groups += [] if homes else [[]]
        (homes or groups)[-1].append(part)

    axes = ["."] * 3
    found = [(_bounds(group), group[0]) for group in groups]
    for ranges, part in found:
        for axis in range(4):
            if ranges[axis][1] != shape[axis] or (part.ranges[axis][1] != shape[axis] and axis < 3):
                _name(axes, axis, "s")
    operands = []
    for (ranges, first), group in zip(found, groups, strict=True):
        windows = [part for part in group if part is first or part.rotation is not None]
        operands.append(_join_windows([_operand(part, ranges, shape, axes) for part in windows]))
    if "s" in axes:
        spans = [ranges[axes.index("s")] for ranges, _ in found]
        operands = [
            o._replace(start=s[0], length=s[1]) for o, s in zip(operands, spans, strict=True)
        ]
    return Region(
        tuple(shape), tuple(strides), "".join(axes), sorted(operands, key=lambda o: o.start)
    )


def _part(result: Phantom, box: Box, own: Box) -> _Part:
    visits: list[_Visit] = []
    dtypes, read = [], result.read()
    while not visits or visits[-1].write is not None:
        origin = origins.trace(read, own)
        visits.append(_Visit(origin.tensor, origin.write, origin.box))
        dtypes += origin.dtypes()
        if origin.write is not None:
            if origin.write.name != "stage":
                raise NotShownError(APART)
            read, own = origin.write.arguments[0], origin.box
    *stages, source = visits
    kinds = [type(each.stage.form) for each in stages]
    rounds = not all(
        covers(each, source.tensor.dtype) or covers(each, result.dtype) for each in dtypes
    )
    if len(set(kinds)) != len(kinds) or rounds:
        raise NotShownError(APART)
    by_kind = dict(zip(kinds, stages, strict=True))
    ranges = [indices.as_range(index) for index in box]
    return _Part(
        box, ranges, source, by_kind.get(Norm), by_kind.get(Rotation), kinds == [Norm, Rotation]
    )


def _counters(box: Box) -> list[Counter]:
    return [counter for index in box for counter in index.steps]


def _moved(part: _Part, index: Index, box: Sequence[Index]) -> Index:
    """Return what an index of a part would be for another box of the result."""
    steps = [sum([index.steps.get(each, 0) for each in own.steps]) for own in part.box]
    shifts = [there.shifted(-here.start) for here, there in zip(part.box, box, strict=True)]
    return indices.combine(shifts, steps, index.start)


def _continues(first: _Part, part: _Part) -> bool:
    """Tell whether a part has the same input and the same norm, further on."""
    for one, other in ((first.source, part.source), (first.norm, part.norm)):
        if one is None or other is None:
            if one is not other:
                return False
        elif one.tensor is not other.tensor or other.box != tuple(
            _moved(first, each, part.box) for each in one.box
        ):
            return False
    pairs = zip(first.ranges, part.ranges, strict=True)
    return all(one[1] != 1 or one == other for one, other in pairs)


def _bounds(group: list[_Part]) -> Ranges:
    """Return the ranges that some parts fill together."""
    ranges, missing = [], 1
    for axis in range(4):
        start = min([part.ranges[axis][0] for part in group])
        ranges.append((start, max([sum(part.ranges[axis]) for part in group]) - start))
        missing *= ranges[-1][1]
    for part in group:
        (_, a), (_, b), (_, c), (_, d) = part.ranges
        missing -= a * b * c * d
    if missing != 0:
        raise NotShownError(APART)
    return ranges


def _name(axes: list[str], axis: int, letter: str) -> None:
    if axis > 2 or axes[axis] not in (".", letter) or letter in axes[:axis] + axes[axis + 1 :]:
        raise NotShownError(APART)
    axes[axis] = letter


def _operand(part: _Part, ranges: Ranges, shape: list[int], axes: list[str]) -> Operand:
    box = tuple([indices.span(*each) for each in ranges])
    counters = [next(iter(index.steps), None) for index in box]
    slot = part.source.tensor.memory.slot
    assert slot is not None
    own = tuple(_moved(part, index, box) for index in part.source.box)
    x = indices.view(slot, slot.facts.shape, own, counters)
    if not all(any(each in index.steps for index in own) for each in counters if each):
        raise NotShownError(APART)  # It is broadcast.
    operand = Operand(x, slot, 0, 0, None, part.norm_after, False, None)
    if part.norm is not None:
        normed = tuple(_moved(part, index, box) for index in part.norm.box)
        across = _spans_heads(part.norm, normed, box, shape, axes)
        operand = operand._replace(norm=part.norm.stage, across_heads=across)
    return operand if part.rotation is None else _rotated(operand, part, part.rotation, axes)


def _join_windows(windows: list[Operand]) -> Operand:
    """Return one operand for windows of channels that lie side by side and each have a rotation."""
    first, *others = windows = sorted(windows, key=lambda each: each.rotary_offset)
    if not others:
        return first
    stages = [each.rotation for each in windows if each.rotation is not None]
    for before, stage, each in zip(windows, stages, others, strict=False):
        end = before.rotary_offset + stage.options()["rotary_dim"]
        if each != before._replace(rotation=each.rotation, rotary_offset=end):
            raise NotShownError(APART)
    return first._replace(rotation=side_by_side(stages))


def _spans_heads(norm: _Visit, own: Box, box: Box, shape: list[int], axes: list[str]) -> bool:
    """Check that a norm's channels are a head's or a token's, and tell which."""
    form, width = norm.stage.form, norm.tensor.shape[-1]
    assert type(form) is Norm
    heads = [axis for axis in range(3) if box[axis].start == 0 and shape[axis] != 1]
    spanned, across = [box[3]], bool(width != shape[3])
    if across:
        heads = [a for a in heads if own[-1] == indices.combine((box[a], box[3]), (shape[3], 1))]
        heads = [a for a in heads if width == shape[a] * shape[3] and shape[a] <= MOST_HEADS]
    elif own[-1] != box[3] or width > norms.WIDEST_HEAD:
        raise NotShownError(APART)
    elif form.by_head and norm.tensor.shape[-2] != 1:
        heads = [a for a in heads if own[-2] == box[a] and shape[a] == norm.tensor.shape[-2]]
    else:
        heads = []
    if (across or (form.by_head and norm.tensor.shape[-2] != 1)) and (
        not heads or (across and form.by_head)
    ):
        raise NotShownError(APART)
    for axis in heads:
        _name(axes, axis, "h")
        spanned += [box[axis]] if across else []
    if any(each in index.steps for each in _counters(tuple(spanned)) for index in own[:-1]):
        raise NotShownError(APART)
    return across


def _rotated(operand: Operand, part: _Part, visit: _Visit, axes: list[str]) -> Operand:
    form, own, sizes = visit.stage.form, visit.box, [*visit.tensor.shape]
    assert type(form) is Rotation
    if len(own) == 3:
        try:
            own = (*own[:2], *indices.divide(own[2], form.head_dim))
        except indices.SplitError:
            raise NotShownError(APART) from None
        sizes[2:] = sizes[2] // form.head_dim, form.head_dim
    if own[3] != Index(0, part.box[3].steps) or part.ranges[3][1] != form.head_dim:
        raise NotShownError(APART)
    for index, letter, size in zip(own, form.axes, sizes, strict=False):
        start, count = indices.as_range(index)
        if letter != "s" and count != size:
            raise NotShownError(APART)
        for axis in [at for at in range(3) if index.steps and part.box[at].steps == index.steps]:
            _name(axes, axis, letter)
    if len(_counters(own)) != len(_counters(part.box)):
        raise NotShownError(APART)
    if "s" not in axes:  # One token. Keep its dimension, so that q and k agree.
        free = [
            at
            for at in (form.axes.index("s"), 1, 2, 0)
            if axes[at] == "." and not part.box[at].steps
        ]
        _name(axes, (*free, 3)[0], "s")

    start, count = indices.as_range(own[form.axes.index("s")])
    begin, end = max(start, form.tokens[0]), min(start + count, form.tokens[1])
    shift = part.ranges[axes.index("s")][0] - start
    if begin >= end or part.ranges[axes.index("s")][1] != count:
        raise NotShownError(APART)
    return operand._replace(
        rotation=visit.stage,
        rotary_offset=int(part.ranges[3][0] + form.rotary_offset),
        tokens=(begin + shift, end + shift),
        first_row=form.first_row + begin - form.tokens[0],
    )
