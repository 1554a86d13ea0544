"""Showing that a result is a rotation of one input, and finding the options of `apply` for it."""

from typing import Any, NamedTuple

import torch

from rope_jit._patch.expressions import DTYPES, Expression, NotShownError, covers, lies_in
from rope_jit._patch.recognise import grids, indices, tables
from rope_jit._patch.recognise.indices import Box, Index
from rope_jit._patch.recognise.norms import WIDEST_HEAD
from rope_jit._patch.recognise.phantoms import Phantom
from rope_jit._patch.recognise.products import Product, Products
from rope_jit._patch.recognise.tables import NO_ROTATION, Channel, Entry, Reading

LAYOUTS = ("bshd", "bhsd", "sbhd")
OTHER_ORDER = "its result lies in memory as none of ours does"
# A flat tensor with adjacent pairs rotates alike under any split into heads.
_FLAT_HEAD = 128
MOST_AXES = 4


class Rotation(NamedTuple):
    """How one tensor is rotated. One of three dimensions first has its last split into heads."""

    x: int  # Its slot.
    head_dim: int
    axes: str  # Which of the other three dimensions is the batch, the tokens and the heads.
    rotary_offset: int
    tokens: tuple[int, int]  # The first that rotates, and the end.
    first_row: int
    options: tuple[tuple[str, Any], ...]
    # The options that are tensors: [M, C], [B, M, C] or, if `by_head`, [B, M, H, C].
    tables: tuple[tuple[str, Expression], ...]
    by_head: bool


class Context(NamedTuple):
    """What the function was seen to read, and what is asked of its bits."""

    grids: list[grids.Grid]
    numbers: list[int]
    exact: bool


def recognise(result: Phantom, inputs: list[Phantom], context: Context, axes: str) -> Rotation:
    """Return the rotation that gave the result, with these `axes` where they serve."""
    if result.dim() not in (3, 4) or result.numel() == 0:
        raise NotShownError("its result is not a tensor of three or four dimensions with elements")
    used = [inputs[number] for number in sorted(result.memory.inputs)]
    candidates = [x for x in used if x.is_floating_point() and x.shape == result.shape]
    refusals = []
    for deep in (True, False):
        for x in candidates:
            products, widths = Products(x, deep), [0]
            for width in widths:
                try:
                    if width == 0 and result.dim() == 3:
                        widths += _head_dims(result, products)
                    else:
                        return _recognise(result, products, x, context, axes, width)
                except NotShownError as refusal:
                    refusals.append(str(refusal))
    raise NotShownError(refusals[0] if refusals else NO_ROTATION)


