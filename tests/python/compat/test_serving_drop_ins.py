"""The drop-ins that quantise or write a cache, against formulas in PyTorch."""

import pytest
import torch

from rope_jit.compat import flashinfer, sglang, torchao, vllm
from support.oracle import angle_table, assert_within_bound, per_channel, rotate
from support.serving import E4M3, E5M2, assert_quantised, blank, ways_to_run


class Step:
    """Five tokens at scattered positions, for 16 channels that rotate."""

    def __init__(self, device, neox=True):
        angles = angle_table(12, 8, device)
        self.device, self.neox = device, neox
        self.table = torch.cat([angles.cos(), angles.sin()], -1).float()
        self.ids = self.indices(7, 8, 0, 11, 3)
        self.angles = angles[self.ids]

    def indices(self, *values):
        return torch.tensor(values, device=self.device)

    def random(self, *shape):
        return torch.randn(5, *shape, device=self.device, dtype=torch.bfloat16)

    def rotated(self, x):
        heads = x.double().reshape(1, 5, -1, x.shape[-1])
        return rotate(heads, self.angles, interleaved=not self.neox).view(x.shape)


@ways_to_run
@pytest.mark.parametrize(("heads", "dtype", "nope"), [((), E4M3, 32), ((2,), E5M2, 0)])
def test_flashinfer_quantises_all_parts(device, run, heads, dtype, nope):
    step = Step(device, neox=bool(heads))
    q, k = step.random(4, 16 + nope), step.random(*heads, 16 + nope)
    function = flashinfer.rope_quantize_fp8 if heads else flashinfer.mla_rope_quantize_fp8

    def call(q, k):
        rest = (q[..., 16:], k[..., 16:]) if nope else (None, None)
        rope = step.table, step.ids, step.neox
        return function(q[..., :16], k[..., :16], *rest, *rope, dtype, 300.0, 0.5)

    q, k, outputs = step.rotated(q) * 300, step.rotated(k) * 0.5, run(call, q, k)
    for y, exact in zip(outputs, (q[..., :16], k[..., :16], q[..., 16:], k[..., 16:]), strict=True):
        assert y.dtype == dtype
        assert_quantised(y, exact)


@ways_to_run
@pytest.mark.parametrize("form", ["NHD", "HND", "latent"])
def test_flashinfer_appends_to_the_pages_of_each_sequence(device, run, form):
    step, latent = Step(device), form == "latent"
    q, k = step.random(4, 48), step.random(48) if latent else step.random(2, 48)
    v = None if latent else step.random(2, 48)
    page = {"NHD": (4, 2), "HND": (2, 4), "latent": (4,)}[form]
    widths = (32, 16) if latent else (48, 48)
    caches = [blank(5, *page, width, dtype=E4M3, device=device) for width in widths]
    table = step.indices(3, 0, 4), step.indices(0, 2, 3)
    # Both may go on after the tokens.
    places = step.indices(0, 0, 1, 1, -1, 9), step.indices(3, 4, 0, 2, 99, 99)

    def call(first, second):
        return flashinfer.rope_quantize_fp8_append_paged_kv_cache(
            *(q[..., :16], k[..., :16], q[..., 16:], k[..., 16:], v),
            *(step.table, step.ids, (first, second), *table, *places),
            quant_scale_q=2.0,
            quant_scale_kv=8.0,
            page_size=4,
            kv_layout="HND" if form == "HND" else "NHD",
        )

    outputs = run(call, *caches)
    for y, exact in zip(outputs, step.rotated(q).split([16, 32], -1), strict=True):
        assert_quantised(y, exact * 2)
    written = step.rotated(k).split([16, 32], -1)[::-1] if latent else (step.rotated(k), v.double())
    for cache, rows in zip(caches, written, strict=True):
        by_token = cache.transpose(1, 2) if form == "HND" else cache
        expected = torch.zeros(by_token.shape, device=device, dtype=torch.float64)
        expected[[3, 0, 4, 4], [3, 0, 0, 2]] = rows[:4] * 8
        assert_quantised(by_token, expected)


