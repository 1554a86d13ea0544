"""Elements of a result as sums of `x * coefficient`, where no other arithmetic touches `x`."""

from typing import Any, NamedTuple

import torch

from rope_jit._patch.expressions import covers
from rope_jit._patch.recognise import indices, origins
from rope_jit._patch.recognise.indices import Box, Index
from rope_jit._patch.recognise.origins import Origin
from rope_jit._patch.recognise.phantoms import Memory, Phantom, Read, Write

# What is done to a table and is still looked through. The model's own operators do the rest.
_ON_TABLES = frozenset({"neg", "_neg_view", "_conj", "complex", "cos", "sin"})
_LONGEST_SUM = 2


class Coefficient(NamedTuple):
    """Elements of a table, which is an input or is computed from inputs other than `x`."""

    table: Phantom
    box: Box
    function: str  # "cos", "sin" or "".
    dtypes: tuple[torch.dtype, ...]  # Each that it had on its way to the product.
    is_copy: bool  # Whether the product reads other memory than the table's.


class Product(NamedTuple):
    """`sign * x[box] * coefficient`, where either of the two may be missing."""

    sign: int
    box: Box | None
    coefficient: Coefficient | None
    # What was done to the elements of `x`, in order: an operator's name, and its result's type.
    steps: tuple[tuple[str, torch.dtype], ...] = ()


