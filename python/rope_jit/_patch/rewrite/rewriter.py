"""Rewriting a function so that the calls with a role go through sites.

A site may return a `Lazy`. Whatever variable it could reach is materialised at each use that is not
listed here. So none gets out of the function, but to a site or to the rewritten code that called
it. Whatever could write to a tensor tells the scope first.
"""

import ast
import copy
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from rope_jit._patch.find import patterns, source
from rope_jit._patch.find.findings import Frame, Role, SiteRole, StepRole
from rope_jit._patch.rewrite import variables
from rope_jit._patch.run import sites
from rope_jit._patch.run.lazy import FACTS, STEPS, like, materialise

SCOPE = "_rope_jit_scope"
_READING = frozenset(name for name in dir(Tensor) if not name.endswith("_")) - {"backward", "numpy"}


class _Index:
    def __getitem__(self, index: Any) -> Any:
        return index


def _call_with_real(scope: Any, callee: Any, /, *given: Any, **named: Any) -> Any:
    """Materialise the arguments once all are made, so that q and k can share their launch."""
    given, named = materialise(given), {key: materialise(each) for key, each in named.items()}
    return scope.call(callee, *given, **named)


_HELPERS = {"materialise": materialise, "like": like, "Tensor": Tensor, "index": _Index()}
_HELPERS |= {"step": sites.step, "inherited": sites.inherited, "call": _call_with_real}


def rewrite(
    frame: Frame, site_for: Callable[[Role], Any], is_entry: bool
) -> tuple[FunctionType, str]:
    """Return the frame's function with a further keyword for the scope, and its source."""
    assert frame.node is not None
    copies: dict[int, Any] = {}
    node = copy.deepcopy(frame.node, copies)
    rewriter = _Rewriter(node, frame, copies, site_for, frame.is_crossed and not is_entry)
    first = 0
    while is_entry and first < len(node.body) - 1 and not rewriter.has_role(node.body[first]):
        first += 1  # Nothing is lazy yet.
    if not rewriter.is_crossed:
        rewriter.note_skipped_rotation(node.body)
    node.body = (
        node.body[:first] + rewriter.prologue(node.body[0]) + rewriter.block(node.body[first:])
    )
    node.args.kwonlyargs.append(ast.arg(SCOPE))
    node.args.kw_defaults.append(None)
    function = source.build(node, frame.function, rewriter.names)
    function.__defaults__ = frame.function.__defaults__
    function.__kwdefaults__ = frame.function.__kwdefaults__
    return function, ast.unparse(node)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _method(owner: ast.expr, name: str, *given: ast.expr) -> Any:
    return ast.Call(ast.Attribute(owner, name, ast.Load()), list(given), [])


def _assign(name: str, value: ast.expr, like: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), like)


