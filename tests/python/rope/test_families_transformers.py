"""The most used families of transformers against their own attention layers, on each device."""

import contextlib
import copy
import importlib
import inspect
import json

import pytest
import torch
from packaging.version import Version

from rope_jit import Rope, _native
from support.models import assert_same_scores, randomise_norms

transformers = pytest.importorskip("transformers")

WRAPPERS = """aya_vision cohere2_vision gemma3 gemma3n gemma4 glm46v glm4v glm4v_moe llama4 llava
    minimax_m3_vl mistral3 mllama paligemma qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl
    qwen3_vl_moe""".split()  # noqa: SIM905
VISION = """gemma4_vision glm4v_moe_vision glm4v_vision llama4_vision_model
    minimax_m3_vl_vision pixtral qwen2_5_vl_vision qwen2_vl_vision
    qwen3_5_moe_vision qwen3_5_vision qwen3_vl_moe_vision qwen3_vl_vision""".split()  # noqa: SIM905
TEXT = """codegen cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 gemma gemma2 gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe
    glm4_moe_lite glm4v_moe_text glm4v_text glm_moe_dsa gpt_neox gpt_oss gptj llama
    llama4_text minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral
    mistral4 mixtral mllama_text_model phi phi3 phi4_multimodal phimoe qwen2
    qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text smollm3""".split()  # noqa: SIM905

# What the published models have, where the class's own defaults contradict each other.
MENDED = {
    "glm4_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm4v_moe_text": {"head_dim": 128},
}
# Small sizes for what has no bearing on RoPE.
SMALL = {"q_lora_rank": 8, "kv_lora_rank": 8, "o_lora_rank": 8, "o_groups": 1, "index_n_heads": 2}
TOKENS = 6
# Their code was rewritten after transformers 5.17, whose MiniMax also rotates by two axes only.
REWRITTEN = ("codegen", "gptj", "deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_vision")


def skip_if_outdated(model_type):
    if model_type in REWRITTEN and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("needs transformers 5.27")


def config_class(model_type):
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    parent = transformers.CONFIG_MAPPING[model_type.split("_text")[0].split("_vision")[0]]
    return parent.sub_configs["text_config" if "_text" in model_type else "vision_config"]


def make_config(fields):
    fields = copy.deepcopy(fields)
    return config_class(fields.pop("model_type"))(**fields, attn_implementation="eager")


def modeling_module(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def find_class(module, suffix, vision=False):
    """The module's one class for the text or the vision tower whose name ends like this."""
    (found,) = (
        cls
        for name, cls in vars(module).items()
        if name.endswith(suffix)
        and ("Vision" in name) == vision
        and not any(word in name for word in ("Audio", "Cross", "Lightning", "Flash"))
    )
    return found


def descriptions(config):
    text = json.dumps(config if isinstance(config, dict) else config.to_dict(), default=str)
    return json.loads(_native.describe_config(text.encode(), {}))["ropes"]


@pytest.mark.parametrize("model_type", TEXT + VISION)
def test_absent_fields_take_the_class_defaults(model_type):
    fields = {"model_type": model_type, **MENDED.get(model_type, {})}
    assert descriptions(fields) == descriptions(make_config(fields))


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_wrapper_finds_the_towers_that_its_class_builds(model_type):
    text = {"head_dim": 128, "partial_rotary_factor": 0.5} if "glm" in model_type else {}
    fields = {"model_type": model_type, "text_config": text, "vision_config": {}}
    config = make_config(fields)
    expected = descriptions(config.text_config)
    if config.vision_config.model_type in VISION:
        expected += descriptions(config.vision_config)
    assert descriptions(fields) == descriptions(config) == expected


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_text_fields_may_stand_at_the_top_level(model_type):
    fields = {"model_type": model_type, "hidden_size": 128, "num_attention_heads": 2}
    fields |= {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "default", "mrope_section": [8, 8, 16]},
    }
    assert descriptions(fields) == descriptions(make_config(fields))


def narrowed(fields):
    """The same config with two heads of the same size."""
    config = make_config(fields)
    size = config.hidden_size // config.num_attention_heads
    if fields["model_type"] in ("gptj", "codegen"):
        return {**fields, "n_embd": 4 * size, "n_head": 4}
    latent = hasattr(config, "kv_lora_rank")
    small = {key: value for key, value in SMALL.items() if hasattr(config, key)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2 if latent else 1}
    return {**fields, **small, **heads, "hidden_size": 2 * size}


class Reached(Exception):
    """Ends a forward at the product of q and k."""


