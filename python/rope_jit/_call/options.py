"""The keyword options of `apply`: their types, and helpers for the dict that carries them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
OptionalTensors = list[Tensor | None]
AnyOptions = Mapping[str, Any]
_Scope = Literal["per_head", "across_heads"]
_Hadamard = bool | Literal["before"]
_Pairing = Literal[
    "half", "interleaved", "half_by_axis", "interleaved_to_half", "half_to_interleaved"
]


class Options(TypedDict, total=False):
    """See `rope_jit.apply`. None always stands for the default."""

    cos: Tensor | None
    sin: Tensor | None
    table: Tensor | None
    angles: Tensor | None
    matrices: Tensor | None
    frequencies: Tensor | None
    scale: float | None
    check_columns: bool | None
    conjugate: bool | None
    rounding: Literal["once", "stepwise"] | None

    interleaved: bool | None
    pairing: _Pairing | None
    rotary_dim: int | Sequence[int | None] | None
    rotary_offset: int | Sequence[int | None] | None
    split: Sequence[int] | None
    round_robin: bool | None

    layout: Literal["bshd", "bhsd", "sbhd", "thd"] | None
    head_dim: int | None
    fused: Sequence[int] | None
    streams: int | None
    rotate: bool | Sequence[bool] | None

    positions: Tensor | None
    offset: int | Tensor | None
    cu_seqlens: Tensor | None
    grid: Sequence[int] | Tensor | None
    origin: Sequence[float | Tensor] | None
    step: Sequence[float] | None
    token_offset: int | Sequence[int | None] | None
    context_parallel: tuple[int, int] | None
    token_range: tuple[int | None, int | None] | None

    norm: _Scope | Sequence[_Scope | None] | None
    norm_kind: Literal["rms", "layer", "l2"] | None
    norm_after: bool | None
    norm_weight: Tensor | Sequence[Tensor | None] | None
    norm_bias: Tensor | Sequence[Tensor | None] | None
    norm_eps: float | None
    norm_offset: float | None

    hadamard: _Hadamard | Sequence[_Hadamard | None] | None

    inplace: bool | None
    out: Tensor | Sequence[Tensor | None] | None
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None
    out_heads: int | Sequence[int | None] | None
    out_layout: Literal["bshd", "bhsd", "sbhd"] | None
    out_scale: float | Tensor | Sequence[float | Tensor | None] | None
    dynamic_scale: Tensor | Sequence[Tensor | None] | None
    scale_span: Literal["token", "sequence"] | None
    scale_floor: float | None
    scale_pow2: bool | None
    write_back: bool | Sequence[bool] | None
    slots: Tensor | None
    to_slots: bool | Sequence[bool] | None
    cache_layout: Literal["bshd", "bhsd", "sbhd"] | None
    page_table: Tensor | None
    page_bounds: Tensor | None
    sequence_ids: Tensor | None
    dependent_launch: bool | None


NAMES = frozenset(Options.__annotations__)
_MAY_HOLD_TENSORS = frozenset(
    name for name, kind in Options.__annotations__.items() if "Tensor" in str(kind)
)
NEW_OUTPUT = ("out_dtype", "out_heads", "out_layout")
DESTINATION = ("inplace", "out")
SCALED_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
VECTORS = ("norm_weight", "norm_bias")
# The options that a backward does not take. It gets weights and biases as saved tensors.
FORWARD_ONLY = (*DESTINATION, *NEW_OUTPUT, "out_scale", "dynamic_scale", *VECTORS)
_BY_TENSOR = ("rotary_dim", "rotary_offset", "token_offset", "hadamard")


def without(options: AnyOptions, *names: str) -> dict[str, Any]:
    """Return the options that are set, less those named."""
    return {key: value for key, value in options.items() if value is not None and key not in names}


def flag(value: Any, name: str) -> bool:
    """Return None or a number as a bool. A string such as "False", or a list, is refused."""
    if value is True or value is False:
        return value
    if value is None or isinstance(value, (int, torch.SymInt, torch.SymBool)):
        return bool(value)
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return bool(value)


def for_each(options: AnyOptions, name: str, count: int) -> list[Any]:
    """Return an option that is one value for all tensors, or one for each, as one for each."""
    value = options.get(name)
    if not isinstance(value, (tuple, list)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items, but needs {count}")
    return list(value)


def count_operands(tensors: Sequence[Tensor], options: AnyOptions) -> int:
    """Return how many tensors the engine sees: the parts of a fused one, or those given."""
    return len(tensors if options.get("fused") is None else options["fused"])


def rotated(options: AnyOptions, count: int) -> list[bool]:
    """Return for each operand whether it rotates."""
    return [own is None or flag(own, "rotate") for own in for_each(options, "rotate", count)]


def written_back(options: AnyOptions, count: int) -> list[bool]:
    """Return for each operand whether its input gets the result too."""
    if options.get("write_back") is None:
        return [False] * count
    return [flag(own, "write_back") for own in for_each(options, "write_back", count)]


def scopes(options: AnyOptions, count: int) -> list[Any]:
    """Return each operand's norm or None. A single one is meant for those that rotate."""
    norm = options.get("norm")
    if isinstance(norm, (tuple, list)):
        return for_each(options, "norm", count)
    return [norm if rotates else None for rotates in rotated(options, count)]


