"""The drop-ins for flash-attn."""

import torch

from rope_jit.compat import (
    flash_attn,
)
from support.cases.case import (
    B,
    Case,
    D,
    H,
    S,
    X,
    case,
    in_place,
    tables,
)
from support.oracle import (
    rotate,
)


@case
def flash_attn_offsets_from_padding_to_the_last_row(device):
    angles, cos, sin = tables(8, 4, device)
    offsets = torch.tensor([-1, 2], device=device, dtype=torch.int32)
    rows = torch.tensor([[0, 0, 1, 2, 3, 4], [2, 3, 4, 5, 6, 7]], device=device)
    return Case(
        X,
        lambda x: flash_attn.apply_rotary(x, cos, sin, offsets, interleaved=True, conjugate=True),
        lambda x: rotate(x, -angles[rows], True),
    )


@case
def flash_attn_packed_in_place(device):
    angles, cos, sin = tables(8, D // 2, device)
    bounds = torch.tensor([0, 2, 2, 5], device=device, dtype=torch.int32)
    rows = torch.tensor([1, 2, 1, 2, 3, 0, 0, 0], device=device)
    ours = in_place(lambda x: flash_attn.apply_rotary_emb(x, cos, sin, False, True, 1, bounds, 3))
    return Case([(8, H, D)], ours, lambda x: rotate(x, angles[rows]))


@case
def flash_attn_qkv(device):
    angles, cos, sin = tables(S + 1, 4, device)
    return Case(
        [(B, S, 3, H, D)],
        lambda x: flash_attn.apply_rotary_emb_qkv_(x.clone(), cos, sin, seqlen_offsets=1),
        lambda x: torch.stack([*(rotate(x[:, :, i], angles[1:]) for i in (0, 1)), x[:, :, 2]], 2),
    )


@case
def flash_attn_grouped_qkv_with_tables_for_k(device):
    angles, cos, sin = tables(S, D // 2, device)
    tables_k = (cos, -sin)

    def formula(x):
        q, k, v = x.split([4, 2, 2], 2)
        return torch.cat([rotate(q, angles, True), rotate(k, -angles, True), v], 2)

    ours = in_place(lambda x: flash_attn.apply_rotary_emb_qkv_(x, cos, sin, *tables_k, True, 0, 4))
    return Case([(B, S, 8, D)], ours, formula, calls=2)


@case
def flash_attn_kv(device):
    angles, cos, sin = tables(S, D // 2, device)
    return Case(
        [(B, S, 2, H, D)],
        lambda x: flash_attn.apply_rotary_emb_kv_(x.clone(), cos, sin),
        lambda x: torch.stack([rotate(x[:, :, 0], angles), x[:, :, 1]], 2),
    )
