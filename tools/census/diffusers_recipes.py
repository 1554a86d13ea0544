"""What each transformer of diffusers needs beyond the shared sizes and inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, arange, nn, ones, randn, zeros

from census.diffusers_sizes import (
    BATCH,
    CHANNELS,
    COLUMNS,
    FRAMES,
    GRID,
    HEAD_DIM,
    HEADS,
    PATCHES,
    POOLED_DIM,
    ROWS,
    SIZES,
    TEXT_DIM,
    WIDTH,
    WORDS,
    Inputs,
    image,
    mask,
    positions,
    tables,
    text,
    times,
    tokens,
    video,
)


@dataclass
class Recipe:
    """Constructor arguments beyond `SIZES`, and inputs beyond `usual_inputs`, given the model."""

    config: dict[str, Any] = field(default_factory=dict)
    inputs: Callable[[nn.Module], Inputs] = lambda _: {}
    # Flex attention has no backward on the CPU, and refuses inputs that ask for one.
    differentiable: bool = True


def of_image(_: nn.Module) -> Inputs:
    return {"hidden_states": image()}


def of_tokens(axes: int = 3) -> Inputs:
    return {
        "hidden_states": tokens(),
        "img_ids": positions(PATCHES, axes).float(),
        "txt_ids": positions(WORDS, axes).float(),
    }


def guided(_: nn.Module) -> Inputs:
    return {"guidance": times()}


def of_cogvideo(_: nn.Module) -> Inputs:
    return {"hidden_states": video().transpose(1, 2), "image_rotary_emb": tables(FRAMES * PATCHES)}


def of_cogview(_: nn.Module) -> Inputs:
    size = torch.full((BATCH, 2), 64.0)
    return {"hidden_states": image(), "target_size": size, "crop_coords": zeros(BATCH, 2)}


def of_allegro(_: nn.Module) -> Inputs:
    grid = torch.cartesian_prod(*map(arange, GRID)).T[:, None]
    per_axis = [tables(size, 16, interleaved=False) for size in GRID]
    return {"image_rotary_emb": (per_axis, list(grid)), "encoder_attention_mask": mask().float()}


def of_cosmos3(_: nn.Module) -> Inputs:
    length = WORDS + FRAMES * PATCHES
    return {
        "input_ids": torch.randint(64, (WORDS,)),
        "text_indexes": arange(WORDS),
        "position_ids": positions(length).T,
        "und_len": WORDS,
        "sequence_length": length,
        "vision_tokens": [video()[:1]],
        "vision_token_shapes": [GRID],
        "vision_sequence_indexes": arange(WORDS, length),
        "vision_mse_loss_indexes": arange(WORDS, length),
        "vision_timesteps": torch.full((length - WORDS,), 500.0),
        "vision_noisy_frame_indexes": [arange(FRAMES)],
    }


def of_helios(_: nn.Module) -> Inputs:
    inputs = {"indices_hidden_states": arange(7, 7 + FRAMES).expand(BATCH, -1)}
    for term, start, frames in (("long", 0, 4), ("mid", 4, 2), ("short", 6, 1)):
        inputs[f"latents_history_{term}"] = video(frames=frames)
        inputs[f"indices_latents_history_{term}"] = arange(start, start + frames).expand(BATCH, -1)
    return inputs


def of_ideogram(_: nn.Module) -> Inputs:
    from diffusers.models.transformers import transformer_ideogram4 as source

    length = WORDS + PATCHES
    kinds = [source.LLM_TOKEN_INDICATOR] * WORDS + [source.OUTPUT_IMAGE_INDICATOR] * PATCHES
    return {
        "hidden_states": tokens(length),
        "encoder_hidden_states": tokens(length, TEXT_DIM),
        "position_ids": positions(length).expand(BATCH, -1, -1),
        "segment_ids": mask(length).long(),
        "indicator": torch.tensor(kinds).expand(BATCH, -1),
    }


def of_kandinsky(_: nn.Module) -> Inputs:
    return {"hidden_states": video().movedim(1, -1), "visual_rope_pos": [*map(arange, GRID)]}


def of_kandinsky_s2v(_: nn.Module) -> Inputs:
    def clip(frames: int) -> Tensor:
        return randn(1, frames, 8, 16, CHANNELS)

    def grid(frames: int, shrink: int = 1) -> list[Tensor]:
        return [arange(frames), arange(4 // shrink), arange(8 // shrink)]

    return {
        "hidden_states": clip(FRAMES),
        "reference_hidden_states": clip(1),
        "memory_hidden_states": (clip(4), clip(2), clip(1)),
        "encoder_hidden_states": text()[:1],
        "audio_hidden_states": tokens(12)[:1],
        "timestep": times()[:1],
        "pooled_projections": randn(1, POOLED_DIM),
        "visual_rope_pos": grid(FRAMES),
        "reference_rope_pos": grid(1),
        "memory_rope_pos": (grid(1, 4), grid(1, 2), grid(1)),
        "text_rope_pos": arange(WORDS),
        "audio_rope_pos": arange(12),
    }


def of_ltx(_: nn.Module) -> Inputs:
    grid = {"num_frames": FRAMES, "height": ROWS, "width": COLUMNS}
    return {"hidden_states": tokens(FRAMES * PATCHES)} | grid


def of_ltx2(model: nn.Module) -> Inputs:
    audio = {"audio_hidden_states": tokens(11), "audio_encoder_hidden_states": text()}
    return of_ltx(model) | audio | {"audio_num_frames": 11}


def of_ltx2_refiner(model: nn.Module) -> Inputs:
    coordinates = model.rope.prepare_video_coords(BATCH, *GRID, torch.device("cpu"))
    return {"hidden_states": tokens(FRAMES * PATCHES), "video_rotary_emb": model.rope(coordinates)}


def of_minimax(**streams: int) -> Inputs:
    """One packed sequence, with so many tokens of each stream."""
    length = sum(streams.values())
    indices = arange(length).split(list(streams.values()))
    return {f"{name}_indices": part for name, part in zip(streams, indices, strict=True)} | {
        "hidden_states": tokens(channels=4 * CHANNELS),
        "timestep_indices": arange(length) % 2,
        "token_tags": arange(length) % 2,
        "position_ids": positions(length).float(),
    }


def of_omnigen(_: nn.Module) -> Inputs:
    length = WORDS + 1 + PATCHES
    return {
        "hidden_states": image(),
        "input_ids": torch.randint(1, 64, (BATCH, WORDS)),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": ones(BATCH, length, length),
        "position_ids": arange(length).expand(BATCH, -1),
    }


def of_qwen(_: nn.Module) -> Inputs:
    return {"hidden_states": tokens(), "img_shapes": [[(1, ROWS, COLUMNS)]] * BATCH}


def of_sana_wm(_: nn.Module) -> Inputs:
    poses = torch.eye(4).repeat(BATCH, FRAMES, 1, 1)
    poses[..., :3, 3] = randn(BATCH, FRAMES, 3)
    intrinsics = torch.tensor([4.0, 4.0, 2.5, 2.0]).expand(BATCH, FRAMES, -1)
    return {
        "hidden_states": video(scale=1),
        "encoder_hidden_states": text()[:, None],
        "timestep": 1000 * torch.rand(BATCH, 1, FRAMES),
        "camera_conditions": torch.cat([poses.flatten(2), intrinsics], dim=-1),
        "chunk_plucker": video(48, scale=1),
    }


def of_wan_animate(_: nn.Module) -> Inputs:
    return {
        "hidden_states": video(2 * CHANNELS + 4),
        "encoder_hidden_states_image": text(),
        "pose_hidden_states": video(frames=FRAMES - 1),
        "face_pixel_values": randn(BATCH, 3, 8, 8, 8),
    }


def of_wan_animate2(_: nn.Module) -> Inputs:
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    return {
        "condition_latents": video(),
        "kv_cache": lambda: WanAnimate2KVCache(SIZES["num_layers"]),
        "kv_cache_mode": "extract",
        "seq_len": FRAMES * PATCHES,
        "offset_grid_sizes": torch.tensor([GRID] * BATCH),
    }


COGVIDEO = {"use_rotary_positional_embeddings": True, "max_text_seq_length": WORDS}
FOUR_AXES = {"axes_dims_rope": (8, 8, 8, 8)}
LTX2 = {"audio_attention_head_dim": 16, "audio_cross_attention_dim": HEADS * 16}
MINIMAX = {"rope_freq_dim": 4}

# By class name, less its ending such as "Transformer3DModel".
RECIPES = {
    "AceStep": Recipe(
        {
            "in_channels": 3 * CHANNELS,
            "audio_acoustic_hidden_dim": CHANNELS,
            "num_key_value_heads": 1,
        },
        lambda _: {
            "hidden_states": tokens(),
            "context_latents": tokens(channels=2 * CHANNELS),
            "encoder_hidden_states": text(WIDTH),
            "timestep_r": times() / 2,
        },
    ),
    "Allegro": Recipe({"attention_head_dim": 48, "cross_attention_dim": HEADS * 48}, of_allegro),
    "AnyFlow": Recipe(
        inputs=lambda _: {
            "hidden_states": video().transpose(1, 2),
            "timestep": torch.rand(BATCH, FRAMES),
            "r_timestep": torch.rand(BATCH, FRAMES),
        }
    ),
    "AnyFlowFAR": Recipe(
        inputs=lambda _: {
            "hidden_states": randn(BATCH, FRAMES, CHANNELS, 8, 12),
            "timestep": torch.rand(BATCH, FRAMES),
            "r_timestep": torch.rand(BATCH, FRAMES),
            "chunk_partition": [1, 2],
        },
        differentiable=False,
    ),
    "Bria": Recipe(inputs=lambda _: of_tokens()),
    "BriaFibo": Recipe(inputs=lambda _: of_tokens() | {"text_encoder_layers": [text()] * 3}),
    "BriaFibo2": Recipe(
        {
            "injection_layer_ids": (1,),
            "min_num_gist_tokens": 8,
            "max_num_gist_tokens": 16,
            "gist_step": 4,
        },
        lambda _: {
            "hidden_states": image(),
            "encoder_hidden_states": randn(BATCH, 2, WORDS, TEXT_DIM),
        },
    ),
    "Chroma": Recipe({"approximator_layers": 1}, lambda _: of_tokens()),
    "CogVideoX": Recipe(COGVIDEO, of_cogvideo),
    "CogView4": Recipe(
        {"rope_axes_dim": (16, 16)},
        lambda model: of_cogview(model) | {"original_size": ones(BATCH, 2)},
    ),
    "ConsisID": Recipe(COGVIDEO, of_cogvideo),
    # Resizing the padding mask needs torchvision.
    "Cosmos": Recipe({"concat_padding_mask": False}),
    "Cosmos3Omni": Recipe(
        {
            "latent_channel": CHANNELS,
            "patch_latent_dim": 4 * CHANNELS,
            "rope_axes_dim": (6, 5, 5),
            "num_key_value_heads": 1,
        },
        of_cosmos3,
    ),
    "EasyAnimate": Recipe({"patch_size": 2, "mmdit_layers": 1}),
    "ErnieImage": Recipe(
        inputs=lambda _: {
            "hidden_states": image(),
            "text_bth": text(),
            "text_lens": mask().sum(dim=1),
        }
    ),
    "Flux": Recipe(inputs=lambda _: of_tokens()),
    "Flux2": Recipe(FOUR_AXES, lambda model: of_tokens(4) | guided(model)),
    "Flux3": Recipe(
        FOUR_AXES,
        lambda _: (
            of_tokens(4)
            | {"image_cond_hidden_states": tokens(11), "image_cond_ids": positions(11, 4).float()}
        ),
    ),
    "GlmImage": Recipe(
        {"prior_vq_quantizer_codebook_size": 64},
        lambda model: (
            of_cogview(model)
            | {
                "prior_token_id": torch.randint(64, (BATCH, PATCHES)),
                "prior_token_drop": ~mask(PATCHES),
            }
        ),
    ),
    "Helios": Recipe(inputs=of_helios),
    "HiDreamImage": Recipe(
        {
            "patch_size": 2,
            "caption_channels": [TEXT_DIM] * 2,
            "llama_layers": [0, 1, 2],
            "max_resolution": (8, 10),
        },
        lambda _: {
            "hidden_states": image(),
            "timesteps": times(),
            "encoder_hidden_states_t5": text(),
            "encoder_hidden_states_llama3": randn(3, BATCH, WORDS, TEXT_DIM),
            "pooled_embeds": randn(BATCH, POOLED_DIM),
        },
    ),
    "HunyuanDiT2D": Recipe(
        {
            "patch_size": 2,
            "num_layers": 1,
            "cross_attention_dim_t5": TEXT_DIM,
            "text_len": WORDS,
            "text_len_t5": WORDS,
            "use_style_cond_and_image_meta_size": False,
        },
        lambda _: {
            "hidden_states": image(),
            "encoder_hidden_states": text(WIDTH),
            "encoder_hidden_states_t5": text(),
            "text_embedding_mask": mask(),
            "text_embedding_mask_t5": mask(),
            "image_rotary_emb": tables(PATCHES),
        },
    ),
    "HunyuanImage": Recipe({"rope_axes_dim": (16, 16), "text_embed_2_dim": None}, of_image),
    "HunyuanVideo": Recipe(inputs=guided),
    "HunyuanVideo15": Recipe(
        inputs=lambda _: {
            "hidden_states": video(scale=1),
            "encoder_hidden_states_2": text(),
            "encoder_attention_mask_2": mask(),
            "image_embeds": text(),
        }
    ),
    "HunyuanVideoFramepack": Recipe(
        {"has_image_proj": True, "image_proj_dim": TEXT_DIM, "has_clean_x_embedder": True},
        lambda _: {
            "guidance": times(),
            "image_embeds": text(),
            "indices_latents": arange(1, 1 + FRAMES),
            "latents_clean": video(frames=1),
            "indices_latents_clean": arange(1),
            "latents_history_2x": video(frames=2),
            "indices_latents_history_2x": arange(4, 6),
            "latents_history_4x": video(frames=4),
            "indices_latents_history_4x": arange(6, 10),
        },
    ),
    "Ideogram4": Recipe({"mrope_section": (6, 5, 5)}, of_ideogram),
    "Ideogram46": Recipe({"mrope_section": (6, 5, 5)}, of_ideogram),
    "JoyImageEditPlus": Recipe(
        inputs=lambda _: {
            "hidden_states": randn(BATCH, FRAMES * PATCHES, CHANNELS, 1, 2, 2),
            "shape_list": [[GRID]] * BATCH,
        }
    ),
    "Kandinsky5": Recipe(
        inputs=lambda model: of_kandinsky(model) | {"text_rope_pos": arange(WORDS)}
    ),
    "Kandinsky6": Recipe(
        {"visual_cond": False, "ca_rope": True},
        lambda model: of_kandinsky(model) | {"audio_hidden_states": tokens(11)},
    ),
    "Kandinsky6SR": Recipe(
        inputs=lambda _: {"hidden_states": randn(BATCH, 1, 8, 16, 2 * CHANNELS + 1)},
        differentiable=False,
    ),
    "KandinskyS2V": Recipe(
        {"frame_buckets": (1, 2, 4), "audio_inject_layers": (0,)}, of_kandinsky_s2v
    ),
    "Krea2": Recipe(
        {
            "num_key_value_heads": 1,
            "text_hidden_dim": 64,
            "num_text_layers": 3,
            # Its text has heads of the same size as its image, as the defaults do.
            "text_num_attention_heads": 2,
            "text_num_key_value_heads": 2,
            "text_intermediate_size": 64,
        },
        lambda _: {
            "hidden_states": tokens(),
            "encoder_hidden_states": randn(BATCH, WORDS, 3, 64),
            "position_ids": positions(WORDS + PATCHES),
        },
    ),
    "LTX2Video": Recipe(LTX2 | {"rope_type": "split"}, of_ltx2),
    "LTXVideo": Recipe(inputs=of_ltx),
    "LongCatAudioDiT": Recipe(
        inputs=lambda _: {
            "hidden_states": tokens(),
            "attention_mask": mask(PATCHES),
            "latent_cond": tokens(),
        }
    ),
    "LongCatImage": Recipe(inputs=lambda _: of_tokens()),
    "Lumina2": Recipe({"num_kv_heads": 1}, of_image),
    "LuminaNextDiT2D": Recipe(
        inputs=lambda _: {
            "hidden_states": image(),
            "encoder_hidden_states": text(WIDTH),
            "encoder_mask": mask(),
            "image_rotary_emb": torch.exp(6j * torch.rand(ROWS, COLUMNS, HEAD_DIM // 2)),
            "cross_attention_kwargs": {},
        }
    ),
    "MiniMaxH3": Recipe(
        MINIMAX,
        lambda _: (
            of_minimax(text=WORDS, video=PATCHES, audio=11) | {"audio_hidden_states": tokens(11)}
        ),
    ),
    "MiniMaxH3Image": Recipe(
        MINIMAX, lambda _: of_minimax(text=WORDS, image=PATCHES) | {"pdd_step_index": 0}
    ),
    "MiniMaxMusic3": Recipe(
        {"rotary_dim": 16},
        lambda _: {
            "hidden_states": tokens().mT,
            "encoder_hidden_states": tokens(channels=TEXT_DIM),
        },
    ),
    "MotifVideo": Recipe({"image_embed_dim": None}),
    "NucleusMoEImage": Recipe({"num_experts": 4, "num_key_value_heads": 1}, of_qwen),
    "OmniGen": Recipe(
        {
            "pad_token_id": 0,
            "pos_embed_max_size": 16,
            "rope_scaling": {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16},
        },
        of_omnigen,
    ),
    "OvisImage": Recipe(inputs=lambda _: of_tokens()),
    "PRX": Recipe({"axes_dim": [16, 16]}, of_image),
    "QwenImage": Recipe(inputs=of_qwen),
    "QwenImage21": Recipe(
        inputs=lambda model: (
            of_qwen(model) | {"img_mask": (arange(WORDS + PATCHES // 4) >= WORDS).expand(BATCH, -1)}
        )
    ),
    "SanaWM": Recipe({"softmax_every_n": 2, "chunk_plucker_post_attn_blocks": 2}, of_sana_wm),
    "SanaWMLTX2Refiner": Recipe(LTX2 | {"rope_type": "split"}, of_ltx2_refiner),
    "StableAudio3DiT": Recipe(
        {"num_memory_tokens": 5, "embed_dim": HEADS * 64},
        lambda _: {"hidden_states": tokens().mT, "global_hidden_states": randn(BATCH, POOLED_DIM)},
    ),
    "StableAudioDiT": Recipe(
        {
            "num_key_value_attention_heads": 1,
            "global_states_input_dim": POOLED_DIM,
            "cross_attention_input_dim": TEXT_DIM,
        },
        lambda _: {
            "hidden_states": tokens().mT,
            "global_hidden_states": tokens(1, POOLED_DIM),
            "encoder_attention_mask": None,
            "rotary_embedding": tables(PATCHES + 1, HEAD_DIM // 2, interleaved=False),
        },
    ),
    "WanAnimate": Recipe(
        {
            "in_channels": 2 * CHANNELS + 4,
            "latent_channels": CHANNELS,
            "image_dim": TEXT_DIM,
            "added_kv_proj_dim": WIDTH,
            "motion_encoder_size": 8,
            "motion_encoder_channel_sizes": {"4": 8, "8": 8},
            "motion_style_dim": 24,
            "motion_encoder_dim": 24,
            "face_encoder_hidden_dim": 24,
            "inject_face_latents_blocks": 2,
        },
        of_wan_animate,
    ),
    "WanAnimate2": Recipe(
        {"in_dim": 2 * CHANNELS, "out_dim": CHANNELS, "text_len": WORDS, "use_img_emb": False},
        of_wan_animate2,
    ),
    "WanVACE": Recipe(
        {"vace_layers": [0], "vace_in_channels": CHANNELS},
        lambda _: {"control_hidden_states": video()},
    ),
    "ZImage": Recipe(
        inputs=lambda _: {"x": list(video(frames=1)), "t": times(), "cap_feats": list(text())}
    ),
}
