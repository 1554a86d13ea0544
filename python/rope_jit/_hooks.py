"""What the extension needs from PyTorch. It links no PyTorch library, and calls these by name."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

import _rope_jit_command
from rope_jit import _internals
from rope_jit._call import shapes

# Address, dtype, shape, strides, and the index of the GPU or -1.
Description = tuple[int, str, Sequence[int], Sequence[int], int]

INTERCEPTORS = _internals.INTERCEPTORS
DUAL_LEVEL = _internals.DUAL_LEVEL
MODULE_HOOKS = _internals.MODULE_HOOKS
increment_version = _internals.increment_version
get_num_threads = torch.get_num_threads
new_output = shapes.new_output


def exchange_api() -> object:
    """Return the capsule through which tensors are read quickly, from PyTorch 2.10 on."""
    return getattr(Tensor, "__dlpack_c_exchange_api__", None)


def quick_allocator() -> tuple[object, object]:
    """Return the allocator of compiled code, which skips the dispatcher, or None.

    The allocator uses the current GPU. With several GPUs, the second result returns that GPU.
    """
    # Unlike `torch.cuda.is_available`, counting does not initialise CUDA, so a fork still works.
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
