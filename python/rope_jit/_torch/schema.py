"""The options of `apply` as arguments of PyTorch operators.

A schema knows no unions, and each argument that it lists costs time on every call. So an operator
takes the options' tensors, ints and floats as three lists, and a constant string that says where
each belongs: `cos=c, offset=n, layout="sbhd"` has the form
"2:(('cos', 'Tensor'), ('offset', 'int'), ('layout', '=sbhd'))". Exported graphs hold these forms,
so those of version 1, which has no number, keep their meaning.
"""

import ast
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rope_jit._call.options import (
    DESTINATION,
    NAMES,
    AnyOptions,
    map_values,
    named_tensors,
    without,
)

SCHEMA = "Tensor[] operands, SymInt[] ints, float[] floats, str form"

Encoded = tuple[list[Tensor], list[int], list[float], str]
_VERSION = "2:"
_LISTS = ("Tensor", "int", "float")
_NUMBERS = (int, float, torch.SymBool, torch.SymInt, torch.SymFloat, numbers.Real)


def can_encode(options: AnyOptions) -> bool:
    """Tell whether all options have names and types that a graph can hold. Dynamo traces this."""
    values: list[Any] = []
    map_values(options, values.append)
    return all(name in NAMES for name in options) and all(
        value is None or isinstance(value, (Tensor, str, torch.dtype, *_NUMBERS))
        for value in values
    )


def encode(options: AnyOptions) -> Encoded:
    """Return the arguments of `SCHEMA` for all options but the outputs. Dynamo traces this."""
    lists: dict[str, list[Any]] = {kind: [] for kind in _LISTS}
    form = []
    for name, value in without(options, *DESTINATION).items():
        if isinstance(value, (tuple, list)):
            form.append((name, tuple([_encode_value(name, item, lists) for item in value])))
        else:
            form.append((name, _encode_value(name, value, lists)))
    return lists["Tensor"], lists["int"], lists["float"], _VERSION + str(tuple(form))


def _encode_value(name: str, value: Any, lists: dict[str, list[Any]]) -> Any:
    if value is None:
        return None
    if isinstance(value, (bool, torch.SymBool)):
        return True if value else False  # noqa: SIM210 (only a branch makes it a constant)
    if isinstance(value, str):
        return "=" + value
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, Tensor):
        kind = "Tensor"
    elif isinstance(value, (int, torch.SymInt, numbers.Integral)):
        kind = "int"
    elif isinstance(value, (float, torch.SymFloat, numbers.Real)):
        kind = "float"
    elif getattr(value, "dtype", None) == bool:  # noqa: E721 (NumPy's dtype equals the type)
        return bool(value)
    else:
        raise TypeError(f"{name} cannot be or hold a {type(value).__name__}")
    lists[kind].append(value)
    return kind


def decode(
    operands: Sequence[Tensor], ints: Sequence[int], floats: Sequence[float], form: str
) -> dict[str, Any]:
    """Undo `encode`."""
    ints, floats = ints or (), floats or ()  # AOTInductor passes None for an empty list.
    values = (*operands, *ints, *floats)
    constants, singles, sequences = _parse(form, len(operands), len(ints))
    values += constants
    options = {name: values[index] for name, index in singles}
    for name, indices in sequences:
        options[name] = [values[index] for index in indices]
    return _upgrade(options) if is_first_version(form) else options


def is_first_version(form: str) -> bool:
    """Tell whether a form has no number."""
    return form[0] == "("


def _upgrade(options: dict[str, Any]) -> dict[str, Any]:
    """Say in today's options what those of version 1 meant."""
    unused = [name for name in options if name.startswith("_")]
    if "norm" not in options:
        unused.append("norm_eps")
    if not named_tensors({"norm_weight": options.get("norm_weight")}):
        unused.append("norm_offset")
    # A width of 0 stood for the default.
    widths = map_values({"rotary_dim": options.get("rotary_dim")}, lambda width: width or None)
    return without({**options, **widths, "check_columns": False}, *unused)


@functools.lru_cache(maxsize=1024)
def _parse(
    form: str, operands: int, ints: int
) -> tuple[tuple[Any, ...], list[tuple[str, int]], list[tuple[str, list[int]]]]:
    """Return a form's constants, and each option's places in the three lists and those."""
    following = dict(zip(_LISTS, (0, operands, operands + ints), strict=True))
    constants: list[Any] = []

    def place(code: Any) -> int:
        if code in following:
            following[code] += 1
            return following[code] - 1
        if isinstance(code, str):
            code = code[1:] if code[0] == "=" else getattr(torch, code.removeprefix("torch."))
        constants.insert(0, code)
        return -len(constants)

    singles, sequences = [], []
    for name, code in ast.literal_eval(form.removeprefix(_VERSION)):
        if isinstance(code, tuple):
            sequences.append((name, [place(item) for item in code]))
        else:
            singles.append((name, place(code)))
    return tuple(constants), singles, sequences
