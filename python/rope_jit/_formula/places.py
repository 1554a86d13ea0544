"""Each token's coordinates in PyTorch's operations, as runtime/host/locate.cpp finds them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_jit import _internals
from rope_jit._call.options import AnyOptions, flag


class Places(NamedTuple):
    coordinates: list[Tensor]  # For each axis [B or 1, S].
    rotates: Tensor | None  # [B or 1, S], or None for all.
    # The least and greatest coordinate of each axis, where they follow from numbers.
    bounds: list[tuple[Any, Any]]


def _pair(options: AnyOptions, name: str, first: Any, second: Any) -> tuple[Any, Any]:
    given = options.get(name) or (None, None)
    return first if given[0] is None else given[0], second if given[1] is None else given[1]


def _number(value: Any) -> Any:
    return 0 if value is None or isinstance(value, Tensor) else value


def has_axes(options: AnyOptions) -> bool:
    """Tell whether the first dimension of `positions` is the axes."""
    return len(options.get("split") or ()) > 1 or options["positions"].dim() == 3


def _require(condition: Tensor, message: str) -> None:
    """Stop unless it holds everywhere: on a GPU with no wait, and for all samples of a `vmap`."""
    if not torch.compiler.is_dynamo_compiling() and hasattr(torch.func, "debug_unwrap"):
        condition = torch.func.debug_unwrap(condition)
    _internals.assert_async(condition.all(), message)


def _check_bounds(bounds: Tensor, most: Any, ranks: int) -> None:
    valid = (bounds[0] == 0) & (bounds[1:] >= bounds[:-1]).all()
    if most is not None:
        valid = valid & (bounds[-1] <= most)
    if ranks != 1:
        valid = valid & (bounds % (2 * ranks) == 0).all()
    _require(valid, "cu_seqlens must ascend from 0 to at most the tokens, in whole chunks")


def _check_grid(grid: Any, most: Any) -> None:
    cure = "a shard needs its token_offset, even if that is 0"
    if isinstance(grid, Tensor):
        valid = (grid >= 0).all(-1)
        valid = valid if most is None else valid & (grid.double().prod(-1) <= most)
        _require(valid, f"grid has a negative size, or more cells than there are tokens; {cure}")
    elif min(grid) < 0 or (most is not None and math.prod(grid) > most):
        raise ValueError(f"grid is {list(grid)}, which does not fit the tokens; {cure}")


def locate(options: AnyOptions, tokens: int, device: torch.device) -> Places:
    """Return the places of a sample's tokens."""
    size, rank = _pair(options, "context_parallel", 1, 0)
    begin, end = _pair(options, "token_range", 0, None)
    first = _number(options.get("token_offset"))
    index, length = torch.arange(first, first + tokens, device=device)[None], tokens
    last, conditions, sequence = first + tokens - 1, [], None
    most = tokens * size if options.get("token_offset") is None else None
    if (bounds := options.get("cu_seqlens")) is not None:
        _check_bounds(bounds, most, size)
        starts = bounds.long() // size
        after = (index[..., None] >= starts).sum(-1)
        conditions.append((after > 0) & (after < len(starts)))
        sequence = (after - 1).clamp(0, max(len(starts) - 2, 0))
        length = starts[(sequence + 1).clamp(max=len(starts) - 1)] - starts[sequence]
        index = index - starts[sequence]
    if size != 1:
        chunk = length // 2
        index = index + torch.where(index < chunk, rank * chunk, (2 * size - 2 - rank) * chunk)
        first, last = first + rank * (tokens // 2), last + (2 * size - 2 - rank) * (tokens // 2)
    if options.get("token_range") is not None:
        conditions.append((index >= begin) if end is None else (index >= begin) & (index < end))
        first, last = max(first, begin), last if end is None else min(last, end - 1)
    count, span = index - begin, (first - begin, last - begin)

    origin = list(options.get("origin") or [options.get("offset")])
    coordinates, spans, grid = [count], [span], options.get("grid")
    if (ids := options.get("positions")) is not None:
        ids = ids if has_axes(options) else ids[None]
        chosen = count[0].clamp(0, ids.shape[-1] - 1)
        coordinates, spans = [torch.atleast_2d(each[..., chosen]) for each in ids.unbind()], []
    elif grid is not None:
        _check_grid(grid, None if most is None else max(most - begin, 0))
        coordinates, inside, spans = _on_grid(grid, count, span[1])
        conditions.append(inside)
    origin += [0] * (len(coordinates) - len(origin))
    if grid is not None and options.get("frequencies") is not None:
        steps = options.get("step") or [1] * len(coordinates)
        coordinates = [each.double() * step for each, step in zip(coordinates, steps, strict=True)]
    coordinates = [each + _number(start) for each, start in zip(coordinates, origin, strict=True)]
    if isinstance(starts := origin[0], Tensor):
        starts = starts.reshape(-1)
        lone = sequence is None or len(starts) == 1
        coordinates[0] = coordinates[0] + (starts[:, None] if lone else starts[sequence])
    if bounds is not None or isinstance(origin[0], Tensor) or span[0] > span[1]:
        spans = []

    rotates = conditions[0] if conditions else None
    for condition in conditions[1:]:
        rotates = condition & rotates
    shifted = [(low + at, high + at) for (low, high), at in zip(spans, map(_number, origin))]  # noqa: B905
    return Places(coordinates, rotates, shifted)


def _on_grid(grid: Any, count: Tensor, last: Any) -> tuple[list[Tensor], Tensor, list[Any]]:
    given = isinstance(grid, Tensor)
    sizes = grid.to(count.device).long()[..., None].unbind(-2) if given else grid
    coordinates, spans, inside = [], [], count >= 0
    for size in reversed(sizes):
        inside = inside & (size > 0)
        step = size.clamp(min=1) if given else max(size, 1)
        coordinates.append(count % step)
        count = count // step
        if not given:
            spans.append((0, min(last, size - 1)))
            last = last // step
    return coordinates[::-1], inside & (count == 0), spans[::-1]


def split_in_pairs(split: Sequence[int], pairs: int) -> list[int]:
    """Return a valid split of so many pairs as pairs, also if it counts channels."""
    return [size // 2 for size in split] if sum(split) == 2 * pairs else list(split)


def axes_of_pairs(options: AnyOptions, axes: int, pairs: int, head_dim: int) -> list[int]:
    """Return the axis whose coordinate each pair takes."""
    split = options.get("split")
    if split is None:
        whole = (options.get("rotary_dim") or head_dim) // 2
        split = [whole - 2 * (whole // 3), whole // 3, whole // 3]
    else:
        split = split_in_pairs(split, pairs)
    if flag(options.get("round_robin"), "round_robin"):
        return [j % axes if j < axes * split[j % axes] else 0 for j in range(pairs)]
    return [axis for axis, count in enumerate(split) for _ in range(count)]