def test_flashinfer_refuses_caches_and_outputs_that_do_not_fit():
    step = Step("cpu")
    x, cache = step.random(2, 16), blank(3, 4, 2, 16, dtype=E4M3, device="cpu")
    paged = x, x, None, None, x, step.table, step.ids, (cache, cache.clone()), *[step.ids] * 4
    with pytest.raises(ValueError, match=r"pages of \[4, 2, 16\]"):
        flashinfer.rope_quantize_fp8_append_paged_kv_cache(*paged)
    with pytest.raises(ValueError, match="quant_scale_q is 0"):
        flashinfer.rope_quantize_fp8(x, x, None, None, step.table, step.ids, quant_scale_q=0)
    with pytest.raises(ValueError, match="k_rope_out is"):
        flashinfer.rope_quantize_fp8(x, x, None, None, step.table, step.ids, k_rope_out=cache)


@ways_to_run
@pytest.mark.parametrize("kind", ["auto", "fp8", "fp8_e5m2"])
def test_vllm_rotates_in_place_and_writes_the_latent_row(device, run, kind):
    step = Step(device, neox=False)
    q, k, latent = step.random(4, 16), step.random(16), step.random(32)
    exact = [torch.cat([step.rotated(x)[:4], x[4:]]) for x in (q, k)]
    dtype = torch.bfloat16 if kind == "auto" else torch.uint8
    cache = torch.zeros(3, 4, 48, device=device, dtype=dtype)
    slots, scale = step.indices(9, -1, 0, 6), torch.tensor([0.125], device=device)

    def call(q, k, cache):
        vllm.concat_and_cache_mla_rope_fused(
            step.ids, q, k, latent, step.table, False, slots, cache, kind, scale
        )

    run(call, q, k, cache)
    assert_within_bound(q, exact[0])
    assert_within_bound(k, exact[1])
    expected = torch.zeros(12, 48, device=device, dtype=torch.float64)
    expected[[9, 0, 6]] = torch.cat([latent, k if kind == "auto" else exact[1]], -1)[
        [0, 2, 3]
    ].double()
    if kind == "auto":
        assert torch.equal(cache.flatten(0, 1).double(), expected)
    else:
        assert_quantised(cache.flatten(0, 1).view(E4M3 if kind == "fp8" else E5M2), expected * 8)


