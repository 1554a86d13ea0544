"""Which way a call takes for its derivatives, eagerly and through the operators alike."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rope_jit import _internals, _native
from rope_jit._call import streams
from rope_jit._call.options import (
    DESTINATION,
    FORWARD_ONLY,
    SCALED_TYPES,
    VECTORS,
    AnyOptions,
    OptionalTensors,
    Tensors,
    are_alike,
    count_operands,
    destinations,
    named_tensors,
    norm_vectors,
    rotated,
    without,
    written_back,
)
from rope_jit._call.shapes import count_heads
from rope_jit._formula.rotation import evaluate
from rope_jit._internals import base_of
from rope_jit._torch import operators
from rope_jit._torch.backward import parts_of, record

_UNUSUAL = frozenset({*FORWARD_ONLY, "slots", "write_back"}) - set(VECTORS)
_CONSTANTS = (str, int, bool, float)
_WEIGHTS = (Tensor, torch.nn.Parameter, type(None))
_NO_OPTIONS: AnyOptions = {}


def run(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Do what `apply` does. Compiled autograd traces this as part of the backward."""
    if torch.compiler.is_dynamo_compiling():
        return operators.call_operator(tensors, options)
    return _native.run_if_plain(tensors, options) or run_observed(tensors, options)


def record_if_usual(tensors: Tensors, options: AnyOptions) -> Tensors | None:
    """Record a call that would be plain but for its tensors' and weights' gradients, or give None.

    This is the usual path of a training step, so it avoids every call that it can.
    """
    for x in tensors:
        if type(x) is not Tensor:
            return None
    kept, names, tables = {}, [], []
    for name, value in options.items():
        if value is None:
            continue
        if name in _UNUSUAL:
            return None
        if name in VECTORS:
            continue
        if type(value) is Tensor and not value.requires_grad:
            names.append(name)
            tables.append(value)
        elif type(value) in _CONSTANTS:
            kept[name] = value
        else:
            return None
    if not (tensors and torch.is_grad_enabled() and _native.is_plain((), _NO_OPTIONS)):
        return None
    weights = norm_vectors(options, len(tensors)) if "norm" in kept else ()
    for weight in weights:
        if type(weight) not in _WEIGHTS:
            return None
    return record(run, (options, kept, names, tables), len(tensors), False, *tensors, *weights)


