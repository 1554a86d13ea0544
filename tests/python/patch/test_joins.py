"""Cuts, joins and norms of any form around a rotation leave no pass over q and k but ours."""

import copy

import pytest
import torch
from torch import nn

import rope_jit
from rope_jit import _apply
from rope_jit._patch.run import repeats
from support.models import calls
from support.stand_ins import ScaleNorm, assert_same, heads, results, turn
from support.versions import when_compiled


class Base(nn.Module):
    launches = 1
    allowed = ()

    def __init__(self):
        super().__init__()
        self.to_q, self.to_k = nn.Linear(12, 12), nn.Linear(12, 12)
        self.first, self.second = ScaleNorm(12), ScaleNorm(12)


class Window(Base):
    """litgpt, Phi and latent attention."""

    width = 8

    def forward(self, x, cos, sin):
        n = self.width
        q, k = self.first(self.to_q(x)), self.second(self.to_k(x))
        cos, sin = cos[..., :n], sin[..., :n]
        turned_q, turned_k = turn(q[..., :n], cos, sin), turn(k[..., :n], cos, sin)
        q = torch.cat((turned_q, q[..., n:]), dim=-1)
        k = torch.cat((turned_k, k[..., n:]), dim=-1)
        return q * k


class WindowWithoutRest(Window):
    width = 12


class WindowAtTheEnd(Base):
    def forward(self, x, cos, sin):
        plain, turned = self.to_q(x).split([4, 8], -1)
        return torch.cat([plain, turn(turned, cos[..., :8], sin[..., :8])], -1)


class JoinedAfterwards(Base):
    """Qwen-Image."""

    allowed = ("clone",)  # By the projection of a slice.

    def forward(self, x, cos, sin):
        image, text = self.first(self.to_q(x)), self.second(self.to_k(x[:, :4]))
        image, text = turn(image, cos, sin), turn(text, sin[:4], cos[:4])
        return torch.cat([text, image], 1)


class TextCutOff(Base):
    """HunyuanVideo, and the class tokens of timm."""

    def forward(self, x, cos, sin):
        q = self.first(self.to_q(x))
        image, text = q[:, :-3], q[:, -3:]
        image = turn(image, cos[:-3], sin[:-3])
        return torch.cat([image, text], 1)


class WindowForEachAxis(Base):
    """Allegro and VGGT."""

    allowed = ("cat",)  # Of the tables.

    def forward(self, x, cos, sin):
        rows, columns = self.to_q(x).split([4, 8], -1)
        rows = turn(rows, cos[..., :4], sin[..., :4])
        columns = turn(columns, sin[..., 3:11], cos[..., 2:10])
        return torch.cat([rows, columns], -1)


class JoinedWithOtherKeys(Base):
    """T5Gemma 2, whose keys from the encoder do not rotate."""

    allowed = JoinedAfterwards.allowed

    def forward(self, x, cos, sin):
        own = turn(self.first(self.to_k(x)), cos, sin)
        others = self.second(self.to_k(x[:, :4]))
        return torch.cat([own, others], 1)


class RotationSkipped(Base):
    """A layer without positions, whose q and k are parts of one projection."""

    def forward(self, x, cos, sin):
        joined = self.to_q(x)
        q, k, v = joined[:, :2], joined[:, 2:4], joined[:, 4:6]
        q, k = self.first(q), self.second(k)
        if cos.dim() > 9:
            q, k = turn(q, cos, sin), turn(k, cos, sin)
        v = passing_on(torch.nn.functional.dropout)(v, 1.0)
        return q * k + v


def on_sphere(x):
    return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.5)


class SumForMean(Base):
    """nGPT."""

    def forward(self, x, cos, sin):
        q, k = on_sphere(self.to_q(x)), on_sphere(self.to_k(x))
        q, k = turn(q, cos, sin), turn(k, cos, sin)
        return q * k


def unit(x):
    return nn.functional.rms_norm(x, (x.size(-1),))


