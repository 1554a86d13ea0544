"""Whatever else a model does around its rotation, it gets the same results when it is patched."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import rope_jit
from support.models import calls
from support.stand_ins import (
    HEAD_DIM,
    Calls,
    ScaleNorm,
    TextAttention,
    assert_same,
    attend,
    heads,
    results,
    swap,
    text_inputs,
    turn,
)
from support.versions import COMPILES_PATCHES


def check(module, inputs, run=results):
    """Compare the first call and those that take short cuts, and return the report."""
    expected = run(module, inputs)
    report = rope_jit.patch(module)
    for _ in range(3):
        assert_same(run(module, inputs), expected)
    return report


def inferred(module, inputs):
    with torch.no_grad():
        return module(*inputs)


class ChangesMode(TextAttention):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, x, cos, sin, way):
        q, k, v = self.split(x)
        q = self.first(q).transpose(0, 2)
        with self.mode():
            if way == "look":
                self.peak = q.abs().max()
            elif way == "copy":
                q = q.contiguous()
            elif way == "join":
                q = torch.cat([q[:1], q[1:]])
        return attend(turn(q.transpose(0, 2), cos, sin), k, v)


@pytest.mark.parametrize(
    ("mode", "way"),
    [(torch.inference_mode, "look"), *((torch.no_grad, way) for way in ("look", "copy", "join"))],
)
def test_each_step_keeps_its_gradient_mode(mode, way):
    module = ChangesMode(mode)
    assert "fused" in rope_jit.patch(copy.deepcopy(module)).replaced[""]
    check(module, (*text_inputs(), way))


class LeavesAutocast(TextAttention):
    def forward(self, x, cos, sin):
        with torch.autocast("cpu"):
            q = self.first(self.split(x)[0])
        return turn(q, cos, sin)


def test_a_norm_keeps_its_autocast_and_a_learned_table_its_gradient():
    module, (x, cos, sin) = LeavesAutocast(), text_inputs()
    inputs = x, cos.requires_grad_(), sin
    expected, report = module(*inputs), rope_jit.patch(module)
    torch.testing.assert_close(module(*inputs), expected, rtol=0.02, atol=0.05)
    assert "a table needs a gradient" in report.left[""]


class Widens(nn.Module):
    """Autograd keeps only its copy of the input."""

    def forward(self, x):
        wide = x.double()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).float()


def turn_widened(x, cos, sin):
    return (x * cos.double() + swap(x) * sin.double()).float()


class Overwrites(TextAttention):
    def __init__(self, way):
        super().__init__()
        self.way, self.first = way, Widens()

    def forward(self, x, cos, sin):
        raw, cos = self.split(x)[0].clone(), cos.clone()
        if self.way == "input of a norm after":
            q = turn_widened(raw, cos, sin)
            q = self.first(q)
        else:
            q = self.first(raw)
            if self.way == "input before the rotation":
                clear(raw)
            q = turn_widened(q, cos, sin)
        clear(cos if self.way == "table" else raw)
        return q


def clear(x):
    x *= 0


def checkpointed(module, inputs, **options):
    run = functools.partial(checkpoint, module, use_reentrant=False, **options)
    run.parameters = module.parameters
    return results(run, inputs)


@pytest.mark.parametrize("way", ["input", "input of a norm after", "table"])
def test_what_the_backward_reads_may_be_overwritten(way):
    assert "fused" in check(Overwrites(way), text_inputs()).replaced[""]


def test_a_checkpoint_can_repeat_a_first_call_that_overwrites():
    report = check(Overwrites("input before the rotation"), text_inputs(), checkpointed)
    assert "fused" in report.replaced[""]


def test_a_table_may_come_from_inference_mode_at_any_call():
    module, (x, cos, sin) = Overwrites("input"), text_inputs()
    expected = results(module, (x, cos, sin))
    check(module, (x, cos, sin))
    with torch.inference_mode():
        sin = sin.clone()
    assert_same(results(module, (x, cos, sin)), expected)


class Clones(TextAttention):
    def forward(self, *inputs):
        return super().forward(*inputs).clone().sin()


def test_a_selective_checkpoint_does_not_see_the_first_calls_copies():
    saves = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.clone.default])
    report = check(Clones(), text_inputs(), functools.partial(checkpointed, context_fn=saves))
    assert "fused" in report.replaced[""]


class OverwritesLater(TextAttention):
    def forward(self, x, cos, sin, overwrite):
        raw = self.split(x)[0]
        q = self.first(raw)
        if overwrite:
            clear(raw)
        return turn(q, cos, sin)


def test_an_input_that_only_a_later_call_overwrites_is_read_in_time():
    module, inputs = OverwritesLater(), text_inputs()
    expected = inferred(module, (*inputs, True))
    check(module, (*inputs, False), inferred)
    assert_same(inferred(module, (*inputs, True)), expected)


def pairs_turned(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def by_ids(x, cos, sin, ids):
    return pairs_turned(x, cos[ids][:, :, None], sin[ids][:, :, None])


def by_capped_ids(x, cos, sin, ids):
    a, b = x.chunk(2, -1)
    cos, sin = (table[ids.clamp(max=cos.size(0) - 1)][:, :, None] for table in (cos, sin))
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def but_masked(x, cos, sin, skip):
    a, b = x.chunk(2, -1)
    return torch.where(skip, x, torch.cat([a * cos - b * sin, a * sin + b * cos], -1))


def without_nan(x, cos, sin, unused):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).nan_to_num()


def within_fp16(x, cos, sin, unused):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).clamp(-65504, 65504)


def narrow_to_infer(x, cos, sin, unused):
    a, b = x.chunk(2, -1)
    y = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return y if torch.is_grad_enabled() else y.half()


def with_a_hook(x, cos, sin):
    a, b = x.chunk(2, -1)
    y = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient.clamp(-50, 50))
    return y


@pytest.mark.parametrize(("function", "first"), [(by_ids, -2), (by_capped_ids, 6)])
def test_ids_beyond_the_table_mean_what_they_do_to_the_model(function, first):
    ids = torch.arange(first, first + 7).expand(2, 7)
    inputs = torch.randn(2, 7, 3, 12), *torch.randn(2, 9, 6), ids
    assert check(Calls(function), inputs, inferred).replaced


@pytest.mark.parametrize("function", [but_masked, without_nan, within_fp16, narrow_to_infer])
def test_a_function_that_differs_only_in_rare_cases_keeps_them(function):
    x, skip = torch.randn(2, 7, 3, 12), torch.arange(7).view(7, 1, 1) == 2
    x[0, 0, 0, 0], x[0, 1] = torch.nan, 1e6
    module, inputs = Calls(function), (x, *torch.randn(2, 7, 1, 6), skip)
    report = check(module, inputs, lambda *call: inferred(*call).nan_to_num(7))
    assert bool(report.left) == (function is not narrow_to_infer)


def test_a_hook_that_the_rotary_function_sets_runs():
    def gradient(module, inputs):
        return torch.autograd.grad(1000 * module(*inputs).sum(), inputs[0])

    x = torch.randn(2, 7, 3, 12, requires_grad=True)
    check(Calls(with_a_hook), (x, *torch.randn(2, 7, 1, 6)), gradient)


class HidesNan(ScaleNorm):
    def forward(self, x):
        return super().forward(x).nan_to_num()


def test_a_norm_that_hides_an_overflow_runs_by_itself():
    module, (x, cos, sin) = TextAttention(), text_inputs()
    module.first, module.second = HidesNan(HEAD_DIM), HidesNan(HEAD_DIM)
    assert "fused" not in check(module, (x, cos, sin)).replaced[""]


def by_matrices(x, matrices):
    return (matrices @ x.unflatten(-1, (-1, 2, 1))).flatten(-3)


def test_a_product_that_autocast_narrows_keeps_its_dtype():
    module, inputs = Calls(by_matrices), (torch.randn(2, 7, 3, 12), torch.randn(1, 7, 1, 6, 2, 2))
    mixed = torch.autocast("cpu")(inferred)
    expected = mixed(module, inputs)
    report = check(module, inputs, inferred)
    assert report.replaced
    torch.testing.assert_close(mixed(module, inputs), expected, rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    "order", [(0, 2, 3, 1), (2, 0, 1, 3)], ids=["channels-first", "heads-first"]
)
def test_a_result_lies_in_memory_as_the_models_does(order):
    x = torch.empty_permuted((2, 7, 3, 12), order).normal_()
    module = Calls(lambda x, cos, sin: x * cos + swap(x) * sin)
    check(module, (x, *torch.randn(2, 7, 1, 12)), lambda *call: inferred(*call).stride())


class Locks(TextAttention):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "lock"}

    def __setstate__(self, state):
        super().__setstate__({**state, "lock": threading.Lock()})


class Reduces(Locks):
    def __reduce__(self):
        return type(self), (), self.state_dict()

    def __setstate__(self, state):
        self.load_state_dict(state)


class CopiesItself(Locks):
    def __deepcopy__(self, memo):
        copied = copy.copy(self)
        copied.lock = self.lock
        return copied


@pytest.mark.parametrize("cls", [Locks, Reduces, CopiesItself])
def test_a_class_is_copied_in_its_own_way(cls):
    module, inputs = cls(), text_inputs()
    expected = module(*inputs)
    rope_jit.patch(module)
    copied, loaded = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    assert (copied.lock is module.lock) == (cls is CopiesItself)
    assert type(loaded) is cls
    assert not loaded.lock.locked()
    assert_same([copied(*inputs), loaded(*inputs)], [expected] * 2)


def test_a_registry_of_subclasses_does_not_hear_of_the_patch():
    class Registered(TextAttention):
        def __init_subclass__(cls, name):
            registry[name] = cls

    registry = {}

    class Own(Registered, name="own"):
        pass

    assert check(Own(), text_inputs()).replaced
    assert registry == {"own": Own}


def test_a_parametrization_can_be_removed():
    module = TextAttention()
    module.gate = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(module, "gate", nn.Tanh())
    assert "parametrized" in check(module, text_inputs()).left[""]
    parametrize.remove_parametrizations(module, "gate")
    assert type(module) is TextAttention


def test_code_without_a_source_is_left():
    scope = {"apply_rotary": turn}
    exec("def forward(self, x, cos, sin): return apply_rotary(x, cos, sin)", scope)
    module = type("Unread", (nn.Module,), {"forward": scope["forward"]})()
    assert "its source is not available" in check(module, heads(), inferred).left[""]


class ReturnsAFunction(nn.Module):
    def forward(self, x, cos, sin):
        return lambda: turn(x, cos, sin)


def test_an_inner_function_may_run_later_on_another_thread():
    module, inputs, found = ReturnsAFunction(), heads(), []
    rope_jit.patch(module)
    later, before = module(*inputs), calls("cpu")
    thread = threading.Thread(target=lambda: found.append(later()))
    thread.start()
    thread.join()
    assert_same((found, calls("cpu")), ([turn(*inputs)], before + 1))


class Turns(torch.autograd.Function):
    @staticmethod
    def forward(context, x, cos, sin):
        return turn(x, cos, sin)


class InFunction(nn.Module):
    def forward(self, x, cos, sin):
        return Turns.apply(x, cos, sin)


class InMap(nn.Module):
    def forward(self, tensors, cos, sin):
        return map(functools.partial(turn, cos=cos, sin=sin), tensors)


class WithOwnTables(nn.Module):
    def forward(self, x):
        (a, b), cos, sin = x.chunk(2, -1), self.cos, self.sin
        self.calls += 1
        return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], -1)


@pytest.mark.parametrize("cls", [InFunction, InMap, WithOwnTables])
def test_a_rotation_out_of_reach_is_reported_as_left(cls):
    assert cls.__name__ in rope_jit.patch(cls()).left[""]


@pytest.mark.skipif(not COMPILES_PATCHES, reason="a compiled layer runs its own code")
def test_a_layer_that_is_compiled_beside_an_eager_one_stays_in_the_report():
    layers, inputs = nn.ModuleList([TextAttention(), TextAttention()]), text_inputs()
    report = rope_jit.patch(layers)
    layers[1].compile(backend="eager")
    before = calls("cpu")
    for layer in layers:
        layer(*inputs)
    assert (calls("cpu"), list(report.replaced), report.left) == (before + 2, ["0", "1"], {})


def test_a_proof_does_not_compile_a_compiled_function():
    graphs = []
    function = torch.compile(by_ids, backend=lambda graph, _: graphs.append(graph) or graph)
    inputs = torch.randn(2, 7, 3, 12), *torch.randn(2, 9, 6), torch.arange(7).expand(2, 7)
    module = Calls(function)
    report = rope_jit.patch(module)
    assert_same(module(*inputs), by_ids(*inputs))
    assert report.replaced
    assert not graphs


@pytest.mark.parametrize("pattern", ["b s (h d) -> b h s d", "b s (d h) -> b h s d"])
def test_heads_may_be_split_by_einops(pattern):
    einops = pytest.importorskip("einops")

    class Rearranges(TextAttention):
        def __init__(self):
            super().__init__()
            self.first, self.pattern = ScaleNorm(3 * 2 * HEAD_DIM), pattern

        def forward(self, x, cos, sin):
            q = einops.rearrange(self.first(self.project(x)), self.pattern, d=HEAD_DIM)
            return turn(q, cos.transpose(0, 1), sin.transpose(0, 1))

    report = check(Rearranges(), text_inputs())
    assert ("fused" in report.replaced.get("", "")) == ("(h d)" in pattern)
