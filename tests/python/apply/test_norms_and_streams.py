"""Norms, pairings, streams and rounding, each against the code that models have for it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rope_jit import apply
from support.models import calls
from support.oracle import rms_norm

B, S, H, D = 2, 6, 3, 16
CASES = {}


def case(function):
    """A case takes a maker of tensors, and gives its inputs, our call and the plain code."""
    CASES[function.__name__] = function
    return function


def turn(x, cos, sin):
    """Half-split, with a column per channel and a row per token."""
    first, second = x.chunk(2, -1)
    rows = x.shape[1]
    return x * cos[:rows, None] + torch.cat([-second, first], -1) * sin[:rows, None]


def tables(new, rows=S, columns=D):
    cos, sin = new(2, rows, columns).detach()
    return cos, sin, {"cos": cos, "sin": sin, "rotary_dim": columns}


@case
def layer_norm(new):
    cos, sin, table = tables(new)
    norm = {"norm": "per_head", "norm_kind": "layer", "norm_eps": 0.1}
    return (
        (new(B, S, H, D) + 3, new(D), new(D)),
        lambda x, w, b: [apply(x, **table, **norm, norm_weight=w, norm_bias=b)],
        lambda x, w, b: [turn(F.layer_norm(x, (D,), w, b, 0.1), cos, sin)],
    )


@case
def layer_norm_across_heads_with_only_a_bias(new):
    cos, sin, table = tables(new)
    norm = {"norm": "across_heads", "norm_kind": "layer", "norm_eps": 1e-5}
    return (
        (new(B, S, H, D), new(H, D)),
        lambda x, b: [apply(x, **table, **norm, norm_bias=b)],
        lambda x, b: [turn(F.layer_norm(x, (H, D)) + b, cos, sin)],
    )


@case
def weights_for_each_head(new):
    cos, sin, table = tables(new)
    return (
        (new(B, S, H, D), new(B, S, 1, D), new(H, D), new(1, D)),
        lambda q, k, *w: apply(q, k, **table, norm="per_head", norm_weight=w),
        lambda q, k, u, v: [turn(rms_norm(q, u), cos, sin), turn(rms_norm(k, v), cos, sin)],
    )


@case
def l2_norm_on_both_sides_of_its_epsilon(new):
    cos, sin, table = tables(new)
    return (
        (new(B, S, H, D),),
        lambda x: [apply(x, **table, norm="per_head", norm_kind="l2", norm_eps=4.0)],
        lambda x: [turn(F.normalize(x, dim=-1, eps=4.0), cos, sin)],
    )


@case
def norm_after(new):
    cos, sin, table = tables(new)
    return (
        (new(B, S, H, D), new(D)),
        lambda x, w: [apply(x, **table, norm="per_head", norm_after=True, norm_weight=w)],
        lambda x, w: [rms_norm(turn(x, cos, sin), w)],
    )


@case
def norm_alone(new):
    return (
        (new(B, S, H, D), new(B, 9, 1, 5), new(D)),
        lambda q, k, w: apply(q, k, norm="per_head", norm_weight=(w, None), token_offset=(0, 0)),
        lambda q, k, w: [rms_norm(q, w), rms_norm(k)],
    )


@case
def norm_on_v_and_none_on_k(new):
    cos, sin, table = tables(new)
    treatment = {"norm": ("per_head", None, "per_head"), "rotate": (True, True, False)}
    return (
        (*new(3, B, S, H, D), new(D)),
        lambda q, k, v, w: apply(q, k, v, **table, **treatment, norm_weight=w),
        lambda q, k, v, w: [turn(rms_norm(q, w), cos, sin), turn(k, cos, sin), rms_norm(v, w)],
    )


@case
def latent_attention(new):
    cos, sin, table = tables(new)

    def plain(x):
        return turn(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)

    options = {"pairing": "interleaved_to_half", "rotary_offset": (8, 0, 0)}
    return (
        (new(B, S, H, 8 + D), new(B, S, 1, D), new(B, S, H, 6)),
        lambda *x: apply(*x, **table, **options, rotate=(True, True, False)),
        lambda q, k, v: [torch.cat([q[..., :8], plain(q[..., 8:])], -1), plain(k), v * 1],
    )


@case
def a_longer_k_with_a_narrower_window(new):
    cos, sin = new(2, 9, D // 2).detach()

    def plain(x, start, pairs):
        c, s = (table[start:, :pairs].repeat(1, 2) for table in (cos, sin))
        return torch.cat([turn(x[..., : 2 * pairs], c, s), x[..., 2 * pairs :]], -1)

    return (
        (new(B, S, H, D), new(B, 9, H, D)),
        lambda q, k: apply(q, k, cos=cos, sin=sin, token_offset=(3, 0), rotary_dim=(D, 8)),
        lambda q, k: [plain(q, 3, D // 2), plain(k, 0, 4)],
    )


@case
def joint_streams(new):
    cos, sin, table = tables(new, 2 + S)

    def plain(*given):
        normed = [rms_norm(x, w) for x, w in zip(given[:4], given[4:], strict=True)]
        return [turn(torch.cat(normed[i::2], 1), cos, sin) for i in (0, 1)]

    return (
        (*new(2, B, 2, H, D), *new(2, B, S, H, D), *new(4, D)),
        lambda *x: apply(*x[:4], **table, streams=2, norm="per_head", norm_weight=x[4:]),
        plain,
    )


@case
def streams_of_which_the_last_does_not_rotate(new):
    cos, sin, table = tables(new)
    options = {"streams": 2, "token_range": (0, S), "out_layout": "bhsd"}
    return (
        (new(B, S, H, D), new(B, 2, H, D)),
        lambda *x: [apply(*x, **table, **options)],
        lambda image, text: [torch.cat([turn(image, cos, sin), text], 1)],
    )


@case
def pairs_within_sections(new):
    cos, sin, table = tables(new)

    def plain(x):
        sections = zip(*(each.split([10, 6], -1) for each in (x, cos, sin)), strict=True)
        return [torch.cat([turn(*section) for section in sections], -1)]

    return (
        (new(B, S, H, D),),
        lambda x: [apply(x, **table, pairing="half_by_axis", split=(5, 3))],
        plain,
    )


@case
def fractional_grid(new):
    frequencies = new(D // 2).detach()
    cells = torch.arange(S, device=frequencies.device)[:, None]
    places = torch.cat(
        [(1 + cells // 3 * 0.3).expand(S, 5), (cells % 3 * 1.5 - 0.25).expand(S, 3)], 1
    )
    angles = (places * frequencies).repeat(1, 2)
    grid = {"grid": (2, 3), "split": (5, 3), "origin": (1, -0.25), "step": (0.3, 1.5)}
    return (
        (new(B, S, H, D),),
        lambda x: [apply(x, frequencies=frequencies, **grid)],
        lambda x: [turn(x, angles.cos(), angles.sin())],
    )


def build(name, device):
    inputs, ours, plain = CASES[name](lambda *shape: torch.randn(shape, device=device))
    return [x.clone().requires_grad_() for x in inputs], ours, plain


def with_gradients(function, inputs, order=1):
    found = list(function(*inputs))
    for step in range(order):
        loss = sum(y.sin().sum() for y in found[-len(inputs) if step else 0 :])
        found += torch.autograd.grad(loss, inputs, create_graph=order > 1)
    return found


@pytest.mark.parametrize("name", CASES)
def test_is_one_call_with_the_plain_result_and_gradients(name, device):
    inputs, ours, plain = build(name, device)
    before = calls(device)
    with torch.no_grad():
        assert_close(list(ours(*inputs)), plain(*inputs), atol=2e-5, rtol=1e-5)
    assert calls(device) == before + 1
    assert_close(with_gradients(ours, inputs), with_gradients(plain, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_transforms_second_derivatives_and_graphs_agree(name):
    inputs, ours, plain = build(name, "cpu")
    close = {"atol": 2e-3, "rtol": 2e-3}
    assert_close(with_gradients(ours, inputs, 2), with_gradients(plain, inputs, 2), **close)
    batched = torch.vmap(lambda *x: tuple(ours(*x)))(*(x[None] for x in inputs))
    assert_close([y[0] for y in batched], plain(*inputs), **close)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(plain, inputs), **close)


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_for_the_last_tensor_alone(name):
    inputs, ours, plain = build(name, "cpu")
    inputs = [*(x.detach() for x in inputs[:-1]), inputs[-1]]
    found, expected = (
        torch.autograd.grad(sum(y.sin().sum() for y in f(*inputs)), inputs[-1])
        for f in (ours, plain)
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "table_dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_stepwise_has_the_bits_of_the_formula(dtype, table_dtype, device):
    x = torch.randn(B, 50, H, D, device=device, dtype=dtype)
    cos, sin, table = tables(lambda *s: torch.randn(s, device=device, dtype=table_dtype), 50)
    expected = turn(x, cos, sin).to(dtype)
    assert torch.equal(apply(x, **table, rounding="stepwise"), expected)
    assert torch.equal(
        torch.vmap(lambda x: apply(x, **table, rounding="stepwise"))(x[None])[0], expected
    )
    if dtype == table_dtype != torch.float32:
        assert not torch.equal(apply(x, **table), expected)


def test_layer_norm_keeps_its_variance_under_a_large_mean(device):
    x = torch.randn(1, S, H, 64, device=device) + 1000
    expected = F.layer_norm(x.double(), (64,), eps=1e-6)
    assert_close(apply(x, norm="per_head", norm_kind="layer").double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(B, S, H, D), (B, 4, H, D)], {}, "or give each tensor a token_offset"),
        ([(B, S, H, D), (B, S, H, 8)], {}, "leaves 8 channels"),
        ([(B, S, H, D)], {"pairing": "interleaved_to_half", "inplace": True}, "moves channels"),
        ([(B, S, H, D)], {"pairing": "half_by_axis"}, "needs a split"),
        ([(B, S, H, D)], {"pairing": "half", "interleaved": True}, "exclude each other"),
        ([(B, S, H, D)], {"rounding": "twice"}, "'once', 'stepwise'"),
        ([(B, S, H, D)], {"grid": (S,), "step": (0.5,)}, "step needs frequencies"),
        ([(B, S, H, D)], {"norm_kind": "layer"}, "without norm"),
        ([(B, S, H, D)], {"cos": None, "sin": None, "norm": "per_head"}, "no coefficients"),
        ([(B, S, H, D)] * 2, {"norm": ("per_head", "across_heads")}, "a call for each"),
        ([(B, 2, H, D)] * 3, {"streams": 2}, "does not divide"),
        ([(B, 2, H, D), (B, 2, 1, D)], {"streams": 2}, "differ only in their tokens"),
        ([(B, 2, H, D)] * 2, {"streams": 2, "inplace": True}, "streams"),
        ([(B, 4, H, D)] * 2, {"streams": 2}, "has 6 rows"),
        (
            [(B, S, H, D)] * 2,
            {"norm": "per_head", "norm_weight": (torch.ones(H, D), torch.ones(D))},
            "vectors for each head",
        ),
    ],
)
def test_wrong_calls_name_their_cause(shapes, options, message):
    *_, table = tables(lambda *shape: torch.randn(shape))
    with pytest.raises(ValueError, match=message):
        apply(*map(torch.randn, shapes), **(table | options))
