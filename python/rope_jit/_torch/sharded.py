"""`apply` on DTensors: each rank rotates its shard, with no communication."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_jit._call.options import (
    DESTINATION,
    AnyOptions,
    Tensors,
    destinations,
    named_tensors,
    without,
)
from rope_jit._call.shapes import dimension_names
from rope_jit._formula.places import has_axes
from rope_jit._internals import example

_TABLES = ("cos", "sin", "table", "angles", "matrices")
_MOVES_TOKENS = ("offset", "token_offset", "token_range", "grid", "cu_seqlens", "positions")


def is_sharded(x: Any) -> bool:
    """Tell a DTensor without importing `torch.distributed`."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def is_involved(tensors: Tensors, options: AnyOptions) -> bool:
    """Tell whether a call has a DTensor."""
    return any(is_sharded(x) for x in (*tensors, *[x for _, x in named_tensors(options)]))


def run(
    tensors: Any, options: AnyOptions, dispatch: Callable[[Tensors, AnyOptions], Tensors]
) -> Tensors:
    """Do `apply` on DTensors, by calling `dispatch` on this rank's parts. Dynamo traces this."""
    given: list[Any] = destinations(tensors, options)
    every: list[Any] = [*tensors, *[out for out in given if out is not None]]
    if not all(is_sharded(x) and x.device_mesh == every[0].device_mesh for x in every):
        raise ValueError("beside a DTensor, all tensors and outputs must be DTensors on its mesh")
    shard = _Shard(tensors[0], options)
    for x in every:
        if _letters(x, options) != shard.letters:
            raise ValueError(
                f"the tensors and outputs must be placed alike, but one is {x.placements} and "
                f"another {shard.placements}"
            )
    local = shard.local_options(without(options, *DESTINATION))
    inputs = tuple([x.to_local() for x in tensors])
    if not torch.is_grad_enabled() and all(out is not None for out in given):
        pairs = zip(tensors, inputs, given, strict=True)
        local["out"] = [own if out is x else out.to_local() for x, own, out in pairs]
        dispatch(inputs, local)
        return tuple(given)
    if any(out is not None for out in given):
        if all(out is not None for out in given) and "out_dtype" in local:
            raise ValueError("out_dtype describes new outputs, but there is none; leave it out")
        local["out_dtype"] = [None if out is None else out.dtype for out in given]
        inputs = tuple([x.clone() for x in inputs]) if "norm" in local else inputs
    results = [shard.whole(y, x) for x, y in zip(tensors, dispatch(inputs, local), strict=True)]
    return tuple(
        [y if out is None else out.copy_(y) for y, out in zip(results, given, strict=True)]
    )


def _letters(x: Any, options: AnyOptions) -> list[str]:
    """Return for each dimension of the mesh what it divides: b, s, h, or "" for nothing."""
    names = dimension_names(x, options.get("layout"), options.get("head_dim")).replace("t", "s")
    letters = []
    for placement in x.placements:
        plain = type(placement).__name__ == "Shard"
        if not (placement.is_replicate() or (plain and names[placement.dim] != "d")):
            raise ValueError(
                f"a tensor is placed as {x.placements}; shard it by batch, tokens or heads"
            )
        letters.append(names[placement.dim] if plain else "")
    return letters


