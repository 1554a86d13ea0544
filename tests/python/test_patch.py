"""`patch` on small random models, and on SmolLM2 with its real weights."""

import copy
import functools
import importlib
import pickle
import types

import pytest
import torch

import rope_jit
from model_support import calls, randomise_norms

transformers = pytest.importorskip("transformers")

DECODER = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def decoder(model_type, **fields):
    config = transformers.AutoConfig.for_model(model_type, **{**DECODER, **fields})
    return transformers.AutoModel.from_config(config), {"input_ids": torch.randint(32, (2, 5))}


def qwen2_vl():
    config = transformers.Qwen2VLConfig(
        text_config={**DECODER, "rope_parameters": {"mrope_section": [2, 3, 3]}},
        vision_config={"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 32}
        | {"patch_size": 2, "temporal_patch_size": 1},
        image_token_id=3,
        vision_start_token_id=2,
        initializer_range=0.2,
    )
    ids = torch.tensor([[9, 2, 3, 3, 3, 3, 8, 7]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 3).int()}
    inputs |= {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return transformers.Qwen2VLModel(config), inputs


def diffusion_inputs(*latent_shape):
    return {
        "hidden_states": torch.randn(2, *latent_shape),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "timestep": torch.tensor([0.3, 0.7]),
    }


HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}


def wan():
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        **HEADS, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=2
    )
    return model, diffusion_inputs(4, 2, 4, 6)


def flux(cls="FluxTransformer2DModel", axes=(4, 6, 6), **fields):
    layers = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8}
    model = getattr(pytest.importorskip("diffusers"), cls)(
        **HEADS, **layers, axes_dims_rope=axes, **fields
    )
    inputs = diffusion_inputs(6, 4)
    inputs |= {"img_ids": torch.rand(6, len(axes)) * 9, "txt_ids": torch.rand(3, len(axes))}
    if "pooled_projection_dim" in fields:
        inputs["pooled_projections"] = torch.randn(2, 8)
    return model, inputs


def cogvideox():
    model = pytest.importorskip("diffusers").CogVideoXTransformer3DModel(
        **HEADS,
        num_layers=1,
        text_embed_dim=8,
        time_embed_dim=8,
        use_rotary_positional_embeddings=True,
    )
    tables = torch.randn(8, 16), torch.randn(8, 16)
    return model, {**diffusion_inputs(2, 4, 4, 4), "image_rotary_emb": tables}


# How to build each, and the launches of one forward.
MODELS = {
    "llama": (lambda: decoder("llama"), 2),
    "qwen3": (lambda: decoder("qwen3", head_dim=16), 2),
    "qwen2_vl": (qwen2_vl, 3),
    "wan": (wan, 2),
    "flux": (lambda: flux(pooled_projection_dim=8), 3),
    "flux2": (lambda: flux("Flux2Transformer2DModel", (4, 4, 4, 4), guidance_embeds=False), 4),
    "cogvideox": (cogvideox, 2),
    "cohere": (lambda: decoder("cohere"), 2),
    "glm4": (lambda: decoder("glm4", head_dim=16), 2),
    "gptj": (lambda: decoder("gptj", rotary_dim=8), 4),
}


def build(name, device):
    model, inputs = MODELS[name][0]()
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    return randomise_norms(model).to(device).eval(), inputs


def counted(model, inputs, device):
    before = calls(device)
    return model(**inputs)[0], calls(device) - before


def gradients(model, output):
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view_as(output)
    model.zero_grad()
    (output * weights).sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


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
    rope_jit.patch(model)
    assert torch.equal(torch.get_rng_state(), seed)
    assert rope_jit.statistics().launches == launches
    assert counted(other, inputs, device)[1] == 0

    again = rope_jit.patch(model)
    assert not again.replaced
    assert "patched already" in repr(again)
    again.undo()
    expected = counted(model, inputs, device)
    assert expected[1] == MODELS[name][1]
    assert_same(counted(copy.deepcopy(model), inputs, device), expected)
    assert_same(pickle.loads(pickle.dumps(model))(**inputs)[0], expected[0])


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
    assert ours
    assert_same(ours, gradients(model, model(**inputs)[0]))


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["llama", "wan", "flux"])
def test_compiles_whole(name, grad, device):
    model, inputs = build(name, device)
    expected = model(**inputs)[0]
    expected_gradients = gradients(model, expected)
    rope_jit.patch(model)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        output, launches = counted(compiled, inputs, device)
    assert_same((output, launches), (expected, MODELS[name][1]))
    if grad:
        assert_same(gradients(model, output), expected_gradients)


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
    assert_same(counted(model, inputs, "cpu"), (expected, 1))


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


def test_function_that_computes_something_else_is_left():
    latent = {"num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8}
    model, inputs = decoder("deepseek_v3", **latent)
    expected = model(**inputs)[0]
    assert "apply_rotary_pos_emb_interleave" in rope_jit.patch(model).left["layers.0.self_attn"]
    assert_same(counted(model, inputs, "cpu"), (expected, 0))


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


apply_rotary = None  # Set by each test of `Caller`.


class Caller(torch.nn.Module):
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
    caller = Caller()
    expected = caller(*arguments, **keywords)
    rope_jit.patch(caller)
    before = calls(device)
    torch.testing.assert_close(caller(*arguments, **keywords), expected)
    assert calls(device) == before + 1


def test_smollm2_generates_the_same_text(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub = pytest.importorskip("huggingface_hub")
    if hub.try_to_load_from_cache(name, "model.safetensors") is None:
        try:  # One quick question first: loading would retry for minutes without a network.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "model.safetensors"), timeout=5)
        except Exception as error:
            pytest.skip(f"{name} is neither cached nor reachable: {error!r}")
        cached = False
    else:
        cached = True
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, local_files_only=cached
    ).to(device)
    prompt = tokenizer("The three primary colours are", return_tensors="pt").to(device)

    def generate():
        tokens = model.generate(**prompt, do_sample=False, min_new_tokens=12, max_new_tokens=12)
        return tokenizer.decode(tokens[0])

    expected = generate()
    rope_jit.patch(model)
    before = calls(device)
    assert generate() == expected
    assert calls(device) - before == 12 * model.config.num_hidden_layers
