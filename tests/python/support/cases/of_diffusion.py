"""The drop-ins for image and video models."""

import torch

from rope_jit.compat import (
    comfy,
    diffusers,
    wan,
)
from support.cases.case import (
    BHSD,
    QK,
    B,
    Case,
    D,
    H,
    S,
    X,
    case,
    each,
    inexact,
)
from support.oracle import (
    angle_table,
    grid_angles,
    polar,
    rms_norm,
    rotate,
    rotate_by_matrices,
    rotate_channels,
)

GRIDS = [(2, 2, 3), (1, 3, 2)]


@case
def wan_causal_triton(device):
    table = angle_table(20, D // 2, device)
    grids, freqs, angles = (
        torch.tensor(GRIDS),
        polar(table),
        grid_angles(table, GRIDS, 13, (7, 0, 0)),
    )
    return Case(
        [(B, 13, H, D)],
        lambda x: wan.causal_rope_apply_triton(x, grids, freqs, start_frame=7),
        lambda x: rotate(x, angles, True),
    )


@case
def wan_upstream(device):
    table = angle_table(20, D // 2, device)
    grids, freqs = torch.tensor(GRIDS, device=device), polar(table)
    angles = grid_angles(table, GRIDS, 13)
    return Case(
        [(B, 13, H, D)],
        lambda x: wan.rope_apply(x, grids, freqs),
        lambda x: rotate(x, angles, True),
        out_dtype=torch.float32,
    )


@case
def wan_shard_with_padding_and_strided_tables(device):
    table = angle_table(20, D // 2, device)
    grids, freqs = torch.tensor(GRIDS), polar(table)
    parts, angles = (freqs.real, freqs.imag), grid_angles(table, GRIDS, 15)[:, 5:10]
    return Case(
        [(B, 5, H, D)],
        lambda x: wan.rope_apply_triton(x, grids, parts, 3, 1),
        lambda x: rotate(x, angles, True),
        out_dtype=torch.float32,
    )


@case
def diffusers_in_every_mode(device):
    cos, sin = torch.rand(2, S, D, device=device)
    angles = angle_table(S, D // 2, device)
    freqs = polar(angles)[None]
    return Case(
        [(B, H, S, D), *X, *X],
        lambda a, b, c: (
            diffusers.apply_rotary_emb(a, (cos, sin)),
            diffusers.apply_rotary_emb(b, (cos, sin), use_real_unbind_dim=-2, sequence_dim=1),
            diffusers.apply_rotary_emb(c, freqs, use_real=False),
        ),
        lambda a, b, c: (
            rotate_channels(a, cos, sin, True),
            rotate_channels(b, cos[:, None], sin[:, None]),
            rotate(c, angles, True),
        ),
        calls=3,
    )


@case
def comfy_tokens_first(device):
    matrices = torch.rand(1, S, 1, D // 2, 2, 2, device=device)
    formula = each(lambda x: rotate_by_matrices(x, matrices))
    return Case(QK, lambda q, k: comfy.apply_rope(q, k, matrices), formula)


@case
def comfy_norm(device):
    matrices = torch.rand(B, 1, S, D // 2, 2, 2, device=device)
    return inexact(
        [*BHSD, (D,), (D,)],
        lambda q, k, *weights: comfy.rms_rope(q, k, matrices, *weights, 0.01),
        lambda *xs: [
            rotate_by_matrices(rms_norm(xs[i], xs[i + 2], eps=0.01), matrices) for i in (0, 1)
        ],
    )


@case
def comfy_longer_keys_in_place(device):
    matrices = torch.rand(1, 1, S + 3, D // 2, 2, 2, device=device)
    return inexact(
        [(B, 4, S, D), (B, 2, S + 2, D), (D,), (D,)],
        lambda q, k, *weights: comfy.rms_rope_(q.clone(), k.clone(), matrices, *weights),
        lambda *xs: [
            rotate_by_matrices(rms_norm(x, weight), matrices[:, :, : x.shape[2]])
            for x, weight in zip(xs[:2], xs[2:], strict=True)
        ],
    )


@case
def comfy_one_row_and_a_part_of_the_head(device):
    matrices = torch.rand(B, 1, 1, 4, 2, 2, device=device)

    def formula(q, k, weights):
        normed = rms_norm(q, weights[::2]), rms_norm(k, weights[1::2])
        turned = [rotate_by_matrices(x[..., :8], matrices, False) for x in normed]
        return [torch.cat([y, x[..., 8:]], -1) for x, y in zip(normed, turned, strict=True)]

    return inexact(
        [*QK, (2 * D,)],
        lambda q, k, w: comfy.rms_rope_split_half(q, k, matrices, w[::2], w[1::2], rot_dim=8),
        formula,
    )
