"""8-bit outputs, scales and paged caches, against formulas in PyTorch."""

import pytest
import torch

from rope_jit import apply
from support.oracle import angle_table, engine_calls, rotate
from support.serving import (
    E4M3,
    E5M2,
    LARGEST,
    assert_quantised,
    blank,
    same_bits,
    ways_to_run,
)


@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_every_half_is_rounded_to_even_and_saturates(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).view(-1, 1, 64)
    angles = torch.zeros(len(x), 1, device=device)
    y = apply(x, angles=angles, rotate=False, out_dtype=dtype).float()
    if dtype == torch.int8:
        expected = x.float().nan_to_num(0).round().clamp(-128, 127)
    else:
        expected = x.float().clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype).float()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_six_tensors_take_scales_for_each_head(device, dtype):
    tensors = [torch.randn(2, 5, heads, 16, device=device) for heads in (4, 1, 2, 3, 2, 5)]
    scales = [torch.rand(2 * x.shape[2], device=device).add(0.1).div(40)[::2] for x in tensors]
    angles = angle_table(5, 8, device)
    outputs = apply(*tensors, angles=angles, out_dtype=dtype, out_scale=scales)
    for x, y, scale in zip(tensors, outputs, scales, strict=True):
        assert_quantised(y, rotate(x.double(), angles) / scale[:, None])


@ways_to_run
@pytest.mark.parametrize("csr", [False, True])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_a_decode_step_attends_to_a_paged_cache(device, layout, csr, run):
    # Pages have as many rows as heads, so only `cache_layout` tells the two apart.
    pages = torch.tensor([[4, 0, 2], [5, 1, 3]], device=device)
    k, v = torch.randn(2, 2, 9, 4, 16, device=device)
    q, angles = torch.randn(2, 4, 1, 16, device=device), angle_table(9, 8, device)
    kv = torch.zeros(6, 4, 4, 32, device=device)
    table = {"page_table": pages}
    if csr:
        table = {"page_table": pages.flatten().int(), "page_bounds": pages.new_tensor([0, 3, 6])}
    slots = torch.arange(9, device=device).expand(2, 9)

    def step(kv):
        options = {"angles": angles, "rotate": (True, False), "cache_layout": layout, **table}
        apply(k, v, out=kv.chunk(2, -1), slots=slots, **options)

    run(step, kv)
    by_token = kv if layout == "bshd" else kv.transpose(1, 2)
    cached = by_token[pages].flatten(1, 2)[:, :9].transpose(1, 2).chunk(2, -1)
    direct = rotate(k.double(), angles).float().transpose(1, 2), v.transpose(1, 2)
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(attend(q, *cached), attend(q, *direct), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bad", [-1, -(2**63)])
@pytest.mark.parametrize("name", ["slots", "page_table", "sequence_ids"])
def test_a_negative_index_marks_padding(device, name, bad):
    indices = {"slots": [1, 1], "page_table": [2, 0], "page_bounds": [0, 1, 2]}
    indices["sequence_ids"] = [0, 1]
    indices[name][0] = bad
    memory = blank(9, 2, 1, 8, dtype=E5M2, device=device)
    x, expected = torch.ones(2, 1, 8, device=device), memory.clone()
    options = {key: torch.tensor(value, device=device) for key, value in indices.items()}
    apply(x, angles=torch.zeros(2, 4, device=device), out=memory[3:6], **options)
    expected[3, 1] = x[1].to(E5M2)
    assert same_bits(memory, expected)


def test_flat_tensors_go_to_caches_of_four_dimensions(device):
    k, angles = torch.randn(3, 2, 8, device=device), angle_table(3, 4, device)
    cache, slots = torch.zeros(2, 2, 4, 8, device=device), torch.arange(5, 8, device=device)
    apply(k.flatten(1), head_dim=8, angles=angles, out=cache, slots=slots, cache_layout="bhsd")
    torch.testing.assert_close(cache[1, :, 1:].transpose(0, 1), apply(k, angles=angles))


X, IDS, PAGES = torch.ones(4, 2, 8), torch.arange(4), torch.zeros(1, 2, dtype=torch.int32)
CACHED = {"out": torch.ones(3, 2, 2, 8), "slots": IDS}


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("one for each head", {"out_dtype": E4M3, "out_scale": torch.ones(3)}),
        ("cache_layout is given without slots", {"cache_layout": "bhsd"}),
        ("cache_layout is 'HND'", {**CACHED, "cache_layout": "HND"}),
        ("without page_table", {**CACHED, "sequence_ids": IDS}),
        ("come with page_bounds", {**CACHED, "page_table": IDS}),
        ("give sequence_ids", {**CACHED, "page_table": PAGES.expand(2, 2)}),
        ("one entry per token", {**CACHED, "page_table": PAGES, "sequence_ids": IDS[:3]}),
        ("dimension of pages", {"out": torch.ones(4, 2, 8), "slots": IDS, "page_table": PAGES}),
    ],
)
def test_wrong_options_are_refused(message, options):
    before = engine_calls()
    with pytest.raises(ValueError, match=message):
        apply(X, angles=torch.ones(4, 4), **options)
    assert engine_calls() == before