def run_observed(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Run a call that is not plain, or has streams."""
    if options.get("streams") is not None and _native.is_plain(tensors, options):
        return streams.run(_native.run, tensors, options)
    if _needs_formula(tensors, options):
        return _by_formula(tensors, options)
    if not _needs_gradient(tensors, options):
        return operators.call_operator(tensors, options)
    if options.get("inplace") and options.get("norm") is None and are_alike(tensors, options):
        return _track_in_place(tensors, options)
    return _track(tensors, options)


def _needs_formula(tensors: Tensors, options: AnyOptions) -> bool:
    """Tell whether the call is batched, or needs a derivative that the engine does not compute."""
    named = [("tensors", x) for x in tensors] + named_tensors(options)
    if _internals.under_torch_func() or any(map(_internals.is_batched_gradient, tensors)):
        return True
    if _internals.may_have_tangents() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for _, tensor in named
    ):
        return True
    return torch.is_grad_enabled() and any(
        tensor.requires_grad and name not in ("tensors", "out", *VECTORS) for name, tensor in named
    )


def _by_formula(tensors: Tensors, options: AnyOptions) -> Tensors:
    outputs = operators.check_shapes(tensors, options)
    if options.get("slots") is not None:
        raise ValueError("writing to slots has no gradient, and cannot be under torch.func")
    if any(written_back(options, count_operands(tensors, options))):
        raise ValueError("write_back has no gradient, and cannot be under torch.func")
    if any(out.dtype in SCALED_TYPES for out in outputs):
        raise ValueError("an int8 or FP8 output has no gradient, and cannot be under torch.func")
    with torch.no_grad():
        real = options.get("streams") is None and not tensors[0].is_meta
        if real and _native.is_plain(tensors, options):
            _native.check_values(tensors, outputs, options)
    given = destinations(tensors, options)
    if any(out is not None for out in given):
        if torch.is_grad_enabled():
            _require_writable(given)
        tensors = tuple(x.clone() for x in tensors)  # A table's gradient needs them.
    results = evaluate(tensors, outputs, options)
    return tuple(
        y if out is None else _copy(y, out) for y, out in zip(results, given, strict=False)
    )


def _needs_gradient(tensors: Tensors, options: AnyOptions) -> bool:
    """Tell whether autograd must record the call."""
    every = (*tensors, *(tensor for _, tensor in named_tensors(options)))
    wanted = torch.is_grad_enabled() and any(x.requires_grad for x in every)
    if wanted and options.get("slots") is not None:
        raise ValueError("writing to slots has no gradient; call under torch.no_grad()")
    if wanted and any(written_back(options, count_operands(tensors, options))):
        raise ValueError("write_back has no gradient; call under torch.no_grad()")
    if wanted and any(name == "dynamic_scale" for name, _ in named_tensors(options)):
        raise ValueError("a dynamic scale has no gradient; call under torch.no_grad()")
    return wanted


def _track(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Record a call. Existing outputs are filled by `copy_`, whose gradient PyTorch knows."""
    given = destinations(tensors, options)
    if any(out is not None for out in given):
        outputs = operators.check_shapes(tensors, options)
        _require_writable(given)
        changes = {
            "out_dtype": [out.dtype for out in outputs],
            "out_heads": [
                None if out.shape == x.shape else count_heads(out, options)
                for x, out in zip(tensors, outputs, strict=True)
            ],
        }
        if options.get("norm") is not None:
            # The backward reads the inputs, so those in a buffer that is written must be kept.
            written = {id(base_of(out)) for out in given if out is not None}
            tensors = tuple(x.clone() if id(base_of(x)) in written else x for x in tensors)
        results = _track(tensors, {**without(options, *DESTINATION), **changes})
        return tuple(
            result if out is None else _copy(result, out)
            for result, out in zip(results, given, strict=True)
        )
    normed = options.get("norm") is not None
    weights = norm_vectors(options, count_operands(tensors, options)) if normed else ()
    return record(run, parts_of(options), len(tensors), False, *tensors, *weights)


def _copy(result: Tensor, out: Tensor) -> Tensor:
    # A view passes for a leaf after a copy into its sibling, until its history is asked for.
    _ = out.grad_fn
    return out.copy_(result.reshape(out.shape))


def _track_in_place(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Rotate in one launch, then record each tensor alone: autograd allows a node only one view."""
    _require_writable(list(tensors))
    with torch.no_grad():
        run(tensors, options)
    rotates = rotated(options, count_operands(tensors, options))
    for index, x in enumerate(tensors):
        own = rotates if len(tensors) == 1 else [rotates[index]]
        if x.requires_grad and any(own):
            record(run, parts_of({**options, "rotate": own}), 1, True, x)
    return tensors


def _require_writable(outputs: OptionalTensors) -> None:
    """Raise what autograd would, but before anything is overwritten."""
    for out in outputs:
        if out is None or not out.requires_grad:
            continue
        base = base_of(out)
        if base.is_leaf:
            raise RuntimeError(
                "a leaf tensor that requires a gradient, or a view of one, cannot be written in "
                "place; take a new output"
            )
        if base is not out and not _internals.is_ordinary_view(out):
            raise RuntimeError(
                "autograd forbids writing in place to a view from split, chunk, unbind or "
                "no_grad; make it by slicing, or take a new output"
            )


def _autograd_kernel(operator: Any, decode: Callable[..., Any], *arguments: Any) -> Any:
    tensors, options = decode(*arguments)
    # Compiled code comes this way on every call; the short cut saves it a second dispatch.
    outputs = _native.run_if_plain(tensors, options)
    if outputs is None and _needs_formula(tensors, options):
        outputs = _by_formula(tensors, options)
    if outputs is None:
        if not _needs_gradient(tensors, options):
            with _internals.below_autograd():
                return operator(*arguments)
        outputs = _track(tensors, options)
    return None if "out" in options else list(outputs)


def _batching_kernel(decode: Callable[..., Any], *arguments: Any) -> Any:
    tensors, options = decode(*arguments)
    outputs = _by_formula(tensors, options)
    return None if "out" in options else list(outputs)


def _register() -> None:
    decoders: dict[str, Callable[..., Any]] = {
        "apply": operators.decode_apply,
        "apply_into": operators.decode_into,
    }
    for name, decode in decoders.items():
        for overload in operators.OVERLOADS:
            operator = getattr(getattr(torch.ops.rope_jit, name), overload)
            register = functools.partial(
                operators.LIBRARY.impl, operators.qualified(name, overload)
            )
            register(functools.partial(_autograd_kernel, operator, decode), "Autograd")
            register(functools.partial(_batching_kernel, decode), "FuncTorchBatchedDecomposition")


_register()
