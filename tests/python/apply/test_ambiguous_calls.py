"""A call with two readings is refused, and each way out that the refusal names is right."""

import re

import pytest
import torch

from rope_jit import apply
from rope_jit.compat import (
    comfy,
    diffusers,
    flash_attn,
    ixformer,
    liger,
    lightllm,
    transformers,
    wan,
)
from support.oracle import (
    SINE_OR_NORM_SLACK,
    angle_table,
    assert_within_bound,
    grid_angles,
    ladder,
    per_channel,
    polar,
    rotate,
)


def refused(*words):
    return pytest.raises(ValueError, match=".*".join(map(re.escape, words)))


def channel_tables(angles, interleaved=False):
    return per_channel(angles.cos(), interleaved), per_channel(angles.sin(), interleaved)


@pytest.mark.parametrize("page", [16, 4])
def test_heads_are_repeated_or_summed_into_a_cache_only_on_request(device, page):
    k, slots = torch.randn(1, 8, 64, device=device), torch.tensor([17], device=device)
    options = {"frequencies": ladder(32, device=device), "slots": slots, "offset": 3}
    asked, heads_first = torch.zeros(2, 5, 8, page, 64, device=device)
    with refused(f"{page} heads and its input 8", f"out_heads={page}", "cache_layout"):
        apply(k, out=asked, **options)
    assert not asked.any()
    rotated = rotate(k.double(), 3 * options["frequencies"])[0]
    apply(k, out=asked, out_heads=page, **options)
    spread = rotated.repeat_interleave(2, 0) if page == 16 else rotated.view(4, 2, 64).sum(1)
    assert_within_bound(asked[2, 1], spread, 2 * SINE_OR_NORM_SLACK)
    apply(k, out=heads_first, cache_layout="bhsd", **options)
    assert_within_bound(heads_first[17 // page, :, 17 % page], rotated, SINE_OR_NORM_SLACK)


def test_three_dimensions_may_end_in_flattened_heads():
    x, angles = torch.randn(1, 7, 256), angle_table(7, 32)
    tables = {"cos": angles.cos(), "sin": angles.sin()}
    with refused("[1, 7, 256]", "head_dim", "layout='thd'"):
        apply(x, **tables)
    flattened = apply(x, head_dim=64, **tables).view(1, 7, 4, 64)
    assert_within_bound(flattened, rotate(x.double().view(1, 7, 4, 64), angles))
    assert torch.equal(apply(x, layout="thd", **tables), x)  # Its one token is at position 0.


def test_a_slice_of_a_cache_needs_the_request_too():
    with refused("out_heads=2"):
        apply(torch.ones(4, 8, 16), frequencies=ladder(8), out=torch.zeros(16, 2, 16)[:4])


def test_the_layout_bhsd_may_be_that_of_a_cache_alone():
    k, cache = torch.randn(1, 8, 64), torch.zeros(4, 8, 16, 64)
    apply(k, frequencies=ladder(32), out=cache, slots=torch.tensor([17]), layout="bhsd")
    assert torch.equal(cache[1, :, 1], k[0])


def test_three_dimensions_that_are_said_to_have_heads_first():
    x, angles = torch.randn(2, 8, 64), angle_table(8, 32)
    with refused("x[None]", "'thd'"):
        apply(x, angles=angles, layout="bhsd")
    meant = apply(x[None], angles=angles, layout="bhsd")[0].transpose(0, 1)
    assert_within_bound(meant, rotate(x.transpose(0, 1).double(), angles), SINE_OR_NORM_SLACK)


def test_drop_ins_refuse_swapped_heads_and_tokens():
    x, angles = torch.randn(1, 8, 4, 16), angle_table(8, 8)
    flipped, (cos, sin) = x.transpose(1, 2), channel_tables(angles)
    matrices = torch.stack([cos, -sin, sin, cos], -1)[:, :8].view(1, 1, 8, 8, 2, 2)
    for way_out, function, *arguments in [
        ("unsqueeze_dim=2", transformers.apply_rotary_pos_emb, x, x, cos[None], sin[None]),
        ("cos[None]", transformers.apply_rotary_pos_emb, flipped, flipped, cos, sin),
        ("unsqueeze_dim=2", liger.liger_rotary_pos_emb, x, x, cos[None], sin[None]),
        ("sequence_dim=1", diffusers.apply_rotary_emb, x, (cos, sin)),
        ("x.transpose(1, 2)", diffusers.apply_rotary_emb, flipped, polar(angles)[None], False),
        ("freqs_cis.transpose(-4, -5)", comfy.apply_rope, x, x, matrices),
        ("q.transpose(0, 1)", lightllm.rotary_embedding_fwd, flipped[0], cos, sin),
    ]:
        with refused("8 rows", "4 tokens", way_out):
            function(*arguments)


def test_a_long_table_is_cut_only_where_the_original_cuts_it():
    x, angles = torch.randn(1, 2, 3, 16), angle_table(5, 8)
    cos, sin = (table[None] for table in channel_tables(angles))
    matrices = torch.stack([cos, -sin, sin, cos], -1)[:, :, :8].view(1, 1, 5, 8, 2, 2)
    for function, *arguments in [
        (transformers.apply_rotary_pos_emb, x, x, cos, sin),
        (liger.liger_rotary_pos_emb, x, x, cos, sin, torch.tensor([[2, 3, 4]])),
        (diffusers.apply_rotary_emb, x, (cos[0], sin[0])),
        (comfy.apply_rope_split_half1, x, matrices),
    ]:
        with refused("5 rows", "3 tokens"):
            function(*arguments)
    tokens_first = x.transpose(1, 2).double()
    y, _ = liger.liger_rotary_pos_emb(x, x, cos, sin)
    assert_within_bound(y.transpose(1, 2), rotate(tokens_first, angles[:3]))
    y = comfy.apply_rope1(x, matrices)
    assert_within_bound(y.transpose(1, 2), rotate(tokens_first, angles[:3], True))


def test_drop_ins_refuse_dimensions_that_their_originals_do_not_take():
    flat, packed, cos = torch.ones(4, 4, 8), torch.ones(1, 4, 3, 2, 8), torch.ones(4, 4)
    for function, *arguments in [
        (flash_attn.apply_rotary_emb, flat, cos, cos),
        (flash_attn.apply_rotary_emb, packed, cos, cos),
        (flash_attn.apply_rotary_emb_kv_, packed[:, :, 0], cos, cos),
        (diffusers.apply_rotary_emb, flat, (cos, cos), True, -1, 1),
        (ixformer.fused_apply_rotary_pos_emb_cache, flat, cos, cos),
    ]:
        with refused("has shape", "must be [B, S, "):
            function(*arguments)


def test_a_grid_with_more_tokens_than_the_tensor_needs_an_offset(device):
    x, table = torch.randn(1, 8, 4, 64, device=device), angle_table(9, 32, device)
    grid, freqs = torch.tensor([[2, 2, 4]]), polar(table)
    with refused("16 cells", "8 tokens", "token_offset", "sp_rank"):
        wan.rope_apply(x, grid, freqs)
    y = apply(x, table=freqs, grid=(2, 2, 4), interleaved=True, token_offset=0)
    assert_within_bound(y, rotate(x.double(), grid_angles(table, [(2, 2, 4)], 16)[:, :8], True))
    assert torch.equal(wan.rope_apply_triton(x, grid, (freqs.real, freqs.imag), 2, 0), y)


def test_a_split_that_cannot_be_dealt():
    x, ids = torch.randn(1, 1, 1, 16), torch.tensor([[1], [2], [3]])
    options = {"frequencies": torch.ones(8), "positions": ids, "round_robin": True}
    with refused("[1, 1, 6]", "[5, 1, 2]"):
        apply(x, split=(1, 1, 6), **options)
    expected = rotate(x.double(), torch.tensor([[1.0, 2, 3, 1, 1, 3, 1, 1]]))
    assert_within_bound(apply(x, split=(5, 1, 2), **options), expected, SINE_OR_NORM_SLACK)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"norm_eps": 1e-6}, ["norm_eps", "without norm"]),
        ({"norm_offset": 1}, ["norm_offset", "without norm"]),
        ({"norm": "per_head", "norm_offset": 1}, ["norm_offset", "norm_weight"]),
        ({"rotary_dim": 0}, ["rotary_dim is 0", "rotate=False", "None"]),
        ({"rotary_dim": [0]}, ["rotary_dim is 0"]),
    ],
)
def test_options_that_would_be_ignored(options, words):
    with refused(*words):
        apply(torch.ones(1, 2, 2, 8), frequencies=ladder(4), **options)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_table_per_channel_is_not_read_as_pairs(device, interleaved, learned):
    # No other test has these widths, so on a GPU these are the first calls of their kind.
    x, angles = torch.randn(1, 4, 2, 38, device=device), angle_table(4, 7, device)
    cos, sin = (table.requires_grad_(learned) for table in channel_tables(angles, interleaved))
    options = {"interleaved": interleaved}
    apply(x[:, :1], cos=cos[:1], sin=sin[:1], **options)  # Position 0 shows nothing.
    for table in [{"cos": cos, "sin": sin}, {"angles": per_channel(angles, interleaved)}]:
        with refused("rotary_dim=14 for channels", "rotary_dim=28 for pairs"):
            apply(x, **table, **options)
    for width, meant in [(14, angles), (28, per_channel(angles, interleaved))]:
        y = apply(x, cos=cos, sin=sin, rotary_dim=width, **options)
        assert_within_bound(y, rotate(x.double(), meant, interleaved))


