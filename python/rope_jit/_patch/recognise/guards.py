"""What a proof has read beside tensors' values, as a function that reads it again at each call."""

import builtins
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from rope_jit import _internals
from rope_jit._internals import is_fake, is_tracing, is_transformed
from rope_jit._patch.expressions import Facts
from rope_jit._torch.sharded import is_sharded

# From the callee, the arguments and the keywords to the settings and the tensors; or to None, if
# the call is not made of the same code and kinds of objects.
Guard = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[tuple[Any, ...], Any] | None]


def modes() -> tuple[Any, ...]:
    """Return the thread's settings on which every operator depends."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )


def unfit_mode() -> str:
    """Return why no call can be taken now, if that is so."""
    if is_transformed():
        return "torch.func and forward-mode derivatives need PyTorch's own operators"
    return "torch.jit.trace is recording" if not is_dynamo_compiling() and is_tracing() else ""


def facts_of(x: Any) -> Facts:
    """Return the facts of a tensor, which may be those already."""
    if type(x) is Facts:
        return x
    kind, unfit = type(x), ""
    if kind is not Tensor and kind is not Parameter:
        if is_sharded(x):
            plain = [
                type(each).__name__ == "Shard" and each.dim < x.dim() - 1 for each in x.placements
            ]
            if not all(
                own or each.is_replicate() for own, each in zip(plain, x.placements, strict=True)
            ):
                unfit = f"it was given a DTensor that is placed as {x.placements}"
        elif not is_dynamo_compiling() and is_fake(x) and not hasattr(x, "__tensor_flatten__"):
            kind = Tensor  # A compiler hands those in.
        else:
            unfit = f"it was given a {kind.__name__}"
    if x.layout is not torch.strided or x.is_nested:
        return Facts(
            kind, (), (), x.dtype, x.device, False, "it was given a tensor without strides"
        )
    if x.device.type not in ("cuda", "cpu"):
        unfit = f"it was given a tensor on {x.device}"
    return Facts(kind, tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad, unfit)


class Reads:
    """Collects the lines of a guard. Values are named by expressions in its variables."""

    def __init__(self, traced: bool) -> None:
        self._lines: list[str] = []
        self._variables: dict[str, str] = {}
        self._constants: list[Any] = []
        self.tensors: list[str] = []
        self.settings = [f"{self.constant(modes)}()"]
        if not traced:  # The same in fewer Python calls, and all that `unfit_mode` asks.
            grad, autocast, *others = map(self.constant, (torch.is_grad_enabled, *_internals.MODES))
            holder, level = _internals.DUAL_LEVEL
            self.settings = [f"{grad}()", f"{autocast}() and {self.settings[0]}"]
            self.settings += [f"{self.constant(holder)}.{level}", *[f"{each}()" for each in others]]

    def constant(self, value: Any) -> str:
        """Return a name for an object that the guard keeps alive."""
        known = [at for at, each in enumerate(self._constants) if each is value]
        self._constants += [] if known else [value]
        return f"c{known[0] if known else len(self._constants) - 1}"

    def variable(self, expression: str) -> str:
        """Return a variable that holds the expression's value."""
        if expression not in self._variables and not expression.isidentifier():
            self._variables[expression] = f"v{len(self._variables)}"
            self._lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables.get(expression, expression)

    def require(self, condition: str) -> None:
        """Let the guard fail unless this holds."""
        if (line := f"if not ({condition}): return None") not in self._lines:
            self._lines.append(line)

    def require_same(self, expression: str, value: Any) -> None:
        if expression != self.constant(value):
            self.require(f"{expression} is {self.constant(value)}")

    def setting(self, expression: str) -> None:
        """Let the proof hold only for the present value of this."""
        self.settings += [] if expression in self.settings else [expression]

    def source(self) -> str:
        """Return the guard's text."""
        settings, tensors = (
            "".join(f"{n}, " for n in each) for each in (self.settings, self.tensors)
        )
        body = "".join(
            f"  {line}\n" for line in (*self._lines, f"return ({settings}), ({tensors})")
        )
        return f"def guard(callee, given, named):\n try:\n{body} except Exception:\n  return None\n"

    def is_like(self, other: "Reads") -> bool:
        """Tell whether both make the same guard."""
        identities = [[*map(id, each._constants)] for each in (self, other)]
        return self.source() == other.source() and identities[0] == identities[1]

    def guard(self) -> Guard:
        names = {f"c{at}": each for at, each in enumerate(self._constants)}
        return function_from(self.source(), names)


def function_from(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    """Return the one function that `source` defines, with these globals."""
    names.setdefault("__builtins__", builtins)
    # Python specialises a code object for one set of globals, so each function needs its own.
    return FunctionType(_code(source).replace(), names)


@functools.lru_cache(maxsize=512)
def _code(source: str) -> CodeType:
    code = compile(source, "<rope_jit.patch>", "exec")
    return next(each for each in code.co_consts if isinstance(each, CodeType))
