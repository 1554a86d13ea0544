"""What the drop-ins promise beyond their values, which are in test_cases.py."""

import inspect
import itertools

import pytest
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
from support.oracle import (
    SINE_OR_NORM_SLACK,
    angle_table,
    assert_within_bound,
    engine_calls,
    ladder,
    llama31_ladder,
    polar,
    rms_norm,
    rotate,
    rotate_by_matrices,
    rotate_pairs,
)

X = torch.ones(2, 4, 3, 8)
COS = torch.ones(4, 4)
FREQS = torch.ones(4, 1, 1, 8)
IDS = torch.arange(4)
MATRICES = torch.ones(1, 1, 3, 4, 2, 2)
SPLIT_QKV = transformer_engine.apply_fused_qkv_rotary_pos_emb
GRID = torch.tensor([[1, 2, 2]])


def test_results_have_the_memory_order_of_the_originals():
    t = torch.randn(2, 4, 3, 8).transpose(0, 1)
    assert ixformer.fused_apply_rotary_pos_emb(t, FREQS).is_contiguous()
    assert transformer_engine.apply_rotary_pos_emb(t, FREQS).is_contiguous()
    assert wan.causal_rope_apply(t, GRID.clamp(max=1), polar(COS)).is_contiguous()
    image = apex.fused_apply_rotary_pos_emb_2d(t, 1, 2, *[COS[None, :, None]] * 4)
    parts = transformer_engine.apply_fused_qkv_rotary_pos_emb(
        t, COS[:, None, None, :2], COS[:, None, None, :2], [4, 2, 2]
    )
    assert all(y.is_contiguous() for y in (image, *parts))
    assert all(
        y.transpose(1, 2).is_contiguous()
        for y in liger.liger_rotary_pos_emb(X, X, COS[:3], COS[:3])
    )
    flipped = (
        apex.fused_apply_rotary_pos_emb_cached(t.contiguous(), FREQS, FREQS, True),
        ixformer.fused_apply_rotary_pos_emb(t.contiguous(), FREQS, True),
        *ixformer.fused_apply_split_rotary_pos_emb(torch.ones(4, 2, 1, 5, 8), FREQS, True),
    )
    assert all(y.shape == t.shape and y.transpose(0, 1).is_contiguous() for y in flipped)


def test_in_place_functions_return_what_the_originals_do():
    qkv, q = torch.ones(2, 4, 3, 2, 8), torch.ones(4, 2, 8)
    assert flash_attn.apply_rotary_emb_qkv_(qkv, COS, COS) is qkv
    assert flash_attn.apply_rotary(x := q[None], COS, COS, inplace=True) is x
    assert lightllm.rotary_embedding_fwd(q, COS, COS) is None
    assert flashinfer.apply_rope_pos_ids_inplace(q, q.clone(), IDS) is None


@pytest.mark.parametrize("faulty", [COS[:2], torch.ones(4, 5)], ids=["short", "wide"])
def test_a_faulty_table_for_k_leaves_q_unwritten(faulty):
    qkv = torch.ones(2, 4, 3, 2, 8)
    with pytest.raises(ValueError, match=r"2 rows|rotary_dim is 10"):
        flash_attn.apply_rotary_emb_qkv_(qkv, COS, COS, faulty, faulty)
    assert (qkv == 1).all()


