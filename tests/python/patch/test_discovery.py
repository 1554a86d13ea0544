"""`patch` finds a rotation and its norm wherever they live, and lets no placeholder out."""

import pytest
import torch

import rope_jit
from support import stand_ins
from support.models import calls
from support.stand_ins import STAND_INS, TextAttention, assert_same, attend, results, text_inputs
from support.versions import when_compiled


@pytest.mark.parametrize("name", STAND_INS)
def test_norm_and_rotation_are_fused(name, device):
    make, make_inputs, launches = STAND_INS[name]
    module = make().to(device)
    inputs = [x.to(device) if torch.is_tensor(x) else x for x in make_inputs()]
    expected = results(module, inputs)
    with rope_jit.patch(module) as report:
        promised = report.replaced
        assert "fused" in promised[""]
        assert_same(results(module, inputs), expected)
        before = calls(device)
        with torch.inference_mode():
            assert_same(module(*inputs), expected[0])
        assert calls(device) - before == launches
        assert (report.replaced, report.left) == (promised, {})
    before = calls(device)
    assert_same(module(*inputs), expected[0])
    assert calls(device) == before


@pytest.mark.parametrize(
    "name", [name for name in STAND_INS if "text" in STAND_INS[name][1].__name__]
)
def test_each_compiles_whole(name):
    make, make_inputs, launches = STAND_INS[name]
    module, inputs = make(), make_inputs()
    expected = module(*inputs)
    rope_jit.patch(module)
    torch.compiler.reset()
    before = calls("cpu")
    assert_same(torch.compile(module, fullgraph=True, backend="eager")(*inputs), expected)
    assert calls("cpu") - before == when_compiled(launches)


def test_a_shard_follows_its_rank(monkeypatch):
    module, inputs = stand_ins.sequence_parallel(), stand_ins.video_inputs(7)
    expected = []
    for rank in (0, 1):
        monkeypatch.setitem(stand_ins.GROUP, "rank", rank)
        expected.append(module(*inputs))
    report = rope_jit.patch(module)
    for rank in (0, 1):
        monkeypatch.setitem(stand_ins.GROUP, "rank", rank)
        assert_same(module(*inputs), expected[rank])
    assert not report.left


def test_each_start_frame_is_used():
    module, inputs = stand_ins.CausalAttention(), stand_ins.video_inputs()
    expected = [module(*inputs, start) for start in range(9)]
    report = rope_jit.patch(module)
    assert_same([module(*inputs, start) for start in range(9)], expected)
    assert not report.left


def test_what_a_norm_does_besides_still_happens():
    module = stand_ins.JointAttention(stand_ins.PollingNorm)
    rope_jit.patch(module)
    before = len(stand_ins.POLLS)
    module(*stand_ins.joint_inputs())
    assert len(stand_ins.POLLS) == before + 4


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        assert type(x) is torch.Tensor
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Shares(TextAttention):
    """Hands the norm's result on in some way, before or after rotating it."""

    def __init__(self, way):
        super().__init__()
        self.way, self.cache = way, {}

    def forward(self, x, cos, sin):
        raw, k, v = self.split(x)
        raw = raw.clone()
        q = self.first(raw)
        view = q.transpose(1, 2)
        if self.way == "attribute":
            self.kept = q
        elif self.way == "cache":
            self.cache["q"] = (view, k)
        elif self.way == "function":
            k = k + Doubles.apply(q)
        elif self.way == "list":
            k = k + next(each for each in [q] if type(each) is torch.Tensor)
        elif self.way == "write to a view":
            view[:, 0] = 1
        elif self.way == "write to the input":
            raw.mul_(raw)
        elif self.way == "write to the input elsewhere":
            square_in_place(raw)
        turned = self.turn(q, cos, sin)
        return (attend(turned, k, v), view) if self.way == "return" else attend(turned, k, v)


def square_in_place(x):
    x *= x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "way",
    [
        *("attribute", "cache", "function", "list", "return", "write to a view"),
        *("write to the input", "write to the input elsewhere"),
    ],
)
def test_other_uses_of_a_norm_get_the_real_tensor(way, mode):
    module, inputs = Shares(way), text_inputs()

    def run():
        with mode():
            return module(*inputs), module.cache.pop("q", None), vars(module).pop("kept", None)

    expected = run()
    report = rope_jit.patch(module)
    for _ in range(3):
        assert_same(run(), expected)
    assert "turn" in report.replaced[""]
    assert ("fused" in report.replaced[""]) == ("input" in way or way == "return")


def test_a_direct_call_and_a_hook_of_the_norm_see_tensors():
    module, inputs, seen = TextAttention(), text_inputs(), []
    expected = module(*inputs)
    report = rope_jit.patch(module)
    assert type(module.first(torch.ones(3, 12))) is torch.Tensor
    for norm in (module.first, module.second):
        norm.register_forward_hook(lambda module, arguments, output: seen.append(type(output)))
    assert_same(module(*inputs), expected)
    assert seen == [torch.Tensor] * 2
    assert "fused" not in report.replaced[""]
    assert "it has a hook" in report.left[""]


class Clamps(TextAttention):
    @staticmethod
    def turn(x, cos, sin):
        return x.clamp(-50, 50) * cos + stand_ins.swap(x) * sin


class Centres(stand_ins.ScaleNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-2, keepdim=True))


def test_lookalikes_are_not_taken():
    clamps, centres, inputs = Clamps(), TextAttention(), text_inputs()
    centres.first, centres.second = Centres(12), Centres(12)
    for module in (clamps, centres):
        for norm in (module.first, module.second):
            norm.gain.data *= 100
        expected = module(*inputs)
        rope_jit.patch(module)
        assert_same(module(*inputs), expected)


def test_settings_are_read_at_each_call():
    module, inputs = TextAttention(), text_inputs()
    module.first = torch.nn.RMSNorm(12, eps=1e-6)
    with rope_jit.patch(module):
        module(*inputs)
        module.first.eps = 2.0
        module.second = torch.nn.LayerNorm(12)
        ours = module(*inputs)
    assert_same(ours, module(*inputs))
