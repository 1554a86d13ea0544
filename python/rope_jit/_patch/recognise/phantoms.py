"""Tensors without data, which record the operators that are run on them.

Views need no record, since sizes and strides say all about them. Every other operator is a `Write`
to a `Memory`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from rope_jit import _internals
from rope_jit._patch import expressions
from rope_jit._patch.expressions import Call, Expression, Facts, NotShownError, Sizes, Slot, call
from rope_jit._patch.recognise import sizes
from rope_jit._patch.recognise.indices import outermost_first

_FILLS = {"zeros": 0, "ones": 1, "zero": 0}
_PLACES = frozenset({"empty", "full", "empty_strided", "empty_permuted", "scalar_tensor", *_FILLS})
# Their meta kernels are Python, and would take most of the time of a proof.
_ELEMENTWISE = frozenset(
    {"mul", "add", "sub", "div", "floor_divide", "neg", "pow", "rsqrt", "sqrt", "cos", "sin"}
)
_COPIES = frozenset({"clone", "_to_copy"})
_OF_TYPES = frozenset({"promote_types", "result_type", "can_cast"})
# Views that are recorded as copies, so neither side may be written afterwards.
_MARKS = frozenset({"detach", "_conj", "_neg_view"})
_MOST_CONSTANTS = 1 << 24
_MOST_OPERATORS = 2048
_HIDDEN = (
    *("backward", "data_ptr", "grad", "grad_fn", "is_conj", "is_inference", "is_leaf", "numpy"),
    *("record_stream", "register_hook", "requires_grad_", "retain_grad", "storage_offset"),
    *("untyped_storage", "is_pinned", "nbytes", "_base", "_version"),
)


class Layout(NamedTuple):
    """Where elements lie, counted in real numbers. A complex tensor ends in a dimension of two."""

    shape: Sizes
    strides: Sizes
    offset: int
    dims: list[int]  # Those that `unravel` needs.


class Read(NamedTuple):
    """A tensor as it was after so many writes to its memory."""

    tensor: "Phantom"
    version: int


class Write(NamedTuple):
    """One operator. Its tensors are `Read`s."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    target: "Phantom"
    differentiable: bool
    line: str

    def refusal(self, what: str = "") -> NotShownError:
        return NotShownError(f"{what or f'it uses the operator {self.name}'}{self.line}")


class Memory:
    """What views share. That of an input has a `slot` and is never written."""

    def __init__(self, inputs: frozenset[int], slot: Slot | None = None) -> None:
        self.inputs = inputs  # The slots on whose values it depends.
        self.slot, self.frozen = slot, slot is not None
        self.writes: list[Write] = []
        self.base: Phantom


class Phantom(Tensor):
    """It has the sizes, strides, dtype and device that the real tensor would have."""

    memory: Memory
    meta: Tensor
    sizes: torch.Size
    layout_: Layout
    origin: Call | Tensor | None  # With phantoms for slots; or the values of a constant.
    recorder: "Recorder"

    __torch_function__ = _internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotShownError("it uses a tensor after it has returned")

    def __setattr__(self, name: str, value: object) -> None:
        self.recorder.refuse(f"it sets a tensor's {name}")

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        self.recorder.refuse("it prints a tensor")

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        if self.memory.slot is None or self is not self.memory.base:
            self.recorder.refuse("it asks whether a result needs a gradient")
        return self.memory.slot.facts.requires_grad

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if not self.recorder.hides_sizes:
            return self.sizes
        return tuple(sizes.hide(each, self.recorder.unequal_sizes) for each in self.sizes)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def tolist(self) -> Any:
        return self.recorder.values(self).tolist()

    def read(self) -> Read:
        return Read(self, len(self.memory.writes))


def _hidden(name: str) -> property:
    return property(lambda x: x.recorder.refuse(f"it uses a tensor's {name}"))


def _sized(name: str, is_reshape: bool) -> Callable[..., Any]:
    """Return a method that takes hidden sizes, or one that would show them."""
    own = getattr(Tensor, name)

    def method(x: Phantom, *given: Any, **named: Any) -> Any:
        if x.recorder.hides_sizes and not is_reshape:
            x.recorder.refuse(f"it asks for a tensor's {name}")
        return own(x, *sizes.reveal(given), **named)

    return method