class _Shard:
    """This rank's part of the tensors."""

    def __init__(self, x: Any, options: AnyOptions) -> None:
        self.mesh, self.placements, self.letters = x.device_mesh, x.placements, _letters(x, options)
        self.layout, self.rank = options.get("layout") or "bshd", x.dim()
        names = dimension_names(x, self.layout, options.get("head_dim")).replace("t", "s")
        self.tokens = x.shape[names.index("s")]
        refused = ["slots", "out_heads", "streams", "dynamic_scale", "write_back"]
        refused += ["fused"] * ("h" in self.letters)
        for name in refused + ["context_parallel"] * ("s" in self.letters):
            if options.get(name) is not None:
                raise ValueError(f"{name} cannot go with these DTensors; call on `to_local()`")
        if "s" in self.letters and isinstance(options.get("token_offset"), (tuple, list)):
            raise ValueError("DTensors that are sharded by tokens take one token_offset")
        scales = [x for name, x in named_tensors(options) if name == "out_scale"]
        if "h" in self.letters and any(x.numel() > 1 for x in scales):
            raise ValueError("an out_scale for each head cannot go with DTensors sharded by heads")
        norm = options.get("norm")
        if "h" in self.letters and "across_heads" in (
            norm if isinstance(norm, (tuple, list)) else [norm]
        ):
            raise ValueError("a norm across heads needs all of them, but the heads are sharded")

    def _span(self, letter: str, size: int) -> tuple[int, int]:
        """Return the start and length of this rank's part, as `torch.chunk` deals it."""
        start = 0
        for dim, own in enumerate(self.letters):
            if own == letter:
                chunk = -(-size // self.mesh.size(dim))
                skipped = min(self.mesh.get_coordinate()[dim] * chunk, size)
                start, size = start + skipped, min(chunk, size - skipped)
        return start, size

    def local_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options for this rank's part."""
        local, by_token = {}, []
        for name, value in options.items():
            many = isinstance(value, (tuple, list))
            items = list(value) if many else [value]
            for index, item in enumerate(items):
                if isinstance(item, Tensor):
                    names = self._names(name, item, options)
                    items[index], follows = self._local(name, item, names)
                    by_token += [name] * follows
            local[name] = items if many else items[0]
        if "s" in self.letters and not by_token:
            start, length = self._span("s", self.tokens)
            local["token_offset"] = options.get("token_offset", 0) + start
            if "positions" in local and not local["token_offset"]:
                # The first shard has no offset, so only a range lets it take more ids than tokens.
                local.setdefault("token_range", (0, length))
        for name in _MOVES_TOKENS if by_token else ():
            if name in options and name not in by_token:
                raise ValueError(f"{by_token[0]} is sharded by tokens, so {name} cannot be given")
        if ("cos" in by_token) != ("sin" in by_token) or (by_token[1:] and "positions" in by_token):
            raise ValueError(
                "shard by tokens either the positions or the table, and cos and sin alike"
            )
        return local

    def _names(self, name: str, x: Tensor, options: AnyOptions) -> str:
        """Return what the leading dimensions of an option's tensor are, with "." for others."""
        if name in _TABLES:
            rank = x.dim() - 2 * (name == "matrices")
            return {2: "s", 3: "bs"}.get(rank, self.layout.replace("t", "bs")[:3])
        if name == "positions":
            axes = "." * has_axes(options)
            return axes + "bs"[len(axes) + 2 - x.dim() :]
        per_sample = name in ("offset", "origin", "grid") and "cu_seqlens" not in options
        return "b" if per_sample and x.dim() else ""

    def _local(self, name: str, x: Any, names: str) -> tuple[Tensor, bool]:
        """Return this rank's part of an option's tensor, and whether it has only its tokens."""
        divided = {letter for letter in self.letters if letter}
        own = set()
        if is_sharded(x):
            from torch.distributed.tensor import Partial

            for placement, letter in zip(x.placements, self.letters, strict=True):
                dim = getattr(placement, "dim", len(names))
                if not placement.is_replicate() and (not letter or names[dim : dim + 1] != letter):
                    raise ValueError(
                        f"{name} is placed as {x.placements}; replicate it, or shard it as the "
                        "tensors are"
                    )
                own |= set() if placement.is_replicate() else {letter}
            pairs = list(zip(x.placements, self.letters, strict=True))
            if any(p.is_replicate() and letter in own for p, letter in pairs):
                raise ValueError(f"{name} must be sharded over the same ranks as the tensors")
            if "s" in own and x.shape[names.index("s")] != self.tokens:
                raise ValueError(f"{name} is sharded by tokens, so it needs one row for each")
            sums = [Partial() if letter and p.is_replicate() else p for p, letter in pairs]
            x = x.to_local(grad_placements=sums)
        elif divided and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs a gradient from every rank, so make it a DTensor")
        for dim, letter in enumerate(names):
            if letter in divided - own - {"s"} and x.shape[dim] != 1:
                if letter == "h" and (self.rank != 4):
                    raise ValueError(
                        f"{name} has a dimension of heads, so the tensors need one too"
                    )
                x = x.narrow(dim, *self._span(letter, x.shape[dim]))
        return x, "s" in own

    def whole(self, local: Tensor, like: Any) -> Any:
        """Return the DTensor of which `local` is this rank's part."""
        strides, step = [0] * local.dim(), 1
        for dim in sorted(range(local.dim()), key=lambda d: (example(local.stride(d)), -d)):
            strides[dim], step = step, step * like.shape[dim]
        return type(like).from_local(
            local, self.mesh, like.placements, shape=like.shape, stride=tuple(strides)
        )
