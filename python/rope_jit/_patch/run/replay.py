"""Running the expressions of lazy tensors on phantoms, to learn their sizes and their origins."""

from typing import Any

import torch
from torch import Tensor

from rope_jit._patch import expressions
from rope_jit._patch.expressions import Call, Expression, Facts, Slot
from rope_jit._patch.recognise.phantoms import Phantom, Recorder


class Replay:
    """Equal expressions give the same phantom."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._known: list[tuple[Expression, Any]] = []

    def __call__(self, value: Any) -> Any:
        if type(value) not in (Slot, Call):
            return tuple(map(self, value)) if type(value) is tuple else expressions.decode(value)
        for known, phantom in self._known:
            if type(known) is type(value) and known == value:
                return phantom
        self._known.append((value, self._run(value)))
        return self._known[-1][1]

    def _run(self, value: Expression) -> Any:
        if isinstance(value, Slot):
            return self._recorder.input(value)
        if value.name == "stage":
            return self._recorder.emit("stage", self(value.arguments[0]), *value.arguments[1:])
        arguments = self(value.arguments)
        with self._recorder, torch.autocast("cpu", enabled=False):
            return expressions.invoke(value.name, arguments, dict(value.keywords))


def facts_like(x: Phantom, source: Facts) -> Facts:
    """Return the facts of a phantom that comes from a tensor with the facts `source`."""
    kind = Tensor if source.kind is torch.nn.Parameter else source.kind
    return Facts(kind, tuple(x.shape), x.stride(), x.dtype, x.device, source.requires_grad)
