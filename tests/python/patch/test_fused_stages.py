"""`patch` puts each kind of norm and channel order into the launch, and nothing unlike them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rope_jit
from support.models import calls
from support.stand_ins import (
    HEAD_DIM,
    HEADS,
    ScaleNorm,
    TextAttention,
    assert_same,
    attend,
    results,
    swap,
    text_inputs,
)
from support.versions import when_compiled


def check(module, inputs, device, launches):
    """Compare outputs, gradients and the count of launches, and return the report."""
    module, inputs = module.to(device), [x.to(device) for x in inputs]
    expected = results(module, inputs)
    report = rope_jit.patch(module)
    assert_same(results(module, inputs), expected)
    for _ in range(3):  # A repeated call takes a short cut.
        before = calls(device)
        with torch.no_grad():
            assert_same(module(*inputs), expected[0])
        assert calls(device) - before == launches
    return report


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.ones(HEADS, HEAD_DIM)) for _ in range(2))

    def forward(self, x):
        return functional.layer_norm(x, x.shape[-1:]) * self.weight + self.bias


class UnitNorm(nn.Module):
    def forward(self, x):
        return functional.normalize(x, dim=-1)


NORMS = {
    "layer": (lambda: nn.LayerNorm(HEAD_DIM), "LayerNorm"),
    "no-bias": (lambda: nn.LayerNorm(HEAD_DIM, bias=False), "LayerNorm"),
    "plain-layer": (lambda: nn.LayerNorm(HEAD_DIM, elementwise_affine=False), "LayerNorm"),
    "per-head": (HeadNorm, "LayerNorm"),
    "l2": (UnitNorm, "L2 norm"),
    "weightless": (lambda: nn.RMSNorm(HEAD_DIM, 1e-6, elementwise_affine=False), "RMSNorm"),
    "rms": (lambda: ScaleNorm(HEAD_DIM), "RMSNorm"),
}


def with_norms(module, first, second=None):
    module.first, module.second = NORMS[first][0](), NORMS[second or first][0]()
    for vector in (*module.first.parameters(), *module.second.parameters()):
        nn.init.uniform_(vector, 0.5, 1.5)
    return module


class NormFirst(TextAttention):
    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q, k = self.first(q), self.second(k)
        q = self.turn(q, cos, sin)
        k = self.turn(k, cos, sin)
        return attend(q, k, v)


class NormLast(TextAttention):
    normed = True

    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q = self.turn(q, cos, sin)
        k = self.turn(k, cos, sin)
        if self.normed:
            q = self.first(q)
            k = self.second(k)
        return attend(q, k, v)


@pytest.mark.parametrize("order", [NormFirst, NormLast])
@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_is_fused_on_either_side(norm, order, device):
    report = check(with_norms(order(), norm), text_inputs(), device, 1)
    parts = NORMS[norm][1], f"turn of {order.__name__}"
    assert (
        report.replaced[""] == " and ".join(parts[:: 1 if order is NormFirst else -1]) + ", fused"
    )
    assert not report.left


@pytest.mark.parametrize("order", [NormFirst, NormLast])
@pytest.mark.parametrize("second", ["rms", "per-head"])
def test_unlike_norms_do_not_share_a_launch(second, order, device):
    check(with_norms(order(), "layer", second), text_inputs(), device, 2)


def test_a_norm_after_the_rotation_obeys_its_switch_and_its_hook():
    module, inputs, seen = with_norms(NormLast(), "layer"), text_inputs(), []
    normed = module(*inputs)
    module.normed = False
    plain = module(*inputs)
    report = rope_jit.patch(module)
    assert_same(module(*inputs), plain)
    module.normed = True
    assert_same(module(*inputs), normed)
    assert "fused" in report.replaced[""]
    module.second.register_forward_hook(lambda *call: seen.append(type(call[2])))
    assert_same(module(*inputs), normed)
    assert seen == [torch.Tensor]
    assert "fused" not in report.replaced[""]
    assert "it has a hook" in report.left[""]


def test_a_single_token_is_fused_too():
    x, cos, sin = text_inputs()
    report = check(with_norms(NormFirst(), "layer"), (x[:, :1], cos[:1], sin[:1]), "cpu", 1)
    assert report.replaced[""] == "LayerNorm and turn of NormFirst, fused"


class Unbiased(nn.Module):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


class AddsEpsilon(nn.Module):
    def forward(self, x):
        return x / (x.norm(dim=-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("order", [NormFirst, NormLast])
@pytest.mark.parametrize("norm", [Unbiased, AddsEpsilon, lambda: nn.LayerNorm((HEADS, HEAD_DIM))])
def test_a_norm_that_only_resembles_ours_runs_by_itself(norm, order):
    module = order()
    module.first, module.second = norm(), norm()
    assert "fused" not in check(module, text_inputs(), "cpu", 1).replaced[""]


class BySection(NormFirst):
    @staticmethod
    def turn(x, cos, sin):
        return x * cos + torch.cat([swap(x[..., :4]), swap(x[..., 4:])], -1) * sin


class Deinterleaves(NormFirst):
    @staticmethod
    def turn(x, cos, sin):
        x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return x * cos + swap(x) * sin


@pytest.mark.parametrize("cls", [BySection, Deinterleaves])
def test_each_channel_order_is_fused(cls, device):
    assert "fused" in check(with_norms(cls(), "layer"), text_inputs(), device, 1).replaced[""]


def turn_unequal(q, k, cos, sin):
    """A wide q of the last tokens, whose last channels turn, beside one narrow head of k."""
    rows, width = q.shape[1], cos.shape[-1]
    tail = q[..., -width:] * cos[-rows:] + swap(q[..., -width:]) * sin[-rows:]
    return torch.cat([q[..., :-width], tail], -1), k * cos + swap(k) * sin


class Unequal(TextAttention):
    def forward(self, x, cos, sin):
        q, k, _ = self.split(x)
        q, k = turn_unequal(q[:, 2:], k[:, :, :1, :8], cos[..., :8], sin[..., :8])
        return torch.cat([q.flatten(), k.flatten()])


def test_tensors_of_different_sizes_share_a_launch(device):
    assert not check(Unequal(), text_inputs(), device, 1).left


class Functions(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.add(getattr(function, "__name__", ""))
        return function(*arguments, **keywords or {})


class SomeTokens(TextAttention):
    def __init__(self, way):
        super().__init__()
        self.way, self.text = way, 2

    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q, n = self.first(q), self.text
        cos, sin = cos[n:], sin[n:]
        if self.way == "write":
            q[:, n:] = self.turn(q[:, n:], cos, sin)
        elif self.way == "write in front":
            q[:, :-n, ...] = self.turn(q[:, :-n, ...], cos, sin)
        elif self.way == "join":
            q = torch.cat([q[:, :n], self.turn(q[:, n:], cos, sin)], dim=1)
        elif self.way == "join in front":
            q = torch.cat((self.turn(q[:, :-n], cos, sin), q[:, -n:]), -3)
        elif self.way == "write inside":
            q[:, 1:-1] = self.turn(q[:, 1:-1], cos, sin)
        elif self.way == "write under a view":
            view = q.transpose(1, 2)
            q[:, n:] = self.turn(q[:, n:], cos, sin)
            k = k + view.transpose(1, 2)
        elif self.way == "join in another order":
            q = torch.cat([self.turn(q[:, n:], cos, sin), q[:, :n]], 1)
        elif self.way == "join with an overlap":
            q = torch.cat([q[:, :3], self.turn(q[:, n:], cos, sin)], 1)
        return attend(q, k, v)


@pytest.mark.parametrize("way", ["write", "write in front", "join", "join in front"])
def test_tokens_that_do_not_turn_get_their_norm_in_the_launch(way, device):
    module, inputs = with_norms(SomeTokens(way), "layer"), [x.to(device) for x in text_inputs()]
    assert "fused" in check(module, inputs, device, 1).replaced[""]
    with Functions() as seen:
        module(*inputs)
    assert "linear" in seen.names
    assert not {"layer_norm", "cat", "__setitem__"} & seen.names


@pytest.mark.parametrize(
    "way", ["write inside", "write under a view", "join in another order", "join with an overlap"]
)
def test_other_uses_of_some_tokens_keep_their_results(way):
    check(with_norms(SomeTokens(way), "layer"), text_inputs(), "cpu", 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_norms(NormFirst(), "per-head"),
        lambda: with_norms(NormLast(), "l2"),
        lambda: with_norms(Deinterleaves(), "weightless"),
        lambda: with_norms(SomeTokens("join"), "rms"),
        Unequal,
    ],
)
def test_the_stages_compile_whole(make):
    module, inputs = make(), text_inputs()
    expected = results(module, inputs)
    rope_jit.patch(module)
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert_same(results(compiled, inputs), expected)
    before = calls("cpu")
    compiled(*inputs)
    assert calls("cpu") == before + when_compiled(1)
