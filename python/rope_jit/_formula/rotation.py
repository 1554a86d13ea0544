"""`apply` in PyTorch's operations, for transforms and compilers that cannot enter a kernel.

Transforms differentiate and batch it, a table gets its gradient from it, and the compiler fuses it
with its neighbours. The call must be valid, and write neither 8 bits nor to slots.
"""

import torch
from torch import Tensor

from rope_jit._call import streams
from rope_jit._call.options import (
    AnyOptions,
    Tensors,
    count_operands,
    flag,
    for_each,
    hadamards,
    norm_vectors,
    rotated,
    scopes,
)
from rope_jit._call.shapes import count_heads, dimension_names
from rope_jit._formula.norm import normalise
from rope_jit._formula.places import Places, axes_of_pairs, locate, split_in_pairs
from rope_jit._internals import example

_COEFFICIENTS = ("cos", "table", "angles", "matrices", "frequencies")


def evaluate(tensors: Tensors, outputs: Tensors, options: AnyOptions) -> Tensors:
    """Return new tensors with the shapes, dtypes and order in memory of `outputs`."""
    if options.get("streams") is not None:
        options = streams.separate(streams.spans(tensors, options), options)
    layout, head_dim, fused = options.get("layout"), options.get("head_dim"), options.get("fused")
    values = [x if head_dim is None else _split(x, -1, None, head_dim) for x in tensors]
    if fused is not None:
        heads_dim = dimension_names(values[0], layout, None).index("h")
        values = list(values[0].split(list(fused), heads_dim))
    order = "bshd" if values[0].dim() == 3 else layout or "bshd"
    values = [_canonical(x, layout) for x in values]

    count, results = count_operands(tensors, options), []
    vectors, after = norm_vectors(options, count) + [None] * count, options.get("norm_after")
    transforms = hadamards(options, count)
    stages = zip(values, _rotations(values, options), scopes(options, count), strict=True)
    for index, (given, rotation, scope) in enumerate(stages):
        x, out = given, outputs[index % len(outputs)]
        heads = x.shape[2] if fused is not None else count_heads(out, options)
        if heads < x.shape[2]:
            x = _split(x.float(), 2, heads, None).sum(3)
        x = _hadamard(x) if transforms[index] == "before" else x
        if rotation is not None and flag(after, "norm_after"):
            x, rotation = rotation.turn(x, given.dtype), None
        if scope is not None:
            x = normalise(x, scope, vectors[index], vectors[count + index], options)
        x = x if rotation is None else rotation.turn(x, given.dtype)
        x = _hadamard(x) if transforms[index] and transforms[index] != "before" else x
        results.append(x.repeat_interleave(heads // x.shape[2], 2) if heads > x.shape[2] else x)
    if len(results) > len(outputs):
        joined = [results[index :: len(outputs)] for index in range(len(outputs))]
        results = [torch.cat([x.float() for x in each], 2 if fused else 1) for each in joined]
    back = ["bshd".index(letter) for letter in order]
    return tuple(
        _like(x.permute(back).reshape(out.shape), out)
        for x, out in zip(results, outputs, strict=True)
    )


def _rotations(values: list[Tensor], options: AnyOptions) -> list["_Rotation | None"]:
    """Return each operand's rotation. Those with the same tokens and window share one."""
    count = len(values)
    rotates = rotated(options, count)
    if not any(rotates) or all(options.get(name) is None for name in _COEFFICIENTS):
        return [None] * count
    names = "rotary_dim", "rotary_offset", "token_offset"
    widths, offsets, starts = ([n or 0 for n in for_each(options, name, count)] for name in names)
    chosen = [index for index in range(count) if rotates[index]]
    table = {
        "rotary_dim": max(widths[index] for index in chosen),
        "room": min(values[index].shape[3] - offsets[index] for index in chosen),
        "first_head_dim": values[0].shape[3],
    }
    apart = any(isinstance(options.get(name), (tuple, list)) for name in names)
    found: list[_Rotation | None] = [None] * count
    for index in chosen:
        start = None if options.get("token_offset") is None else starts[index]
        own = {**options, **table, "rotary_offset": offsets[index], "token_offset": start}
        shared = None if apart else found[chosen[0]]
        found[index] = shared or _Rotation(own, values[index], widths[index] // 2 or None)
    return found


def _hadamard(x: Tensor) -> Tensor:
    """Return the transform in fp32. Autocast would round a matrix product, so this has none."""
    x = x.float() * x.shape[-1] ** -0.5
    for _ in range(int(x.shape[-1]).bit_length() - 1):
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x


def _canonical(x: Tensor, layout: str | None) -> Tensor:
    """View as [B, S, H, D]."""
    names = dimension_names(x, layout, None)
    if names == "thd":
        return x[None]
    x = _merge(x, names.index("h")) if "hh" in names else x
    return x.permute([names.replace("hh", "h").index(letter) for letter in "bshd"])


# Batched gradients have no rule for `unflatten` and `flatten`.
def _split(x: Tensor, dim: int, outer: int | None, inner: int | None) -> Tensor:
    dim, size = dim % x.dim(), x.shape[dim]
    sizes = (outer, size // outer) if outer else (size // (inner or 1), inner or 1)
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _merge(x: Tensor, dim: int) -> Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :])


def _like(x: Tensor, model: Tensor) -> Tensor:
    order = sorted(range(x.dim()), key=lambda dim: -(example(model.stride(dim)) or 0))
    stored = x.permute(order).to(model.dtype, memory_format=torch.contiguous_format, copy=True)
    return stored.permute([order.index(dim) for dim in range(x.dim())])


class _Rotation:
    """Each channel becomes `own` times itself plus `other` times its partner."""

    def __init__(self, options: AnyOptions, x: Tensor, pairs: int | None) -> None:
        self.options, self.first = options, options["rotary_offset"]
        interleaved = flag(options.get("interleaved"), "interleaved")
        pairing = options.get("pairing") or ("interleaved" if interleaved else "half")
        self.reads, _, writes = str(pairing).partition("_to_")
        self.writes, self.columns = (writes, "half") if writes else (pairing, pairing)
        self.places: Places = locate(options, x.shape[1], x.device)
        self.rotates = self.places.rotates
        if (matrices := options.get("matrices")) is not None:
            entries = self._rows(self._plane(matrices.flatten(-2), 1))
            own, other = entries[..., ::3], entries[..., 1:3]
        else:
            own, sin = self._cos_sin()
            other = sin * _signs(x.device).to(sin.dtype)
        if flag(options.get("conjugate"), "conjugate"):
            other = other.flip(-1)
        self.own, self.other = own[..., :pairs, :], other[..., :pairs, :]

    def turn(self, x: Tensor, given: torch.dtype) -> Tensor:
        """Rotate [B, S, H, D], which came from a tensor of type `given`."""
        dtype = torch.float32
        if self.options.get("rounding") == "stepwise":
            x, dtype = x.to(given), torch.promote_types(given, self.own.dtype)
        x, last = x.to(dtype), self.first + 2 * self.own.shape[-2]
        whole = last - self.first == x.shape[3]
        pairs = self._paired(x if whole else x[..., self.first : last], self.reads)
        turned = pairs * self.own.to(dtype) + pairs.flip(-1) * self.other.to(dtype)
        if self.rotates is not None:
            turned = torch.where(self.rotates[..., None, None, None], turned, pairs)
        turned = self._unpaired(turned)
        return turned if whole else torch.cat([x[..., : self.first], turned, x[..., last:]], -1)

    def _paired(self, x: Tensor, pairing: str) -> Tensor:
        """View the last dimension as [pairs, 2]."""
        if pairing == "half_by_axis":
            sections = x.split(
                [2 * n for n in split_in_pairs(self.options["split"], x.shape[-1] // 2)], -1
            )
            return torch.cat([self._paired(section, "half") for section in sections], -2)
        if pairing == "interleaved":
            return _split(x, -1, None, 2)
        return _split(x, -1, 2, None).transpose(-1, -2)

    def _unpaired(self, x: Tensor) -> Tensor:
        if self.writes == "half_by_axis":
            sections = x.split(split_in_pairs(self.options["split"], x.shape[-2]), -2)
            return torch.cat([_merge(section.transpose(-1, -2), -2) for section in sections], -1)
        return _merge(x if self.writes == "interleaved" else x.transpose(-1, -2), -2)

    def _cos_sin(self) -> tuple[Tensor, Tensor]:
        """Return both as [B or 1, S, H or 1, pairs, 1 or 2]."""
        options = self.options
        if (frequencies := options.get("frequencies")) is not None:
            angles = self._coordinates(len(frequencies)).double() * frequencies.double()
            scale = 1.0 if options.get("scale") is None else options["scale"]
            angles = angles[:, :, None, :, None]
            return (scale * angles.cos()).float(), (scale * angles.sin()).float()
        if (table := options.get("table")) is not None:
            if table.is_complex():
                both = torch.view_as_real(table.resolve_conj())
            else:
                both = table.unflatten(-1, (2, -1)).transpose(-1, -2)
            both = self._rows(self._plane(both, 1))
            return both[..., :1], both[..., 1:]
        if (angles := options.get("angles")) is not None:
            angles = self._rows(self._columns(angles))
            angles = angles.to(torch.promote_types(angles.dtype, torch.float32))
            return angles.cos().float(), angles.sin().float()
        return self._rows(self._columns(options["cos"])), self._rows(self._columns(options["sin"]))

    def _columns(self, table: Tensor) -> Tensor:
        columns, width = table.shape[-1], self.options.get("rotary_dim")
        per_channel = columns == width if width else 2 * columns > self.options["room"]
        table = self._plane(table, 0)
        return self._paired(table, self.columns) if per_channel else table[..., None]

    def _plane(self, table: Tensor, extra: int) -> Tensor:
        """View as [B or 1, M, H or 1, columns], and the `extra` dimensions after those."""
        rank = table.dim() - extra
        if rank < 4:
            return (table[None] if rank == 2 else table).unsqueeze(2)
        layout = self.options.get("layout")
        order = [(layout or "bshd").replace("t", "bs").index(letter) for letter in "bshd"]
        return table.permute([*order, *range(4, table.dim())])

    def _coordinates(self, pairs: int) -> Tensor:
        """Return [B or 1, S, pairs or 1]."""
        axes = self.places.coordinates
        if len(axes) == 1:
            return axes[0][..., None]
        axes = torch.broadcast_tensors(*axes)
        chosen = axes_of_pairs(self.options, len(axes), pairs, self.options["first_head_dim"])
        return torch.stack([axes[axis] for axis in chosen], -1)

    def _rows(self, table: Tensor) -> Tensor:
        """Take each token's row of [B or 1, M, H or 1, pairs, any]."""
        rows, places = table.shape[1], self.places
        for low, high in places.bounds:
            if low < 0 or high >= rows:
                raise ValueError(f"the table has {rows} rows, but positions are {low} to {high}")
        if (
            places.bounds
            and places.rotates is None
            and self.options.get("context_parallel") is None
        ):
            return table[:, places.bounds[0][0] : places.bounds[0][1] + 1]
        index = self._coordinates(table.shape[3]).long()
        needed = index != -1
        if self.options.get("grid") is not None:  # It has no position that marks padding.
            needed = torch.ones_like(needed)
        if places.rotates is not None:
            needed = needed & places.rotates[..., None]
        self.rotates = needed.all(-1)
        # `gather` stops at a row that is not there, and a compiler checks that where it loads.
        index = torch.where(needed, torch.where(index < 0, rows, index), 0)[:, :, None, :, None]
        batch = table.shape[0] if index.shape[0] == 1 else index.shape[0]
        table = table.expand(batch, *table.shape[1:])
        return table.gather(1, index.expand(batch, index.shape[1], *table.shape[2:]))


def _signs(device: torch.device) -> Tensor:
    """Return (-1, 1) with no upload, which a CUDA graph could not hold."""
    return torch.arange(-1, 2, 2, device=device, dtype=torch.float32)
