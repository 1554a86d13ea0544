"""From lazy tensors to a program: few launches, and PyTorch's operators for the rest."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rope_jit._patch import expressions
from rope_jit._patch.expressions import Call, Expression, NotShownError, Slot, call
from rope_jit._patch.recognise import indices, norms
from rope_jit._patch.recognise.norms import Norm
from rope_jit._patch.recognise.rotations import Rotation
from rope_jit._patch.report import Outcome
from rope_jit._patch.run import regions
from rope_jit._patch.run.jobs import Job, can_join, dims, job_of
from rope_jit._patch.run.regions import Operand
from rope_jit._patch.run.replay import Replay, facts_like
from rope_jit._patch.run.stages import Stage


class Step(NamedTuple):
    """A line of a program. It gives the slots of these numbers, which are negative."""

    results: tuple[int, ...]
    call: Call  # Named "launch", it has the tensors and the options of `apply`.
    prepared: tuple[Any, ...] = ()  # A function that may make the launch, and its arguments.


class Program(NamedTuple):
    """What computes some lazy tensors."""

    steps: tuple[Step, ...]
    results: tuple[Expression, ...]
    private: tuple[int, ...]  # The slots that our backward reads, although the model's would not.
    outcomes: tuple[Outcome, ...]


class _Planner:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.private: list[int] = []
        self.outcomes: list[Outcome] = []
        self._replay, self._numbers = Replay(), itertools.count(-1, -1)
        self._done: list[tuple[Expression, Expression]] = []

    def compute(self, wanted: Sequence[Expression]) -> list[Expression]:
        """Add the steps for these lazy tensors, and return how to get each from the slots."""
        jobs = [self._job(each) for each in wanted]
        apart = [at for at, job in enumerate(jobs) if job is None]
        parts = [part for at in apart for part in _lazy_parts(wanted[at])]
        new = [each for at, each in enumerate(parts) if each not in parts[:at]]
        new = [each for each in new if all(each != known for known, _ in self._done)]
        if new:
            self._done += zip(new, map(self._named, new, self.compute(new)), strict=True)
        found = [*wanted]
        for at in apart:
            found[at] = rest = self._with_parts(wanted[at])
            if isinstance(rest, Call) and rest.name == "stage":
                jobs[at] = self._job(rest)
                found[at] = rest if jobs[at] else self._norm_alone(rest)
        launches: list[dict[int, Job]] = []
        for at, job in [(at, job) for at, job in enumerate(jobs) if job is not None]:
            homes = [each for each in launches if can_join([*each.values()], job)]
            launches += [] if homes else [{}]
            (homes or launches[-1:])[0][at] = job
        for launch in launches:
            for at, result in zip(launch, self._launch([*launch.values()]), strict=True):
                found[at] = result
        return found

    def _named(self, lazy: Expression, value: Expression) -> Slot:
        slot = Slot(next(self._numbers), facts_like(self._replay(lazy), _first_slot(lazy).facts))
        self.steps.append(Step((slot.number,), call("index", (value,), 0)))
        return slot

    def _with_parts(self, lazy: Expression) -> Expression:
        """Return an expression with the computed tensors in the place of its lazy parts."""

        def replace(value: Any) -> Any:
            if type(value) is Call:
                return next(slot for known, slot in self._done if known == value)
            return tuple(map(replace, value)) if type(value) is tuple else value

        return lazy._replace(arguments=replace(lazy.arguments)) if isinstance(lazy, Call) else lazy

    def _norm_alone(self, stage: Call) -> Expression:
        """Launch a norm of any rank and order in memory, on its rows as they lie."""
        x, own, facts = stage.arguments
        order = expressions.memory_order(facts.shape[:-1], [facts.strides[:-1]])
        if own.form.by_head:
            order = [dim for dim in order if dim != len(order) - 1] + [len(order) - 1]
        order.append(len(order))
        shape = [facts.shape[dim] for dim in order]
        heads = shape[-2] if own.form.by_head else norms.heads_of(int(shape[-1]))
        width = shape[-1] if own.form.by_head else shape[-1] // heads
        rows = call("reshape", indices.permuted(x, order), (1, -1, heads, width))
        scope = "per_head" if own.form.by_head or heads == 1 else "across_heads"
        options = _norm_options([own], [x], scope, False, self.private)
        slot = Slot(next(self._numbers), facts)
        self.steps.append(
            Step(
                (slot.number,),
                call("launch", rows, **options, out_dtype=facts.dtype, out_layout="bshd"),
            )
        )
        self.outcomes.append(_alone(own))
        back = [order.index(dim) for dim in range(len(order))]
        return indices.permuted(call("view", slot, tuple(shape)), back)

    def _job(self, lazy: Expression) -> Job | None:
        stages = [each.arguments[1].form for each in _calls(lazy) if each.name == "stage"]
        result = self._replay(lazy)
        if not stages or (result.memory.base is not result and result.layout_.offset != 0):
            return None
        facts = facts_like(result, _first_slot(lazy).facts)
        widths = [form.head_dim for form in stages if type(form) is Rotation]
        width = int(result.shape[-1])
        flat = [each for each in widths if width % each == 0]
        for head_dim in dict.fromkeys([width, *flat, width // (norms.heads_of(width) or 1)]):
            try:
                if head_dim <= norms.WIDEST_HEAD and (result.dim() < 4 or head_dim == width):
                    return job_of(regions.region_of(result, head_dim), facts)
            except NotShownError:
                continue
        return None

    def _launch(self, jobs: list[Job]) -> list[Expression]:
        first, streams = jobs[0], len(jobs[0].region.operands)
        every = [(job, job.region.operands[at]) for at in range(streams) for job in jobs]
        operands = [operand for _, operand in every]
        options = {**first.options, "layout": first.layout}
        stages = [each.norm for each in operands]
        if any(stages):
            scope = "across_heads" if any(each.across_heads for each in operands) else "per_head"
            after = any(each.norm_after for each in operands)
            options |= _norm_options(
                stages, [each.slot for each in operands], scope, after, self.private
            )
        if first.options.get("rotary_dim"):
            offsets = [max(each.rotary_offset for each in job.region.operands) for job, _ in every]
            options |= _each("rotary_offset", offsets, 0)
        starts = [job.first_row for job in jobs]
        tokens = [job.tokens for job in jobs]
        if any(each != tokens[0] for each in tokens):
            options["token_offset"] = tuple(starts)
        elif "token_offset" not in options:
            options |= _each("token_offset", starts, 0)
        orders = [each for each in first.orders if all(each in job.orders for job in jobs)]
        options |= {} if orders[0] is None else {"out_layout": orders[0]}
        if any(operand.slot.facts.dtype != job.facts.dtype for job, operand in every):
            options["out_dtype"] = tuple(job.facts.dtype for job in jobs)
        options |= {"streams": streams} if streams > 1 else {}

        slots = [Slot(next(self._numbers), job.facts) for job in jobs]
        tensors = [
            indices.permuted(operand.x, dims(job.layout, job.region.axes)) for job, operand in every
        ]
        self.steps.append(
            Step(tuple(each.number for each in slots), call("launch", *tensors, **options))
        )
        self.outcomes += [found for job in jobs for found in _outcomes(job.region.operands)]
        return [_as_result(slot, job) for slot, job in zip(slots, jobs, strict=True)]


def _alone(norm: Stage) -> Outcome:
    assert type(norm.form) is Norm
    return Outcome(*norm.place[:2], None, norms.NAMES[norm.form.kind], "alone")


def _outcomes(operands: list[Operand]) -> list[Outcome]:
    """Return what to report of the operands of one result."""
    alone = [_alone(each.norm) for each in operands if each.norm]
    side = "after" if any(each.norm_after for each in operands) else "before"
    norm = (alone[0].norm, side) if alone else (None, None)
    turned = [each.rotation for each in operands if each.rotation]
    return [Outcome(*each.place[:2], None, *norm) for each in turned] or alone


def plan(wanted: tuple[Expression, ...]) -> Program:
    """Return the program for some lazy tensors, none of which is a view of another."""
    planner = _Planner()
    results = planner.compute(list(wanted))
    private = tuple(number for number in dict.fromkeys(planner.private) if number >= 0)
    return Program(tuple(planner.steps), tuple(results), private, tuple(planner.outcomes))


def _calls(value: Any) -> list[Call]:
    if type(value) is Call:
        return [value, *_calls(value.arguments)]
    return [found for each in value for found in _calls(each)] if type(value) is tuple else []


def _lazy_parts(lazy: Any, top: bool = True) -> list[Call]:
    if type(lazy) is Call:
        return _lazy_parts(lazy.arguments, False) if top else [lazy]
    return (
        [part for each in lazy for part in _lazy_parts(each, False)] if type(lazy) is tuple else []
    )


def _first_slot(value: Any) -> Slot:
    return (
        value
        if type(value) is Slot
        else _first_slot(value.arguments[0] if type(value) is Call else value[0])
    )


def _each(name: str, values: list[Any], default: Any) -> dict[str, Any]:
    if any(each != values[0] for each in values):
        return {name: tuple(values)}
    return {} if values[0] == default else {name: values[0]}


def _as_result(slot: Slot, job: Job) -> Expression:
    x = indices.permuted(slot, dims(job.region.axes, job.layout))
    rank = len(job.facts.shape)
    x = x if rank == 4 else call("flatten", x, 2)
    return x if rank > 2 else call("index", x, 0)


def _norm_options(
    stages: list[Stage | None], inputs: list[Slot], scope: str, after: bool, private: list[int]
) -> dict[str, Any]:
    """Return the options for each tensor's norm, and add what a backward reads to `private`."""
    vectors: dict[str, list[Expression | None]] = {"norm_weight": [], "norm_bias": []}
    for stage, x in zip(stages, inputs, strict=True):
        form = stage and stage.form
        numbers = (form.weight, form.bias) if type(form) is Norm else (None, None)
        slots = [stage.inputs[n] if stage and n is not None else None for n in numbers]
        vectors["norm_weight"].append(
            form.constant if type(form) is Norm and form.constant else slots[0]
        )
        vectors["norm_bias"].append(slots[1])
        if stage is not None and type(form) is Norm and torch.is_grad_enabled():
            saved = [stage.inputs[number] for number in form.saved]
            private += [each.number for each in (x, *slots) if each and each not in saved]
    form = next(stage.form for stage in stages if stage)
    assert type(form) is Norm
    options: dict[str, Any] = {
        "norm": scope if all(stages) else tuple(each and scope for each in stages)
    }
    options |= {name: tuple(values) for name, values in vectors.items() if any(values)}
    more = {
        "norm_kind": form.kind != "rms" and form.kind,
        "norm_offset": form.offset,
        "norm_after": after,
    }
    return {
        **options,
        "norm_eps": form.eps,
        **{name: value for name, value in more.items() if value},
    }