@pytest.mark.parametrize(
    ("message", "function", "arguments"),
    [
        ("sp_rank is 2", wan.rope_apply_triton, (X, GRID, (COS, COS), 2, 2)),
        ("imp_mode is 2", ixformer.fused_apply_rotary_pos_emb_cache, (X, COS, COS, 2)),
        ("mixed_q_k_v has shape", ixformer.fused_apply_split_rotary_pos_emb, (X, FREQS)),
        ("rotary_dim is 16", flash_attn.apply_rotary, (X, X[0, :, 0], X[0, :, 0])),
        ("-1", flash_attn.apply_rotary, (X, COS, COS, -1)),
        ("num_heads_q", flash_attn.apply_rotary_emb_qkv_, (X, COS, COS)),
        ("2 columns", lightllm.rotary_embedding_fwd, (X[0], COS[:, :2], COS[:, :2])),
        ("unsqueeze_dim is 3", transformers.apply_rotary_pos_emb, (X, X, X[0], X[0], 3)),
        ("sequence_dim is 0", diffusers.apply_rotary_emb, (X, (COS, COS), True, -1, 0)),
        ("freqs_cis six", comfy.apply_rope, (X, X, torch.ones(2, 3, 4, 2, 2))),
        ("head_size is 4", vllm.rotary_embedding, (IDS, X[0], None, 4, COS, True)),
        ("rotary_dim is 3", flashinfer.apply_rope_pos_ids, (X[0], X[1], IDS, 3)),
        ("needs cu_seqlens", transformer_engine.apply_rotary_pos_emb, (X[0], FREQS, "thd")),
        ("img_w = 6", apex.fused_apply_rotary_pos_emb_2d, (X, 2, 3, COS, COS, COS, COS)),
        (
            "cos_w has shape",
            apex.fused_apply_rotary_pos_emb_2d,
            (X, 2, 2, COS, COS, *[COS[:, :2]] * 2),
        ),
        (
            "has 4 rows",
            apex.fused_apply_rotary_pos_emb_2d,
            (torch.ones(1, 5, 1, 8), 1, 5, *[COS] * 4),
        ),
        ("rotary_dim 8", comfy.apply_rope_split_half1, (X, MATRICES[:, :, :, :2])),
        ("dim is 7", flash_attn.RotaryEmbedding, (7,)),
        ("pass max_seqlen", flash_attn.RotaryEmbedding(8), (X, X, IDS[:2])),
        ("rope_scale is 0", flashinfer.apply_llama31_rope_pos_ids, (X[0], X[1], IDS, 8, False, 0)),
        ("both 4", flashinfer.apply_llama31_rope_pos_ids, (X[0], X[1], IDS, 8, False, 8, 5e5, 4)),
        ("rotary_dim 8 makes 4", liger.liger_rotary_pos_emb_gpt_oss, (X, X, *X[0, :2, :, :3])),
        (
            "factor is 0",
            sglang.fused_qk_norm_rope,
            (X[0, 0], 1, 1, 0, 4, 0, COS[0], COS[0], 10, True, IDS[:3], 0, 0, 1, 1),
        ),
        ("both or neither", vllm.rotary_embedding_out, (IDS, X[0], X[1], X[0], None, 8, COS, True)),
        (
            "1 heads and its input",
            vllm.rotary_embedding_out,
            (IDS, X[0], None, X[1, :, :1], None, 8, COS, True),
        ),
        ("must be .n . D", SPLIT_QKV, (X, FREQS, FREQS, [2, 2, 4])),
        ("the last of 6", SPLIT_QKV, (X, FREQS, FREQS, [2, 2, 2])),
        ("it is 'thd'", SPLIT_QKV, (X, FREQS, FREQS, [4, 2, 2], "thd")),
        ("cu_seqlens is given", SPLIT_QKV, (X, FREQS, FREQS, [4, 2, 2], "bshd", None, False, IDS)),
    ],
)
def test_wrong_arguments_are_named(message, function, arguments):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_calls_of_every_version_of_transformers_agree():
    angles = angle_table(9, 4)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    ids, x = torch.randint(9, (2, 4)), torch.randn(2, 4, 3, 8)
    rope, gathered = transformers.apply_rotary_pos_emb, (cos[ids], sin[ids])
    for q, _ in [
        rope(x, x, *gathered, 2),
        rope(x, x, *gathered, unsqueeze_dim=-2),
        rope(x, x, *gathered, ids, 2),
        rope(x, x, *gathered, None, unsqueeze_dim=2),
        rope(x, x, cos, sin, ids, 2),
    ]:
        assert_within_bound(q, rotate(x.double(), angles[ids]))


def test_the_drop_in_agrees_with_the_installed_diffusers():
    theirs = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    ours, x, tables = (
        diffusers.apply_rotary_emb,
        torch.randn(2, 4, 4, 8),
        tuple(torch.rand(2, 4, 8)),
    )

    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(ours) == defaults(theirs)
    for arguments in [(tables,), (tables, True, -2, 1), (polar(torch.rand(2, 4, 4)), False)]:
        torch.testing.assert_close(ours(x, *arguments), theirs(x, *arguments))


