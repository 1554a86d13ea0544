"""Giving each call in a module's code its role: a norm, a rotation, a step or a helper."""

import ast
import functools
import inspect
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, TypeVar

from torch.nn import Module

from rope_jit._patch.callees import is_library, resolve, undecorated
from rope_jit._patch.find import lifting, patterns, source
from rope_jit._patch.find.findings import (
    CutRole,
    Frame,
    Lifted,
    Role,
    SiteRole,
    StepRole,
    Traits,
    Use,
)
from rope_jit._patch.find.flow import Flow, Visit
from rope_jit._patch.find.kinds import has_matrix, is_linear, outline_of, step_name
from rope_jit._patch.find.values import UNKNOWN, Arguments, Inner, Super, Value
from rope_jit._patch.recognise import trusted
from rope_jit._patch.recognise.guesses import OPEN, UNDECIDED, Guesser
from rope_jit._patch.recognise.proof import NORM, ROTATION
from rope_jit._patch.report import Place
from rope_jit._patch.run.lazy import CASTS, CUTS, FACTS, STEPS

R = TypeVar("R", bound=Role)

_DEEPEST_CALL = 12
_DEEPEST_CHILD = 2
_COPIES = frozenset({"to", "type_as", "contiguous", *CASTS})
_INLINE = "it rotates in the midst of other work"


@dataclass
class Catalogue:
    """What one call of `patch` has learnt of functions, which layers share."""

    guesser: Guesser
    # The traits of calls in which nothing was found, with the objects whose ids are in the key.
    plain: dict[Any, tuple[Traits, Any]] = field(default_factory=dict)
    lifted: dict[Any, Lifted | None] = field(default_factory=dict)


