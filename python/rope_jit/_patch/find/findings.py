"""What reading a module's code yields: a tree of frames, whose calls have roles."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from rope_jit._patch.find.source import Definition
from rope_jit._patch.report import Outcome, Place


@dataclass(frozen=True)
class Lifted:
    """Code inside a function, as a function of its own."""

    function: FunctionType
    node: Definition
    free: tuple[str, ...]  # Variables of the caller, which it takes by keyword.
    arguments: tuple[ast.expr, ...] = ()  # For an expression, the parts that it takes.


@dataclass(eq=False)
class SiteRole:
    """A call that may be a norm or a rotation."""

    kind: str
    function: Any
    place: Place
    refusal: str | None  # Why a call with made-up arguments was not taken. A real one may still be.
    norm: str | None = None  # Its own kind, or that of the norm which is expected in its launch.
    norm_side: str | None = None
    lifted: Lifted | None = None
    is_lazy: bool = False  # Whether something follows that its launch may take along.
    is_live: bool = False  # Whether it is on a path that the module's settings allow.

    @property
    def is_kept(self) -> bool:
        return self.is_lazy or self.kind == "rotation"

    def expected(self, rotates: bool) -> Outcome | None:
        """Return what the report expects of a module that `rotates`, or of one that does not."""
        if self.kind == "rotation":
            return (
                Outcome(*self.place[:2], self.refusal, self.norm, self.norm_side)
                if rotates
                else None
            )
        if self.refusal is not None:
            return Outcome(*self.place[:2], self.refusal)
        return (
            None
            if self.norm_side and rotates
            else Outcome(*self.place[:2], None, self.norm, "alone")
        )


@dataclass(eq=False)
class CutRole:
    """Slices or splits of one variable. They are kept if one is rotated and joined with another."""

    kind = "cut"
    function = None
    is_rotated: bool = False
    is_joined: bool = False

    @property
    def is_lazy(self) -> bool:
        return self.is_rotated and self.is_joined

    is_kept = is_lazy


@dataclass(eq=False)
class StepRole:
    """A library's function that a lazy tensor passes through, such as `torch.cat`."""

    kind = "step"
    function: Any
    name: str
    uses: set["Use"] = field(default_factory=set)

    @property
    def is_kept(self) -> bool:
        return any(use.role.is_lazy for use in self.uses)


@dataclass(eq=False)
class Use:
    """One visit to a call or a cut. The variables that hold its result are marked with it."""

    role: SiteRole | CutRole
    is_live: bool
    is_projected: bool = False  # For a norm: its input is a linear layer's result.
    cuts: tuple[CutRole, ...] = ()  # For a rotation: those of which it was given a part.


@dataclass
class Traits:
    """What a function and its helpers were seen to do."""

    multiplies: bool = False
    shows_rotation: bool = False
    calls_modules: bool = False

    def add(self, other: "Traits") -> None:
        self.multiplies |= other.multiplies
        self.shows_rotation |= other.shows_rotation
        self.calls_modules |= other.calls_modules


@dataclass(eq=False)
class Frame:
    """A call of a helper, and what was found in it."""

    kind = "helper"
    function: Any
    node: Definition | None
    # A child module is patched by itself, and so is entered only for lazy tensors that cross.
    child: Any = None
    roles: dict[Any, "Role"] = field(default_factory=dict)
    traits: Traits = field(default_factory=Traits)
    entering: set[Use] = field(default_factory=set)
    passing: set[Use] = field(default_factory=set)  # It returns them, or does not need them.
    left: dict[str, str] = field(default_factory=dict)  # Rotations that no site can reach.
    resolved: set[ast.Call] = field(default_factory=set)  # Calls of objects that are no tensors.
    properties: set[ast.Attribute] = field(default_factory=set)

    @property
    def has_sites(self) -> bool:
        for role in self.roles.values():
            if isinstance(role, SiteRole) and role.is_kept:
                return True
            if isinstance(role, Frame) and role.has_sites and role._is_entered(True):
                return True
        return False

    def _is_crossed(self, has_sites: bool) -> bool:
        crossing = self.passing | self.entering if has_sites else self.passing
        return any(use.role.is_lazy for use in crossing)

    def _is_entered(self, has_sites: bool) -> bool:
        return (has_sites and self.child is None) or self._is_crossed(has_sites)

    @property
    def is_crossed(self) -> bool:
        """Whether a lazy tensor goes into the call or comes out of it, and stays lazy."""
        return self._is_crossed(self.has_sites)

    @property
    def is_kept(self) -> bool:
        return self._is_entered(self.has_sites)

    def kept(self) -> dict[Any, "Role"]:
        """Return the roles for which the function is rewritten."""
        return {node: role for node, role in self.roles.items() if role.is_kept}

    def descendants(self, every: bool = False) -> Iterator["Role"]:
        """Yield the kept roles, or `every` one, of this frame and of those below it."""
        for role in (self.roles if every else self.kept()).values():
            yield role
            if isinstance(role, Frame):
                yield from role.descendants(every)

    def sites(self, kind: str | None = None, every: bool = False) -> list[SiteRole]:
        found = [role for role in self.descendants(every) if isinstance(role, SiteRole)]
        return [role for role in found if kind in (None, role.kind)]


Role = SiteRole | CutRole | StepRole | Frame
