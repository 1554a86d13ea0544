"""A rotary function that the package `kernels` has wrapped, as transformers has it do."""

import copy
import types

import pytest
import torch

import rope_jit
from support.models import calls
from support.stand_ins import TextAttention, assert_same, attend, results, swap, text_inputs
from support.versions import not_on_oldest

kernels = pytest.importorskip("kernels")


@kernels.use_kernel_forward_from_hub("rotary_pos_emb")
def apply_rotary(q, k, cos, sin):
    return q * cos + swap(q) * sin, k * cos + swap(k) * sin


@kernels.use_kernelized_func(apply_rotary)
class Attention(TextAttention):
    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q, k = apply_rotary(self.first(q), self.second(k), cos, sin)
        return attend(q, k, v)


def install_a_kernel(layer):
    """What `kernelize` does, with a kernel that does not rotate."""
    (own,) = layer._kernel_funcs.values()
    own.forward = types.MethodType(lambda self, q, k, cos, sin: (q, k), own)


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=not_on_oldest("cannot compile the wrapper"))]
)
def test_it_is_fused_like_the_plain_function(compiled):
    layer, inputs = Attention(), text_inputs()
    expected = results(layer, inputs)
    report = rope_jit.patch(layer)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_same(results(run, inputs), expected)
    before = calls("cpu")
    for _ in range(3):
        with torch.no_grad():
            assert_same(run(*inputs), expected[0])
    assert calls("cpu") - before == 3
    assert report.replaced == {"": "RMSNorm and apply_rotary of Attention, fused"}


@pytest.mark.parametrize("when", ["before", "after", "in a copy"])
def test_a_kernel_from_the_hub_stays_in_force(when):
    layer, inputs = Attention(), text_inputs()
    stock = copy.deepcopy(layer)
    install_a_kernel(stock)
    if when == "before":
        install_a_kernel(layer)
    report = rope_jit.patch(layer)
    layer = copy.deepcopy(layer) if when == "in a copy" else layer
    install_a_kernel(layer)
    assert_same(results(layer, inputs), results(stock, inputs))
    assert when == "in a copy" or "a kernel from the Hub" in report.left[""]


def test_a_hook_on_it_is_called():
    layer, seen = Attention(), []
    rope_jit.patch(layer)
    with apply_rotary.register_forward_hook(lambda *_: seen.append(1)):
        layer(*text_inputs())
    assert seen == [1]


def test_the_shared_module_is_not_changed_as_a_child():
    layer, cls = Attention(), type(apply_rotary)
    layer.rotary = apply_rotary
    assert list(rope_jit.patch(layer).replaced) == [""]
    assert type(apply_rotary) is cls