class Reader(Flow):
    """Reads one method of one module, and all that it calls."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.catalogue = catalogue
        # For each child module that was called, whether such a call would rotate.
        self.children: dict[int, bool] = {}
        self.followed: set[tuple[Any, int]] = set()
        self.absorbed: list[tuple[Module, Role]] = []
        self._cuts: dict[tuple[Frame, str], CutRole] = {}

    def start(self, callee: Any, module: Module) -> Frame:
        """Return a frame whose one role, if any, is the method."""
        top = Frame(None, None)
        self.visits.append(Visit(top, module, type(module).__name__, {}))
        self.scopes.append({})
        anything = Arguments(more_positional=True, more_keywords=True)
        self.made_real(self._call_function(callee, None, anything))
        return top

    def _role(self, key: Any, role: R) -> R | None:
        """Return the role of this call. A call that is met again keeps its first callee."""
        known = self.visits[-1].frame.roles.setdefault(key, role)
        return known if known.kind == role.kind and known.function is role.function else None  # type: ignore[return-value]

    def _place(self, kind: str, name: str, node: ast.expr | None) -> Place:
        position = (0, 0) if node is None else (node.lineno, node.col_offset)
        return Place(kind, f"{name} of {self.visits[-1].host}", *position)

    def _opaque(self, arguments: Arguments) -> Value:
        for value in arguments.values():
            self.made_real(value)
        return UNKNOWN

    def call(self, node: ast.Call) -> Value:
        name, callee = patterns.called_name(node), OPEN
        if not isinstance(node.func, ast.Attribute):
            callee = self.real(node.func).known
        elif (base := self.value(node.func.value)).known is OPEN and name in STEPS | FACTS:
            if not patterns.is_cast(node):
                self._opaque(self.arguments(node))
            for role in _fresh(base, ROTATION) if name in _COPIES else ():
                role.is_lazy = True
            found = self.cut(node, node.func.value, base) if name in CUTS else base.view()
            return found if name in STEPS else UNKNOWN
        else:
            callee = self.attribute(self.made_real(base), name).known
            self.visits[-1].frame.resolved |= set() if base.known is OPEN else {node}
        if (step := step_name(callee, node)) is not None:
            return self._step(node, callee, step)

        arguments = self.arguments(node)
        if isinstance(callee, Inner):
            return self._call_inner(node, callee.node, arguments)
        if callee is super or callee is getattr:
            return self._builtin(callee, arguments)
        if callee is OPEN and patterns.named_like_rotation(name):
            return self._rotate(
                node,
                SiteRole(ROTATION, OPEN, self._place(ROTATION, name, node), UNDECIDED),
                arguments,
            )
        if not isinstance(callee, Module):
            self._attend(arguments)
        # The forward of a child that is called by name may be patched by the time it is.
        owner = resolve(callee)[1]
        is_child = isinstance(owner, Module) and all(owner is not v.owner for v in self.visits)
        if callee is OPEN or (name == "forward" and is_child) or not callable(callee):
            return self._opaque(arguments)
        return self._call_function(callee, node, arguments)

    def _builtin(self, callee: Any, arguments: Arguments) -> Value:
        known = [each.known for each in arguments.positional]
        self._opaque(arguments)
        if callee is getattr:
            named = len(known) > 1 and isinstance(known[1], str)
            return self.attribute(arguments.positional[0], known[1]) if named else UNKNOWN
        function = self.visits[-1].frame.function
        if (
            not known
            and "__class__" in function.__code__.co_freevars
            and function.__code__.co_argcount
        ):
            this = self.scopes[-1].get(function.__code__.co_varnames[0], UNKNOWN)
            known = [source.outer_variable(function, "__class__"), this.known]
        usable = len(known) == 2 and all(each is not OPEN for each in known)
        return Value(Super(*known)) if usable else UNKNOWN

    def cut(self, node: ast.expr, base: ast.expr, value: Value) -> Value:
        frame = self.visits[-1].frame
        if value.known is not OPEN or value.items is not None or frame.node is None:
            return value.view()
        if not outline_of(frame.node).joins:
            return value.view()
        role = self._cuts.setdefault((frame, ast.unparse(base)), CutRole())
        role = self._role(("cut", base), role) or role
        return replace(value.view(), own_marks=value.marks | {(Use(role, self.live), False)})

    def write(self, target: Value, value: Value) -> None:
        if not _fresh(target, NORM):
            self.made_real(value)
        for role in _fresh(value, ROTATION) if _fresh(target, NORM) else ():
            role.is_lazy = True

    def _step(self, node: ast.Call, callee: Any, name: str) -> Value:
        x, *rest = self.arguments(node, self.sequence).values()
        self._opaque(Arguments(rest))
        found = self.cut(node, node.args[0], x) if name in CUTS else x.view()
        if name == "cat":
            if not all(
                any(not is_real for _, is_real in each.marks) for each in x.items or [UNKNOWN]
            ):
                return replace(self.made_real(x).view(), is_projected=False)
            _join(x)
        if (step := self._role(node, StepRole(callee, name))) is not None:
            step.uses |= {use for use, _ in found.marks}
        return UNKNOWN if callee is isinstance else found

    def operation(self, node: ast.BinOp) -> Value:
        if (x := patterns.rotated_variable(node)) is not None:
            definition, parts = lifting.outline(node, x)
            given = Arguments([UNKNOWN] * len(parts))
            if (
                role := self._lifted_role(
                    definition, self._place(ROTATION, "the inline rotation", node), given
                )
            ) is not None:
                assert role.lifted is not None
                role.lifted = replace(role.lifted, arguments=parts)
                return self._rotate(node, role, Arguments([self.value(each) for each in parts]))
        # A norm of q stays one if it is scaled on its way to the rotation.
        marks = self.real(node.left).marks | self.real(node.right).marks
        scales = isinstance(node.op, ast.Mult | ast.Div)
        return Value(own_marks=frozenset(each for each in marks if scales and each[0].is_projected))

    def _lifted_role(
        self, node: source.Definition, place: Place, arguments: Arguments
    ) -> SiteRole | None:
        frame = self.visits[-1].frame
        assert frame.node is not None
        if (key := (frame.function, ast.dump(node))) not in self.catalogue.lifted:
            self.catalogue.lifted[key] = lifting.lift_function(node, frame.node, frame.function)
        lifted = self.catalogue.lifted[key]
        if lifted is None or not all(each in self.scopes[-1] for each in lifted.free):
            return None
        traits = outline_of(lifted.node).traits
        given, named = arguments.known()
        named |= {each: self.scopes[-1][each].known for each in lifted.free}
        if not traits.multiplies:
            return None
        is_shown, refusal = self.catalogue.guesser.rotation(lifted.function, given, named, True)
        is_likely = traits.shows_rotation and not any(
            isinstance(each, Module) for each in named.values()
        )
        role = SiteRole(ROTATION, lifted.function, place, refusal, lifted=lifted)
        return role if is_shown or is_likely else None

    def _call_inner(self, node: ast.Call, inner: source.Definition, arguments: Arguments) -> Value:
        if (
            role := self._lifted_role(inner, self._place(ROTATION, inner.name, node), arguments)
        ) is not None:
            return self._rotate(node, role, arguments)
        if len(self.visits) > _DEEPEST_CALL:
            return self._opaque(arguments)
        return self.read_inner(inner, arguments)

    def _rotate(self, key: Any, new: SiteRole, arguments: Arguments) -> Value:
        if (role := self._role(key, new)) is None:
            return self._opaque(arguments)
        role.is_live |= self.live
        self.visits[-1].frame.traits.add(Traits(multiplies=True, shows_rotation=True))
        first = [use.role for each in arguments.values()[:1] for use, _ in each.marks]
        cuts = {each for each in first if isinstance(each, CutRole)}
        for use, is_real in frozenset().union(*(value.marks for value in arguments.values())):
            if isinstance(use.role, CutRole):
                use.role.is_rotated = True
            elif use.role.kind == NORM:
                _take(use, role if not is_real and self.live else None, "before")
        if self.latest is not None and self.latest.role.function is role.function:
            assert isinstance(self.latest.role, SiteRole)
            role.is_lazy = self.latest.role.is_lazy = True
        self.latest = Use(role, self.live, cuts=(*cuts,))
        return Value(own_marks=frozenset({(self.latest, False)}))

    def _normalise(self, key: Any, new: SiteRole, arguments: Arguments) -> Value:
        x, *rest = arguments.values()
        self._opaque(Arguments(rest))
        if (role := self._role(key, new)) is None:
            return self._opaque(arguments)
        use = Use(role, self.live, x.is_projected)
        for rotation, is_real in x.marks:
            if isinstance(rotation.role, SiteRole) and rotation.role.kind == ROTATION:
                rotation.role.is_lazy |= not is_real
                _take(use, rotation.role if not is_real and self.live else None, "after")
        return Value(own_marks=frozenset({(use, False)}))

    def _attend(self, arguments: Arguments) -> None:
        """Norms of two projections that go into one call side by side are those of q and k."""
        found = [[use for use, _ in each.marks if use.is_projected] for each in arguments.values()]
        normed = [each for each in found if each]
        for use in normed[0] + normed[1] if len(normed) > 1 else ():
            _take(use, None, "")

    def _call_function(self, callee: Any, key: Any, arguments: Arguments) -> Value:
        while isinstance(callee, functools.partial):
            keywords = {name: Value(each) for name, each in callee.keywords.items()}
            positional = [*map(Value, callee.args), *arguments.positional]
            arguments = replace(
                arguments, positional=positional, keywords=keywords | arguments.keywords
            )
            callee = callee.func
        (function, owner), guesser = resolve(callee), self.catalogue.guesser
        name = type(owner).__name__ if callee is owner else getattr(function, "__name__", "")
        if (wrapped := trusted.hub_function(function)) is not None:
            function, owner, name = wrapped, None, wrapped.__name__
        given, named = arguments.known()
        has_layers = callee is owner and isinstance(owner, Module) and has_matrix(owner)
        self.latest = None if has_layers else self.latest
        self.visits[-1].frame.traits.calls_modules |= has_layers

        norm = None
        is_candidate = (
            not is_library(function) or isinstance(owner, Module) or trusted.is_pure(function)
        )
        if (
            key is not None
            and given
            and given[0] is OPEN
            and is_candidate
            and not (has_layers or guesser.exact)
        ):
            kind, reason = guesser.norm(callee, given, named)
            place = self._place(NORM, patterns.called_name(key) or name, key)
            if kind is not None:
                self.visits[-1].frame.traits.calls_modules = True
                return self._normalise(key, SiteRole(NORM, function, place, None, kind), arguments)
            names = [name, *getattr(getattr(function, "__code__", None), "co_names", ())]
            norm = (
                SiteRole(NORM, function, place, reason)
                if patterns.resembles_norm(names) and all(each is not OPEN for each in given[1:])
                else None
            )

        scopes, latest = [dict(scope) for scope in self.scopes], self.latest
        frame, traits, result = self._follow(callee, function, owner, key, arguments)
        self.visits[-1].frame.traits.add(
            traits if frame is None or frame.child is None else Traits()
        )
        role, place = None, self._place(ROTATION, name, key)
        inner = frame.sites(every=True) if frame else []
        rotates_inside = any(each.kind == ROTATION for each in inner)
        is_module = isinstance(owner, Module) and (key is None or callee is owner)
        is_wrapper = is_module and rotates_inside
        if traits.multiplies and not (traits.calls_modules or has_layers or is_wrapper):
            is_shown, refusal = guesser.rotation(callee, given, named, traits.shows_rotation)
            is_likely = traits.shows_rotation or patterns.named_like_rotation(name)
            if is_shown or (is_likely and not rotates_inside):
                role = SiteRole(ROTATION, function, place, refusal)
        elif frame is None and patterns.named_like_rotation(name) and not is_library(function):
            refusal = guesser.rotation(callee, given, named, False)[1]
            role = SiteRole(ROTATION, function, place, refusal)
        if role is None and not rotates_inside and all(each.refusal for each in inner):
            role = norm
        if role is None:
            self.visits[-1].frame.left |= frame.left if frame and frame.child is None else {}
            return (
                replace(result, is_projected=True)
                if callee is owner and is_linear(owner)
                else result
            )
        self.scopes, self.latest = scopes, latest
        if isinstance(self.visits[-1].frame.roles.get(key), Frame):
            del self.visits[-1].frame.roles[key]
        self.absorbed += [(owner, role)] if callee is owner and isinstance(owner, Module) else []
        return (self._rotate if role.kind == ROTATION else self._normalise)(key, role, arguments)

    def _follow(
        self, callee: Any, function: Any, owner: Any, key: Any, arguments: Arguments
    ) -> tuple[Frame | None, Traits, Value]:
        """Read a function, if it is a model's own."""
        # A module that is handed another one, as a processor is, works for that one.
        serves = any(isinstance(each.known, Module) for each in arguments.values())
        child = callee if isinstance(callee, Module) and callee is owner and not serves else None
        depth = sum(visit.frame.child is not None for visit in self.visits) + (child is not None)
        if (row := trusted.row_of(callee)) is not None:
            is_kernel = row.formula is not None and row.formula is not trusted.liger_norm
            return None, Traits(is_kernel, is_kernel), self._opaque(arguments)
        if (
            not isinstance(function, FunctionType)
            or is_library(undecorated(function))
            or inspect.isgeneratorfunction(function)
            or len(self.visits) > _DEEPEST_CALL
            or depth > _DEEPEST_CHILD
        ):
            return None, Traits(), self._opaque(arguments)
        values = [
            each.marked(lambda marks: [m for m in marks if m[0].role.kind != "cut"])
            for each in arguments.values()
        ]
        count = len(arguments.positional)
        arguments = replace(
            arguments,
            positional=values[:count],
            keywords=dict(zip(arguments.keywords, values[count:], strict=True)),
        )
        carries = any(each.marks for each in values)
        visit = function, id(owner), self.live, len(self.visits), arguments.identity()
        if not carries and visit in self.catalogue.plain:
            return None, self.catalogue.plain[visit][0], UNKNOWN
        host = self.visits[-1].host if owner is None else type(owner).__name__
        if isinstance(node := source.definition(function), str):
            used = source.names(function.__code__)
            for name in filter(patterns.named_like_rotation, used if self.live else ()):
                self.visits[-1].frame.left[f"{name} of {host}"] = (
                    f"its caller is not rewritten, since {node}"
                )
            return None, Traits(multiplies=True), self._opaque(arguments)
        if (frame := self._role(key, Frame(function, node, child))) is None:
            return None, Traits(), self._opaque(arguments)
        self.followed.add((function, id(owner)))

        if owner is not None:
            arguments = replace(arguments, positional=[Value(owner), *arguments.positional])
        outline = outline_of(node)
        frame.traits.add(outline.traits)
        scope = dict.fromkeys(outline.names, UNKNOWN) | arguments.bind(node, function)
        outer, self.scopes = self.scopes, self.scopes if carries else []
        needed, self.needed = self.needed, set()
        result = self.read(node, Visit(frame, owner, host, outline.private), scope)
        self.scopes = self.scopes if carries else outer
        entering = {use for each in values for use, _ in each.marks}
        frame.entering |= entering
        # A module that returns the norm of its own projection makes a hidden state.
        for use in {use for use, _ in result.marks} - entering if child is not None else ():
            use.is_projected = False
        frame.passing |= {use for use, is_real in result.marks if not is_real} | (
            entering - self.needed
        )
        self.needed |= needed
        rotations = frame.sites(ROTATION, every=True)
        if (
            self.live
            and not rotations
            and outline.traits.shows_rotation
            and outline.traits.multiplies
        ):
            frame.left[f"{function.__name__} of {host}"] = _INLINE
        if child is not None:
            self.absorbed.append((child, frame))
            rotates = any(role.is_live for role in rotations) or bool(frame.left)
            self.children[id(child)] = self.children.get(id(child), False) or rotates
        is_plain = not (
            carries or frame.sites(every=True) or result.marks or result.items or frame.left
        )
        if is_plain:
            self.catalogue.plain[visit] = frame.traits, (owner, arguments)
        return frame, frame.traits, result if result.marks or result.items else UNKNOWN


