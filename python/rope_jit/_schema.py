"""The options of `apply` as arguments of PyTorch operators, whose schemas know no unions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rope_jit._options import (
    NAMES,
    AnyOptions,
    count_operands,
    for_each,
    norm_weights,
    rotated,
    without,
)

_FLAGS = ("conjugate", "interleaved", "round_robin")
_ARGUMENTS = {
    "Tensor": (
        *("cos", "sin", "table", "angles", "matrices", "frequencies", "positions", "cu_seqlens"),
        *("slots", "offset_tensor", "grid_tensor", "start_frames"),
    ),
    "bool": _FLAGS,
    "bool[]": ("rotate", "to_slots"),
    "SymInt": ("rotary_dim", "rotary_offset", "head_dim", "offset", "token_offset"),
    "SymInt[]": (
        *("split", "fused", "grid", "origin", "context_parallel", "token_range", "out_heads"),
    ),
    "float": ("scale", "norm_eps", "norm_offset"),
    "float[]": ("out_scale",),
    "str": ("layout", "norm", "out_layout"),
    "str[]": ("out_dtype",),
}

# What every operator's schema ends with. The dispatcher leaves out keywords that are None.
SCHEMA = "Tensor?[] norm_weight, Tensor?[] scale_tensors, *, " + ", ".join(
    f"{kind}? {name}=None" for kind, names in _ARGUMENTS.items() for name in names
)

_SAME_HEADS = -(2**62)
_NO_END = 2**63 - 1

OptionalTensors = list[Tensor | None]


def encode(
    tensors: Sequence[Tensor], options: AnyOptions
) -> tuple[OptionalTensors, OptionalTensors, dict[str, Any]]:
    """Return the two lists and the keywords of `SCHEMA`. Dynamo traces this."""
    for name in options:
        if name not in NAMES:
            raise TypeError(f"apply() has no option '{name}'; it has {', '.join(NAMES)}")
    count = count_operands(tensors, options)
    keywords = without(options, "inplace", "out", "norm_weight")
    for name in _FLAGS:
        if name in keywords:
            keywords[name] = bool(keywords[name])
    _encode_positions(keywords)
    if "rotate" in keywords:
        keywords["rotate"] = rotated(options, count)
    if "to_slots" in keywords:
        flags = for_each(options, "to_slots", count)
        keywords["to_slots"] = [flag is None or bool(flag) for flag in flags]
    if "out_heads" in keywords:
        heads = for_each(options, "out_heads", len(tensors))
        keywords["out_heads"] = [_SAME_HEADS if n is None else n for n in heads]
    if "out_dtype" in keywords:
        dtypes = for_each(options, "out_dtype", len(tensors))
        keywords["out_dtype"] = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    scale_tensors = []
    if "out_scale" in keywords:
        scales = for_each(options, "out_scale", count)
        scale_tensors = [scale if isinstance(scale, Tensor) else None for scale in scales]
        keywords["out_scale"] = [1.0 if s is None or isinstance(s, Tensor) else s for s in scales]
    weights = [] if options.get("norm_weight") is None else norm_weights(options, count)
    return weights, scale_tensors, keywords


def _encode_positions(keywords: dict[str, Any]) -> None:
    for name in ("offset", "grid"):
        if isinstance(keywords.get(name), Tensor):
            keywords[name + "_tensor"] = keywords.pop(name)
    if keywords.get("origin") and isinstance(keywords["origin"][0], Tensor):
        keywords["start_frames"] = keywords["origin"][0]
        keywords["origin"] = [0, *keywords["origin"][1:]]
    if "token_range" in keywords:
        begin, end = keywords["token_range"]
        keywords["token_range"] = [0 if begin is None else begin, _NO_END if end is None else end]


def decode(
    norm_weight: OptionalTensors, scale_tensors: OptionalTensors, keywords: AnyOptions
) -> dict[str, Any]:
    """Undo `encode`."""
    options = without(keywords)
    if norm_weight:
        options["norm_weight"] = norm_weight
    if scale_tensors:
        scales = zip(options["out_scale"], scale_tensors, strict=True)
        options["out_scale"] = [number if tensor is None else tensor for number, tensor in scales]
    if "offset_tensor" in options:
        options["offset"] = options.pop("offset_tensor")
    if "grid_tensor" in options:
        options["grid"] = options.pop("grid_tensor")
    if "start_frames" in options:
        options["origin"] = [options.pop("start_frames"), *options["origin"][1:]]
    if "out_heads" in options:
        options["out_heads"] = [
            None if isinstance(n, int) and n == _SAME_HEADS else n for n in options["out_heads"]
        ]
    if "out_dtype" in options:
        options["out_dtype"] = [
            None if name == "None" else getattr(torch, name) for name in options["out_dtype"]
        ]
    return options
