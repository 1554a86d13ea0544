"""On seeded random calls: no option is dropped, and every mode gives the same answer.

ROPE_JIT_TEST_SEEDS sets how many calls are drawn.
"""

import os
import random
from typing import NamedTuple

import pytest
import torch

from rope_jit import apply
from rope_jit._call.options import Options, map_values
from support import ROOT
from support.random_calls import FP8, changes, random_call

SEEDS = range(int(os.environ.get("ROPE_JIT_TEST_SEEDS", "60")))
MANUAL = " ".join((ROOT / "docs/reference/apply.md").read_text().split())

# For each option that may have no effect: when, and where the manual says so.
ONE_AXIS = (lambda given: "split" not in given, "`split` and `round_robin` change nothing")
NO_RESULT = (lambda given: True, "`check_columns` and `dependent_launch` change no result")
NO_EFFECT = {
    "rounding": (
        lambda given: "out" in given or "out_dtype" in given or given["dtype"] is torch.float32,
        "`rounding` may not show in fp32, or in an output",
    ),
    "split": ONE_AXIS,
    "round_robin": ONE_AXIS,
    "fused": (lambda given: "rotate" not in given, "`fused` changes nothing"),
    "check_columns": NO_RESULT,
    "dependent_launch": NO_RESULT,
}

# What a wrong type or a slip of the hand can put into any option.
MISTAKES = ["False", -1, 2.5, (), (1, 2, 3, 4, 5), torch.ones(3), torch.float64, {}]


class Outcome(NamedTuple):
    """The outputs, then all that the call was given; or the error."""

    tensors: list
    error: Exception | None
    gradients: tuple = ()

    def same_tensors(self, other):
        def facts(x):
            return x.dtype, x.shape, x.stride(), x.float().tolist()

        return list(map(facts, self.tensors)) == list(map(facts, other.tensors))


def run(call, function=apply, recorded=False):
    leaves = [x.clone().requires_grad_(recorded) for x in call.tensors]
    tensors = [x.clone() for x in leaves]
    options = map_values(call.options, lambda v: v.clone() if torch.is_tensor(v) else v)
    out = options.get("out")
    given = tensors + [y for y in (out if isinstance(out, list) else ()) if torch.is_tensor(y)]
    try:
        result = function(*tensors, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        return Outcome(given, error)
    outputs = list(result) if isinstance(result, tuple) else [result]
    gradients = ()
    if recorded:
        gradients = torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs])
    return Outcome(outputs + given, None, gradients)


def compiled(fullgraph):
    torch.compiler.reset()
    return torch.compile(lambda *x, **o: apply(*x, **o), fullgraph=fullgraph, backend="aot_eager")


def observed(*tensors, **options):
    with torch.device("cpu"):
        return apply(*tensors, **options)


def has_gradient(call):
    back = call.options.get("write_back")
    if isinstance(back, (int, float)) and back:
        return False
    return call.options.get("slots") is None and call.options.get("out_dtype") is not FP8


def assert_agree(eager, other, call):
    assert (other.error is None) == (eager.error is None), (eager.error, other.error, call.options)
    assert other.same_tensors(eager), call.options


def wrong_and_changed_calls(call, draw):
    yield from (call.with_option(name, value) for name, value in changes(call).items())
    yield from (call.with_option(name, draw.choice(MISTAKES)) for name in Options.__annotations__)
    yield call.with_option("interleave", None)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_option_changes_the_result_or_is_refused(seed):
    call = random_call(seed)
    before = run(call)
    assert before.error is None
    assert changes(call).keys() == Options.__annotations__.keys()
    for name, value in changes(call).items():
        after = run(call.with_option(name, value))
        if after.error or not after.same_tensors(before):
            continue
        assert name in NO_EFFECT, (name, call.options)
        applies, words = NO_EFFECT[name]
        assert applies({**call.options, "dtype": call.tensors[0].dtype}), name
        assert words in MANUAL


@pytest.mark.parametrize("seed", SEEDS)
def test_recorded_and_observed_calls_agree_with_eager_ones(seed):
    valid = random_call(seed)
    for call in (valid, *wrong_and_changed_calls(valid, random.Random(seed))):
        eager = run(call)
        assert_agree(eager, run(call, observed), call)
        recorded = run(call, recorded=True)
        if has_gradient(call):
            assert_agree(eager, recorded, call)
        else:
            assert recorded.error is not None


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_compiled_calls_agree_with_eager_ones(seed):
    valid, draw = random_call(seed), random.Random(seed)
    assert_agree(run(valid), run(valid, compiled(fullgraph=True)), valid)
    if has_gradient(valid):
        eager, traced = (run(valid, f, recorded=True) for f in (apply, compiled(fullgraph=True)))
        assert_agree(eager, traced, valid)
        torch.testing.assert_close(traced.gradients, eager.gradients)
    for call in draw.sample(list(wrong_and_changed_calls(valid, draw)), 4):
        assert_agree(run(call), run(call, compiled(fullgraph=False)), call)