for _name in ("view", "reshape", "expand", "unflatten"):
    setattr(Phantom, _name, _sized(_name, True))
for _name in ("stride", "numel", "nelement", "__len__", "dim_order"):
    setattr(Phantom, _name, _sized(_name, False))
for _name in _HIDDEN:
    setattr(Phantom, _name, _hidden(_name))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return [_mapped(each, change) for each in value] if type(value) in (list, tuple) else value


class Recorder(_internals.DispatchMode):  # type: ignore[misc]
    """Runs operators on phantoms. `where` names the line that is running, for a refusal."""

    def __init__(
        self,
        where: Callable[[], str] = str,
        read_input: Callable[[int], Tensor | None] = lambda number: None,
        general: bool = False,
    ) -> None:
        super().__init__()
        self._where, self._read_input = where, read_input
        self._count, self._general = 0, general
        self.hides_sizes = False  # Those that are primes, while the model's code runs.
        self.unequal_sizes: list[int] = []  # Those that the code has found to differ from another.
        self.refusal: str | None = None  # It holds even if the model's code catches it.
        self.uses_default_dtype = False

    def refuse(self, what: str) -> NoReturn:
        """Leave the call to the model."""
        self.refusal = self.refusal or what + self._where()
        raise NotShownError(self.refusal)

    def input(self, slot: Slot) -> Phantom:
        """Return the phantom of a real tensor."""
        return self._new(Memory(frozenset({slot.number}), slot), *slot.facts[1:5], None)

    def emit(self, name: str, x: Phantom, details: Any, facts: Facts) -> Phantom:
        """Record an operator of our own."""
        result = self._new(Memory(x.memory.inputs), *facts[1:5], None)
        result.memory.writes.append(Write(name, (x.read(), details), {}, result, True, ""))
        return result

    def _new(self, memory: Memory, shape: Sizes, strides: Sizes, *rest: Any) -> Phantom:
        dtype, device, origin = rest
        with _internals.outside_python_dispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        memory.base = self._view(memory, meta, device, origin)
        return memory.base

    def _view(self, memory: Memory, meta: Tensor, device: torch.device, origin: Any) -> Phantom:
        shape, strides = tuple(meta.shape), meta.stride()
        offset: Any = meta.storage_offset()
        x: Phantom = _internals.without_storage(Phantom, shape, strides, meta.dtype, device)
        if meta.is_complex():
            shape, strides, offset = (*shape, 2), (*[2 * each for each in strides], 1), 2 * offset
        layout = Layout(shape, strides, offset, outermost_first(shape, strides))
        vars(x).update(
            memory=memory, meta=meta, sizes=meta.shape, layout_=layout, origin=origin, recorder=self
        )
        return x

    def _phantom(self, x: Tensor) -> Phantom:
        """A real tensor can only be one that the function has just made, from a list."""
        if type(x) is Phantom:
            return x
        new = self._new(Memory(frozenset()), tuple(x.shape), x.stride(), x.dtype, x.device, x.cpu())
        new.memory.writes.append(Write("tensor", (), {}, new, True, self._where()))
        return new

    def __torch_dispatch__(
        self, operator: Any, types: Any, given: Any = (), named: Any = None
    ) -> Any:
        hides, self.hides_sizes = self.hides_sizes, False
        try:
            result = self._run(operator, given, named or {})
            if self._general:
                results = [*result] if isinstance(result, list | tuple) else [result]
                results = [each for each in results if type(each) is Phantom]
                sizes.require_whole(
                    operator.overloadpacket.__name__,
                    given,
                    results,
                    operator.is_view and type(given[0]) is Phantom,
                )
            self.hides_sizes = hides
            return result
        except Exception as error:
            self.refuse(f"{operator.__name__} failed on it: {str(error).partition(chr(10))[0]}")

    def _run(self, operator: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
        name, tensors = operator.overloadpacket.__name__, []
        self._count += given[0].sizes[(*given, 0)[1]] if name == "unbind" else 1
        if self._count > _MOST_OPERATORS or operator.namespace != "aten" or "as_strided" in name:
            self.refuse(f"it uses the operator {operator.namespace}.{name}")
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.refuse(f"it draws random numbers, with {name}")
        if torch.Tag.inplace_view in operator.tags or any(map(torch.is_tensor, named.values())):
            self.refuse(f"it uses the operator {operator.__name__}")

        def note(x: Tensor) -> Phantom:
            tensors.append(self._phantom(x))
            return tensors[-1]

        given = _mapped(given, note)
        if name == "_local_scalar_dense":
            return self.values(given[0]).item()
        if name in _OF_TYPES:
            return operator(*_mapped(given, lambda x: x.meta))
        origin = Call(f"aten.{operator.__name__}", tuple(given), tuple(named.items()))
        if name in _MARKS and (name != "detach" or given[0].memory.inputs):
            given[0].memory.frozen = True
            result = self._write(name, given, named, tensors, origin, given[0].meta)
            result.memory.frozen = True
            return result
        if operator.is_view or name == "_unsafe_view":
            return self._views(operator, given, named, origin)
        if name.endswith("_"):
            return self._overwrite(name[:-1], given, named, tensors)

        like = self._quickly(name, given, named, tensors)
        if like is None:
            on_meta = {**named, "device": torch.device("meta")} if "device" in named else named
            like = operator(*_mapped(given, lambda x: x.meta), **on_meta)
        if isinstance(like, Tensor):
            return self._write(name, given, named, tensors, origin, like)
        if not (isinstance(like, tuple) and like and all(map(torch.is_tensor, like))):
            self.refuse(f"it checks or reads values, with {name}")
        return tuple(
            self._write(f"{name}.{at}", given, named, tensors, call("index", origin, at), each)
            for at, each in enumerate(like)
        )

    def _views(self, operator: Any, given: Any, named: dict[str, Any], origin: Call) -> Any:
        x: Phantom = given[0]
        found = operator(x.meta, *given[1:], **named)
        if origin.name in ("aten.view.default", "aten._unsafe_view.default"):
            origin = call("reshape", *origin.arguments)  # It may be repeated on a copy.
        if not isinstance(found, Tensor):
            return [
                self._view(x.memory, each, x.device, call("index", origin, at))
                for at, each in enumerate(found)
            ]
        if found.dtype.to_real() != x.dtype.to_real():
            self.refuse("it reads a tensor's bits as another type")
        return self._view(x.memory, found, x.device, origin)

    def _quickly(self, name: str, given: Any, named: Any, tensors: list[Phantom]) -> Any:
        """Return a tensor that is like the result of a usual operator, or else None."""
        if not tensors or not all(x.dtype.is_floating_point and x.dim() for x in tensors):
            return None
        dtype, shape, operands = tensors[0].dtype, [*tensors[0].shape], tensors
        if name in _COPIES and named.get("memory_format") in (None, torch.preserve_format):
            dtype = named.get("dtype") or dtype
        elif name == "mean" and given[1:] in ([[-1], True], [[len(shape) - 1], True]) and not named:
            shape[-1], operands = 1, []
        elif name == "cat" and _joins_plainly(given[0], dim := (*given, 0)[1]):
            shape[dim], operands = sum([x.shape[dim] for x in tensors]), []
        elif name in _ELEMENTWISE and not any(type(each) is complex for each in given):
            for x in tensors[1:]:
                dtype, shape = torch.promote_types(dtype, x.dtype), _broadcast(shape, x.shape)
        else:
            return None
        strides = [
            (
                *[0] * (len(shape) - x.dim()),
                *[0 if n == 1 else s for n, s in zip(*x.layout_[:2], strict=True)],
            )
            for x in operands
        ]
        order = expressions.memory_order(shape, strides)
        return torch.empty_strided(
            shape, expressions.strides_in(order, shape), dtype=dtype, device="meta"
        )

    def _write(
        self, name: str, given: Any, named: Any, tensors: list[Phantom], origin: Call, like: Tensor
    ) -> Phantom:
        devices = [x.device for x in tensors if x.dim()] or [x.device for x in tensors]
        device = named.get("device") or (devices[0] if devices else torch.device("cpu"))
        if any(each != devices[0] for each in devices) and name != "index":
            self.refuse(f"it gives {name} tensors on two devices")
        if (kind := name.removeprefix("new_").removesuffix("_like")) in _PLACES:
            self.uses_default_dtype |= not tensors
            value = None if "empty" in kind else _FILLS.get(kind, given[-1])
            keywords = ("dtype", like.dtype), ("device", device)
            origin = Call("aten.full.default", (tuple(like.shape), value), keywords)
            name, given, named, tensors = (
                "empty" if value is None else "fill",
                (None, value),
                {},
                [],
            )
        inputs = frozenset[int]().union(*[x.memory.inputs for x in tensors])
        result = self._new(Memory(inputs), like.shape, like.stride(), like.dtype, device, origin)
        self._note(name, given, named, result)
        return result

    def _overwrite(self, name: str, given: Any, named: Any, tensors: list[Phantom]) -> Phantom:
        target: Phantom = given[0]
        if target.memory.frozen:
            self.refuse("it writes to a tensor that it was given")
        for x in tensors[1:] if name in (*_ELEMENTWISE, "addcmul", "copy") else ():
            if _broadcast([*target.shape], x.shape) != [*target.shape]:
                self.refuse(f"{name} gets tensors whose sizes do not fit")
        target.memory.inputs = target.memory.inputs.union(*[x.memory.inputs for x in tensors])
        name, given = ("fill", (None, 0)) if name == "zero" else (name, given)
        self._note(name, given, named, target)
        return target

    def _note(self, name: str, given: Any, named: Any, target: Phantom) -> None:
        differentiable = torch.is_grad_enabled() and name != "detach"
        reads = tuple(_mapped(given, Phantom.read))
        target.memory.writes.append(
            Write(name, reads, named, target, differentiable, self._where())
        )

    def expression(self, x: Phantom) -> Expression:
        """Return how to compute a phantom from the inputs, by the model's own operators."""

        def convert(value: Any) -> Any:
            if type(value) is Call:
                return Call(value.name, convert(value.arguments), value.keywords)
            if type(value) in (list, tuple):
                return tuple(map(convert, value))
            if type(value) is not Phantom:
                return value
            if value.origin is None and value.memory.slot is not None:
                return value.memory.slot
            writes = value.memory.writes
            if len(writes) > 1 or (writes and writes[0].name in ("empty", "tensor")):
                raise writes[-1].refusal("it assembles a table in a way that cannot be repeated")
            return convert(value.origin)

        found: Expression = convert(x)
        return found

    def values(self, x: Any) -> Any:
        """Return the values of a constant, or of what follows from small tensors of integers."""
        if type(x) is Call:
            keywords = {k: torch.device("cpu") if k == "device" else v for k, v in x.keywords}
            arguments = self.values(x.arguments)
            with _internals.outside_python_dispatch():
                return expressions.invoke(x.name, arguments, keywords)
        if type(x) is not Phantom:
            return [self.values(each) for each in x] if type(x) in (list, tuple) else x
        writes, slot = x.memory.writes, x.memory.slot
        if len(writes) > 1 or x.numel() > _MOST_CONSTANTS or (writes and writes[0].name == "empty"):
            self.refuse("it reads the values of a tensor")
        found = (
            self._read_input(slot.number) if slot and x.origin is None else self.values(x.origin)
        )
        return self.refuse("it reads the values of a tensor") if found is None else found


def _broadcast(one: list[int], other: Sequence[int]) -> list[int]:
    shape = [*[1] * (len(other) - len(one)), *one]
    for dim in range(-len(other), 0):
        if other[dim] != 1:
            if shape[dim] != 1 and shape[dim] != other[dim]:
                raise RuntimeError(f"sizes {shape[dim]} and {other[dim]} do not broadcast")
            shape[dim] = other[dim]
    return shape


def _joins_plainly(tensors: list[Phantom], dim: int) -> bool:
    """Tell whether a `cat` is valid and contiguous, as it is unless all have channels last."""

    def others(x: Phantom) -> list[Any]:
        return [x.dtype, *[n for at, n in enumerate(x.shape) if at != dim % x.dim()]]

    first = tensors[0]
    contiguous = first.dim() not in (4, 5) or first.stride(1) > first.stride(-1)
    return bool(contiguous and -first.dim() <= dim < first.dim()) and all(
        others(x) == others(first) for x in tensors
    )
