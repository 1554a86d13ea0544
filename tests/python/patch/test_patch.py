"""`patch` on small random models, and on SmolLM2 with its real weights."""

import copy
import functools
import importlib
import pickle
import types

import pytest
import torch

import rope_jit
from support.models import calls
from support.small_models import MODELS, assert_same, build, counted, gradients
from support.smollm import load_smollm
from support.versions import IS_OLDEST, not_on_oldest, when_compiled

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_stay_until_undone(name, device):
    model, inputs = build(name, device)
    expected = model(**inputs)[0]
    expected_gradients, state = gradients(model, expected), copy.deepcopy(model.state_dict())
    classes = [type(module) for module in model.modules()]

    with rope_jit.patch(model) as report:
        assert report.replaced
        assert not report.left
        output, forward = counted(model, inputs, device)
        before = calls(device)
        assert_same(gradients(model, output), expected_gradients)
        assert forward == MODELS[name][1] <= calls(device) - before
        assert_same(output, expected)
        with torch.no_grad():
            assert_same(counted(model, inputs, device), (expected, forward))
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    assert [type(module) for module in model.modules()] == classes
    assert_same(counted(model, inputs, device), (expected, 0))


@pytest.mark.parametrize("name", ["llama", "flux"])
def test_only_the_given_instance_changes_and_only_once(name, device):
    (model, inputs), (other, _) = build(name, device), build(name, device)
    if name == "flux":
        other.set_attn_processor(dict(model.attn_processors))
    seed, launches = torch.get_rng_state(), rope_jit.statistics().launches
    report = rope_jit.patch(model)
    assert torch.equal(torch.get_rng_state(), seed)
    assert rope_jit.statistics().launches == launches
    assert counted(other, inputs, device)[1] == 0

    assert rope_jit.patch(model) is report
    expected = counted(model, inputs, device)
    assert expected[1] == MODELS[name][1]
    assert_same(counted(copy.deepcopy(model), inputs, device), expected)
    assert_same(pickle.loads(pickle.dumps(model))(**inputs)[0], expected[0])
    rope_jit.patch(model).undo()
    assert counted(model, inputs, device)[1] == 0


@pytest.mark.parametrize("name", ["llama", "wan", "flux"])
def test_lora_trains_the_same(name, device):
    peft = pytest.importorskip("peft")
    model, inputs = build(name, device)
    report = rope_jit.patch(model)
    targets = ["q_proj", "k_proj"] if name == "llama" else ["to_q", "to_k"]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), model
    )
    output, launches = counted(model, inputs, device)
    ours = gradients(model, output)
    report.undo()
    assert launches == MODELS[name][1]
    assert name == "llama" or "fused" in repr(report)
    assert ours
    assert_same(ours, gradients(model, model(**inputs)[0]))


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "wan", "flux", "cogvideox", "hunyuan"])
def test_compiles_whole(name, grad, device):
    model, inputs = build(name, device)
    if IS_OLDEST and type(model).__module__.startswith("transformers"):
        pytest.skip("PyTorch 2.6 cannot compile transformers whole")
    expected = model(**inputs)[0]
    expected_gradients = gradients(model, expected)
    rope_jit.patch(model)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        output, launches = counted(compiled, inputs, device)
    assert_same((output, launches), (expected, when_compiled(MODELS[name][1])))
    if grad:
        assert_same(gradients(model, output), expected_gradients)


@not_on_oldest("cannot compile transformers whole")
def test_one_compiled_graph_serves_every_length():
    model, _ = build("qwen3", "cpu")
    batches = [{"input_ids": torch.randint(32, (2, n)), "use_cache": False} for n in (7, 19, 300)]
    expected = [(model(**inputs)[0], when_compiled(2)) for inputs in batches]
    rope_jit.patch(model)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([counted(compiled, inputs, "cpu") for inputs in batches], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, device):
    model, inputs = build("qwen3", device)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = gradients(model, model(**inputs)[0])
    rope_jit.patch(model)
    for _ in range(2):
        assert_same(gradients(model, model(**inputs)[0]), expected)


def test_fused_projections_are_used(device):
    for name in ("wan", "flux"):
        model, inputs = build(name, device)
        expected = model(**inputs)[0]
        rope_jit.patch(model)
        model.fuse_qkv_projections()
        assert_same(counted(model, inputs, device), (expected, MODELS[name][1]))


def test_hooked_norm_still_runs():
    model, inputs = build("wan", "cpu")
    model.blocks[0].attn1.norm_q.register_forward_hook(lambda module, args, output: output * 2)
    expected = model(**inputs)[0]
    rope_jit.patch(model)
    assert_same(counted(model, inputs, "cpu"), (expected, MODELS["wan"][1] + 1))


