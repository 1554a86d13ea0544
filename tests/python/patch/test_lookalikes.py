"""What only resembles a rotation or a norm, or is one only for some calls, keeps its results."""

import copy
import math
import re
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import rope_jit
from support.models import calls
from support.stand_ins import Calls, Normed, ScaleNorm, assert_same, heads, turn


def compare(module, *inputs):
    """Return the report of a patched copy, after checking it against the stock module."""
    patched = copy.deepcopy(module)
    report, results = rope_jit.patch(patched), []
    for each in (patched, module):
        torch.manual_seed(1)
        results.append(each(*inputs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return report


def with_log_n(x, cos, sin):
    return turn(x, cos, sin) * max(1.0, math.log(x.size(1), 2048))


def slower_when_long(x, cos, sin, side=45):
    return turn(x, cos, sin / 2 if x.size(1) > side**2 else sin)


def short_only(x, cos, sin):
    assert x.size(1) <= 2 * 1024, "too long"
    return turn(x, cos, sin)


@pytest.mark.parametrize("function", [with_log_n, slower_when_long])
def test_each_length_is_judged_by_itself(function):
    module = Calls(function)
    report = rope_jit.patch(module)
    for tokens in (9, 2000, 2100, 9, 4000):
        inputs, before = heads(tokens), calls("cpu")
        assert_same(module(*inputs), function(*inputs))
        assert calls("cpu") > before or tokens > 2048
    assert function is slower_when_long or "it uses the number" in report.left[""]


def test_the_models_own_assertion_fires():
    module = Calls(short_only)
    report = rope_jit.patch(module)
    module(*heads(2048))
    assert report.replaced
    with pytest.raises(AssertionError, match="too long"):
        module(*heads(2049))


def spares_a_tenth_of_the_heads(x, cos, sin):
    y, spared = turn(x, cos, sin), x.size(2) // 10
    y[:, :, :spared] = x[:, :, :spared]
    return y


def drops_out(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :6], sin[..., :6]
    y = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return torch.where(torch.rand(x.size(1), 1, 1) < 0.01, x, y)


def scales_and_narrows(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :6], sin[..., :6]
    return (1.02 * torch.cat([a * cos - b * sin, a * sin + b * cos], -1)).bfloat16()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (spares_a_tenth_of_the_heads, "in their own way|no row for each token"),
        (drops_out, r"draws random numbers, with rand \(line \d+ of test_lookalikes.py\)"),
        (scales_and_narrows, r"the number 1.02 in mul \(line \d+ of test_lookalikes.py\)"),
    ],
)
def test_a_small_difference_is_kept_and_named(function, reason):
    report = compare(Calls(function), *heads(500, count=20))
    assert not report.replaced
    assert re.search(reason, report.left[""])


def by_ids(x, cos, sin, ids):
    return turn(x, cos[ids], sin[ids])


