"""Going through a model's modules: what to patch in each, and what to expect of it."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from rope_jit._patch import install
from rope_jit._patch.callees import RECORD, is_library, owners, undecorated
from rope_jit._patch.find import source, unreached
from rope_jit._patch.find.findings import Frame, Role, SiteRole
from rope_jit._patch.find.roles import Catalogue, Reader
from rope_jit._patch.install import BOUND, Record
from rope_jit._patch.recognise import trusted
from rope_jit._patch.recognise.guesses import Guesser
from rope_jit._patch.recognise.proof import ANYTHING, ROTATION, Question
from rope_jit._patch.report import Entry, Outcome, Patch, Place, Progress, Status
from rope_jit._patch.rewrite import variables
from rope_jit._patch.rewrite.rewriter import rewrite
from rope_jit._patch.run.prover import Prover
from rope_jit._patch.run.sites import Helper, Site


@dataclass
class _Plan:
    """What was found in one module."""

    status: Status
    roles: dict[str, Role] = field(default_factory=dict)  # Of the methods that get an entry.
    rotates: bool = False
    unused: list[Outcome] = field(default_factory=list)  # Rotations that its settings rule out.


class Planner:
    """Patches the modules of one model."""

    def __init__(self, report: Patch, exact: bool) -> None:
        self._report, self._progress = report, Progress(exact)
        self._catalogue = Catalogue(Guesser(exact))
        self._purity = Prover(Question(ANYTHING), self._progress, Place(ANYTHING, "", 0, 0), [])
        self._peers: dict[tuple[Question, Any], list[Prover]] = {}
        self._helpers: dict[Any, tuple[Helper, list[str]]] = {}
        self._rotating: dict[int, bool] = {}  # By its parent's code, for each child that it calls.
        self._absorbed: set[int] = set()  # Children whose code runs as part of their parent's.
        self._followed: set[tuple[Any, int]] = set()
        self._without_sites: set[tuple[type, str]] = set()

    def patch(self, modules: Iterable[tuple[str, Module]]) -> None:
        """Patch the modules, which come parents first."""
        plans = [(name, module, self._try_plan(module)) for name, module in modules]
        rotates = any(plan.rotates for *_, plan in plans)
        is_silent = not (rotates and any(p.status.expected for *_, p in plans))
        is_silent = is_silent and not any(plan.status.untouched for *_, plan in plans)
        has_unused = any(plan.unused for *_, plan in plans)
        for name, module, plan in plans:
            old: Record | None = vars(module).get(RECORD)
            if old is not None and not (old.status.is_outdated or install.bypass(module)):
                plan.status, old.report = old.status, self._report
            elif plan.roles and rotates:
                self._install(module, plan)
            else:
                install.undo(module)
                plan.status.expected = {}
            if is_silent and not plan.status.untouched:
                plan.status.untouched = (
                    plan.unused if has_unused else unreached.outcomes(type(module))
                )
            if plan.status.sources or plan.status.untouched:
                self._report._entries[name] = Entry(weakref.ref(module), plan.status)

    def _install(self, module: Module, plan: _Plan) -> None:
        install.undo(module)
        entries = {}
        for method, role in plan.roles.items():
            entries[method] = self._site(role, plan.status.sources, is_entry=True)
        plan.status.sources = [*dict.fromkeys(plan.status.sources)] or ["# Its method is one site."]
        install.install(
            module, Record(entries, _bound_forward(module), self._purity, plan.status, self._report)
        )

    def _site(self, role: Role, sources: list[str], is_entry: bool = False) -> Any:
        """Return the site of a call. Modules with the same findings share their rewritten code."""
        if isinstance(role, SiteRole):
            code = getattr(role.function, "__code__", None) if role.refusal is None else None
            question = Question(role.kind, self._progress.exact)
            waits = role.kind == ROTATION or role.norm_side is None
            return Site(
                question,
                self._progress,
                role.place,
                self._peers.setdefault((question, code), []),
                is_lazy=role.is_lazy,
                waits=waits,
                expected=code,
            )
        assert isinstance(role, Frame)
        if (key := (_key(role), is_entry)) not in self._helpers:
            inner: list[str] = []
            function, text = rewrite(role, lambda each: self._site(each, inner), is_entry)
            places = [each.place for each in role.sites() if each.is_live]
            self._helpers[key] = Helper(role.function, function, places), [text, *inner]
        sources += self._helpers[key][1]
        return self._helpers[key][0]

    def _try_plan(self, module: Module) -> _Plan:
        plan = _Plan(Status(self._progress))
        try:
            self._plan(module, plan)
        except Exception as error:  # One module's unforeseen code must not cost the others' speed.
            plan = _Plan(Status(self._progress))
            plan.status.untouched = [
                Outcome(ROTATION, type(module).__name__, f"its code could not be read ({error!r})")
            ]
        return plan

    def _plan(self, module: Module, plan: _Plan) -> None:
        cls, bound, status = install.base_class(module), _bound_forward(module), plan.status
        if trusted.hub_function(cls.forward) is not None or id(module) in self._absorbed:
            return
        for method, function in self._methods(module, bound):
            top = self._read(MethodType(function, module), module)
            if sites := top.sites():
                plan.roles[method] = top.roles[None]
                plan.rotates |= any(each.kind == ROTATION for each in sites)
            elif method not in ("forward", BOUND):
                self._without_sites.add((cls, method))
                continue
            if method == "forward" and bound is not None:
                continue
            is_used = self._rotating.get(id(module), True) or method != "forward"
            status.untouched += [Outcome(ROTATION, *each) for each in top.left.items() if is_used]
            for each in sites:
                if each.is_live and (found := each.expected(is_used)):
                    status.expected[each.place] = found
            codes = [*(each.place.code for each in top.sites(ROTATION)), *top.left]
            plan.unused += [
                Outcome(ROTATION, each, "it is not expected to be called") for each in codes
            ]
        if plan.roles and (reason := _cannot_have_subclass(module, cls)):
            status.untouched += [Outcome(*each[:2], reason) for each in status.expected.values()]
            plan.roles = {}

    def _read(self, method: MethodType, module: Module) -> Frame:
        reader = Reader(self._catalogue)
        top = reader.start(method, module)
        kept = [*top.descendants()]
        self._absorbed |= {id(child) for child, role in reader.absorbed if role in kept}
        for child, rotates in reader.children.items():
            self._rotating[child] = self._rotating.get(child, False) or rotates
        self._followed |= reader.followed
        return top

    def _methods(self, module: Module, bound: Any) -> Iterator[tuple[str, Any]]:
        """Yield the forward, and then the methods that it was not seen to call."""
        cls = install.base_class(module)
        if bound is not None:
            yield BOUND, bound
        yield "forward", install.own_function(cls.forward)
        for name, function in _own_methods(cls):
            if (
                name != "forward"
                and (name == "__call__" or not name.startswith("__"))
                and (function, id(module)) not in self._followed
                and (cls, name) not in self._without_sites
            ):
                yield name, function


def _own_methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    for name in sorted({name for base in owners(cls) for name in vars(base)}):
        function = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        if isinstance(function, FunctionType) and not is_library(undecorated(function)):
            yield name, function


def _cannot_have_subclass(module: Module, cls: type) -> str | None:
    if is_parametrized(module):  # Removing that needs the class that it has now.
        return "its module is parametrized"
    methods = [undecorated(each) for base in owners(cls) for each in vars(base).values()]
    for function in methods:
        if not isinstance(function, FunctionType) or is_library(function):
            continue
        names = source.names(function.__code__)
        if function.__name__ != "__init__" and (names.get("type") or "__class__" in names):
            node = source.definition(function)
            if isinstance(node, str) or variables.names_own_class(node):
                name = function.__qualname__
                return f"{name} uses the class of `self`, which a patch would change"
    return None


def _bound_forward(module: Module) -> Any:
    functions = [function for _, _, function in install.forward_slots(module)]
    own = install.own_function(install.base_class(module).forward)
    return next((each for each in functions if each is not own), None)


def _key(role: Role) -> Any:
    if isinstance(role, Frame):
        inner = frozenset((node, _key(each)) for node, each in role.kept().items())
        return role.function, role.is_crossed, inner, frozenset(role.properties)
    if isinstance(role, SiteRole):
        return (
            role.kind,
            id(role.function),
            role.place,
            role.is_lazy,
            role.norm_side,
            role.refusal is None,
        )
    return role.kind, id(role.function)
