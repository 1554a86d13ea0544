"""One proof for all lengths and batch sizes, where a function cannot tell them apart.

The proof then runs with a large prime for each size of the leading dimensions. It holds for other
sizes if the function never gets to see one, and no operator cuts, joins or merges those dimensions.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from rope_jit._patch.expressions import Facts, NotShownError

PRIMES = (10007, 10009, 10037, 10039, 10061)
_DEPENDS = "it depends on a size"


class Hidden:
    """What a function gets for a size. It can only hand that back to a reshape."""

    def __init__(self, prime: int, unequal: list[int]) -> None:
        self.prime, self._unequal = prime, unequal

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hidden):
            _refuse()
        self._unequal += [] if self.prime == other.prime else [self.prime]
        return self.prime == other.prime

    __hash__ = None  # type: ignore[assignment]


def _refuse(*given: Any) -> NoReturn:
    raise NotShownError(_DEPENDS)


for _name in ("bool", "repr", "format"):  # All else raises a TypeError by itself.
    setattr(Hidden, f"__{_name}__", _refuse)


def hide(size: int, unequal: list[int]) -> Any:
    """Return a size as the function may see it. `unequal` gets it if it is told from another."""
    return Hidden(size, unequal) if size >= PRIMES[0] else size


def reveal(value: Any) -> Any:
    """Undo `hide`, in the arguments of a reshape."""
    if isinstance(value, tuple | list):
        return type(value)(map(reveal, value))
    return value.prime if type(value) is Hidden else value


def require_whole(name: str, given: Any, results: list[Any], is_view: bool) -> None:
    """Check that an operator treats a dimension alike, whatever its size."""
    x = given[0] if is_view else None
    for result in results:
        if any(size >= PRIMES[0] and size not in PRIMES for size in result.sizes):
            _refuse()
        if x is not None and any(x.sizes.count(n) > result.sizes.count(n) for n in PRIMES):
            _refuse()
    # A bound beyond the end cuts nothing, until the tensor is longer.
    if x is not None and name == "slice" and x.sizes[(*given, 0)[1]] in PRIMES:
        start, end = (*given[2:], None, None)[:2]
        if start or (end is not None and end < 1 << 62):
            _refuse()
    if x is not None and "split" in name and x.sizes[(*given, 0)[2]] in PRIMES:
        _refuse()


class Sizes:
    """The sizes of one call that primes stand for. Equal sizes get the same prime."""

    def __init__(self) -> None:
        self._sizes: list[int] = []

    def general(self, facts: Facts) -> Facts:
        """Return the facts with a prime for each leading size that the strides follow."""
        shape, strides, rank = [*facts.shape], [*facts.strides], len(facts.shape)
        order = sorted(range(rank), key=lambda dim: (strides[dim], shape[dim] != 1))
        real = general = 1  # Of the dimensions further in.
        for at, dim in enumerate(order):
            size, stride = shape[dim], strides[dim]
            strides[dim] = stride // real * general if stride % real == 0 else stride
            outer = [facts.strides[each] for each in order[at + 1 :] if facts.shape[each] != 1]
            is_free = (
                dim < rank - 1
                and size > 1
                and (stride == 0 or all(s % (real * size) == 0 for s in outer))
            )
            if is_free and (size in self._sizes or len(self._sizes) < len(PRIMES)):
                self._sizes += [] if size in self._sizes else [size]
                shape[dim] = PRIMES[self._sizes.index(size)]
                real, general = (real * size, general * shape[dim]) if stride else (real, general)
        found = facts._replace(shape=tuple(shape), strides=tuple(strides))
        if self.special(found) != facts or any(n in PRIMES for n in facts.shape[-1:]):
            _refuse()
        return found

    def match(self, general: Sequence[Facts], real: Sequence[Facts]) -> bool:
        """Tell whether an earlier call's primes can stand for these sizes, and if so let them."""
        pairs = [zip(a.shape, b.shape, strict=False) for a, b in zip(general, real, strict=True)]
        sizes = {prime: size for each in pairs for prime, size in each if prime in PRIMES}
        self._sizes = [sizes[prime] for prime in PRIMES if prime in sizes]
        return min(self._sizes, default=2) > 1 and self.special((*general,)) == (*real,)

    def special(self, value: Any) -> Any:
        """Return a plain value with this call's sizes in the place of the primes."""
        if type(value) is int:
            factor = 1
            for prime, size in zip(PRIMES, self._sizes if value >= PRIMES[0] else (), strict=False):
                while value % prime == 0:
                    value, factor = value // prime, factor * size
            return value * factor
        if not isinstance(value, tuple):
            return value
        items = [self.special(each) if isinstance(each, int | tuple) else each for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
