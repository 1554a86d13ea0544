"""The drop-ins for the libraries around Megatron, whose tensors begin with their tokens."""

import torch

from rope_jit.compat import (
    apex,
    ixformer,
    transformer_engine,
)
from support.cases.case import (
    B,
    Case,
    D,
    H,
    S,
    X,
    case,
    in_sbhd,
    inexact,
)
from support.oracle import (
    angle_table,
    per_channel,
    rotate,
    rotate_channels,
)


def by_angles(freqs, tokens=S):
    angles = freqs[:tokens].double()
    return lambda x: rotate_channels(x, angles.cos(), angles.sin())


@case
def ixformer_partners_with_different_angles(device):
    freqs = torch.randn(S + 2, 1, 1, 8, device=device)
    return inexact(
        [(S, B, H, D)],
        lambda t: ixformer.fused_apply_rotary_pos_emb(t, freqs, True),
        by_angles(freqs),
    )


@case
def apex_cached_and_packed(device):
    freqs = torch.randn(S, 1, 1, 8, device=device)
    cos, sin = freqs.cos(), freqs.sin()
    bounds = torch.tensor([0, 2, 2, 6], device=device, dtype=torch.int32)
    packed = freqs[[0, 1, 0, 1, 2, 3], 0]
    return inexact(
        [(S, B, H, D), (S, H, D)],
        lambda a, b: (
            apex.fused_apply_rotary_pos_emb_cached(a, cos, sin, True),
            apex.fused_apply_rotary_pos_emb_thd(b, bounds, freqs),
        ),
        lambda a, b: (rotate_channels(a, cos, sin), by_angles(packed)(b)),
        calls=2,
    )


@case
def apex_rows_and_columns(device):
    by_row = torch.rand(2, 1, 2, 1, D // 2, device=device)
    by_column = torch.rand(2, 1, 5, 1, D // 2, device=device)

    def formula(t):
        t = rotate_channels(t, *by_row[:, :, [0, 0, 0, 1, 1, 1]])
        return rotate_channels(t, *by_column[:, :, [0, 1, 2, 0, 1, 2]], start=D // 2)

    return Case(
        X,
        lambda t: apex.fused_apply_rotary_pos_emb_2d(t, 2, 3, *by_row, *by_column),
        formula,
    )


@case
def ixformer_cache_in_both_modes(device):
    cos, sin = torch.rand(2, S + 2, 8, device=device)
    return Case(
        X * 2,
        lambda *xs: [ixformer.fused_apply_rotary_pos_emb_cache(xs[m], cos, sin, m) for m in (0, 1)],
        lambda *xs: [rotate_channels(xs[m], cos[:S, None], sin[:S, None], m) for m in (0, 1)],
        calls=2,
    )


@case
def ixformer_split(device):
    freqs = torch.randn(S + 2, 1, 1, D, device=device)

    def formula(mixed):
        q, k, v = (x.expand(S, B, 2, 3, D).flatten(2, 3) for x in mixed.split([3, 1, 1], 3))
        return by_angles(freqs)(q), by_angles(freqs)(k), v

    return inexact(
        [(S, B, 2, 5, D)], lambda x: ixformer.fused_apply_split_rotary_pos_emb(x, freqs), formula
    )


@case
def transformer_engine_start_positions(device):
    angles = angle_table(20, 4, device).float()
    freqs, starts = per_channel(angles, True)[:, None, None], torch.tensor([3, 11], device=device)
    rows = starts[:, None] + torch.arange(S, device=device)
    return inexact(
        X,
        lambda t: transformer_engine.apply_rotary_pos_emb(t, freqs, "bshd", starts, True),
        lambda t: rotate(t, angles[rows], True),
    )


@case
def transformer_engine_context_parallel(device):
    angles = angle_table(20, D // 2, device).float()
    freqs = per_channel(angles, False)[:, None, None]
    bounds = torch.tensor([0, 12, 18], device=device, dtype=torch.int32)
    # Rank 1 of 3 holds chunks 1 and 4 of six.
    padded, packed = angles[[3, 4, 5, 12, 13, 14]], angles[[2, 3, 8, 9, 1, 4]]
    rope = transformer_engine.apply_rotary_pos_emb
    return inexact(
        [(S, B, H, D), (S, H, D)],
        lambda a, b: (
            rope(a, freqs, cp_size=3, cp_rank=1),
            rope(b, freqs, "thd", fused=True, cu_seqlens=bounds, cp_size=3, cp_rank=1),
        ),
        lambda a, b: (in_sbhd(lambda x: rotate(x, padded))(a), rotate(b, packed)),
        calls=2,
    )


def split_by_groups(qkv, q_angles, k_angles, interleaved):
    """Of [B, S, groups, 5 * D], with three queries in each group."""
    q, k, v = qkv.unflatten(-1, (5, D)).split([3, 1, 1], 3)
    q, k = (
        rotate(q.flatten(2, 3), q_angles, interleaved),
        rotate(k[:, :, :, 0], k_angles, interleaved),
    )
    return q, k, v[:, :, :, 0]


@case
def transformer_engine_qkv_with_two_tables(device):
    angles = torch.randn(2, 20, 4, device=device)
    q_freqs, k_freqs = per_channel(angles, True)[:, :, None, None]
    starts = torch.tensor([3, 11], device=device)
    rows = starts[:, None] + torch.arange(S, device=device)
    rope = transformer_engine.apply_fused_qkv_rotary_pos_emb
    return inexact(
        [(B, S, 2, 5 * D)],
        lambda qkv: rope(qkv, q_freqs, k_freqs, [3 * D, D, D], "bshd", starts, True),
        lambda qkv: split_by_groups(qkv, *angles[:, rows], True),
        calls=2,
    )


@case
def transformer_engine_qkv_with_one_table(device):
    angles = angle_table(20, D // 2, device).float()
    freqs, own = per_channel(angles, False)[:, None, None], angles[[3, 4, 5, 12, 13, 14]]
    rope = transformer_engine.apply_fused_qkv_rotary_pos_emb
    return inexact(
        [(S, B, 2, 5 * D)],
        lambda qkv: rope(qkv, freqs, freqs, [3 * D, D, D], cp_size=3, cp_rank=1),
        lambda qkv: [
            y.transpose(0, 1) for y in split_by_groups(qkv.transpose(0, 1), own, own, False)
        ],
    )
