"""The most used families of diffusers against their own attention layers, on each device."""

import inspect
from typing import Any, NamedTuple

import pytest
import torch

from rope_jit import Rope
from support.models import assert_same_scores, randomise_norms

diffusers = pytest.importorskip("diffusers")
embeddings = pytest.importorskip("diffusers.models.embeddings")

GRID = (2, 3, 4)
TOKENS = 24


class Setup(NamedTuple):
    """An attention layer, how its model calls it, and the same positions as `Rope` takes them."""

    attention: Any
    arguments: dict
    positions: dict
    first_image_token: int = 0


def latents(patch):
    return torch.empty(1, 1, *(size * step for size, step in zip(GRID, patch, strict=True)))


def text_for(x):
    return {"encoder_hidden_states": torch.randn_like(x[:, :1])}


def wan(model, x):
    arguments = {"rotary_emb": model.rope(latents((1, 2, 2)))}
    return Setup(model.blocks[0].attn1, arguments, {"grid": GRID})


def flux(model, x):
    ids = torch.rand(TOKENS, len(model.config.axes_dims_rope)) * 99 - 9
    arguments = {"image_rotary_emb": model.pos_embed(ids), **text_for(x)}
    ids = ids[1:]
    return Setup(model.transformer_blocks[0].attn, arguments, {"positions": ids.T}, 1)


def hunyuan(model, x):
    tables = model.rope(latents((1, model.config.patch_size, model.config.patch_size)))
    mask = torch.ones(1, TOKENS + 1, dtype=torch.bool)
    arguments = {"image_rotary_emb": tables, "attention_mask": mask, **text_for(x)}
    return Setup(model.transformer_blocks[0].attn, arguments, {"grid": GRID})


def cogvideox(model, x):
    size = model.config.attention_head_dim
    tables = embeddings.get_3d_rotary_pos_embed(size, ((0, 0), GRID[1:]), GRID[1:], GRID[0])
    arguments = {"image_rotary_emb": tables, **text_for(x)}
    return Setup(model.transformer_blocks[0].attn1, arguments, {"grid": GRID}, 1)


def qwen_image(model, x):
    tables = model.pos_embed([GRID], device="cpu", max_txt_seq_len=1)
    arguments = {"image_rotary_emb": tables, **text_for(x)}
    centred = {"grid": GRID, "origin": (0, -2, -2)}
    return Setup(model.transformer_blocks[0].attn, arguments, centred, 1)


def lumina2(model, x):
    ids = torch.randint(99, (1, TOKENS, 3))
    tables = model.rope_embedder._get_freqs_cis(ids)
    arguments = {"image_rotary_emb": tables, "encoder_hidden_states": x}
    return Setup(model.layers[0].attn, arguments, {"positions": ids.permute(2, 0, 1)})


def lumina_next(model, x):
    table = embeddings.get_2d_rotary_pos_embed_lumina(model.head_dim, 6, 4).flatten(0, 1)[None]
    arguments = {"query_rotary_emb": table, "key_rotary_emb": table, "encoder_hidden_states": x}
    arguments["attention_mask"] = torch.ones(1, TOKENS)
    return Setup(model.layers[0].attn1, arguments, {"grid": (6, 4)})


FAMILIES = {
    "WanTransformer3DModel": (wan, {}),
    "WanVACETransformer3DModel": (wan, {"vace_layers": [0]}),
    "WanAnimateTransformer3DModel": (wan, {}),
    "FluxTransformer2DModel": (flux, {}),
    "ChromaTransformer2DModel": (flux, {}),
    "Flux2Transformer2DModel": (flux, {}),
    "HunyuanVideoTransformer3DModel": (hunyuan, {}),
    "HunyuanVideo15Transformer3DModel": (hunyuan, {}),
    "CogVideoXTransformer3DModel": (
        cogvideox,
        {"use_rotary_positional_embeddings": True, "sample_height": 6, "sample_width": 8},
    ),
    "QwenImageTransformer2DModel": (qwen_image, {}),
    "Lumina2Transformer2DModel": (lumina2, {"hidden_size": 192, "num_kv_heads": 1}),
    "LuminaNextDiT2DModel": (lumina_next, {"hidden_size": 144, "num_kv_heads": 2}),
}
WAN_FORMATS = ["CausalWanModel", "VaceWanModel", "WanModel"]


@pytest.mark.parametrize("name", FAMILIES)
def test_absent_fields_take_the_class_defaults(name):
    needed = {"_class_name": name, "use_rotary_positional_embeddings": True}
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    complete = {key: parameter.default for key, parameter in parameters.items() if key != "self"}
    assert (
        Rope.from_config(needed).description == Rope.from_config({**complete, **needed}).description
    )


@pytest.mark.parametrize("name", WAN_FORMATS)
def test_wans_own_format_equals_its_diffusers_port(name):
    own = Rope.from_config({"_class_name": name, "model_type": "t2v", "dim": 1536, "num_heads": 12})
    port = Rope.from_config({"_class_name": "WanTransformer3DModel", "num_attention_heads": 12})
    blank = dict.fromkeys(("model_type", "checked_against"))
    assert own.description | blank == port.description | blank


def build(name, fields):
    """The model with one block of two heads, in which only the attention layers have weights."""
    cls = getattr(diffusers, name)
    small = {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 0}
    small = {
        key: n for key, n in small.items() if key in inspect.signature(cls.__init__).parameters
    }
    with pytest.MonkeyPatch.context() as change:
        change.setattr(torch.nn.Linear, "reset_parameters", lambda _: None)
        return cls(**small, **fields)


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_gives_the_same_scores(name, device, monkeypatch):
    describe, fields = FAMILIES[name]
    model = build(name, fields)
    rope = Rope.from_config(model)
    # Values this small make the norm's epsilon count.
    x = torch.randn(1, TOKENS - (describe is flux), 2 * rope.head_dim) / 300
    attention, arguments, positions, first = describe(model, x)
    for layer in attention.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
            layer.bias = None
    randomise_norms(attention)

    seen = []

    def attend(query, key, value, *_, **__):
        seen.extend(y.transpose(1, 2)[:, first : first + x.size(1)] for y in (query, key))
        return torch.zeros_like(query)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    with torch.no_grad():
        attention(x, **arguments)
        tensors, norms = (
            [attention.to_q(x), attention.to_k(x)],
            [attention.norm_q, attention.norm_k],
        )
        fused = rope.description["qk_norm"]["kind"] == "rms"
        assert fused == (type(norms[0]).__name__ == "RMSNorm")
        if not fused:
            tensors = [
                norm(y.unflatten(-1, (-1, len(norm.weight)))).flatten(2)
                for y, norm in zip(tensors, norms, strict=True)
            ]
        ours = rope(
            *(y.unflatten(-1, (-1, rope.head_dim)).to(device) for y in tensors),
            norm_weight=[norm.weight.to(device) for norm in norms] if fused else None,
            **{key: p.to(device) if torch.is_tensor(p) else p for key, p in positions.items()},
        )
    assert_same_scores(ours, seen, farthest=99)
