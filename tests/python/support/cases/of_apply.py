"""Every option of `apply`."""

from functools import partial

import torch

from rope_jit import apply
from support.cases.case import (
    QK,
    B,
    Case,
    D,
    H,
    S,
    X,
    case,
    each,
    in_bhsd,
    in_place,
    in_sbhd,
    inexact,
)
from support.oracle import (
    angle_table,
    grid_angles,
    ladder,
    pick,
    polar,
    rms_norm,
    rotate,
    rotate_channels,
    rotate_pairs,
)


@case
def window_and_conjugate(device):
    angles = angle_table(20, 4, device)
    options = {"rotary_dim": 8, "rotary_offset": 6, "offset": 3, "conjugate": True}
    ours = partial(apply, cos=angles.cos(), sin=angles.sin(), **options)
    return Case(QK, ours, each(lambda x: rotate(x, -angles[3 : 3 + S], start=6)))


@case
def table_per_sample_and_head(device):
    cos, sin = torch.rand(2, B, H, S, D, device=device)
    ours = partial(apply, cos=cos, sin=sin, layout="bhsd", interleaved=True)
    return Case([(B, H, S, D)], ours, lambda x: rotate_channels(x, cos, sin, True))


@case
def fractional_positions_from_frequencies(device):
    frequencies = ladder(D // 2, device=device)
    positions = torch.randn(B, S, device=device) * 1000
    angles = positions[..., None] * frequencies
    ours = partial(apply, frequencies=frequencies, scale=1.25, positions=positions)
    return inexact(X, ours, lambda x: 1.25 * rotate(x, angles))


@case
def round_robin_ids(device):
    table = angle_table(20, D // 2, device)
    ids = torch.randint(20, (3, B, S), device=device, dtype=torch.int32)
    angles = pick(table, ids, [0, 1, 2, 0, 1, 2, 0, 0])
    ours = partial(apply, table=polar(table), positions=ids, split=(4, 2, 2), round_robin=True)
    return Case(QK, ours, each(lambda x: rotate(x, angles)))


@case
def grid_with_start_frames_on_the_device(device):
    table = angle_table(20, D // 2, device)
    starts = torch.tensor([2, 9], device=device)
    angles = torch.cat([grid_angles(table, [(2, 2)], S, (n, 1), (5, 3)) for n in (2, 9)])
    ours = partial(apply, table=polar(table), grid=(2, 2), origin=(starts, 1), split=(5, 3))
    return Case(X, ours, lambda x: rotate(x, angles))


@case
def text_tokens_pass_through(device):
    table = angle_table(20, D // 2, device)
    angles = torch.cat([table.new_zeros(2, D // 2), table[: S - 2]])
    ours = partial(apply, angles=table, token_range=(2, None), layout="sbhd")
    return inexact([(S, B, H, D)], ours, in_sbhd(lambda x: rotate(x, angles)))


@case
def heads_repeated_and_widened(device):
    table = angle_table(S, D // 2, device)
    ours = partial(apply, table=polar(table), out_heads=(None, 4), out_dtype=torch.float32)
    return Case(
        QK,
        ours,
        lambda q, k: (rotate(q, table), rotate(k, table).repeat_interleave(2, 2)),
        out_dtype=torch.float32,
    )


@case
def flat_heads_summed(device):
    table = angle_table(S, D // 2, device)
    ours = partial(apply, table=polar(table), head_dim=D, out_heads=2)

    def formula(x):
        return rotate(x.unflatten(-1, (4, D)), table).unflatten(1, (2, 2)).sum(2).flatten(1)

    return Case([(S, 4 * D)], ours, formula, slack=2.0**-20)


@case
def views_of_one_buffer_in_place(device):
    table = angle_table(S, D // 2, device)
    cos, sin = table.cos(), table.sin()
    ours = in_place(lambda x: apply(x[:, :, 0], x[:, :, 1], cos=cos, sin=sin, inplace=True))

    def formula(x):
        q, k, v = x.unbind(2)
        return torch.stack([rotate_pairs(q, cos, sin), rotate_pairs(k, cos, sin), v], 2)

    return Case([(B, S, 3, H, D)], ours, formula)


@case
def cache_slices(device):
    table = angle_table(S, D // 2, device)
    freqs = polar(table)

    def ours(q, k, v):
        cache = k.new_zeros(2, B, S + 3, 2, D)
        out = (None, cache[0, :, 2:-1], cache[1, :, 2:-1])
        return apply(q, k, v, table=freqs, rotate=(True, True, False), out=out)[0], cache

    def formula(q, k, v):
        written = torch.stack([rotate(k, table), v])
        return rotate(q, table), torch.nn.functional.pad(written, (0, 0, 0, 0, 2, 1))

    return Case([*QK, QK[1]], ours, formula)


@case
def norm_across_heads(device):
    table = angle_table(20, D // 2, device)
    freqs, angles = polar(table), grid_angles(table, [(1, 2, 2)], S)

    def ours(q, k, v, q_weight, k_weight):
        norm = {"norm": "across_heads", "norm_weight": (q_weight, k_weight, None), "norm_eps": 0.01}
        return apply(q, k, v, table=freqs, grid=(1, 2, 2), rotate=(True, True, False), **norm)

    def formula(q, k, v, *weights):
        q, k = (
            rms_norm(x, w.view(-1, D), (2, 3), 0.01) for x, w in zip((q, k), weights, strict=True)
        )
        return rotate(q, angles), rotate(k, angles), v

    return inexact([*QK, QK[1], (4 * D,), (2 * D,)], ours, formula)


@case
def norm_per_head_with_offset(device):
    table = angle_table(S, D // 4, device)
    options = {"table": polar(table), "layout": "bhsd", "norm": "per_head", "norm_offset": 1.0}
    return inexact(
        [(B, H, S, D), (D,)],
        lambda x, weight: apply(x, norm_weight=weight, **options),
        lambda x, weight: in_bhsd(lambda y: rotate(y, table))(rms_norm(x, 1 + weight)),
    )
