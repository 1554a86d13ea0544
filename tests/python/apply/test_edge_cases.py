"""Small inputs of the kinds that have broken other RoPE kernels.

A probe holds (1, 0) in each pair, so that position p gives (cos p, sin p).
"""

import pytest
import torch

import rope_jit
from rope_jit import apply
from rope_jit.compat import flash_attn, wan
from support.oracle import angle_table, assert_within_bound, grid_angles, ladder, polar, rotate


def probe(*shape, device):
    return torch.tensor([1.0, 0.0], device=device).repeat(*shape, 1)


def assert_at(probed, positions):
    angles = torch.tensor(positions, dtype=torch.float64, device=probed.device)
    expected = torch.stack([angles.cos(), angles.sin()], -1)
    assert_within_bound(probed.reshape(-1, 2), expected.expand(probed.numel() // 2, 2), 2.0**-19)


def test_offsets_beyond_32_bits(device):
    x = torch.empty_strided((3, 1, 8), (2**30, 8, 1), dtype=torch.bfloat16, device=device)
    angles = angle_table(3, 4, device)
    expected = rotate(x.copy_(torch.randn(3, 1, 8)).double(), angles)
    assert_within_bound(apply(x, table=polar(angles), inplace=True), expected)


@pytest.mark.parametrize("shape", [(1, 65537, 1), (65537, 1, 1), (1, 1, 65537)])
def test_any_dimension_may_exceed_the_limits_of_a_launch_grid(device, shape):
    ones = torch.ones(shape[1], device=device, dtype=torch.int32)
    y = apply(probe(*shape, device=device), frequencies=ladder(1, device=device), positions=ones)
    assert_at(y, [1])


def test_unrotated_channels_of_a_view_keep_their_bits(device):
    x = torch.randn(96, device=device).as_strided((2, 2, 8), (48, 12, 1))
    x[0, 0, 4:].view(torch.int32).copy_(torch.tensor([0x7FC01234, -(2**31), 1, 0x7F800000]))
    angles = angle_table(2, 2, device)
    y = apply(x, table=polar(angles))
    assert torch.equal(y[..., 4:].view(torch.int32), x[..., 4:].view(torch.int32))
    assert_within_bound(y[..., :4], rotate(x[..., :4].double(), angles))


@pytest.mark.parametrize("shape", [(2, 3, 46), (2, 2, 64)])
def test_misaligned_tensors_and_tables(device, shape):
    def shifted(tensor):
        storage = tensor.new_full((tensor.numel() + 2,), 7)
        return storage, storage[1:-1].view(tensor.shape).copy_(tensor)

    angles = angle_table(2, shape[2] // 2, device)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    storage, out = shifted(torch.zeros_like(x))
    table = torch.cat([angles.cos(), angles.sin()], -1).float()
    apply(shifted(x)[1], table=shifted(table)[1], out=out)
    assert_within_bound(out, rotate(x.double(), angles))
    assert storage[0] == storage[-1] == 7


def test_empty_tensors(device):
    angles, q = angle_table(4, 4, device), torch.randn(4, 2, 8, device=device)
    y, nothing = apply(q, q.new_empty(4, 0, 8), table=polar(angles))
    assert_within_bound(y, rotate(q.double(), angles))
    assert nothing.shape == (4, 0, 8)

    launches = rope_jit.statistics().launches
    x, weight = q.new_empty(0, 2, 8).requires_grad_(), q.new_ones(8).requires_grad_()
    y = apply(x, table=polar(angles), norm="per_head", norm_weight=weight)
    assert rope_jit.statistics().launches == launches
    y.sum().backward()
    assert x.grad.shape == x.shape
    assert not weight.grad.any()


def test_rotary_widths(device):
    x = torch.randn(2, 2, 64, device=device)
    for width, columns in [(128, 64), (3, 3)]:
        with pytest.raises(ValueError, match=f"rotary_dim is {width}"):
            apply(x, angles=x.new_ones(2, columns), rotary_dim=width)
    angles = angle_table(2, 2, device)
    assert_within_bound(apply(x[..., :5], table=polar(angles)), rotate(x[..., :5].double(), angles))


def test_far_positions_are_not_rounded_under_autocast(device):
    positions, frequencies = [257, 131071, 1048575], ladder(64, device=device)
    ids = torch.tensor(positions, device=device)
    x = probe(3, 1, 64, device=device).view(3, 1, 128)
    with torch.autocast(device, torch.bfloat16):
        y = apply(x, frequencies=frequencies, positions=ids, interleaved=True)
    assert_at(y[..., :2], positions)
    assert_within_bound(y, rotate(x.double(), ids[:, None] * frequencies, True), 2.0**-19)


def test_an_id_of_minus_one_passes_through(device):
    ids = torch.tensor([0, 3, -1], device=device)
    table = polar(angle_table(4, 1, device))
    assert_at(apply(probe(3, 1, device=device), table=table, positions=ids), [0, 3, 0])


def test_tokens_after_the_last_sequence_pass_through(device):
    angles, bounds = angle_table(8, 1, device), torch.tensor([0, 2, 2, 5], device=device)
    x = probe(8, 1, device=device)
    y = flash_attn.apply_rotary(x, angles.cos(), angles.sin(), cu_seqlens=bounds, max_seqlen=3)
    assert_at(y, [0, 1, 0, 1, 2, 0, 0, 0])


def test_a_video_that_outruns_its_table_is_refused_and_works_from_frequencies(device):
    frequencies = ladder(3, device=device)
    table = torch.arange(1026, device=device)[:, None] * frequencies
    x, grid = torch.randn(1, 12, 2, 6, device=device), (12, 1, 1)
    with pytest.raises(ValueError, match=r"1024.*1026"):
        wan.causal_rope_apply_triton(x, torch.tensor([grid]), polar(table[:1024]), 1014)
    y = apply(x, frequencies=frequencies, grid=grid, origin=(1014, 0, 0))
    expected = rotate(x.double(), grid_angles(table, [grid], 12, (1014, 0, 0)))
    assert_within_bound(y, expected, 2.0**-19)
