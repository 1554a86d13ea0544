"""Joint streams: tensors that lie end to end in their outputs, each from a token of its own on."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rope_jit._call.options import NEW_OUTPUT, AnyOptions, Tensors, flag, for_each, without
from rope_jit._call.shapes import dimension_names, new_output

_EXCLUDED = (
    "out",
    "out_heads",
    "fused",
    "slots",
    "context_parallel",
    "dynamic_scale",
    "write_back",
)


def count_outputs(tensors: Sequence[Tensor], options: AnyOptions) -> int:
    """Return how many tensors a stream has."""
    streams = options.get("streams")
    if streams is None:
        return len(tensors)
    if isinstance(streams, bool) or not isinstance(streams, (int, Integral, torch.SymInt)):
        raise TypeError(f"streams must be an int, not {type(streams).__name__}")
    if streams < 1 or not tensors or len(tensors) % int(streams):
        raise ValueError(f"streams is {streams}, which does not divide the {len(tensors)} tensors")
    return len(tensors) // int(streams)


def token_dim(x: Tensor, options: AnyOptions) -> int:
    """Return the dimension of `x` along which streams are joined."""
    names = dimension_names(x, options.get("layout"), options.get("head_dim"))
    return names.replace("t", "s").index("s")


def spans(tensors: Sequence[Tensor], options: AnyOptions) -> list[tuple[int, int]]:
    """Return each tensor's first token in its output, and its length."""
    count = count_outputs(tensors, options)
    found: list[tuple[int, int]] = []
    for index, x in enumerate(tensors):
        start = 0 if index < count else sum(found[index - count])
        found.append((start, x.shape[token_dim(x, options)]))
    return found


def parts(wholes: Sequence[Tensor], cuts: list[tuple[int, int]], options: AnyOptions) -> Tensors:
    """Return for each span its part of a joined tensor."""
    owners = list(wholes) * (len(cuts) // len(wholes))
    return tuple(
        [x.narrow(token_dim(x, options), *cut) for x, cut in zip(owners, cuts, strict=True)]
    )


def separate(cuts: list[tuple[int, int]], options: AnyOptions) -> dict[str, Any]:
    """Return the options for the same call with an output for each tensor."""
    first = options.get("token_offset")
    if isinstance(first, (tuple, list)):
        raise ValueError("streams place their own tokens, so token_offset takes one number")
    offsets = [start if first is None else first + start for start, _ in cuts]
    return {**without(options, "streams"), "token_offset": offsets}


def run(runner: Callable[..., Tensors], tensors: Tensors, options: AnyOptions) -> Tensors:
    """Allocate the joined outputs, and have `runner` write their parts."""
    for name in _EXCLUDED + ("inplace",) * flag(options.get("inplace"), "inplace"):
        if options.get(name) is not None:
            raise ValueError(f"streams and {name} exclude each other; give one of them")
    count, cuts = count_outputs(tensors, options), spans(tensors, options)
    wholes = []
    for index, dtype in enumerate(for_each(options, "out_dtype", count)):
        first, dim = tensors[index], token_dim(tensors[index], options)
        shape = [*first.shape[:dim], sum(cuts[index - count]), *first.shape[dim + 1 :]]
        for x in tensors[index + count :: count]:
            if [*x.shape[:dim], shape[dim], *x.shape[dim + 1 :]] != shape:
                raise ValueError(
                    f"streams join tensors that differ only in their tokens, but one is "
                    f"{list(first.shape)} and the next {list(x.shape)}"
                )
            if dtype is None and x.dtype != first.dtype:
                raise TypeError(f"streams join {first.dtype} and {x.dtype}; give an out_dtype")
        layout = options.get("layout") or "bshd"
        order = options.get("out_layout") or layout
        model = first.new_empty(()).expand(shape)
        wholes.append(new_output(model, dtype, None, layout, order, options.get("head_dim")))
    local = separate(cuts, without(options, *NEW_OUTPUT))
    if isinstance(local.get("out_scale"), (tuple, list)):
        local["out_scale"] = for_each(options, "out_scale", count) * (len(tensors) // count)
    runner(tensors, {**local, "out": parts(wholes, cuts, options)})
    return tuple(wholes)
