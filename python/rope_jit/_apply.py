"""`apply`, and the choice of the way by which a call reaches the engine."""

from typing import overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from rope_jit._call.arrays import as_tensors
from rope_jit._call.options import AnyOptions, Options, Tensors, destinations
from rope_jit._internals import is_tracing
from rope_jit._native import run_if_plain
from rope_jit._torch import (
    inductor,  # noqa: F401
    sharded,
)
from rope_jit._torch.autograd import record_if_usual, run_observed
from rope_jit._torch.operators import call_operator
from rope_jit._torch.schema import can_encode


@overload
def apply(x: Tensor, /, **options: Unpack[Options]) -> Tensor: ...
@overload
def apply(q: Tensor, k: Tensor, /, **options: Unpack[Options]) -> tuple[Tensor, Tensor]: ...
@overload
def apply(
    q: Tensor, k: Tensor, v: Tensor, /, *more: Tensor, **options: Unpack[Options]
) -> tuple[Tensor, ...]: ...
def apply(*tensors: Tensor, **options: Unpack[Options]) -> Tensor | tuple[Tensor, ...]:
    """Apply a rotary position embedding to one to six tensors, in one launch.

    B is the batch, S the tokens of a sample, T packed tokens, H heads, D head_dim, R the rotary
    dim, and M a table's rows. The tensors are fp16, bf16 or fp32 with any strides, and share B;
    they share S too, unless each has its own `token_offset`. An option marked * takes one value
    for all tensors, or one for each.

    Coefficients, one kind of:
        cos, sin: Tables [M, C], [B, M, C], or four dimensions in the order of `layout`, where B
            and H may be 1. C is R/2, or R for a value per channel (then give `rotary_dim`).
        table: Complex with C = R/2; or real with C = R, the cosines and then the sines.
        angles: Radians, shaped like `cos`.
        matrices: [..., R/2, 2, 2], applied to each pair.
        frequencies, scale: No table, but [R/2] radians per position and a factor for cos and sin.
        check_columns: Whether to refuse a table that is read with C = R/2 but holds each value
            twice. By default that is checked unless `rotary_dim` is given.
        conjugate: Apply the transpose, which undoes a rotation but applies `scale` once more.
        rounding: "once" (default), or "stepwise" for the very bits of PyTorch's plain formula.

    Channels:
        interleaved: Pair channel 2j with 2j + 1, not j with j + R/2.
        pairing: In its place: "half", "interleaved", "half_by_axis" for halves of each section of
            `split`, or "interleaved_to_half" and "half_to_interleaved", which move channels.
        rotary_dim*, rotary_offset*: R channels from that offset on rotate, and the rest are copied.
            By default R follows from the coefficients; 0 is refused.
        split: Pairs, or channels, for each of up to four axes. A grid of three has Wan's.
        round_robin: Deal the pairs to the axes in turn, as Qwen3-VL does.

    Tensors:
        layout: "bshd" (default), "bhsd", "sbhd" or "thd". Three dimensions are [T, H, D], and
            five have [groups, heads per group] in the place of H.
        head_dim: Tensors and outputs end in one dimension of H * head_dim.
        fused: The heads of each part of one tensor, such as (32, 8, 8) for q, k and v. `rotate`,
            `norm_weight` and `out_scale` then go by parts.
        streams: The tensors are so many runs, such as q and k of text and then of an image. Each
            output joins one tensor of each run along the tokens.
        rotate*: False only copies a tensor, such as v.

    Positions, by default 0 to S - 1:
        offset: Added to them: an int, or a tensor [B] (with `cu_seqlens`, one per sequence).
        cu_seqlens: [sequences + 1] bounds of packed sequences, ascending from 0.
        positions: Ids [S] or [B, S]; with `split`, [axes, S] or [axes, B, S]. Under a table, -1
            marks padding.
        grid, origin: The sizes of a grid that the tokens fill, last axis fastest, as ints or as a
            tensor [B, axes] that may be on the CPU; and its first coordinates. `origin[0]` may be
            a tensor [B].
        step: With `frequencies`, the distance between cells on each axis; `origin` may then be
            fractional too.
        token_offset*: The index of the first token, for a sequence-parallel shard; 0 for the first.
        context_parallel: (size, rank) of a shard that holds two chunks of each sequence.
        token_range: (begin, end); tokens outside pass through, and `begin` is the first position.

    A norm, which needs no coefficients if nothing is to rotate:
        norm*: "per_head" or "across_heads". One value is for the tensors that rotate.
        norm_kind, norm_after: "rms" (default), "layer" or "l2"; and whether it comes last.
        norm_weight*, norm_bias*: [D], or [H * D] across heads or for weights that differ by head.
        norm_offset, norm_eps: A number added to the weight; and epsilon, 1e-6 by default.

    A transform:
        hadamard*: True applies the orthonormal Walsh-Hadamard transform to each head, after the
            rotation and the norm and before any scale. D must be a power of two. One value is for
            the tensors that rotate. "before" applies it first, which with `conjugate` undoes True.

    Outputs, by default new and like the inputs:
        inplace: Overwrite the tensors.
        out: A tensor for each; None for a new one; or the input itself.
        out_dtype*, out_layout: For new outputs: their dtype, and their order in memory.
        out_heads*: A multiple of H to repeat heads, or a divisor to sum them; for `out` too.
        out_scale*: An FP8 or int8 output holds result / out_scale: a float, or fp32 [1] or [H].
        dynamic_scale*: In its place, an fp32 tensor to fill with scales that fit the values. It is
            shaped like the output, but ends in the number of blocks of channels, usually 1.
        scale_span: "token" (default), or "sequence" for scales [B, groups of heads] in two passes.
        scale_floor, scale_pow2: The least dynamic scale; and whether to round up to a power of two.
        write_back*: The input gets the result too, in its own dtype and unscaled.
        slots, to_slots*: The row [S] or [B, S] that each token takes in a cache given in `out`, and
            which outputs are such caches (by default all). A negative slot marks padding.
        cache_layout: "bshd" for pages with tokens first, "bhsd" for heads first; else `layout`.
        page_table, page_bounds: Each sequence's pages, [sequences, N], or [N] with the bounds
            [sequences + 1] of each in it. A slot then counts through its token's sequence.
        sequence_ids: Each token's sequence in `page_table`, shaped like `slots`; else its sample.

    The launch:
        dependent_launch: False keeps the kernel from starting while the one before it drains.

    Returns:
        The output, or for several tensors a tuple of them.

    Raises:
        ValueError, TypeError: For wrong input, before anything is written. On a GPU, an index
            tensor that misses the table or the cache ends the job with a device-side assertion.
    """
    outputs = dispatch(tensors, options)
    return outputs[0] if len(outputs) == 1 else outputs


