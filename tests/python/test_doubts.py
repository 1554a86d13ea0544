"""Shapes with two readings keep their result and warn once; each cure that is named is silent."""

import pytest
import torch

from oracle import (
    SINE_OR_NORM_SLACK,
    angle_table,
    assert_within_bound,
    grid_angles,
    ladder,
    polar,
    rotate,
    warned_once,
)
from rope_jit import RopeWarning, apply
from rope_jit.compat import comfy, diffusers, lightllm, transformers, wan


def half_split_tables(angles):
    return angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)


@pytest.mark.parametrize(("page", "word"), [(16, "repeated"), (4, "summed")])
def test_a_cache_whose_rows_could_be_heads(device, page, word):
    k, slots = torch.randn(1, 8, 64, device=device), torch.tensor([17], device=device)
    options = {"frequencies": ladder(32, device=device), "slots": slots, "offset": 3}
    as_read, asked, heads_first = torch.zeros(3, 5, 8, page, 64, device=device)
    rotated = rotate(k.double(), 3 * options["frequencies"])[0]
    words = word, "cache.transpose(1, 2)", "cache.unsqueeze(2)"
    warned_once(lambda: apply(k, out=as_read, **options), *words)
    spread = rotated.repeat_interleave(2, 0) if page == 16 else rotated.view(4, 2, 64).sum(1)
    assert_within_bound(as_read[2, 1], spread, 2 * SINE_OR_NORM_SLACK)
    apply(k, out=asked.unsqueeze(2), **options)
    assert torch.equal(asked, as_read)
    apply(k, out=heads_first.transpose(1, 2), **options)
    assert_within_bound(heads_first[17 // page, :, 17 % page], rotated, SINE_OR_NORM_SLACK)


def test_the_layout_of_a_heads_first_cache_is_not_in_doubt():
    k, cache = torch.randn(1, 8, 64), torch.zeros(4, 8, 16, 64)
    apply(k, frequencies=ladder(32), out=cache, slots=torch.tensor([17]), layout="bhsd")
    assert torch.equal(cache[1, :, 1], k[0])


def test_tables_of_transformers_that_match_the_heads(device):
    x, angles = torch.randn(1, 8, 4, 64, device=device), angle_table(8, 32, device)
    flipped, rope = x.transpose(1, 2), transformers.apply_rotary_pos_emb
    cos, sin = half_split_tables(angles)
    by_head = rotate(flipped.double(), angles[:4])
    q, _ = warned_once(lambda: rope(x, x, cos[None], sin[None]), "8 rows", "unsqueeze_dim=2")
    assert_within_bound(q.transpose(1, 2), by_head)
    q, _ = warned_once(lambda: rope(flipped, flipped, cos, sin), "4 tokens of 8", "cos[None]")
    assert_within_bound(q, by_head)
    by_token = rotate(x.double(), angles)
    assert_within_bound(rope(x, x, cos[None], sin[None], unsqueeze_dim=2)[0], by_token)
    assert_within_bound(rope(flipped, flipped, cos[None], sin[None])[0].transpose(1, 2), by_token)
    assert_within_bound(rope(flipped, flipped, cos[:4], sin[:4])[0], by_head)
    assert_within_bound(rope(flipped, flipped, cos[:7], sin[:7])[0], by_head)


def test_tables_of_diffusers_that_match_the_heads(device):
    x, angles = torch.randn(1, 8, 4, 64, device=device), angle_table(8, 32, device)
    flipped, rope = x.transpose(1, 2), diffusers.apply_rotary_emb
    tables = [table.repeat_interleave(2, 1) for table in (angles.cos(), angles.sin())]
    by_head = rotate(flipped.double(), angles[:4], True)
    y = warned_once(lambda: rope(x, tables), "sequence_dim=1")
    assert_within_bound(y.transpose(1, 2), by_head)
    y = warned_once(lambda: rope(flipped, polar(angles)[None], False), "x.transpose(1, 2)")
    assert_within_bound(y, by_head)
    assert_within_bound(rope(x, tables, sequence_dim=1), rotate(x.double(), angles, True))


def test_tables_of_the_other_drop_ins_that_match_the_heads():
    x, angles = torch.randn(1, 8, 4, 8), angle_table(8, 4)
    cos, sin = angles.cos(), angles.sin()
    matrices = torch.stack([cos, -sin, sin, cos], -1).view(1, 1, 8, 4, 2, 2)
    warned_once(lambda: comfy.apply_rope(x, x, matrices), "freqs_cis.transpose(-4, -5)")
    q, _ = comfy.apply_rope(x, x, matrices.transpose(-4, -5))
    assert_within_bound(q, rotate(x.double(), angles, True))
    heads_first = x[0].transpose(0, 1).clone()
    warned_once(lambda: lightllm.rotary_embedding_fwd(heads_first, cos, sin), "q.transpose(0, 1)")


def test_as_many_heads_as_tokens_and_a_long_table_for_apply_are_silent():
    x, angles = torch.randn(1, 8, 8, 64), angle_table(8, 32)
    cos, sin = half_split_tables(angles)
    expected = rotate(x.transpose(1, 2).double(), angles).transpose(1, 2)
    assert_within_bound(transformers.apply_rotary_pos_emb(x, x, cos[None], sin[None])[0], expected)
    assert_within_bound(diffusers.apply_rotary_emb(x, (cos, sin), True, -2), expected)
    short = apply(x[:, :, :4], cos=cos, sin=sin, layout="bhsd", rotary_dim=64)
    assert_within_bound(short, expected[:, :, :4])


def test_a_grid_with_more_tokens_than_the_tensor(device):
    x, table = torch.randn(1, 8, 4, 64, device=device), angle_table(9, 32, device)
    grid, freqs = torch.tensor([[2, 2, 4]]), polar(table)
    y = warned_once(lambda: wan.rope_apply(x, grid, freqs), "16", "rope_apply_triton", "sp_rank")
    assert_within_bound(y, rotate(x.double(), grid_angles(table, [(2, 2, 4)], 16)[:, :8], True))
    options = {"table": freqs, "grid": (2, 2, 4), "interleaved": True}
    warned_once(lambda: apply(x, **options), "token_offset")
    assert torch.equal(apply(x, token_offset=0, **options), y)
    parts = freqs.real, freqs.imag
    warned_once(lambda: wan.rope_apply_triton(x, grid, parts, sp_size=2), "sp_rank")
    assert torch.equal(wan.rope_apply_triton(x, grid, parts, 2, 0), y)


def test_three_dimensions_that_are_said_to_have_heads_first(device):
    x, frequencies = torch.randn(2, 8, 64, device=device), ladder(32, device=device)
    y = warned_once(
        lambda: apply(x, frequencies=frequencies, layout="bhsd"), "x[None]", "layout='thd'"
    )
    assert torch.equal(y, apply(x, frequencies=frequencies, layout="thd"))
    angles = torch.arange(8, device=device)[:, None] * frequencies
    meant = apply(x[None], frequencies=frequencies, layout="bhsd")[0].transpose(0, 1)
    assert_within_bound(meant, rotate(x.transpose(0, 1).double(), angles), SINE_OR_NORM_SLACK)


def test_a_split_that_cannot_be_dealt(device):
    x, ids = torch.randn(1, 1, 1, 16, device=device), torch.tensor([[1], [2], [3]], device=device)
    options = {"frequencies": torch.ones(8, device=device), "positions": ids, "round_robin": True}
    y = warned_once(lambda: apply(x, split=(1, 1, 6), **options), "[1, 1, 6]", "[5, 1, 2]")
    angles = torch.tensor([[1.0, 2, 3, 1, 1, 3, 1, 1]], device=device)
    assert_within_bound(y, rotate(x.double(), angles), SINE_OR_NORM_SLACK)
    assert torch.equal(apply(x, split=(5, 1, 2), **options), y)


def test_options_of_a_norm_that_is_not_there():
    x, options = torch.randn(1, 2, 2, 8), {"frequencies": ladder(4)}
    warned_once(lambda: apply(x, norm_eps=0.1, **options), "norm_eps", "without norm")
    warned_once(lambda: apply(x, norm_offset=1, **options), "norm_offset", "without norm")
    warned_once(lambda: apply(x, norm="per_head", norm_offset=1, **options), "norm_weight")


def test_repeating_columns_are_read_as_pairs_in_silence():
    x, angles = torch.randn(1, 4, 2, 128), torch.randn(4, 16).double().repeat(1, 2)
    assert_within_bound(apply(x, cos=angles.cos(), sin=angles.sin()), rotate(x.double(), angles))


def test_the_check_reports_repeating_columns(run_python, device):
    result = run_python(
        """
        import os
        import torch
        from rope_jit import apply

        x, a = torch.randn(1, 4, 2, 128), torch.randn(4, 16)
        x, a = x.to(os.environ["DEVICE"]), a.to(os.environ["DEVICE"])
        halves, neighbours = a.repeat(1, 2), a.repeat_interleave(2, 1)
        y = apply(x, cos=halves.cos(), sin=halves.sin())
        apply(x, angles=neighbours, interleaved=True)
        assert torch.equal(y, apply(x, cos=halves.cos(), sin=halves.sin(), rotary_dim=64))
        apply(x, angles=halves, rotary_dim=32)
        apply(x, angles=a)
        apply(x, angles=0 * a)
        apply(x, angles=a.repeat(1, 8))
        """,
        ROPE_JIT_CHECK="1",
        DEVICE=device,
    )
    assert result.stderr.count("RopeWarning") == result.stderr.count("rotary_dim=32 for") == 2


def test_a_line_warns_once_whatever_its_shapes_and_each_line_warns():
    options = {"frequencies": ladder(4), "layout": "bhsd"}
    with pytest.warns(RopeWarning) as caught:  # noqa: PT031
        for tokens in (2, 3):
            apply(torch.ones(tokens, 4, 8), **options)
            apply(torch.ones(tokens, 4, 8), **options)
    assert [warning.lineno - caught[0].lineno for warning in caught] == [0, 1]


def test_a_warning_that_is_an_error_comes_every_time_and_before_the_write():
    x = torch.ones(2, 4, 8)
    for _ in range(2):
        with pytest.raises(RopeWarning):
            apply(x, frequencies=ladder(4), layout="bhsd", inplace=True)
    assert (x == 1).all()


def test_a_wrong_call_gets_its_error_and_no_warning():
    with pytest.raises(ValueError, match="rotary_dim is 10"):
        apply(torch.ones(2, 4, 8), frequencies=ladder(5), layout="bhsd")


def test_a_recorded_call_warns_once_and_its_backward_never():
    x = torch.ones(2, 4, 8, requires_grad=True)
    y = warned_once(lambda: apply(x, frequencies=ladder(4), layout="bhsd"), "x[None]")
    y.backward(y.detach())
    torch.testing.assert_close(x.grad, x.detach())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_warns_from_the_graph_of_right_calls(backend):
    torch.compiler.reset()
    tables = half_split_tables(angle_table(8, 3))
    rope = lambda x: diffusers.apply_rotary_emb(x, tables)  # noqa: E731
    compiled = torch.compile(rope, fullgraph=True, backend=backend)
    right, swapped = torch.ones(1, 4, 7, 6), torch.ones(1, 8, 4, 6)
    torch._dynamo.mark_dynamic(right, (1, 2))
    compiled(right)
    with torch.compiler.set_stance("fail_on_recompile"):
        warned_once(lambda: compiled(swapped), "sequence_dim=1")
