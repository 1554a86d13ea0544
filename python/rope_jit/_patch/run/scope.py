"""The lazy tensors of one call of a patched module, and what keeps their inputs as they were.

A launch reads its inputs later than the model's code would. So before anything runs that is not
shown to write nothing, there is a barrier: rotations are launched, and what else is still to be
read becomes private, by a copy unless nothing else refers to it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from rope_jit._internals import has_hooks
from rope_jit._patch import expressions
from rope_jit._patch.callees import is_plain, package
from rope_jit._patch.expressions import Call, Facts, NotShownError, Slot
from rope_jit._patch.recognise.guards import facts_of, unfit_mode
from rope_jit._patch.report import Outcome, Place, Status
from rope_jit._patch.run import launches, programs
from rope_jit._patch.run.lazy import Lazy, LazyStorage, Value, materialise
from rope_jit._patch.run.repeats import Runner
from rope_jit._patch.run.replay import Replay, facts_like
from rope_jit._patch.run.sources import Source, make_private

if TYPE_CHECKING:
    from rope_jit._patch.run.prover import Prover

# What is known to write nothing without a proof, which would cost a decode step too much.
_QUIET_MODULES = {
    cls: cls.forward
    for cls in (nn.Linear, nn.Identity, nn.LayerNorm, nn.RMSNorm)
    if package(cls.forward) == "torch"
}
_QUIET_FUNCTIONS = (
    *(len, isinstance, hasattr, getattr, range, zip, enumerate, int, float, min, max),
    *(torch.cat, torch.stack, torch.split, torch.chunk, torch.unbind, torch.matmul, torch.sigmoid),
    *(nn.functional.linear, nn.functional.scaled_dot_product_attention, torch.autocast),
)
_FUNCTIONS = (BuiltinFunctionType, FunctionType, type)
_QUIET_CONTEXTS = (torch.autocast, contextlib.nullcontext)
_QUIET_CONTAINERS = (dict, list)


class Scope:
    """`purity` tells whether a call is shown to write nothing."""

    __slots__ = ("_purity", "count", "graph", "pending", "ran", "shared", "status")

    def __init__(self, status: Status, purity: "Prover", is_traced: bool) -> None:
        self.status, self._purity = status, purity
        self.graph = programs.current_graph() if is_traced else ""
        self.ran: dict[Outcome, None] = {}
        self.count = 0  # Of sources.
        self.pending: list[Callable[[], LazyStorage | None]] = []
        self.shared: list[tuple[int, Source]] = []  # A later call may be given these again.

    def fork(self) -> "Scope":
        """Return the scope for an inner function, which may run at any time and on any thread."""
        scope = Scope(self.status, self._purity, is_dynamo_compiling())
        scope.ran = self.ran
        return scope

    def is_broken(self) -> bool:
        """Tell whether a graph has ended since the call began. No lazy tensor may cross a break."""
        return self.graph != (programs.current_graph() if is_dynamo_compiling() else "")

    def leave(self, place: Place, reason: str) -> None:
        """Note that the model's own code takes a call."""
        outcome = Outcome(place.kind, place.code, reason)
        self.ran[outcome] = self.status.refused[outcome] = None

    def source(self, tensor: Tensor, shares: bool = True) -> tuple[int, Source]:
        """Return a number and a source. One that `shares` lasts until a barrier or a launch."""
        for each in self.shared if shares else ():
            if each[1][0] is tensor:
                return each
        self.count += 1
        added = self.count, [tensor]
        self.shared += [added] if shares else []
        return added

    def lazy(self, value: Value, sources: dict[int, Source], is_waiting: bool = False) -> Lazy:
        """Return the tensor of a new storage."""
        storage = LazyStorage(self, value, sources, is_waiting)
        # A storage that nothing refers to needs no barrier. A graph drops its copies by itself.
        self.pending.append(_held(storage) if self.graph else weakref.ref(storage))
        return Lazy(storage, value, ())

    def _storages(self) -> list[LazyStorage]:
        found, pending = [], []
        for reference in self.pending:
            if (storage := reference()) is not None and storage.root is not None:
                found.append(storage)
                pending.append(reference)
        self.pending = pending
        return found

    def launch(self, values: tuple[Value, ...], sources: dict[int, Source]) -> tuple[Tensor, ...]:
        """Compute some values."""
        if self.shared:
            self.shared = []
        if self.graph:
            given = (tuple([each.expression for each in values]),)
            return programs.run_traced(launches.plan, given, sources)  # type: ignore[no-any-return]
        runner = values[0].plans.get(values)
        if runner is None:
            program = programs.planned(launches.plan, tuple([each.expression for each in values]))
            runner = values[0].remember(values, Runner(program))
        results: tuple[Tensor, ...] = runner.run(None, sources)
        self.ran.update(runner.outcomes)
        return results

    def compute(self, storage: LazyStorage) -> None:
        """Make a storage real, and with it those that wait to share its launch."""
        together = [storage]
        if storage.is_waiting:
            together = [f for f in self._storages() if f.is_waiting and f.grad is storage.grad]
        sources: dict[int, Source] = {}
        for each in together:
            sources.update(each.sources)
        values: Any = tuple([each.root for each in together])
        if storage.grad is is_grad_enabled():
            results = self.launch(values, sources)
        else:
            with storage.mode():
                results = self.launch(values, sources)
        for each, result in zip(together, results, strict=True):
            each.tensor, each.root, each.sources, each.is_waiting = result, None, {}, False

    def expect_no_rotation(self) -> None:
        """Let the norms that are still lazy share a launch, so that no input is copied."""
        for storage in self._storages():
            storage.is_waiting = storage.base is None and not storage.is_taken

    def barrier(self) -> None:
        """Prepare for code that may write anything that it can reach."""
        storages = self._storages()
        self.shared = []
        for storage in storages:
            if storage.base is not None:
                self._renew(storage)
            elif storage.is_waiting:
                self.compute(storage)
        for storage in storages:
            for source in storage.sources.values() if storage.base is None else ():
                make_private(source)

    def _renew(self, storage: LazyStorage) -> None:
        """The views of a real tensor see what is written to it, unlike what was made of them."""
        assert storage.base is not None
        assert storage.root is not None
        (number, source), old = self.source(storage.base), storage.root
        new = None if is_compiling() else old.plans.get(number)
        new = new or old.remember(number, Value(Slot(number, old.facts), old.facts))
        storage.root, storage.sources = new, {number: source}

    def before(self, callee: Any, may_have_out: bool = False) -> Any:
        """Return what to call in the place of `callee`."""
        pending = self.pending
        while pending and pending[-1]() is None:
            pending.pop()
        if not pending:
            return callee
        cls = object if self.graph and programs.is_opaque(callee) else type(callee)
        if cls in _QUIET_MODULES:
            is_own = cls.forward is _QUIET_MODULES[cls] and "forward" not in callee.__dict__
            if is_own and not has_hooks(callee):
                return callee
        elif cls in _FUNCTIONS and callee in _QUIET_FUNCTIONS and not may_have_out:
            return callee
        return functools.partial(self.call, callee)

    def call(self, callee: Any, /, *given: Any, **named: Any) -> Any:
        """Make a call that may write. Where a barrier would cost a pass over q or k, ask first."""
        if self.pending and not (self._is_costly() and self._purity.is_pure(callee, given, named)):
            self.barrier()
        return callee(*given, **named)

    def _is_costly(self) -> bool:
        storages = [each for each in self._storages() if each.base is None]
        storages = [each for each in storages if not (each.is_taken and is_compiling())]
        if any(each.is_waiting for each in storages):
            return True
        self.shared = []
        return any(storage.needs_copy() for storage in storages)

    def writing(self, value: Any) -> Any:
        """Return `value`, which is about to be written to or to do something that is unknown."""
        if self.pending and type(value) not in _QUIET_CONTAINERS and not is_plain(value):
            self.barrier()
        return value

    def reading(self, value: Any) -> Any:
        """Return `value`, which is about to have a method called that a tensor has for reading."""
        if type(value) is not Tensor and type(value) is not Lazy and self.pending:
            self.writing(None if isinstance(value, Tensor) else value)
        return value

    def iterating(self, items: Any) -> Any:
        """Return what a loop goes through. A generator may do anything at each turn."""
        return self._behind_barriers(items) if isinstance(items, (GeneratorType, map)) else items

    def _behind_barriers(self, items: Iterator[Any]) -> Iterator[Any]:
        self.barrier()
        for each in items:
            yield each
            self.barrier()

    def crossing(self, context: Any, value: Any = None, is_entered: bool = False) -> Any:
        """Return `value`, before a `with` is entered or left. It may set the stream or a mode."""
        if self.pending and (self.graph or not self._is_quiet(context, is_entered)):
            for storage in self._storages():
                if storage.base is None and storage.root is not None and not storage.is_taken:
                    self.compute(storage)
            self.barrier()
        return value

    def _is_quiet(self, context: Any, is_entered: bool) -> bool:
        method = getattr(type(context), "__enter__" if is_entered else "__exit__", None)
        given = (context,) if is_entered else (context, None, None, None)
        return isinstance(context, _QUIET_CONTEXTS) or self._purity.is_pure(method, given, {})

    def cut(self, values: dict[Any, Value], x: Any) -> Any:
        """Return a real tensor as a lazy one, so that its parts can be joined by their launch."""
        if type(x) is not Tensor or unfit_mode() or x.dtype not in expressions.DTYPES:
            return x
        if self.is_broken():
            return x
        (number, source), facts = self.source(x), facts_of(x)
        value = None if is_compiling() else values.get((number, facts))
        if value is None:
            value = Value(Slot(number, facts), facts)
            if not is_compiling():
                if len(values) >= 256:
                    values.clear()
                values[number, facts] = value
        if facts.unfit:
            return x
        found = self.lazy(value, {number: source})
        found.storage.base = x
        return found

    def _combine(
        self, name: str, parts: Any, detail: Any
    ) -> tuple[Value, dict[int, Source]] | None:
        """Return the value of `cat` or `written` for lazy tensors, if they still are."""
        values = [each.current() if type(each) is Lazy else None for each in parts]
        known = [each for each in values if each is not None]
        if not known or len(known) < len(values):
            return None
        key = name, detail, *known
        value = None if is_compiling() else known[0].plans.get(key)
        if value is None:
            facts = programs.planned(_plan_combined, name, tuple([v.facts for v in known]), detail)
            if facts is None:
                return None
            own = _combined(name, tuple([each.expression for each in known]), detail)
            value = known[0].remember(key, Value(own, facts))
        sources: dict[int, Source] = {}
        for each in parts:
            sources.update(each.storage.sources)
        return value, sources

    def cat(self, callee: Any, parts: Any, dim: Any = 0) -> Any:
        """Do what `torch.cat` does."""
        if type(parts) not in (tuple, list):
            return self.call(callee, materialise(parts), dim)
        plain = callee in JOINS and type(dim) is int
        found = self._combine("cat", parts, dim) if plain else None
        if found is None:
            real = type(parts)([materialise(each) for each in parts])
            return callee(real, dim) if plain else self.call(callee, real, dim)
        is_waiting = any(each.storage.is_waiting for each in parts)
        for each in parts:
            each.storage.take()
        return self.lazy(*found, is_waiting)

    def store(self, value: Any, x: Any, index: Any) -> None:
        """Do `x[index] = value`."""
        is_whole = type(x) is Lazy and not x.steps and x.storage.base is None
        parts = index if type(index) is tuple else (index,)
        found = None
        if is_whole and all(type(each) is slice or each is ... for each in parts):
            found = self._combine("written", (x, value), expressions.encode(index))
        if found is None:
            value = materialise(value)
            self.writing(materialise(x))[materialise(index)] = value
        else:
            x.storage.root, x.storage.sources = found
            x.storage.is_waiting, x.storage.is_taken = (
                x.storage.is_waiting or value.storage.is_waiting,
                False,
            )
            if value.storage is not x.storage:
                value.storage.take()


JOINS = (torch.cat, torch.concat, torch.concatenate)


def _held(storage: LazyStorage) -> Callable[[], LazyStorage]:
    return lambda: storage


def _combined(name: str, parts: tuple[Any, ...], detail: Any) -> Call:
    return Call(name, (parts, detail) if name == "cat" else (parts[0], detail, parts[1]), ())


def _plan_combined(name: str, parts: tuple[Facts, ...], detail: Any) -> Facts | None:
    slots = tuple(Slot(at, each) for at, each in enumerate(parts))
    try:
        result = Replay()(_combined(name, slots, detail))
    except (NotShownError, Exception):  # The real tensors then raise what the model expects.
        return None
    facts = facts_like(result, parts[0])
    plain = all(each.kind is Tensor and each.device == facts.device for each in parts)
    grad = any(each.requires_grad for each in parts)
    return facts._replace(requires_grad=grad) if plain else None
