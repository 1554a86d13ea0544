"""The rotary functions that models are known to carry, and which of them a given one is."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Size, Tensor

from rope_jit._apply import apply
from rope_jit._patch.classes import Function
from rope_jit._patch.probe import agree, attempt, noise, probing, supported
from rope_jit.compat.diffusers import apply_rotary_emb

Layout = Literal["bhsd", "bshd", "thd"]

_TOKEN_DIMENSION = {"bhsd": 2, "bshd": 1, "thd": 0}
_WIDEST_HEAD = 1024
# All different, so that no dimension passes for another.
_SIZES = {"b": 2, "h": 3, "s": 5, "t": 5, "d": 8}


@dataclass(frozen=True)
class Convention:
    """A function of `tensors` tensors and then their tables, one row for each token."""

    tensors: int
    layout: Layout
    interleaved: bool
    # "first_half" has a column per channel, of which the first half serve the pairs.
    columns: Literal["channels", "pairs", "first_half", "complex"]
    sin_first: bool = False


_CONVENTIONS = (
    Convention(2, "bhsd", False, "channels"),  # Llama and most others
    Convention(2, "bhsd", True, "channels"),  # Cohere, GLM-4V
    Convention(2, "bhsd", True, "first_half"),  # GLM
    Convention(2, "bhsd", False, "pairs"),  # gpt-oss
    Convention(1, "bhsd", False, "channels"),  # Gemma 3n and 4
    Convention(2, "thd", False, "channels"),  # Vision towers
    Convention(2, "bshd", True, "complex"),  # Llama 4
    Convention(2, "bhsd", True, "complex"),  # DeepSeek-V2
    Convention(1, "bshd", True, "pairs", sin_first=True),  # GPT-J
)

# By the rank of the tables and `unsqueeze_dim`.
_UNSQUEEZED: dict[tuple[int, int], Layout] = {(3, 1): "bhsd", (3, 2): "bshd", (2, 0): "bhsd"}


@dataclass(frozen=True, eq=False)
class _Rotary:
    """Stands in for `original`, and hands it the calls that are unlike those probed."""

    original: Function
    convention: Convention
    promotes: bool = False  # Whether a table of a wider dtype widens the result.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.rotate(arguments, keywords)
        return self.original(*arguments, **keywords) if result is None else result

    def rotate(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return what the original would, or None. A decode step feels each line of this."""
        convention = self.convention
        tensors, tables = arguments[: convention.tensors], arguments[convention.tensors :]
        if len(tables) != (1 if convention.columns == "complex" else 2):
            return None
        if not supported(tensors, tables):
            return None
        q, k, table = tensors[0], tensors[-1], tables[0]
        shape, dtype = table.shape, table.dtype
        layout = self._layout(len(shape), keywords)
        if layout is None or shape != tables[-1].shape or dtype != tables[-1].dtype:
            return None
        options = self._coefficients(tables, shape[-1])
        if not _fit(q.shape, k.shape, shape, layout, options["rotary_dim"]):
            return None
        if self.promotes and not q.dtype == k.dtype == dtype:
            if dtype == torch.float64:
                return None
            options["out_dtype"] = [torch.promote_types(x.dtype, dtype) for x in tensors]
        return apply(*tensors, layout=layout, interleaved=convention.interleaved, **options)

    def _layout(self, table_rank: int, keywords: dict[str, Any]) -> Layout | None:
        layout = self.convention.layout
        if not keywords:
            return layout if table_rank == (2 if layout == "thd" else 3) else None
        if len(keywords) == 1 and "unsqueeze_dim" in keywords:
            return _UNSQUEEZED.get((table_rank, keywords["unsqueeze_dim"]))
        return None

    def _coefficients(self, tables: tuple[Tensor, ...], width: int) -> dict[str, Any]:
        columns = self.convention.columns
        if columns == "complex":
            return {"table": tables[0], "rotary_dim": 2 * width}
        cos, sin = tables[::-1] if self.convention.sin_first else tables
        if columns == "first_half":
            cos, sin = cos[..., : width // 2], sin[..., : width // 2]
        return {"cos": cos, "sin": sin, "rotary_dim": 2 * width if columns == "pairs" else width}


def _fit(q: Size, k: Size, table: Size, layout: Layout, rotary_dim: int) -> bool:
    """Tell whether the shapes agree, with no broadcast but that of the table's batch."""
    tokens = _TOKEN_DIMENSION[layout]
    return (
        len(q) == len(k) == len(layout)
        and q[tokens] == k[tokens] == table[-2]
        and q[0] == k[0]
        and (len(table) == 2 or table[0] == 1 or table[0] == q[0])
        and 0 < rotary_dim <= q[-1] == k[-1] <= _WIDEST_HEAD
        and rotary_dim % 2 == 0
    )


def _sample(
    convention: Convention, layout: Layout, rank: int, channels: int = _SIZES["d"]
) -> tuple[Tensor, ...]:
    tensors = [noise(*(_SIZES[letter] for letter in layout)) for _ in range(convention.tensors)]
    rows = (_SIZES["b"], _SIZES["s"])[3 - rank :]
    if convention.columns == "complex":
        return *tensors, noise(*rows, channels // 2, dtype=torch.complex64)
    width = channels // 2 if convention.columns == "pairs" else channels
    return *tensors, noise(*rows, width), noise(*rows, width)


def _match_convention(original: Function, convention: Convention) -> _Rotary | None:
    ours = _Rotary(original, convention)
    usual = (convention.layout, 2 if convention.layout == "thd" else 3)
    arguments = _sample(convention, *usual)
    if not agree(ours.rotate(arguments, {}), attempt(original, *arguments)):
        return None

    # Whatever else the original accepts, and we would take from it, must agree too.
    variants: list[tuple[tuple[Tensor, ...], dict[str, Any]]] = [
        (_sample(convention, layout, rank), {"unsqueeze_dim": dim})
        for (rank, dim), layout in _UNSQUEEZED.items()
    ]
    variants.append((_sample(convention, *usual, channels=4), {}))
    for variant, keywords in variants:
        theirs = attempt(original, *variant, **keywords)
        if theirs is not None and not agree(ours.rotate(variant, keywords), theirs):
            return None

    count = convention.tensors
    narrow = attempt(original, *(x.bfloat16() for x in arguments[:count]), *arguments[count:])
    result = narrow[0] if isinstance(narrow, tuple) else narrow
    return replace(ours, promotes=result is not None and result.dtype == torch.float32)


@dataclass(frozen=True, eq=False)
class _DiffusersRotary:
    """Stands in for diffusers' common function in the same way."""

    original: Function

    def __call__(self, x: Tensor, freqs_cis: Any, *arguments: Any, **keywords: Any) -> Any:
        tables = (freqs_cis,) if isinstance(freqs_cis, Tensor) else freqs_cis
        # Pipelines leave real tables on the CPU, and both functions upload them.
        tables = tuple(table.to(x.device) for table in tables)
        rank = 3 if tables[0].is_complex() else 2
        ours = x.dim() == 4 and tables[0].dim() == rank and supported((x,), tables)
        function = apply_rotary_emb if ours else self.original
        return function(x, tables[0] if len(tables) == 1 else tables, *arguments, **keywords)


def _is_diffusers_rotary(original: Function) -> bool:
    def same(x: Tensor, tables: Any, **keywords: Any) -> bool:
        return agree(
            apply_rotary_emb(x, tables, **keywords), attempt(original, x, tables, **keywords)
        )

    bshd, real = noise(2, 5, 3, 8), (noise(5, 8), noise(5, 8))
    return (
        same(bshd.transpose(1, 2), real)
        and same(bshd.transpose(1, 2), real, use_real_unbind_dim=-2)
        and same(bshd, real, sequence_dim=1)
        and same(bshd, noise(2, 5, 4, dtype=torch.complex64), use_real=False)
    )


@functools.cache
def find_replacement(original: Function) -> Function | None:
    """Return a function on rope-jit that computes what `original` does, or None."""
    with probing():
        for convention in _CONVENTIONS:
            if (ours := _match_convention(original, convention)) is not None:
                return ours
        return _DiffusersRotary(original) if _is_diffusers_rotary(original) else None