def _recognise(
    result: Phantom, products: Products, x: Phantom, context: Context, preferred: str, width: int
) -> Rotation:
    assert x.memory.slot is not None
    shape, strides, flat = [*result.shape], [*result.stride()], result.dim() == 3
    shape[-1] = int(shape[-1])
    if flat:
        shape[2:], strides[2:] = (shape[2] // width, width), (strides[2] * width, strides[2])

    def ask(box: Box) -> list[Product]:
        own = (*box[:2], indices.combine(box[2:], (shape[3], 1))) if flat else box
        terms = products.of(result.read(), own)
        if not 0 < len(terms) <= 2 or any(term.box is None for term in terms):
            raise NotShownError(NO_ROTATION)
        if flat:
            terms = [
                t._replace(box=(*t.box[:2], *indices.divide(t.box[2], shape[3])))
                for t in terms
                if t.box
            ]
        return terms

    boxes = indices.cover(shape, ask)
    turned = [(box, terms) for box, terms in boxes if _turns(box, terms)]
    if not turned:
        raise NotShownError("it rotates nothing in this call")
    _require_fit(result, x, shape[3], [term for _, terms in boxes for term in terms])
    if products.without_gradient is not None and torch.is_grad_enabled():
        raise products.without_gradient.refusal("it stops a gradient")

    on_grid = grids.recognise(boxes, turned, shape, context.grids, context.numbers)
    readings: list[Reading] = []
    channels = _channels(turned, readings, on_grid is not None)
    first, pairs, options = _pairs(channels)
    if on_grid is not None:
        axes, ranges = on_grid.axes, [(0, size) for size in shape[:3]]
        options |= on_grid.options([first + u for u, _ in pairs])
    else:
        ranges = [indices.as_range(index) for index in turned[0][0][:3]]
        axes = _axes(shape, strides, ranges, readings, flat, preferred)
    begin, count = ranges[axes.index("s")]
    moves = options.get("pairing") == "interleaved_to_half"
    if not _order_fits(axes, shape, strides) or result.layout_.offset != 0:
        raise NotShownError(OTHER_ORDER)
    if moves and (on_grid is not None or count != shape[axes.index("s")]):
        raise NotShownError("it reorders the channels of only some tokens")

    counts = [0 if on_grid else count for _, count in ranges]
    found = tables.recognise(
        channels, first, pairs, readings, [axes.index(a) for a in "bsh"], counts
    )
    arrays = found.arrays(x.device)
    if context.exact:
        casts = tables.rounding(found, boxes, x, result.dtype)
        arrays = [(name, tables.cast(array, casts)) for name, array in arrays]
        options["rounding"] = "stepwise"
    options |= {"conjugate": True} if found.conjugate else {}
    arrays += [("grid", on_grid.tensor())] if on_grid is not None else []
    placed = x.memory.slot.number, shape[3], axes, first, (begin, begin + count), found.first_row
    return Rotation(*placed, tuple(options.items()), tuple(arrays), found.by_head)


def _head_dims(result: Phantom, products: Products) -> list[int]:
    """Return how wide a flat tensor's heads may be, going by what its last element is made of."""
    width = int(result.shape[2])
    terms = products.of(result.read(), tuple(Index(size - 1, {}) for size in result.shape))
    sources = [int(term.box[2].start) for term in terms if term.box]
    pair_of_halves = 2 * (max(sources) - min(sources)) if sources else 0
    columns = [term.coefficient.table.shape[-1] for term in terms if term.coefficient]
    is_one_head = width <= WIDEST_HEAD and all(2 * each >= width for each in columns)
    if pair_of_halves > 2 and width % pair_of_halves == 0 and not is_one_head:
        return [pair_of_halves]
    anyhow = next((n for n in range(_FLAT_HEAD, 0, -2) if width % n == 0), width)
    repeated = [int(n * each) for each in columns for n in (2, 1) if width % (n * each) == 0]
    return [*dict.fromkeys([width if width <= WIDEST_HEAD else anyhow, *repeated])]


def _turns(box: Box, terms: list[Product]) -> bool:
    """Tell whether these elements are rotated. If not, they must be copied as they are."""
    if all(term.box and term.box[:3] == box[:3] for term in terms):
        if len(terms) == 2 and all(term.coefficient for term in terms):
            return True
        if len(terms) == 1 and terms[0][:3] == (1, box, None):
            return False
    raise NotShownError(NO_ROTATION)


def _require_fit(result: Phantom, x: Phantom, head_dim: int, terms: list[Product]) -> None:
    if x.dtype not in DTYPES or result.dtype not in DTYPES:
        raise NotShownError("rope-jit takes only fp16, bf16 and fp32")
    if head_dim > WIDEST_HEAD:
        raise NotShownError(f"its heads have more than {WIDEST_HEAD} channels")
    for term in terms:
        own = term.coefficient.dtypes if term.coefficient else (x.dtype,)
        narrowed = [dtype for dtype in own if not covers(dtype, own[0])]
        for dtype in (*narrowed, *[dtype for _, dtype in term.steps]):
            if not (covers(dtype, x.dtype) or covers(dtype, result.dtype)):
                raise NotShownError(f"it rounds to {dtype} on the way")


def _channels(
    turned: list[tuple[Box, list[Product]]], readings: list[Reading], on_grid: bool
) -> dict[int, Channel]:
    """Return the two entries of each channel that rotates. All tokens must have the same."""
    channels: dict[int, Channel] = {}
    ranges = None if on_grid else [indices.as_range(index) for index in turned[0][0][:3]]
    for box, terms in turned:
        if ranges is not None and [indices.as_range(index) for index in box[:3]] != ranges:
            raise NotShownError("it treats some tokens, heads or samples in their own way")
        counters = list(box[3].steps)
        entries = []
        for term in terms:
            assert term.box is not None
            assert term.coefficient is not None
            if not term.box[3].steps.keys() <= box[3].steps.keys():
                raise NotShownError(NO_ROTATION)
            reading, own = tables.reading(term.coefficient, box, on_grid)
            known = [at for at, each in enumerate(readings) if tables.is_same(each, reading)]
            readings += [] if known else [reading]
            places = zip(*[indices.values(index, counters) for index in own], strict=True)
            number = known[0] if known else len(readings) - 1
            sources = indices.values(term.box[3], counters)
            entries.append(
                [Entry(s, term.sign, number, p) for s, p in zip(sources, places, strict=True)]
            )
        for channel, one, other in zip(indices.values(box[3], counters), *entries, strict=True):
            both = (one, other) if one.source < other.source else (other, one)
            if channels.setdefault(channel, both) != both:
                raise NotShownError(NO_ROTATION)
    return channels


def _pairs(channels: dict[int, Channel]) -> tuple[int, list[tuple[int, int]], dict[str, Any]]:
    """Return the first channel that rotates, where each pair is written, and the options for it."""
    first, width = min(channels), len(channels)
    if width % 2 or max(channels) != first + width - 1:
        raise NotShownError(NO_ROTATION)
    sources = [(u.source - first, v.source - first) for u, v in map(channels.get, sorted(channels))]  # type: ignore[misc]
    split: list[int] = []
    while (start := 2 * sum(split)) < width and sources[start][1] > start:
        split.append(sources[start][1] - start)
    halves = [(at, at + width // 2) for at in range(width // 2)]
    adjacent = [(at, at + 1) for at in range(0, width, 2)]
    sections = [
        (at, at + size)
        for number, size in enumerate(split)
        for at in range(2 * sum(split[:number]), 2 * sum(split[:number]) + size)
    ]
    choices: list[tuple[Any, Any, dict[str, Any]]] = [
        (halves, halves, {}),
        (adjacent, adjacent, {"pairing": "interleaved"}),
        (adjacent, halves, {"pairing": "interleaved_to_half"}),
    ]
    if 2 * sum(split) == width and len(split) <= MOST_AXES:
        choices.append((sections, sections, {"pairing": "half_by_axis", "split": tuple(split)}))
    for read, written, options in choices:
        if all(
            sources[u] == sources[v] == pair for pair, (u, v) in zip(read, written, strict=True)
        ):
            return first, written, {"rotary_dim": width, **options}
    raise NotShownError("it pairs channels in a way that rope-jit does not have")


def _order_fits(axes: str, shape: list[int], strides: list[int]) -> bool:
    return any(lies_in([*map(axes.index, each[:3]), 3], shape, strides) for each in LAYOUTS)


def _axes(
    shape: list[int],
    strides: list[int],
    ranges: list[tuple[int, int]],
    readings: list[Reading],
    flat: bool,
    preferred: str,
) -> str:
    """Name the dimensions. Tables differ along the tokens, and only tokens may be left out."""
    varies = [any(any(reading.steps[axis]) for reading in readings) for axis in range(3)]

    def fits(axes: str) -> bool:
        whole = all(ranges[at][1] == shape[at] for at in range(3) if axes[at] != "s")
        return whole and (varies[axes.index("s")] or ranges[axes.index("s")][1] == 1)

    def oddness(axes: str) -> tuple[bool, ...]:
        heads, tokens = axes.index("h"), axes.index("s")
        first = not _order_fits(axes, shape, strides), varies[heads], axes != preferred
        return *first, bool(shape[heads] == 1), bool(shape[tokens] == 1)

    choices = (
        ["bsh", "sbh", *(["shb", "hsb"] if shape[2] == 1 else [])]
        if flat
        else ["bsh", "bhs", "sbh"]
    )
    if not (fitting := [*filter(fits, choices)]):
        raise NotShownError("its table has no row for each token")
    return min(fitting, key=oddness)