@pytest.mark.parametrize("rope", [transformers.apply_rotary_pos_emb, liger.liger_rotary_pos_emb])
def test_a_table_per_pair_is_not_read_as_channels(device, rope):
    q, angles = torch.randn(1, 2, 4, 44, device=device), angle_table(4, 22, device)[None]
    with refused("22 columns", "do not repeat", "rotary_dim=44"):
        rope(q, q, angles.cos(), angles.sin())


def test_axes_that_share_a_ladder_are_no_table_per_channel():
    x, steps = torch.randn(1, 1024, 1, 16), angle_table(32, 4)
    angles = torch.cat([steps.repeat_interleave(32, 0), steps.repeat(32, 1)], -1)
    expected = rotate(x.double(), angles)
    assert_within_bound(apply(x, angles=angles), expected, SINE_OR_NORM_SLACK)
    by_axis = apply(x, angles=steps.repeat(1, 2), grid=(32, 32), split=(4, 4))
    assert_within_bound(by_axis, expected, SINE_OR_NORM_SLACK)


def test_a_compiled_graph_looks_at_no_values_but_keeps_the_other_refusals():
    torch.compiler.reset()
    x, angles = torch.randn(1, 4, 2, 16), angle_table(4, 4).repeat(1, 2)
    y = torch.compile(lambda: apply(x, angles=angles), fullgraph=True, backend="aot_eager")()
    assert torch.equal(y, apply(x, angles=angles, rotary_dim=16))
    rope = torch.compile(diffusers.apply_rotary_emb, backend="aot_eager", dynamic=True)
    tables = channel_tables(angle_table(4, 8))
    rope(x.transpose(1, 2), tables)
    with refused("sequence_dim=1"):
        rope(x, tables)
