"""Every drop-in."""

import torch

from cases import QK, B, Case, D, H, S, case, each, in_place, in_sbhd, inexact
from oracle import (
    angle_table,
    grid_angles,
    ladder,
    per_channel,
    polar,
    rms_norm,
    rotate,
    rotate_by_matrices,
    rotate_channels,
    rotate_pairs,
)
from rope_jit.compat import (
    comfy,
    diffusers,
    flash_attn,
    flashinfer,
    ixformer,
    lightllm,
    transformer_engine,
    transformers,
    vllm,
    wan,
)

X = [(B, S, H, D)]
BHSD = [(B, 4, S, D), (B, 2, S, D)]
GRIDS = [(2, 2, 3), (1, 3, 2)]


def tables(rows, pairs, device):
    angles = angle_table(rows, pairs, device)
    return angles, angles.cos().float(), angles.sin().float()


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
def lightllm_wide_tables_with_different_strides(device):
    _, cos, sin = tables(S, 24, device)
    sin = sin.T.contiguous().T
    ours = in_place(lambda q: lightllm.rotary_embedding_fwd(q, cos, sin))
    return Case([(S, H, 24)], ours, lambda q: rotate_pairs(q, cos[:, :12], sin[:, :12]))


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
def flash_attn_offsets_that_leave_the_table(device):
    angles, cos, sin = tables(8, 4, device)
    offsets = torch.tensor([-2, 4], device=device, dtype=torch.int32)
    rows = torch.tensor([[0, 0, 0, 1, 2, 3], [4, 5, 6, 7, 0, 0]], device=device)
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


@case
def transformers_partial(device):
    cos, sin = torch.rand(2, B, S, D // 2, device=device)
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


def serving(pairs, device):
    angles, cos, sin = tables(20, pairs, device)
    ids = torch.randint(20, (S,), device=device)
    return ids, torch.cat([cos, sin], -1), angles[ids]


def by_heads(formula):
    return lambda x: formula(x.reshape(S, -1, D)).reshape(x.shape)


@case
def vllm_flat_window_inverse(device):
    ids, cache, angles = serving(4, device)
    ours = in_place(lambda q, k: vllm.rotary_embedding(ids, q, k, D, cache, False, 8, True))
    formula = by_heads(lambda x: rotate(x, -angles, True, 8))
    return Case([(S, 4 * D), (S, 2 * D)], ours, each(formula))


@case
def vllm_mixed_shapes_and_no_key(device):
    ids, cache, angles = serving(D // 2, device)

    def call(q, k, lone):
        vllm.rotary_embedding(ids, q, k, D, cache, True)
        vllm.rotary_embedding(ids.view(2, -1), lone, None, D, cache, True)

    shapes = [(S, 4, D), (S, 2 * D), (2, S // 2, H * D)]
    return Case(shapes, in_place(call), each(by_heads(lambda x: rotate(x, angles))), calls=2)


@case
def vllm_norm(device):
    ids, cache, angles = serving(D // 2, device)

    def ours(qkv, *weights):
        qkv = qkv.clone()
        vllm.fused_qk_norm_rope(qkv, 4, 2, 2, D, 1e-6, *weights, cache, True, ids)
        return qkv

    def formula(qkv, q_weight, k_weight):
        q, k, v = qkv.unflatten(1, (8, D)).split([4, 2, 2], 1)
        q, k = rotate(rms_norm(q, q_weight), angles), rotate(rms_norm(k, k_weight), angles)
        return torch.cat([q, k, v], 1).flatten(1)

    return inexact([(S, 8 * D), (D,), (D,)], ours, formula)


@case
def flashinfer_cache(device):
    ids, cache, angles = serving(D // 2, device)
    twin = in_place(
        lambda q, k: flashinfer.apply_rope_with_cos_sin_cache_inplace(ids, q, k, D, cache)
    )
    return Case(
        [(S, 4 * D), (S, 2 * D)] * 2,
        lambda q, k, *others: (
            *flashinfer.apply_rope_with_cos_sin_cache(ids, q, k, D, cache),
            *twin(*others),
        ),
        each(by_heads(lambda x: rotate(x, angles))),
        calls=2,
    )


@case
def flashinfer_ids(device):
    ids = torch.randint(10**6, (S,), device=device)
    angles = ids[:, None] / 4.0 * ladder(4, 500.0, device)
    twin = in_place(lambda q, k: flashinfer.apply_rope_pos_ids_inplace(q, k, ids, 8, True, 4, 500))
    return inexact(
        [(S, 4, D), (S, 2, D)] * 2,
        lambda q, k, *rest: (
            *flashinfer.apply_rope_pos_ids(q, k, ids, 8, True, 4, 500),
            *twin(*rest),
        ),
        each(lambda x: rotate(x, angles, True)),
        calls=2,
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
