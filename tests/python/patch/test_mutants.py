"""A right rotation or norm that is changed in one random way computes the same, patched or not."""

import contextlib
import copy
import random

import pytest
import torch

import rope_jit
from rope_jit._patch.recognise import guesses
from rope_jit._patch.run import repeats
from support.models import calls
from support.small_models import imported, seeds
from support.versions import COMPILES_PATCHES

PROGRAM = """
import math, random, types
import torch

STATE = types.SimpleNamespace(count=0, factor=1.0, log=[], cache={{}})

def turn(x, table, ids):
    {turn[x]}
    {turn[ids]}
    rows = table[ids][:, None]
    {turn[rows]}
    {rotation}
    {turn[y]}
    return y

class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 4, 8))

    def forward(self, x):
        weight, eps = self.weight, 0.01
        {norm[x]}
        {norm[weight]}
        {norm[eps]}
        y = {formula}
        {norm[y]}
        return y

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other = Norm(), Norm()

    def forward(self, given, table, ids):
        x, k = (given * 2).chunk(2, -1)
        {before}
        {layer[x]}
        {layer[y]}
        {after}
        return y, k, x
"""
ROTATIONS = [
    "a, b = x.chunk(2, -1); c, s = rows[..., : a.size(-1), 0], rows[..., : a.size(-1), 1]; "
    "y = torch.cat([a * c - b * s, a * s + b * c], -1)",
    "c, s = rows[..., : x.shape[-1], 0], rows[..., : x.shape[-1], 1]; n = x.shape[-1] // 2; "
    "turned = torch.cat([-x[..., n:], x[..., :n]], -1); y = x * c + turned * s",
    "t = rows[..., : x.shape[-1], 0]; turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1); "
    "y = x * t.cos() + turned.flatten(-2) * t.sin()",
    "m = rows[..., : x.shape[-1], :].unflatten(-2, (-1, 2)); p = x.unflatten(-1, (-1, 1, 2)); "
    "y = (m[..., 0] * p[..., 0] + m[..., 1] * p[..., 1]).flatten(-2)",
]
FORMULAS = [
    "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight",
    "x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 + weight)",
    "torch.nn.functional.layer_norm(x, (8,), weight, None, eps)",
    "torch.nn.functional.normalize(x, dim=-1, eps=eps) * weight",
]
# What comes before and after the change in the layer: whole, in a window, of some tokens, joined.
LAYERS = [
    ("y = self.norm(x); k = self.other(k)", "y = turn(y, table, ids); k = turn(k, table, ids)"),
    ("y = turn(x, table, ids); k = turn(k, table, ids)", "y, k = self.norm(y), self.other(k)"),
    ("y = self.norm(x)", "y = torch.cat([turn(y[..., :4], table, ids), y[..., 4:]], -1)"),
    ("y = self.norm(x)", "y = torch.cat([y[:, :2], turn(y[:, 2:], table, ids[2:])], 1)"),
    (
        "y = turn(self.norm(x), table, ids)",
        "y = torch.cat([turn(self.other(k), table, ids + 1), y], 1)",
    ),
]
PLACES = {
    "turn": ("x", "ids", "rows", "y"),
    "norm": ("x", "weight", "eps", "y"),
    "layer": ("x", "y"),
}
# Batch, tokens and heads. Each threshold has calls on both sides, and the last repeats the first.
SHAPES = [(3, 7, 5), (3, 23, 5), (9, 6, 5), (3, 9, 11), (3, 7, 5)]
# Each new shape may compile again, so one crosses all thresholds.
FEW_SHAPES = [(3, 7, 5), (9, 23, 11), (3, 7, 5)]
SIZES = {
    "x.shape[0]": 4,
    "len(x)": 4,
    "x.size(1)": 12,
    "x.shape[-2]": 6,
    "x.numel()": 1000,
    "x.stride(0)": 1000,
    "x.shape[0] * x.shape[1]": 30,
    "int(x.shape[2] * 0.1)": 0,
}
# `v` is the variable, `size > limit` a threshold, and `change` a statement that changes `v`.
ANYWHERE = {
    "threshold": ["if {size} > {limit}: {change}", "if {size} <= {limit}: {change}"],
    "randomness": ["if random.random() < 0.4: {change}", "if torch.rand(()) < 0.4: {change}"],
    "state": [
        "STATE.count += 1",
        "STATE.log.append(x.dim())",
        "if STATE.factor > 1: {change}",
        "if STATE.cache.setdefault('tokens', x.shape[1]) < 8: {change}",
    ],
    "assertion": [
        "assert {size} <= {limit}",
        "if {size} > {limit}: raise ValueError('too large')",
        "assert x.abs().max() < 7",
    ],
}
OF_NUMBERS = {
    "scalar": [
        *("{v} = {v} * 1.03", "{v} = {v} * 0.998", "{v} = {v} + 0.02", "{v} = {v} * 1"),
        *("{v} = {v} * STATE.factor", "{v} = {v} * max(1.0, math.log(x.shape[1] + 1, 12))"),
    ]
}
OF_TENSORS = {
    "clamp": ["{v} = {v}.clamp(max=2.5)", "{v} = torch.where({v}.abs() < 3, {v}, 0)"],
    "index": ["{v} = {v}.flip(0)", "{v} = {v}.roll(1, -1)", "{v} = {v}.roll(2, -1).roll(-2, -1)"],
    "randomness": ["{v} = torch.nn.functional.dropout({v}, 0.02)"],
}
OF_ACTIVATIONS = {
    "index": ["{v} = {v}.roll(1, 1)", "{v} = {v}.flip(2)", "{v} = {v}[:1].expand({v}.shape)"],
    "threshold": [
        "{v} = torch.cat([{v}[:, :12], -{v}[:, 12:]], 1)",
        "{v} = {v}.clone(); {v}[:, :, : int(x.shape[2] * 0.1)] = 0",
        "{v} = {v}.clone(); {v}[4:] = x[4:]",
    ],
}
OF_IDS = {
    "index": [
        *("ids = ids // 2", "ids = ids.clamp(max=12)", "ids = ids - 3", "ids = ids + 30"),
        *("ids = torch.where(ids < 12, ids, 12 + (ids - 12) // 4)", "ids = ids.flip(0)"),
    ]
}
# In the layer, they overwrite what a launch that is put off would read.
WRITES = {"state": ["{v}.mul_(-1)", "self.norm.weight.data.add_(0.5)", "table.mul_(0.5)"]}
ERRORS = AssertionError, ValueError, IndexError, RuntimeError


