"""Results of norms and rotations that have not run yet, so that they can share a launch.

Only rewritten code holds a `Lazy`, and only where it asks for a shape or for one of `STEPS`.
Everywhere else it calls `materialise` first. It is a plain object and no tensor subclass, since a
subclass would cost every view a dispatch and could reach other people's code.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from rope_jit import _native
from rope_jit._patch import expressions
from rope_jit._patch.expressions import DTYPES, Call, Cut, Expression, Facts, NotShownError, Slot
from rope_jit._patch.recognise.guards import facts_of
from rope_jit._patch.run import programs
from rope_jit._patch.run.replay import Replay, facts_like
from rope_jit._patch.run.sources import Source, is_private

if TYPE_CHECKING:
    from rope_jit._patch.run.scope import Scope

FACTS = frozenset({"shape", "dtype", "device", "ndim", "size", "dim", "is_cuda"})
CUTS = frozenset({"split", "chunk", "narrow", "split_with_sizes"})
CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_MOVES = ("view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze", "contiguous")
_VIEWS = ("transpose", "permute", "swapaxes", "movedim", "unbind", *CUTS)
STEPS = frozenset({*_MOVES, *_VIEWS, *CASTS, "to", "type_as"})
# Planning forgets what it has decided for a value once it has decided this much.
REMEMBERED = 256


class Value:
    """What is known of a lazy tensor. Calls that are alike share it, and its plans."""

    __slots__ = ("expression", "facts", "plans")

    def __init__(self, expression: Expression, facts: Facts) -> None:
        self.expression, self.facts = expression, facts
        self.plans: dict[Any, Any] = {}

    def remember(self, key: Any, plan: Any) -> Any:
        if not is_compiling():
            if len(self.plans) >= REMEMBERED:
                self.plans.clear()
            self.plans[key] = plan
        return plan


class LazyStorage:
    """The memory of a lazy tensor and its views, which one launch will fill.

    That of a real tensor which is only being cut has a `base`, and nothing to compute.
    """

    __slots__ = (
        *("scope", "sources", "grad", "is_waiting", "root", "base", "tensor", "is_taken"),
        "__weakref__",
    )

    def __init__(
        self, scope: "Scope", root: Value, sources: dict[int, Source], is_waiting: bool
    ) -> None:
        self.scope, self.sources, self.grad = scope, sources, is_grad_enabled()
        self.is_waiting = is_waiting  # It is expected to be needed as it is, and is not taken.
        self.root: Value | None = root  # None once it is computed.
        self.base: Tensor | None = None
        self.tensor: Tensor | None = None
        self.is_taken = False  # Another lazy tensor was made of it, so it may never be needed.

    def mode(self) -> Any:
        """Return a context with the gradient mode in which the model asked for the tensor."""
        if self.grad and not is_compiling() and torch.is_inference_mode_enabled():
            return torch.inference_mode(False)
        return torch.set_grad_enabled(self.grad)

    def needs_copy(self) -> bool:
        """Tell whether other code could write to a q or a k that the launch will read."""
        return any(each[0].dim() > 2 and not is_private(each) for each in self.sources.values())

    def take(self) -> None:
        self.is_waiting, self.is_taken = False, True


class Lazy:
    """A view of a storage's tensor, by `steps` from it."""

    __slots__ = ("_tensor", "root", "steps", "storage", "value")

    def __init__(self, storage: LazyStorage, value: Value, steps: tuple[Any, ...]) -> None:
        self.storage, self.root, self.value, self.steps = storage, storage.root, value, steps
        self._tensor: Tensor | None = None

    def current(self) -> Value | None:
        """Return the value, unless the tensor is real by now or should be."""
        storage = self.storage
        if (
            storage.root is None
            or self._tensor is not None
            or storage.grad is not is_grad_enabled()
        ):
            return None
        if self.root is not storage.root:  # The storage's tensor was written to.
            value = self.root = storage.root
            for key in self.steps:
                value = _results(value, key)[0][0][0]
            self.value = value
        return self.value

    def tensor(self) -> Tensor:
        """Return the tensor, the same one each time."""
        if self._tensor is None:
            storage = self.storage
            if storage.base is None and storage.tensor is None:
                storage.scope.compute(storage)
            x: Any = storage.tensor if storage.base is None else storage.base
            if self.steps:
                with storage.mode():
                    for name, given, named in self.steps:
                        x = expressions.invoke(name, (x, *expressions.decode(given)), dict(named))
            self._tensor = x
        return self._tensor

    def step(self, name: str, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Do what the method, or one of `expressions.FUNCTIONS`, would."""
        if not is_dynamo_compiling() and (views := EAGER.view(self, name, given, named)):
            return views
        value, storage = self.current(), self.storage
        key = name, expressions.encode(given), expressions.encode([*named.items()])
        gathers = name == "index" and _has_list(given[0])
        found = None if value is None or gathers or not _is_plain(key) else _results(value, key)
        if found is None:
            return expressions.invoke(name, (self.tensor(), *materialise(given)), named)
        results, kind = found
        if kind in ("view", "views"):
            views = [Lazy(storage, each, (*self.steps, step)) for each, step in results]
            return views[0] if kind == "view" else tuple(views)
        if kind == "same":
            return self
        copy = storage.scope.lazy(results[0][0], storage.sources, storage.is_waiting)
        storage.take()
        return copy

    def __getitem__(self, index: Any) -> Any:
        return self.step("index", (index,), {})

    def __iter__(self) -> Iterator[Any]:
        yield from self.step("unbind", (), {})

    def to(self, *given: Any, **named: Any) -> Any:
        dtype, is_cast = self.dtype, True
        for each in (*given, *named.values()):
            if isinstance(each, (Tensor, Lazy, torch.dtype)):
                dtype = each if isinstance(each, torch.dtype) else each.dtype
            if not isinstance(each, torch.dtype):
                device = each.device if isinstance(each, (Tensor, Lazy)) else each
                is_cast = is_cast and isinstance(device, torch.device) and device == self.device
        if is_cast and dtype in DTYPES:
            return self.step("to", (dtype,), {})
        return self.tensor().to(*materialise(given), **named)

    def type_as(self, other: Any) -> Any:
        return self.to(other)

    def _facts(self) -> Any:
        return self.value.facts if self._tensor is None else self._tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._facts().shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._facts().dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self._facts().device  # type: ignore[no-any-return]

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self._facts().shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _method(name: str) -> Any:
    def method(self: Lazy, *given: Any, **named: Any) -> Any:
        return self.step(name, given, named)

    return (lambda self, **named: self.to(CASTS[name], **named)) if name in CASTS else method


for _name in (*_MOVES, *_VIEWS, *CASTS):
    setattr(Lazy, _name, _method(_name))


def _describe(x: Any) -> Any:
    return x.current() if type(x) is Lazy else isinstance(x, Tensor) and facts_of(x)


EAGER = _native.Sites(Lazy, LazyStorage, _describe)


def _has_list(index: Any) -> bool:
    return type(index) is list or (type(index) is tuple and list in map(type, index))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple or type(value) is Cut:
        return all(_is_plain(each) for each in value)
    is_number = isinstance(value, (int, torch.SymInt)) and type(value) is not bool
    return is_number or value is None or value is ... or isinstance(value, (str, torch.dtype))


def _part(key: tuple[Any, ...], at: int) -> tuple[Any, ...]:
    """Return the step for one result of a step that has several."""
    return "part", (key[0], at, *key[1]), key[2]


def _results(value: Value, key: tuple[Any, ...]) -> Any:
    """Return each result's value and step, and what they are; or None if it cannot be lazy."""
    if not is_compiling() and key in value.plans:
        return value.plans[key]
    found, kind = programs.planned(_plan_step, value.facts, key)
    keys = [_part(key, at) if kind == "views" else key for at in range(len(found))]
    values = [
        Value(Call(name, (value.expression, *given), named), found[at])
        for at, (name, given, named) in enumerate(keys)
    ]
    return value.remember(key, ([*zip(values, keys, strict=True)], kind) if values else None)


def _plan_step(facts: Facts, key: tuple[Any, ...]) -> tuple[tuple[Facts, ...], str]:
    replay, slot = Replay(), Slot(0, facts)
    try:
        x, result = replay(slot), replay(Call(key[0], (slot, *key[1]), key[2]))
    except (NotShownError, Exception):  # The real tensor then raises what the model expects.
        return (), ""
    results = result if isinstance(result, tuple | list) else [result]
    copies = any(each.memory is not x.memory for each in results)
    if copies and (results is result or facts.kind is not Tensor):
        return (), ""
    kind = "views" if results is result else "same" if result is x else "copy" if copies else "view"
    return tuple(facts_like(each, facts) for each in results), kind


def materialise(value: Any) -> Any:
    """Return `value` with a tensor for each `Lazy`, which nothing but a tuple may contain."""
    if type(value) is Lazy:
        return value.tensor()
    if type(value) is tuple and _holds_lazy(value):
        return tuple([materialise(each) for each in value])
    return value


def _holds_lazy(values: tuple[Any, ...]) -> bool:
    for each in values:  # noqa: SIM110
        if type(each) is Lazy or (type(each) is tuple and _holds_lazy(each)):
            return True
    return False


def like(value: Any) -> Any:
    """Return for a `Lazy` a tensor that is good only for its dtype and device."""
    if type(value) is Lazy:
        return torch.empty(0, dtype=value.dtype, device=value.device)
    return materialise(value)
