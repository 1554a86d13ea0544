"""What is known of a variable while code is read, and not run."""

import ast
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch.nn import Module

from rope_jit._internals import members
from rope_jit._patch.callees import is_library, is_plain
from rope_jit._patch.find.findings import Use
from rope_jit._patch.recognise.guesses import OPEN

# A variable holds the result of a use; and whether something has needed its real tensor by now.
Mark = tuple[Use, bool]


@dataclass(frozen=True, eq=False)
class Value:
    known: Any = OPEN
    items: tuple["Value", ...] | None = None  # Of a tuple.
    own_marks: frozenset[Mark] = frozenset()
    is_projected: bool = False  # It is a view of a linear layer's result.

    @property
    def marks(self) -> frozenset[Mark]:
        if self.items is None:
            return self.own_marks
        return self.own_marks.union(*(item.marks for item in self.items))

    def marked(self, change: Callable[[frozenset[Mark]], Iterable[Mark]]) -> "Value":
        if not self.marks:
            return self
        items = self.items and tuple(item.marked(change) for item in self.items)
        return replace(self, items=items, own_marks=frozenset(change(self.own_marks)))

    def view(self) -> "Value":
        """Return what is known of a view of this, or of an item."""
        return Value(own_marks=self.marks, is_projected=self.is_projected)

    def truth(self) -> bool | None:
        return bool(self.known) if is_plain(self.known) else None


UNKNOWN = Value()


@dataclass(frozen=True, eq=False)
class Inner:
    """A function that is defined in the code being read."""

    node: ast.FunctionDef


@dataclass(frozen=True, eq=False)
class Super:
    cls: type
    owner: Any


@dataclass
class Arguments:
    """Those of a call. After a `*` or `**` of unknown size, there may be more."""

    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    more_positional: bool = False
    more_keywords: bool = False

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    def known(self) -> tuple[list[Any] | None, dict[str, Any]]:
        positional = None if self.more_positional else [each.known for each in self.positional]
        return positional, {key: each.known for key, each in self.keywords.items()}

    def identity(self) -> Any:
        """Return a key that is the same only for the very same known values."""
        known = [each.known for each in self.values()]
        parts = [x.identity() if isinstance(x, Arguments) else id(x) for x in known]
        return *parts, *self.keywords, self.more_positional, self.more_keywords

    def bind(self, node: ast.FunctionDef, function: Any = None) -> dict[str, Value]:
        """Return the value of each parameter. The defaults are those of `function`."""
        given = node.args
        names = [each.arg for each in (*given.posonlyargs, *given.args)]
        named = [*names, *(each.arg for each in given.kwonlyargs)]
        last = getattr(function, "__defaults__", None) or ()
        defaults = dict(zip(names[::-1], last[::-1], strict=False))
        defaults |= getattr(function, "__kwdefaults__", None) or {}
        if self.more_positional or self.more_keywords:
            defaults = {}
        bound = {name: Value(defaults.get(name, OPEN)) for name in named}
        bound |= zip(names, self.positional, strict=False)
        bound |= {key: value for key, value in self.keywords.items() if key in named}
        if given.vararg:
            rest = Arguments(self.positional[len(names) :], {}, self.more_positional)
            items = None if self.more_positional else tuple(rest.positional)
            bound[given.vararg.arg] = Value(rest, items)
        if given.kwarg:
            others = {key: Value(v.known) for key, v in self.keywords.items() if key not in named}
            bound[given.kwarg.arg] = Value(Arguments([], others, False, self.more_keywords))
        return bound


def either(values: Iterable[Value]) -> Value:
    """Return what is known of a variable that has one of these values."""
    first, *others = list(values) or [UNKNOWN]
    if all(each is first for each in others):
        return first
    same = all(_same(each.known, first.known) for each in others)
    if first.items and all(len(each.items or ()) == len(first.items) for each in others):
        columns = zip(*(each.items or () for each in (first, *others)), strict=True)
        return Value(items=tuple(map(either, columns)))
    marks = first.marks.union(*(each.marks for each in others))
    is_projected = any(each.is_projected for each in (first, *others))
    return Value(first.known if same else OPEN, None, marks, is_projected)


def _same(a: Any, b: Any) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and a == b)


def attribute(owner: Any, name: str) -> Any:
    """Return an attribute, or OPEN where getting it would run code or fail."""
    if owner is OPEN or isinstance(owner, Inner | Arguments):
        return OPEN
    if isinstance(owner, Super):
        bases = type(owner.owner).__mro__
        later = bases[bases.index(owner.cls) + 1 :] if owner.cls in bases else ()
        found = next((vars(each)[name] for each in later if name in vars(each)), OPEN)
        return MethodType(found, owner.owner) if isinstance(found, FunctionType) else OPEN
    found = inspect.getattr_static(owner, name, OPEN)
    if found is OPEN and isinstance(owner, Module):
        return next((each[name] for each in members(owner) if name in each), OPEN)
    if isinstance(owner, ModuleType) or not hasattr(type(found), "__get__"):
        return found
    if name in getattr(owner, "__dict__", ()) and not isinstance(owner, type):
        return found
    if not isinstance(found, FunctionType | staticmethod | classmethod):
        return OPEN
    return found.__get__(*((None, owner) if isinstance(owner, type) else (owner, type(owner))))


def is_property(owner: Any, name: str) -> bool:
    """Tell whether getting an attribute runs a model's code."""
    found = inspect.getattr_static(type(owner), name, None)
    return isinstance(found, property) and not is_library(found.fget)


def compare(operator: ast.cmpop, left: Any, right: Any) -> Any:
    """Return the outcome of a comparison, or OPEN."""
    if left is OPEN or right is OPEN:
        return OPEN
    if isinstance(operator, ast.Is | ast.IsNot):
        return (left is right) == isinstance(operator, ast.Is)
    if isinstance(operator, ast.Eq | ast.NotEq) and is_plain(left) and is_plain(right):
        return (left == right) == isinstance(operator, ast.Eq)
    return OPEN