@ways_to_run
@pytest.mark.parametrize(
    ("kind", "rotary_dim", "slots"),
    [("auto", 16, (9, -1, 0, 6)), ("fp8", 8, (9, 2, 0, 6, 5)), ("auto", 0, (3,)), ("auto", 16, ())],
)
def test_vllm_returns_q_k_and_v_and_caches_them(device, run, kind, rotary_dim, slots):
    step, quantised = Step(device), kind == "fp8"
    qkv, weights = step.random(8 * 24 + 8)[:, :-8], torch.randn(2, 24, device=device)
    pages = torch.zeros(3, 2, 4, 48, device=device, dtype=torch.uint8 if quantised else qkv.dtype)
    slots, scales = step.indices(*slots).long(), torch.tensor([[0.25], [0.5]], device=device)

    def call(qkv, pages):
        caches = pages.transpose(1, 2)[..., :24], pages.transpose(1, 2)[..., 24:]
        return vllm.fused_qknorm_rope_cache(
            *(qkv, *weights, step.table, step.ids, slots, *caches, 4, 2, 24, rotary_dim, 0.5, 1.0),
            q_dtype=E4M3 if quantised else None,
            kv_cache_dtype=kind,
            q_scale=0.125,
            k_scale=scales[0],
            v_scale=scales[1],
        )

    q, k, v = qkv.double().view(5, 8, 24).split([4, 2, 2], 1)
    q, k = (
        x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt() * (1 + weight.double())
        for x, weight in zip((q, k), weights, strict=True)
    )
    if rotary_dim:
        q, k = (rotate(x[None], step.angles[:, : rotary_dim // 2])[0] for x in (q, k))
    q_out, k_out, v_out = run(call, qkv, pages)
    assert_within_bound(k_out, k.flatten(1))
    assert torch.equal(v_out.double(), v.flatten(1))
    rows = (pages.view(E4M3) if quantised else pages).transpose(1, 2).flatten(0, 1)
    written = torch.cat([k * 4, v * 2] if quantised else [k_out.view(k.shape), v], -1)
    expected = torch.zeros(rows.shape, device=device, dtype=torch.float64)
    expected[slots[slots >= 0]] = written[: len(slots)][slots >= 0]
    if quantised:
        assert_quantised(q_out, q.flatten(1) * 8)
        assert_quantised(rows, expected)
    else:
        assert_within_bound(q_out, q.flatten(1))
        assert torch.equal(rows.double(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_q_heads": 3}, r"must be \[T, 7 heads \* 16\]"),
        ({"key_cache": torch.zeros(3, 2, 4, 16)}, r"must be \[pages, rows, 2, 16\]"),
        ({"rotary_dim": 24}, "at least rotary_dim"),
        ({"slot_mapping": torch.arange(6)}, "one entry per token"),
        ({"key_cache": torch.zeros(3, 4, 2, 16).byte(), "kv_cache_dtype": "fp8"}, "needs a scale"),
    ],
)
def test_vllm_refuses_a_cache_write_that_does_not_fit(change, message):
    step, weight = Step("cpu"), torch.ones(16)
    sizes = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "rotary_dim": 16, "eps": 1e-6}
    caches = {name: torch.zeros(3, 4, 2, 16) for name in ("key_cache", "value_cache")}
    arguments = {"slot_mapping": torch.arange(5), **caches, **sizes, **change}
    with pytest.raises(ValueError, match=message):
        vllm.fused_qknorm_rope_cache(
            step.random(8 * 16), weight, weight, step.table, step.ids, **arguments
        )


@pytest.mark.parametrize("neox", [True, False])
def test_vllm_only_normalises_without_a_table(device, neox):
    qkv, weights = Step(device).random(4 * 16), torch.randn(2, 16, device=device)
    exact = qkv.double().view(5, 4, 16).clone()
    exact[:, :3] *= (exact[:, :3].square().mean(-1, keepdim=True) + 0.5).rsqrt()
    exact[:, :3] *= weights[[0, 0, 1]]
    vllm.fused_qk_norm_rope(qkv, 2, 1, 1, 16, 0.5, *weights, None, neox, None)
    assert_within_bound(qkv, exact.flatten(1))
    with pytest.raises(ValueError, match="both or neither"):
        vllm.fused_qk_norm_rope(qkv, 2, 1, 1, 16, 0.5, *weights, Step(device).table, neox, None)


@ways_to_run
@pytest.mark.parametrize("neox", [False, True])
def test_sglang_rotates_as_many_channels_as_its_table_has(device, run, neox):
    step = Step(device, neox=neox)
    q, k = step.random(4, 24), step.random(2, 24)
    exact = [step.rotated(x) for x in (q, k)]
    run(lambda q, k: sglang.apply_rope_inplace(q, k, step.table, step.ids, is_neox=neox), q, k)
    assert_within_bound(q, exact[0])
    assert_within_bound(k, exact[1])


@ways_to_run
def test_sglang_rotates_in_place_and_writes_both_caches(device, run):
    step = Step(device)
    q, k, v = step.random(4, 24), step.random(2, 24), step.random(48)
    exact, slots = [step.rotated(x) for x in (q, k)], step.indices(9, 2, 0, 6, 5)
    caches = [torch.zeros(10, 48, device=device, dtype=torch.bfloat16) for _ in "kv"]

    def call(q, k, *caches):
        sglang.apply_rope_inplace_with_kvcache(
            q, k, v, *caches, step.table, step.ids, slots, is_neox=True
        )

    run(call, q, k, *caches)
    assert_within_bound(q, exact[0])
    assert_within_bound(k, exact[1])
    for cache, rows in zip(caches, (k.flatten(1), v), strict=True):
        assert torch.equal(cache, torch.zeros_like(cache).index_copy(0, slots, rows))


@ways_to_run
@pytest.mark.parametrize("interleaved", [False, True])
def test_torchao_scales_each_group_of_heads(device, run, interleaved):
    q, k, v = (torch.randn(2, 9, heads, 32, device=device).bfloat16() for heads in (6, 2, 2))
    angles = angle_table(9, 16, device)
    tables = [per_channel(table.float(), interleaved) for table in (angles.cos(), angles.sin())]
    results = run(
        lambda *qkv: torchao.triton_fp8_rope_sdpa_quantize(*qkv, *tables, None, interleaved),
        q,
        k,
        v,
    )
    exact = [*(rotate(x.double(), angles, interleaved=interleaved) for x in (q, k)), v.double()]
    for y, scale, x in zip(results[:3], results[3:], exact, strict=True):
        groups = x.transpose(1, 2).reshape(2, 2, -1)
        torch.testing.assert_close(scale, groups.abs().amax(-1).float() / 448)
        assert y.is_contiguous()
        assert y.shape == x.transpose(1, 2).shape
        assert_quantised(y.view(2, 2, -1), groups / scale[..., None])
