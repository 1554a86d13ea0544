"""A call on no samples, tokens or heads works wherever the whole call does."""

import pytest
import torch

from rope_jit import apply
from support.oracle import ladder

INT8 = {"out_dtype": torch.int8}


def options_for(x):
    """The ways of placing tokens, and then the stages, for `x` [B, S, H, 8]."""
    batch, tokens, heads, _ = x.shape
    angles, weight = x.new_ones(tokens, 4), x.new_ones(8).requires_grad_()
    ids = torch.zeros(batch, tokens, dtype=torch.int64, device=x.device)
    yield {"angles": angles.expand(batch, -1, -1), "pairing": "interleaved_to_half"}
    yield {"angles": angles, "positions": ids, "norm": "per_head", "norm_weight": weight}
    yield {"angles": angles, "offset": ids.sum(1), "norm": "across_heads", "norm_kind": "layer"}
    yield {"angles": angles, "grid": (tokens, 1), "split": (2, 2), "out_heads": 2 * heads}
    yield {"angles": angles, "positions": ids.expand(2, -1, -1), "split": (2, 2)}
    yield {"frequencies": ladder(4, device=x.device), "context_parallel": (2, 1)}


@pytest.fixture(params=[(0, 2, 2, 8), (2, 0, 2, 8), (2, 2, 0, 8)], ids=["batch", "tokens", "heads"])
def empty(request, device):
    return torch.empty(request.param, device=device)


@pytest.mark.parametrize("learned", [False, True])
def test_forward_and_backward(empty, learned):
    for options in options_for(empty):
        x = empty.clone().requires_grad_()
        if learned and "angles" in options:
            options["angles"] = options["angles"].clone().requires_grad_()
        y = apply(x, **options)
        assert y.shape == (*x.shape[:2], options.get("out_heads", x.shape[2]), 8)
        y.sum().backward()
        assert x.grad.shape == x.shape


def test_outputs_of_every_kind(empty):
    batch, tokens, heads, _ = empty.shape
    rope = {"frequencies": ladder(4, device=empty.device)}
    slots = torch.arange(batch * tokens, device=empty.device)
    for options in [
        {"inplace": True},
        {"write_back": True},
        {"dynamic_scale": empty.new_empty(batch, tokens, heads, 1), **INT8},
        {"out": empty.new_empty(2, 2, heads, 8), "slots": slots},
        {"fused": (heads, 0)},
    ]:
        assert apply(empty, **rope, **options).shape[2:] == empty.shape[2:]
    scales = empty.new_ones(batch, heads)
    apply(empty, dynamic_scale=scales, scale_span="sequence", scale_floor=0.5, **INT8, **rope)
    assert (scales == 0.5).all()


@pytest.mark.parametrize("norm", [None, "per_head"])
@pytest.mark.parametrize("pairing", ["half", "interleaved_to_half"])
def test_an_empty_stream_adds_nothing(device, pairing, norm):
    text, image = (torch.randn(2, n, 2, 8, device=device, requires_grad=True) for n in (0, 3))
    options = {"frequencies": ladder(4, device=device), "pairing": pairing, "norm": norm}
    expected = apply(image, **options)
    for streams in [(text, image), (image, text)]:
        y = apply(*streams, streams=2, **options)
        assert torch.equal(y, expected)
        of_text, of_image = torch.autograd.grad(y, (text, image), y.detach().cos())
        assert of_text.shape == text.shape
        (wanted,) = torch.autograd.grad(expected, image, y.detach().cos(), retain_graph=True)
        torch.testing.assert_close(of_image, wanted)
