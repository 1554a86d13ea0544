"""The operators that tracers, modes and tensor subclasses see in the place of `apply`.

rope_jit::apply returns new tensors, rope_jit::apply_into writes existing ones, and
rope_jit::backward is the backward under a norm. Their autograd kernels are in autograd.py.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rope_jit import _hooks, _native
from rope_jit._call import streams
from rope_jit._call.options import (
    AnyOptions,
    OptionalTensors,
    Tensors,
    count_operands,
    destinations,
    flag,
    for_each,
    map_values,
    named_tensors,
    norm_vectors,
    without,
    written_back,
)
from rope_jit._call.shapes import count_heads, new_output
from rope_jit._internals import example
from rope_jit._torch.schema import SCHEMA, decode, encode, is_first_version

LIBRARY = torch.library.Library("rope_jit", "DEF")

# A grid on the host is read at the launch, so a CUDA graph would keep its first values. Such calls
# go to an overload that tells torch.compile to leave them out of its graphs.
OVERLOADS = ("default", "host_grid")

BEFORE_INDUCTOR: list[Callable[[], None]] = []

Runner = Callable[[Tensors, AnyOptions], Tensors]


def call_operator(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Do what `apply` does, through PyTorch's dispatcher. Dynamo traces this."""
    given = destinations(tensors, options)
    has_columns = options.get("cos") is not None or options.get("angles") is not None
    if has_columns and torch.compiler.is_compiling():
        flag(options.get("check_columns"), "check_columns")
        options = {**options, "check_columns": False}  # A graph must not wait for the GPU.
    others = options.get("dynamic_scale") is not None or options.get("write_back") is not None
    if all(out is None for out in given) and not others:
        operator = _overload(torch.ops.rope_jit.apply, tensors, options)
        return tuple(operator(list(tensors), *encode(options)))

    if options.get("streams") is not None:
        raise ValueError(
            "streams makes new outputs, so it excludes out, inplace, write_back and dynamic_scale"
        )
    if options.get("slots") is not None and options.get("fused") is None:
        _require_caches(options, len(tensors))
    outputs = _complete_outputs(tensors, given, options)
    if any(out is None for out in given):
        options = without(options, "out_dtype", "out_layout")
    if torch.compiler.is_compiling():
        options = _without_complex(options)
    # Passing a tensor as both input and output would make the compiler copy it.
    inputs = [None if x is out else x for x, out in zip(tensors, outputs, strict=True)]
    operator = _overload(torch.ops.rope_jit.apply_into, tensors, options)
    written = list(outputs)
    if others:
        options = _move_written(inputs, written, options, count_operands(tensors, options))
    operator(written, inputs, *encode(options))
    return outputs


def _move_written(
    inputs: OptionalTensors, written: list[Tensor], options: AnyOptions, count: int
) -> AnyOptions:
    """Move the inputs that are written back, and then the dynamic scales, behind the outputs.

    The operator declares only that list as written. In the options a bool stands for each scale.
    """
    for index, back in enumerate(written_back(options, count)):
        if not back:
            continue
        x = inputs[index] if options.get("fused") is None else None
        if x is None:
            raise ValueError("write_back needs an output that is not its input, and excludes fused")
        written.append(x)
        inputs[index] = None
    if options.get("dynamic_scale") is None:
        return options
    scales = for_each(options, "dynamic_scale", count)
    for own in scales:
        if not (own is None or isinstance(own, Tensor)):
            raise TypeError(f"dynamic_scale must be a tensor, not {type(own).__name__}")
    written += [own for own in scales if own is not None]
    return {**options, "dynamic_scale": [own is not None for own in scales]}


def _require_caches(options: AnyOptions, count: int) -> None:
    """Refuse slots for a tensor with no cache. The operator would take any output for a cache."""
    wanted = for_each(options, "to_slots", count)
    for index, out in enumerate(for_each(options, "out", count)):
        if out is None and (wanted[index] is None or flag(wanted[index], "to_slots")):
            raise ValueError(
                f"slots choose rows of a cache, but tensors[{index}] has none; pass it in out, or "
                "unset to_slots"
            )


def _without_complex(options: AnyOptions) -> AnyOptions:
    """View a complex table as cos and sin: inductor fails on a mutating operator that takes one."""
    table = options.get("table")
    if not isinstance(table, Tensor) or table.dtype not in (torch.complex64, torch.complex128):
        return options
    width = 2 * table.shape[-1]
    # A call that the engine would refuse keeps its table, since as cos and sin it might pass.
    if options.get("cos") is not None or options.get("sin") is not None:
        return options
    given = options.get("rotary_dim")
    many = isinstance(given, (tuple, list)) and all(given) and max(given) == width
    whole = isinstance(given, (int, torch.SymInt, Integral))
    if given is not None and not (whole and given == width) and not many:
        return options
    parts = torch.view_as_real(table.resolve_conj())
    real = {"cos": parts[..., 0], "sin": parts[..., 1], "rotary_dim": given if many else width}
    real["check_columns"] = False
    return {**without(options, "table"), **real}


