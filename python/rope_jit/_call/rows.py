"""Rows of fp64 constants, kept as bytes and uploaded once to each device that needs them.

No cast of a module reaches bytes, they survive pickling and meta construction, and a compiler
takes them for constants.
"""

import functools
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rope_jit import _internals


def packed(numbers: Sequence[float]) -> bytes:
    """Return the numbers as a row."""
    return array("d", numbers).tobytes()


def unpacked(row: bytes, device: torch.device | str) -> Tensor:
    """Return a new tensor that holds the row."""
    return torch.tensor(array("d", row).tolist(), dtype=torch.float64, device=device)


def row_for(x: Tensor, row: bytes) -> Tensor:
    """Return `row` as an fp64 tensor on the device of `x`."""
    if is_dynamo_compiling():
        if (numbers := _numbers_to_export(row)) is not None:
            return torch.tensor(numbers, dtype=torch.float64, device=x.device)
        return getattr(_GraphInputs, _publish(row, x.device))  # type: ignore[no-any-return]
    if type(x) is not Tensor and _internals.is_fake(x):
        return unpacked(row, x.device)
    return _resident(row, x.device)


@functools.cache  # Never freed: a CUDA graph may read it after its Rope is gone.
def _resident(row: bytes, device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"this Rope's frequencies are not on {device} yet, and cannot be uploaded during a "
            "CUDA graph capture; call rope.to(device) before it"
        )
    # It outlives the caller's modes: it must be real, and a later call may save it for a backward.
    with _internals.outside_modes(), torch.inference_mode(False):
        return unpacked(row, device)


class _GraphInputs:
    """Where compiled code finds resident rows, as inputs that need no upload."""


@_internals.constant_to_dynamo
def _publish(row: bytes, device: torch.device) -> str:
    """Run while Dynamo traces. Two tensors from one function would clash, so return a name."""
    tensor = _resident(row, device)
    _internals.mark_static(tensor)
    name = f"row_{id(tensor):x}"
    setattr(_GraphInputs, name, tensor)
    return name


@_internals.constant_to_dynamo
def _numbers_to_export(row: bytes) -> tuple[float, ...] | None:
    """Run while Dynamo traces. A strict export takes no tensor from a global, only constants."""
    return tuple(array("d", row)) if _internals.dynamo_is_exporting() else None