def dispatch(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Do what `apply` does, by the quickest way that hides nothing from PyTorch."""
    if is_dynamo_compiling():
        return _trace(tensors, options)
    return (
        run_if_plain(tensors, options)
        or record_if_usual(tensors, options)
        or _run_general(tensors, options)
    )


def _trace(tensors: Tensors, options: AnyOptions) -> Tensors:
    if all(isinstance(x, Tensor) for x in tensors) and can_encode(options):
        if sharded.is_involved(tensors, options):
            return sharded.run(tensors, options, call_operator)
        return call_operator(tensors, options)
    # No graph holds this call. Outside one, it gets the result or the error of an eager call.
    return torch.compiler.disable(dispatch)(tensors, options)  # type: ignore[no-any-return]


def _run_general(tensors: Tensors, options: AnyOptions) -> Tensors:
    given = destinations(tensors, options)
    tensors, options = as_tensors(tensors, options)
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"each positional argument must be a tensor, not {type(x).__name__}")
    if sharded.is_involved(tensors, options):
        return sharded.run(tensors, options, dispatch)
    # An export or a trace must hold the operator, not the autograd function around it.
    tracing = torch.compiler.is_compiling() or is_tracing()
    outputs = (call_operator if tracing else run_observed)(tensors, options)
    return tuple([new if out is None else out for new, out in zip(outputs, given, strict=False)])
