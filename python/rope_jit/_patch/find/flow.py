"""Reading a function with a module's real attributes, to see what it calls and where results go.

This decides only what is worth rewriting and what the report expects. The rewritten code is right
whatever was concluded here.
"""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from rope_jit._patch.find import source
from rope_jit._patch.find.findings import Frame, Use
from rope_jit._patch.find.values import (
    UNKNOWN,
    Arguments,
    Inner,
    Mark,
    Value,
    attribute,
    compare,
    either,
    is_property,
)
from rope_jit._patch.recognise.guesses import OPEN
from rope_jit._patch.run.lazy import FACTS

Scope = dict[str, Value]


@dataclass
class Visit:
    """The function being read."""

    frame: Frame
    owner: Any
    host: str  # The class to name in a report.
    private: dict[str, source.Definition]
    returned: list[Value] = field(default_factory=list)


class Flow:
    """Statements and expressions. What calls, products, cuts and writes are, a subclass says."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.visits: list[Visit] = []
        self.live = True
        self.latest: Use | None = None  # A rotation whose result nothing has needed yet.
        self.needed: set[Use] = set()
        self._assigned: set[str] = set()

    def call(self, node: ast.Call) -> Value:
        raise NotImplementedError

    def operation(self, node: ast.BinOp) -> Value:
        raise NotImplementedError

    def read(self, node: source.Definition, visit: Visit, scope: Scope) -> Value:
        """Read a function's body, and return its result."""
        self.visits.append(visit)
        self.scopes.append(scope)
        self._block(node.body)
        self.scopes.pop()
        return either(self.visits.pop().returned)

    def read_inner(self, node: source.Definition, arguments: Arguments) -> Value:
        """Read a function that sees the present variables."""
        here = self.visits[-1]
        visit = Visit(here.frame, here.owner, here.host, here.private)
        return self.read(node, visit, self.scopes[-1] | arguments.bind(node))

    def cut(self, node: ast.expr, base: ast.expr, value: Value) -> Value:
        raise NotImplementedError

    def write(self, target: Value, value: Value) -> None:
        raise NotImplementedError

    def made_real(self, value: Value) -> Value:
        """Note that something needs the real tensors of `value`."""
        uses = {use for use, _ in value.marks if use.role.kind != "cut"}

        def change(marks: frozenset[Mark]) -> list[Mark]:
            return [(use, is_real or use in uses) for use, is_real in marks]

        for scope in self.scopes if uses else ():
            scope.update({name: each.marked(change) for name, each in scope.items()})
        self.needed |= uses
        self.latest = None if self.latest in uses else self.latest
        return value.marked(change)

    def real(self, node: ast.AST) -> Value:
        return self.made_real(self.value(node))

    def value(self, node: ast.AST) -> Value:
        """Read an expression whose user can take a lazy tensor."""
        reader = getattr(self, f"_{type(node).__name__.lower()}_value", self._other_value)
        value: Value = reader(node)
        return value

    def _other_value(self, node: ast.AST) -> Value:
        for child in ast.iter_child_nodes(node):
            self.real(child)
        return UNKNOWN

    def _constant_value(self, node: ast.Constant) -> Value:
        return Value(node.value)

    def _name_value(self, node: ast.Name) -> Value:
        if node.id in self.scopes[-1]:
            return self.scopes[-1][node.id]
        try:
            return Value(source.outer_variable(self.visits[-1].frame.function, node.id))
        except KeyError:
            return UNKNOWN

    def _attribute_value(self, node: ast.Attribute) -> Value:
        base = self.value(node.value) if node.attr in FACTS else self.real(node.value)
        if is_property(base.known, node.attr):
            self.visits[-1].frame.properties.add(node)
        return self.attribute(base, node.attr)

    def attribute(self, base: Value, name: str) -> Value:
        return UNKNOWN if name in self._assigned else Value(attribute(base.known, name))

    def _subscript_value(self, node: ast.Subscript) -> Value:
        base, index = self.value(node.value), self.real(node.slice).known
        if base.items is not None and type(index) is int and abs(index) < len(base.items):
            return base.items[index]
        if type(base.known) in (dict, list, tuple) and type(index) in (int, str):
            with suppress(LookupError, TypeError):
                return Value(base.known[index])
        is_cut = any(isinstance(each, ast.Slice) for each in ast.walk(node.slice))
        return self.cut(node, node.value, base) if is_cut else base.view()

    def _tuple_value(self, node: ast.Tuple | ast.List) -> Value:
        if any(isinstance(each, ast.Starred) for each in node.elts):
            return self._other_value(node)
        return Value(items=tuple(self.value(each) for each in node.elts))

    def sequence(self, node: ast.expr) -> Value:
        """Read an expression where a list is as good as a tuple, since nothing keeps it."""
        return self._tuple_value(node) if isinstance(node, ast.List) else self.value(node)

    def _ifexp_value(self, node: ast.IfExp) -> Value:
        truth, results = self.real(node.test).truth(), []
        for taken, branch in ((True, node.body), (False, node.orelse)):
            if truth in (None, taken):
                results.append(self.value(branch))
            else:
                with self._dead():
                    self.value(branch)
        return either(results)

    def _compare_value(self, node: ast.Compare) -> Value:
        if len(node.ops) > 1:
            return self._other_value(node)
        other = node.comparators[0]
        asks_none = isinstance(node.ops[0], ast.Is | ast.IsNot) and isinstance(other, ast.Constant)
        left = self.value(node.left) if asks_none else self.real(node.left)
        return Value(compare(node.ops[0], left.known, self.real(other).known))

    def _boolop_value(self, node: ast.BoolOp) -> Value:
        values = [self.real(each) for each in node.values]
        decides = isinstance(node.op, ast.Or)
        if any(each.truth() is decides for each in values):
            return Value(decides) if values[0].truth() is not decides else values[0]
        return values[-1] if all(each.truth() is not None for each in values[:-1]) else UNKNOWN

    def _unaryop_value(self, node: ast.UnaryOp) -> Value:
        operand = self.real(node.operand)
        if isinstance(node.op, ast.Not) and operand.truth() is not None:
            return Value(not operand.known)
        negative = isinstance(node.op, ast.USub) and type(operand.known) in (int, float)
        return Value(-operand.known) if negative else UNKNOWN

    def _binop_value(self, node: ast.BinOp) -> Value:
        return self.operation(node)

    def _call_value(self, node: ast.Call) -> Value:
        return self.call(node)

    def _lambda_value(self, node: ast.Lambda) -> Value:
        self.made_real(self.read_inner(source.as_definition(node), Arguments(more_positional=True)))
        return UNKNOWN

    def _namedexpr_value(self, node: ast.NamedExpr) -> Value:
        self._store(node.target, value := self.real(node.value))
        return value

    def _listcomp_value(self, node: Any) -> Value:
        self.scopes.append(dict(self.scopes[-1]))
        for loop in node.generators:
            self.real(loop.iter)
            self._store(loop.target, UNKNOWN)
        for part in ("elt", "key", "value"):
            if hasattr(node, part):
                self.real(getattr(node, part))
        self.scopes.pop()
        return UNKNOWN

    _generatorexp_value = _setcomp_value = _dictcomp_value = _listcomp_value

    def arguments(
        self, node: ast.Call, first: Callable[[ast.expr], Value] | None = None
    ) -> Arguments:
        found = Arguments()
        for index, each in enumerate(node.args):
            if found.more_positional:
                self.real(each)
            elif not isinstance(each, ast.Starred):
                found.positional.append((first if first and not index else self.value)(each))
            elif (value := self.value(each.value)).items is not None:
                found.positional += value.items
            else:
                self.made_real(value)
                rest = value.known if isinstance(value.known, Arguments) else Arguments()
                found.positional += rest.positional
                found.more_positional = True
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if keyword.arg is not None:
                found.keywords[keyword.arg] = value
            elif isinstance(value.known, Arguments):
                found.keywords |= value.known.keywords
                found.more_keywords |= value.known.more_keywords
            else:
                found.more_keywords = True
        return found

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Read statements, and tell whether their end is reached."""
        for statement in statements:
            reader = getattr(self, f"_{type(statement).__name__.lower()}", self._other)
            if reader(statement) is False:
                with self._dead():
                    self._block(statements[statements.index(statement) + 1 :])
                return False
        return True

    @contextmanager
    def _dead(self) -> Iterator[None]:
        """Read code that the settings rule out. They may change, so its calls get roles too."""
        live, latest, self.live = self.live, self.latest, False
        scopes, self.scopes = self.scopes, [dict(scope) for scope in self.scopes]
        returned = list(self.visits[-1].returned)
        yield
        self.live, self.scopes, self.visits[-1].returned = live, scopes, returned
        self.latest = latest

    def _paths(self, blocks: list[list[ast.stmt]]) -> bool:
        start, ends = self.scopes, []
        for block in blocks:
            self.scopes = [dict(scope) for scope in start]
            if self._block(block):
                ends.append(self.scopes)
        self.scopes = [
            {name: either(s[name] for s in same if name in s) for name in set().union(*same)}
            for same in zip(*ends or [start], strict=True)
        ]
        return bool(ends)

    def _other(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Match):
            self.real(node.subject)
            self._paths([[], *(case.body for case in node.cases)])
        elif isinstance(node, ast.Expr):
            self.real(node.value)

    def _store(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scopes[-1][target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            known = value.items is not None and len(value.items) == len(target.elts)
            for index, each in enumerate(target.elts):
                self._store(each, value.items[index] if known and value.items else value.view())
        elif isinstance(target, ast.Starred):
            self.made_real(value)
            self._store(target.value, UNKNOWN)
        elif isinstance(target, ast.Attribute):
            self.made_real(value)
            self._assigned.add(target.attr)
        elif isinstance(target, ast.Subscript):
            base = self.value(target.value)
            if isinstance(base.known, Arguments):
                base.known.keywords.clear()
                base.known.more_keywords = True
            self.write(base, value)

    def _assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._store(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._store(node.target, self.value(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        self.real(node.value)
        if isinstance(node.target, ast.Name):
            self._store(node.target, self.real(node.target).view())

    def _return(self, node: ast.Return) -> bool:
        value = UNKNOWN if node.value is None else self.value(node.value)
        self.visits[-1].returned.append(value)
        return False

    def _raise(self, node: ast.Raise) -> bool:
        return False

    def _assert(self, node: ast.Assert) -> None:
        self.real(node.test)

    def _if(self, node: ast.If) -> bool:
        truth = self.real(node.test).truth()
        if truth is None:
            return self._paths([node.body, node.orelse])
        with self._dead():
            self._block(node.orelse if truth else node.body)
        return self._block(node.body if truth else node.orelse)

    def _for(self, node: ast.For | ast.While) -> None:
        self.real(node.iter if isinstance(node, ast.For) else node.test)
        # What the body assigns may come from an earlier round.
        for name in {name for each in node.body for name in source.bindings(each)}:
            self.scopes[-1][name] = Value(own_marks=self.scopes[-1].get(name, UNKNOWN).marks)
        if isinstance(node, ast.For):
            self._store(node.target, UNKNOWN)
        self._paths([node.body, []])
        self._block(node.orelse)

    _while = _for

    def _with(self, node: ast.With) -> bool:
        for item in node.items:
            self.real(item.context_expr)
            if item.optional_vars is not None:
                self._store(item.optional_vars, UNKNOWN)
        return self._block(node.body)

    def _try(self, node: ast.Try) -> bool:
        ends = self._paths([node.body + node.orelse, *(each.body for each in node.handlers)])
        return self._block(node.finalbody) and ends

    def _functiondef(self, node: ast.FunctionDef) -> None:
        private = self.visits[-1].private.get(node.name) is node
        self.scopes[-1][node.name] = Value(Inner(node)) if private else UNKNOWN
        if not private:
            self.made_real(self.read_inner(node, Arguments(more_positional=True)))

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.scopes[-1][alias.asname or name] = Value(sys.modules.get(name, OPEN))

    def _importfrom(self, node: ast.ImportFrom) -> None:
        package = self.visits[-1].frame.function.__globals__.get("__package__")
        module = OPEN
        with suppress(ImportError):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            module = sys.modules.get(name, OPEN)
        for alias in node.names:
            self.scopes[-1][alias.asname or alias.name] = Value(attribute(module, alias.name))
