"""What to report of a model in which no call of a rotary function was found."""

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from rope_jit._patch.callees import is_library, owners, undecorated
from rope_jit._patch.find import patterns, source
from rope_jit._patch.report import Outcome

_TABLE_MAKER = re.compile(r"Rotary|Ro[Pp][Ee]")
_UNFOLLOWED = "it is not called in a way that patch can follow"
_NO_USER = "the code that rotates by its tables was not found"


def outcomes(cls: type) -> list[Outcome]:
    """Return something if a class's code mentions a rotation, or if it is named like a table."""
    seen: set[Any] = set()
    methods = [each for base in owners(cls) for each in vars(base).values()]
    found = [
        Outcome("rotation", f"{name} of {cls.__name__}", _reason(method))
        for method in methods
        for name in _mentioned(method, seen)
    ]
    is_table = not found and _TABLE_MAKER.search(cls.__name__)
    return [Outcome("rotation", cls.__name__, _NO_USER)] if is_table else found


def _reason(method: Any) -> str:
    function = undecorated(method)
    node = source.definition(function) if isinstance(function, FunctionType) else None
    return f"its caller is not rewritten, since {node}" if isinstance(node, str) else _UNFOLLOWED


def _mentioned(value: Any, seen: set[Any]) -> Iterator[str]:
    """Yield the name of a function that looks like a rotation, or of such among its globals."""
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        value = value.forward
    function = undecorated(value.__func__ if isinstance(value, staticmethod) else value)
    if not isinstance(function, FunctionType) or is_library(function) or function in seen:
        return
    seen.add(function)
    names = [name for name in source.names(function.__code__) if name in function.__globals__]
    node = source.definition(function)
    if not isinstance(node, str) and patterns.shows_rotation(node):
        yield function.__name__
    elif named := [name for name in names if patterns.named_like_rotation(name)]:
        yield from named
    else:
        for name in names:
            yield from _mentioned(function.__globals__[name], seen)