def test_frequencies_first_made_in_inference_mode_serve_training():
    q = torch.randn(4, 2, 8)
    with torch.inference_mode():
        flashinfer.apply_rope_pos_ids(q, q, IDS, rope_theta=123.0)
    y, _ = flashinfer.apply_rope_pos_ids(q.requires_grad_(), q, IDS, rope_theta=123.0)
    # A rotation keeps lengths, so this is the gradient of |q|^2 / 2.
    torch.testing.assert_close(torch.autograd.grad(y.square().sum() / 2, q)[0], q)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("inplace", lambda no: flash_attn.apply_rotary_emb(X, COS, COS, inplace=no)),
        ("use_real", lambda no: diffusers.apply_rotary_emb(X, (COS, COS), no)),
        ("is_neox", lambda no: vllm.rotary_embedding(IDS, X[0], None, 8, COS, no)),
        ("is_neox", lambda no: flashinfer.apply_rope_with_cos_sin_cache(IDS, *X, 8, COS, no)),
        ("transpose_output", lambda no: ixformer.fused_apply_rotary_pos_emb(X, FREQS, no)),
    ],
)
def test_a_string_is_no_flag(name, call):
    with pytest.raises(TypeError, match=rf"{name}\w* must be a bool"):
        call("False")


@pytest.mark.parametrize(
    ("form", "compiled"),
    [*itertools.product(["x", "qkv", "qkv_by_two_tables", "kv"], [False, True]), ("view", False)],
)
def test_flash_attn_overwrites_a_leaf_and_fills_its_gradient(form, compiled, device):
    torch.compiler.reset()
    angles = angle_table(8, 32, device)
    cos, sin = angles.cos(), angles.sin()
    call, signs = {
        "x": (lambda x: flash_attn.apply_rotary_emb(x, cos, sin, inplace=True), [1]),
        "view": (lambda x: flash_attn.apply_rotary_emb(x[:], cos, sin, inplace=True), [1]),
        "qkv": (lambda x: flash_attn.apply_rotary_emb_qkv_(x, cos, sin), [1, 1, 0]),
        "qkv_by_two_tables": (
            lambda x: flash_attn.apply_rotary_emb_qkv_(x, cos, sin, cos, -sin),
            [1, -1, 0],
        ),
        "kv": (lambda x: flash_attn.apply_rotary_emb_kv_(x, cos, sin), [1, 0]),
    }[form]

    def formula(x, direction):
        parts = x.detach().double().view(1, 8, len(signs), 4, 64).unbind(2)
        turned = [rotate(y, direction * n * angles) for y, n in zip(parts, signs, strict=True)]
        return torch.stack(turned, 2).view(x.shape)

    leaf = torch.randn(1, 8, len(signs), 4, 64, device=device).squeeze(2).requires_grad_()
    expected, grad = formula(leaf, 1), torch.randn_like(leaf)
    y = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(leaf)
    y.backward(grad)
    assert_within_bound(y, expected)
    assert torch.equal(leaf, y)
    assert compiled or y.data_ptr() == leaf.data_ptr()
    assert_within_bound(leaf.grad, formula(grad, -1))


@pytest.mark.parametrize("name", comfy.__all__)
def test_each_comfy_function_does_what_its_name_says(name, device):
    normed, halves, in_place = name.startswith("rms"), "split_half" in name, name.endswith("_")
    tensors = [
        torch.randn(2, heads, 5, 16, device=device) for heads in (4, 2)[: 1 if "1" in name else 2]
    ]
    matrices = torch.rand(2, 1, 5, 8, 2, 2, device=device)
    weights = torch.rand(16, len(tensors), device=device).T
    before = [x.double() for x in tensors]
    results = getattr(comfy, name)(*tensors, matrices, *((*weights, 0.5) if normed else ()))
    results = [results] if "1" in name else results
    for x, y, old, weight in zip(tensors, results, before, weights, strict=True):
        exact = rms_norm(old, weight, eps=0.5) if normed else old
        assert_within_bound(y, rotate_by_matrices(exact, matrices, not halves), SINE_OR_NORM_SLACK)
        assert y is x if in_place else torch.equal(x.double(), old)


