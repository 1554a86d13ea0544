"""Showing that a result is a norm of one input, and reading its epsilon, weight and bias."""

import math
from typing import Any, NamedTuple

import torch

from rope_jit import _native
from rope_jit._patch.expressions import (
    DTYPES,
    Call,
    NotShownError,
    call,
    covers,
    lies_in,
    memory_order,
)
from rope_jit._patch.recognise import indices, origins
from rope_jit._patch.recognise.indices import Box, Counter, Index
from rope_jit._patch.recognise.phantoms import Phantom, Read, Write

# What a report calls each `norm_kind`.
NAMES = {"rms": "RMSNorm", "layer": "LayerNorm", "l2": "L2 norm"}
WIDEST_HEAD, MOST_HEADS = _native.max_head_dim, _native.max_heads_under_one_norm

_OTHER = "its arithmetic is not that of RMSNorm, LayerNorm or an L2 norm over the last dimension"
_POWERS = {"rsqrt": -0.5, "sqrt": 0.5, "reciprocal": -1.0}
_FUSED = ("native_layer_norm.0", "_fused_rms_norm.0")


class Norm(NamedTuple):
    """`normalised(x) * (weight + offset) + bias`. Tensors are named by their slots."""

    x: int
    weight: int | None
    bias: int | None
    kind: str
    eps: float
    offset: float
    by_head: bool  # Whether the weight and the bias differ along the last dimension but one.
    saved: tuple[int, ...]  # What the model's own backward reads, and so nobody may overwrite.
    constant: Call | None  # The weight of a norm that has a number in its place.


class _Atom(NamedTuple):
    """An "input" at `box`; a "sum" of `terms` over the channels; "terms" in brackets; or "max"."""

    name: str
    value: float = 0  # The input's slot, or the lower bound.
    box: Box = ()
    terms: tuple["_Term", ...] = ()


class _Term(NamedTuple):
    """A number times powers of atoms. Terms never cancel, since their roundings would not."""

    scale: float
    powers: tuple[tuple[_Atom, float], ...] = ()


_Sum = tuple[_Term, ...]


def _of(atom: _Atom) -> _Sum:
    return (_Term(1.0, ((atom, 1.0),)),)


def _single(terms: _Sum) -> _Term:
    return terms[0] if len(terms) == 1 else _of(_Atom("terms", terms=terms))[0]


def _times(left: _Sum, right: _Sum) -> _Sum:
    one, other = _single(left), _single(right)
    if not one.powers or not other.powers:
        terms, scale = (left, other.scale) if one.powers else (right, one.scale)
        return tuple(_Term(each.scale * scale, each.powers) for each in terms)
    powers = list(one.powers)
    for atom, power in other.powers:
        same = [at for at, each in enumerate(powers) if each[0] == atom]
        powers.append((atom, power + powers.pop(same[0])[1] if same else power))
    return (_Term(one.scale * other.scale, tuple(powers)),)


def _power(terms: _Sum, exponent: float) -> _Sum:
    term = _single(terms)
    signed = term.scale < 0 or any(atom.name != "sum" for atom, _ in term.powers)
    if signed and exponent % 1:
        term = _of(_Atom("terms", terms=terms))[0]
    return (_Term(term.scale**exponent, tuple((atom, n * exponent) for atom, n in term.powers)),)


def _total(terms: _Sum, scale: float = 1.0) -> _Sum:
    term = _single(terms)
    return _times(_of(_Atom("sum", terms=(_Term(1.0, term.powers),))), (_Term(scale * term.scale),))


