"""The drop-ins for serving engines."""

import torch

from rope_jit.compat import (
    flashinfer,
    lightllm,
    sglang,
    vllm,
)
from support.cases.case import (
    Case,
    D,
    H,
    S,
    case,
    each,
    in_place,
    inexact,
    tables,
)
from support.oracle import (
    ladder,
    llama31_ladder,
    rms_norm,
    rotate,
    rotate_pairs,
)


@case
def lightllm_wide_tables_with_different_strides(device):
    _, cos, sin = tables(S, 24, device)
    sin = sin.T.contiguous().T
    ours = in_place(lambda q: lightllm.rotary_embedding_fwd(q, cos, sin))
    return Case([(S, H, 24)], ours, lambda q: rotate_pairs(q, cos[:, :12], sin[:, :12]))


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
    overwrites = in_place(
        lambda q, k: flashinfer.apply_rope_with_cos_sin_cache_inplace(ids, q, k, D, cache)
    )
    return Case(
        [(S, 4 * D), (S, 2 * D)] * 2,
        lambda q, k, *others: (
            *flashinfer.apply_rope_with_cos_sin_cache(ids, q, k, D, cache),
            *overwrites(*others),
        ),
        each(by_heads(lambda x: rotate(x, angles))),
        calls=2,
    )


@case
def flashinfer_ids(device):
    ids = torch.randint(10**6, (S,), device=device)
    angles = ids[:, None] / 4.0 * ladder(4, 500.0, device)
    overwrites = in_place(
        lambda q, k: flashinfer.apply_rope_pos_ids_inplace(q, k, ids, 8, True, 4, 500)
    )
    return inexact(
        [(S, 4, D), (S, 2, D)] * 2,
        lambda q, k, *rest: (
            *flashinfer.apply_rope_pos_ids(q, k, ids, 8, True, 4, 500),
            *overwrites(*rest),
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
