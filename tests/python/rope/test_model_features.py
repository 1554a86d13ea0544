"""`Rope` with the norms, pairings, grids and streams of real models, against plain PyTorch."""

import pytest
import torch
from torch.nn import functional

import rope_jit
from rope_jit import Rope
from support.models import calls

COGVIDEOX = {"_class_name": "CogVideoXTransformer3DModel", "use_rotary_positional_embeddings": True}
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}


def close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_vectors_ask_for_the_configs_layer_norm(device):
    rope = Rope.from_config({"model_type": "persimmon", "layer_norm_eps": 0.5})
    x, (weight, bias) = torch.randn(2, 3, 2, 64, device=device), torch.randn(2, 64, device=device)
    expected = rope(functional.layer_norm(x, (64,), weight, bias, 0.5))
    close(rope(x, norm_weight=weight, norm_bias=bias), expected)
    close(rope(x, norm="per_head", norm_weight=weight, norm_bias=bias), expected)


def test_a_scope_asks_for_the_configs_norm_and_the_calls_options_replace_its_own(device):
    x, weight = torch.randn(1, 3, 2, 64, device=device), torch.randn(64, device=device)
    rope = Rope.from_config({"model_type": "persimmon", "layer_norm_eps": 0.5})
    options = {"norm": "per_head", "norm_weight": weight}
    close(rope(x, **options), rope(functional.layer_norm(x, (64,), weight, eps=0.5)))
    close(rope(x, norm_kind="rms", **options), rope(functional.rms_norm(x, (64,), weight, 0.5)))
    gemma = Rope.from_config({"model_type": "gemma3_text", "head_dim": 64}, "full_attention")
    close(gemma(x, norm="per_head"), gemma(functional.rms_norm(x, (64,), eps=1e-6)))


def test_weights_may_differ_by_head(device):
    rope = Rope.from_config({"model_type": "cohere", "use_qk_norm": True, "layer_norm_eps": 0.5})
    x, weight = torch.randn(1, 3, 2, 128, device=device), torch.randn(2, 128, device=device)
    assert rope.description["qk_norm"]["head_weights"]
    close(rope(x, norm_weight=weight), rope(functional.layer_norm(x, (128,), eps=0.5) * weight))


def test_a_norm_may_follow_the_rotation_or_have_no_weight(device):
    x, weight = torch.randn(1, 3, 2, 128, device=device), torch.randn(128, device=device)
    rope = Rope.from_config({"model_type": "hunyuan_v1_dense", "rms_norm_eps": 0.5})
    close(rope(x, norm_weight=weight), functional.rms_norm(rope(x), (128,), weight, 0.5))
    rope = Rope.from_config({"model_type": "llama4_text", "rms_norm_eps": 0.5})
    expected = functional.rms_norm(rope(x), (128,), eps=0.5)
    close(rope(x, norm="per_head"), expected)


def test_a_tensor_that_does_not_rotate_has_a_norm_only_in_a_list(device):
    rope = Rope.from_config({"model_type": "qwen3", "head_dim": 8, "rms_norm_eps": 0.5})
    q, v, weight = *torch.randn(2, 1, 3, 2, 8, device=device), torch.randn(8, device=device)
    assert torch.equal(rope(q, v, rotate=(True, False), norm_weight=weight)[1], v)
    _, ours = rope(q, v, rotate=(True, False), norm=["per_head"] * 2, norm_weight=(weight, None))
    close(ours, functional.rms_norm(v, (8,), eps=0.5))


def test_latent_attention_is_one_call_and_reorders_only_when_asked(device):
    config = {"model_type": "deepseek_v3"}
    q, k, v = (torch.randn(2, 3, *end, device=device) for end in ((4, 192), (1, 64), (4, 128)))
    rope = Rope.from_config(config)
    apart = [rope(q), rope(k)]
    before = calls(device)
    together = rope(q, k, v, rotate=(True, True, False))
    assert calls(device) == before + 1
    close(together, (*apart, v))

    ours = Rope.from_config(config, pairing=rope.description["model_pairing"])(q, k)
    for result, x in zip(ours, apart, strict=True):
        close(result, torch.cat([x[..., :-64], x[..., -64::2], x[..., -63::2]], dim=-1))
    with pytest.raises(ValueError, match="the heads have 128 channels"):
        rope(q, v)


def test_sections_pair_within_themselves_for_text_too(device):
    rope = Rope(8, split=(1, 3), pairing="half_by_axis", ladder="shared")
    x, order = torch.randn(1, 3, 2, 8, device=device), [0, 2, 3, 4, 1, 5, 6, 7]
    for placement in ({"offset": 5}, {"positions": torch.tensor([4, 9, 2], device=device)}):
        close(rope(x, **placement)[..., order], Rope(8)(x[..., order], **placement))


