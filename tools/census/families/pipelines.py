"""Inputs for models of diffusers, where the census's own would hide the RoPE.

The census feeds random tables to a model that makes none; these are its pipeline's.
"""

from collections.abc import Callable

import torch
from diffusers.models import embeddings
from torch import nn

from census.diffusers_sizes import BATCH, CHANNELS, COLUMNS, FRAMES, PATCHES, ROWS, Inputs

PLANE = (ROWS, COLUMNS)
UNCROPPED = ((0, 0), PLANE)


def of_cogvideo(model: nn.Module) -> Inputs:
    if not model.config.use_rotary_positional_embeddings:
        return {"image_rotary_emb": None}
    size = model.config.attention_head_dim
    return {"image_rotary_emb": embeddings.get_3d_rotary_pos_embed(size, UNCROPPED, PLANE, FRAMES)}


def of_hunyuan(model: nn.Module) -> Inputs:
    size = model.inner_dim // model.num_heads
    tables = embeddings.get_2d_rotary_pos_embed(size, UNCROPPED, PLANE, output_type="pt")
    return {"image_rotary_emb": tables}


def of_lumina(model: nn.Module) -> Inputs:
    return {"image_rotary_emb": embeddings.get_2d_rotary_pos_embed_lumina(model.head_dim, *PLANE)}


def of_stable_audio(model: nn.Module) -> Inputs:
    tables = embeddings.get_1d_rotary_pos_embed(
        model.config.attention_head_dim // 2,
        PATCHES + 1,
        use_real=True,
        repeat_interleave_real=False,
    )
    return {"rotary_embedding": tables}


def of_easy_animate(_: nn.Module) -> Inputs:
    """At any other size than the trained one, the positions are fractions."""
    return {"hidden_states": torch.randn(BATCH, CHANNELS, 2, 60, 90)}


def of_helios(_: nn.Module) -> Inputs:
    """The older frames have pooled tables, which the row lists as unsupported."""
    return {"latents_history_mid": None, "latents_history_long": None}


INPUTS: dict[str, Callable[[nn.Module], Inputs]] = {
    "CogVideoXTransformer3DModel": of_cogvideo,
    "ConsisIDTransformer3DModel": of_cogvideo,
    "EasyAnimateTransformer3DModel": of_easy_animate,
    "HeliosTransformer3DModel": of_helios,
    "HunyuanDiT2DModel": of_hunyuan,
    "LuminaNextDiT2DModel": of_lumina,
    "StableAudioDiTModel": of_stable_audio,
}
