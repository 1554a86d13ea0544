"""The builtins that ask about an object, which in a sandbox must answer for the real one."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Parameter

from rope_jit._patch.recognise import trusted
from rope_jit._patch.recognise.outside import Frozen, Outside, Path, parts
from rope_jit._patch.recognise.phantoms import Phantom

if TYPE_CHECKING:
    from rope_jit._patch.recognise.sandbox import Sandbox


def _real(value: Any) -> Any:
    """Return the class or the object that something stands for, to ask about its type."""
    if type(value) is tuple:
        return tuple(map(_real, value))
    if type(value) is functools.partial and value.func is _type:
        return type
    return parts(value)[1].value if type(value) is Outside else value


def _kind(sandbox: "Sandbox", value: Any) -> type:
    if type(value) is not Phantom:
        return list if type(value) is Frozen else type(_real(value))
    kinds = [sandbox.inputs[number].memory.slot for number in sorted(value.memory.inputs)]
    if value.memory.slot is not None and value is value.memory.base:
        return value.memory.slot.facts.kind
    return next(
        (each.facts.kind for each in kinds if each and each.facts.kind not in (Tensor, Parameter)),
        Tensor,
    )


def _type(sandbox: "Sandbox", value: Any) -> Any:
    cls = _kind(sandbox, value)
    return (
        cls
        if trusted.is_pure(cls)
        else sandbox.wrap(Path(cls, sandbox.reads.constant(cls), cls.__name__))
    )


def _getattr(sandbox: "Sandbox", value: Any, name: str, *default: Any) -> Any:
    if type(value) is Phantom and not hasattr(Tensor, name):
        sandbox.refuse(f"it looks for a tensor's `{name}`")
    return getattr(value, name, *default)


def _super(sandbox: "Sandbox", *given: Any) -> Any:
    if not given:
        frame = sys._getframe(1)
        given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    cls, owner = (parts(each)[1] for each in given)
    expression = f"super({sandbox.reads.constant(cls.value)}, {owner.expression})"
    return sandbox.wrap(Path(super(cls.value, owner.value), expression, "super()"))


REFLECTION: dict[str, Any] = {
    "isinstance": lambda sandbox, value, cls: issubclass(_kind(sandbox, value), _real(cls)),
    "hasattr": lambda sandbox, value, name: _getattr(sandbox, value, name, sandbox) is not sandbox,
    "callable": lambda sandbox, value: callable(_real(value)),
    "getattr": _getattr,
    "type": _type,
    "super": _super,
}
