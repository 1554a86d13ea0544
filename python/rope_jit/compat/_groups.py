"""The split of a QKV tensor in which each group holds its queries, then one key and one value."""

from typing import Any, Literal

import torch
from torch import Tensor

from rope_jit._apply import dispatch
from rope_jit._call.options import AnyOptions, Tensors, without
from rope_jit._internals import is_transformed

Order = Literal["bshd", "sbhd"]


def split_qkv(
    mixed: Tensor,
    freqs: Tensor,
    k_freqs: Tensor | None,
    offset: Tensor | None,
    options: AnyOptions,
    order: Order,
    repeat: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v of `mixed` [.., .., groups, n + 2, D], dense in `order`; rotate q and k.

    The angles [M, 1, 1, R] are `freqs`, or for k `k_freqs` if given. `options` hold no tensor. With
    `repeat`, k and v get as many heads as q.
    """
    heads = mixed.shape[2] * (mixed.shape[3] - 2)
    shared = {**options, "out_layout": order}
    each = {"out_heads": (heads,) * 3 if repeat else (heads, None, None)}
    # `_Split` gives a table no gradient, and does not work under the transforms of `torch.func`.
    learned = freqs.requires_grad or (k_freqs is not None and k_freqs.requires_grad)
    plain = not learned and (torch.compiler.is_dynamo_compiling() or not is_transformed())
    if mixed.requires_grad and plain:
        q, k, v = _Split.apply(mixed, freqs, k_freqs, offset, shared, each)  # type: ignore[no-untyped-call]
    else:
        q, k, v = _rotate(_parts(mixed), freqs, k_freqs, {**shared, "offset": offset}, each)
    return q, k, v


def _parts(mixed: Tensor) -> Tensors:
    return mixed[:, :, :, :-2], mixed[:, :, :, -2], mixed[:, :, :, -1]


def _rotate(
    qkv: Tensors, freqs: Tensor, k_freqs: Tensor | None, shared: AnyOptions, each: AnyOptions
) -> Tensors:
    """Launch once for each table. The options in `each` have an item for q, k and v."""
    each = {**each, "rotate": (True, True, False)}

    def launch(begin: int, end: int, angles: Tensor) -> Tensors:
        options = {**shared, **{name: items[begin:end] for name, items in each.items()}}
        options["angles"] = angles.transpose(0, 1) if shared["layout"] == "bshd" else angles
        options["rotary_dim"] = angles.shape[-1]
        return dispatch(qkv[begin:end], options)

    if k_freqs is None:
        return launch(0, 3, freqs)
    return (*launch(0, 1, freqs), *launch(1, 3, k_freqs))


class _Split(torch.autograd.Function):
    """Writes the three gradients straight into one tensor, which slicing's backward cannot."""

    @staticmethod
    def forward(
        ctx: Any,
        mixed: Tensor,
        freqs: Tensor,
        k_freqs: Tensor | None,
        offset: Tensor | None,
        shared: AnyOptions,
        each: AnyOptions,
    ) -> Tensors:
        ctx.shape, ctx.options = mixed.shape, without(shared, "out_layout")
        ctx.save_for_backward(freqs, k_freqs, offset)
        return _rotate(_parts(mixed), freqs, k_freqs, {**shared, "offset": offset}, each)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        freqs, k_freqs, offset = ctx.saved_tensors
        grad = dq.new_empty(ctx.shape)
        shared = {**ctx.options, "offset": offset, "conjugate": True}
        groups, members = ctx.shape[2:4]
        each = {"out": _parts(grad), "out_heads": (groups * (members - 2), groups, groups)}
        _rotate((dq, dk, dv), freqs, k_freqs, shared, each)
        return grad, None, None, None, None, None
