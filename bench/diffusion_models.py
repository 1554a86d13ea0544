"""One block of each diffusion model at its real size, with random weights."""

import importlib
import sys
from argparse import Namespace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from model_workloads import Workload, inference


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def block(title: str, module: nn.Module, calls: int, **arguments: Any) -> Workload:
    return Workload(title, module.bfloat16().eval(), lambda: inference(**arguments), calls)


def wan(options: Namespace) -> Workload:
    from diffusers.models.transformers import transformer_wan

    heads, hidden, *latent = (2, 64, 2, 4, 6) if options.tiny else (12, 8960, 21, 60, 104)
    dim = heads * 128
    tables = transformer_wan.WanRotaryPosEmbed(128, (1, 2, 2), 1024)(torch.empty(1, 1, *latent))
    tokens = tables[0].shape[1]
    return block(
        f"Wan block, {heads} heads, {tokens} tokens",
        transformer_wan.WanTransformerBlock(dim, hidden, heads, cross_attn_norm=True),
        3,
        hidden_states=noise(1, tokens, dim),
        encoder_hidden_states=noise(1, 512, dim),
        temb=noise(1, 6, dim) / 4,
        rotary_emb=tables,
    )


def wan_repository(options: Namespace) -> Workload:
    """As its generate.py runs it, with fp32 weights under autocast, but on PyTorch's attention."""
    # The package itself would import the text encoder and the VAE, with their requirements.
    sys.modules["wan_modules"] = ModuleType("wan_modules")
    sys.modules["wan_modules"].__path__ = [str(options.wan_repository / "wan" / "modules")]
    source = importlib.import_module("wan_modules.model")
    source.flash_attention = importlib.import_module("wan_modules.attention").attention

    heads, hidden, *grid = (2, 64, 2, 2, 3) if options.tiny else (12, 8960, 21, 30, 52)
    dim, tokens = heads * 128, grid[0] * grid[1] * grid[2]
    module = source.WanAttentionBlock("t2v_cross_attn", dim, hidden, heads, cross_attn_norm=True)
    step = inference(
        x=noise(1, tokens, dim),
        e=noise(1, 6, dim).float() / 4,
        seq_lens=None,
        grid_sizes=torch.tensor([grid], device="cpu"),
        freqs=torch.cat([source.rope_params(1024, width) for width in (44, 42, 42)], dim=1),
        context=noise(1, 512, dim),
        context_lens=None,
    )
    mixed = torch.autocast(options.device, torch.bfloat16)(step)
    title = f"Block of Wan's repository, {heads} heads, {tokens} tokens"
    return Workload(title, module.eval(), lambda: mixed, 3, modes=("eager",))  # It is no one graph.


def two_streams(name: str, cls: type, heads: int, text: int, image: int, **inputs: Any) -> Workload:
    dim = heads * 128
    streams = {"hidden_states": noise(1, image, dim), "encoder_hidden_states": noise(1, text, dim)}
    title = f"{name} block, {heads} heads, {text} + {image} tokens"
    return block(title, cls(dim, heads, 128), 10, **streams, temb=noise(1, dim), **inputs)


def flux(options: Namespace) -> Workload:
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxTransformerBlock

    heads, text, side = (2, 4, 4) if options.tiny else (24, 512, 64)
    image_ids = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    ids = torch.cat([image_ids.new_zeros(text, 3), image_ids])
    table = FluxPosEmbed(10000, [16, 56, 56])(ids)
    return two_streams("Flux", FluxTransformerBlock, heads, text, side**2, image_rotary_emb=table)


def qwen_image(options: Namespace) -> Workload:
    from diffusers.models.transformers import transformer_qwenimage

    heads, text, side = (2, 4, 4) if options.tiny else (24, 512, 64)
    rope = transformer_qwenimage.QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)
    tables = rope([(1, side, side)], max_txt_seq_len=text, device=options.device)
    inputs = {"encoder_hidden_states_mask": None, "image_rotary_emb": tables}
    cls = transformer_qwenimage.QwenImageTransformerBlock
    return two_streams("Qwen-Image", cls, heads, text, side**2, **inputs)


def cogvideox(options: Namespace) -> Workload:
    from diffusers.models.transformers import cogvideox_transformer_3d

    heads, text, video = (2, 4, 12) if options.tiny else (48, 226, 17550)
    dim, angles = heads * 64, torch.rand(video, 32).repeat_interleave(2, 1)
    return block(
        f"CogVideoX block, {heads} heads, {text} + {video} tokens",
        cogvideox_transformer_3d.CogVideoXBlock(dim, heads, 64, 512),
        3,
        hidden_states=noise(1, video, dim),
        encoder_hidden_states=noise(1, text, dim),
        temb=noise(1, 512),
        image_rotary_emb=(angles.cos(), angles.sin()),
    )


WORKLOADS = {
    "wan": wan,
    "wan-repository": wan_repository,
    "flux": flux,
    "qwen-image": qwen_image,
    "cogvideox": cogvideox,
}