class Products:
    """With `deep`, it looks through the copies and joins that prepare a table."""

    def __init__(self, x: Phantom, deep: bool) -> None:
        assert x.memory.slot is not None
        self._x, self._number, self._deep = x, x.memory.slot.number, deep
        self.without_gradient: Write | None = None

    def _is_table(self, memory: Memory) -> bool:
        return not self._deep and bool(memory.inputs) and self._number not in memory.inputs

    def of(self, read: Any, box: Box) -> list[Product]:
        """Return the terms of a tensor's elements, or of a number."""
        if type(read) is not Read:
            return self._number_as_terms(read)
        origin = origins.trace(read, box, self._is_table)
        write, inputs = origin.write, origin.tensor.memory.inputs
        if origin.tensor is self._x:
            terms = [Product(1, origin.box, None)]
        elif write is not None and write.name == "fill":
            value = write.arguments[1]
            if type(value) is Read:
                value = value.tensor.recorder.values(value.tensor).item()
            is_imaginary = write.target.is_complex() and indices.constant(origin.box[-1])
            value = complex(value).imag if is_imaginary else value.real
            terms = self._number_as_terms(value) if value else []
        elif write is not None and not inputs and not origin.tensor.is_complex():
            terms = self._constant(origin)
        elif write is not None and (self._number in inputs or self._sees_through(write)):
            terms = self._arithmetic(write, origin.box)
        else:
            terms = [self._coefficient(origin)]
        if self._number in inputs:
            for each in (*origin.copies, *([write] if write else [])):
                self.without_gradient = self.without_gradient if each.differentiable else each
        for copy in origin.copies:
            terms = [_after(term, "copy", copy.target.dtype.to_real()) for term in terms]
        return terms

    def _coefficient(self, origin: Origin, function: str = "") -> Product:
        if not (origin.tensor.is_floating_point() or origin.tensor.is_complex()):
            raise origin.tensor.recorder.refuse(
                f"it multiplies by a tensor of {origin.tensor.dtype}"
            )
        box = origin.box
        if origin.tensor.is_complex():
            box = (*box[:-1], Index(indices.constant(box[-1]), {}))
        dtypes = (origin.tensor.dtype.to_real(),)
        return Product(1, None, Coefficient(origin.tensor, box, function, dtypes, bool(function)))

    def _constant(self, origin: Origin) -> list[Product]:
        assert origin.write is not None
        values = origin.tensor.recorder.values(origin.tensor)
        if values.abs().ne(1).any():
            if origin.tensor.dim() > 1:
                return [self._coefficient(origin)]
            raise origin.write.refusal("it uses constants other than 1 and -1")
        return self._number_as_terms(origins.constants(origin.tensor, origin.box, False).start)

    def _number_as_terms(self, value: Any) -> list[Product]:
        if value not in (1, -1):
            raise _NumberError(value)
        return [Product(int(value), None, None)]

    def _sees_through(self, write: Write) -> bool:
        return write.name in _ON_TABLES and len(write.target.memory.writes) == 1

    def _operand(self, value: Any, box: Box) -> list[Product]:
        """Return the terms of an operand. For a complex one, `box` ends in the part."""
        return self.of(value, origins.broadcast(value, box) if type(value) is Read else box)

    def _part(self, value: Any, box: Box, part: int) -> list[Product]:
        if type(value) is Read and value.tensor.is_complex():
            return self._operand(value, (*box[:-1], Index(part, {})))
        return [] if part else self._operand(value, box[:-1])

    def _arithmetic(self, write: Write, box: Box) -> list[Product]:
        try:
            if write.target.is_complex():
                return self._complex(write, box, indices.constant(box[-1]))
            return self._real(write, box)
        except _NumberError as number:
            raise write.refusal(f"it uses the number {number} in {write.name}") from None

    def _real(self, write: Write, box: Box) -> list[Product]:
        name, given, dtype = write.name, write.arguments, write.target.dtype
        factor = write.keywords.get("alpha", write.keywords.get("value"))
        if name in ("cos", "sin") and self._number not in write.target.memory.inputs:
            inner = origins.broadcast(given[0], box)
            angles = origins.trace(given[0], inner)
            types = angles.dtypes()
            if not all(covers(each, types[0]) for each in types):
                angles = origins.trace(given[0], inner, lambda memory: True)
            return [_after(self._coefficient(angles, name), "copy", dtype)]
        if name in ("neg", "_neg_view"):
            return _negated(self._operand(given[0], box), dtype)
        if name == "mul":
            return _times(write, self._operand(given[0], box), self._operand(given[1], box), "mul")
        if name in ("add", "sub", "addcmul"):
            first, second, *third = [self._operand(each, box) for each in given]
            second = _times(write, second, third[0], "fused") if third else second
            if self._number_as_terms(1 if factor is None else factor)[0].sign != (-1) ** (
                name == "sub"
            ):
                second = _negated(second, dtype)
            return [_after(each, "add", dtype) for each in first + second]
        if name == "sum" and len(given) > 1 and len(given[1] or ()) == 1:
            read, rank = given[0], given[0].tensor.dim()
            dim = given[1][0] % rank
            if read.tensor.shape[dim] <= _LONGEST_SUM:
                rest = box[dim + (len(box) == rank) :]
                boxes = [(*box[:dim], Index(at, {}), *rest) for at in range(read.tensor.shape[dim])]
                return [_after(t, "fused", dtype) for each in boxes for t in self.of(read, each)]
        if name == "bmm" and given[0].tensor.shape[2] <= _LONGEST_SUM:
            batch, row, column = box
            terms: list[Product] = []
            for step in [Index(at, {}) for at in range(given[0].tensor.shape[2])]:
                left = self.of(given[0], (batch, row, step))
                terms += _times(write, left, self.of(given[1], (batch, step, column)), "fused")
            return terms
        raise write.refusal()

    def _complex(self, write: Write, box: Box, part: int) -> list[Product]:
        name, given, dtype = write.name, write.arguments, write.target.dtype.to_real()
        if name == "complex":
            return [_after(each, "copy", dtype) for each in self._operand(given[part], box[:-1])]
        if name in ("neg", "_neg_view", "_conj"):
            terms = self._part(given[0], box, part)
            return _negated(terms, dtype) if part or name != "_conj" else terms
        if name != "mul":
            raise write.refusal()
        (a, b), (c, d) = [[self._part(each, box, at) for at in (0, 1)] for each in given]
        if part:
            return _times(write, a, d, "fused") + _times(write, b, c, "fused")
        return _times(write, a, c, "fused") + _negated(_times(write, b, d, "fused"), dtype)


class _NumberError(Exception):
    """A rotation has no number but 1 and -1."""


def _after(term: Product, name: str, dtype: torch.dtype) -> Product:
    if term.box is not None:
        return Product(term.sign, term.box, term.coefficient, (*term.steps, (name, dtype)))
    if (own := term.coefficient) is None:
        return term
    return Product(term.sign, None, Coefficient(*own[:3], (*own.dtypes, dtype), True))


def _negated(terms: list[Product], dtype: torch.dtype) -> list[Product]:
    return [_after(Product(-term.sign, *term[1:]), "neg", dtype) for term in terms]


def _times(write: Write, left: list[Product], right: list[Product], name: str) -> list[Product]:
    found, dtype = [], write.target.dtype.to_real()
    for one in left:
        for other in right:
            if (one.box and other.box) or (one.coefficient and other.coefficient):
                raise write.refusal("it has a product of more than a value and a coefficient")
            coefficient = one.coefficient or other.coefficient
            term = Product(
                one.sign * other.sign, one.box or other.box, coefficient, one.steps + other.steps
            )
            is_sign = not (one.box or one.coefficient) or not (other.box or other.coefficient)
            found.append(_after(term, "neg" if is_sign else name, dtype))
    return found