class _Algebra:
    def __init__(self, width: int) -> None:
        self.width, self.channel = width, Index(0, {Counter(width): 1})
        self.dtypes: set[torch.dtype] = set()
        self.saved: set[int] = set()
        self.inputs: dict[int, Phantom] = {}
        self.other: Write | None = None

    def of(self, read: Any, box: Box, is_saved: bool = False) -> _Sum:
        if type(read) is not Read:
            return (_Term(float(read)),)
        origin = origins.trace(read, origins.broadcast(read, box))
        writes = [*origin.copies, *([origin.write] if origin.write else [])]
        if not origin.tensor.is_floating_point():
            raise NotShownError(_OTHER)
        self.dtypes.update(each.target.dtype for each in writes)
        self.other = next((each for each in writes if not each.differentiable), self.other)
        if origin.write is not None:
            return self._computed(origin.write, origin.box)
        slot = origin.tensor.memory.slot
        assert slot is not None
        self.inputs[slot.number] = origin.tensor
        self.saved |= {slot.number} if is_saved and not writes else set()
        return _of(_Atom("input", slot.number, origin.box))

    def _computed(self, write: Write, box: Box) -> _Sum:
        name, given = write.name, write.arguments
        if name in ("add", "sub"):
            sign = (_Term(write.keywords.get("alpha", 1) * (-1.0 if name == "sub" else 1.0)),)
            return self.of(given[0], box) + _times(sign, self.of(given[1], box))
        if name in ("mul", "div") and not write.keywords:
            left, right = (self.of(each, box, type(given[1]) is Read) for each in given)
            return _times(left, right if name == "mul" else _power(right, -1.0))
        if name in _POWERS or (name == "pow" and type(given[1]) is not Read):
            return _power(self.of(given[0], box, name == "pow"), _POWERS.get(name) or given[1])
        if name in ("clamp_min", "clamp") and len(given) == 2 and type(given[1]) is float:
            return _of(_Atom("max", given[1], terms=self.of(given[0], box)))
        if name == "fill" or (name == "tensor" and write.target.numel() == 1):
            return (_Term(float(write.target.recorder.values(write.target).flatten()[0])),)
        if name in ("mean", "sum") and len(given) > 1:
            inner = self.of(given[0], self._row(write, given[1], box))
            return _total(inner, 1.0 if name == "sum" else 1 / self.width)
        if name == "linalg_vector_norm" and len(given) > 2 and given[1] == 2:
            inner = self.of(given[0], self._row(write, given[2], box), True)
            return _power(_total(_times(inner, inner)), 0.5)
        if name in ("var", "var_mean.0", "var_mean.1") and write.keywords.get("correction") == 0:
            row = self._row(write, given[1], box)
            if name == "var_mean.1":
                return _total(self.of(given[0], row), 1 / self.width)
            return _total(_power(self._centred(given[0], row), 2), 1 / self.width)
        if name in _FUSED:
            return self._fused(write, box)
        raise write.refusal()

    def _row(self, write: Write, dims: Any, box: Box) -> Box:
        """Return the elements that a reduction of the last dimension reads."""
        shape = write.arguments[0].tensor.shape
        if [dim % len(shape) for dim in dims or ()] != [len(shape) - 1] or shape[-1] != self.width:
            raise write.refusal("it sums over other elements than the last dimension's")
        return (*box[: len(shape) - 1], self.channel)

    def _centred(self, read: Read, box: Box) -> _Sum:
        mean = _total(self.of(read, (*box[:-1], self.channel)), -1 / self.width)
        return self.of(read, box, True) + mean

    def _fused(self, write: Write, box: Box) -> _Sum:
        read, shape, weight, *bias, eps = write.arguments
        row = self._row(write, range(-len(shape), 0), box)
        value, inner = [
            self._centred(read, b) if bias else self.of(read, b, True) for b in (box, row)
        ]
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        variance = (*_total(_power(inner, 2), 1 / self.width), _Term(eps))
        terms = _times(value, _power(variance, -0.5))
        terms = terms if weight is None else _times(terms, self.of(weight, box, True))
        return terms + (self.of(bias[0], box, True) if bias and bias[0] else ())


def _same(one: Any, other: Any) -> bool:
    """Compare terms, whose numbers may have been rounded differently."""
    if type(one) is float:
        return math.isclose(one, other, rel_tol=1e-12)
    if isinstance(one, tuple) and type(one) is not Index:
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)


def recognise(result: Phantom) -> Norm:
    """Return the norm that gave the result."""
    if result.dim() < 2 or result.shape[-1] == 1 or not result.is_floating_point():
        raise NotShownError(_OTHER)
    algebra = _Algebra(int(result.shape[-1]))
    (box, terms), *others = indices.cover(result.shape, lambda box: algebra.of(result.read(), box))
    *rest, main = sorted(terms, key=lambda term: len(term.powers))
    if others or len(rest) > 1:
        raise NotShownError(_OTHER)
    divisors = [(atom, power) for atom, power in main.powers if power != 1]
    factors = [atom for atom, power in main.powers if power == 1]
    found = [
        (
            number,
            kind,
            eps,
            main.scale * factor,
            [each for each in factors if not _same(each, value)],
        )
        for number, x in algebra.inputs.items()
        if x.shape == result.shape and len(divisors) == 1
        for kind, eps, factor, value, divisor in _formulas(algebra, number, box, divisors[0][0])
        if _same(divisor, divisors[0]) and any(_same(each, value) for each in factors)
    ]
    if not found:
        raise NotShownError(_OTHER)
    number, kind, eps, factor, weights = found[0]
    factor = 1.0 if _same(factor, 1.0) else factor
    if len(weights) > 1 or (factor != 1.0 and (weights or rest)):
        raise NotShownError(_OTHER)
    offset, weight = 0.0, _of(weights[0]) if weights else None
    if weights and weights[0].name == "terms":
        offset, weight = _without_number(weights[0].terms)
    vectors = [_vector(algebra, each, box) if each else None for each in (weight, tuple(rest))]
    ranks = {algebra.inputs[each].dim() for each in vectors if each is not None}
    _require_fit(algebra, algebra.inputs[number], result, ranks)
    saved = tuple(sorted(algebra.saved))
    filled = call(
        "aten.full.default", (algebra.width,), factor, dtype=torch.float32, device=result.device
    )
    constant = None if factor == 1.0 else filled
    return Norm(number, vectors[0], vectors[1], kind, eps, offset, ranks == {2}, saved, constant)