def by_grouped_ids(x, cos, sin, ids):
    return by_ids(x, cos, sin, torch.where(ids < 3000, ids, 3000 + (ids - 3000) // 4))


@pytest.mark.parametrize("function", [by_ids, by_grouped_ids])
@pytest.mark.parametrize("first", [-3, 0, 4000])
def test_ids_mean_what_they_do_to_the_model(function, first):
    x, tables = heads(6)[0], heads(5000)[1:]
    assert compare(Calls(function), x, *tables, torch.arange(first, first + 6)).replaced


def test_an_id_past_the_table_raises():
    module = Calls(by_ids)
    rope_jit.patch(module)
    with pytest.raises(IndexError):
        module(heads(6)[0], *heads(30)[1:], torch.arange(26, 32))


class Wraps(nn.Module):
    def forward(self, q, k, cos, sin, ids):
        try:
            q, k = by_ids(q, cos, sin, ids), by_ids(k, cos, sin, ids)
        except IndexError:
            q, k = by_ids(q, cos, sin, ids % len(cos)), by_ids(k, cos, sin, ids % len(cos))
        return q, k


def test_the_model_can_catch_that():
    assert compare(Wraps(), heads()[0], heads()[0], *heads(30)[1:], torch.arange(26, 33)).replaced


def test_a_table_may_change_before_the_backward_if_the_model_took_a_copy():
    module, (x, _, _), (_, cos, sin) = Calls(by_ids), heads(6), heads(30)
    inputs = x.requires_grad_(), cos, sin, torch.arange(6)
    rope_jit.patch(module)
    for _ in range(3):
        expected, loss = torch.autograd.grad(by_ids(*inputs).sum(), x), module(*inputs).sum()
        cos.mul_(0.5)
        assert_same(torch.autograd.grad(loss, x), expected)


def test_a_setting_in_a_default_argument_is_read_at_each_call():
    settings = types.SimpleNamespace(gain=1)

    def scaled(x, cos, sin, settings=settings):
        return turn(x, cos, sin) * settings.gain

    module, inputs = Calls(scaled), heads()
    report = rope_jit.patch(module)
    assert_same(module(*inputs), turn(*inputs))
    assert report.replaced
    settings.gain = 3
    assert_same(module(*inputs), 3 * turn(*inputs))


def test_a_rotation_under_any_name_and_spelling_is_taken():
    def whirl(x, a, b):
        return x * a + torch.cat([-x.narrow(-1, 6, 6), x.narrow(-1, 0, 6)], -1) * b

    def apply_rotary_pos_emb(x, cos, sin):
        return x * cos + x.flip(-1) * sin

    assert compare(Calls(whirl), *heads()).replaced
    assert not compare(Calls(apply_rotary_pos_emb), *heads()).replaced


def promotes(x, cos, sin):
    wide = x.to(torch.promote_types(torch.result_type(x, cos), torch.float32))
    return turn(wide, functional.embedding(torch.arange(7), cos[:, 0])[:, None], sin).to(x.dtype)


def test_types_may_be_computed_and_tables_may_differ_in_rank():
    assert compare(Calls(promotes), *heads()).replaced == {"": "promotes of Calls"}


class CappedGain(ScaleNorm):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain.clamp(max=1)


class EpsilonByType(nn.Module):
    def forward(self, x):
        return functional.normalize(x, dim=-1, eps=1e-3 if x.dtype == torch.bfloat16 else 1e-12)


def test_a_clamp_in_a_norm_is_kept_and_named():
    report = compare(Normed(CappedGain(12)), *heads())
    assert "the operator clamp" in report.left[""]
    assert "fused" not in report.replaced[""]


def test_a_norm_has_the_epsilon_of_the_calls_dtype():
    module, (x, cos, sin) = Normed(EpsilonByType()), heads()
    report = rope_jit.patch(module)
    for each in (x * 1e-5, (x * 1e-5).bfloat16()):
        expected = Normed(EpsilonByType())(each, cos, sin)
        torch.testing.assert_close(module(each, cos, sin), expected, rtol=2e-2, atol=1e-4)
        assert "fused" in report.replaced[""]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_that_is_added_later_may_write_to_the_norms_input(mode):
    stock, (x, cos, sin) = Normed(ScaleNorm(12)), heads()
    patched, results = copy.deepcopy(stock), []
    report = rope_jit.patch(patched)
    with mode():
        for module in (patched, stock):
            for _ in range(3):
                module(x.clone(), cos, sin)
            module.value.register_forward_hook(lambda module, given, y: y.neg_())
            results.append(module(x.clone(), cos, sin))
    assert_same(*results)
    assert "fused" in report.replaced[""]


class SwapsItsGain(Normed):
    def forward(self, x, cos, sin):
        self.norm.gain.data = torch.full((12,), 2.0)
        q = self.norm(x)
        self.norm.gain.data.fill_(-1.0)
        k = self.norm(x)
        return turn(q, cos, sin), turn(k, cos, sin)


def test_a_norm_has_the_weight_that_it_had_when_it_was_called():
    assert "fused" in compare(SwapsItsGain(ScaleNorm(12)), *heads()).replaced[""]


class SliceAndIndex(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(12)

    def forward(self, x, cos, sin):
        q = self.norm(x)
        return q[0:1:1], q[0, 1, 1], q[1], q[True], turn(q, cos, sin)


def test_indices_that_compare_equal_are_told_apart():
    module, inputs = SliceAndIndex(), heads()
    expected = module(*inputs)
    assert "fused" in rope_jit.patch(module).replaced[""]
    for _ in range(2):
        torch.testing.assert_close(module(*inputs), expected)
