"""How to feed the towers of transformers, and the settings that `shrunk` cannot guess."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn, randn

from census.shrink import HEADS, KEY_HEADS, VOCABULARY, WIDTH, shrunk

Inputs = dict[str, Any]

BATCH, TOKENS = 2, 7
ROWS, COLUMNS = 4, 10


@dataclass
class Recipe:
    """Settings beyond `shrunk`'s, and inputs in place of `usual_inputs`, given the model."""

    config: dict[str, Any] = field(default_factory=dict)
    inputs: Callable[[nn.Module], Inputs] | None = None
    # Builds from the source module and the config, where the tower itself is awkward to feed.
    instead: Callable[[ModuleType, Any], nn.Module] | None = None
    # For a tower whose constructor does not name the config that it takes.
    config_class: str | None = None


def usual_inputs(model: nn.Module) -> Inputs:
    """Text, packed patches, an image or sound, whichever the forward's signature asks for."""
    config = model.config
    taken = list(inspect.signature(model.forward).parameters)
    first = taken[0]
    if "grid_thw" in taken:
        return {first: patches(config), "grid_thw": grid()}
    if first == "pixel_values":
        return {first: image(config)}
    if first == "input_values":
        return {first: randn(BATCH, 4000)}
    if first == "input_features":
        return {
            first: randn(
                BATCH, 56, first_of(config, "num_mel_bins", "feature_projection_input_dim")
            )
        }
    inputs = {first: ids() if first.endswith("input_ids") else states(config.hidden_size)}
    if "use_cache" in taken:
        inputs["use_cache"] = False
    return inputs


def first_of(config: Any, *names: str) -> Any:
    return next(getattr(config, name) for name in names if hasattr(config, name))


def ids(*codebooks: int) -> Tensor:
    return torch.randint(3, 30, (BATCH, TOKENS, *codebooks))


def states(width: int, tokens: int = TOKENS) -> Tensor:
    return randn(BATCH, tokens, width)


def grid() -> Tensor:
    return torch.tensor([[1, ROWS, COLUMNS]])


def patches(config: Any) -> Tensor:
    frames = getattr(config, "temporal_patch_size", 1)
    return randn(ROWS * COLUMNS, 3 * frames * config.patch_size**2)


def image(config: Any) -> Tensor:
    return randn(BATCH, 3, config.image_size, config.image_size)


def of_text(model: nn.Module, **more: Any) -> Inputs:
    return usual_inputs(model) | more


def of_decoder(model: nn.Module) -> Inputs:
    return of_text(model, encoder_hidden_states=states(model.config.hidden_size, 5))


def of_embeddings(model: nn.Module) -> Inputs:
    return {"inputs_embeds": states(model.config.hidden_size)}


def of_spectrogram(model: nn.Module) -> Inputs:
    return {"input_features": randn(BATCH, model.config.num_mel_bins, 56)}


def of_patches(*shape: int) -> Callable[[nn.Module], Inputs]:
    return lambda _: {"pixel_values": randn(shape), "grid_thw": grid()}


def of_memory(_: nn.Module) -> Inputs:
    """A frame of 4 by 4 features, and the memory of two frames and three object pointers."""
    return {
        "current_vision_features": randn(16, BATCH, 256),
        "memory": randn(35, BATCH, 64),
        "memory_posision_embeddings": randn(35, BATCH, 64),
        "num_object_pointer_tokens": 3,
    }


def of_codec(model: nn.Module) -> Inputs:
    return {"hidden_states": states(model.fc.in_features)}


