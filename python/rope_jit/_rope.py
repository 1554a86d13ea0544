"""`Rope`, a model's rotary embedding as a module that needs no table."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from rope_jit import _internals, _native
from rope_jit._apply import dispatch
from rope_jit._call.arrays import as_tensors
from rope_jit._call.options import (
    AnyOptions,
    Options,
    _Pairing,
    reversed_hadamard,
    rotated,
    without,
)
from rope_jit._call.rows import packed, row_for, unpacked
from rope_jit._call.shapes import dimension_names
from rope_jit._call.shift import ShiftOptions, shift_options
from rope_jit._call.streams import spans
from rope_jit._description import (
    SHAPE,
    as_json,
    description_from_arguments,
    description_from_config,
)
from rope_jit._torch.shift import run_shift

Ladder = Literal["shared", "per_axis", "dealt"]
Scaling = Mapping[str, Any] | str

_HIDES_LENGTH = ("cu_seqlens", "grid", "context_parallel", "token_range", "token_offset")
_PLAIN = (Tensor, int, tuple, list, type(None))
_NARROW_FLOATS = (torch.float16, torch.bfloat16)
_NORM_KEYS = {
    "scope": "norm",
    "epsilon": "norm_eps",
    "weight_offset": "norm_offset",
    "kind": "norm_kind",
    "after": "norm_after",
}


class Rope(torch.nn.Module):
    """Rotates q and k by frequencies that stay fp64, whatever the module is cast to.

    It has no parameters, buffers or state. Every argument but `head_dim` is optional.

    Args:
        head_dim: Channels of a head.
        theta: The base of the frequencies; 10000 by default.
        scaling: As a config's `rope_scaling`, such as `{"rope_type": "linear", "factor": 4}`. Its
            `rope_theta` and `partial_rotary_factor` count where `theta` and `rotary_dim` are None.
        rotary_dim, rotary_offset, interleaved, pairing, round_robin: As for `apply`.
        split: Pairs, or channels, per axis.
        ladder: With a split, "per_axis" (default) restarts the frequencies on each axis, as video
            models do; "shared" runs one ladder across them, as Qwen-VL does; "dealt" deals one
            to them in turn, as Pixtral does.

    Attributes:
        description: What `rope-jit describe --json` prints for this RoPE.
        scale: What cos and sin are multiplied by.
    """

    def __init__(
        self,
        head_dim: int,
        *,
        theta: float | None = None,
        scaling: Scaling | None = None,
        rotary_dim: int | None = None,
        rotary_offset: int | None = None,
        interleaved: bool | None = None,
        pairing: _Pairing | None = None,
        split: Sequence[int] | None = None,
        round_robin: bool | None = None,
        ladder: Ladder | None = None,
    ) -> None:
        super().__init__()
        arguments = {
            "head_dim": head_dim,
            "theta": theta,
            "scaling": as_json(scaling),
            "rotary_dim": rotary_dim,
            "rotary_offset": rotary_offset,
            "interleaved": interleaved,
            "pairing": pairing,
            "split": split,
            "round_robin": round_robin,
            "ladder": ladder,
        }
        self.description: dict[str, Any] = description_from_arguments(arguments)
        self.head_dim: int = self.description["head_dim"]
        self.rotary_dim: int = self.description["rotary_dim"]
        self.rotary_offset: int = self.description["rotary_offset"]
        self.interleaved: bool = self.description["interleaved"]
        self.split: tuple[int, ...] = tuple(self.description["split"])
        self._shared_ladder: bool = self.description["ladder"] == "shared"

        parameters = self.description["scaling_parameters"]
        self._scaling: str = self.description["scaling"]
        self._factor: float = parameters.get("factor", 1.0)
        self._trained_length: int = parameters.get("original_max_position_embeddings", 0)
        short, self.scale = _native.rope_frequencies(arguments, 0)
        long, self._long_scale = _native.rope_frequencies(arguments, self._trained_length + 1)
        self._rows: tuple[bytes, ...] = (packed(short),)
        if self._scaling == "longrope":
            self._rows += (packed(long),)
        elif self._scaling == "dynamic":
            last = max(len(short) - 1, 1)
            self._rows += (packed([-pair / last for pair in range(len(short))]),)
        self._upload(torch.get_default_device())

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | Any,
        name: str | None = None,
        *,
        model_type: str | None = None,
        **overrides: Any,
    ) -> Self:
        """Build a model's RoPE from its config.

        Args:
            config: A config.json or params.json, its folder, a dict, a config, or a model.
            name: Which of the model's RoPEs, such as "vision" or "full_attention". It may be left
                out for a main tower that has only one.
            model_type: Read the config as one of this known type.
            overrides: Arguments of `Rope` that replace what the config says of the main tower.
                With `interleaved` or `pairing`, an unknown model type is read too.
        """
        return cls._described(description_from_config(config, name, model_type, overrides))

    @classmethod
    def _described(cls, description: dict[str, Any]) -> Self:
        rope = cls(
            **{key: description[key] for key in SHAPE},
            round_robin=description["axis_order"] == "round_robin",
            scaling=description["scaling_parameters"],
        )
        rope.description = description
        return rope

    def frequencies(self, length: int = 0) -> Tensor:
        """Return each pair's radians per position at this sequence length: fp64, on the CPU."""
        return self._at_length([unpacked(row, "cpu") for row in self._rows], length)[0]

    def fit_grid(self, grid: Sequence[int]) -> Options:
        """Return the options with which `apply` places a grid as the model's pipeline does.

        With a `trained_grid`, they spread its height and width over that.
        """
        trained = self.description.get("trained_grid")
        sizes = tuple([operator.index(size) for size in grid])
        moves = "moves_grid" in self.description
        origin, step = _placement(sizes, self.split, trained and tuple(trained), moves)
        return {"grid": sizes, "origin": origin, "step": step} if step else {"grid": sizes}

    @overload
    def forward(
        self, x: Tensor, /, *, length: int | None = ..., inverse: bool = ..., **o: Unpack[Options]
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        /,
        *v: Tensor,
        length: int | None = ...,
        inverse: bool = ...,
        **options: Unpack[Options],
    ) -> tuple[Tensor, ...]: ...
    def forward(
        self, *tensors: Tensor, length: int | None = None, inverse: bool = False, **options: Any
    ) -> Any:
        """Rotate the tensors in one launch, with `apply`'s options for positions, norm and outputs.

        Each tensor's heads have `head_dim` channels, or only the `rotary_dim` rotated ones. With
        `norm` or `norm_weight`, the norm that the config describes runs too. `length`, the greatest
        position plus one, matters to dynamic and longrope scaling, and by default follows from the
        positions. `inverse` undoes the rotation, its `scale` and `hadamard`.
        """
        if not tensors or not isinstance(tensors[0], Tensor):
            raise TypeError(f"Rope takes 1 to {_native.max_tensors} tensors, then keyword options")
        x = tensors[0]
        options = without(options)
        for name in ("positions", "offset", "grid"):
            if name in options and not isinstance(options[name], _PLAIN):
                options.update(as_tensors((), {name: options[name]})[1])
        positions = options.get("positions")
        if len(self._rows) == 1:
            frequencies, scale = row_for(x, self._rows[0]), self.scale
        else:
            reach = self._length(tensors, options) if length is None else length
            frequencies, scale = self._at_length([row_for(x, row) for row in self._rows], reach)

        # Diffusion pipelines keep their ids in the model's dtype.
        if isinstance(positions, Tensor) and positions.dtype in _NARROW_FLOATS:
            options["positions"] = positions.float()
        # This pairing needs the split even for text, and with a split each axis needs its ids.
        pairing = self.description["pairing"]
        if pairing == "half_by_axis" and self._shared_ladder and _is_row(positions):
            options["positions"] = options["positions"].expand(len(self.split), 1, -1)
        axes = {}
        if len(self.split) > 1 or "grid" in options:
            axes = self._axes(x, options)
            options.update(self._placed(options))
        if "norm" in options or "norm_weight" in options:
            options = {**self._norm_for(options), **options}
        own = {
            "frequencies": frequencies,
            "scale": 1 / scale if inverse else scale,
            "interleaved": pairing == "interleaved",
            "pairing": None if pairing in ("half", "interleaved") else pairing,
            "rotary_offset": self._offsets(tensors, options),
            **axes,
        }
        if inverse:
            own["conjugate"] = True
            options["hadamard"] = reversed_hadamard(options.get("hadamard"))
        merged = {**options, **own}
        if len(merged) < len(options) + len(own):
            raise TypeError(
                f"the Rope sets {next(name for name in options if name in own)}, so a call cannot; "
                "build another Rope, or call rope_jit.apply with rope.frequencies()"
            )
        outputs = dispatch(tensors, merged)
        return outputs[0] if len(outputs) == 1 else outputs

    def shift(
        self,
        keys: Tensor | Sequence[Tensor],
        by: int | Sequence[int] | Tensor,
        *,
        slots: Tensor | None = None,
        out_slots: Tensor | None = None,
        out: Tensor | Sequence[Tensor] | None = None,
        length: int | None = None,
        **options: Unpack[ShiftOptions],
    ) -> None:
        """Move keys that this Rope has rotated by `by` positions, in place.

        It is a pure rotation, whatever the model's scale. Each shift rounds the keys once more.

        Args:
            keys: A cache or a dense tensor, or a list with that of each layer.
            by: The distance, of either sign: an int, an int for each axis, or a tensor [rows] or
                [batch, rows], in which a size of 1 stands for all. Axes come first in a tensor.
            slots: [rows] or [batch, rows]: the rows to move, by default all. They must differ,
                unless there are `out_slots`. A negative one is skipped.
            out_slots, out: The rows and the tensors that take the results, if not those that are
                read. All rows are read before any is written.
            length: The sequence length at which the keys were written. Dynamic and longrope
                scaling need it.
            options: How the keys were written, as for `apply`: `layout`, `cache_layout`,
                `head_dim`, `page_table`, `page_bounds`, `sequence_ids`, `out_scale`,
                `dynamic_scale`, `scale_floor`, `scale_pow2` and `hadamard`; and `pairing` and
                `rotary_offset`, if they are not this Rope's. `out_dynamic_scale` takes the scales
                of `out`. With `rotate=False` a tensor of the list, such as v, is only moved.
        """
        layers = tuple(keys) if isinstance(keys, (tuple, list)) else (keys,)
        if not layers or not all(isinstance(x, Tensor) for x in layers):
            raise TypeError("keys must be a tensor, or a list of one or more")
        rows = [row_for(layers[0], row) for row in self._rows]
        if len(rows) > 1 and length is None:
            raise ValueError(
                f"the frequencies of {self._scaling} scaling depend on the sequence's length; pass "
                "length, as it was when the keys were written"
            )
        given = {**options, "by": by, "slots": slots, "out_slots": out_slots, "out": out}
        frequencies = self._at_length(rows, _or_zero(length))[0]
        complete = shift_options(self.description, layers, given)
        run_shift(layers, {**complete, "frequencies": frequencies})

    def extra_repr(self) -> str:
        """List the name, the shape and the scaling."""
        keys = ("name", *SHAPE, "scaling")
        return ", ".join(f"{key}={self.description[key]!r}" for key in keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to(device)` uploads now, so that even a first call can be captured in a CUDA graph.
        self._upload(fn(torch.empty(0, device="cpu")).device)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _upload(self, device: torch.device) -> None:
        if device.type == "cuda":
            anchor = torch.empty(0, device=device)
            for row in self._rows:
                row_for(anchor, row)

    def _norm_for(self, options: AnyOptions) -> dict[str, Any]:
        """Return the options of the config's norm, if the call asks for a norm."""
        norm, weighted = self.description["qk_norm"], options.get("norm_weight") is not None
        if norm is None or not (weighted or options.get("norm")):
            return {}
        own = {option: norm[key] for key, option in _NORM_KEYS.items()}
        return own if weighted else without(own, "norm_offset")  # It is added to the weights.

    def _offsets(self, tensors: Sequence[Tensor], options: AnyOptions) -> int | list[int]:
        if options.get("head_dim"):
            return self._offset_in(options["head_dim"])
        width = tensors[0].shape[-1]
        for x in tensors[1:]:
            shape = getattr(x, "shape", None)  # What has none is for the engine to refuse.
            if shape and shape[-1] != width:
                break
        else:
            return self._offset_in(width)
        rotates = rotated(options, len(tensors))
        return [self._offset_in(x.shape[-1]) if rotates[i] else 0 for i, x in enumerate(tensors)]

    def _offset_in(self, width: int) -> int:
        if width == self.head_dim:
            return self.rotary_offset
        if width == self.rotary_dim:
            return 0
        raise ValueError(
            f"the heads have {width} channels, but this Rope has head_dim {self.head_dim} and "
            f"rotary_dim {self.rotary_dim}; pass either, or head_dim= if the heads are flattened"
        )

    def _axes(self, x: Tensor, options: AnyOptions) -> dict[str, Any]:
        """Return the split, if the call's positions have axes."""
        count, grid, positions = len(self.split), options.get("grid"), options.get("positions")
        if count == 1:
            sides = grid.shape[-1] if isinstance(grid, Tensor) and grid.dim() else grid
            sides = len(sides) if isinstance(sides, (tuple, list)) else sides
            if isinstance(sides, int) and sides > 1:
                raise ValueError(
                    f"the grid has {sides} axes, but this Rope has one; build it with split for a "
                    "ladder per axis, as Wan has, and with ladder='shared' too for one ladder"
                )
            return {}
        rank = getattr(positions, "ndim", 0)
        if isinstance(positions, Tensor) and rank == 2 and self._shared_ladder:
            names = dimension_names(x, options.get("layout"), options.get("head_dim"))
            if "b" in names and x.shape[names.index("b")] == count == positions.shape[0]:
                tokens = positions.shape[1]
                raise ValueError(
                    f"positions [{count}, {tokens}] may be {count} axes or a batch of {count}; "
                    f"pass [{count}, 1, {tokens}] for axes, or expand text ids to "
                    f"[{count}, {count}, {tokens}]"
                )
        if grid is not None or rank > 1:
            dealt = self.description["axis_order"] == "round_robin"
            return {"split": self.split, "round_robin": dealt}
        if self._shared_ladder:  # Text alone, which is at the same position on every axis.
            return {"split": self.split} if self.description["pairing"] == "half_by_axis" else {}
        raise ValueError(
            f"this Rope has {len(self.split)} axes; pass grid, or positions with a row for each"
        )

    def _placed(self, options: AnyOptions) -> AnyOptions:
        """Return the options that turn the call's grid or ids into the model's own positions."""
        grid, positions = options.get("grid"), options.get("positions")
        if "reversed_axes" in self.description:
            if grid is not None:
                raise ValueError(
                    "this model takes the width before the height, which a grid cannot; pass "
                    "positions, with the height first"
                )
            return {"positions": positions.flip(0)} if isinstance(positions, Tensor) else {}
        if grid is None or options.get("step") is not None:
            return {}
        if "moves_grid" in self.description and options.get("origin") is None:
            return self.fit_grid([1] * len(self.split))  # This raises, whatever the sizes.
        trained = self.description.get("trained_grid")
        if trained is None:
            return {}
        sizes_known = isinstance(grid, (tuple, list))
        if sizes_known and list(grid[1:]) == trained:
            return {}
        if not sizes_known or options.get("origin") is not None:
            raise ValueError(
                f"this model spreads a grid over the trained {trained[0]} x {trained[1]}; pass "
                "grid as a tuple and without origin, or pass step, as fit_grid(grid) gives it"
            )
        return self.fit_grid(grid)

    def _length(self, tensors: Sequence[Tensor], options: AnyOptions) -> int | Tensor:
        """Return the greatest position plus one. It stays on the device if it can."""
        for name in _HIDES_LENGTH:
            if options.get(name) is not None:
                raise ValueError(
                    f"{self._scaling} scaling needs the whole sequence's length, which {name} does "
                    "not show; pass length, its greatest position plus one"
                )
        positions, offset = options.get("positions"), options.get("offset")
        indices = offset if positions is None else positions
        joined = tensors[:1] if options.get("streams") is None else tensors
        tokens = sum(spans(joined, options)[-1]) if positions is None else 1
        if not isinstance(indices, Tensor):
            return _or_zero(offset) + tokens
        if not indices.numel():
            return 0
        if self.scale == self._long_scale:
            return indices.max().double() + tokens
        # The scale is an argument of the launch, so the host must know on which side this is.
        if torch.compiler.is_compiling() or (
            indices.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            raise ValueError(
                "short_mscale and long_mscale differ, and a graph cannot choose between them by "
                "its positions; pass length, the greatest position plus one"
            )
        return int(indices.max().double().ceil()) + tokens

    def _at_length(self, rows: list[Tensor], length: int | Tensor) -> tuple[Tensor, float]:
        """Return frequencies and scale. What depends on the length is computed where `rows` are."""
        on_device = isinstance(length, Tensor)
        if len(rows) == 1 or (not on_device and length <= self._trained_length):
            return rows[0], self.scale
        if self._scaling == "longrope":
            short, long = rows
            if isinstance(length, Tensor):
                return torch.where(length > self._trained_length, long, short), self.scale
            return long, self._long_scale
        unscaled, exponents = rows
        reach = length if isinstance(length, Tensor) else unscaled.new_full((), length)
        excess = (reach / self._trained_length - 1).clamp(min=0)
        return unscaled * (1 + self._factor * excess) ** exponents, self.scale


def _or_zero(number: int | None) -> int:
    """Return `number or 0`, but without making a compiler specialise on a symbolic number."""
    return 0 if number is None else number


def _is_row(positions: Any) -> bool:
    return isinstance(positions, Tensor) and positions.dim() == 1


@_internals.constant_to_dynamo
def _placement(
    sizes: tuple[int, ...], split: tuple[int, ...], trained: tuple[int, ...] | None, moves: bool
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    given = {"grid": sizes, "split": split, "trained_grid": trained, "moves_grid": moves}
    origin, step = _native.grid_placement(given)
    return tuple(origin), tuple(step)
