"""The passes over q and k that a patched model still makes around our launches.

They are the operators that write memory, between a projection and the cache or attention. The
repetition of heads and a constant scale are not counted. Nor is the way of a tensor that goes on
into another projection, as a hidden state does.
"""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from census.witness import tensors

PRODUCTS = re.compile(r"linear|mm$|matmul|einsum|conv|attention|embedding")
# Functions of the libraries in which the way of q and k ends.
ENDS = re.compile(r"^update$|_to_cache$|(repeat|expand)_kv|attention_forward$|attention_fn$")


class _History(NamedTuple):
    """Of the memory that holds a projection's result, or what was made of one."""

    operators: tuple[str, ...]  # Since the projection.
    is_ours: bool


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.histories: dict[int, _History] = {}
        self.passes: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name, is_ours = op.name().partition("::")[2].partition(".")[0], op.namespace == "rope_jit"
        given = _addresses(args[0] if is_ours else args)
        written = [each for each in _addresses(result) if each not in given or name.endswith("_")]
        if written:
            known = [self.histories[each] for each in given if each in self.histories]
            history = self._history(name, is_ours, known, args)
            for each in written:
                self.histories.pop(each, None)
                self.histories |= {each: history} if history else {}
        return result

    def _history(
        self, name: str, is_ours: bool, known: list[_History], args: Any
    ) -> _History | None:
        before = max((each.operators for each in known), key=len, default=())
        if is_ours:
            return _History(before, True)
        is_product = PRODUCTS.search(name) is not None
        is_projection = is_product and any(isinstance(x, Parameter) for x in tensors(args))
        if known and (_is_at_the_end() or (is_product and not is_projection)):
            self.passes += [own for each in known if each.is_ours for own in each.operators]
            known = []
        if is_product:
            return _History((), False)
        if not known or "like" in name or name.startswith("new_"):
            return None
        is_scale = name in ("mul", "div") and all(x.numel() == 1 for x in tensors(args[1:]))
        own = () if is_scale or name.startswith("repeat") else (name,)
        return _History((*before, *own), any(each.is_ours for each in known))


def _addresses(value: Any) -> list[int]:
    plain = [x for x in tensors(value) if x.layout is torch.strided and x.numel()]
    return [Tensor.untyped_storage(x).data_ptr() for x in plain]


def _is_at_the_end() -> bool:
    frame = sys._getframe()
    while (frame := frame.f_back) and not ENDS.search(frame.f_code.co_name):
        pass
    return frame is not None


def passes(run: Callable[[], Any]) -> list[str]:
    """Return the operator of each. Inference mode shows a product whole, without its own copies."""
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"), _Watch() as watch:
        run()
    return watch.passes