def test_accelerate_hooks_keep_working_whichever_comes_first():
    hooks = pytest.importorskip("accelerate.hooks")
    model, inputs = build("llama", "cpu")
    hooks.add_hook_to_module(model.layers[0].self_attn, hooks.ModelHook())
    with rope_jit.patch(model):
        hooks.add_hook_to_module(model.layers[1].self_attn, hooks.ModelHook())
        assert counted(model, inputs, "cpu")[1] == 2
    assert counted(model, inputs, "cpu")[1] == 0


def test_replaced_forward_is_reported_as_left():
    model, _ = build("llama", "cpu")
    attention = model.layers[0].self_attn
    attention.forward = functools.partial(attention.forward)
    report = rope_jit.patch(types.SimpleNamespace(components={"encoder": model, "tokenizer": None}))
    assert list(report.replaced) == ["encoder.layers.1.self_attn"]
    assert "something else has replaced" in report.left["encoder.layers.0.self_attn"]


def test_calls_beyond_the_engine_go_to_the_original():
    model, inputs = build("llama", "cpu")
    model.double()
    expected = model(**inputs)[0]
    rope_jit.patch(model)
    assert_same(counted(model, inputs, "cpu"), (expected, 0))

    model.float().rotary_emb.register_forward_hook(
        lambda module, args, tables: tuple(table.requires_grad_() for table in tables)
    )
    assert counted(model, inputs, "cpu")[1] == 0


def test_torch_func_keeps_working():
    model, inputs = build("flux", "cpu")
    latents = inputs.pop("hidden_states")
    derivative = torch.func.grad(lambda x: model(x, **inputs)[0].sum())
    expected = derivative(latents)
    rope_jit.patch(model)
    assert_same(derivative(latents), expected)


apply_rotary = None  # Set by each test of `CallsAGlobal`.


class CallsAGlobal(torch.nn.Module):
    @torch.enable_grad()  # Models decorate their methods too.
    def forward(self, *arguments, **keywords):
        return apply_rotary(*arguments, **keywords)


@pytest.mark.parametrize(
    ("family", "function", "shape", "table", "keywords"),
    [
        ("llama", "apply_rotary_pos_emb", (2, 3, 5, 16), (1, 5, 16), {}),
        ("pixtral", "apply_rotary_pos_emb", (1, 3, 5, 16), (5, 16), {"unsqueeze_dim": 0}),
        ("gpt_neox", "apply_rotary_pos_emb", (2, 3, 5, 16), (2, 5, 4), {}),
        ("cohere", "apply_rotary_pos_emb", (2, 5, 3, 16), (2, 5, 16), {"unsqueeze_dim": 2}),
        ("gpt_oss", "apply_rotary_pos_emb", (2, 3, 5, 16), (2, 5, 8), {}),
        ("gemma4", "apply_rotary_pos_emb", (2, 5, 3, 16), (2, 5, 16), {"unsqueeze_dim": 2}),
        ("llama4", "apply_rotary_emb", (2, 5, 3, 16), (2, 5, 8), {}),
        ("deepseek_v2", "apply_rotary_emb", (2, 3, 5, 16), (2, 5, 8), {}),
    ],
)
def test_each_convention_keeps_values_and_dtype(
    family, function, shape, table, keywords, device, monkeypatch
):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    monkeypatch.setitem(globals(), "apply_rotary", getattr(module, function))
    tensors = torch.randn(1 if family == "gemma4" else 2, *shape, device=device).bfloat16()
    tables = torch.rand(2, *table, device=device)
    arguments = *tensors, *([torch.complex(*tables)] if function == "apply_rotary_emb" else tables)
    caller = CallsAGlobal()
    expected = caller(*arguments, **keywords)
    rope_jit.patch(caller)
    before = calls(device)
    torch.testing.assert_close(caller(*arguments, **keywords), expected)
    assert calls(device) == before + 1


def test_smollm2_generates_the_same_text(device):
    model, tokenizer = load_smollm(device)
    prompt = tokenizer("The three primary colours are", return_tensors="pt").to(device)

    def generate():
        tokens = model.generate(**prompt, do_sample=False, min_new_tokens=12, max_new_tokens=12)
        return tokenizer.decode(tokens[0])

    expected = generate()
    rope_jit.patch(model)
    before = calls(device)
    assert generate() == expected
    assert calls(device) - before == 12 * model.config.num_hidden_layers
