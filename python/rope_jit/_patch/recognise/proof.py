"""What one call computes: norms, rotations, something else without effects, or what is unknown."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from rope_jit import _internals
from rope_jit._patch.expressions import Facts, NotShownError
from rope_jit._patch.recognise import norms, rotations
from rope_jit._patch.recognise.guards import Reads
from rope_jit._patch.recognise.norms import Norm
from rope_jit._patch.recognise.phantoms import Phantom
from rope_jit._patch.recognise.rotations import Rotation
from rope_jit._patch.recognise.sandbox import Sandbox

NORM, ROTATION, ANYTHING = "norm", "rotation", "anything"


class Question(NamedTuple):
    """What to look for in a call, and under which terms."""

    wanted: str
    exact: bool = False
    traced: bool = False  # By Dynamo.
    symbolic: bool = False  # Sizes may be.
    guessed: bool = False  # The arguments are made up.
    general: bool = False  # The verdict is for all sizes, with primes in their place.


class Verdict(NamedTuple):
    """It holds for every call in which the guard finds the same settings and the same facts."""

    reason: str  # Why the model keeps the call, or "".
    is_pure: bool = False
    results: tuple[tuple[Norm | Rotation, Facts], ...] = ()
    container: type | None = None  # Of several results.
    tells_sizes_apart: bool = True  # So one for all sizes does not hold where two are equal.


def prove(
    question: Question, callee: Any, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Reads, Verdict]:
    """Examine a call, without making it. A tensor among the arguments may be given as its facts."""
    sandbox = Sandbox(question.traced, question.guessed, question.exact, question.general)
    with _internals.unobserved(question.symbolic):
        try:
            result = sandbox.run(callee, given, named)
        except NotShownError as refusal:
            return sandbox.reads, Verdict(str(refusal))
        try:
            return sandbox.reads, _verdict(question, sandbox, result)
        except NotShownError as refusal:
            return sandbox.reads, Verdict(str(refusal), True)
        except Exception as error:  # Such as for a size that a compiled graph's data decide.
            return sandbox.reads, Verdict(f"its operators could not be read ({error!r})", True)


def _verdict(question: Question, sandbox: Sandbox, result: Any) -> Verdict:
    several = type(result) in (tuple, list) and question.wanted == ROTATION
    results = list(result) if several else [result]
    if question.wanted == ANYTHING or not all(type(each) is Phantom for each in results):
        raise NotShownError("its result is not a tensor, nor a tuple of tensors")
    memories = {each.memory for each in results if each.memory.slot is None}
    if not results or len(memories) != len(results):
        raise NotShownError("it returns a tensor that it was given, or one tensor twice")
    found: list[tuple[Norm | Rotation, Facts]] = []
    context, axes = rotations.Context(sandbox.grids, sandbox.numbers, question.exact), ""
    for each in results:
        if question.wanted == NORM:
            form: Norm | Rotation = norms.recognise(each)
        else:
            form = rotations.recognise(each, sandbox.inputs, context, axes)
            axes = form.axes
        found.append((form, _facts(each, sandbox, form)))
    container = type(result) if several else None
    return Verdict("", True, tuple(found), container, bool(sandbox.recorder.unequal_sizes))


def _facts(result: Phantom, sandbox: Sandbox, form: Norm | Rotation) -> Facts:
    slots = [sandbox.inputs[number].memory.slot for number in result.memory.inputs]
    used = [slot.facts for slot in slots if slot is not None]
    kinds = {Tensor if each.kind is Parameter else each.kind for each in used}
    if len(kinds) > 1 or (Tensor not in kinds and type(form) is Norm and form.by_head):
        raise NotShownError("it mixes DTensors with other tensors, or has weights for each head")
    grad = torch.is_grad_enabled() and any(each.requires_grad for each in used)
    return Facts(
        kinds.pop(), tuple(result.shape), result.stride(), result.dtype, result.device, grad
    )
