"""The options of `apply` for one result, and which results can share a launch."""

from typing import Any, NamedTuple

from torch import Tensor

from rope_jit._patch import expressions
from rope_jit._patch.expressions import Cut, Expression, Facts, NotShownError, call
from rope_jit._patch.recognise import indices
from rope_jit._patch.recognise.rotations import LAYOUTS, Rotation
from rope_jit._patch.run.regions import Operand, Region
from rope_jit._patch.run.replay import Replay
from rope_jit._patch.run.stages import APART

_MOST_TENSORS = 4


class Job(NamedTuple):
    """One result of a launch."""

    region: Region
    facts: Facts
    layout: str  # Of its tensors, which are in the region's dimensions unless those are in none.
    orders: list[str | None]  # The values of `out_layout` that give its strides.
    options: dict[str, Any]  # Those of the rotation.
    kind: tuple[Any, ...]  # What else all results of a launch have in common.
    first_row: int

    @property
    def tokens(self) -> int:
        return self.region.shape[self.region.axes.index("s")]


def dims(layout: str, axes: str) -> list[int]:
    """Return the permutation that puts dimensions with these `axes` into the layout."""
    return [*[axes.index(letter) for letter in layout[:3]], 3]


def job_of(region: Region, facts: Facts) -> Job:
    """Give a region's free dimensions their letters, and find its options."""
    operands = region.operands
    if len(operands) > _MOST_TENSORS or (len(operands) > 1 and facts.kind is not Tensor):
        raise NotShownError(APART)
    axes, orders = _axes(region)
    own = expressions.memory_order(region.shape, [Replay()(operands[0].x).stride()])
    if len(operands) == 1 and expressions.lies_in(own, region.shape, region.strides):
        orders.insert(0, None)
    layout = axes + "d" if axes + "d" in LAYOUTS else "bshd"
    batch, tokens = (region.shape[axes.index(letter)] for letter in "bs")
    options, first_row = _tables(operands, tokens, layout)
    norms = [(each.norm.form[3:7], each.across_heads) for each in operands if each.norm]
    sides = {each.norm_after for each in operands if each.norm and each.rotation}
    if any(each != norms[0] for each in norms) or len(sides) > 1:
        raise NotShownError(APART)
    streams = [each.length for each in operands] if len(operands) > 1 else []
    kind = norms[:1], sides, batch, streams, facts.device, facts.kind
    return Job(region._replace(axes=axes), facts, layout, orders, options, kind, first_row)


def _axes(region: Region) -> tuple[str, list[str | None]]:
    """Return letters for all dimensions, and the layouts that then give the region's strides."""
    for axes in ("bsh", "bhs", "sbh", "shb", "hsb", "hbs"):
        orders: list[str | None] = [
            each
            for each in LAYOUTS
            if expressions.lies_in(dims(each, axes), region.shape, region.strides)
        ]
        if orders and all(own in (".", each) for own, each in zip(region.axes, axes, strict=True)):
            return axes, orders
    raise NotShownError(APART)


def _tables(operands: list[Operand], tokens: int, layout: str) -> tuple[dict[str, Any], int]:
    """Return the options that rotate a region, and the row of its first token."""
    turned = [(each, each.rotation) for each in operands if each.rotation is not None]
    if not turned:
        return {}, 0
    forms = [stage.form for _, stage in turned if type(stage.form) is Rotation]
    tables = [stage.tables() for _, stage in turned]
    first, options = turned[0][0], dict(forms[0].options)
    begin, end = first.tokens[0], turned[-1][0].tokens[1]
    for (before, _), (operand, _), form, own in zip(
        turned, turned[1:], forms[1:], tables[1:], strict=False
    ):
        alike = (form.options, form.by_head, [*own]) == (
            forms[0].options,
            forms[0].by_head,
            [*tables[0]],
        )
        if (
            not alike
            or operand.tokens[0] != before.tokens[1]
            or operand.rotary_offset != first.rotary_offset
        ):
            raise NotShownError(APART)
    is_whole = begin == 0 and end == tokens
    on_grid, moves = "grid" in tables[0], options.get("pairing") == "interleaved_to_half"
    if (on_grid and (len(operands) > 1 or first.first_row != 0)) or (
        (on_grid or moves) and not is_whole
    ):
        raise NotShownError(APART)

    found, row = tables[0], first.first_row
    in_step = all(each.first_row - each.tokens[0] == row - begin for each, _ in turned)
    if not (in_step and all(each == found for each in tables)):
        found = {
            name: _joined([own[name] for own in tables], [o for o, _ in turned], name)
            for name in found
        }
        row = 0
    if forms[0].by_head:
        extra = {name: [4, 5] if name == "matrices" else [] for name in found}
        found = {
            name: indices.permuted(x, dims(layout, "bsh") + extra[name])
            for name, x in found.items()
        }
    if not is_whole:
        options |= {"token_range": (begin, end), "token_offset": 0} | (
            {} if row == 0 else {"offset": row}
        )
    return options | found, row


def _joined(tables: list[Expression], operands: list[Operand], name: str) -> Expression:
    """Return one table for streams that have one each. It is small beside q and k."""
    parts, shapes = [], []
    for table, operand in zip(tables, operands, strict=True):
        x = Replay()(table)
        dim = int(x.dim() > (4 if name == "matrices" else 2))
        shapes.append((x.dtype, x.shape[:dim], x.shape[dim + 1 :]))
        rows = Cut(operand.first_row, operand.first_row + operand.tokens[1] - operand.tokens[0])
        whole = rows.start == 0 and rows.stop == x.shape[dim]
        parts.append(table if whole else call("index", table, (*[Cut()] * dim, rows)))
    if any(each != shapes[0] for each in shapes):
        raise NotShownError(APART)
    return call("join", tuple(parts), dim)


def can_join(launch: list[Job], job: Job) -> bool:
    """Tell whether a launch of some jobs can do one more."""
    first, streams = launch[0], len(job.region.operands)
    if (job.layout, job.options, job.kind) != (first.layout, first.options, first.kind):
        return False
    has_room = (len(launch) + 1) * streams <= _MOST_TENSORS
    has_order = any(all(each in other.orders for other in launch) for each in job.orders)
    # Plain rotations may each have their own length and their own first row.
    is_plain = streams == 1 and job.facts.kind is Tensor and "rotary_dim" in job.options
    if is_plain and "token_offset" not in job.options:
        return has_room and has_order
    return has_room and has_order and (job.tokens, job.first_row) == (first.tokens, first.first_row)
