"""The report of `patch` says what it expects, and then what happened."""

import sys
from pathlib import Path

import pytest
import torch

import rope_jit
from patch_support import LATENT, assert_same, build, counted, decoder

diffusers = pytest.importorskip("diffusers")

sys.path.append(str(Path(__file__).parents[2] / "tools"))
compare = pytest.importorskip("census.compare")


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("WanAnimateTransformer3DModel", {"num_layers": 2}),
        ("Ideogram4Transformer2DModel", {"num_layers": 2}),
        ("Cosmos3OmniTransformer", {"num_hidden_layers": 2}),
    ],
)
def test_a_model_on_the_meta_device_has_an_expectation(name, fields):
    with torch.device("meta"):
        model = getattr(diffusers, name)(**fields)
        report = rope_jit.patch(model)
    assert ["fused" in text for text in report.replaced.values()] == [True, True]
    assert not report.left


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama", "apply_rotary_pos_emb of LlamaAttention"),
        ("qwen3", "RMSNorm and apply_rotary_pos_emb of Qwen3Attention, fused"),
        ("cohere", "LayerNorm and apply_rotary_pos_emb of CohereAttention, fused"),
        ("hunyuan", "apply_rotary_pos_emb of HunYuanDenseV1Attention and RMSNorm, fused"),
    ],
)
def test_the_norm_in_the_launch_is_named(name, text):
    model, inputs = build(name, "cpu")
    report = rope_jit.patch(model)
    assert set(report.replaced.values()) == {text}
    model(**inputs)
    assert set(report.replaced.values()) == {text}


@pytest.mark.parametrize("interleave", [True, False])
def test_the_function_that_a_setting_selects_is_the_one_reported(interleave):
    model, inputs = decoder("deepseek_v3", **LATENT, rope_interleave=interleave)
    expected = model(**inputs)[0]
    report = rope_jit.patch(model)
    for _ in range(2):
        assert (len(report.left), len(report.replaced)) == (0, 2)
        assert ("apply_rotary_pos_emb_interleave" in repr(report)) == interleave
        assert_same(counted(model, inputs, "cpu"), (expected, 2))


def test_a_subclass_that_calls_its_base_is_taken():
    model, inputs = build("llama", "cpu")

    class Subclass(type(model.layers[0].self_attn)):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords)

    for layer in model.layers:
        layer.self_attn.__class__ = Subclass
    expected = model(**inputs)[0]
    assert len(rope_jit.patch(model).replaced) == 2
    assert_same(counted(model, inputs, "cpu"), (expected, 2))


def test_a_fallback_and_a_module_that_never_ran_are_left():
    model, inputs = build("qwen3", "cpu")
    report = rope_jit.patch(model)
    model.config.num_hidden_layers = 1
    model.double()(**inputs)
    assert not report.replaced
    assert "only fp16, bf16 and fp32" in report.left["layers.0.self_attn"]
    assert "has not been called" in report.left["layers.1.self_attn"]


def test_only_a_model_that_does_not_rotate_has_no_rotary_function():
    class RotaryTables(torch.nn.Module):
        pass

    assert repr(rope_jit.patch(torch.nn.Linear(2, 2))) == "found no rotary function"
    assert "was not found" in rope_jit.patch(torch.nn.Sequential(RotaryTables())).left["0"]


@pytest.mark.parametrize(("library", "name"), compare.models(sample=10, seed=0))
def test_a_sample_of_the_census_has_no_fault(library, name):
    row = compare.examine(library, name)
    assert not row.faults
    assert row.taken or row.left
