"""What a call will run, and whose code that is."""

import functools
import sys
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module

# The instance attribute that makes a module a patched one.
RECORD = "_rope_jit_record"
# The attribute of our subclass that is the class it was made from.
BASE = "_rope_jit_base"

_LIBRARIES = frozenset({"torch", "einops", "numpy", "rope_jit", *sys.stdlib_module_names})
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, type(...)})


def is_plain(value: Any) -> bool:
    """Tell whether this is an immutable value such as a number, or a tuple of them."""
    if type(value) is tuple or type(value) is torch.Size:
        return all(map(is_plain, value))
    return type(value) in _PLAIN or isinstance(value, torch.SymInt)


def class_forward(module: Module) -> Any:
    """Return the forward of a module's class, as it is without our subclass."""
    cls: Any = type(module)
    forward = cls.forward
    if RECORD in module.__dict__ and forward is getattr(cls, "_rope_jit_forward", None):
        return cls._rope_jit_base.forward
    return forward


def resolve(callee: Any) -> tuple[Any, Any]:
    """Return the function behind a callable, and the object that it is bound to or None."""
    cls: Any = type(callee)
    if isinstance(callee, Module) and cls.__call__ is Module.__call__:
        return class_forward(callee), callee
    if isinstance(callee, MethodType):
        return callee.__func__, callee.__self__
    if isinstance(callee, (FunctionType, BuiltinFunctionType, functools.partial)):
        return callee, None
    call = cls.__call__ if callable(callee) else None
    return (call, callee) if isinstance(call, FunctionType) else (callee, None)


def package(value: Any) -> str:
    """Return the top-level package that defines a function, a class or a module."""
    if isinstance(value, FunctionType):  # `__module__` may be copied from what it wraps.
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, type(sys)) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def is_library(value: Any) -> bool:
    """Tell whether this is part of Python or of a tensor library, and so not of a model."""
    return package(value) in _LIBRARIES


def owners(cls: type) -> list[type]:
    """Return the class and the bases that have a forward, as far as they are a model's own."""
    bases = [base for base in cls.__mro__ if base is cls or "forward" in vars(base)]
    return [base for base in bases if not is_library(base)]


def undecorated(function: Any) -> Any:
    """Look through PyTorch's own decorators, such as autocast."""
    while is_library(function) and isinstance(getattr(function, "__wrapped__", None), FunctionType):
        function = function.__wrapped__
    return function
