"""What a forward did, seen from outside: the census does not take the word of `patch` for it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from census.case import Case
from rope_jit import _apply

ROTARY_NAME = re.compile(r"rotary|rotate|(?<![a-z])rope", re.IGNORECASE)
NORM_NAME = re.compile(r"norm", re.IGNORECASE)
COPIES = (torch.ops.aten._to_copy, torch.ops.aten.clone, torch.ops.aten.cat)


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Results(TorchDispatchMode):
    """Knows the memory that holds certain results, or a copy of them."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[int, Tensor] = {}

    def add(self, value: Any) -> None:
        self.kept |= {x.untyped_storage().data_ptr(): x for x in tensors(value) if x.numel()}

    def among(self, value: Any) -> list[Tensor]:
        return [x for x in tensors(value) if x.untyped_storage().data_ptr() in self.kept]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if getattr(op, "overloadpacket", None) in COPIES and self.among(args):
            self.add(result)
        return result


def has_norm(case: Case) -> bool:
    """Tell whether only views and copies lie between a norm and a rotation, in either order.

    Both are known here by their names, which `patch` does not go by.
    """
    normed, rotated, given, found = _Results(), _Results(), {}, []

    def trace(frame: FrameType, event: str, result: Any) -> None:
        if event not in ("call", "return"):
            return
        name = frame.f_code.co_name
        if name == "forward":
            name = type(frame.f_locals.get("self")).__name__
        if NORM_NAME.search(name):
            if event == "call":
                found.extend(rotated.among(list(frame.f_locals.values())))
            else:
                normed.add(result)
        elif ROTARY_NAME.search(name) and event == "call":
            arguments = tensors(list(frame.f_locals.values()))
            given[frame] = [
                {x.shape for x in each} for each in (arguments, normed.among(arguments))
            ]
        elif frame in given:
            shapes, of_norms = given.pop(frame)
            results = [x for x in tensors(result) if x.shape in shapes and x.dim() > 2]
            rotated.add(results)
            found.extend(x for x in results if x.shape in of_norms)

    with torch.no_grad(), torch.compiler.set_stance("force_eager"), normed, rotated:
        sys.setprofile(trace)
        try:
            case.run(case.model)
        finally:
            sys.setprofile(None)
    return bool(found)


class Launch(NamedTuple):
    callers: list[str]  # The modules whose code is running, from the innermost on.
    has_norm: bool
    rotates: bool


@contextmanager
def launches(model: nn.Module) -> Iterator[list[Launch]]:
    """Note each call of the engine that patched code makes."""
    names = {id(module): name for name, module in model.named_modules()}
    seen: list[Launch] = []

    def note(run: Any, operands: Any, options: dict[str, Any]) -> Any:
        results = run(operands, options)
        frame, callers = sys._getframe(), []
        while frame := frame.f_back:
            callers += [names[key] for key in [id(frame.f_locals.get("self"))] if key in names]
        seen.append(Launch(callers, "norm" in options, "rotary_dim" in options))
        return results

    with mock.patch.object(_apply, "dispatch", partial(note, _apply.dispatch)):
        yield seen
