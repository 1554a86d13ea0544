"""Deploys small random models as the manual says: python deployed.py fake|cuda FOLDER NAME...

Each is precompiled from its config with no GPU, and its cache is moved and made read-only. Then the
patched model runs forward and backward on the cache of --only-patch, with compiling off and no
NVRTC. `exact=True` and `Rope` follow, on the whole cache. With "fake", CPU tensors pass for those
of the fake GPU, which finds and launches kernels but computes nothing.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import transformers
from command import FAKE_NVRTC, NO_NVRTC, Command

import rope_jit
from rope_jit import _hooks

sys.path.append(str(Path(__file__).parents[1] / "python"))
from support import stand_ins

NVRTC = os.environ.get("ROPE_JIT_NVRTC", "")  # For the command; the models get none.
TEXT = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}
TEXT |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 1}
DECODERS = {
    "llama": {"num_key_value_heads": 4},
    "qwen3": {"head_dim": 64},
    "gemma3_text": {"head_dim": 32},
    "phi": {"hidden_size": 160, "partial_rotary_factor": 0.4},
    "qwen3_next": {"head_dim": 64, "layer_types": ["full_attention"], "num_experts": 0},
    "gpt_neox": {"rotary_pct": 0.25},
    "cohere": {"use_qk_norm": True},
    "persimmon": {},
    "hunyuan_v1_dense": {"head_dim": 32},
    "glm4": {"head_dim": 32},
    "gpt_oss": EXPERTS,
    "gptj": {"rotary_dim": 16},
    "codegen": {"rotary_dim": 16},
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 16},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
}
DIFFUSION = {"num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 4, "num_layers": 1}


def vision_language():
    vision = {"depth": 1, "embed_dim": 80, "num_heads": 2, "hidden_size": 128, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config={**TEXT, "rope_parameters": {"mrope_section": [4, 6, 6]}},
        vision_config={**vision, "temporal_patch_size": 1},
        image_token_id=1,
    )
    ids = torch.tensor([[5, 1, 1, 1, 1, 6]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 1).int()}
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return transformers.Qwen2VLModel(config), inputs | image


def diffusion(name):
    import diffusers

    inputs = {"encoder_hidden_states": torch.randn(1, 3, 8), "timestep": torch.ones(1)}
    if name == "wan":
        # The norms of its cross-attention are wider than a head can be.
        sizes = DIFFUSION | {"num_attention_heads": 11, "attention_head_dim": 96}
        model = diffusers.WanTransformer3DModel(**sizes, text_dim=8, freq_dim=8, ffn_dim=8)
        return model, inputs | {"hidden_states": torch.randn(1, 4, 2, 4, 4)}
    if name == "qwen_image":
        sizes = {"joint_attention_dim": 8, "axes_dims_rope": (4, 14, 14)}
        model = diffusers.QwenImageTransformer2DModel(**DIFFUSION, **sizes)
        return model, inputs | {"hidden_states": torch.randn(1, 4, 4), "img_shapes": [(1, 2, 2)]}
    sizes = {"num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(**DIFFUSION, **sizes, axes_dims_rope=(4, 14, 14))
    inputs |= {"hidden_states": torch.randn(1, 5, 4), "pooled_projections": torch.randn(1, 8)}
    return model, inputs | {"img_ids": torch.rand(5, 3), "txt_ids": torch.rand(3, 3)}


class WanRepository(stand_ins.VideoAttention):
    def save_config(self, folder):
        config = {"_class_name": "WanModel", "dim": stand_ins.WIDTH, "num_heads": stand_ins.HEADS}
        (folder / "config.json").write_text(json.dumps(config))


def build(name):
    if name == "wan_repository":
        return WanRepository(), dict(
            zip(("x", "grids", "table"), stand_ins.video_inputs(), strict=True)
        )
    if name == "qwen2_vl":
        return vision_language()
    if name not in DECODERS:
        return diffusion(name)
    config = transformers.AutoConfig.for_model(name, **{**TEXT, **DECODERS[name]})
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return model, {"input_ids": torch.randint(32, (2, 7))}


def ship(folder, name, options, fake):
    cli = Command(folder, **(FAKE_NVRTC if fake else {"ROPE_JIT_NVRTC": NVRTC}))
    arch = "{}.{}".format(*((9, 0) if fake else torch.cuda.get_device_capability()))
    cli(f"precompile --model . --cache-dir built --dtype bf16 --backward --arch {arch} {options}")
    shipped = (folder / "built").rename(folder / name)
    for path in (*shipped.iterdir(), shipped):
        path.chmod(path.stat().st_mode & 0o555)


def run_model(model, inputs):
    """Return the results of a prefill, a decode step where there is one, and a backward."""
    model.zero_grad()
    output = model(**inputs)
    (output[0] * torch.linspace(-1, 1, output[0].size(-1)).to(output[0])).sum().backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    results = [output[0].detach(), gradients]
    if "input_ids" in inputs:
        with torch.no_grad():
            past = model(**inputs, use_cache=True).past_key_values
            results.append(model(input_ids=inputs["input_ids"][:, :1], past_key_values=past)[0])
    return results


def run_rope(rope, tokens, device):
    """Call it in each way that the manual shows."""
    axes, norm = len(rope.split), rope.description["qk_norm"]
    ids = torch.arange(tokens, device=device)
    placements = [{"positions": ids.expand(axes, -1)}] if axes > 1 else []
    centred = {"origin": (-1,) * axes} if "moves_grid" in rope.description else {}
    placements += [{"grid": (tokens,) + (1,) * (axes - 1), **centred}] if axes > 1 else []
    if rope.description["ladder"] == "shared":
        bounds = torch.tensor([0, tokens], device=device)
        placements += [{"offset": 9}, {"positions": ids}, {"cu_seqlens": bounds}]

    def leaf(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)

    for width in {rope.head_dim, rope.rotary_dim}:
        q, k = leaf(1, tokens, 8, width), leaf(1, tokens, 8, width)
        for placement in placements:
            for extra in [{}, norm_options(norm, width, leaf)] if norm else [{}]:
                outputs = rope(q, k, **placement, **extra)
                torch.autograd.backward(outputs, (q.detach(), k.detach()))
                rope(q, k, **placement, **extra)[0].sum().backward()
    if rope.rotary_offset:
        q, k = leaf(1, tokens, 8, rope.head_dim), leaf(1, tokens, 1, rope.rotary_dim)
        torch.autograd.backward(rope(q, k), (q.detach(), k.detach()))


def norm_options(norm, width, leaf):
    if not norm["weight"]:
        return {"norm": norm["scope"]}
    vector = leaf(width * (8 if norm["scope"] == "across_heads" or norm["head_weights"] else 1))
    return {"norm_weight": (vector, vector), "norm_bias": vector if norm["bias"] else None}


def pass_for_a_gpu():
    """Make CPU tensors count as those of GPU 0."""
    describe = _hooks.describe
    _hooks.describe = lambda tensor: (*describe(tensor)[:4], 0)
    _hooks.current_stream = lambda device: 0


def deploy(name, model, inputs, folder, device):
    fake, autocast = device == "cpu", name.endswith("+autocast")
    options = "--autocast" if autocast else ""
    folder.mkdir()
    (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(folder)
    caches = f"{folder}/shipped-patch:{folder}/shipped-all"
    os.environ.update(NO_NVRTC, ROPE_JIT_COMPILE="off", ROPE_JIT_CACHE_PATH=caches)
    os.environ["ROPE_JIT_CACHE_DIR"] = str(folder / "tunings")
    ship(folder, "shipped-patch", f"{options} --only-patch", fake)
    dtype = torch.float32 if autocast else torch.bfloat16
    model = torch.nn.Module.to(model, device, dtype).eval()
    inputs = {
        key: x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x
        for key, x in inputs.items()
    }
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        expected = None if fake else run_model(model, inputs)
        if fake:
            pass_for_a_gpu()
        with rope_jit.patch(model):
            results = run_model(model, inputs)
        launches = rope_jit.statistics().launches
        ship(folder, "shipped-all", options, fake)
        with rope_jit.patch(model, exact=True):
            run_model(model, inputs)
    for ours, theirs in zip(results, expected, strict=True) if expected else ():
        assert (ours - theirs).float().norm() < 0.05 * theirs.float().norm()
    for rope in Command(folder).json("describe .")["ropes"]:
        # Enough tokens for the variant of large calls.
        for tokens in (1, 8192) if name == "llama" or not fake else (3,):
            for pairing in {rope["pairing"], rope["model_pairing"]}:
                own = {} if pairing == rope["pairing"] else {"pairing": pairing}
                run_rope(rope_jit.Rope.from_config(folder, rope["name"], **own), tokens, device)
    report = {"model": name, "patched": launches, **rope_jit.statistics()._asdict()}
    print(json.dumps(report), flush=True)


def main(mode, folder, *names):
    if mode == "fake":
        _hooks.exchange_api = lambda: None
    for name in names:
        arguments = name, *build(name.removesuffix("+autocast")), Path(folder, name)
        if mode == "cuda":
            deploy(*arguments, "cuda")
            continue
        # Each model gets an engine of its own, with no kernel of another in memory.
        child = multiprocessing.get_context("fork").Process(target=deploy, args=(*arguments, "cpu"))
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
