"""The report of `patch` says what it expects, and then what happened."""

import re

import pytest
import torch

import rope_jit
from rope_jit._patch.recognise import norms
from support.small_models import LATENT, assert_same, build, counted, decoder
from support.stand_ins import POLLS, Calls, Normed, ScaleNorm, heads, turn
from support.versions import not_on_oldest

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

compare = pytest.importorskip("census.compare")
outcomes = pytest.importorskip("census.outcomes")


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
    assert sum("fused" in text for text in report.replaced.values()) == 2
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


def test_findings_and_source_show_what_was_done():
    model, inputs = build("qwen3", "cpu")
    report = rope_jit.patch(model)
    model(**inputs)
    name, code = "layers.0.self_attn", "apply_rotary_pos_emb of Qwen3Attention"
    assert report.findings[0] == rope_jit.Finding(name, "rotation", code, None, "RMSNorm", "before")
    assert all(each.fused for each in report.findings)
    assert "self.q_norm" in report.source(name)
    assert "_rope_jit_rotation" in report.source(name)
    with pytest.raises(KeyError, match="no module named 'norm' is patched"):
        report.source("norm")


def test_a_pipeline_of_transformers_has_its_model_patched():
    model, inputs = build("llama", "cpu")
    pipeline = transformers.pipeline("feature-extraction", model, tokenizer=tokenizer())
    assert list(rope_jit.patch(pipeline).replaced) == [f"model.layers.{n}.self_attn" for n in "01"]
    assert counted(model, inputs, "cpu")[1] == 2


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def by_head_count(x, factors, count):
    pairs = torch.view_as_complex(x.unflatten(2, (count, -1, 2)))
    return torch.view_as_real(pairs * factors).flatten(2)


@pytest.mark.parametrize("width", [16, 96])
def test_the_first_run_decides_where_no_guess_can(width):
    """DiffSynth's Wan."""
    module, x = Calls(by_head_count), torch.randn(2, 5, 12 * width)
    inputs = x, torch.randn(5, 1, width // 2, dtype=torch.complex64), 12
    report = rope_jit.patch(module)
    assert "the first run decides" in report.left[""]
    assert_same(module(*inputs), by_head_count(*inputs))
    assert (report.replaced, report.left) == ({"": "by_head_count of Calls"}, {})


class ThroughAContext(Normed):
    """Megatron-Core: a context that may offload lies between the norm and a choice of rotations."""

    offloads = False

    def __enter__(self):
        return self.offloads and POLLS.append(None)

    def __exit__(self, *exception):
        self.__enter__()

    def forward(self, x, cos, sin, apply_fused_rotary=None):
        with self:
            q = self.norm(2 * x)
        return apply_fused_rotary(q) if apply_fused_rotary else turn(q, cos, sin)


def test_after_a_run_the_report_says_what_happened():
    module, inputs = ThroughAContext(ScaleNorm(12)), heads()
    expected, report = module(*inputs), rope_jit.patch(module)
    assert_same(module(*inputs), expected)
    assert repr(report) == "replaced in 1 module: RMSNorm and turn of ThroughAContext, fused"
    module.offloads = True
    assert_same(module(*inputs), expected)
    assert "as a lone RMSNorm" in report.replaced[""]


TABLES = {}


def with_a_global_cache(x, cos, sin):
    (a, b), TABLES[x.size(1)] = x.chunk(2, -1), (cos[..., :6], sin[..., :6])
    cos, sin = TABLES[x.size(1)]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def test_a_global_that_is_written_is_named():
    module = Calls(with_a_global_cache)
    report = rope_jit.patch(module)
    module(*heads())
    assert re.search(r"it writes to `TABLES` \(line \d+ of test_report.py", report.left[""])


class EpsilonOutside(torch.nn.Module):
    def _norm(self, x):
        return x / (torch.sqrt(x.square().mean(-1, keepdim=True)) + 1e-6)

    def forward(self, x):
        return self._norm(x.float()).type_as(x)


def test_a_norm_that_is_not_fused_is_left_with_its_reason():
    module = Normed(EpsilonOutside())
    report = rope_jit.patch(module)
    for _ in range(2):
        assert report.replaced == {"": "turn of Normed"}
        assert report.left[""].startswith("norm of Normed: its arithmetic is not that of RMSNorm")
        module(*heads())


@pytest.mark.parametrize(("library", "name"), compare.models(sample=10, seed=0))
@not_on_oldest("cannot run flex_attention under the census")
def test_a_sample_of_the_census_has_no_fault(library, name):
    row = compare.examine(library, name)
    assert not row.faults
    assert row.taken or row.left
    assert name in outcomes.known()
    assert not row.lost()


def test_the_census_notices_a_model_that_is_lost(monkeypatch):
    monkeypatch.setattr(norms, "DTYPES", ())
    assert compare.examine("transformers", "qwen3").lost() == ["fused", "one-pass"]
