"""The frequencies of `Rope` and of the drop-ins, uploaded once to each device that needs them.

A `Rope` keeps its own as rows of bytes. Casting the module cannot change those, they survive
pickling and construction on the meta device, and a compiler takes them for constants.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rope_jit import _internals

# Never freed: a CUDA graph may read an entry at any later time.
_RESIDENT: dict[Hashable, Tensor] = {}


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
    return resident(_host_row, x.device, row)


def resident(make: Callable[..., Tensor], device: torch.device, *arguments: Hashable) -> Tensor:
    """Return `make(device, *arguments)`, which is computed once and then kept on the device."""
    key = (make, device, arguments)
    if (known := _RESIDENT.get(key)) is not None:
        return known
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # What a capture computes has no values until the graph is replayed, so it is not kept.
        return make(device, *arguments)
    # It outlives the caller's modes: it must be real, and a later call may save it for a backward.
    # A blocking upload makes the values visible to every stream.
    with _internals.outside_modes(), torch.inference_mode(False):
        return _RESIDENT.setdefault(key, make(torch.device("cpu"), *arguments).to(device))


def _host_row(device: torch.device, row: bytes) -> Tensor:
    if device.type != "cpu":
        raise RuntimeError(
            f"this Rope's frequencies are not on {device} yet, and cannot be uploaded during a "
            "CUDA graph capture; call rope.to(device) before it"
        )
    return unpacked(row, device)


class _GraphInputs:
    """Where compiled code finds resident rows, as inputs that need no upload."""


@_internals.constant_to_dynamo
def _publish(row: bytes, device: torch.device) -> str:
    """Run while Dynamo traces. Two tensors from one function would clash, so return a name."""
    tensor = resident(_host_row, device, row)
    _internals.mark_static(tensor)
    name = f"row_{id(tensor):x}"
    setattr(_GraphInputs, name, tensor)
    return name


@_internals.constant_to_dynamo
def _numbers_to_export(row: bytes) -> tuple[float, ...] | None:
    """Run while Dynamo traces. A strict export takes no tensor from a global, only constants."""
    return tuple(array("d", row)) if _internals.dynamo_is_exporting() else None
