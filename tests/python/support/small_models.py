"""Small random models for the tests of `patch`."""

import importlib.util
import os
import sys

import pytest
import torch

from support.models import calls, randomise_norms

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
LATENT = {"num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8}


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
    "gemma3": (lambda: decoder("gemma3_text", head_dim=16), 2),
    "olmo2": (lambda: decoder("olmo2", num_key_value_heads=2), 2),
    "qwen2_vl": (qwen2_vl, 3),
    "wan": (wan, 6),
    "flux": (lambda: flux(pooled_projection_dim=8), 2),
    "flux2": (lambda: flux("Flux2Transformer2DModel", (4, 4, 4, 4), guidance_embeds=False), 2),
    "cogvideox": (cogvideox, 1),
    "cohere": (lambda: decoder("cohere", use_qk_norm=True), 2),
    "persimmon": (lambda: decoder("persimmon"), 2),
    "hunyuan": (lambda: decoder("hunyuan_v1_dense", head_dim=16), 2),
    "deepseek_v3": (lambda: decoder("deepseek_v3", **LATENT), 2),
    "glm4": (lambda: decoder("glm4", head_dim=16), 2),
    "gptj": (lambda: decoder("gptj", rotary_dim=8), 2),
}


def build(name, device):
    model, inputs = MODELS[name][0]()
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    return randomise_norms(model).to(device).eval(), inputs


def imported(path, text):
    """Write a file, and return it as a module."""
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def seeds(sample):
    """ROPE_JIT_TEST_SEEDS=N runs N seeds in the place of a test's quick sample."""
    return range(int(os.environ.get("ROPE_JIT_TEST_SEEDS", sample)))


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
