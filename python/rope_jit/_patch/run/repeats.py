"""Eager programs, whose launches are prepared once they have run often enough.

A decode step is bound by the host. A prepared launch costs it no keywords, and none of PyTorch's
views: it reads q, k and the tables straight from the tensors of which they are views.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rope_jit import _hooks, _native
from rope_jit._call import streams
from rope_jit._patch.expressions import Call, Expression, NotShownError, Slot
from rope_jit._patch.run import programs
from rope_jit._patch.run.launches import Program
from rope_jit._patch.run.replay import Replay
from rope_jit._patch.run.sources import Source

# Preparing costs the host about as much as it saves in so many runs.
RUNS_BEFORE_PREPARING = 50


class Runner:
    """`run(None, sources)` gives the results of a program."""

    def __init__(self, program: Program) -> None:
        self.outcomes = dict.fromkeys(program.outcomes)
        self._program, self._function, self._runs = program, programs.function_of(program), 0
        self.run: Any = self._run_and_count

    def _run_and_count(self, given: None, sources: dict[int, Source]) -> Any:
        self._runs += 1
        if self._runs > RUNS_BEFORE_PREPARING and not is_compiling():
            self.run = self._function
            if not _needs_gradient(sources):
                self.run = programs.function_of(programs.planned(_prepared, self._program))
            return self.run(given, sources)
        return self._function(given, sources)


def _needs_gradient(sources: dict[int, Source]) -> bool:
    return torch.is_grad_enabled() and any(each[0].requires_grad for each in sources.values())


def _prepared(program: Program) -> Program:
    steps = [
        step._replace(prepared=_prepare(step.call)) if step.call.name == "launch" else step
        for step in program.steps
    ]
    return program._replace(steps=tuple(steps))


def _prepare(launch: Call) -> tuple[Any, ...]:
    """Return the function of a prepared launch and what to call it with, or else nothing."""
    replay = Replay()
    owners: list[Expression] = []

    def on_meta(value: Any) -> Any:
        if type(value) not in (Slot, Call):
            return tuple(map(on_meta, value)) if type(value) is tuple else value
        owners.extend([] if (owner := _owner(value, replay)) in owners else [owner])
        return replay(value).meta

    def prepare(tensors: Any, options: Any) -> Any:
        parts.append((tensors, _native.choose_outputs(tensors, options), options))
        return parts[0][1]

    parts: list[tuple[Any, Any, Any]] = []
    try:
        tensors = on_meta(launch.arguments)
        options = {name: on_meta(each) for name, each in launch.keywords}
        is_joined = "streams" in options
        outputs = streams.run(prepare, tensors, options) if is_joined else prepare(tensors, options)
        inputs = tuple(replay(each).meta for each in owners)
        describe = functools.partial(_hooks.describe_shape, {})
        return _native.prepare(*parts[0], inputs, outputs, describe).run, *owners
    except (NotShownError, ValueError):  # Such as for a tensor of more dimensions than ours have.
        return ()


def _owner(expression: Expression, replay: Replay) -> Expression:
    """Return the first tensor on the way to this one that has the same memory."""
    owner, memory, earlier = expression, replay(expression).memory, expression
    while type(earlier) is Call and type(earlier := earlier.arguments[0]) in (Slot, Call):
        if isinstance(x := replay(earlier), Tensor) and x.memory is memory:  # type: ignore[attr-defined]
            owner = earlier
    return owner
