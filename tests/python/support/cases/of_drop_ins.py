"""Every drop-in."""

import torch

from rope_jit.compat import (
    apex,
    comfy,
    diffusers,
    flash_attn,
    flashinfer,
    ixformer,
    liger,
    lightllm,
    sglang,
    transformer_engine,
    transformers,
    vllm,
    wan,
)
from support.cases.case import QK, B, Case, D, H, S, case, each, in_bhsd, in_place, in_sbhd, inexact
from support.oracle import (
    angle_table,
    grid_angles,
    ladder,
    llama31_ladder,
    per_channel,
    pick,
    polar,
    rms_norm,
    rotate,
    rotate_by_matrices,
    rotate_channels,
    rotate_pairs,
    sections,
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
def vllm_outputs(device):
    ids, cache, angles = serving(4, device)

    def ours(q, k):
        outputs = q.new_empty(q.shape), k.new_empty(k.shape)
        vllm.rotary_embedding_out(ids, q, k, *outputs, D, cache, False)
        return outputs

    return Case([(S, 4 * D), (S, 2 * D)], ours, each(by_heads(lambda x: rotate(x, angles, True))))


@case
def vllm_norm(device):
    ids, cache, angles = serving(D // 2, device)

    def ours(qkv, *weights):
        qkv = qkv.clone()
        vllm.fused_qk_norm_rope(qkv, 4, 2, 2, D, 1e-6, *weights, cache, True, ids, 4)
        return qkv

    def formula(qkv, q_weight, k_weight):
        q, k, v = qkv.unflatten(1, (8, D)).split([4, 2, 2], 1)
        q, k = rotate(rms_norm(q, q_weight), angles), rotate(rms_norm(k, k_weight), angles)
        return torch.cat([q, k, v], 1).flatten(1)

    return inexact([(S, 8 * D), (D,), (D,)], ours, formula)


@case
def sglang_yarn(device):
    ids = torch.randint(10**5, (S,), device=device, dtype=torch.int32)
    # Pairs 0 and 1 keep their frequency, 2 is halfway, and 3 on are four times slower.
    slowing = torch.tensor([1, 1, 0.625, 0.25, 0.25, 0.25], device=device)
    angles = ids[:, None] * (ladder(6, 500.0, device) * slowing)

    def ours(qkv, *weights):
        qkv = qkv.clone()
        sglang.fused_qk_norm_rope(qkv, 4, 2, 2, D, 0.1, *weights, 500, False, ids, 4, 1, 3, 1.5, 12)
        return qkv

    def formula(qkv, *weights):
        *qk, v = qkv.unflatten(1, (8, D)).split([4, 2, 2], 1)
        turn = 1.5 * angles.cos(), 1.5 * angles.sin(), True
        qk = [rotate_pairs(rms_norm(qk[i], weights[i], eps=0.1), *turn) for i in (0, 1)]
        return torch.cat([*qk, v], 1).flatten(1)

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
def flashinfer_llama31_by_sequence(device):
    bounds = torch.tensor([0, 2, 2, 6], device=device, dtype=torch.int32)
    offsets = torch.tensor([5000, 7, 0], device=device, dtype=torch.int32)
    ids = torch.tensor([5000, 5001, 0, 1, 2, 3], device=device)
    angles = ids[:, None] * llama31_ladder(D // 2, device=device)
    return inexact(
        [(S, 4, D), (S, 2, D)],
        lambda q, k: flashinfer.apply_llama31_rope(q, k, bounds, offsets),
        each(lambda x: rotate(x, angles)),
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