def _complete_outputs(tensors: Tensors, given: OptionalTensors, options: AnyOptions) -> Tensors:
    """Return `given` with a new tensor for each None."""
    count = len(tensors)
    dtypes, heads = for_each(options, "out_dtype", count), for_each(options, "out_heads", count)
    shared = [options.get(name) for name in ("layout", "out_layout", "head_dim")]
    return tuple(
        new_output(x, dtype, n, *shared) if out is None else out
        for x, out, dtype, n in zip(tensors, given, dtypes, heads, strict=True)
    )


def norm_backward(
    grads: Tensors, tensors: Tensors, options: AnyOptions, weight_grads: bool
) -> list[Tensor]:
    """Return the gradients of `tensors`, then if asked those of the vectors that are given."""
    real = not (torch.compiler.is_dynamo_compiling() or grads[0].is_meta)
    if real and _native.is_plain(grads + tensors, options):
        return _run_backward(grads, tensors, options, weight_grads)
    operator = _overload(torch.ops.rope_jit.backward, tensors, options)
    return list(operator(list(grads), list(tensors), weight_grads, *encode(options)))


def check_shapes(tensors: Tensors, options: AnyOptions) -> Tensors:
    """Validate a call without running it, and return the tensors that it would write."""
    if options.get("streams") is not None:
        return streams.run(check_shapes, tensors, options)
    outputs = _native.choose_outputs(tensors, options)
    examined = (*tensors, *outputs, *(tensor for _, tensor in named_tensors(options)))
    numbers = [n for tensor in examined for n in (*tensor.shape, *tensor.stride())]
    numbers += [tensor.storage_offset() for tensor in examined]
    map_values(options, numbers.append)
    # Sizes that depend on data have no example; then the check waits until the call runs.
    if all(example(n) is not None for n in numbers if isinstance(n, torch.SymInt)):
        describe = partial(_hooks.describe_shape, {})
        _native.validate(tensors, outputs, map_values(options, example), describe)
    return outputs


def decode_apply(tensors: Sequence[Tensor], *encoded: Any) -> tuple[Tensors, AnyOptions]:
    """Return the tensors and options that the arguments of rope_jit::apply stand for."""
    return tuple(tensors), decode(*encoded)


def decode_into(
    outputs: Sequence[Tensor], inputs: OptionalTensors, *encoded: Any
) -> tuple[Tensors, AnyOptions]:
    """Return the tensors and options that the arguments of rope_jit::apply_into stand for."""
    options, others = decode(*encoded), iter(outputs[len(inputs) :])
    options["out"] = outputs = outputs[: len(inputs)]
    tensors = [out if x is None else x for x, out in zip(inputs, outputs, strict=True)]
    for index, back in enumerate(written_back(options, count_operands(tensors, options))):
        if back:
            tensors[index] = next(others)
    if "dynamic_scale" in options:
        options["dynamic_scale"] = [
            next(others) if own else None for own in options["dynamic_scale"]
        ]
    if is_first_version(encoded[-1]) and "slots" not in options:
        # The outputs alone then asked for other heads.
        options["out_heads"] = [count_heads(out, options) for out in outputs]
    return tuple(tensors), options


def _overload(packet: Any, tensors: Tensors, options: AnyOptions) -> Any:
    grid = options.get("grid")
    on_host = isinstance(grid, Tensor) and grid.device.type == "cpu"
    return packet.host_grid if on_host and tensors[0].device.type != "cpu" else packet.default


def _resolve(value: Any) -> Any:
    return value.resolve_conj().resolve_neg() if isinstance(value, Tensor) else value


def _run(tensors: Tensors, options: AnyOptions) -> Tensors:
    if options.get("streams") is not None:
        return streams.run(_run, tensors, options)
    count = count_operands(tensors, options)
    written = destinations(tensors, options) + for_each(options, "dynamic_scale", count)
    written += [x for x, back in zip(tensors, written_back(options, count), strict=False) if back]
    if any(isinstance(out, Tensor) and out.is_neg() for out in written):
        raise ValueError("an output is a lazily negated view; pass `resolve_neg()` of it")
    return _native.run(tuple(map(_resolve, tensors)), _resolve_options(options))


