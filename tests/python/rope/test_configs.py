"""Every key about RoPE that would change the rotation is read, or refused by name."""

import copy
import json
import math

import pytest
import torch

from rope_jit import Rope, _native
from support.oracle import ladder

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2}


def test_theta_and_fraction_in_a_scaling_are_used():
    scaling = {**LINEAR, "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    config = {"model_type": "llama", "head_dim": 128}
    for rope in (Rope(128, scaling=scaling), Rope.from_config(config, scaling=scaling)):
        assert rope.rotary_dim == 64
        torch.testing.assert_close(rope.frequencies(), ladder(32, 5e5) / 2, rtol=1e-14, atol=0)
    assert Rope(128, scaling=scaling, theta=5e5, rotary_dim=64).rotary_dim == 64


@pytest.mark.parametrize(
    ("scaling", "words"),
    [
        ({**YARN, "betafast": 3}, "betafast.*beta_fast"),
        ({**LINEAR, "type": "yarn"}, "scaling.type.*rope_type"),
        ({**YARN, "attention_factor": 2, "mscale": 3}, "scaling.mscale.*scaling.attention_factor"),
    ],
    ids=["misspelt", "type", "mscale"],
)
def test_a_key_of_a_scaling_that_is_not_used_is_refused(scaling, words):
    with pytest.raises(ValueError, match=words):
        Rope(128, scaling=scaling)


def test_an_argument_replaces_the_same_key_of_a_scaling():
    rope = Rope(8, scaling={**LINEAR, "rope_theta": 5}, theta=7)
    torch.testing.assert_close(rope.frequencies(), ladder(4, 7) / 2)


def test_sections_give_axes_to_a_class_that_has_none():
    scaling = {"type": "mrope", "mrope_section": [2, 1, 1]}
    draft = Rope.from_config({"model_type": "llama", "head_dim": 8, "rope_scaling": scaling})
    for rope in (draft, Rope(8, scaling=scaling)):
        assert rope.split == (2, 1, 1)
        torch.testing.assert_close(rope.frequencies(), ladder(4))
    with pytest.raises(ValueError, match="mrope_section is missing"):
        Rope(8, scaling="mrope")


def test_the_engines_names_for_scalings():
    deepseek = Rope(8, scaling={**YARN, "rope_type": "deepseek_yarn", "mscale": 3})
    assert torch.equal(deepseek.frequencies(), Rope(8, scaling=YARN).frequencies())
    assert deepseek.scale == pytest.approx(1 + 0.3 * math.log(4))
    ntk = Rope(8, scaling={"type": "ntk", "factor": 16})
    torch.testing.assert_close(ntk.frequencies(), ladder(4, 16e4) / 16 ** (2 / 8))
    factors = {"short_factor": [2], "long_factor": [4]}
    assert Rope(2, scaling={**YARN, "rope_type": "su", **factors}).frequencies(65).item() == 0.25


def test_an_override_that_misses_the_chosen_tower_is_refused_with_the_way_out():
    config = {"model_type": "qwen3_vl", "vision_config": {"hidden_size": 64, "num_heads": 4}}
    with pytest.raises(ValueError, match="model_type='qwen3_vl_vision'"):
        Rope.from_config(config, "vision", theta=7)
    rope = Rope.from_config(config, model_type="qwen3_vl_vision", theta=7)
    torch.testing.assert_close(rope.frequencies(), ladder(4, 7).repeat(2))


def test_only_the_chosen_tower_is_refused():
    config = {"model_type": "qwen3_vl", "vision_config": {"rope_ratio": 3}}
    assert Rope.from_config(config).description["name"] == "text"
    with pytest.raises(ValueError, match=r"vision_config\.rope_ratio"):
        Rope.from_config(config, "vision")


def test_several_ropes_need_the_name_unless_they_are_alike():
    for name in (None, "text"):
        with pytest.raises(ValueError, match=r"sliding_attention' or 'text\.full_attention'"):
            Rope.from_config({"model_type": "gemma3_text"}, name)
    alike = Rope.from_config({"model_type": "gemma3_text", "rope_local_base_freq": 1e6})
    assert alike.description["theta"] == 1e6


def test_hy_v4_pairs_neighbours():
    assert Rope.from_config({"model_type": "hy_v4"}, "attention").interleaved


SCALINGS = [
    {"rope_type": "default"},
    LINEAR,
    {"rope_type": "dynamic", "factor": 2},
    {**YARN, "beta_fast": 8, "mscale": 2, "mscale_all_dim": 3},
    {**YARN, "rope_type": "llama3", "low_freq_factor": 2, "high_freq_factor": 9},
]
# Two values for each key, neither of which is any family's default.
KEYS = {
    "rope_theta": (300, 700),
    "rotary_emb_base": (310, 710),
    "swa_rope_theta": (320, 720),
    "rope_local_base_freq": (330, 730),
    "rope_ratio": (2, 3),
    "partial_rotary_factor": (0.375, 0.625),
    "rotary_pct": (0.75, 0.875),
    "rotary_dim": (20, 28),
    "mrope_section": ([2, 3, 3], [4, 2, 2]),
    "axes_dims": ([4, 4, 8], [8, 4, 4]),
}
PARAMETERS = {
    "rope_theta": (340, 740),
    "partial_rotary_factor": (0.1875, 0.3125),
    "factor": (5, 6),
    "original_max_position_embeddings": (48, 96),
    "attention_factor": (1.5, 1.75),
    "attn_factor": (0.5, 0.75),
    "beta_fast": (10, 20),
    "beta_slow": (2, 3),
    "mscale": (0.5, 0.75),
    "mscale_all_dim": (0.25, 1.25),
    "low_freq_factor": (1.5, 2.5),
    "alpha": (10, 100),
    "betafast": (3, 4),
}
FAMILIES = ["llama", "phi3", "gpt_neox", "gptj", "gemma3_text", "deepseek_v3", "minimax", "novel"]


# Those of another scaling than the one that is named change nothing for any reader.
READ_BY = {
    "factor": "linear dynamic yarn llama3",
    "original_max_position_embeddings": "yarn llama3",
    "low_freq_factor": "llama3",
    **dict.fromkeys(("attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"), "yarn"),
}


def outcome(config):
    """What the config describes, or None for a refusal."""
    try:
        return _native.describe_config(json.dumps(config).encode(), {"interleaved": True})
    except ValueError:
        return None


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_key_changes_the_description_or_is_refused(family, scaling):
    base = {"model_type": family, "head_dim": 64, "max_position_embeddings": 512}
    base |= {"rope_theta": 1e4} if family == "novel" else {}
    block = "rope_parameters" if family == "llama" else "rope_scaling"
    plain = family == "gptj" or (family == "phi3" and scaling["rope_type"] in ("yarn", "llama3"))
    base[block] = dict(SCALINGS[0] if plain else scaling)
    kind = base[block]["rope_type"]
    assert outcome(base) is not None
    for place, keys in ((None, KEYS), (block, PARAMETERS)):
        for key, (first, second) in keys.items():
            before, after = copy.deepcopy(base), copy.deepcopy(base)
            before.get(place, before)[key], after.get(place, after)[key] = first, second
            if kind in READ_BY.get(key, kind):
                assert outcome(after) is None or outcome(after) != outcome(before), after


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_a_description_s_own_scaling_is_taken_back(scaling):
    config = {"model_type": "llama", "head_dim": 8, "rope_scaling": scaling}
    rope = Rope.from_config(config)
    rebuilt = Rope(8, scaling=rope.description["scaling_parameters"])
    assert torch.equal(rebuilt.frequencies(), rope.frequencies())
