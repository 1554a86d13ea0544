"""The sizes that every tiny model of diffusers shares, and inputs of those sizes."""

from typing import Any

import torch
from torch import Tensor, ones, randn

Inputs = dict[str, Any]

BATCH, HEADS, HEAD_DIM = 2, 3, 32
WIDTH = HEADS * HEAD_DIM
AXES = (8, 12, 12)
CHANNELS, TEXT_DIM, POOLED_DIM = 4, 24, 40
WORDS = 7
# The grid of tokens. Latents are twice as high and wide, for patches of 2 by 2.
FRAMES, ROWS, COLUMNS = 3, 4, 5
PATCHES = ROWS * COLUMNS
GRID = (FRAMES, ROWS, COLUMNS)

_NAMES_OF_SIZE = {
    1: """num_single_layers num_refiner_layers n_refiner_layers num_text_blocks num_audio_blocks
        num_layerwise_text_blocks num_refiner_text_blocks perceiver_num_layers""",
    2: "num_layers num_hidden_layers n_layers depth dit_depth num_visual_blocks",
    HEADS: """num_attention_heads num_heads n_heads n_kv_heads dit_heads num_kv_heads
        num_key_value_heads num_cross_attention_heads audio_num_attention_heads""",
    HEAD_DIM: "attention_head_dim head_dim cross_attention_head_dim linear_head_dim",
    WIDTH: "hidden_size dim model_dim embed_dim dit_dim cross_attention_dim",
    AXES: "axes_dims_rope axes_dims axes_dim_rope rope_axes_dim rope_dim rope_dim_list",
    CHANNELS: """in_channels out_channels in_visual_dim out_visual_dim io_channels latent_dim
        audio_in_channels audio_out_channels in_audio_dim out_audio_dim cond_in_channels""",
    TEXT_DIM: """text_dim text_embed_dim joint_attention_dim caption_channels cap_feat_dim
        in_text_dim text_in_dim context_in_dim dit_text_dim llm_features_dim condition_dim
        cond_token_dim text_encoder_dim text_embed_2_dim image_embed_dim""",
    POOLED_DIM: "pooled_projection_dim in_text_dim2 text_emb_dim global_cond_dim",
    64: """ffn_dim ff_dim intermediate_size ffn_hidden_size ff_inner_dim time_embed_dim time_dim
        time_embed_hidden_dim adaln_dim moe_intermediate_dim approximator_hidden_dim vocab_size""",
}
SIZES = {name: size for size, names in _NAMES_OF_SIZE.items() for name in names.split()}


def usual_inputs() -> Inputs:
    """A video model's inputs. Each model takes those that its forward names."""
    return {
        "hidden_states": video(),
        "encoder_hidden_states": text(),
        "encoder_attention_mask": mask(),
        "encoder_hidden_states_mask": mask(),
        "timestep": times(),
        "pooled_projections": randn(BATCH, POOLED_DIM),
    }


def video(channels: int = CHANNELS, frames: int = FRAMES, scale: int = 2) -> Tensor:
    return randn(BATCH, channels, frames, scale * ROWS, scale * COLUMNS)


def image() -> Tensor:
    return video()[:, :, 0]


def tokens(count: int = PATCHES, channels: int = CHANNELS) -> Tensor:
    return randn(BATCH, count, channels)


def text(channels: int = TEXT_DIM) -> Tensor:
    return tokens(WORDS, channels)


def mask(count: int = WORDS) -> Tensor:
    return ones(BATCH, count, dtype=torch.bool)


def times() -> Tensor:
    return torch.tensor([0.3, 0.8])


def positions(count: int, axes: int = 3) -> Tensor:
    return torch.randint(9, (count, axes))


def tables(count: int, width: int = HEAD_DIM, interleaved: bool = True) -> tuple[Tensor, Tensor]:
    """The cosines and sines that a pipeline would pass in, one column per channel."""
    angles = 6 * torch.rand(count, width // 2)
    angles = angles.repeat_interleave(2, dim=1) if interleaved else angles.repeat(1, 2)
    return angles.cos(), angles.sin()