def hadamards(options: AnyOptions, count: int) -> list[Any]:
    """Return each operand's `hadamard`. A single one is meant for those that rotate."""
    given = options.get("hadamard")
    if isinstance(given, (tuple, list)):
        return for_each(options, "hadamard", count)
    return [given if rotates else None for rotates in rotated(options, count)]


def reversed_hadamard(given: Any) -> Any:
    """Return the `hadamard` of the call that undoes one with `given`."""
    if isinstance(given, (tuple, list)):
        return [reversed_hadamard(own) for own in given]
    if isinstance(given, str):
        return True if given == "before" else given
    return "before" if flag(given, "hadamard") else None


def norm_vectors(options: AnyOptions, count: int) -> OptionalTensors:
    """Return each operand's weight, and then, if any is given, each one's bias."""
    vectors: OptionalTensors = []
    for name in VECTORS[: 1 if options.get("norm_bias") is None else 2]:
        given = options.get(name)
        if isinstance(given, Tensor):
            vectors += [given if scope else None for scope in scopes(options, count)]
        else:
            vectors += for_each(options, name, count)
    return vectors


def are_alike(tensors: Sequence[Tensor], options: AnyOptions) -> bool:
    """Tell whether a call on only some of the tensors could take the same options."""
    if any(isinstance(options.get(name), (tuple, list)) for name in _BY_TENSOR):
        return False
    return options.get("head_dim") is not None or all(
        x.shape[-1] == tensors[0].shape[-1] for x in tensors
    )


def destinations(tensors: Tensors, options: AnyOptions) -> OptionalTensors:
    """Return for each tensor the existing one that takes its result, or None."""
    out = options.get("out")
    if flag(options.get("inplace"), "inplace"):
        if out is not None:
            raise ValueError("inplace and out exclude each other; give one of them")
        return list(tensors)
    if out is None:
        return [None] * len(tensors)
    if isinstance(out, Tensor) and len(tensors) > 1:
        raise TypeError("out must be a tuple or list, not Tensor")
    given = for_each(options, "out", len(tensors))
    for item in given:
        if not (item is None or isinstance(item, Tensor) or hasattr(item, "__dlpack__")):
            raise TypeError(f"out must be or hold tensors, not {type(item).__name__}")
    return given


def map_values(options: AnyOptions, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Convert every value, and every item of those that are sequences."""
    return {
        name: [convert(item) for item in value]
        if isinstance(value, (tuple, list))
        else convert(value)
        for name, value in options.items()
    }


def tensor_options(options: AnyOptions) -> dict[str, Any]:
    """Return the options that are set and may hold tensors."""
    return {
        k: value for k, value in options.items() if k in _MAY_HOLD_TENSORS and value is not None
    }


def named_tensors(options: AnyOptions) -> list[tuple[str, Tensor]]:
    """Return the tensors among the options, in the order in which `map_values` meets them."""
    return [
        (name, item)
        for name, value in tensor_options(options).items()
        for item in (value if isinstance(value, (tuple, list)) else (value,))
        if isinstance(item, Tensor)
    ]