@pytest.mark.parametrize(
    ("message", "faulty"),
    [
        ("has 3 rows", lambda q: torch.ones(2, 4, 5, 8)),
        ("head_dim 4", lambda q: torch.ones(2, 4, 2, 4)),
        ("overlap", lambda q: q[:, :, 1:]),
        ("may overlap", lambda q: q[1:]),
    ],
)
def test_a_faulty_k_of_another_length_leaves_q_unwritten(message, faulty):
    q = torch.ones(2, 4, 3, 8)
    with pytest.raises(ValueError, match=message):
        comfy.apply_rope_(q, faulty(q), MATRICES)
    assert (q == 1).all()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("lengths", [(3, 5), (5, 3), (1, 5)])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_comfy_gives_q_and_k_of_two_lengths_one_call(rows, lengths, tokens_first, device):
    tensors = [torch.randn(2, 4, length, 8, device=device) for length in lengths]
    matrices = torch.rand(1, 1, rows, 4, 2, 2, device=device)
    if tokens_first:
        tensors, matrices = [x.transpose(1, 2) for x in tensors], matrices.transpose(1, 2)
    before = engine_calls()
    results = comfy.apply_rope(*tensors, matrices)
    # Beside a single row, a q of one token does not show which dimension holds the tokens.
    assert engine_calls() - before == 1 or (rows, lengths[0]) == (1, 1)
    for x, y, length in zip(tensors, results, lengths, strict=True):
        own = matrices.narrow(1 if tokens_first else 2, 0, min(rows, length))
        assert_within_bound(y, rotate_by_matrices(x.double(), own))
        assert torch.equal(y, comfy.apply_rope1(x, own))


@pytest.mark.parametrize(
    "name", [name for name in flashinfer.__all__ if "cache" not in name and "fp8" not in name]
)
@pytest.mark.parametrize("defaults", [True, False])
def test_each_flashinfer_function_does_what_its_name_says(name, defaults, device):
    ids = torch.tensor([9000, 9001, 3, 4, 5], device=device)
    sequences = torch.tensor([0, 2, 5], device=device), ids[[0, 2]]
    if "llama31" in name:
        settings = (24, True, 3, 900, 2, 9, 300)
        frequencies = llama31_ladder(16) if defaults else llama31_ladder(12, 900, 3, 2, 9, 300)
    else:
        settings, frequencies = (24, True, 3, 900), ladder(16) if defaults else ladder(12, 900) / 3
    tensors = [torch.randn(5, heads, 32, device=device) for heads in (4, 2)]
    before = [x.double() for x in tensors]
    results = getattr(flashinfer, name)(
        *tensors, *((ids,) if "pos_ids" in name else sequences), *(() if defaults else settings)
    )
    assert (results is None) == name.endswith("inplace")
    for y, old in zip(results or tensors, before, strict=True):
        expected = rotate(old, ids[:, None] * frequencies.to(device), not defaults)
        assert_within_bound(y, expected, SINE_OR_NORM_SLACK)


def test_liger_takes_the_tables_and_calls_of_other_models():
    angles, x = angle_table(4, 4), torch.randn(2, 4, 3, 8)
    cos, sin, expected = angles.cos()[None], angles.sin()[None], rotate(x.double(), angles)
    for last in [(2,), (IDS[None], 2)]:
        y, _ = liger.liger_rotary_pos_emb(x, x, cos, sin, *last, rotary_dim=8)
        assert_within_bound(y, expected)
    heads_first = x.transpose(1, 2)
    y, _ = liger.liger_rotary_pos_emb_gpt_oss(heads_first, heads_first, cos, sin)
    assert_within_bound(y.transpose(1, 2), expected)
    odd, tables = x[..., :7], [table.repeat(1, 1, 2)[..., :7] for table in (cos, sin)]
    y, _ = liger.liger_rotary_pos_emb(odd, odd, *tables, 2)
    assert_within_bound(y, rotate(odd.double(), angles[:, :3]))
    for pairs in (2, 3):  # A table's width is the rotation's.
        tables = [table[..., :pairs].repeat(1, 1, 2) for table in (cos, sin)]
        y, _ = liger.liger_rotary_pos_emb(x, x, *tables, 2)
        assert_within_bound(y, rotate(x.double(), angles[:, :pairs]))
    real = torch.rand(4, 1, 4)
    scaled, _ = liger.liger_llama4_vision_rotary_pos_emb(x, x, real)
    assert_within_bound(scaled, x.double() * real.repeat_interleave(2, -1))