def _fresh(value: Value, kind: str) -> list[SiteRole]:
    """Return the roles whose results a value holds, as long as nothing has needed them."""
    roles = [use.role for use, is_real in value.marks if not is_real]
    return [role for role in roles if isinstance(role, SiteRole) and role.kind == kind]


def _join(parts: Value) -> None:
    """Where a rotation's result is among the parts of a `cat`, have one launch make them all."""
    turned = _fresh(parts, ROTATION)
    for role in turned:
        role.is_lazy = True
    cuts = [cut for use, _ in parts.marks for cut in use.cuts]
    for cut in cuts:
        cut.is_joined |= cuts.count(cut) > 1
    for use, _ in parts.marks if turned else ():
        if isinstance(use.role, CutRole):
            use.role.is_joined = True
        elif use.is_projected and not use.role.is_lazy:
            _take(use, None, "")


def _take(use: Use, rotation: SiteRole | None, side: str) -> None:
    """Give a norm of q or k a site, and expect it in the launch of a rotation, if given."""
    norm = use.role
    assert isinstance(norm, SiteRole)
    norm.is_lazy, norm.is_live = True, norm.is_live or use.is_live
    if rotation is not None and use.is_live and norm.refusal is None and rotation.refusal is None:
        rotation.norm, rotation.norm_side, norm.norm_side = norm.norm, side, side
