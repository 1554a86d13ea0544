"""Shrink a transformers config, keeping its structure and the size of its heads.

With the default head size, the rotary fraction and the sections of each axis stay valid.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

HEADS, KEY_HEADS = 6, 3
WIDTH = 192
VOCABULARY = 128
PATCHES_PER_SIDE = 4

DEPTH = re.compile(r"(\w+_)?(num_hidden_layers|num_layers)|depth|n_layers?|\w+coder_layers")
QUERY_HEAD_COUNT = re.compile(r"(\w+_)?attention_heads|num_heads|n_heads?")
KEY_HEAD_COUNT = re.compile(r"(\w+_)?num_key_value_heads|num_kv_heads")
TOKEN = re.compile(r"\w+_token_(id|index)")
LAYER_INDICES = ("kv_source_layers", "index_layers")
# The largest value that each of these settings keeps.
LIMITS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|share_expert_dim": 64,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"\w+_lora_rank|hidden_size_per_layer_input|out_hidden_size|projection_dim": 48,
    r"linear_num_\w*heads|index_n_heads|mamba_n_heads|n_mamba_heads": HEADS,
    r"mamba_d_state|mamba_chunk_size": 16,
    r"num_codebooks|num_code_groups": 8,
    r"position_embedding_size": 16,
}


def shrunk(config_class: type, overrides: Mapping[str, Any]) -> Any:
    """A small config. A dict among `overrides` that names a sub-config is applied to that."""
    return config_class(**small_settings(config_class(), overrides))


def small_settings(default: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that make the small config of the same class as `default`."""
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: vars(default).get(name) for name in declared}
    settings = _limited(values) | _heads(values, declared) | _layers(values) | overrides
    for name in default.sub_configs:
        if values.get(name) is not None and isinstance(overrides.get(name, {}), dict):
            part = values[name]
            settings[name] = type(part)(**small_settings(part, overrides.get(name, {})))
    return settings


def _sizes(values: Mapping[str, Any], pattern: str | re.Pattern) -> dict[str, int]:
    return {
        name: value
        for name, value in values.items()
        if type(value) is int and re.fullmatch(pattern, name)
    }


def _limited(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for pattern, limit in LIMITS.items():
        settings |= {name: limit for name, size in _sizes(values, pattern).items() if size > limit}
    if _sizes(values, "image_size") and _sizes(values, "patch_size"):
        settings["image_size"] = PATCHES_PER_SIDE * values["patch_size"]
    # Special tokens move to the top of the vocabulary, which the inputs leave alone.
    large = [name for name, token in _sizes(values, TOKEN).items() if token >= VOCABULARY]
    return settings | {name: VOCABULARY - 1 - index for index, name in enumerate(large)}


def _heads(values: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, int]:
    counts = _sizes(values, QUERY_HEAD_COUNT)
    widths = _sizes(values, "embed_dim") or _sizes(values, "hidden_size|d_model|n_embd")
    if not counts or not widths:
        return {}
    heads, width = next(iter(counts.values())), next(iter(widths.values()))
    settings = dict.fromkeys(counts, HEADS)
    for name, count in _sizes(values, KEY_HEAD_COUNT).items():
        settings[name] = HEADS if count == heads else KEY_HEADS
    is_free = _sizes(declared, "qk_rope_head_dim") or any(
        size * heads != width for size in _sizes(declared, "head_dim").values()
    )
    return settings | dict.fromkeys(widths, WIDTH if is_free else width // heads * HEADS)


def _layers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Two layers, or one of each type, with every per-layer list cut down to them."""
    depths = _sizes(values, DEPTH)
    if not depths:
        return {}
    depth = depths.get("num_hidden_layers", next(iter(depths.values())))
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth > 4
    }
    types = list(lists.get("layer_types") or lists.get("layers_block_type") or [None])
    kept = sorted({types.index(kind) for kind in types})
    if len(kept) == 1:
        kept.append(depth - 1)
    settings = {name: min(count, len(kept)) for name, count in depths.items()}
    settings |= {name: [value[index] for index in kept] for name, value in lists.items()}
    # The class works out again which layers share their keys, and which have an indexer.
    return settings | {name: None for name in LAYER_INDICES if name in values}
