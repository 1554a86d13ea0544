"""Proofs for made-up arguments, before the model has run.

They pick the calls that get a site, and set what the report expects. Each real call has its own.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rope_jit._internals import has_hooks
from rope_jit._patch.callees import is_plain, resolve
from rope_jit._patch.expressions import Facts, strides_in
from rope_jit._patch.recognise import norms, proof
from rope_jit._patch.recognise.proof import NORM, ROTATION, Question, Verdict

# Stands for an argument whose value shows only when the model runs.
OPEN: Any = type("Open", (), {"__repr__": lambda self: "OPEN"})()
UNDECIDED = "no made-up arguments showed it to be a rotation, so the first run decides"

_B, _H, _S, _D = 2, 3, 7, 12
# Most functions are no rotation, so one that does not look like it gets only the usual arguments.
_FEW_SHAPES, _FEW_RESULTS, _MOST_GUESSES = 56, 6, 1024
_TABLE_ROWS: tuple[tuple[int, ...], ...]
_TABLE_ROWS = ((_S,), (_B, _S), (1, _S, 1), (1, 1, _S), (_S, 1), (_B, _H, _S), (_S, _H))
# Reasons that other arguments would not change.
_FINAL = (
    "it writes",
    "it calls",
    "it uses",
    "it draws",
    "it enters",
    "it has a hook",
    "it imports",
)


def _tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Facts:
    return Facts(
        Tensor, shape, strides_in(range(len(shape)), shape), dtype, torch.device("cpu"), False
    )


class Guesser:
    """Calls of the same code on objects with the same sizes share an answer."""

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self._answers: dict[Any, Any] = {}

    def _key(self, wanted: str, callee: Any, given: Any, named: dict[str, Any]) -> tuple[Any, ...]:
        function, owner = resolve(callee)
        values = [*(given or ()), *named.values()]
        known = [each if is_plain(each) else getattr(each, "shape", type(each)) for each in values]
        own = [x.shape for x in owner.parameters()] if isinstance(owner, Module) else []
        replaced = isinstance(owner, Module) and (has_hooks(owner), "forward" in vars(owner))
        return (
            wanted,
            id(function),
            type(owner),
            replaced,
            given is None,
            *named,
            repr((known, own)),
        )

    def norm(self, callee: Any, given: list[Any], named: dict[str, Any]) -> tuple[str | None, str]:
        """Return the kind of a norm of the first argument, or else why it is none."""
        key = self._key(NORM, callee, given, named)
        if key not in self._answers:
            verdicts = [
                self._prove(NORM, False, callee, given, named, each)
                for each in _norm_fillings(callee, given, named)
            ]
            best = min(verdicts, key=lambda each: bool(each.reason))
            kind = None if best.reason else norms.NAMES[best.results[0][0][3]]  # type: ignore[index]
            self._answers[key] = callee, kind, best.reason
        return self._answers[key][1:]  # type: ignore[no-any-return]

    def rotation(
        self, callee: Any, given: list[Any] | None, named: dict[str, Any], is_likely: bool
    ) -> tuple[bool, str | None]:
        """Tell whether it rotates for some values of what is OPEN, and why it may be left."""
        key = self._key(ROTATION, callee, given, named)
        if key not in self._answers:
            given = _required(callee, named) if given is None else given
            self._answers[key] = callee, *self._rotation(callee, given, named, is_likely)
        return self._answers[key][1:]  # type: ignore[no-any-return]

    def _rotation(
        self, callee: Any, given: list[Any], named: dict[str, Any], is_likely: bool
    ) -> tuple[bool, str | None]:
        values = [*given, *named.values(), *getattr(resolve(callee)[1], "__dict__", {}).values()]
        sizes = [
            each.shape[-1] if isinstance(each, Tensor) and each.dim() else each for each in values
        ]
        widths = sorted(
            {n for n in sizes if type(n) is int and 4 < n <= norms.WIDEST_HEAD and n % 2 == 0}
        )
        count = sum(each is OPEN for each in (*given, *named.values()))
        tried = 0
        for width in (_D, *widths[-2:]):
            completed = 0
            fillings = _fillings(count, width, None if is_likely else _FEW_SHAPES)
            for filling in itertools.islice(fillings, _MOST_GUESSES - tried):
                verdict = self._prove(ROTATION, False, callee, given, named, filling)
                if not verdict.reason:
                    verdict = self._prove(ROTATION, self.exact, callee, given, named, filling)
                    return True, verdict.reason or None
                if verdict.reason.startswith(_FINAL) or "the releases" in verdict.reason:
                    return False, verdict.reason
                tried, completed = tried + 1, completed + verdict.is_pure
                if completed == _FEW_RESULTS and not is_likely:
                    break
        return False, UNDECIDED

    def _prove(
        self, wanted: str, exact: bool, callee: Any, given: Any, named: Any, filling: list[Any]
    ) -> Verdict:
        rest = iter(filling)
        given = tuple(next(rest) if each is OPEN else each for each in given)
        named = {key: next(rest) if each is OPEN else each for key, each in named.items()}
        with torch.no_grad():
            return proof.prove(Question(wanted, exact, guessed=True), callee, given, named)[1]


def _required(callee: Any, named: dict[str, Any]) -> list[Any]:
    function, owner = resolve(callee)
    parameters = list(inspect.signature(function).parameters.values())[owner is not None :]
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [OPEN for each in positional if each.default is each.empty and each.name not in named]


def _norm_fillings(callee: Any, given: list[Any], named: dict[str, Any]) -> Iterator[list[Any]]:
    owner, values = resolve(callee)[1], [*given, *named.values()]
    values += [*owner.parameters(), *vars(owner).values()] if isinstance(owner, Module) else []
    shapes = [tuple(x.shape) for x in values if isinstance(x, Tensor) and x.dim() in (1, 2)]
    shapes += [x for x in values if type(x) is tuple and len(x) == 1 and type(x[0]) is int]
    shapes += [(x,) for x in values if type(x) is int and x > 1]
    others = sum(each is OPEN for each in (*given, *named.values())) - 1
    for shape in dict.fromkeys([*shapes[:2], (_D,)]):
        x = _tensor(_B, _S, *(_H, *shape)[-2:])
        for other in [(shape[-1],), _tensor(*shape), 1e-6] if others else [None]:
            yield [x, *[other] * others]


def _fillings(count: int, width: int, most: int | None) -> Iterator[list[Any]]:
    """Yield `count` arguments: what is rotated, its tables, and whatever else there is."""
    shapes = (_B, _H, _S, width), (_B, _S, _H, width), (_S, _H, width), (_B, _S, _H * width)
    others = None, 1, _tensor(_B, _S, dtype=torch.int64), _tensor(_B, _S, 2, dtype=torch.int64)
    for spare, tables_first in ((0, False), (1, False), (0, True), (2, False)):
        for tables, shape in itertools.islice(itertools.product(_tables(width), shapes), most):
            tensors = [_tensor(*shape) for _ in range(count - spare - len(tables))]
            for other in others[: 4 if spare and not most else 1] if 0 < len(tensors) < 4 else ():
                yield tables + tensors if tables_first else tensors + tables + [other] * spare


def _tables(width: int) -> Iterator[list[Any]]:
    pairs = width // 2
    yield []
    yield [torch.tensor([[1, 2, 3]] * _B, device="cpu"), _tensor(64, pairs, dtype=torch.complex128)]
    for rows in _TABLE_ROWS:
        yield [_tensor(*rows, width), _tensor(*rows, width)]
        yield from ([_tensor(*rows, pairs, 2, 2)], [_tensor(*rows, pairs, dtype=torch.complex64)])
    for columns, rows in itertools.product((pairs, width, _H * width), _TABLE_ROWS):
        both = _tensor(*rows, columns), _tensor(*rows, columns)
        yield from ([*both], [both], [both[0]])
    for last, rows in itertools.product(((pairs, 2), (2 * width,)), _TABLE_ROWS):
        yield [_tensor(*rows, *last)]
