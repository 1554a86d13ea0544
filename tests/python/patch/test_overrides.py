"""What the user or another library changed, before or after `patch`, stays in force."""

import inspect
import textwrap

import pytest
import torch

import rope_jit
from support.models import randomise_norms
from support.small_models import assert_same, build, counted, decoder
from support.versions import not_on_oldest, when_compiled

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", ["wan", "flux"])
def test_an_overridden_attention_function_runs(name, first, monkeypatch):
    model, inputs = build(name, "cpu")
    source = inspect.getmodule(model)
    attention, stock = source.dispatch_attention_fn, model(**inputs)[0]

    def windowed(q, k, v, **options):
        distance = torch.arange(q.size(1))[:, None] - torch.arange(k.size(1))
        mask = distance.abs() < 2 if q.size(1) == k.size(1) else None
        return attention(q, k, v, **options | {"attn_mask": mask})

    if first:
        monkeypatch.setattr(source, "dispatch_attention_fn", windowed)
    with rope_jit.patch(model):
        monkeypatch.setattr(source, "dispatch_attention_fn", windowed)
        output, launches = counted(model, inputs, "cpu")
    assert_same(output, model(**inputs)[0])
    assert launches > 0
    assert not torch.allclose(output, stock, atol=1e-3)


def test_a_rotary_function_replaced_later_runs_and_is_reported(monkeypatch):
    model, inputs = build("qwen3", "cpu")
    report = rope_jit.patch(model)
    monkeypatch.setattr(inspect.getmodule(model), "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    with pytest.warns(RuntimeWarning, match="apply_rotary_pos_emb .* was replaced") as caught:
        ours = model(**inputs)[0]
    assert len(caught) == 1
    assert "fused" not in repr(report)
    assert "apply_rotary_pos_emb" in report.left["layers.0.self_attn"]
    report.undo()
    assert_same(ours, model(**inputs)[0])


@pytest.mark.filterwarnings("ignore:.*was replaced after")
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_the_forward_that_the_class_has_now_runs(first, monkeypatch, tmp_path):
    model, inputs = build("llama", "cpu")
    cls, stock = type(model.layers[0].self_attn), model(**inputs)[0]
    rope_jit.patch(model).undo()
    text = textwrap.dedent(inspect.getsource(cls.forward))
    scope = dict(vars(inspect.getmodule(cls)))
    (file := tmp_path / "forward.py").write_text(text.replace("self.scaling", "3 * self.scaling"))
    exec(compile(file.read_text(), file, "exec"), scope)
    if first:
        monkeypatch.setattr(cls, "forward", scope["forward"])
    with rope_jit.patch(model) as report:
        monkeypatch.setattr(cls, "forward", scope["forward"])
        ours = counted(model, inputs, "cpu")
        assert bool(report.replaced) == first
    assert_same(ours, (model(**inputs)[0], 2 * first))
    assert not torch.allclose(ours[0], stock, atol=1e-2)


CHANGES = {
    "hook": lambda norm: norm.register_forward_hook(lambda module, given, y: y.flip(-1)),
    "epsilon": lambda norm: setattr(norm, "variance_epsilon", 3.0),
    "weight": lambda norm: setattr(norm, "weight", torch.nn.Parameter(torch.randn(16))),
    "one weight for all": lambda norm: setattr(norm, "weight", torch.nn.Parameter(torch.randn(1))),
    "forward": lambda norm: setattr(norm, "forward", torch.tanh),
    "class": lambda norm: setattr(norm, "__class__", torch.nn.Identity),
}


@pytest.mark.filterwarnings("ignore:.*was replaced after")
@pytest.mark.parametrize("change", [*CHANGES, "helper"])
@pytest.mark.parametrize(
    ("name", "norm"), [("qwen3", "k_norm"), ("hunyuan_v1_dense", "key_layernorm")]
)
@torch.no_grad()
def test_a_change_amid_repeated_calls_shows_at_once(name, norm, change, monkeypatch):
    model, inputs = decoder(name, head_dim=16)
    randomise_norms(model).eval()
    with rope_jit.patch(model):
        before = [model(**inputs)[0] for _ in range(3)][-1]
        if change == "helper":
            monkeypatch.setattr(inspect.getmodule(model), "rotate_half", lambda x: x)
        else:
            CHANGES[change](getattr(model.layers[1].self_attn, norm))
        ours = model(**inputs)[0]
    assert_same(ours, model(**inputs)[0])
    assert not torch.allclose(ours, before, atol=1e-3)


class Scales:
    scale = 1.0

    def __call__(self, attn, x, encoder_hidden_states=None, attention_mask=None, rope=None):
        return self.scale * diffusers.models.embeddings.apply_rotary_emb(x, rope)


def test_a_processor_keeps_its_identity_and_state():
    processor = Scales()
    attention = diffusers.models.attention_processor.Attention(8, processor=processor)
    inputs = {"hidden_states": torch.randn(1, 2, 5, 8), "rope": tuple(torch.randn(2, 5, 8))}
    with rope_jit.patch(attention):
        assert attention.processor is processor
        processor.scale = 0
        assert_same(counted(attention, inputs, "cpu"), (torch.zeros(2, 5, 8), 1))
    assert processor.scale == 0


def test_layers_can_be_skipped():
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    model = diffusers.CogView4Transformer2DModel(2, 4, 4, 2, 8, 2, 8, 8, 4)
    inputs = dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.ones(1, 2))
    inputs |= {"hidden_states": torch.randn(1, 4, 4, 4), "timestep": torch.ones(1)}
    inputs["encoder_hidden_states"] = torch.randn(1, 3, 8)
    with rope_jit.patch(model):
        both = counted(model, inputs, "cpu")[1]
        apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", skip_ff=False))
        ours = counted(model, inputs, "cpu")
    assert_same(ours, (model(**inputs)[0], both // 2))


def test_group_offloading_keeps_working_whichever_comes_first():
    for first in (True, False):
        model, inputs = build("wan", "cpu")
        expected, cpu = model(**inputs)[0], torch.device("cpu")
        report = rope_jit.patch(model) if first else None
        model.enable_group_offload(cpu, cpu, "leaf_level")
        with report or rope_jit.patch(model):
            output, launches = counted(model, inputs, "cpu")
        assert launches > 0
        assert_same((output, counted(model, inputs, "cpu")), (expected, (expected, 0)))


def test_a_table_of_one_row_is_broadcast():
    model = diffusers.HunyuanDiT2DModel(
        *(2, 8, 4, 2), sample_size=8, hidden_size=16, num_layers=2, cross_attention_dim=8,
        cross_attention_dim_t5=8, pooled_projection_dim=8, text_len=3, text_len_t5=3,
        use_style_cond_and_image_meta_size=False,
    )  # fmt: skip
    inputs = {"hidden_states": torch.randn(1, 4, 8, 8), "timestep": torch.ones(1)}
    for suffix in ("", "_t5"):
        inputs[f"encoder_hidden_states{suffix}"] = torch.randn(1, 3, 8)
        inputs[f"text_embedding_mask{suffix}"] = torch.ones(1, 3)
    inputs["image_rotary_emb"] = tuple(torch.randn(2, 1, 8))
    expected = model(**inputs)[0]
    report = rope_jit.patch(model)
    assert_same(model(**inputs)[0], expected)
    assert "fused" in repr(report)


@pytest.mark.parametrize("family", ["cohere", "ernie4_5"])
def test_q_and_k_get_the_dtypes_of_the_models_function(family):
    model, inputs = decoder(family, head_dim=16)
    for layer in model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda module, given, k: k.bfloat16())
    expected = model(**inputs)[0]
    rope_jit.patch(model)
    assert_same(counted(model, inputs, "cpu"), (expected, 2))


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_traces_and_exports(name):
    model, inputs = build(name, "cpu")
    model.set_attn_implementation("eager")
    module, ids = FirstOutput(model), inputs["input_ids"]
    expected = module(ids)
    rope_jit.patch(module)
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none.
        assert_same(torch.jit.trace(module, ids)(ids), expected)
    exported = torch.export.export(module, (ids,), strict=False)
    assert "rope_jit" in exported.graph_module.code
    assert_same(exported.module()(ids), expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_patch_and_undo_reach_a_model_that_was_compiled(backend):
    model, inputs = decoder("llama", use_cache=False)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    expected = compiled(**inputs)[0]
    with rope_jit.patch(model):
        assert_same(counted(compiled, inputs, "cpu"), (expected, when_compiled(2)))
    assert_same(counted(compiled, inputs, "cpu"), (expected, 0))

    torch.compiler.reset()
    with rope_jit.patch(model):
        assert counted(compiled, inputs, "cpu")[1] == when_compiled(2)
    assert counted(compiled, inputs, "cpu")[1] == 0


@pytest.mark.parametrize("first", [True, False], ids=["patched-first", "sharded-first"])
@not_on_oldest("needs a GPU for fully_shard")
def test_fsdp_runs_the_patch_until_it_is_undone(first):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, inputs = build("qwen3", "cpu")
    expected = model(**inputs)[0]
    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        report = rope_jit.patch(model) if first else None
        for module in (*(layer.self_attn for layer in model.layers), model):
            fully_shard(module, mesh=mesh)
        with report or rope_jit.patch(model) as report:
            assert_same(counted(model, inputs, "cpu"), (expected, 2))
            assert "fused" in report.replaced["layers.0.self_attn"]
        assert_same(counted(model, inputs, "cpu"), (expected, 0))
        with rope_jit.patch(model):
            assert_same(counted(model, inputs, "cpu"), (expected, 2))
    finally:
        torch.distributed.destroy_process_group()
