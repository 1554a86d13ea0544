"""With `exact=True`, a patched model keeps every bit, or keeps its own code."""

import copy

import pytest
import torch

import rope_jit
from support.models import calls
from support.small_models import MODELS, build, counted
from support.stand_ins import Calls, swap
from support.versions import when_compiled


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert expected.isfinite().all()
    assert torch.equal(actual, expected)
    assert torch.equal(actual.signbit(), expected.signbit())


@pytest.mark.parametrize("name", ["llama", "qwen3", "glm4", "cohere", "deepseek_v3", "flux"])
def test_a_bf16_model_keeps_every_bit(name, device):
    model, inputs = build(name, device)
    model.bfloat16()
    inputs = {k: x.bfloat16() if x.is_floating_point() else x for k, x in inputs.items()}
    with torch.no_grad():
        expected = model(**inputs)[0]
        report = rope_jit.patch(model, exact=True)
        for each in (model, model, model, copy.deepcopy(model)):
            output, launches = counted(each, inputs, device)
            assert_same_bits(output, expected)
            assert launches == MODELS[name][1]
    assert "fused" not in repr(report)
    assert not report.left


def plain(x, cos, sin):
    return x * cos + swap(x) * sin


def widened(x, cos, sin):
    return (x.float() * cos.float() + swap(x.float()) * sin.float()).to(x.dtype)


def narrowed(x, cos, sin):
    return x * cos.to(x.dtype) + swap(x) * sin.to(x.dtype)


def in_fp64(x, cos, sin):
    return (x.double() * cos + swap(x.double()) * sin).to(x.dtype)


def one_product_widened(x, cos, sin):
    return (x.float() * cos + swap(x) * sin).to(x.dtype)


def one_product_in_fp64(x, cos, sin):
    return (x.double() * cos + swap(x) * sin).to(x.dtype)


def with_addcmul(x, cos, sin):
    return torch.addcmul(x * cos, swap(x), sin)


def by_complex_numbers(x, cos, sin):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos[..., ::2], sin[..., ::2])).flatten(-2)


def by_angles(x, angles, unused):
    (a, b), angles = x.chunk(2, -1), angles.chunk(2, -1)[0]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def run(function, dtype, table_dtype, device, exact):
    """Return the model's result, the patched one, the launches and the report."""
    x = torch.randn(2, 500, 4, 64, device=device).to(dtype)
    tables = torch.randn(2, 500, 1, 64, device=device).to(table_dtype)
    caller = Calls(function)
    expected = caller(x, *tables)
    report, before = rope_jit.patch(caller, exact=exact), calls(device)
    return expected, caller(x, *tables), calls(device) - before, report


@pytest.mark.parametrize(
    ("function", "dtype", "table_dtype"),
    [
        (plain, torch.bfloat16, torch.bfloat16),
        (plain, torch.float16, torch.float16),
        (plain, torch.bfloat16, torch.float32),
        (widened, torch.bfloat16, torch.bfloat16),
        (narrowed, torch.bfloat16, torch.float32),
        (in_fp64, torch.bfloat16, torch.float32),
        (by_angles, torch.bfloat16, torch.float32),
    ],
)
def test_each_way_to_round_is_matched(function, dtype, table_dtype, device):
    expected, output, launches, _ = run(function, dtype, table_dtype, device, True)
    assert_same_bits(output, expected)
    near_a_tie = torch.tensor(1 + 2**-8 + 2**-40, dtype=torch.float64)
    assert launches == (function is not in_fp64 or (device == "cpu" and near_a_tie.bfloat16() == 1))


@pytest.mark.parametrize(
    ("function", "table_dtype", "reason"),
    [
        (one_product_widened, torch.bfloat16, "very bits"),
        (one_product_in_fp64, torch.float32, "very bits"),
        (with_addcmul, torch.float32, "may fuse"),
        (by_complex_numbers, torch.float32, "may fuse"),
    ],
)
def test_other_arithmetic_is_left_to_the_model(function, table_dtype, reason, device):
    expected, output, launches, report = run(function, torch.bfloat16, table_dtype, device, True)
    assert_same_bits(output, expected)
    assert launches == 0
    assert reason in report.left[""]
    assert run(function, torch.bfloat16, table_dtype, "cpu", False)[2] == 1


def joined(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([plain(x[..., :width], cos, sin), x[..., width:]], -1)


@pytest.mark.parametrize(("function", "launches"), [(joined, 1), (plain, 0)])
def test_attention_gets_the_strides_that_it_would_have_got(function, launches, device):
    x = torch.randn(2, 3, 16, 7, device=device).bfloat16().transpose(2, 3)
    tables = torch.randn(2, 7, 16 - 8 * launches, device=device).bfloat16()
    caller = Calls(function)
    expected = caller(x, *tables)
    rope_jit.patch(caller, exact=True)
    before = calls(device)
    output = caller(x, *tables)
    assert_same_bits(output, expected)
    assert (output.stride(), calls(device) - before) == (expected.stride(), launches)


def test_the_report_expects_a_decline_before_the_model_has_run():
    assert "may fuse" in rope_jit.patch(Calls(with_addcmul), exact=True).left[""]
    assert rope_jit.patch(Calls(plain), exact=True).replaced


def test_rounding_once_stays_the_default():
    expected, output, launches, _ = run(plain, torch.bfloat16, torch.bfloat16, "cpu", False)
    assert launches == 1
    assert not torch.equal(output, expected)


def test_a_promise_that_cannot_hold_is_refused():
    caller = Calls(plain)
    with pytest.raises(TypeError, match="exact"):
        rope_jit.patch(caller, exact="yes")
    with rope_jit.patch(caller), pytest.raises(ValueError, match="patched already"):
        rope_jit.patch(caller, exact=True)
    assert rope_jit.patch(caller, exact=True).replaced


def test_an_exact_model_still_compiles_and_trains():
    x, tables = torch.randn(2, 7, 3, 16, requires_grad=True), torch.randn(2, 7, 1, 16)
    caller = Calls(plain)
    expected = torch.autograd.grad(caller(x, *tables), x, x.detach())
    rope_jit.patch(caller, exact=True)
    torch._dynamo.reset()
    compiled = torch.compile(caller, fullgraph=True, backend="eager")
    for each, launches in ((compiled, when_compiled(2)), (caller, 2)):
        before = calls("cpu")
        torch.testing.assert_close(torch.autograd.grad(each(x, *tables), x, x.detach()), expected)
        assert calls("cpu") == before + launches