def test_the_flash_attn_module_survives_from_pretrained(tmp_path):
    library = pytest.importorskip("transformers")

    class Encoder(library.PreTrainedModel):
        config_class = library.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.norm = torch.nn.LayerNorm(2)
            self.rotary = flash_attn.RotaryEmbedding(8, 50, scale_base=16)
            self.post_init()

    saved, qkv = Encoder(library.PretrainedConfig()), torch.randn(1, 5, 3, 2, 8)
    saved.save_pretrained(tmp_path)
    torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
    try:
        loaded = Encoder.from_pretrained(tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(loaded.rotary(qkv.clone()), saved.rotary(qkv.clone()))
    loaded.rotary.register_buffer("inv_freq", torch.zeros(4))
    loaded.rotary.scale_base = None
    loaded.rotary._update_cos_sin_cache(9)
    assert not loaded.rotary._sin_cached.any()


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q_and_kv", "compiled"])
def test_the_flash_attn_module_follows_its_formula(form, scale_base, device):
    torch.compiler.reset()
    module = flash_attn.RotaryEmbedding(8, 50, True, scale_base).to(torch.bfloat16)
    assert module.state_dict() == {}
    call = (
        torch.compile(module, fullgraph=True, backend="aot_eager") if form == "compiled" else module
    )
    for offset in (0, 3):  # The second call needs longer tables.
        x = torch.randn(2, 5, 3, 2, 16, device=device)
        q, k, v = x.double().unbind(2)
        if form == "grouped":
            call(x.flatten(2, 3), seqlen_offset=offset, num_heads_q=2)
        elif form == "q_and_kv":
            call(x[:, :, 0], x[:, :, 1:], torch.full((2,), offset, device=device), 5 + offset)
        else:
            assert call(x, seqlen_offset=offset) is x
        angles, gain = angle_table(5 + offset, 4, device)[offset:], 1.0
        if scale_base is not None:
            rows = torch.arange(offset, 5 + offset, device=device)[:, None] - (5 + offset) // 2
            gain = ((torch.arange(0, 8, 2, device=device) + 3.2) / 11.2) ** (rows / scale_base)
        q = rotate_pairs(q, angles.cos() * gain, angles.sin() * gain, True)
        k = rotate_pairs(k, angles.cos() / gain, angles.sin() / gain, True)
        assert_within_bound(x, torch.stack([q, k, v], 2), SINE_OR_NORM_SLACK)


def test_the_flash_attn_module_trains_after_inference_and_follows_the_dtype():
    module = flash_attn.RotaryEmbedding(8)
    with torch.inference_mode():
        module(torch.ones(1, 4, 3, 2, 8))
    leaf = torch.randn(1, 4, 3, 2, 8, requires_grad=True)
    torch.testing.assert_close(
        torch.autograd.grad(module(leaf * 1).square().sum() / 2, leaf)[0], leaf
    )
    module(torch.ones(1, 2, 3, 2, 8, dtype=torch.float16))
    assert module._cos_cached.dtype == module._sin_cached.dtype == torch.float16


def test_the_split_of_qkv_has_a_gradient_under_torch_func():
    angles, qkv = torch.randn(4, 1, 1, 2).repeat(1, 1, 1, 2), torch.randn(4, 2, 3, 16)

    def energy(x):
        return sum(y.square().sum() for y in SPLIT_QKV(x, angles, angles, [8, 4, 4])) / 2

    torch.testing.assert_close(torch.func.grad(energy)(qkv), qkv)


def test_flash_attns_module_rotates_q_and_a_longer_kv_in_one_call(device):
    module = flash_attn.RotaryEmbedding(4, device=device)
    q, kv = torch.randn(2, 3, 4, 8, device=device), torch.randn(2, 5, 2, 1, 8, device=device)
    angles = torch.arange(2, 7, device=device)[:, None] * ladder(2, device=device)
    k, v = kv.double().unbind(2)
    exact = rotate(q.double(), angles[:3]), torch.stack([rotate(k, angles), v], 2)
    recorded = module(q.clone().requires_grad_(), kv.clone().requires_grad_(), seqlen_offset=2)
    before = engine_calls()
    results = module(q, kv, seqlen_offset=2)
    assert engine_calls() - before == 1
    for result, given, tracked, expected in zip(results, (q, kv), recorded, exact, strict=True):
        assert result is given
        assert torch.equal(result, tracked)
        assert_within_bound(result, expected, SINE_OR_NORM_SLACK)
