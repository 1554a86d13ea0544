"""Plans as Python functions, which are quick to call and which Dynamo can trace.

Dynamo cannot trace a proof or a planner. It calls them while it traces, on its own symbolic sizes,
so that each comparison which they make becomes a guard of the compiled graph.
"""

import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from rope_jit import _apply, _internals
from rope_jit._patch import expressions
from rope_jit._patch.expressions import Call, Cut, Slot
from rope_jit._patch.recognise.guards import function_from
from rope_jit._patch.run.launches import Program
from rope_jit._patch.run.sources import make_private

# What was made for Dynamo, which finds each function here by its name.
_MADE = ModuleType("rope_jit_programs")
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
_latest, _graphs = [""], itertools.count()


class _Printer:
    """Writes plain values as Python. Symbolic sizes are taken from where `given` has them."""

    def __init__(self, given: Any = None) -> None:
        self.names: dict[str, Any] = {}
        self._sizes: dict[Any, str] = {}
        self._find_sizes(given, "given")

    def _find_sizes(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            value, path = value.shape, f"{path}.shape"
        if isinstance(value, torch.SymInt):
            number, symbol = _internals.formula_of(value).as_coeff_Add()
            self._sizes.setdefault(symbol, f"({path} - {number})" if number else path)
        for at, each in enumerate(value if isinstance(value, tuple | list) else ()):
            self._find_sizes(each, f"{path}[{at}]")

    def _formula(self, formula: Any) -> str:
        if formula.is_Integer or formula in self._sizes:
            return str(formula) if formula.is_Integer else self._sizes[formula]
        sign = {"Add": "+", "Mul": "*", "FloorDiv": "//", "Pow": "**"}[type(formula).__name__]
        return f"({f' {sign} '.join(map(self._formula, formula.args))})"

    def name(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def data(self, value: Any, item: Callable[[Any], str] | None = None) -> str:
        """Return an expression for a plain value."""
        if isinstance(value, torch.SymInt) and self._sizes:
            try:
                return self._formula(_internals.formula_of(value))
            except KeyError:  # The graph then holds for this size alone.
                return str(int(value))
        if type(value) in (type(None), bool, int, str) or (
            type(value) is float and math.isfinite(value)
        ):
            return repr(value)
        if not isinstance(value, tuple):
            return self.name(value)
        items = "".join(f"{(item or self.data)(each)}, " for each in value)
        return f"{self.name(type(value)) if hasattr(value, '_fields') else ''}({items})"

    def run(self, value: Any) -> str:
        """Return the code that computes an expression from `sources`."""
        if type(value) is Slot:
            return f"sources[{value.number}][0]" if value.number >= 0 else f"t{-value.number}"
        if type(value) is Cut:
            return f"slice({', '.join(map(self.data, value[:3]))})"
        if type(value) is not Call:
            return self.data(value, self.run)
        given = [self.run(each) for each in value.arguments]
        if value.name == "launch":
            options = "".join(f"{key!r}: {self.run(each)}, " for key, each in value.keywords)
            return f"{self.name(_apply)}.dispatch(({', '.join(given)},), {{{options}}})"
        given += [f"{key}={self.run(each)}" for key, each in value.keywords]
        if value.name == "index":
            return f"{given[0]}[{given[1]}]"
        if value.name in expressions.FUNCTIONS:
            return f"{self.name(expressions.FUNCTIONS[value.name])}({', '.join(given)})"
        if value.name.startswith("aten."):
            return f"{self.name(torch)}.ops.{value.name}({', '.join(given)})"
        return f"{given[0]}.{value.name}({', '.join(given[1:])})"


def function_of(value: Any, given: Any = None) -> Callable[..., Any]:
    """Return a function that runs a program, or that returns any other plain value."""
    printer, lines = _Printer(given), []
    if type(value) is Program:
        lines += [f"{printer.name(make_private)}(sources[{number}])" for number in value.private]
        for results, step, prepared in value.steps:
            targets = "".join(f"t{-number}{', ' * (step.name == 'launch')}" for number in results)
            attempt = ""
            if prepared:
                inputs = ", ".join(map(printer.run, prepared[1:]))
                attempt = f"{printer.name(prepared[0])}({inputs}) or "
            lines.append(f"{targets} = {attempt}{printer.run(step)}")
        lines.append(f"return {printer.run(value.results)}")
    else:
        lines.append(f"return {printer.data(value)}")
    body = "".join(f" {line}\n" for line in lines)
    return function_from(f"def run(given, sources):\n{body}", printer.names)


def planned(planner: Callable[..., Any], *given: Any) -> Any:
    """Return `planner(*given)`, a plain value of plain values."""
    if is_dynamo_compiling():
        _internals.while_tracing(_plan_for_dynamo, (planner, given))
        return latest()(given, None)
    return _plan_eagerly(planner, given)


@untraced
def _plan_eagerly(planner: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    """After a graph break, Dynamo would take up the planner's frames."""
    with _internals.unobserved(is_compiling()):
        return planner(*given)


def run_traced(planner: Callable[..., Program], given: tuple[Any, ...], sources: Any) -> Any:
    """Return the results of the program `planner(*given)`, while Dynamo traces."""
    _internals.while_tracing(_plan_for_dynamo, (planner, given))
    return latest()(given, sources)


def _plan_for_dynamo(memo: dict[Any, Any], planner: Callable[..., Any], given: Any) -> None:
    key = planner, torch.is_grad_enabled(), repr(given)
    if key not in memo:
        with _internals.unobserved(True):
            memo[key] = publish(planner(*given), given)
    _latest[0] = memo[key]


def publish(value: Any, given: Any) -> str:
    """Make the function that `latest` returns next, and return its name."""
    _latest[0] = f"f{len(vars(_MADE))}"
    setattr(_MADE, _latest[0], function_of(value, given))
    return _latest[0]


def recall(name: str) -> None:
    """Have `latest` return an earlier function."""
    _latest[0] = name


def current_graph() -> str:
    """Return, in traced code, a name that no other graph has."""
    _internals.while_tracing(_note_graph, ())
    return _latest_name()


def _note_graph(memo: dict[Any, Any]) -> None:
    recall(memo.setdefault("graph", f"g{next(_graphs)}"))


def is_opaque(value: Any) -> bool:
    """Tell, in traced code, whether Dynamo cannot even say what type a value has."""
    _internals.while_tracing(_note_opaque, (value,))
    return not _latest_name()


def _note_opaque(memo: dict[Any, Any], value: Any) -> None:
    recall("" if type(value) is object else "known")


@_internals.constant_to_dynamo
def _latest_name() -> str:
    return _latest[0]


def latest() -> Callable[..., Any]:
    """Return, in traced code, the function that was just made."""
    found: Callable[..., Any] = getattr(_MADE, _latest_name())
    return found
