"""What the extension asks of Python. It links no PyTorch library, and finds these by name."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

import _rope_jit_command
from rope_jit import _internals
from rope_jit._options import AnyOptions

# Address, dtype, shape, strides, and the index of the GPU or -1.
Description = tuple[int, str, Sequence[int], Sequence[int], int]

INTERCEPTORS = _internals.INTERCEPTORS
DUAL_LEVEL = _internals.DUAL_LEVEL
increment_version = _internals.increment_version
get_num_threads = torch.get_num_threads


def exchange_api() -> object:
    """Return the capsule through which tensors are read quickly, from PyTorch 2.10 on."""
    return getattr(Tensor, "__dlpack_c_exchange_api__", None)


def quick_allocator() -> tuple[object, object]:
    """Return the allocator of compiled code, which skips the dispatcher, or None.

    It uses the current GPU, so with several GPUs this also returns a function that tells which.
    """
    # Unlike `torch.cuda.is_available`, counting leaves the process free to fork.
    count = torch.cuda.device_count()
    allocator = _internals.cuda_allocator() if count > 0 else None
    return allocator, _internals.current_gpu if count > 1 else None


def describe(tensor: Tensor) -> Description | None:
    """Read a tensor without the exchange API. Unlike `__dlpack__`, this touches no stream."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return None
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # Sparse tensors and wrappers have no storage of their own.
        return None
    return address, str(tensor.dtype), tensor.shape, strides, tensor.get_device()


def describe_shape(storages: dict[int, object], tensor: Tensor) -> Description:
    """Read a tensor that may have no memory. The meta device stands for a GPU.

    `storages` starts empty, and is the same for all tensors of a call.
    """
    device = -1 if tensor.device.type == "cpu" else tensor.device.index or 0
    shape = [_internals.example(n) for n in tensor.shape]
    strides = [_internals.example(n) for n in tensor.stride()]
    return _address(storages, tensor), str(tensor.dtype), shape, strides, device


def _address(storages: dict[int, object], tensor: Tensor) -> int:
    """Return the real address, or a made-up one at which tensors overlap as they would."""
    try:
        storage: object = tensor.untyped_storage()
        if type(tensor) in (Tensor, torch.nn.Parameter) and (real := describe(tensor)):
            return real[0]
    except RuntimeError:  # A wrapper of torch.func hides its storage.
        storage = tensor
    storages.setdefault(id(storage), storage)
    # Above all real memory, and further apart than the engine lets a tensor reach.
    start = (1 + list(storages).index(id(storage))) << 57
    return start + int(_internals.example(tensor.storage_offset())) * tensor.element_size()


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
    dtype = x.dtype if dtype is None else dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def dimension_names(x: Tensor, layout: str | None, head_dim: int | None) -> str:
    """Return a letter for each dimension of `x`, such as "bshd", "thd", "bshhd" or "th"."""
    layout = layout or "bshd"
    rank = x.dim() + (head_dim is not None)
    if rank not in (3, 4, 5) or layout not in ("bshd", "bhsd", "sbhd", "thd"):
        raise ValueError(f"a tensor {list(x.shape)} does not fit the layout {layout!r}")
    names = "thd" if rank == 3 else layout.replace("h", "h" * (rank - 3))
    return names[: x.dim()]


def count_heads(x: Tensor, options: AnyOptions) -> int:
    """Return how many heads the engine sees in a tensor of this call."""
    names = dimension_names(x, options.get("layout"), options.get("head_dim"))
    size = math.prod(n for n, name in zip(x.shape, names, strict=True) if name == "h")
    return size if options.get("head_dim") is None else size // options["head_dim"]