def mutant(seed):
    """Return a program's source, and its one change."""
    choose = random.Random(seed)
    part = choose.choice(["turn", "turn", "norm", "norm", "layer"])
    v = choose.choice(PLACES[part])
    groups = [ANYWHERE, OF_IDS if v == "ids" else OF_NUMBERS]
    groups += [OF_TENSORS] * (v not in ("ids", "eps")) + [OF_ACTIVATIONS] * (v in ("x", "y"))
    kinds = [kind for group in groups + [WRITES] * 3 * (part == "layer") for kind in group.values()]
    size, limit = choose.choice([*SIZES.items()])
    change = "ids = ids + 1" if v == "ids" else f"{v} = {v} * 1.5"
    line = choose.choice(choose.choice(kinds)).format(v=v, size=size, limit=limit, change=change)
    places = {name: dict.fromkeys(variables, "") for name, variables in PLACES.items()}
    places[part][v] = line
    before, after = choose.choice(LAYERS)
    parts = {"rotation": choose.choice(ROTATIONS), "formula": choose.choice(FORMULAS)}
    return PROGRAM.format(**places, **parts, before=before, after=after), f"in {part}: {line}"


def observed(program, layer, trains, is_eager):
    """Return what each call gives or raises, and all that it leaves behind."""
    found, shapes = [], SHAPES if is_eager else FEW_SHAPES
    vars(program.STATE).update(count=0, factor=1.0, log=[], cache={})
    for number, (batch, tokens, heads) in enumerate(shapes):
        torch.manual_seed(number), random.seed(number)
        program.STATE.factor = 1.25 if number == len(shapes) - 1 else 1.0
        x = torch.randn(batch, tokens, heads, 16, requires_grad=trains)
        table = torch.randn(40, 8, 2)
        try:
            with torch.set_grad_enabled(trains):
                results = layer(x, table, torch.arange(tokens))
            if trains:
                loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in results)
                sources = [x, *layer.parameters()]
                results += torch.autograd.grad(loss, sources, materialize_grads=True)
            found.append((results, table, torch.rand(()), random.random()))
        except ERRORS as error:
            if isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise
            found.append(is_eager and [isinstance(error, each) for each in ERRORS])
    return found, program.STATE.count, [*program.STATE.log]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("backend", "sample"), [(None, 100), ("aot_eager", 3), ("inductor", 0)])
def test_a_changed_function_keeps_its_results(backend, sample, tmp_path, monkeypatch):
    monkeypatch.setattr(guesses, "_MOST_GUESSES", 4)  # They take long, and only set the report.
    monkeypatch.setattr(repeats, "RUNS_BEFORE_PREPARING", 0)
    if not seeds(sample):
        pytest.skip("it is slow, and runs with ROPE_JIT_TEST_SEEDS")
    failures, launched = [], 0
    for seed in seeds(sample):
        text, change = mutant(seed)
        program = imported(tmp_path / f"mutant{seed}.py", text)
        # A write to what a backward reads is the model's own error.
        trains = seed % 2 == 0 and not any(each in change for each in ("mul_", "add_"))
        stock = program.Layer()
        patched = copy.deepcopy(stock)
        report, before = rope_jit.patch(patched), calls("cpu")
        settings = contextlib.nullcontext()
        if backend:
            torch.compiler.reset()
            patched = torch.compile(patched, backend=backend, dynamic=True)
            settings = torch._inductor.config.patch(fallback_random=True)
        try:
            with settings:
                ours = observed(program, patched, trains, not backend)
            launched += calls("cpu") > before
            expected = observed(program, stock, trains, not backend)
            torch.testing.assert_close(ours, expected, rtol=5e-4, atol=5e-4)
            assert "could not be read" not in repr(report), report
        except Exception as error:
            failures.append(f"seed {seed}, {change}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    if COMPILES_PATCHES or not backend:
        assert launched > len(seeds(sample)) / 2
