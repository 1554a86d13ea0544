"""The drop-ins for transformers and Liger."""

import torch

from rope_jit.compat import (
    liger,
    transformers,
)
from support.cases.case import (
    BHSD,
    QK,
    B,
    Case,
    D,
    S,
    case,
    each,
    in_bhsd,
)
from support.oracle import (
    angle_table,
    per_channel,
    pick,
    polar,
    rotate,
    rotate_channels,
    rotate_pairs,
    sections,
)


@case
def transformers_partial(device):
    cos, sin = per_channel(torch.rand(2, B, S, D // 4, device=device), False)
    return Case(
        BHSD,
        lambda q, k: transformers.apply_rotary_pos_emb(q, k, cos, sin),
        each(lambda x: rotate_channels(x, cos[:, None], sin[:, None])),
    )


@case
def transformers_multimodal(device):
    cos, sin = torch.rand(2, 3, B, S, D, device=device)
    axes = per_channel(torch.tensor([0, 0, 1, 1, 1, 2, 2, 2]), False).tolist()
    mixed = [torch.stack([t[a, ..., c] for c, a in enumerate(axes)], -1) for t in (cos, sin)]
    return Case(
        QK,
        lambda q, k: transformers.apply_multimodal_rotary_pos_emb(q, k, cos, sin, [2, 3, 3], 2),
        each(lambda x: rotate_channels(x, mixed[0][:, :, None], mixed[1][:, :, None])),
    )


@case
def liger_reads_left_halves(device):
    cos, sin = torch.rand(2, B, S, D, device=device)
    left = cos[..., : D // 2], sin[..., : D // 2]
    text = in_bhsd(lambda x: rotate_pairs(x, *left))
    return Case(
        [*BHSD, (S, 4, D), (S, 2, D)],
        lambda q, k, *vision: (
            *liger.liger_rotary_pos_emb(q, k, cos, sin),
            *liger.liger_rotary_pos_emb_vision(*vision, cos[0], sin[0]),
        ),
        lambda q, k, *vision: (
            *map(text, (q, k)),
            *(rotate_pairs(x, left[0][0], left[1][0]) for x in vision),
        ),
        calls=2,
    )


@case
def liger_multimodal(device):
    table = angle_table(20, D // 2, device)
    ids = torch.randint(20, (3, B, S), device=device)
    angles, mixed = per_channel(table[ids], False), pick(table, ids, sections([2, 3, 3]))
    cos, sin = angles.cos().float(), angles.sin().float()
    return Case(
        BHSD,
        lambda q, k: liger.liger_multimodal_rotary_pos_emb(q, k, cos, sin, [2, 3, 3]),
        each(in_bhsd(lambda x: rotate(x, mixed))),
    )


@case
def liger_llama4_with_rows_for_each_sample(device):
    angles = torch.randn(B, S, D // 2, device=device, dtype=torch.float64)
    text, vision = polar(angles), polar(angles[0, :, None])
    return Case(
        QK * 2,
        lambda q, k, *others: (
            *liger.liger_llama4_text_rotary_pos_emb(q, k, text),
            *liger.liger_llama4_vision_rotary_pos_emb(*others, vision),
        ),
        lambda *xs: [rotate(x, angles if i < 2 else angles[0], True) for i, x in enumerate(xs)],
        calls=2,
    )