class Layer:
    """An attention layer of the model, and what it makes of some hidden states at these ids."""

    def __init__(self, config, layer_type, ids):
        self.module = modeling_module(config)
        types = getattr(config, "layer_types", None) or []
        index = types.index(layer_type) if layer_type in types else 0
        attention = find_class(self.module, "Attention")
        self.attention = randomise_norms(attention(config, layer_idx=index))
        self.arguments = {"hidden_states": torch.randn(2, TOKENS, config.hidden_size)}
        self.arguments["attention_mask"] = torch.zeros(2, 1, TOKENS, TOKENS)
        self.arguments["position_ids"] = ids
        if hasattr(self.attention, "indexer"):  # That takes a running count of the tokens.
            self.arguments["attention_mask"] = torch.arange(TOKENS + 1).expand(2, -1)
        if config.model_type == "gemma4_text":
            self.arguments["shared_kv_states"] = {}
        rotary = find_class(self.module, "RotaryEmbedding")(config)
        keyed = "layer_type" in inspect.signature(rotary.forward).parameters
        tables = rotary(self.arguments["hidden_states"], ids, *([layer_type] if keyed else []))
        if config.model_type == "deepseek_v4":
            self.attention.compressor = None
            self.arguments["attention_mask"] = {"sliding_attention": None}
            tables = {self.attention.rope_layer_type: tables}
        self.arguments["position_embeddings"] = tables
        prefix = f"{layer_type}_" if keyed else ""
        self.frequencies = getattr(rotary, prefix + "inv_freq", None)  # GPT-J has only a table.
        self.scale = getattr(rotary, prefix + "attention_scaling", 1)

    def norms(self):
        names = [("q_norm", "k_norm"), ("q_b_norm", "kv_norm")]
        return next((pair for pair in names if hasattr(self.attention, pair[0])), ())

    def q_and_k(self, bare=False):
        """Return them as [B, S, H, D]; if `bare`, with the norms and the rotation left out."""
        seen = []

        def stop(*arguments, **_):
            seen.extend([x for x in arguments if isinstance(x, torch.Tensor)][:2])
            raise Reached

        def skipped(function):
            def skip(*arguments, **keywords):
                pair = isinstance(function(*arguments, **keywords), tuple)
                return arguments[:2] if pair else arguments[0]

            return skip

        with pytest.MonkeyPatch.context() as change, torch.no_grad():
            change.setattr(self.module, "eager_attention_forward", stop, raising=False)
            change.setattr(self.attention, "_attn", stop, raising=False)
            for name in self.norms() if bare else ():
                change.setitem(self.attention._modules, name, torch.nn.Identity())
            for name, function in list(vars(self.module).items()) if bare else ():
                if name.startswith("apply_rotary"):
                    change.setattr(self.module, name, skipped(function))
            with contextlib.suppress(Reached):
                self.attention(**self.arguments)
        return [x.transpose(1, 2) for x in seen]


def check_text_tower(fields, device, farthest):
    fields = narrowed(fields)
    config = make_config(fields)
    assert descriptions(fields) == descriptions(config)
    for description in descriptions(fields):
        layer_type = description["name"].partition(".")[2]
        if layer_type == "indexer":
            continue
        rope = Rope.from_config(fields, description["name"])
        ids = torch.randint(farthest, (len(rope.split), 2, TOKENS)).squeeze(0)
        ids[..., -1] = farthest
        layer = Layer(config, layer_type, ids)
        if layer.frequencies is not None:
            torch.testing.assert_close(
                rope.frequencies(farthest + 1), layer.frequencies.double(), rtol=5e-6, atol=0
            )
        assert rope.scale == pytest.approx(layer.scale, rel=1e-12)

        q, k = (x.to(device) for x in layer.q_and_k(bare=True))
        norms = [getattr(layer.attention, name) for name in layer.norms()]
        norm = description["qk_norm"]
        assert (norm is not None and not norm["after"]) == bool(norms)
        weights = [n.weight.to(device) if hasattr(n, "weight") else None for n in norms] or None
        with torch.no_grad():
            ours = rope(q, k, positions=ids.to(device), norm_weight=weights)
        assert_same_scores(ours, layer.q_and_k(), farthest)
        assert description["heads"] == q.size(2)


@pytest.mark.parametrize("model_type", TEXT)
def test_text_tower_gives_the_same_scores(model_type, device):
    skip_if_outdated(model_type)
    fields = {"model_type": model_type, "rms_norm_eps": 0.01, **MENDED.get(model_type, {})}
    check_text_tower(fields, device, farthest=500)


YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PHI = {"short_factor": [1 + j / 99 for j in range(48)], "long_factor": [*map(float, range(1, 49))]}
PHI_LENGTHS = {"original_max_position_embeddings": 64, "max_position_embeddings": 2048}
VARIATIONS = {
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 500}),
    "dynamic": (
        "llama",
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64},
    ),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "llama3-one-bound": ("llama4_text", {"rope_scaling": {**LLAMA3, "high_freq_factor": 1.0}}),
    "yarn": ("qwen3", {"rope_parameters": {**YARN, "rope_theta": 1e6, "beta_fast": 8}}),
    "yarn-no-factor": ("qwen2", {"rope_scaling": {**YARN, "factor": None}}),
    "yarn-mscale": ("deepseek_v2", {"rope_scaling": {**YARN, "mscale": 2, "mscale_all_dim": 0.7}}),
    "yarn-compress": ("deepseek_v4", {"rope_scaling": YARN, "qk_rope_head_dim": 32}),
    "yarn-axes": ("qwen3_5_text", {"rope_scaling": {**YARN, "mrope_section": [16, 9, 7]}}),
    "longrope": ("phi3", {"rope_scaling": {"type": "longrope", **PHI}, **PHI_LENGTHS}),
    "longrope-called-yarn": ("phi3", {"rope_scaling": {"type": "yarn", **PHI}, **PHI_LENGTHS}),
    "mrope": ("qwen2_vl_text", {"rope_scaling": {"type": "mrope", "mrope_section": [8, 24, 32]}}),
    "full-layers-only": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    ),
    "global-head": ("gemma4_text", {"global_head_dim": 64, "head_dim": 32}),
    "same-global-head": ("gemma4_text", {"global_head_dim": 32, "head_dim": 32}),
    "half-split-latent": ("deepseek_v3", {"rope_interleave": False}),
    "optional-norm": ("glm4_moe", {"use_qk_norm": True, "head_dim": 32}),
    "neox-names": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    "fraction": ("minimax_m2", {"partial_rotary_factor": 0.5, "rotary_dim": 64}),
}


@pytest.mark.parametrize("farthest", [40, 3000], ids=["within", "past"])
@pytest.mark.parametrize("variation", VARIATIONS)
def test_variation_gives_the_same_scores_within_and_past_the_trained_length(
    variation, farthest, device
):
    model_type, fields = VARIATIONS[variation]
    check_text_tower({"model_type": model_type, **fields}, device, farthest)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_indexer_gives_the_same_scores(model_type, device, monkeypatch):
    skip_if_outdated(model_type)
    fields = narrowed({"model_type": model_type})
    ids = torch.randint(500, (2, TOKENS))
    layer = Layer(make_config(fields), None, ids)
    operands = []

    def multiply(q, k, matmul=torch.matmul):
        operands.append((q, k))
        return matmul(q, k)

    monkeypatch.setattr(torch, "matmul", multiply)
    seen = []
    for bare in (True, False):
        operands.clear()
        layer.q_and_k(bare)
        q, k = operands[0]
        seen.append((q, k.reshape(2, -1, TOKENS).transpose(1, 2).unsqueeze(2)))
    rope = Rope.from_config(fields, "indexer")
    assert_same_scores(
        rope(*(x.to(device) for x in seen[0]), positions=ids.to(device)), seen[1], 500
    )


@pytest.mark.parametrize("model_type", [name for name in VISION if name != "gemma4_vision"])
def test_vision_tower_gives_the_same_scores(model_type, device):
    skip_if_outdated(model_type)
    config = make_config({"model_type": model_type})
    module, rope = modeling_module(config), Rope.from_config(config)
    rotary = find_class(module, "RotaryEmbedding", vision=True)(config)
    ids = torch.randint(60, (TOKENS, 3 if "minimax" in model_type else 2))
    q, k = torch.randn(2, 1, TOKENS, 2, rope.head_dim)
    if model_type == "llama4_vision_model":  # Its first row of patches: columns count from 1.
        ids = torch.stack([torch.arange(TOKENS) + 1, torch.ones(TOKENS).long()], dim=1)
        theirs = module.vision_apply_rotary_emb(q, k, rotary(q)[:TOKENS])
    elif model_type == "pixtral":
        theirs = module.apply_rotary_pos_emb(q, k, *rotary(q, ids), unsqueeze_dim=1)
    else:
        tensors = (q, k) if "minimax" in model_type else (q[0], k[0])
        rotated = module.apply_rotary_pos_emb_vision(*tensors, *rotary(q, ids))
        theirs = [x.view_as(q) for x in rotated]
    assert_same_scores(rope(q.to(device), k.to(device), positions=ids.T.to(device)), theirs, 60)


def test_gemma4_vision_pairs_within_each_axis(device):
    config = make_config({"model_type": "gemma4_vision"})
    module = modeling_module(config)
    x, ids = torch.randn(1, TOKENS, 2, 64), torch.randint(60, (1, TOKENS, 2))
    tables = module.Gemma4VisionRotaryEmbedding(config)(x, ids)
    ours = Rope.from_config(config)(x.to(device), positions=ids.permute(2, 0, 1).to(device))
    expected = module.apply_multidimensional_rope(x, *tables, ids)
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=1e-4)
