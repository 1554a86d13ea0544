"""`hadamard`, against Sylvester's matrix in fp64."""

import pytest
import torch

import rope_jit
from support.oracle import (
    SINE_OR_NORM_SLACK,
    angle_table,
    assert_within_bound,
    hadamard,
    rms_norm,
    rotate,
)

TOKENS = 5
# A result's error follows the sum of the head's magnitudes, which exceeds the largest result.
SLACK = 4 * SINE_OR_NORM_SLACK


def heads(count, channels, device, dtype=torch.float32):
    return torch.randn(2, TOKENS, count, channels, device=device, dtype=dtype)


@pytest.mark.parametrize(
    ("channels", "pairs", "start", "interleaved"),
    [
        (2, 1, 0, False),
        (128, 32, 0, False),
        (128, 32, 64, True),
        (128, 24, 16, False),
        (512, 32, 448, True),
    ],
)
def test_it_follows_the_rotation(device, channels, pairs, start, interleaved):
    x, angles = heads(3, channels, device, torch.bfloat16), angle_table(TOKENS, pairs, device)
    window = {"rotary_dim": 2 * pairs, "rotary_offset": start, "interleaved": interleaved}
    y = rope_jit.apply(x, angles=angles, hadamard=True, **window)
    assert_within_bound(y, hadamard(rotate(x.double(), angles, interleaved, start)), SLACK)


def test_it_follows_the_norm_and_precedes_the_scale(device):
    x, angles = heads(3, 128, device), angle_table(TOKENS, 32, device)
    weight, scales = torch.rand(128, device=device), x.new_empty(2, TOKENS, 3, 1)
    stages = {"norm": "per_head", "norm_weight": weight, "hadamard": True}
    y = rope_jit.apply(x, angles=angles, out_dtype=torch.int8, dynamic_scale=scales, **stages)
    expected = hadamard(rotate(rms_norm(x.double(), weight), angles))
    torch.testing.assert_close(scales, expected.abs().amax(-1, keepdim=True).float() / 127)
    assert (y - expected / scales).abs().max() < 0.501


def test_one_value_leaves_out_what_is_only_copied(device):
    k, v, angles = heads(2, 16, device), heads(2, 16, device), angle_table(TOKENS, 8, device)
    options = {"angles": angles, "rotate": (True, False)}
    assert torch.equal(rope_jit.apply(k, v, hadamard=True, **options)[1], v)
    expected = rotate(k.double(), angles), hadamard(v.double())
    rope_jit.apply(k, v, hadamard=(False, True), inplace=True, **options)
    torch.testing.assert_close((k.double(), v.double()), expected, atol=1e-5, rtol=0)


def test_the_inverse_of_a_rope_undoes_it(device):
    rope, x = rope_jit.Rope(64, rotary_dim=32), heads(3, 64, device)
    torch.testing.assert_close(rope(rope(x, hadamard=True), hadamard=True, inverse=True), x)


@pytest.mark.parametrize("way", ["engine", "in place", "formula", "compiled"])
@pytest.mark.parametrize("norm", [None, "per_head", "across_heads"])
def test_gradients(device, norm, way):
    angles = angle_table(TOKENS, 8, device)
    q, v = heads(3, 32, device).requires_grad_(), heads(1, 32, device).requires_grad_()
    weight = torch.rand(3 if norm == "across_heads" else 1, 32, device=device, requires_grad=True)
    inputs, grads = (q, v, weight)[: 3 if norm else 2], (torch.randn_like(q), torch.randn_like(v))

    def ours(q, v, weight=None):
        options = {"norm": norm, "norm_weight": weight, "inplace": way == "in place"}
        options.update({"angles": angles, "rotate": (True, False), "hadamard": (True, True)})
        return rope_jit.apply(q.clone(), v.clone(), **options)

    if way == "formula":
        found = torch.func.vjp(ours, *inputs)[1](grads)
    else:
        run = (
            torch.compile(ours, backend="aot_eager", fullgraph=True) if way == "compiled" else ours
        )
        found = torch.autograd.grad(run(*inputs), inputs, grads)
    dims = (-2, -1) if norm == "across_heads" else (-1,)
    normed = rms_norm(q.double(), weight, dims) if norm else q.double()
    outputs = hadamard(rotate(normed, angles)), hadamard(v.double())
    expected = torch.autograd.grad(outputs, inputs, grads)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("channels", "options", "message"),
    [
        (96, {"hadamard": True}, "head_dim 96, but hadamard needs a power of two"),
        (64, {"hadamard": "after"}, "use True, False or 'before'"),
        (64, {"hadamard": "before", "norm": "per_head"}, "excludes a norm"),
    ],
)
def test_refusals(channels, options, message):
    with pytest.raises(ValueError, match=message):
        rope_jit.apply(heads(1, channels, "cpu"), angles=angle_table(TOKENS, 8), **options)


def test_before_precedes_the_rotation_in_the_engine_and_under_vmap(device):
    x, angles = heads(3, 32, device), angle_table(TOKENS, 8, device)
    expected = rotate(hadamard(x.double()), angles)

    def ours(x):
        return rope_jit.apply(x, angles=angles, hadamard="before")

    for found in (ours(x), torch.vmap(ours)(x)):
        assert_within_bound(found, expected, SLACK)
