"""What the extension asks of Python. It links no PyTorch library, and finds these by name."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import _rope_jit_command

# Address, dtype, shape, strides, and the index of the GPU or -1.
Description = tuple[int, str, Sequence[int], Sequence[int], int]

# Each returns a true value while something wants to see operators as they are called.
INTERCEPTORS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)


def exchange_api() -> object:
    """Return the capsule through which tensors are read quickly, from PyTorch 2.10 on."""
    return getattr(Tensor, "__dlpack_c_exchange_api__", None)


def quick_allocator() -> tuple[object, object]:
    """Return the allocator of compiled code, which skips the dispatcher, or None.

    It uses the current GPU, so with several GPUs this also returns a function that tells which.
    """
    guards = getattr(torch._C._dynamo, "guards", None)
    # Unlike `torch.cuda.is_available`, counting leaves the process free to fork.
    count = torch.cuda.device_count()
    allocator = getattr(guards, "_empty_strided_cuda", None) if count > 0 else None
    return allocator, torch._C._cuda_getDevice if count > 1 else None


def describe(tensor: Tensor) -> Description | None:
    """Read a tensor without the exchange API. Unlike `__dlpack__`, this touches no stream."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return None
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # Sparse tensors and wrappers have no storage of their own.
        return None
    return address, str(tensor.dtype), tensor.shape, strides, tensor.get_device()


def example(value: Any) -> Any:
    """Return what a symbolic int was when tracing began, None if unknown, and add no guard."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def describe_shape(tensor: Tensor) -> Description:
    """Read a tensor that may have no memory. The meta device stands for a GPU."""
    device = -1 if tensor.device.type == "cpu" else tensor.device.index or 0
    shape, strides = [example(n) for n in tensor.shape], [example(n) for n in tensor.stride()]
    return 0, str(tensor.dtype), shape, strides, device


def current_stream(device: int) -> int:
    """Return the handle of PyTorch's current stream, without the exchange API."""
    return int(torch.cuda.current_stream(device).cuda_stream)


def nvrtc_directories() -> list[bytes]:
    """Return where to look for the NVRTC that PyTorch brought."""
    return [os.fsencode(path) for path in _rope_jit_command.nvrtc_directories()]


def new_workspace(like: Tensor, size: int) -> Tensor:
    """Allocate the scratch memory of a backward."""
    return like.new_empty(size, dtype=torch.float32)


def new_output(
    x: Tensor,
    dtype: torch.dtype | None,
    heads: int | None,
    layout: str | None,
    out_layout: str | None,
    head_dim: int | None,
) -> Tensor:
    """Allocate the output for `x`, by the options `out_dtype`, `out_heads` and `out_layout`."""
    if heads is None and out_layout is None:
        return torch.empty_like(x, dtype=dtype)
    layout = layout or "bshd"
    dims = dimension_names(x, layout, head_dim)
    shape = list(x.shape)
    if heads is not None:
        if heads < 0:
            raise ValueError(f"out_heads is {heads}, but cannot be negative")
        first = dims.index("h")
        shape[first : first + dims.count("h")] = [heads * (head_dim or 1)]
        dims = dims.replace("hh", "h")
    if out_layout is None or out_layout == layout:
        return x.new_empty(shape, dtype=dtype)
    if out_layout not in ("bshd", "bhsd", "sbhd") or "t" in dims:
        raise ValueError(
            f"out_layout is {out_layout!r} for a tensor {list(x.shape)}; use 'bshd', 'bhsd' or "
            "'sbhd', and a tensor with a batch"
        )
    order = [dim for letter in out_layout for dim, name in enumerate(dims) if name == letter]
    return torch.empty_permuted(shape, order, dtype=dtype or x.dtype, device=x.device)


def dimension_names(x: Tensor, layout: str | None, head_dim: int | None) -> str:
    """Return a letter for each dimension of `x`, such as "bshd", "thd", "bshhd" or "th"."""
    layout = layout or "bshd"
    rank = x.dim() + (head_dim is not None)
    if rank not in (3, 4, 5) or layout not in ("bshd", "bhsd", "sbhd", "thd"):
        raise ValueError(f"a tensor {list(x.shape)} does not fit the layout {layout!r}")
    names = "thd" if rank == 3 else layout.replace("h", "h" * (rank - 3))
    return names[: x.dim()]
