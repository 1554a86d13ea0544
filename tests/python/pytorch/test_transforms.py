"""Transforms and the gradients of tables, against the plain formula."""

import os

import pytest
import torch
from torch.autograd import forward_ad

import rope_jit
from rope_jit import apply
from rope_jit._formula import rotation
from rope_jit._torch import operators
from rope_jit.compat import ixformer
from support.oracle import rotate_channels
from support.random_calls import FP8, changes, random_call

SEEDS = range(int(os.environ.get("ROPE_JIT_TEST_SEEDS", "60")))

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_formula_computes_what_the_engine_does(seed):
    valid = random_call(seed)
    for call in (valid, *(valid.with_option(*change) for change in changes(valid).items())):
        tensors, options = tuple(x.clone() for x in call.tensors), call.options
        try:
            expected = operators.call_operator(tuple(x.clone() for x in tensors), options)
        except (ValueError, TypeError):
            assert call is not valid
            continue
        if options.get("slots") is None and expected[0].dtype != FP8:
            actual = rotation.evaluate(tensors, expected, options)
            torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-2, atol=1e-4)


def ours(x, weight, frequencies):
    return apply(x, frequencies=frequencies, offset=2, norm="per_head", norm_weight=weight)


def plain(x, weight, frequencies):
    angles = torch.arange(2, 2 + x.size(1), device=x.device)[:, None, None] * frequencies
    u, v = torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6).chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([u * cos - v * sin, v * cos + u * sin], -1)


def loss(function):
    return lambda *arguments: function(*arguments).sin().sum()


def dual(function, *arguments):
    with forward_ad.dual_level():
        output = function(*(forward_ad.make_dual(x, x.cos()) for x in arguments))
        return forward_ad.unpack_dual(output).tangent


def batched_gradients(function, x, weight, frequencies):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    gradients = torch.stack([x.detach(), x.detach().cos()])
    y = function(x, weight, frequencies)
    return torch.autograd.grad(y, (x, weight), gradients, is_grads_batched=True)


def mapped_backward(function, x, weight, frequencies):
    x = x.clone().requires_grad_()
    y = function(x, weight, frequencies)
    return torch.vmap(lambda g: torch.autograd.grad(y, x, g))(torch.stack([y, -x]).detach())


def recorded(function, *arguments):
    leaves = [x.clone().requires_grad_() for x in arguments]
    return torch.autograd.grad(loss(function)(*leaves), leaves)


TRANSFORMS = {
    "vmap": lambda f, x, w, t: torch.vmap(f, (0, None, None))(torch.stack([x, 2 + x]), w, t),
    "vmap of a table": lambda f, x, w, t: torch.vmap(f, (None, None, 0))(x, w, t.expand(3, -1)),
    "grad": lambda f, *a: torch.func.grad(loss(f), (0, 1, 2))(*a),
    "jvp": lambda f, *a: torch.func.jvp(f, a, tuple(x.cos() for x in a)),
    "hessian": lambda f, *a: torch.func.hessian(loss(f), 2)(*a),
    "per-sample": lambda f, x, w, t: torch.vmap(torch.func.grad(loss(f), 1), (0, None, None))(
        x[:, None], w, t
    ),
    "dual": dual,
    "batched gradients": batched_gradients,
    "mapped backward": mapped_backward,
    "learned frequencies": recorded,
}


def arguments(device):
    return torch.randn(2, 3, 2, 8).to(device), torch.rand(8).to(device), torch.rand(4).to(device)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_agrees_with_the_plain_formula(name, device):
    given = arguments(device)
    assert_same(TRANSFORMS[name](ours, *given), TRANSFORMS[name](plain, *given))


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp", "per-sample"])
def test_transforms_compile(name):
    given = arguments("cpu")
    torch.compiler.reset()
    compiled = torch.compile(TRANSFORMS[name], fullgraph=True, backend="aot_eager")
    assert_same(compiled(ours, *given), TRANSFORMS[name](plain, *given))


def test_a_compiled_call_gives_a_table_its_gradient():
    given = arguments("cpu")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(recorded(compiled, *given), recorded(plain, *given))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", ["angles", "cos", "table", "matrices"])
def test_each_kind_of_table_gets_its_gradient(kind, inplace, device):
    x, ids = torch.randn(2, 3, 2, 8, device=device), torch.tensor([4, 0, 4], device=device)

    def by_table(angles):
        cos, sin = angles.cos(), angles.sin()
        tables = {
            "angles": {"angles": angles},
            "cos": {"cos": cos, "sin": sin},
            "table": {"table": torch.complex(cos, sin)},
            "matrices": {"matrices": torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))},
        }
        return apply(x.clone(), **tables[kind], positions=ids, inplace=inplace)

    def by_hand(angles):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(angles**0, angles)[ids, None]
        return torch.cat([pairs.real, pairs.imag], -1)

    angles = torch.randn(5, 4, device=device)
    assert_same(recorded(by_table, angles), recorded(by_hand, angles))


def test_a_rope_and_a_drop_in_work_under_transforms():
    x, rope = torch.randn(3, 1, 4, 2, 8), rope_jit.Rope(8)
    assert_same(torch.vmap(rope)(x), torch.stack([rope(each) for each in x]))
    mixed, angles = torch.randn(8, 2, 2, 3, 8), torch.randn(8, 1, 1, 8)
    assert_same(
        recorded(lambda a: ixformer.fused_apply_split_rotary_pos_emb(mixed, a)[0], angles),
        recorded(lambda a: rotate_channels(mixed[:, :, :, 0], a.cos(), a.sin()), angles),
    )


def test_wrong_calls_are_refused_under_transforms_too():
    x = torch.randn(3, 1, 4, 2, 8)
    with pytest.raises(ValueError, match="has 3 rows"):
        torch.vmap(lambda t: apply(t, angles=torch.ones(3, 4)))(x)
    with pytest.raises(ValueError, match="rotary_dim"):
        torch.vmap(lambda t: apply(t, angles=torch.ones(4, 4), rotary_dim=6))(x)
    with pytest.raises(ValueError, match="FP8"):
        torch.vmap(lambda t: apply(t, angles=torch.ones(4, 4), out_dtype=FP8))(x)