@pytest.mark.parametrize(
    ("error", "words", "attempt"),
    [
        (ValueError, "use one of", lambda: Rope(8, pairing="neox")),
        (ValueError, "exclude each other", lambda: Rope(8, pairing="half", interleaved=True)),
        (ValueError, "needs several axes", lambda: Rope(8, pairing="half_by_axis")),
        (TypeError, "sets pairing", lambda: Rope(8)(torch.ones(1, 1, 8), pairing="interleaved")),
        (ValueError, "positive size", lambda: Rope.from_config(COGVIDEOX).fit_grid((4, 6))),
        (ValueError, "positive size", lambda: Rope.from_config(COGVIDEOX).fit_grid((1, 4, 0))),
    ],
)
def test_faults_are_named(error, words, attempt):
    with pytest.raises(error, match=words):
        attempt()


@pytest.mark.parametrize("grid", [(2, 4, 6), (1, 7, 5), (2, 3, 20), (1, 1, 9), (1, 30, 45)])
def test_a_fitted_grid_has_the_positions_of_cogvideoxs_pipeline(grid, device):
    pipeline = pytest.importorskip("diffusers.pipelines.cogvideo.pipeline_cogvideox")
    from diffusers.models.embeddings import apply_rotary_emb

    crop = pipeline.get_resize_crop_region_for_grid(grid[1:], 45, 30)
    tables = pipeline.get_3d_rotary_pos_embed(64, crop, grid[1:], grid[0])
    x, rope = torch.randn(1, 2, len(tables[0]), 64), Rope.from_config(COGVIDEOX)
    for options in ({"grid": grid}, rope.fit_grid(grid)):
        close(rope(x.to(device), layout="bhsd", **options).cpu(), apply_rotary_emb(x, tables))


def test_a_grid_is_spread_under_compilation_too_and_refused_where_it_cannot_be():
    rope = Rope.from_config(COGVIDEOX)
    compiled = torch.compile(lambda x, grid: rope(x, grid=grid), fullgraph=True, backend="eager")
    for grid in ((1, 4, 6), (1, 3, 8)):
        x = torch.randn(1, 24, 1, 64)
        close(compiled(x, grid), rope(x, **rope.fit_grid(grid)))
    for options in ({"grid": torch.tensor([grid])}, {"grid": grid, "origin": (1, 0, 0)}):
        with pytest.raises(ValueError, match="trained 30 x 45"):
            rope(x, **options)


@pytest.mark.parametrize("name", ["HunyuanDiT2DModel", "CogView4Transformer2DModel"])
def test_a_grid_that_the_model_moves_by_its_own_rule_is_refused(name):
    rope = Rope.from_config({"_class_name": name})
    x, ids = torch.randn(1, 2, 1, rope.head_dim), torch.tensor([[0, 0], [0, 8]])
    with pytest.raises(ValueError, match="by a rule of its own; pass its positions"):
        rope(x, grid=(1, 2))
    close(rope(x, grid=(1, 2), step=(1, 8)), rope(x, positions=ids))


def test_steps_vision_tower_turns_its_first_pairs_by_the_width(device):
    rope = Rope.from_config({"model_type": "step3p5_vision", "width": 8, "heads": 1})
    x, ids = torch.randn(1, 3, 1, 8, device=device), torch.randint(9, (2, 3), device=device)
    height, width = ids
    close(rope(x, positions=ids), Rope(8, split=(2, 2))(x, positions=torch.stack([width, height])))
    with pytest.raises(ValueError, match="width before the height"):
        rope(x, grid=(1, 3))


def test_other_grids_stay_whole():
    rope = Rope.from_config({**COGVIDEOX, "patch_size_t": 2})
    assert rope.fit_grid([2, 4, 6]) == {"grid": (2, 4, 6)}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_length_counts_all_streams(compiled, device):
    rope = Rope(8, scaling=DYNAMIC)
    call = torch.compile(rope, backend="eager", fullgraph=True) if compiled else rope
    short, long = torch.randn(1, 3, 2, 8, device=device), torch.randn(1, 9, 2, 8, device=device)
    close(call(short, long, streams=2), rope(torch.cat([short, long], dim=1)))


def test_rounding_is_passed_on():
    rope, x = Rope(8), torch.randn(1, 50, 2, 8).bfloat16()
    options = {"norm": "per_head", "rounding": "stepwise"}
    expected = rope_jit.apply(x, frequencies=rope.frequencies(), **options)
    assert torch.equal(rope(x, **options), expected)
    assert not torch.equal(rope(x, norm="per_head"), expected)