class FunctionAfterwards(Base):
    """nanochat."""

    def forward(self, x, cos, sin):
        q, k = self.to_q(x), self.to_k(x)
        q, k = turn(q, cos, sin), turn(k, cos, sin)
        q, k = unit(q), unit(k)
        return q * k


class ShapeReadFirst(Base):
    """torchtitan."""

    def forward(self, x, cos, sin):
        q, k = self.first(self.to_q(x)), self.second(self.to_k(x))
        cos, sin = cos[: q.shape[1]], sin[: q.size(1)]
        q = turn(q, cos, sin)
        k = turn(k, cos, sin)
        return q * k


def passing_on(function):
    return lambda *arguments: function(*arguments)


class InDecoratedBase(ShapeReadFirst):
    @passing_on
    def forward(self, x, cos, sin):
        return super().forward(x, cos, sin)


class TypeAskedFirst(Base):
    """ComfyUI."""

    def forward(self, x, cos, sin):
        q = self.first(self.to_q(x))
        if isinstance(q, dict):
            q = q["q"]
        return turn(q, cos, sin)


class Placed(Window):
    """With the hooks that `device_map="auto"` leaves."""

    allowed = ("clone",)  # Of a weight, before a hook runs.


class NoRotation(Base):
    """Wan's cross-attention, beside a layer that rotates."""

    launches = 2

    def __init__(self):
        super().__init__()
        self.rotates = ShapeReadFirst()

    def forward(self, x, cos, sin):
        x = self.rotates(x, cos, sin)
        q, k = self.to_q(x), self.to_k(x)
        q, k = self.first(q), self.second(k)
        return nn.functional.scaled_dot_product_attention(q, k, x)


CASES = [
    *(Window, WindowWithoutRest, WindowAtTheEnd, JoinedAfterwards, TextCutOff),
    *(FunctionAfterwards, ShapeReadFirst, InDecoratedBase, TypeAskedFirst, Placed, NoRotation),
    *(WindowForEachAxis, JoinedWithOtherKeys, RotationSkipped, SumForMean),
]


def prepared(cls, device):
    module, inputs = cls().to(device), [x.to(device) for x in heads()]
    if cls is Placed:
        pytest.importorskip("accelerate.hooks").attach_align_device_hook(module, inputs[0].device)
    return module, inputs, results(module, inputs)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("cls", CASES)
def test_one_launch_is_all_that_runs(cls, device):
    module, inputs, expected = prepared(cls, device)
    report = rope_jit.patch(module)
    assert_same(results(module, inputs), expected)
    with torch.no_grad():
        module(*inputs)
        before = calls(device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = module(*inputs)
    assert_same(output, expected[0])
    ran = {each.name.removeprefix("aten::") for each in profile.events()}
    assert "linear" in ran
    assert not ran & {"cat", "mean", "sqrt", "rsqrt", "rms_norm", "neg", "clone"} - {*cls.allowed}
    assert calls(device) - before == cls.launches
    assert not report.left


@pytest.mark.parametrize("cls", CASES)
@torch.no_grad()
def test_a_prepared_launch_gives_the_same_on_other_tensors(cls, device, monkeypatch):
    monkeypatch.setattr(repeats, "RUNS_BEFORE_PREPARING", 1)
    stock, patched = cls().to(device), cls().to(device)
    rope_jit.patch(patched)
    for run in range(4):
        for weight in stock.parameters():
            weight.uniform_(0.5, 1.5)
        patched.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
        inputs = [torch.rand_like(x).to(device) for x in heads()]
        if run == 2:
            monkeypatch.setattr(_apply, "dispatch", lambda *_: pytest.fail("it is not prepared"))
        assert_same(patched(*inputs), stock(*inputs))


@pytest.mark.parametrize("cls", CASES)
def test_so_it_is_when_compiled(cls):
    module, inputs, expected = prepared(cls, "cpu")
    rope_jit.patch(module)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=cls is not Placed, backend="aot_eager")
    assert_same(results(compiled, inputs), expected)
    before = calls("cpu")
    compiled(*inputs)
    assert calls("cpu") - before == when_compiled(cls.launches)
