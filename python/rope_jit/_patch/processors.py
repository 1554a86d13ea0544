"""Attention processors for diffusers' Wan and Flux that fuse the norm of q and k with RoPE."""

import functools
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor
from torch.nn import Module, Parameter, RMSNorm

from rope_jit._apply import apply
from rope_jit._patch.probe import agree, attempt, noise, probing, supported

Tables = tuple[Tensor, Tensor]


def _fusable(x: Tensor, tables: Tables | None, *norms: Any) -> bool:
    """Tell whether the norms may be skipped: nothing wraps, hooks, shards or offloads them."""
    if tables is None or not supported((x,), tables):
        return False
    return all(
        type(norm) is RMSNorm
        and norm.eps is not None
        and norm.eps == norms[0].eps
        and type(norm.weight) in (Parameter, Tensor)
        and norm.weight.device == x.device
        and not (norm._forward_pre_hooks or norm._forward_hooks or "forward" in norm.__dict__)
        for norm in norms
    )


def _project(attn: Any, x: Tensor, fused: str, *separate: str) -> list[Tensor]:
    if attn.fused_projections:
        return list(getattr(attn, fused)(x).chunk(3, dim=-1))
    return [getattr(attn, name)(x) for name in separate]


def _norm_and_rotate(
    q: Tensor, k: Tensor, norms: tuple[Any, Any], tables: Tables, scope: Any, out: Any = None
) -> tuple[Tensor, Tensor]:
    return apply(
        q,
        k,
        cos=tables[0],
        sin=tables[1],
        rotary_dim=q.shape[-1],
        interleaved=True,
        norm=scope,
        norm_weight=(norms[0].weight, norms[1].weight),
        norm_eps=norms[0].eps,
        out=out,
    )


def _attend(processor: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    heads: Tensor = dispatch_attention_fn(
        q,
        k,
        v,
        attn_mask=mask,
        backend=processor._attention_backend,
        parallel_config=processor._parallel_config,
    )
    return heads.flatten(2).to(q.dtype)


def _output(layers: Any, x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class FusedWanAttnProcessor(WanAttnProcessor):
    """Self-attention with one launch for both norms and both rotations."""

    _rope_jit_patched = True

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Tensor:
        norms = attn.norm_q, attn.norm_k
        if encoder_hidden_states is not None or not _fusable(hidden_states, rotary_emb, *norms):
            return super().__call__(
                attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb
            )
        projections = _project(attn, hidden_states, "to_qkv", "to_q", "to_k", "to_v")
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in projections)
        # Wan's tables repeat each pair's value for both channels, so they can be read densely.
        q, k = _norm_and_rotate(q, k, norms, rotary_emb, "across_heads")
        return _output(attn.to_out, _attend(self, q, k, v, attention_mask))


class FusedFluxAttnProcessor(FluxAttnProcessor):
    """Attention with one launch for the norms and rotations of each stream, text and image."""

    _rope_jit_patched = True

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        joint = attn.added_kv_proj_dim is not None
        norms = attn.norm_q, attn.norm_k
        text_norms = (attn.norm_added_q, attn.norm_added_k) if joint else ()
        if joint != (encoder_hidden_states is not None) or not _fusable(
            hidden_states, image_rotary_emb, *norms, *text_norms
        ):
            return super().__call__(
                attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
            )

        def heads(x: Tensor, *layers: str) -> list[Tensor]:
            return [y.unflatten(-1, (-1, attn.head_dim)) for y in _project(attn, x, *layers)]

        q, k, v = heads(hidden_states, "to_qkv", "to_q", "to_k", "to_v")
        if not joint:
            q, k = _norm_and_rotate(q, k, norms, image_rotary_emb, "per_head")
            return _attend(self, q, k, v, attention_mask)

        text_q, text_k, text_v = heads(
            encoder_hidden_states, "to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj"
        )
        q, k = _join_streams((text_q, text_k, text_norms), (q, k, norms), image_rotary_emb)
        both = _attend(self, q, k, torch.cat([text_v, v], dim=1), attention_mask)
        text, image = both[:, : text_q.shape[1]], both[:, text_q.shape[1] :]
        return _output(attn.to_out, image.contiguous()), attn.to_add_out(text.contiguous())


def _join_streams(text: Any, image: Any, tables: Tables) -> tuple[Tensor, Tensor]:
    """Return q and k of the text's tokens and then the image's. A stream is (q, k, norms)."""
    border = text[0].shape[1]
    streams = ((text, slice(None, border)), (image, slice(border, None)))
    cos, sin = tables
    if torch.is_grad_enabled():  # Autograd would copy into each slice, and back out of it.
        (text_q, text_k), (image_q, image_k) = (
            _norm_and_rotate(q, k, norms, (cos[rows], sin[rows]), "per_head")
            for (q, k, norms), rows in streams
        )
        return torch.cat([text_q, image_q], dim=1), torch.cat([text_k, image_k], dim=1)
    batch, tokens, *head = image[0].shape
    all_q, all_k = (x.new_empty((batch, border + tokens, *head)) for x in image[:2])
    for (q, k, norms), rows in streams:
        out = all_q[:, rows], all_k[:, rows]
        _norm_and_rotate(q, k, norms, (cos[rows], sin[rows]), "per_head", out)
    return all_q, all_k


def _same_attention(attn: Module, stock: type, fused: type, *arguments: Any) -> bool:
    attn.float()
    for parameter in attn.parameters():
        parameter.copy_(noise(*parameter.shape) / 4)
    results = []
    for cls in (fused, stock):
        processor = cls()
        processor._attention_backend = "native"
        results.append(attempt(processor, attn, *arguments))
    return agree(*results)


def _wan_agrees() -> bool:
    tables = tuple(noise(1, 5, 1, 4).repeat_interleave(2, dim=-1) for _ in range(2))
    attn = WanAttention(16, heads=2, dim_head=8)
    arguments = noise(2, 5, 16), None, None, tables
    return _same_attention(attn, WanAttnProcessor, FusedWanAttnProcessor, *arguments)


def _flux_agrees() -> bool:
    processors, tables = (FluxAttnProcessor, FusedFluxAttnProcessor), (noise(5, 8), noise(5, 8))
    single = FluxAttention(16, heads=2, dim_head=8, pre_only=True)
    joint = FluxAttention(16, heads=2, dim_head=8, added_kv_proj_dim=16)
    return _same_attention(
        single, *processors, noise(2, 5, 16), None, None, tables
    ) and _same_attention(joint, *processors, noise(2, 3, 16), noise(2, 2, 16), None, tables)


@functools.cache
def fused_processor(cls: type) -> type | None:
    """Return our subclass of this processor, if it agrees with the installed diffusers."""
    with probing():
        if cls is WanAttnProcessor and attempt(_wan_agrees):
            return FusedWanAttnProcessor
        if cls is FluxAttnProcessor and attempt(_flux_agrees):
            return FusedFluxAttnProcessor
    return None
