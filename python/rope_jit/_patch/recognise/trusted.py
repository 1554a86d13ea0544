"""Code that a proof does not look into: PyTorch's and Python's own, and a few rows of others'."""

import builtins
import contextlib
import functools
import itertools
import math
import operator
import sys
import typing
from collections.abc import Callable
from importlib import metadata
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from rope_jit._internals import has_hooks
from rope_jit._patch.callees import package
from rope_jit._patch.expressions import NotShownError

_BUILTINS = """abs all any bool complex dict divmod enumerate filter float frozenset int iter len
    list map max min next pow range reversed round set slice sorted str sum tuple zip"""
_PURE = (
    *[getattr(builtins, name) for name in _BUILTINS.split()],
    *(functools.reduce, functools.partial, typing.cast, contextlib.nullcontext),
    *(Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo),
    *(torch.no_grad, torch.enable_grad, torch.tensor, torch.as_tensor, torch.is_tensor),
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
)
_PURE_MODULES = {each.__name__ for each in (math, operator.add.__self__, itertools)}  # type: ignore[attr-defined]
_OPERATOR_MODULES = {
    functional.__name__,
    torch.functional.__name__,
    "einops.einops",
    "einops.packing",
}


def is_pure(value: Any) -> bool:
    """Tell whether this is a library's, and does nothing but compute or run PyTorch's operators."""
    if any(value is each for each in _PURE) or isinstance(value, torch.memory_format):
        return True
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__") in _OPERATOR_MODULES
    if isinstance(value, BuiltinFunctionType) and package(value) == "torch":
        return not value.__name__.startswith("_") and hasattr(torch.ops.aten, value.__name__)
    if isinstance(value, type | BuiltinFunctionType):
        is_autocast = isinstance(value, type) and issubclass(value, torch.autocast)
        return value.__module__ in _PURE_MODULES or (is_autocast and package(value) == "torch")
    return isinstance(value, type(torch.ops.aten.mul) | type(torch.ops.aten.mul.Tensor))


def by_matrices(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Multiply each pair of adjacent channels by its 2 x 2 matrix."""
    pairs = x.unflatten(-1, (-1, 1, 2))
    turned: Tensor = freqs_cis[..., 0] * pairs[..., 0] + freqs_cis[..., 1] * pairs[..., 1]
    return turned.flatten(-2).to(x.dtype)


def both_by_matrices(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `by_matrices` does, to q and to k."""
    return by_matrices(xq, freqs_cis), by_matrices(xk, freqs_cis)


def liger_rotation(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Any = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, ...]:
    """Rotate the halves of each head's first channels, by the first half of the tables' columns."""
    pairs = (min(cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim) // 2
    if cos.dim() not in (2, 3) or unsqueeze_dim != 1 or cos.shape[-2] != q.shape[2]:
        raise NotShownError(
            "Liger's kernel is trusted only with a row of the tables for each token"
        )
    cos, sin, results = cos[..., None, :pairs], sin[..., None, :pairs], []
    for x in (q.transpose(1, 2), k.transpose(1, 2)):
        u, v, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        turned = torch.cat([u * cos - v * sin, v * cos + u * sin, rest], -1)
        results.append(turned.to(x.dtype).transpose(1, 2))
    return tuple(results)


def liger_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, *_: Any
) -> Tensor:
    """An RMSNorm with a contiguous result. Its backward reads the input and the weight."""
    y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    return (
        (y if weight is None else y * (weight + offset if offset else weight))
        .to(x.dtype)
        .contiguous()
    )


class Row(NamedTuple):
    """A function of another library. Without a formula it only reports a setting, and is called."""

    module: str
    name: str
    formula: Callable[..., Any] | None = None
    distribution: str = ""  # If only some of its releases are trusted.
    releases: tuple[str, ...] = ()


_LIGER = "liger-kernel", ("0.8.5", "0.8.6", "0.8.7")
ROWS = (
    Row("torch", "get_default_dtype"),
    *[Row("torch.compiler", name) for name in ("is_compiling", "is_dynamo_compiling")],
    *[Row("torch.jit", name) for name in ("is_scripting", "is_tracing")],
    *[Row("torch.distributed", name) for name in ("is_available", "is_initialized")],
    *[Row("torch.distributed", name) for name in ("get_rank", "get_world_size")],
    Row("xfuser.core.distributed", "get_sequence_parallel_rank"),
    Row("xfuser.core.distributed", "get_sequence_parallel_world_size"),
    Row("comfy_kitchen", "apply_rope", both_by_matrices),
    Row("comfy_kitchen", "apply_rope1", by_matrices),
    Row("liger_kernel.transformers.rope", "liger_rotary_pos_emb", liger_rotation, *_LIGER),
    Row("liger_kernel.ops", "LigerRMSNormFunction", liger_norm, *_LIGER),
)


def is_autograd_apply(callee: Any) -> bool:
    """Tell whether this is PyTorch's `apply` of an `autograd.Function`, in Python or built in."""
    cls = callee.__self__ if isinstance(callee, MethodType | BuiltinFunctionType) else None
    if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
        return False
    return bool(callee == vars(torch.autograd.Function)["apply"].__get__(None, cls))


def row_of(callee: Any) -> Row | None:
    """Return the row of a function, or of the `apply` of an `autograd.Function`."""
    if is_autograd_apply(callee):
        callee = callee.__self__
    if not isinstance(callee, FunctionType | BuiltinFunctionType | type):
        return None
    for row in ROWS:
        found = row.module in sys.modules and vars(sys.modules[row.module]).get(row.name) is callee
        if found and package(callee) == row.module.partition(".")[0]:
            return row
    return None


@functools.cache
def distrust(row: Row) -> str:
    """Return why the installed release of a row's library is not trusted, if it is not."""
    if not row.releases or (release := metadata.version(row.distribution)) in row.releases:
        return ""
    return (
        f"{row.distribution} {release} is not among the releases that were checked, {row.releases}"
    )


def hub_function(forward: Any) -> FunctionType | None:
    """Return the function of which the package `kernels` has made a module with this forward."""
    is_theirs = isinstance(forward, FunctionType) and package(forward) == "kernels"
    names = forward.__code__.co_freevars if is_theirs else ()
    return forward.__closure__[names.index("func")].cell_contents if "func" in names else None


def hub_is_idle(module: Module, active: Any) -> bool:
    """Tell whether such a module runs its function, and no model's copy has a kernel or a hook."""
    copies = None if active is None else active.get()
    found = None if copies is None else copies.get(id(module))
    return found is None or (found[1] is type(module).forward and not has_hooks(found[0]))


def is_accelerate_forward(function: Any) -> bool:
    """Tell whether this is the forward that accelerate gives a module with one of its hooks."""
    is_theirs = isinstance(function, FunctionType) and package(function) == "accelerate"
    return is_theirs and function.__qualname__ == "add_hook_to_module.<locals>.new_forward"


def placing_forward(module: Any, *given: Any, **named: Any) -> Any:
    """What that forward does, if the hook would only move tensors to where they are already."""
    hook, hooks = module._hf_hook, sys.modules["accelerate.hooks"]
    if not hook.is_exactly(hooks.AlignDevicesHook) or hook.offload or hook.no_grad:
        raise NotShownError("it has a hook of accelerate's that does more than place tensors")
    device, tensors = hook.execution_device, [*given, *named.values()]
    if device is not None and not all(x.device == torch.device(device) for x in tensors):
        raise NotShownError("a hook of accelerate's moves its input")
    return module._old_forward(*given, **named)
