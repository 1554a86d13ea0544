"""The engine's options for a shift of the keys that a `Rope` wrote."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from rope_jit._call.options import AnyOptions, Tensors, _Pairing, rotated
from rope_jit._call.shapes import dimension_names

Description = Mapping[str, Any]
_SET_BY_ROPE = ("frequencies", "scale", "rotary_dim", "interleaved", "split", "round_robin")


class ShiftOptions(TypedDict, total=False):
    """See `Rope.shift`. None always stands for the default."""

    layout: Literal["bshd", "bhsd", "sbhd", "thd"] | None
    cache_layout: Literal["bshd", "bhsd", "sbhd"] | None
    head_dim: int | None
    page_table: Tensor | None
    page_bounds: Tensor | None
    sequence_ids: Tensor | None
    out_scale: float | Tensor | Sequence[float | Tensor | None] | None
    dynamic_scale: Tensor | Sequence[Tensor | None] | None
    out_dynamic_scale: Tensor | Sequence[Tensor | None] | None
    scale_floor: float | None
    scale_pow2: bool | None
    hadamard: bool | None
    rotate: bool | Sequence[bool] | None
    pairing: _Pairing | None
    rotary_offset: int | None
    dependent_launch: bool | None


def shift_options(rope: Description, keys: Tensors, options: AnyOptions) -> dict[str, Any]:
    """Return the call's options with the Rope's own, but for its frequencies."""
    norm = rope["qk_norm"]
    if norm and norm["after"] and (norm["weight"] or norm["bias"] or norm["kind"] == "layer"):
        raise ValueError(
            "this model's norm follows the rotation and does not commute with it, so its keys "
            "cannot be shifted; keep them from before the rotation, and call the Rope on them again"
        )
    for name in _SET_BY_ROPE:
        if options.get(name) is not None:
            raise TypeError(f"the Rope sets {name}, so a shift cannot; build another Rope")
    found = {**options, "pairing": options.get("pairing") or _pairing(rope, options)}
    if options.get("rotary_offset") is None:
        found.update(_window(rope, keys, options))
    found.update(_distances(rope, keys[0], found))
    return found


def _pairing(rope: Description, options: AnyOptions) -> str:
    """Return the Rope's pairing, unless the keys may lie in a cache that the model's code wrote."""
    own: str = rope["pairing"]
    if options.get("layout") == "bhsd" and rope["model_pairing"] != own:
        raise ValueError(
            "this model's own code stores keys in another order of channels than the Rope does; "
            f"pass pairing={rope['model_pairing']!r} for a cache of transformers, or "
            f"pairing={own!r} for keys that the Rope wrote"
        )
    return own


def _window(rope: Description, keys: Tensors, options: AnyOptions) -> dict[str, Any]:
    """Return where the rotated channels begin, as the keys' width tells."""
    rotary, latent = rope["rotary_dim"], rope.get("latent_dim") or 0
    offsets = {latent + rotary: latent, rotary: 0, rope["head_dim"]: rope["rotary_offset"]}
    if options.get("rotate") is not None:
        keys = tuple([x for x, on in zip(keys, rotated(options, len(keys)), strict=True) if on])
    if not keys:
        return {}
    width = options.get("head_dim") or keys[0].shape[-1]
    for own in [width] if options.get("head_dim") else [x.shape[-1] for x in keys]:
        if own not in offsets or offsets[own] != offsets[width]:
            raise ValueError(
                f"keys have {own} channels, but this Rope's have {' or '.join(map(str, offsets))}; "
                "pass head_dim= if the heads are flattened, or rotary_offset= for another row"
            )
    window = {"rotary_offset": offsets[width]}
    shape, told = keys[0].shape, options.get("head_dim") or options.get("layout") == "thd"
    if not latent or told or len(shape) > 3 or (len(shape) == 3 and shape[1] == 1):
        return window
    if width == latent + rotary:  # A latent row has no dimension of heads.
        return {**window, "head_dim": width}
    raise ValueError(
        f"keys {list(shape)} may be pages of rows or rows of heads; pass head_dim={width} for the "
        "first, or layout='thd' for the second"
    )


def _distances(rope: Description, x: Tensor, options: AnyOptions) -> dict[str, Any]:
    """Return `by`, and the split if `by` has axes or the pairing has sections."""
    by, split = options["by"], tuple(rope["split"])
    if isinstance(by, Tensor) and by.dtype in (torch.float16, torch.bfloat16):
        by = by.float()
    axes = {"split": split, "round_robin": rope["axis_order"] == "round_robin"}
    rank = by.dim() if isinstance(by, Tensor) else 0
    shared, listed = rope["ladder"] == "shared", isinstance(by, (tuple, list))
    if len(split) == 1 or (shared and not listed and rank < 2):  # All axes move alike, as in text.
        if options["pairing"] != "half_by_axis":
            return {"by": by}
        return {"by": by.expand(len(split), -1) if rank and len(split) > 1 else by, **axes}
    if (len(by) if listed or rank else 0) != len(split):
        raise ValueError(
            f"this Rope has {len(split)} axes, so by needs a distance for each, such as "
            f"{(-3, *[0] * (len(split) - 1))}, or a tensor whose first dimension is the axes"
        )
    if shared and rank == 2 and _batch(x, options) == len(split):
        raise ValueError(
            f"by {list(by.shape)} may be {len(split)} axes or a batch of {len(split)}; give it a "
            "dimension for each, as [axes, batch or 1, rows]"
        )
    if "reversed_axes" in rope:
        by = by[::-1] if listed else by.flip(0)
    return {"by": by, **axes}


def _batch(x: Tensor, options: AnyOptions) -> int:
    if (slots := options.get("slots")) is not None:
        return int(slots.shape[0]) if slots.dim() == 2 else 1
    layout = options.get("cache_layout") or options.get("layout")
    names = dimension_names(x, layout, options.get("head_dim"))
    return x.shape[names.index("b")] if "b" in names else 1
