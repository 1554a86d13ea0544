"""Arrays of other DLPack libraries, such as NumPy and CuPy, viewed as tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rope_jit import _native
from rope_jit._call.options import (
    AnyOptions,
    Tensors,
    flag,
    map_values,
    tensor_options,
    without,
)


def as_tensors(tensors: Tensors, options: AnyOptions) -> tuple[Tensors, AnyOptions]:
    """Return the call with a tensor in the place of each array."""
    holders = tensor_options(options)
    values: list[Any] = list(tensors)
    map_values(holders, values.append)
    if not any(map(_is_array, values)):
        return tensors, without(options)
    recorded = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )

    def convert(value: Any, name: str, written: bool) -> Any:
        if not _is_array(value):
            return value
        tensor = from_dlpack(_Inspected(value, name, written))
        # Autograd would not notice a change to the array before the backward reads it.
        return tensor.clone() if recorded and not written else tensor

    in_place = flag(options.get("inplace"), "inplace")
    converted = without(options)
    for name, value in holders.items():
        converted |= map_values({name: value}, partial(convert, name=name, written=name == "out"))
    return tuple(convert(x, f"tensors[{i}]", in_place) for i, x in enumerate(tensors)), converted


def _is_array(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__dlpack__")


class _Inspected:
    """Exports an array, but refuses negative strides, and a write to read-only memory.

    PyTorch would abort the process on either.
    """

    def __init__(self, array: Any, name: str, written: bool) -> None:
        self._array, self._name, self._written = array, name, written

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        try:
            capsule = self._array.__dlpack__(**request)
        except BufferError as error:
            raise ValueError(f"{self._name} cannot be viewed as a tensor: {error}") from error
        strides, read_only = _native.inspect_capsule(capsule)
        for dim, stride in enumerate(strides):
            if stride < 0:
                raise ValueError(
                    f"{self._name} has the negative stride {stride} in dimension {dim}, which no "
                    "tensor can have; pass a copy"
                )
        if read_only and self._written:
            raise ValueError(f"{self._name} is read-only; pass a copy, or take a new output")
        return capsule
