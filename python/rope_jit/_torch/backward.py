"""The node that autograd records for a call, and its backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rope_jit import _internals
from rope_jit._call import streams
from rope_jit._call.options import (
    FORWARD_ONLY,
    SCALED_TYPES,
    AnyOptions,
    OptionalTensors,
    Tensors,
    are_alike,
    count_operands,
    reversed_hadamard,
    rotated,
    without,
)
from rope_jit._call.shapes import count_heads
from rope_jit._formula.rotation import evaluate
from rope_jit._torch import operators
from rope_jit._torch.operators import Runner

_REVERSED = {
    "interleaved_to_half": "half_to_interleaved",
    "half_to_interleaved": "interleaved_to_half",
}
_CHANGES = frozenset({"out_dtype", "out_heads"})

# The options; those for the backward, less their tensors; and where each of those tensors belongs.
Parts = tuple[AnyOptions, dict[str, Any], list[str], list[Tensor]]


def parts_of(options: AnyOptions) -> Parts:
    """Set tensors apart, for autograd to notice a write, and copy lists, which may change later."""
    kept, names, tables = {}, [], []
    for name, value in without(options, *FORWARD_ONLY).items():
        many = isinstance(value, (tuple, list))
        first = value[0] if name == "origin" and many and value else value
        if isinstance(first, Tensor):
            names.append(name)
            tables.append(first)
        if not isinstance(value, Tensor):
            kept[name] = list(value) if many else value
    return options, kept, names, tables


class _Rotation(torch.autograd.Function):
    """Takes the tensors, then what `norm_vectors` gives. With `done`, it only records.

    `run` does what `apply` does, and so records a backward in turn where that is wanted.
    """

    @staticmethod
    def forward(
        ctx: Any, run: Runner, parts: Parts, count: int, done: bool, *inputs: Any
    ) -> Tensors:
        options, kept, names, tables = parts
        tensors = outputs = inputs[:count]
        if done:
            ctx.mark_dirty(*tensors)
        else:
            outputs = run(tensors, options)
        wanted = ctx.needs_input_grad[4:]
        if count > 1 and not all(wanted[:count]):
            ctx.mark_non_differentiable(
                *(out for i, out in enumerate(outputs) if not any(wanted[i :: len(outputs)]))
            )
        cuts, written = None, outputs
        if "streams" in kept:
            cuts = streams.spans(tensors, options)
            kept, written = streams.separate(cuts, kept), streams.parts(outputs, cuts, options)
        changed = None  # Or each input's shape and dtype, and its heads if the output has others.
        if not _CHANGES.isdisjoint(options):
            if any(out.dtype in SCALED_TYPES for out in outputs):
                raise ValueError(
                    "an int8 or FP8 output has no gradient; call under torch.no_grad()"
                )
            changed = [
                (x.shape, x.dtype, None if out.shape == x.shape else count_heads(x, options))
                for x, out in zip(tensors, written, strict=True)
            ]
        ctx.call = run, kept, names, changed, cuts
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
            ctx.results = [(out.shape, out.dtype) for out in outputs]
        ctx.save_for_backward(*tables, *(inputs if "norm" in kept else ()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (run, kept, names, changed, cuts), saved = ctx.call, ctx.saved_tensors
        options, wanted = {**kept}, ctx.needs_input_grad[4:]
        for grad in grads:
            if grad is None:
                grads, wanted = _without_unused(grads, ctx.results, wanted)
                break
        if not any(wanted):
            return (None,) * (4 + len(wanted))
        for name, table in zip(names, saved, strict=False):
            options[name] = [table, *kept[name][1:]] if name == "origin" else table
        if cuts is not None:
            grads = streams.parts(grads, cuts, options)
        if "norm" not in options:
            return None, None, None, None, *_transpose(run, grads, changed, options, wanted)
        inputs = saved[len(names) :]
        tensors = inputs[: len(grads)]
        batched = _internals.is_batched_gradient(grads[0]) or _internals.is_transformed()
        if torch.is_grad_enabled() or batched:
            results = _differentiable_backward(grads, inputs, options, wanted)
        else:
            options = _with_vectors(options, tensors, inputs[len(grads) :])
            of_weights = any(wanted[len(grads) :])
            found = iter(operators.norm_backward(grads, tensors, options, of_weights))
            results = [next(found, None) if x is not None else None for x in inputs]
        return (
            None,
            None,
            None,
            None,
            *[r if w else None for r, w in zip(results, wanted, strict=True)],
        )


record: Callable[..., Tensors] = _Rotation.apply


def _without_unused(
    grads: Sequence[Tensor | None], results: list[Any], wanted: tuple[bool, ...]
) -> tuple[Tensors, tuple[bool, ...]]:
    """Return zeros for the outputs that got no gradient, and want none for what made them."""
    used = [grad for grad in grads if grad is not None]
    wanted = tuple([w and grads[i % len(grads)] is not None for i, w in enumerate(wanted)])
    filled = [
        used[0].new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, results, strict=True)
        if used
    ]
    return tuple(filled), wanted


def _transpose(
    run: Runner,
    grads: Tensors,
    changed: list[Any] | None,
    options: dict[str, Any],
    wanted: tuple[bool, ...],
) -> Sequence[Tensor | None]:
    """Return the gradients of a call without a norm: each pair's transposed matrix applied."""
    options["conjugate"] = not options.get("conjugate")
    if options.get("pairing") in _REVERSED:
        options["pairing"] = _REVERSED[options["pairing"]]
    if "hadamard" in options:
        options["hadamard"] = reversed_hadamard(options["hadamard"])
    if changed is None and all(wanted):
        return run(grads, options)
    alike = are_alike(grads, options)
    chosen = [index for index, needed in enumerate(wanted) if needed or not alike]
    if changed is not None:
        options["out_dtype"] = [changed[index][1] for index in chosen]
        options["out_heads"] = [changed[index][2] for index in chosen]
    if len(chosen) < len(grads):
        rotates = rotated(options, len(grads))
        options["rotate"] = [rotates[index] for index in chosen]
    results: OptionalTensors = [None] * len(grads)
    for index, result in zip(chosen, run(tuple(grads[i] for i in chosen), options), strict=True):
        if not wanted[index]:
            continue
        reshaped = changed is not None and changed[index][2] is not None
        results[index] = result.view(changed[index][0]) if changed and reshaped else result
    return results


def _with_vectors(options: dict[str, Any], tensors: Tensors, vectors: Tensors) -> dict[str, Any]:
    count = count_operands(tensors, options)
    options["norm_weight"] = vectors[:count]
    if len(vectors) > count:
        options["norm_bias"] = vectors[count:]
    return options


def _differentiable_backward(
    grads: Tensors, inputs: Tensors, options: dict[str, Any], wanted: tuple[bool, ...]
) -> OptionalTensors:
    """Serve `create_graph` and batches under a norm, by autograd through the formula."""
    create_graph = torch.is_grad_enabled()
    # Aliases keep apart the gradients of a tensor that is passed twice.
    with torch.enable_grad():
        aliases: Any = tuple([x if x is None else x.view_as(x) for x in inputs])
        tensors = aliases[: len(grads)]
        options = _with_vectors(without(options, "rounding"), tensors, aliases[len(grads) :])
        in_fp32 = tuple([torch.empty_like(x, dtype=torch.float32) for x in tensors])
        outputs = evaluate(tensors, in_fp32, options)
    pairs = [(y, grad.float()) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            [x for x, needed in zip(aliases, wanted, strict=True) if needed],
            [grad for _, grad in pairs],
            create_graph=create_graph,
        )
    )
    return [next(found) if needed else None for needed in wanted]