def of_diffusion_gemma(model: nn.Module) -> Inputs:
    from transformers import DynamicCache

    config = model.text_config

    def prompt() -> DynamicCache:
        cache = DynamicCache(config=config)
        for index, layer in enumerate(model.layers):
            size = layer.self_attn.head_dim
            shape = (BATCH, layer.self_attn.k_proj.out_features // size, 5, size)
            cache.update(randn(shape), randn(shape), index)
        return cache

    return {"decoder_input_ids": ids(), "past_key_values": prompt}


def of_eomt_layer(model: nn.Module) -> Inputs:
    config = model.attention.config
    rotary = sys.modules[type(model).__module__].EomtDinov3RotaryEmbedding(config).eval()
    cos, sin = rotary(image(config))
    return {
        "hidden_states": states(config.hidden_size, 5 + len(cos)),
        "position_embeddings": (cos, sin),
    }


def of_atoms(model: nn.Module) -> Inputs:
    width = model.atom_linear.out_features
    residues = (torch.arange(TOKENS) // 3).expand(BATCH, -1)
    return {
        "hidden_states": states(width),
        "atom_conditioning": states(width),
        "attention_mask": None,
        "position_embeddings": model.rotary_emb(states(3), residues, dtype=torch.float32),
        "atom_mask": torch.ones(BATCH, TOKENS, dtype=torch.bool),
        "atom_to_token": residues,
        "num_tokens": 3,
    }


def of_gemma_patches(model: nn.Module) -> Inputs:
    positions = torch.cartesian_prod(torch.arange(3), torch.arange(6))
    return {
        "pixel_values": torch.rand(BATCH, len(positions), 3 * model.config.patch_size**2),
        "pixel_position_ids": positions.expand(BATCH, -1, -1),
    }


def of_keypoints(_: nn.Module) -> Inputs:
    angles = randn(BATCH, TOKENS, 32).repeat_interleave(2, dim=-1)
    return {
        "descriptors": states(256),
        "keypoints": (angles.cos(), angles.sin()),
        "attention_mask": None,
    }


def of_music(model: nn.Module) -> Inputs:
    text = ids()
    text[:, 1:6] = model.config.audio_token_id
    return {
        "input_ids": text,
        "input_features": randn(BATCH, model.config.audio_config.num_mel_bins, 20),
        "input_features_mask": torch.ones(BATCH, 20, dtype=torch.long),
        "use_cache": False,
    }


def of_speech_dit(model: nn.Module) -> Inputs:
    config = model.config
    return {
        "hidden_states": states(config.mel_dim, config.repeats * TOKENS),
        "condition_vector": states(config.mel_dim, 20),
        "speaker_embedding": states(config.enc_emb_dim, config.repeats * TOKENS),
        "quantized_code": ids(),
        "time_step": torch.rand(BATCH),
        "apply_cfg": False,
    }


def of_frames(_: nn.Module) -> Inputs:
    return {"pixel_values_videos": randn(BATCH, 4, 3, 64, 64)}


def of_waveform(_: nn.Module) -> Inputs:
    return {"input_values": randn(BATCH, 1, TOKENS * 1920)}


def of_codes(model: nn.Module) -> Inputs:
    return {"latents": randn(BATCH, model.quantizer_out_proj.in_features, TOKENS)}


def of_chunks(model: nn.Module) -> Inputs:
    config = model.config
    return {
        "input_features": randn(BATCH, config.feature_size, 56),
        "chunk_sample_lengths": torch.full((BATCH,), 56 * config.hop_length),
    }


def of_merged_patches(model: nn.Module) -> Inputs:
    side = model.config.spatial_merge_size * model.config.patch_size
    return {"pixel_values": randn(ROWS * COLUMNS, 1, side, side, 3), "image_grid_thw": grid()}


def of_pooled_patches(model: nn.Module) -> Inputs:
    """An image of 4 by 4 patches, each four of which are pooled into a token."""
    config = model.config
    text = ids()
    text[:, 1:5] = config.image_patch_id
    width = config.vision_config.hidden_size * len(config.adapter_config.vision_feature_layer)
    return {
        "input_ids": text,
        "hidden_states": states(config.text_config.hidden_size),
        "image_features": randn(BATCH, 16, width),
        "patch_features": randn(BATCH, 16, width),
        "token_pooling": torch.arange(BATCH * 16).view(BATCH, 4, 4),
        "subpatch_features": randn(BATCH, 4, 4, config.subpatch_hidden_size),
        "pooled_patch_offsets": torch.zeros(BATCH, dtype=torch.long),
    }


def named(name: str, *arguments: Any) -> Callable[[ModuleType, Any], nn.Module]:
    """Build the class `name` in place of the tower."""

    def make(module: ModuleType, config: Any) -> nn.Module:
        config._attn_implementation = "sdpa"
        return getattr(module, name)(config, *arguments)

    return make


def action_expert(module: ModuleType, config: Any) -> nn.Module:
    return named("PI05ActionExpertModel")(module, config.dit_config)


def atom_encoder(module: ModuleType, config: Any) -> nn.Module:
    return named("EsmFold2AtomEncoder", config.atom_encoder)(module, config)


def without_timm(name: str) -> Callable[[ModuleType, Any], nn.Module]:
    """Build `name` with a ViT as its frame encoder, whose default needs timm."""

    def make(module: ModuleType, config: Any) -> nn.Module:
        from transformers import ViTConfig

        video = getattr(config, "video_config", config)
        video.vision_config = shrunk(ViTConfig, {"num_labels": 16})
        return getattr(module, name)(config)

    return make


def codec_transformer(name: str) -> Recipe:
    """The transformer `name` without the convolutions around it."""
    return Recipe(
        {}, lambda model: {"hidden_states": states(model.config.hidden_size)}, named(name)
    )


def rope(**parameters: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | parameters}


def heads_of(size: int) -> dict[str, int]:
    return {"hidden_size": HEADS * size}


EMBEDDINGS = Recipe(inputs=of_embeddings)
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
FLOW = Recipe({"flow_head_config": {"condition_dim": HEADS * 64}})
HALF_ROTATED = rope(partial_rotary_factor=0.5, mrope_section=[8, 12, 12])
HEAD_DIM = Recipe({"head_dim": 128})
MEMORY = {"memory_attention_rope_feat_sizes": [4, 4]}
NARROW_CODEC = {"dac_config": {"encoder_hidden_size": 2}}
ROTARY = {"position_embeddings_type": "rotary"}
T5GEMMA = {"dropout_rate": 0.0, "cross_attention_hidden_size": WIDTH}
VISION_WINDOWS = Recipe(heads_of(80) | {"fullatt_block_indexes": [1]})

# By class name. None leaves out a tower that holds a rotating class but runs no rotation
# of its own.
RECIPES: dict[str, Recipe | None] = {
    "BambaModel": Recipe({"attn_layer_indices": [1]}),
    "BltLocalDecoder": Recipe(
        inputs=lambda model: (
            of_embeddings(model) | {"patch_embeds": states(model.config.hidden_size_global, 3)}
        )
    ),
    "BltLocalEncoder": Recipe(
        inputs=lambda model: of_text(model, num_patches=3, patch_ids=ids() % 3)
    ),
    "ChameleonModel": Recipe(
        {
            "vocabulary_map": {"<image>": 99},
            "vq_config": {"base_channels": 32, "channel_multiplier": [1]},
        }
    ),
    "ClvpEncoder": Recipe({"projection_dim": HEADS * 64}, config_class="ClvpEncoderConfig"),
    "ClvpDecoder": None,
    "ClvpModelForConditionalGeneration": None,
    "CodeGenModel": Recipe({"n_head": 8, "n_embd": 8 * 80, "n_inner": 64}),
    "CohereCompassTextModel": Recipe(
        {"rope_parameters": {"full_attention": rope()["rope_parameters"]}}
    ),
    "CohereModel": Recipe({"use_qk_norm": True}),
    "CsmBackboneModel": Recipe(inputs=lambda model: of_text(model, input_ids=ids(8))),
    "DINOv3ViTEncoder": Recipe(instead=named("DINOv3ViTModel")),
    "DbrxModel": Recipe(
        {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": KEY_HEADS}}
    ),
    "DeepseekOcr2TextModel": Recipe({"mlp_layer_types": ["dense", "dense"]}),
    "DeepseekOcr2VisionEncoder": Recipe(
        inputs=lambda model: of_embeddings(model) | {"num_patches": 4},
        config_class="DeepseekOcr2VisionEncoderConfig",
    ),
    "DeepseekV2Model": Recipe({"num_experts_per_tok": 2}),
    "DeepseekV4Model": Recipe(
        {
            "num_key_value_heads": 1,
            "o_groups": 2,
            "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
        }
    ),
    "DiaDecoder": Recipe(
        inputs=lambda _: {"input_ids": ids(9), "encoder_hidden_states": states(1024, 5)}
    ),
    "DiffusionGemmaDecoderModel": Recipe({"text_config": EXPERTS}, of_diffusion_gemma),
    "DiffusionGemmaEncoderTextModel": Recipe(EXPERTS),
    "Dots1Model": Recipe({"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}),
    "Dots3NoteAudioModel": Recipe(
        {"adapter_input_size": HEADS * 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
        of_chunks,
    ),
    "Dots3NoteTextModel": Recipe(
        {
            "shared_experts_intermediate_size": 64,
            "swa_num_attention_heads": HEADS,
            "swa_num_key_value_heads": HEADS,
            "swa_q_lora_rank": 48,
            "swa_kv_lora_rank": 48,
        }
    ),
    "Dots3NoteVisionModel": Recipe(
        {"adapter_in_dim": HEADS * 64, "adapter_out_dim": 64, "num_experts_per_tok": 2}
    ),
    "EdgeTamVideoModel": Recipe(
        MEMORY | {"memory_attention_rope_k_sizes": [3, 3]},
        lambda model: of_memory(model) | {"num_spatial_memory_tokens": 2},
        named("EdgeTamVideoMemoryAttention"),
    ),
    "EfficientLoFTRModel": Recipe(
        {
            "out_features": [8, 8, 16, 256],
            "hidden_size": 256,
            "num_attention_heads": 8,
            "stage_num_blocks": [1] * 4,
            "num_attention_layers": 1,
        },
        lambda _: {"pixel_values": randn(1, 2, 3, 96, 160)},
    ),
    # The whole model builds its loss, which needs SciPy.
    "EomtDinov3ForUniversalSegmentation": Recipe({}, of_eomt_layer, named("EomtDinov3Layer")),
    "EsmFold2Model": Recipe({"structure_head": None}, of_atoms, atom_encoder),
    "EsmModel": Recipe(
        {"position_embedding_type": "rotary", "vocab_size": VOCABULARY, "pad_token_id": 1}
    ),
    "Exaone4_5_VisionModel": VISION_WINDOWS,
    "FalconH1Model": Recipe({"mamba_d_ssm": WIDTH}),
    "Gemma3nTextModel": Recipe(
        {"intermediate_size": 64, "activation_sparsity_pattern": [0.0, 0.0]}
    ),
    "Gemma4VisionModel": Recipe(inputs=of_gemma_patches),
    "Glm4MoeModel": Recipe({"use_qk_norm": True, "head_dim": 128, "hidden_size": WIDTH}),
    "Glm4vMoeTextModel": Recipe(HALF_ROTATED | {"head_dim": 128, "hidden_size": WIDTH}),
    "Glm4vTextModel": Recipe(HALF_ROTATED),
    "GlmAsrEncoder": Recipe(inputs=of_spectrogram),
    "GlmImageTextModel": Recipe(HALF_ROTATED),
    "GPTJModel": Recipe({"n_embd": HEADS * 80, "n_inner": 64}),
    "GradiumPhononTTSModel": FLOW,
    "GraniteMoeHybridModel": Recipe(
        {"position_embedding_type": "rope", "layer_types": ["linear_attention", "full_attention"]}
    ),
    "HunYuanDenseV1Model": HEAD_DIM,
    "HunYuanMoEV1Model": HEAD_DIM,
    "HunYuanVLTextModel": Recipe({"head_dim": 128} | rope(mrope_section=[16, 16, 16, 16])),
    "IdeficsModel": Recipe(
        {"qk_layer_norms": True, "alpha_initializer": "ones"},
        lambda model: of_text(
            model,
            pixel_values=image(model.config.vision_config)[:, None],
            image_attention_mask=torch.ones(BATCH, TOKENS, 1, dtype=torch.bool),
        ),
    ),
    "Inkling2VisionModel": Recipe({"projection_hidden_dim": 64}, of_merged_patches),
    "JetMoeModel": Recipe({"hidden_size": WIDTH, "num_key_value_heads": KEY_HEADS}),
    "Kimi_K25VisionModel": Recipe(inputs=of_patches(ROWS * COLUMNS, 3, 14, 14)),
    "Kolibri1_1Model": Recipe({"index_num_heads": 2, "mlp_only_layers": [0]}),
    "KyutaiSpeechToTextModel": Recipe(inputs=lambda model: of_text(model, input_ids=ids(9))),
    "Lfm2MoeModel": Recipe({"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    "LightGlueForKeypointMatching": Recipe(
        {"num_attention_heads": 4}, of_keypoints, named("LightGlueTransformerLayer", 0)
    ),
    "LiquidCodecDecoderModel": Recipe(inputs=of_codes),
    "LiquidCodecEncoderModel": Recipe(
        inputs=lambda model: {
            "input_features": randn(BATCH, model.subsampler.in_proj.in_channels, 56)
        }
    ),
    "Llama4VisionModel": Recipe(
        {"intermediate_size": 4 * HEADS * 48, "projector_input_dim": 64, "projector_output_dim": 64}
    ),
    "MimiDecoderModel": codec_transformer("MimiTransformerModel"),
    "MimiEncoderModel": codec_transformer("MimiTransformerModel"),
    "MiniMaxM3VLTextModel": Recipe(
        {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_n_heads": KEY_HEADS}
    ),
    "MinistralModel": HEAD_DIM,
    "Molmo3Model": Recipe(
        {"adapter_config": {"vision_feature_layer": [1]}, "image_patch_id": 99},
        of_pooled_patches,
        named("Molmo3GroundingImageEncoder"),
    ),
    "MoonshineDecoder": Recipe(inputs=of_decoder),
    "MoonshineStreamingDecoder": Recipe({"num_key_value_heads": HEADS}, of_decoder),
    "MoshiDepthDecoder": None,
    "MuseGlimmerAssistantModel": Recipe(
        inputs=lambda model: {
            "noise_embeds": states(WIDTH),
            "context_hidden_states": states(model.encoder.fc.in_features, 5),
        }
    ),
    "MuseGlimmerVisionModel": Recipe(inputs=of_patches(ROWS * COLUMNS, 6 * 14 * 14)),
    "MuseSparkVisionModel": Recipe(inputs=of_patches(ROWS * COLUMNS, 6 * 14 * 14)),
    "MusicFlamingoModel": Recipe({"audio_config": {"max_source_positions": 10}}, of_music),
    "NemotronModel": Recipe({"num_key_value_heads": KEY_HEADS}),
    "NeuCodecModel": Recipe({}, of_codec, named("NeuCodecDecoder")),
    "PaddleOCRVisionTransformer": Recipe(inputs=of_patches(1, ROWS * COLUMNS, 3, 14, 14)),
    "PeAudioEncoder": Recipe(NARROW_CODEC, of_waveform),
    "PeAudioVideoEncoder": Recipe(
        {"audio_config": NARROW_CODEC},
        lambda model: of_waveform(model) | of_frames(model),
        without_timm("PeAudioVideoEncoder"),
    ),
    "PeVideoEncoder": Recipe({}, of_frames, without_timm("PeVideoEncoder")),
    "PhiModel": Recipe({"qk_layernorm": True}),
    "Phi4MultimodalModel": Recipe(
        {
            "audio_config": {
                "num_blocks": 1,
                "nemo_conv_channels": 8,
                "ext_pw_out_channel": HEADS * 64,
                "depthwise_separable_out_channel": HEADS * 64,
            }
        }
    ),
    "PI05ActionExpertModel": Recipe(
        inputs=lambda model: (
            of_embeddings(model) | {"timestep_embeds": randn(BATCH, model.config.hidden_size)}
        ),
        instead=action_expert,
        config_class="PI05Config",
    ),
    "PocketTTSAudioTokenizerDecoderModel": codec_transformer(
        "PocketTTSAudioTokenizerTransformerModel"
    ),
    "PocketTTSAudioTokenizerEncoderModel": codec_transformer(
        "PocketTTSAudioTokenizerTransformerModel"
    ),
    "PocketTTSModel": FLOW,
    "Qwen2_5OmniTalkerModel": EMBEDDINGS,
    "Qwen2_5OmniToken2WavDiTModel": Recipe({"num_embeds": VOCABULARY}, of_speech_dit),
    "Qwen2_5OmniVisionEncoder": VISION_WINDOWS,
    "Qwen2_5_VisionTransformerPretrainedModel": VISION_WINDOWS,
    "Qwen3OmniMoeCode2WavTransformerModel": EMBEDDINGS,
    "Qwen3OmniMoeTalkerCodePredictorModel": EMBEDDINGS,
    "Qwen3OmniMoeTalkerModel": Recipe(
        {"shared_expert_intermediate_size": 64, "head_dim": 128}, of_embeddings
    ),
    "Qwen3OmniMoeThinkerTextModel": Recipe(heads_of(128)),
    "Qwen4ExpTextModel": Recipe(
        {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 8,
            "indexer_compress_ratio": 2,
        }
        | rope(partial_rotary_factor=0.25)
    ),
    # A recurrent block keeps its state in the module, which then cannot be copied.
    "RecurrentGemmaModel": Recipe({"block_types": ["attention"]}),
    "Sam2VideoModel": Recipe(MEMORY, of_memory, named("Sam2VideoMemoryAttention")),
    "Sam3TrackerVideoModel": Recipe(
        MEMORY | {"image_size": 56}, of_memory, named("Sam3TrackerVideoMemoryAttention")
    ),
    "Sam3ViTModel": Recipe({"window_size": 2, "global_attn_indexes": [1]}),
    "Sapiens2Encoder": Recipe(
        {"num_key_value_heads_per_layer": [HEADS, KEY_HEADS]}, instead=named("Sapiens2Model")
    ),
    "SeamlessM4TSpeechEncoder": Recipe(ROTARY),
    "StableLmModel": Recipe({"qk_layernorm": True}),
    "Step3p7TextModel": Recipe({"sliding_window": 512}),
    "Step3p7VisionModel": Recipe(heads_of(32)),
    "T5Gemma2Decoder": Recipe(T5GEMMA, of_decoder),
    "T5Gemma2TextEncoder": Recipe(T5GEMMA),
    "T5GemmaDecoder": Recipe(
        T5GEMMA | {"is_decoder": True}, of_decoder, config_class="T5GemmaModuleConfig"
    ),
    "T5GemmaEncoder": Recipe(T5GEMMA, config_class="T5GemmaModuleConfig"),
    "TimesFm2_5Model": Recipe(inputs=lambda _: {"past_values": randn(BATCH, TOKENS * 32)}),
    "VJEPA2Model": Recipe(
        {"crop_size": 64, "frames_per_clip": 4, "pred_hidden_size": WIDTH}, of_frames
    ),
    "VideoLlama3VisionModel": Recipe(
        inputs=lambda model: usual_inputs(model) | {"merge_sizes": torch.tensor([2])}
    ),
    "VoxtralRealtimeEncoder": Recipe(inputs=of_spectrogram),
    "VoxtralRealtimeTextModel": Recipe(
        inputs=lambda model: of_text(model, t_cond=states(model.config.hidden_size, 1))
    ),
    "Wav2Vec2BertModel": Recipe(ROTARY),
    "Wav2Vec2ConformerModel": Recipe(ROTARY | {"conv_dim": [32] * 7}),
    "Xcodec2Model": Recipe({}, of_codec, named("Xcodec2Decoder")),
    "Zamba2Model": Recipe({"use_mem_rope": True, "chunk_size": 16}),
}