def _without_number(terms: _Sum) -> tuple[float, _Sum]:
    numbers = [each.scale for each in terms if not each.powers]
    if len(numbers) > 1:
        raise NotShownError(_OTHER)
    return sum(numbers), tuple(each for each in terms if each.powers)


def _formulas(algebra: _Algebra, x: int, box: Box, divisor: _Atom) -> list[tuple[Any, ...]]:
    """Return each kind of norm of `x` with its epsilon, factor, dividend and divisor."""
    own, row = (_of(_Atom("input", x, each)) for each in (box, (*box[:-1], algebra.channel)))
    if divisor.name == "max":
        length = _power(_total(_power(row, 2)), 0.5)
        root = divisor._replace(terms=length), -1.0
        return [("l2", divisor.value, 1.0, own[0].powers[0][0], root)]
    if divisor.name != "terms" or (eps := _without_number(divisor.terms)[0]) <= 0:
        return []
    width, formulas = algebra.width, []
    mean = _total(row, -1 / width)
    # A sum in the place of the mean gives a smaller RMSNorm, with a smaller epsilon.
    kinds = ("rms", own, row, 1), ("layer", own + mean, row + mean, 1), ("rms", own, row, width)
    for kind, value, inner, times in kinds:
        terms = (*_total(_power(inner, 2), times / width), _Term(eps))
        for order in (terms, terms[::-1]):
            root = _Atom("terms", terms=order), -0.5
            formulas.append((kind, eps / times, times**-0.5, _single(value).powers[0][0], root))
    return formulas


def _vector(algebra: _Algebra, terms: _Sum, box: Box) -> int:
    """Return the slot of a weight or a bias."""
    atom = terms[0].powers[0][0] if len(terms) == 1 and terms[0].powers else _Atom("")
    if atom.name != "input" or not _same(terms, _of(atom)):
        raise NotShownError(_OTHER)
    vector = algebra.inputs[int(atom.value)]
    sizes = [index.last() + 1 for index in box[-vector.dim() :]]
    fits = vector.dim() in (1, 2) and vector.dim() < len(box) and atom.box == box[-vector.dim() :]
    if not (
        fits and [*vector.shape] == sizes and vector.is_contiguous() and vector.dtype in DTYPES
    ):
        raise NotShownError(
            "its weight or bias is not one fp16, bf16 or fp32 value for each channel"
        )
    return int(atom.value)


def heads_of(width: int) -> int | None:
    """Return into how many heads to split a norm's channels, or None if there are too many."""
    if width <= WIDEST_HEAD:
        return 1
    sizes = [n for n in (128, 256, 64, 512, *range(WIDEST_HEAD, 1, -2)) if width % n == 0]
    return next((width // n for n in sizes if width // n <= MOST_HEADS), None)


def _require_fit(algebra: _Algebra, x: Phantom, result: Phantom, ranks: set[int]) -> None:
    if x.dtype not in DTYPES or result.dtype not in DTYPES:
        raise NotShownError("rope-jit takes only fp16, bf16 and fp32")
    for dtype in algebra.dtypes:
        if not (covers(dtype, x.dtype) or covers(dtype, result.dtype)):
            raise NotShownError(f"it rounds to {dtype} on the way")
    if algebra.other is not None and torch.is_grad_enabled():
        raise algebra.other.refusal("it stops a gradient")
    if len(ranks) > 1 or heads_of(algebra.width) not in (
        (1,) if 2 in ranks else range(1, MOST_HEADS + 1)
    ):
        raise NotShownError("its weight and its bias differ in shape, or it is too wide")
    order = memory_order(result.shape, [result.stride()])
    inner = [dim for dim in order if result.shape[dim] != 1][-1] == result.dim() - 1
    if not (inner and lies_in(order, result.shape, result.stride()) and result.layout_.offset == 0):
        raise NotShownError("its result lies in memory as none of ours does")
