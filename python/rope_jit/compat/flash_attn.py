"""flash-attn's rotary functions and module. `cos` and `sin` are [M, R/2], in any float type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import Options, flag
from rope_jit._internals import base_of
from rope_jit._torch.operators import check_shapes
from rope_jit.compat._common import refuse_rank

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate `x` [B, S, H, D], or [T, H, D] with `cu_seqlens`. `max_seqlen` is not needed."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        refuse_rank(x, "x", "BSHD" if cu_seqlens is None else "THD")
    options: Options = {
        "cos": cos,
        "sin": sin,
        "rotary_dim": 2 * cos.shape[-1],
        "offset": seqlen_offsets,
        "cu_seqlens": cu_seqlens,
        "interleaved": interleaved,
        "inplace": inplace,
        "conjugate": conjugate,
    }
    return dispatch((x,), options)[0]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Do what `apply_rotary` does, with other arguments. `inplace` may overwrite a leaf tensor."""
    if x.requires_grad and flag(inplace, "inplace") and _is_of_leaf(x):
        rest = interleaved, inplace, seqlen_offsets, cu_seqlens
        return _overwrite_leaf(apply_rotary_emb, x, cos, sin, *rest)
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place in [B, S, 3, H, D], or [B, S, num_heads_q + 2 * Hk, D]."""
    if qkv.requires_grad and _is_of_leaf(qkv):
        rest = cos_k, sin_k, interleaved, seqlen_offsets, num_heads_q
        return _overwrite_leaf(apply_rotary_emb_qkv_, qkv, cos, sin, *rest)
    if qkv.dim() == 5:
        heads = (1, 1, 1)
    elif qkv.dim() == 4 and num_heads_q is not None:
        heads_k = (qkv.shape[2] - num_heads_q) // 2
        heads = (num_heads_q, heads_k, heads_k)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}; pass [B, S, 3, H, D], or four dimensions and "
            "num_heads_q"
        )
    if cos_k is None and sin_k is None:
        return _rotate_parts(qkv, heads, (True, True, False), cos, sin, interleaved, seqlen_offsets)
    first = (True, False, False), cos, sin
    second = (False, True, False), cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    # An error in either table must come before any write. So the shorter table, which positions
    # would pass first, is used first, and the other one's shape is checked ahead.
    if second[1].shape[0] < cos.shape[0]:
        first, second = second, first
    if not torch.compiler.is_dynamo_compiling():
        tables = {"cos": second[1], "sin": second[2], "rotary_dim": 2 * second[1].shape[-1]}
        check_shapes((qkv,), {**tables, "inplace": True})
    _rotate_parts(qkv, heads, *first, interleaved, seqlen_offsets)
    return _rotate_parts(qkv, heads, *second, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place in [B, S, 2, H, D]."""
    if kv.ndim != 5:
        refuse_rank(kv, "kv", "BS2HD")
    if kv.requires_grad and _is_of_leaf(kv):
        return _overwrite_leaf(apply_rotary_emb_kv_, kv, cos, sin, interleaved, seqlen_offsets)
    return _rotate_parts(kv, (1, 1), (True, False), cos, sin, interleaved, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels in place, by tables that it keeps and extends.

    With `scale_base` it applies xPos. The underscored names are those that flash-attn's attention
    layer reads, to hand the tables to its decoding kernel.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if dim <= 0 or dim % 2 != 0:
            raise ValueError(f"dim is {dim}, but must be even and positive")
        if base <= 0 or scale_base == 0:
            raise ValueError(
                f"base is {base} and scale_base {scale_base}; the first must be positive, and the "
                "second None or not 0"
            )
        self.dim, self.base, self.scale_base = dim, float(base), scale_base
        self.interleaved = flag(interleaved, "interleaved")
        frequencies, decay = self._constants(device)
        if frequencies.is_meta:
            # Loading a checkpoint would leave these buffers uninitialised, since none stores them.
            self.inv_freq, decay = self._constants("cpu")
            self.scale = None if scale_base is None else decay
        else:
            self.register_buffer("inv_freq", frequencies, persistent=False)
            self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate a packed `qkv`; or with `kv` [B, S, 2, H, D], q [B, S, H, D] and that.

        The tables get `max_seqlen` rows. Pass it if `seqlen_offset` is a tensor.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, cos_k, sin_k = (
            self._cos_cached,
            self._sin_cached,
            self._cos_k_cached,
            self._sin_k_cached,
        )
        if cos is None or sin is None:
            raise ValueError("seqlen_offset is a tensor and there is no table yet; pass max_seqlen")
        if kv is None:
            rest = self.interleaved, seqlen_offset, num_heads_q
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, *rest)
        if cos_k is None and _can_share_a_launch(qkv, kv):
            options: Options = {
                "cos": cos,
                "sin": sin,
                "rotary_dim": 2 * cos.shape[-1],
                "offset": seqlen_offset,
                "token_offset": (0, 0),
                "interleaved": self.interleaved,
                "inplace": True,
            }
            dispatch((qkv, kv[:, :, 0]), options)
            return qkv, kv
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Let a subclass register constants of its own, wherever the module was built."""
        if name in ("inv_freq", "scale"):
            vars(self).pop(name, None)
        super().register_buffer(name, tensor, persistent)

    def _constants(self, device: torch.device | str | int | None) -> tuple[Tensor, Tensor]:
        """Return each pair's frequency and xPos decay."""
        depth = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim
        return (self.base**depth).reciprocal(), (depth + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if seqlen <= self._seq_len_cached and self._can_serve(device, dtype):
            return
        frequencies, decay = self._constants(device)
        # A caller may have rescaled the buffers. Once cast to 16 bits, they are too coarse to use.
        if self.inv_freq.dtype == torch.float32:
            frequencies = self.inv_freq.to(frequencies.device)
        if self.scale is not None and self.scale.dtype == torch.float32:
            decay = self.scale.to(decay.device)
        rows = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = rows * frequencies
        turns = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is not None:
            gain = decay ** ((rows - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (turns / gain).to(dtype=dtype)
            turns = turns * gain
        self._cos_cached, self._sin_cached = turns.to(dtype=dtype)
        self._seq_len_cached = seqlen

    def _can_serve(self, device: torch.device | None, dtype: torch.dtype | None) -> bool:
        table = self._cos_cached
        if table is None or table.device != device or table.dtype != dtype:
            return False
        # Autograd cannot save a table that was made in inference mode.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return True
        return not table.is_inference()


def _can_share_a_launch(q: Tensor, kv: Tensor) -> bool:
    # Autograd lets a function overwrite a view only if that is its one output.
    if torch.is_grad_enabled() and (q.requires_grad or kv.requires_grad):
        return False
    return q.dim() == 4 and kv.dim() == 5 and kv.shape[2] == 2 and q.shape[0] == kv.shape[0]


def _is_of_leaf(x: Tensor) -> bool:
    # Dynamo cannot follow a graph's input to its base.
    whole = x if torch.compiler.is_dynamo_compiling() else base_of(x)
    return torch.is_grad_enabled() and whole.is_leaf


def _overwrite_leaf(rotate: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Rotate a leaf tensor in place. Autograd forbids that, but flash-attn allows it."""
    if not torch.compiler.is_compiling():
        return rotate(_Alias.apply(x), *arguments)  # type: ignore[no-untyped-call]
    # A compiled graph cannot hold two tensors with the same memory and different histories.
    result = rotate(x.clone(), *arguments)
    with torch.no_grad():
        x.copy_(result)
    return result


class _Alias(torch.autograd.Function):
    """The same memory as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _rotate_parts(
    x: Tensor,
    heads: tuple[int, ...],
    rotate: tuple[bool, ...],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int | Tensor,
) -> Tensor:
    options: Options = {
        "fused": heads,
        "rotate": rotate,
        "cos": cos,
        "sin": sin,
        "rotary_dim": 2 * cos.shape[-1],
        "offset": offset,
        "interleaved": interleaved,
        "inplace": True,
    }
    return dispatch((x,), options)[0]