def _resolve_options(options: AnyOptions) -> AnyOptions:
    table = options.get("table")
    if isinstance(table, Tensor) and table.is_conj():
        # Turning the other way saves a copy of the table.
        conjugate = not flag(options.get("conjugate"), "conjugate")
        options = {**options, "table": table.conj(), "conjugate": conjugate}
    return map_values(options, _resolve)


def _new_gradients(
    tensors: Tensors, options: AnyOptions, weight_grads: bool
) -> tuple[Tensors, OptionalTensors]:
    count = count_operands(tensors, options)
    vectors = norm_vectors(options, count)
    gradients = [x.new_empty(x.shape) if weight_grads and x is not None else None for x in vectors]
    return tuple(map(torch.empty_like, tensors)), gradients + [None] * (2 * count - len(vectors))


def _run_backward(
    grads: Tensors, tensors: Tensors, options: AnyOptions, weight_grads: bool
) -> list[Tensor]:
    of_inputs, of_weights = _new_gradients(tensors, options, weight_grads)
    _native.run_backward(tensors, options, grads, of_inputs, tuple(of_weights))
    return [*of_inputs, *(grad for grad in of_weights if grad is not None)]


def _apply_kernel(run: Runner, *arguments: Any) -> list[Tensor]:
    return list(run(*decode_apply(*arguments)))


def _fake(kernel: Callable[..., Any], first: list[Tensor], *arguments: Any) -> Any:
    """Run a fake kernel, after preparing Inductor, which may get the traced graph next."""
    if first and not first[0].is_meta:
        for function in BEFORE_INDUCTOR:
            function()
    return kernel(first, *arguments)


def _apply_into_kernel(run: Runner, *arguments: Any) -> None:
    run(*decode_into(*arguments))


def _backward_kernel(
    grads: list[Tensor], tensors: list[Tensor], weight_grads: bool, *encoded: Any
) -> list[Tensor]:
    resolved = tuple(map(_resolve, grads)), tuple(map(_resolve, tensors))
    return _run_backward(*resolved, _resolve_options(decode(*encoded)), weight_grads)


def _backward_fake(
    grads: list[Tensor], tensors: list[Tensor], weight_grads: bool, *encoded: Any
) -> list[Tensor]:
    of_inputs, of_weights = _new_gradients(tuple(tensors), decode(*encoded), weight_grads)
    return [*of_inputs, *(grad for grad in of_weights if grad is not None)]


def qualified(name: str, overload: str) -> str:
    """Return an overload's name as `Library` wants it."""
    return name if overload == "default" else f"{name}.{overload}"


def _define(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    for overload in OVERLOADS:
        tags = [torch.Tag.pt2_compliant_tag]
        if overload == "host_grid" and hasattr(torch.Tag, "cudagraph_unsafe"):
            tags.append(torch.Tag.cudagraph_unsafe)
        full_name = qualified(name, overload)
        LIBRARY.define(full_name + signature, tags=tags)
        for backend in ("CPU", "CUDA"):
            LIBRARY.impl(full_name, kernel, backend)
        # The kernels resolve lazy views themselves: PyTorch's fallback misses some lists.
        for lazy in ("Conjugate", "Negative"):
            LIBRARY.impl(full_name, torch.library.fallthrough_kernel, lazy)
        torch.library.register_fake(f"rope_jit::{full_name}", partial(_fake, fake), lib=LIBRARY)


def _define_with_variants(
    name: str, parameters: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Define an operator that returns a list, and the two that Inductor calls in its place.

    Inductor never calls an operator that has a decomposition, and its C++ wrapper mistakes a list
    of one result.
    """
    for own in (name, f"{name}_several"):
        _define(own, f"({parameters}) -> Tensor[]", kernel, fake)
    _define(
        f"{name}_single",
        f"({parameters}) -> Tensor",
        lambda *arguments: kernel(*arguments)[0],
        lambda *arguments: fake(*arguments)[0],
    )


_define_with_variants(
    "apply",
    f"Tensor[] tensors, {SCHEMA}",
    partial(_apply_kernel, _run),
    partial(_apply_kernel, check_shapes),
)
_define(
    "apply_into",
    f"(Tensor(a!)[] outputs, Tensor?[] inputs, {SCHEMA}) -> ()",
    partial(_apply_into_kernel, _run),
    partial(_apply_into_kernel, check_shapes),
)
_define_with_variants(
    "backward",
    f"Tensor[] grads, Tensor[] tensors, bool weight_grads, {SCHEMA}",
    _backward_kernel,
    _backward_fake,
)