@pytest.mark.parametrize("dtype", [E5M2, torch.int8], ids=str)
def test_an_eight_bit_output_has_no_gradient(dtype):
    with pytest.raises(ValueError, match="has no gradient"):
        apply(X.clone().requires_grad_(), angles=torch.ones(4, 4), out_dtype=dtype)


@ways_to_run
@pytest.mark.parametrize(("dtype", "blocks"), [(E4M3, 1), (E5M2, 2), (torch.int8, 4)], ids=str)
def test_each_token_gets_the_scales_of_its_blocks(device, dtype, blocks, run):
    x, angles = torch.randn(2, 5, 3, 32, device=device), angle_table(5, 16, device)
    scales = torch.empty(2, 5, 3, blocks, device=device)
    y = run(lambda s: apply(x, angles=angles, out_dtype=dtype, dynamic_scale=s), scales)
    exact = rotate(x.double(), angles).unflatten(-1, (blocks, -1))
    torch.testing.assert_close(scales, exact.abs().amax(-1).float() / LARGEST[dtype])
    assert_quantised(y, (exact / scales[..., None]).flatten(-2))


@pytest.mark.parametrize("span", ["token", "sequence"])
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_scales_keep_zeros_and_hide_no_infinity_or_nan(device, dtype, span):
    top, inf, nan = LARGEST[dtype], torch.inf, torch.nan
    rows = [[0, 0, 0, 0], [-inf, 1, 0, 0], [nan, 2 * top, 0, 0], [3 * top, 4, 0, 0]]
    x = torch.tensor([rows], device=device)
    scales = torch.full((1, 4, 1) if span == "token" else (1, 4), 7.0, device=device)
    options = {"scale_span": span, "scale_floor": 0.2, "scale_pow2": True, "out_dtype": dtype}
    version = scales._version
    y = apply(x, angles=x.new_zeros(1, 2), rotate=False, dynamic_scale=scales, **options)
    expected = x.new_tensor([0.25, nan, nan if dtype == torch.int8 else 2, 4])
    torch.testing.assert_close(scales.flatten(), expected, rtol=0, atol=0, equal_nan=True)
    assert scales._version > version
    restored = y[0].float() * scales.view(4, 1)
    assert restored[:, 0].isnan().tolist() == [False, True, True, False]
    assert not restored[0].any()


def test_scales_over_a_sequence_follow_the_norm(device):
    x, angles = torch.randn(2, 70, 6, 128, device=device).bfloat16(), angle_table(70, 64, device)
    scales = torch.full((2, 3), 1e9, device=device)
    options = {"dynamic_scale": scales, "scale_span": "sequence", "out_dtype": torch.int8}
    y = apply(x, angles=angles, norm="per_head", **options)
    exact = rotate(torch.nn.functional.rms_norm(x.double(), (128,), eps=1e-6), angles)
    torch.testing.assert_close(scales, exact.view(2, 70, 3, -1).abs().amax((1, 3)).float() / 127)
    assert_quantised(y, exact / scales.repeat_interleave(2, 1)[:, None, :, None])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("only an e4m3", {"dynamic_scale": torch.ones(4, 2, 1), "out_dtype": torch.float16}),
        ("exclude each other", {"dynamic_scale": torch.ones(4, 2, 1), "out_scale": 2.0}),
        ("blocks that divide", {"dynamic_scale": torch.ones(4, 2, 3)}),
        ("4 tokens", {"dynamic_scale": torch.ones(1, 2, 1)}),
        ("groups that divide", {"dynamic_scale": torch.ones(1, 3), "scale_span": "sequence"}),
        ("floor of scales", {"dynamic_scale": torch.ones(4, 2, 1), "scale_floor": 0.0}),
        ("no tensor has a dynamic_scale", {"scale_pow2": True}),
        ("only copied", {"write_back": True, "rotate": False}),
        ("other heads", {"write_back": True, "out_heads": 4}),
    ],
)
def test_wrong_scales_and_write_backs_are_refused(message, options):
    with pytest.raises(ValueError, match=message):
        apply(X, angles=torch.ones(4, 4), **{"out_dtype": E4M3, **options})


def test_a_write_back_has_no_gradient():
    with pytest.raises(ValueError, match="write_back has no gradient"):
        apply(X.clone().requires_grad_() * 1, angles=torch.ones(4, 4), write_back=True)
