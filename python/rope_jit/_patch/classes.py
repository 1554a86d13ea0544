"""Finding the rotary functions that a class calls, and a subclass that calls others instead.

Models call these functions through module globals, so assigning to one would change every instance
and stay invisible to code that has already been compiled. A subclass whose methods are the same
code with another global name changes only the instances that get it.
"""

import copy
import dis
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

Function = Callable[..., Any]

_ROTARY_NAME = re.compile(r"apply.*(rotary|rope)|(rotary|rope).*apply")
_MARK = "_rope_jit_patched"


@dataclass(frozen=True)
class Use:
    """A method's call of a rotary function, which is None if the method defines it itself."""

    method: str
    name: str
    function: Function | None = None
    namespace: dict[str, Any] = field(default_factory=dict, compare=False)


def is_patched(cls: type) -> bool:
    """Tell whether rope-jit made this class."""
    return hasattr(cls, _MARK)


def rotary_uses(cls: type) -> Iterator[Use]:
    """Yield the rotary functions that the methods of `cls` call."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    for method, member in members.items():
        if isinstance(member, FunctionType) and (body := _body(member)):
            yield from _uses_in(method, body)


@functools.cache
def with_replacements(cls: type, replacements: tuple[tuple[Use, Function], ...]) -> type:
    """Return a subclass of `cls` that calls each replacement in the place of its use."""
    methods: dict[str, Any] = {}
    for use, replacement in replacements:
        alias = f"_rope_jit_{id(replacement):x}"
        use.namespace[alias] = replacement
        method = methods.get(use.method, getattr(cls, use.method))
        methods[use.method] = _calling(method, use.name, alias)

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        # Copies stay patched. A pickle names only the original class, so it loads anywhere.
        return object.__new__, (cls,), _state(self)

    def deep_copy(self: object, memo: dict[int, Any]) -> object:
        twin: object = object.__new__(type(self))
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(_state(self), memo))
        return twin

    # Libraries look classes up by name, such as to decide which modules not to split.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, _MARK: True}
    copying = {"__reduce_ex__": reduce, "__deepcopy__": deep_copy}
    return type(cls)(cls.__name__, (cls,), {**methods, **names, **copying})


def _state(instance: Any) -> Any:
    return (instance.__getstate__() if hasattr(instance, "__getstate__") else None) or vars(
        instance
    )


def _wrapped_cell(function: FunctionType) -> CellType | None:
    """Return the cell in which a decorator's wrapper holds the function that it wraps."""
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(inner, FunctionType):
        return None
    return next((cell for cell in function.__closure__ or () if cell == CellType(inner)), None)


def _body(function: FunctionType) -> FunctionType:
    while (cell := _wrapped_cell(function)) is not None:
        function = cell.cell_contents
    return function


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _uses_in(method: str, body: FunctionType) -> Iterator[Use]:
    codes = list(_nested(body.__code__))
    for local in codes[1:]:
        if _ROTARY_NAME.search(local.co_name):
            yield Use(method, local.co_name)
    for name in sorted({n for code in codes for n in code.co_names if _ROTARY_NAME.search(n)}):
        sources = [source for code in codes for source in _sources(code, name, body.__globals__)]
        namespace = sources[0] if sources else None
        if namespace is not None and all(source is namespace for source in sources):
            function = namespace.get(name)
            if callable(function) and not inspect.isclass(function):
                yield Use(method, name, function, namespace)


def _sources(code: CodeType, name: str, scope: dict[str, Any]) -> Iterator[dict[str, Any] | None]:
    """Yield the namespace behind each mention of `name`, or None where it is an attribute."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    imported = ""
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            imported = "." * steps[index - 2].argval + step.argval
        elif step.opcode in dis.hasname and step.argval == name:
            if step.opname == "IMPORT_FROM":
                yield _imported_namespace(imported, scope.get("__package__"))
            else:
                yield scope if step.opname == "LOAD_GLOBAL" else None


def _imported_namespace(module: str, package: str | None) -> dict[str, Any] | None:
    try:
        return vars(importlib.import_module(module, package))
    except ImportError:  # A branch for an optional library.
        return None


def _renamed(code: CodeType, name: str, alias: str) -> CodeType:
    return code.replace(
        co_names=tuple(alias if each == name else each for each in code.co_names),
        co_consts=tuple(
            _renamed(each, name, alias) if isinstance(each, CodeType) else each
            for each in code.co_consts
        ),
    )


def _calling(function: FunctionType, name: str, alias: str) -> FunctionType:
    """Return a copy of `function`, and of its decorators, that says `alias` for `name`."""
    code, closure, attributes = function.__code__, function.__closure__, dict(vars(function))
    if (cell := _wrapped_cell(function)) is None:
        code = _renamed(code, name, alias)
    else:
        inner = attributes["__wrapped__"] = _calling(cell.cell_contents, name, alias)
        closure = tuple(CellType(inner) if each is cell else each for each in closure or ())
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    functools.update_wrapper(twin, function)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__dict__ = attributes
    return twin