class _Rewriter(ast.NodeTransformer):
    """`visit` returns an expression for a real value, `loose` one that may be lazy."""

    def __init__(
        self,
        node: source.Definition,
        frame: Frame,
        copies: dict[int, Any],
        site_for: Callable[[Role], Any],
        is_crossed: bool,
    ) -> None:
        self.top, self.copies, self.site_for, self.is_crossed = node, copies, site_for, is_crossed
        kept = frame.kept().items()
        self.roles = {copies[id(key)]: role for key, role in kept if role.kind != "cut"}
        self.cuts = {copies[id(key[1])] for key, role in kept if role.kind == "cut"}
        self.resolved = {copies.get(id(each)) for each in frame.resolved}
        self.properties = {copies.get(id(each)) for each in frame.properties}
        self.escaping, self.shared = variables.escaping(node), variables.shared(node)
        self.private = {
            k: f for k, f in source.private_functions(node).items() if f not in self.escaping
        }
        self.last_uses, self.tried = variables.last_uses(node), variables.tried(node)
        self.names: dict[str, Any] = {}
        self.skipped: ast.stmt | None = None
        self.inside: list[Any] = [node]  # The functions around what is being rewritten.
        # The `with`s around it, with their functions.
        self.contexts: list[tuple[ast.AST, str]] = []

        # The variables that may hold a lazy tensor.
        self.tainted: set[str] = set()
        for function in (*self.private.values(), *[node] * self.is_crossed):
            self.tainted.update(source.parameter_names(function))
        assignments: list[Any] = [each for each in ast.walk(node) if self._targets(each)]
        for _ in assignments:
            for each in assignments:
                if self._carries(each.value):
                    self.tainted.update(*map(patterns.names, self._targets(each)))

    def has_role(self, statement: ast.stmt) -> bool:
        nodes = set(ast.walk(statement))
        return not nodes.isdisjoint({*self.roles, *self.cuts, *self.private.values()})

    def note_skipped_rotation(self, body: list[ast.stmt]) -> None:
        """Where the last rotation has a condition, tell the scope when that does not hold."""
        sites = {node for node, role in self.roles.items() if not isinstance(role, StepRole)}
        last = next((each for each in body[::-1] if not sites.isdisjoint(ast.walk(each))), None)
        if isinstance(last, ast.If) and not last.orelse and self.tainted:
            last.orelse = [ast.copy_location(ast.Pass(), last)]
            self.skipped = last.orelse[0]

    def visit_Pass(self, node: ast.Pass) -> ast.AST:
        told = ast.copy_location(ast.Expr(self._scope("expect_no_rotation")), node)
        return told if node is self.skipped else node

    def prologue(self, like: ast.stmt) -> list[ast.stmt]:
        """Return statements that make real those parameters which other code can see."""
        names = [
            each
            for each in source.parameter_names(self.inside[-1])
            if each in self.tainted & self.shared
        ]
        return [_assign(each, self._helper("materialise", _load(each)), like) for each in names]

    def _named(self, name: str, value: Any) -> ast.Name:
        self.names[f"_rope_jit_{name}"] = value
        return _load(f"_rope_jit_{name}")

    def _helper(self, name: str, *given: ast.expr) -> ast.Call:
        return ast.Call(self._named(name, _HELPERS[name]), list(given), [])

    @property
    def _has_escaped(self) -> bool:
        return any(each in self.escaping for each in self.inside)

    def _scope(self, method: str = "", *given: ast.expr) -> ast.expr:
        scope: ast.expr = _method(_load(SCOPE), "fork") if self._has_escaped else _load(SCOPE)
        return _method(scope, method, *given) if method else scope

    def _tell(self, method: str, value: ast.expr, *more: ast.expr) -> ast.expr:
        """An escaping function is called behind a barrier, and so needs none of its own."""
        if self._has_escaped:
            return value
        told, last = self._scope(method, value, *more), value
        while isinstance(last, ast.Attribute):
            last = last.value
        if not isinstance(last, ast.Name):
            return told
        # Most often nothing is lazy, and a call costs more than this test.
        pending = ast.Attribute(_load(SCOPE), "pending", ast.Load())
        return ast.IfExp(pending, told, copy.deepcopy(value))

    def _targets(self, node: ast.AST) -> list[ast.expr]:
        """Return what an assignment writes to, if that is only variables of this function."""
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            return []
        targets: list[ast.expr] = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [part for target in targets for part in ast.walk(target)]
        plain = all(isinstance(p, ast.Name | ast.Tuple | ast.List | ast.Store) for p in parts)
        return (
            targets if plain and not any(patterns.names(t) & self.shared for t in targets) else []
        )

    def _carries(self, node: ast.AST) -> bool:
        if node in self.cuts and not self._has_escaped:
            return True
        if node in self.roles:
            role = self.roles[node]
            return (
                role.is_lazy
                if isinstance(role, SiteRole)
                else not isinstance(role, Frame) or role.is_crossed
            )
        if isinstance(node, ast.Name):
            return node.id in self.tainted and isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return node.func.attr in STEPS and self._carries(node.func.value)
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and node.func.id in self.private
        if isinstance(node, ast.IfExp):
            return self._carries(node.body) or self._carries(node.orelse)
        if isinstance(node, ast.Subscript | ast.Tuple) and isinstance(node.ctx, ast.Load):
            parts = node.elts if isinstance(node, ast.Tuple) else [node.value]
            return any(map(self._carries, parts))
        return False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and self._carries(node):
            real: ast.expr = self._helper("materialise", self.loose(node, False))
            # Most often a variable is a tensor by now, and a call costs more than this test.
            if isinstance(node, ast.Name):
                kind = ast.Attribute(_load(node.id), "__class__", ast.Load())
                test = ast.Compare(kind, [ast.Is()], [self._named("Tensor", Tensor)])
                real = ast.IfExp(test, _load(node.id), real)
            return ast.copy_location(real, node)
        if node in self.roles:
            return self._site_call(node)
        self.inside += [node] * (is_scope := node in self.escaping or node in self.private.values())
        found = super().visit(node)
        if node in self.private.values():
            found.body[:0] = self.prologue(found)
        del self.inside[len(self.inside) - is_scope :]
        return found

    def loose(self, node: Any, may_move: bool = True) -> Any:
        if node in self.cuts and not self._has_escaped:
            self.cuts.remove(node)
            values = self._named(f"cuts{len(self.names)}", {})
            return self._scope("cut", values, self.loose(node, may_move))
        if not self._carries(node):
            return self.visit(node)
        if node in self.roles:
            return self._site_call(node)
        if isinstance(node, ast.Name):
            return self._moved(node) if may_move else node
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_result = isinstance(node.func.value, ast.Call)
            receiver = self.loose(node.func.value, may_move)
            node.func.value = receiver if is_result else self._tell("reading", receiver)
            self._visit_arguments(node)
        elif isinstance(node, ast.Call):
            named = source.parameter_names(self.private[patterns.called_name(node)])
            node.args, node.keywords = self._loose_arguments(node.args, node.keywords, named)
        elif isinstance(node, ast.IfExp):
            node.test = self.visit(node.test)
            node.body, node.orelse = (
                self.loose(node.body, may_move),
                self.loose(node.orelse, may_move),
            )
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = self.loose(node.value, may_move), self.visit(node.slice)
        elif isinstance(node, ast.Tuple):
            node.elts = [self.loose(each, may_move) for each in node.elts]
        return node

    def _moved(self, node: ast.Name) -> ast.expr:
        """At its last use a variable lets go, or a barrier would have to copy its tensor."""
        if node not in self.last_uses:
            return node
        cleared = ast.NamedExpr(ast.Name(node.id, ast.Store()), ast.Constant(None))
        return ast.Subscript(ast.Tuple([node, cleared], ast.Load()), ast.Constant(0), ast.Load())

    def _visit_arguments(self, node: ast.Call) -> None:
        if patterns.is_cast(node) and self._carries(node.args[0]):
            node.args = [self._helper("like", node.args[0])]
        else:
            node.args = [self.visit(each) for each in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]

    def _loose_arguments(
        self, given: list[ast.expr], keywords: list[ast.keyword], named: Any = None
    ) -> tuple[list[ast.expr], list[ast.keyword]]:
        """Only keywords that are `named` may be lazy, since the others land in a dict."""
        positional = [
            ast.Starred(self.loose(each.value), ast.Load())
            if isinstance(each, ast.Starred)
            else self.loose(each)
            for each in given
        ]
        for each in keywords:
            takes = each.arg is not None and (named is None or each.arg in named)
            each.value = (self.loose if takes else self.visit)(each.value)
        return positional, keywords

    def _site_call(self, node: Any) -> ast.expr:
        role = self.roles[node]
        if isinstance(role, StepRole):
            call: ast.expr = self._step_call(node, role)
        elif isinstance(role, Frame):
            site = self._named(f"helper{len(self.names)}", self.site_for(role))
            callee = _method(site, "choose", self._scope(), self._callee(node.func))
            if role.is_crossed and role.node is not None:
                given = self._loose_arguments(
                    node.args, node.keywords, source.parameter_names(role.node)
                )
            else:
                given = [*map(self.visit, node.args)], [*map(self.visit, node.keywords)]
            call = ast.Call(callee, given[0], [*given[1], ast.keyword(SCOPE, self._scope())])
        else:
            assert isinstance(role, SiteRole)
            site = self._named(f"{role.kind}{len(self.names)}", self.site_for(role))
            function, arguments, keywords = self._parts(node, role)
            x = arguments[0] if arguments else None
            arguments, keywords = self._loose_arguments(arguments, keywords)
            if isinstance(x, ast.Name) and arguments[0] is x and role.is_lazy:
                arguments[0] = self._moved(x)
            call = _method(site, "call", self._scope(), function, *arguments)
            call.keywords = keywords
        at_once = self._has_escaped or node in self.tried
        return ast.copy_location(self._helper("materialise", call) if at_once else call, node)

    def _callee(self, node: Any) -> Any:
        owner: Any = getattr(node, "value", None)
        is_super = isinstance(owner, ast.Call) and ast.unparse(owner.func) == "super"
        if not (is_super and isinstance(node, ast.Attribute) and self.inside[-1] is self.top):
            return self.visit(node)
        given = owner.args or [_load("__class__"), _load(source.parameter_names(self.top)[0])]
        return self._helper("inherited", owner.func, *given, ast.Constant(node.attr))

    def _parts(
        self, node: Any, role: SiteRole
    ) -> tuple[ast.expr, list[ast.expr], list[ast.keyword]]:
        """Return the callee, arguments and keywords for the site of a call or an expression."""
        if role.lifted is None:
            return self._callee(node.func), node.args, node.keywords
        callee = self._named(f"function{len(self.names)}", role.lifted.function)
        free = [ast.keyword(name, _load(name)) for name in role.lifted.free]
        if isinstance(node, ast.Call):
            return callee, node.args, node.keywords + free
        return (
            callee,
            [self.copies.get(id(each)) or copy.copy(each) for each in role.lifted.arguments],
            free,
        )

    def _step_call(self, node: ast.Call, role: StepRole) -> ast.Call:
        callee, first = self.visit(node.func), node.args[0]
        if isinstance(first, ast.List) and role.name == "cat":
            first.elts = [self.loose(each) for each in first.elts]
        given = [first if isinstance(first, ast.List) and role.name == "cat" else self.loose(first)]
        given += map(self.visit, node.args[1:])
        if role.name == "cat":
            call: Any = self._scope("cat", callee, *given)
        else:
            function = self._named(f"function{len(self.names)}", role.function)
            call = self._helper(
                "step", self._scope(), ast.Constant(role.name), function, callee, *given
            )
        call.keywords = [self.visit(each) for each in node.keywords]
        return call  # type: ignore[no-any-return]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name, keywords = patterns.called_name(node), {each.arg for each in node.keywords}
        values = [*node.args, *[each.value for each in node.keywords]]
        if sum(self._carries(each) and not isinstance(each, ast.Name) for each in values) > 1:
            call = self._helper("call", self._scope(), self.visit(node.func))
            given, call.keywords = self._loose_arguments(node.args, node.keywords)
            call.args += given
            return ast.copy_location(call, node)
        is_fact = isinstance(node.func, ast.Attribute) and name in FACTS
        is_result = isinstance(getattr(node.func, "value", None), ast.Call)
        node.func = self.visit(node.func)
        self._visit_arguments(node)
        if isinstance(node.func, ast.Attribute) and name in _READING and node not in self.resolved:
            # A call's result is a tensor, or else there has just been a barrier.
            if not (is_fact or is_result):
                node.func.value = self._tell("reading", node.func.value)
        elif keywords & {None, "out"}:
            node.func = self._tell("before", node.func, ast.Constant(True))
        elif name != "super":
            node.func = self._tell("before", node.func)
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for each in statements:
            found = self.visit(each)
            done += found if isinstance(found, list) else [found]
        return done

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        name, node.value = node.target.id, self.visit(node.value)
        return [_assign(name, self._tell("writing", self.visit(_load(name))), node), node]

    def visit_Assign(self, node: Any) -> ast.AST:
        target, *others = node.targets if isinstance(node, ast.Assign) else [None]
        if (
            isinstance(target, ast.Subscript)
            and not others
            and self._carries(node.value)
            and self._carries(target.value)
        ):
            index = ast.Subscript(
                self._named("index", _HELPERS["index"]), self.visit(target.slice), ast.Load()
            )
            call = self._scope(
                "store", self.loose(node.value), self.loose(target.value, False), index
            )
            return ast.copy_location(ast.Expr(call), node)
        if not self._targets(node) or self._has_escaped:
            return self.generic_visit(node)
        node.value = self.loose(node.value)
        return node  # type: ignore[no-any-return]

    visit_AnnAssign = visit_Assign

    def visit_With(self, node: ast.With) -> Any:
        if self._has_escaped:
            return self.generic_visit(node)
        item, *others = node.items
        name = f"_rope_jit_context{len(self.contexts)}"
        start = _assign(name, self.visit(item.context_expr), node)
        entering, leaving = (
            ast.copy_location(ast.Expr(self._scope("crossing", _load(name), *more)), node)
            for more in ((ast.Constant(None), ast.Constant(True)), ())
        )
        self.contexts.append((self.inside[-1], name))
        body = self.block(
            [ast.copy_location(ast.With(others, node.body), node)] if others else node.body
        )
        self.contexts.pop()
        node.items, node.body = [ast.withitem(_load(name), item.optional_vars)], [*body, leaving]
        return [start, entering, node]

    def visit_For(self, node: ast.For) -> Any:
        """An iterator may do anything at each turn."""
        is_plain = isinstance(node.iter, ast.Tuple | ast.List) or ast.unparse(node.iter).startswith(
            "range("
        )
        self.generic_visit(node)
        if not (is_plain or self._has_escaped):
            node.iter = self._scope("iterating", node.iter)
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        function = self.inside[-1]
        is_loose = self.is_crossed if function is self.top else function in self.private.values()
        node.value = (self.loose if is_loose else self.visit)(node.value or ast.Constant(None))
        for name in [name for owner, name in reversed(self.contexts) if owner is function]:
            node.value = self._scope("crossing", _load(name), node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_read = isinstance(node.ctx, ast.Load)
        node.value = (
            self.loose(node.value, False)
            if is_read and node.attr in FACTS
            else self.visit(node.value)
        )
        if not is_read or node in self.properties:
            node.value = self._tell("writing", node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = (
            node.value if isinstance(node.ctx, ast.Load) else self._tell("writing", node.value)
        )
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        identity = len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot)
        if not (identity and isinstance(node.comparators[0], ast.Constant)):
            return self.generic_visit(node)
        node.left = self.loose(node.left, False)
        return node
