"""Running a model's function so that it can have no effect, and noting all that it reads.

The function's own bytecode runs, with other globals, closure and builtins. Tensors are phantoms,
plain values are themselves, and every other object is an `Outside`. So it reaches nothing real but
what `trusted` lists, and only the branches that this call takes need to be pure.
"""

import builtins
import copy
import dis
import enum
import functools
import itertools
import sys
import typing
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from rope_jit import _internals
from rope_jit._native import has_hooks
from rope_jit._patch.callees import RECORD, class_forward, is_library, is_plain
from rope_jit._patch.expressions import Facts, Slot
from rope_jit._patch.recognise import trusted
from rope_jit._patch.recognise.grids import Grid
from rope_jit._patch.recognise.guards import Reads, facts_of, function_from
from rope_jit._patch.recognise.outside import Frozen, Outside, Path, parts
from rope_jit._patch.recognise.phantoms import Phantom, Recorder
from rope_jit._patch.recognise.reflection import REFLECTION
from rope_jit._patch.recognise.sizes import Sizes

HOOKED = "it has a hook"
_MOST_INTEGERS = 256
_MOST_CALLS = 512
# The code of PyTorch's decorators, and the variable that holds their context.
_DECORATORS = {
    torch.autocast("cpu", enabled=False)(lambda: None).__code__: "autocast_instance",
    torch.no_grad()(lambda: None).__code__: "ctx_factory",
}


class _Globals(dict[str, Any]):
    """It starts empty, so that Python asks for each global that is read."""

    def __init__(self, sandbox: "Sandbox", function: Path) -> None:
        super().__init__(__builtins__={"__import__": sandbox.imported})
        self.sandbox, self.function, self.is_library = sandbox, function, is_library(function.value)

    def __missing__(self, name: str) -> Any:
        return self.sandbox.read_global(self.function, name)


