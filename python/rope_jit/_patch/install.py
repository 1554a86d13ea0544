"""Making one module's methods enter their sites, and undoing that.

The module gets a record, and a subclass whose methods look for one. Without the record they run the
class's own code, so an undo holds even where a library has kept the subclass or a bound method.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from rope_jit._patch.callees import BASE, RECORD
from rope_jit._patch.report import Patch, Progress, Status
from rope_jit._patch.run.lazy import materialise
from rope_jit._patch.run.prover import CHANGED, Prover
from rope_jit._patch.run.scope import Scope
from rope_jit._patch.run.sites import Helper, Site
from rope_jit._torch.inductor import is_left_to_compiler

# The entry for a forward that is bound to the instance.
BOUND = "<bound>"

_OWN = "_rope_jit_own"
_COPYING = ("__deepcopy__", "__reduce__", "__reduce_ex__")


@dataclass(eq=False)
class Record:
    """What makes a module a patched one."""

    entries: dict[str, Helper | Site]  # For each method.
    bound: Any  # The function of `BOUND`.
    purity: Prover
    status: Status
    report: Patch | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Record":
        own = self.status
        progress = memo.setdefault(id(own.progress), Progress(own.progress.exact))
        status = Status(progress, own.expected, own.untouched, own.sources)
        return Record(self.entries, self.bound, self.purity, status, None)


def forward_slots(module: Module) -> Iterator[tuple[Any, str, Any]]:
    """Yield each object, attribute and function where the module's forward is kept bound.

    Accelerate's and diffusers' hooks take the place of `forward`, and keep what they found there.
    """
    hooks = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for holder in (module, *hooks):
        for name in ("forward", "_old_forward", "original_forward"):
            method = vars(holder).get(name)
            if isinstance(method, MethodType) and method.__self__ is module:
                yield holder, name, own_function(method.__func__)


def own_function(function: Any) -> Any:
    """Return the model's function for one of our entries."""
    entry, own = getattr(function, _OWN, (None, None))
    return own if entry is function else function


def base_class(module: Module) -> Any:
    """Return the module's class, or the one that ours was made from."""
    return vars(type(module)).get(BASE, type(module))


def bypass(module: Module) -> str | None:
    """Return why a call of the module may not get to our entry."""
    held = [getattr(holder, name).__func__ for holder, name, _ in forward_slots(module)]
    if "forward" in vars(module) and all(own_function(each) is each for each in held):
        return "something else has replaced the module's forward"
    return None


def _never_calls_another_forward(method: Any) -> bool:
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType) or own_function(function) is not function:
        return False
    mentions = any("forward" in name for name in function.__code__.co_names)
    return not (
        mentions
        or function.__closure__
        or (function.__defaults__ and any(map(callable, function.__defaults__)))
    )


def _entry(name: str, base: Any, function: Any) -> FunctionType:
    """Return a method that stands for `function`, or with a `base` for its method `name`."""

    def entry(self: Module, /, *arguments: Any, **keywords: Any) -> Any:
        own = function if base is None else getattr(base, name)
        traced = is_dynamo_compiling()
        if traced and is_left_to_compiler((*arguments, *keywords.values())):
            return own(self, *arguments, **keywords)
        record = self.__dict__.get(RECORD)
        if record is None or name not in record.entries:
            return own(self, *arguments, **keywords)
        site, scope = record.entries[name], Scope(record.status, record.purity, traced)
        if type(site) is Site:
            result = materialise(
                site.call(scope, functools.partial(own, self), *arguments, **keywords)
            )
        elif site.is_for(own):
            result = site.rewritten(self, *arguments, **keywords, _rope_jit_scope=scope)
        else:
            site.leave(scope, CHANGED)
            result = own(self, *arguments, **keywords)
        if not traced:
            record.status.progress.has_run = True
            if scope.ran:
                record.status.ran[name] = scope.ran
        return result

    # Dynamo counts recompilations by code object.
    entry.__code__ = entry.__code__.replace(co_name=getattr(function, "__name__", name))
    functools.update_wrapper(entry, function)
    setattr(entry, _OWN, (entry, function))
    return entry  # type: ignore[return-value]


@functools.cache
def _subclass(cls: Any, methods: tuple[tuple[str, Any], ...]) -> Any:
    class Unannounced:
        """As the first base, it hides our subclass from the class's own `__init_subclass__`."""

        def __init_subclass__(cls, **keywords: Any) -> None:
            if BASE not in vars(cls):
                super().__init_subclass__(**keywords)

    def unpatched(self: Module) -> Any:
        plain = object.__new__(cls)
        vars(plain).update({key: value for key, value in vars(self).items() if key != RECORD})
        return plain

    def reduce(self: Module, protocol: int) -> Any:
        """A pickle names only the original class, so it loads anywhere."""
        if base_class(self) is not cls:  # Another library has made a subclass of ours.
            return cls.__reduce_ex__(self, protocol)
        make, *rest = unpatched(self).__reduce_ex__(protocol)
        # Pickle insists that `__newobj__` is given the class of the object.
        return cls.__new__ if getattr(make, "__name__", "") == "__newobj__" else make, *rest

    def deep_copy(self: Module, memo: dict[int, Any]) -> Module:
        """A copy stays patched."""
        copied: Any = object.__new__(type(self))
        memo[id(self)] = copied
        copied.__setstate__(copy.deepcopy(unpatched(self).__getstate__(), memo))
        if RECORD in vars(self):
            vars(copied)[RECORD] = copy.deepcopy(vars(self)[RECORD], memo)
        return copied  # type: ignore[no-any-return]

    def set_attribute(self: Module, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        if name == "forward" and RECORD in vars(self) and _never_calls_another_forward(value):
            vars(self)[RECORD].status.warn_replaced(f"The forward of a {cls.__name__}")

    # Another library's subclass may have kept one of ours among its bases.
    base = getattr(cls, BASE, cls)
    entries = {
        name: _entry(name, cls if own_function(each) is each else base, own_function(each))
        for name, each in methods
    }
    # Libraries look classes up by name, such as to decide which modules not to split.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    marks = {BASE: cls, "_rope_jit_forward": entries.get("forward")}
    copying: dict[str, Any] = {"__reduce_ex__": reduce, "__setattr__": set_attribute}
    if all(getattr(cls, name, None) is getattr(Module, name, None) for name in _COPYING):
        copying["__deepcopy__"] = deep_copy
    return type(cls)(cls.__name__, (Unannounced, cls), {**entries, **names, **marks, **copying})


def install(module: Module, record: Record) -> None:
    """Patch the module."""
    before = base_class(module)
    methods = tuple((name, getattr(before, name)) for name in record.entries if name != BOUND)
    patched = module.__class__ = _subclass(before, methods)
    vars(module)[RECORD] = record
    for holder, name, function in list(forward_slots(module)):
        if function is record.bound and BOUND in record.entries:
            vars(holder)[name] = MethodType(_entry(BOUND, None, function), module)
        elif function is own_function(before.forward):
            vars(holder)[name] = MethodType(patched.forward, module)


def undo(module: Module) -> None:
    """Give the module its own code back."""
    if vars(module).pop(RECORD, None) is not None:
        for holder, name, function in list(forward_slots(module)):
            vars(holder)[name] = MethodType(function, module)
        module.__class__ = base_class(module)
