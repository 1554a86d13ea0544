"""What `patch` expects of each module, and what happened once the model ran."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.nn import Module
from typing_extensions import Self

NOT_CALLED = "it has not been called"


@dataclass(frozen=True)
class Finding:
    """One rotary function or norm of one module.

    Attributes:
        module: The module's name in the model.
        kind: "rotation" or "norm".
        code: The function or the norm, and the class that calls it.
        reason: Why the model's own code runs, or None if rope-jit runs in its place.
        norm: For a rotation, the norm in its launch. For a norm with its own launch, its kind.
        norm_side: "before" or "after" the rotation, "alone", or None without a norm.
    """

    module: str
    kind: str
    code: str
    reason: str | None = None
    norm: str | None = None
    norm_side: str | None = None

    @property
    def fused(self) -> bool:
        """Whether one launch does both the norm and the rotation."""
        return self.norm_side in ("before", "after")

    def __str__(self) -> str:
        if self.reason is not None:
            return f"{self.code}: {self.reason}"
        if self.norm_side == "alone":
            return f"{self.code}, as a lone {self.norm}"
        both = (self.norm, self.code) if self.norm_side == "before" else (self.code, self.norm)
        return f"{both[0]} and {both[1]}, fused" if self.fused else self.code


class Outcome(NamedTuple):
    """A `Finding` without its module. A norm that is fused has none: its rotation names it."""

    kind: str
    code: str
    reason: str | None = None
    norm: str | None = None
    norm_side: str | None = None


class Place(NamedTuple):
    """A call in a model's source."""

    kind: str  # As in `Finding`.
    code: str
    line: int
    column: int


@dataclass
class Progress:
    """What the modules of one model share."""

    exact: bool
    has_run: bool = False  # Eagerly.
    compiled: set[Place] = field(default_factory=set)  # Compiled runs leave no other trace.
    warned: set[str] = field(default_factory=set)


@dataclass
class Status:
    """What is known of one module. It refers to no tensor and to no code."""

    progress: Progress
    expected: dict[Place, Outcome] = field(default_factory=dict)
    untouched: list[Outcome] = field(default_factory=list)  # Code that has no site.
    sources: list[str] = field(default_factory=list)
    # What each method did in its latest eager call that reached a site; and in any call.
    ran: dict[str, dict[Outcome, None]] = field(default_factory=dict)
    refused: dict[Outcome, None] = field(default_factory=dict)
    is_outdated: bool = False

    def warn_replaced(self, what: str) -> None:
        """Say once that the patch is no longer used."""
        self.is_outdated = True
        if what not in self.progress.warned:
            self.progress.warned.add(what)
            message = f"{what} was replaced after rope_jit.patch, and runs without it; patch again"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def outcomes(self, bypass: str | None) -> list[Outcome]:
        """Return what happened, or else what is expected."""
        found = list(self.expected.values())
        if self.ran and bypass is None:
            found = [each for ran in self.ran.values() for each in ran]
            earlier = [each for each in self.refused if each not in found]
            found += [each._replace(reason=f"in some calls {each.reason}") for each in earlier]
        elif bypass or (self.progress.has_run and self.progress.compiled.isdisjoint(self.expected)):
            found = [Outcome(*each[:2], bypass or NOT_CALLED) for each in found]
        return list(dict.fromkeys([*found, *self.untouched]))


class Entry(NamedTuple):
    """One module of a report."""

    module: "weakref.ref[Module]"
    status: Status


class Patch:
    """What `patch` did to a model. As a context manager, it is undone on exit.

    Until the model has run eagerly, it says what is expected. From then on it says what happened.
    """

    def __init__(
        self, undo: Callable[[Module], None], bypass: Callable[[Module], str | None]
    ) -> None:
        self._entries: dict[str, Entry] = {}
        self._undo, self._bypass = undo, bypass

    @property
    def findings(self) -> list[Finding]:
        """A record for each rotary function and each norm of q or k, in each module."""
        found = []
        for name, (reference, status) in self._entries.items():
            module = reference()
            bypass = None if module is None or not status.sources else self._bypass(module)
            found += [Finding(name, *each) for each in status.outcomes(bypass)]
        return found

    @property
    def replaced(self) -> dict[str, str]:
        """For each module's name, what runs on rope-jit. With "fused", none of its norms runs."""
        findings = self.findings
        texts = _texts(each for each in findings if each.reason is None)
        for each in findings:
            if each.kind == "norm" and each.reason is not None and each.module in texts:
                texts[each.module] = texts[each.module].replace(", fused", ", in one launch")
        return texts

    @property
    def left(self) -> dict[str, str]:
        """For each module's name, the rotary code or the norm that runs as it did, and why."""
        return _texts(each for each in self.findings if each.reason is not None)

    def source(self, module: str) -> str:
        """Return the rewritten functions of the module with this name."""
        if module not in self._entries or not self._entries[module].status.sources:
            raise KeyError(f"no module named {module!r} is patched; `replaced` has their names")
        return "\n\n".join(self._entries[module].status.sources)

    def _is_of(self, modules: dict[str, Module]) -> bool:
        """Tell whether this report is of the model with these modules, under their names."""
        return all(modules.get(name) is each.module() for name, each in self._entries.items())

    def undo(self) -> None:
        """Give the model its own code back. A second call does nothing."""
        undo, self._undo = self._undo, lambda module: None
        for reference, _ in self._entries.values():
            if (module := reference()) is not None:
                undo(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = []
        for verb, entries in (("replaced", self.replaced), ("left", self.left)):
            texts = list(entries.values())
            for text in dict.fromkeys(texts):
                count = texts.count(text)
                lines.append(f"{verb} in {count} module{'s' * (count > 1)}: {text}")
        return "\n".join(lines) or "found no rotary function"


def _texts(findings: Iterable[Finding]) -> dict[str, str]:
    texts: dict[str, list[str]] = {}
    for each in findings:
        texts.setdefault(each.module, []).append(str(each))
    return {name: "; ".join(lines) for name, lines in texts.items()}