class Sandbox:
    """With `traced`, Dynamo can trace the guard. With `guessed`, devices are ignored."""

    def __init__(self, traced: bool, guessed: bool, exact: bool, general: bool) -> None:
        self.traced, self._guessed, self._exact = traced, guessed, exact
        self.reads, self.recorder = Reads(traced), Recorder(_where, self._read_integers, general)
        self._sizes = Sizes() if general else None
        self.inputs: list[Phantom] = []
        self.grids: list[Grid] = []
        self.numbers: list[int] = []  # The ints that it has read.
        self._tensors: list[Any] = []
        self._wrapped: dict[str, Any] = {}
        self._objects: list[tuple[Path, Any]] = []
        self._compares_objects, self._calls = False, 0

    def run(self, callee: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Return the result of a call, or raise `NotShownError`."""
        self.reads.require(f"len(given) == {len(given)}")
        self.reads.require(f"len(named) == {len(named)}" if named else "not named")
        try:
            arguments = [
                self.wrap(Path(given, "given", "argument").item(n)) for n in range(len(given))
            ]
            keywords = {key: self.wrap(Path(named, "named", "argument").item(key)) for key in named}
            function = self.wrap(Path(callee, "callee", getattr(callee, "__name__", "self")))
            with self.recorder:
                self.recorder.hides_sizes = self._sizes is not None
                result = function(*arguments, **keywords)
                self.recorder.hides_sizes = False
            self._watch_identities()
        except Exception as error:
            text = str(error).partition("\n")[0]
            self.refuse(f"it raises {type(error).__name__}: {text}{_raised(error.__traceback__)}")
        finally:  # This object is part of a cycle, and so must not be the last to hold them.
            self._tensors.clear()
            for _, each in self._objects:
                if type(each) is Outside:
                    object.__delattr__(each, "parts")
            self._objects.clear()
            self._wrapped.clear()
        if self.recorder.refusal is not None:
            self.refuse(self.recorder.refusal)
        if self.recorder.uses_default_dtype:
            self.reads.setting(f"{self.reads.constant(torch.get_default_dtype)}()")
        return result

    def refuse(self, what: str) -> NoReturn:
        """Leave the call to the model."""
        self.recorder.refuse(what)

    def watched(self, path: Path) -> Path:
        """Have the guard check that an object is still the same code, or of the same class."""
        value, name = path.value, self.reads.variable(path.expression)
        if type(value) is FunctionType and not self.traced:
            self.reads.require_same(f"{name}.__code__", value.__code__)
        elif isinstance(value, FunctionType | type | ModuleType) or trusted.is_pure(value):
            self.reads.require_same(name, value)
        elif type(value) is MethodType:
            self.reads.require(f"isinstance({name}, {self.reads.constant(MethodType)})")
        elif type(value) is not super:
            self.reads.require_same(f"type({name})", type(value))
        return path._replace(expression=name)

    def wrap(self, path: Path, is_constant: bool = False) -> Any:
        """Return what the function gets for a value."""
        value = path.value
        if is_constant and (is_plain(value) or trusted.is_pure(value)):
            return value
        if is_constant and not callable(value):
            path = path._replace(expression=self.reads.constant(value))
        if path.expression not in self._wrapped:
            self._wrapped[path.expression] = self._wrap(path)
        return self._wrapped[path.expression]

    def _wrap(self, path: Path) -> Any:
        value = path.value
        if isinstance(value, torch.SymFloat | torch.SymBool):
            value = float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if is_plain(value) or isinstance(value, enum.Enum):
            self.reads.setting(self.reads.variable(path.expression))
            self.numbers += [value] if type(value) is int else []
            return value
        if isinstance(value, Tensor | Facts):
            return self._input(path)
        path = self.watched(path)
        if trusted.is_pure(value):
            return value
        if type(value) in (tuple, list):
            self.reads.require(f"len({path.expression}) == {len(value)}")
            items = [self.wrap(path.item(at)) for at in range(len(value))]
            if type(value) is tuple:
                return tuple(items)
            frozen, reason = Frozen(items), f"it writes to `{path.name}`"
            frozen.refuse = lambda: self.refuse(reason)
            return frozen
        for known, outside in self._objects:
            if known.value is value:
                self.reads.require(f"{path.expression} is {known.expression}")
                return outside
        self._objects.append((path, Outside(self, path)))
        return self._objects[-1][1]

    def _input(self, path: Path) -> Phantom:
        facts, name = facts_of(path.value), self.reads.variable(path.expression)
        if self._guessed:
            facts = facts._replace(kind=Tensor, device=torch.device("cpu"), unfit="")
        self.reads.tensors.append(name)
        if facts.unfit:
            self.refuse(facts.unfit)
        facts = facts if self._sizes is None else self._sizes.general(facts)
        self.inputs.append(self.recorder.input(Slot(len(self.inputs), facts)))
        self._tensors.append(path.value)
        self._objects.append((path._replace(expression=name), self.inputs[-1]))
        return self.inputs[-1]

    def _read_integers(self, number: int) -> Tensor | None:
        """A few integers, such as the sizes of a grid, count as settings."""
        x, slot = self._tensors[number], self.inputs[number].memory.slot
        is_small = type(x) is Tensor and x.numel() <= _MOST_INTEGERS
        if (
            self.traced
            or self._sizes
            or slot is None
            or not is_small
            or x.is_floating_point()
            or x.is_complex()
        ):
            return None
        self.reads.require(f"{self.reads.tensors[number]}.numel() == {x.numel()}")
        self.reads.setting(f"tuple({self.reads.tensors[number]}.flatten().tolist())")
        with _internals.outside_python_dispatch():
            x = x.cpu()
            if x.shape[1:] == (3,) and all(grid.slot is not slot for grid in self.grids):
                self.grids.append(Grid(slot, x.tolist()))
        return typing.cast(Tensor, x)

    def _watch_identities(self) -> None:
        """The function may have asked whether two objects are one, as in `k is q`."""
        paths = [path for path, _ in self._objects if not callable(path.value)]
        for one, other in itertools.combinations(paths if self._compares_objects else (), 2):
            tensors = [isinstance(each.value, Tensor | Facts) for each in (one, other)]
            if all(tensors) or type(one.value) is type(other.value):
                self.reads.setting(f"{one.expression} is {other.expression}")
                if one.value is other.value:
                    self.refuse("it compares objects, and was given one tensor twice")

    def read_global(self, function: Path, name: str) -> Any:
        """Return what a function gets for one of its globals, or for a builtin."""
        scope = function.value.__globals__
        if name in scope:
            expression = f"{function.expression}.__globals__[{name!r}]"
            if self.traced:
                getter = function_from(f"lambda: {name}", scope)
                expression = f"{self.reads.constant(getter)}()"
            return self.wrap(Path(scope[name], expression, name), is_library(function.value))
        value = getattr(builtins, name, None)
        if isinstance(value, type) and issubclass(value, BaseException):
            self.refuse(f"it raises or catches {name}")
        if name in REFLECTION:
            return functools.partial(REFLECTION[name], self)
        return value if trusted.is_pure(value) else self.refuse(f"it uses `{name}`")

    def imported(self, name: str, *rest: Any) -> Any:
        """Stand for `__import__`, of a module that is loaded already."""
        *_, names, level = rest
        if level or name not in sys.modules:
            self.refuse(f"it imports `{name}`")
        name = name if names else name.partition(".")[0]
        return self.wrap(Path(sys.modules[name], "", name), is_constant=True)

    def call(self, path: Path, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call an object from outside."""
        value, self._calls = path.value, self._calls + 1
        if self._calls > _MOST_CALLS:
            self.refuse("it makes too many calls")
        if (row := trusted.row_of(value)) is not None:
            return self._call_trusted(row, path, given, named)
        if isinstance(value, Module) and type(value).__call__ is Module.__call__:
            return self._call_module(path, given, named)
        if type(value) is MethodType:
            owner = self.wrap(path.attribute("__self__")._replace(name="self"))
            function = path.attribute("__func__")._replace(name=path.name)
            return self.wrap(function)(owner, *given, **named)
        if type(value) is functools.partial:
            keywords = path.attribute("keywords")
            self.reads.require(f"len({keywords.expression}) == {len(keywords.value)}")
            named = {key: self.wrap(keywords.item(key)) for key in keywords.value} | named
            first = [self.wrap(path.attribute("args").item(at)) for at in range(len(value.args))]
            self.reads.require(f"len({path.expression}.args) == {len(first)}")
            return self.wrap(path.attribute("func"))(*first, *given, **named)
        if type(value) is FunctionType:
            return self._call_function(path, given, named)
        if isinstance(value, type | BuiltinFunctionType) or not isinstance(
            type(value).__call__, FunctionType
        ):
            self.refuse(f"it calls `{path.name}`")
        method = Path(type(value).__call__, f"type({path.expression}).__call__", path.name)
        return self.wrap(method)(self.wrap(path), *given, **named)

    def _call_trusted(self, row: trusted.Row, path: Path, given: Any, named: dict[str, Any]) -> Any:
        if trusted.is_autograd_apply(path.value):
            self.watched(path.attribute("__self__"))
        else:
            self.reads.require_same(path.expression, path.value)
        if reason := trusted.distrust(row):
            self.refuse(reason)
        if row.formula is not None:
            if self._exact:
                self.refuse(f"the very bits of {row.name} are not known")
            return row.formula(*given, **named)
        paths = [
            parts(each)[1] if type(each) is Outside else Path(each, self.reads.constant(each), "")
            for each in (*given, *named.values())
        ]
        keys = [""] * len(given) + [f"{key}=" for key in named]
        text = ", ".join(key + each.expression for key, each in zip(keys, paths, strict=True))
        values = [each.value for each in paths]
        value = path.value(
            *values[: len(given)], **dict(zip(named, values[len(given) :], strict=True))
        )
        return self.wrap(Path(value, f"{path.expression}({text})", f"{path.name}()"))

    def _call_module(self, path: Path, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        module, name, use = path.value, path.expression, self.reads.constant
        self.reads.setting(f"{use(_internals.has_hooks if self.traced else has_hooks)}({name})")
        if _internals.has_hooks(module):
            self.refuse(HOOKED)
        own = f"{name}.__dict__" if self.traced else self.reads.variable(f"{name}.__dict__")
        self.reads.require(f"'forward' {'in' if 'forward' in vars(module) else 'not in'} {own}")
        if "forward" in vars(module):
            return self.wrap(path.attribute("forward"))(*given, **named)
        getter = (
            f"{use(class_forward)}({name})" if RECORD in vars(module) else f"type({name}).forward"
        )
        forward = self.watched(Path(class_forward(module), getter, f"{path.name}.forward"))
        if trusted.hub_function(forward.value) is None:
            return self.call(forward, (self.wrap(path), *given), named)
        active = forward.value.__globals__.get("_ACTIVE_KERNEL_FUNCS")
        self.reads.setting(f"{use(trusted.hub_is_idle)}({name}, {use(active)})")
        if not trusted.hub_is_idle(module, active):
            self.refuse("it has a hook, or a kernel from the Hub is in its place")
        cell = forward.value.__code__.co_freevars.index("func")
        return self.wrap(self._cell(forward, cell))(*given, **named)

    def _cell(self, function: Path, at: int) -> Path:
        cell, name = function.value.__closure__[at], function.value.__code__.co_freevars[at]
        expression = f"{function.expression}.__closure__[{at}].cell_contents"
        if self.traced:
            getter = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))
            expression = f"{self.reads.constant(getter)}()"
        return Path(cell.cell_contents, expression, name)

    def _call_function(self, path: Path, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        function, code = path.value, path.value.__code__
        if trusted.is_accelerate_forward(function):
            return trusted.placing_forward(*given, **named)
        if (inner := _internals.uncompiled(function)) is not None:
            self.reads.require_same(path.expression, function)
            return self.wrap(Path(inner, self.reads.constant(inner), path.name))(*given, **named)
        if code in _DECORATORS:
            return self._call_decorated(path, given, named)
        if is_library(function) and not function.__globals__["__name__"].startswith(
            "torch.nn.modules."
        ):
            self.refuse(f"it calls `{path.name}`")

        self._compares_objects |= _compares_objects(code)
        scope, closure = _Globals(self, path), enumerate(function.__closure__ or ())
        cells = [CellType(self.wrap(self._cell(path, at))) for at, _ in closure]
        before = [cell.cell_contents for cell in cells]
        copied = FunctionType(code, scope, code.co_name, None, tuple(cells))
        first = code.co_argcount - len(function.__defaults__ or ())
        if function.__defaults__:
            defaults = path.attribute("__defaults__")
            copied.__defaults__ = tuple(
                None
                if first + at < len(given) or name in named
                else self.wrap(defaults.item(at)._replace(name=name))
                for at, name in enumerate(code.co_varnames[first : code.co_argcount])
            )
        copied.__kwdefaults__ = {
            name: self.wrap(path.attribute("__kwdefaults__").item(name)._replace(name=name))
            for name in function.__kwdefaults__ or ()
            if name not in named
        }
        result = copied(*given, **named)
        written = [name for name in scope if not name.startswith("__")]
        for name, cell, old in zip(code.co_freevars, cells, before, strict=True):
            written += [] if cell.cell_contents is old else [name]
        if written:
            self.refuse(f"it writes to `{written[0]}`")
        return result

    def _call_decorated(self, path: Path, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Run a function under the autocast or the gradient mode with which it is decorated."""
        self.reads.require_same(path.expression, path.value)
        names = path.value.__code__.co_freevars
        context = path.value.__closure__[
            names.index(_DECORATORS[path.value.__code__])
        ].cell_contents
        context = getattr(context, "__self__", context)
        if not trusted.is_pure(type(context)):
            self.refuse(f"`{path.name}` runs under {type(context).__name__}")
        with copy.copy(context) if isinstance(context, torch.autocast) else type(context)():
            return self.wrap(self._cell(path, names.index("func")))(*given, **named)


@functools.lru_cache(maxsize=1024)
def _compares_objects(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    inner = any(_compares_objects(each) for each in code.co_consts if isinstance(each, CodeType))
    return inner or any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for before, step in itertools.pairwise(steps)
    )


def _line(code: CodeType, number: int | None) -> str:
    return f" (line {number} of {PurePath(code.co_filename).name})"


def _where() -> str:
    """Name the innermost line of the model's that is running."""
    frame: Any = sys._getframe()
    while frame is not None and not _is_models(frame):
        frame = frame.f_back
    return "" if frame is None else _line(frame.f_code, frame.f_lineno)


def _raised(trace: TracebackType | None) -> str:
    if trace is None:
        return ""
    own = _line(trace.tb_frame.f_code, trace.tb_lineno) if _is_models(trace.tb_frame) else ""
    return _raised(trace.tb_next) or own


def _is_models(frame: Any) -> bool:
    return type(frame.f_globals) is _Globals and not frame.f_globals.is_library
