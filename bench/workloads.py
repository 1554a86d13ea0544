"""The workloads of `rope-jit bench` as tensors, as options of `apply`, and as plain PyTorch."""

import json
import math
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

import rope_jit
import timing

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
EPSILON = 1e-6
THETA = 1e4
_KNOWN_WORD = re.compile(
    r"[drow]\d+|half|interleaved|conj|bf16(_by_bf16)?|linear|packed|grid|ids|(split|robin)[\d.]+"
    r"|(cos_sin|complex|angles|matrices|frequencies)\.\w+|per_channel|repeat|grouped"
    r"|(head|token)_norm|backward"
)

# The largest error allowed, as a share of the largest value in a head: that of rounding once to
# bf16, and that of code which also rounds its tables and products.
ROUNDED_ONCE = 2.0**-8 + 2.0**-17
ROUNDED_OFTEN = 2.0**-5


@dataclass
class Workload:
    """Tensors are always [B, S, H, D] as views, whatever their order in memory."""

    name: str
    tokens: int
    heads: Sequence[int]  # Of q, k and v. The last is only copied.
    batch: int
    head_dim: int
    rotary_dim: int
    rotary_offset: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    shift: int  # Elements by which each tensor is off its buffer's start.
    layout: str
    memory: str  # "separate", "fused" as QKV, or "grouped", with k and v to be repeated.
    interleaved: bool
    inplace: bool
    norm: str | None
    conjugate: bool
    backward: bool  # Of the norm and the rotation, through autograd.
    table: str
    table_dtype: str
    per_channel: bool
    rows: int
    split: Sequence[int] | None
    round_robin: bool
    ids: bool
    sequences: int | None  # Packed into the tokens.
    grid: Sequence[int] | None
    start_frame: int
    token_offset: int
    target: float  # The copy ratio to reach.

    @property
    def pairs(self) -> int:
        return self.rotary_dim // 2

    @property
    def moved_bytes(self) -> int:
        read = sum(self.heads[:2] if self.inplace else self.heads)
        written = 3 * self.heads[0] if self.memory == "grouped" else read
        # Beside each gradient, a backward reads the inputs of the norm.
        read += sum(self.heads[:2]) if self.backward else 0
        per_channel = read * self.dtype.itemsize + written * self.out_dtype.itemsize
        return self.batch * self.tokens * self.head_dim * per_channel

    def inputs(self) -> list[Tensor]:
        def random(*heads: int) -> Tensor:
            sizes = {"b": self.batch, "s": self.tokens, "h": math.prod(heads), "d": self.head_dim}
            count = self.shift + math.prod(sizes.values())
            x = torch.randn(count, device=timing.DEVICE, dtype=self.dtype)[self.shift :]
            x = x.view([sizes[letter] for letter in self.layout])
            return x.permute([self.layout.index(letter) for letter in "bshd"]).unflatten(2, heads)

        if self.memory == "grouped":
            mixed = random(self.heads[1], self.heads[0] // self.heads[1] + 2)
            return [mixed[:, :, :, :-2], mixed[:, :, :, -2], mixed[:, :, :, -1]]
        if self.memory == "fused":
            return list(random(sum(self.heads)).split(list(self.heads), 2))
        return [random(heads) for heads in self.heads]

    @cached_property
    def weights(self) -> list[Tensor]:
        if self.norm is None:
            return []
        sizes = [self.head_dim * (1 if self.norm == "per_head" else n) for n in self.heads[:2]]
        return [(torch.rand(size, device=timing.DEVICE) / 4 + 0.875).bfloat16() for size in sizes]

    @cached_property
    def frequencies(self) -> Tensor:
        """On a grid each axis starts the ladder anew."""
        ladders = [
            THETA ** -(torch.arange(pairs, device=timing.DEVICE, dtype=torch.float64) / pairs)
            for pairs in (self.split if self.grid else [self.pairs])
        ]
        return torch.cat(ladders)

    @cached_property
    def angles(self) -> Tensor:
        rows = torch.arange(self.rows, device=timing.DEVICE)
        angles = rows[:, None] * self.frequencies
        return angles.to(DTYPES[self.table_dtype]) if self.table == "angles" else angles

    @cached_property
    def cos_sin(self) -> tuple[Tensor, Tensor]:
        """[rows, pairs], with the values that the workload's table holds, after `conjugate`."""
        computed = self.table in ("angles", "frequencies")
        dtype = torch.float64 if computed else DTYPES[self.table_dtype]
        angles = -self.angles.double() if self.conjugate else self.angles.double()
        return angles.cos().to(dtype), angles.sin().to(dtype)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        bounds = torch.randint(self.tokens + 1, (self.sequences + 1,)).sort().values
        bounds[0], bounds[-1] = 0, self.tokens
        return bounds.to(timing.DEVICE)

    @cached_property
    def coordinates(self) -> Tensor:
        """[axes, tokens]"""
        if self.ids:
            shape = (len(self.split or [1]), self.tokens)
            return torch.randint(len(self.angles), shape, device=timing.DEVICE)
        tokens = torch.arange(self.tokens, device=timing.DEVICE) + self.token_offset
        if self.sequences:
            tokens -= self.cu_seqlens[:-1].repeat_interleave(self.cu_seqlens.diff())
        if self.grid is None:
            return tokens[None]
        _, height, width = self.grid
        frames = tokens // (height * width) + self.start_frame
        return torch.stack([frames, tokens // width % height, tokens % width])

    def gather(self, table: Tensor) -> Tensor:
        """Return [tokens, pairs] of a table [rows, pairs]."""
        if self.round_robin:
            pair, axes = torch.arange(self.pairs, device=table.device), len(self.split)
            axis = torch.zeros_like(pair)
            for index, share in enumerate(self.split):
                axis = torch.where((pair % axes == index) & (pair < axes * share), index, axis)
            return table.gather(0, self.coordinates[axis].T)
        sections = table.split(list(self.split or [self.pairs]), 1)
        rows = [part[axis] for part, axis in zip(sections, self.coordinates, strict=True)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def by_channel(self, table: Tensor) -> Tensor:
        return table.repeat_interleave(2, -1) if self.interleaved else table.repeat(1, 2)

    @cached_property
    def options(self) -> dict[str, object]:
        cos, sin = self.cos_sin
        sin = -sin if self.conjugate else sin
        widen = self.by_channel if self.per_channel else lambda table: table
        options = {
            "cos_sin": lambda: {"cos": widen(cos), "sin": widen(sin)},
            "complex": lambda: {"table": torch.complex(cos, sin)},
            "packed": lambda: {"table": torch.cat([cos, sin], 1)},
            "angles": lambda: {"angles": widen(self.angles)},
            "matrices": lambda: {"matrices": matrices(cos, sin)},
            "frequencies": lambda: {"frequencies": self.frequencies},
        }[self.table]()
        options |= {"rotary_dim": 2 * self.pairs, "interleaved": self.interleaved}
        options |= {"split": self.split, "norm": self.norm, "inplace": self.inplace}
        options |= {"rotary_offset": self.rotary_offset, "round_robin": self.round_robin}
        options["conjugate"] = self.conjugate
        if self.out_dtype != self.dtype:
            options["out_dtype"] = self.out_dtype
        if self.sequences:
            options["cu_seqlens"] = self.cu_seqlens
        if self.ids:
            options["positions"] = self.coordinates.squeeze(0)
        if self.grid:
            options |= {"grid": self.grid, "origin": (self.start_frame, 0, 0)}
            options["token_offset"] = self.token_offset
        if len(self.heads) == 3:
            options["rotate"] = (True, True, False)
        if self.memory == "grouped":
            options |= {"out_heads": self.heads[0], "out_layout": self.layout}
        return options

    def ours(self, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        norm_weight = [*weights, None][: len(tensors)] if self.norm else None
        return as_list(rope_jit.apply(*tensors, **self.options, norm_weight=norm_weight))

    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        flat = x if self.norm == "per_head" else x.flatten(2)
        return torch.rms_norm(flat, weight.shape, weight.to(x.dtype), EPSILON).view(x.shape)

    def formula(
        self,
        tensors: Sequence[Tensor],
        weights: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        dtype: torch.dtype = torch.float64,
    ) -> list[Tensor]:
        """The workload in PyTorch's operations on `dtype`, by tables [tokens, pairs]."""
        results = [x.flatten(2, -2) for x in tensors]
        cos, sin = cos[:, None].to(dtype), sin[:, None].to(dtype)
        start, end = self.rotary_offset, self.rotary_offset + self.rotary_dim
        for index, x in enumerate(results[:2]):
            x = self.normalise(x.to(dtype), weights[index]) if self.norm else x.to(dtype)
            parts = [x[..., :start]] if start else []
            if self.interleaved:
                a, b = x[..., start:end:2], x[..., start + 1 : end : 2]
                parts += [torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)]
            else:
                a, b = x[..., start:end].chunk(2, -1)
                parts += [a * cos - b * sin, b * cos + a * sin]
            parts += [x[..., end:]] if end < self.head_dim else []
            results[index] = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if self.memory == "grouped":
            repeats = self.heads[0] // self.heads[1]
            results[1:] = [x.repeat_interleave(repeats, 2) for x in results[1:]]
        return results

    def expected(
        self, tensors: Sequence[Tensor], tables: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        tables = map(self.gather, tables or self.cos_sin)
        return [y.double() for y in self.formula(tensors, self.weights, *tables)]


def matrices(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest error as a share of the largest value in its head; infinity for a NaN."""
    worst = 0.0
    for result, wanted in zip(results, expected, strict=True):
        wanted = wanted.detach().float() if wanted.dtype == torch.bfloat16 else wanted.detach()
        difference = (result.detach().reshape(wanted.shape) - wanted).abs().amax(-1)
        share = (difference / wanted.abs().amax(-1)).max().item()
        worst = math.inf if math.isnan(share) else max(worst, share)
    return worst


def _read(name: str, row: dict) -> Workload:
    """Most of a row is in its kernel's name, like d256-r64-interleaved-bf16-linear-angles.fp32."""
    words = row["kernel"].split("-")

    def find(pattern: str) -> str | None:
        return next((found[1] for word in words if (found := re.fullmatch(pattern, word))), None)

    head_dim, split = int(find(r"d(\d+)")), find(r"(?:split|robin)([\d.]+)")
    table, table_dtype = find(r"([a-z_]+\.(?:fp|bf)\d+)").split(".")
    dtypes = find(r"((?:fp|bf)\d+(?:_to_\w+)?)(?:_by_\w+)?").split("_to_")
    grid = row.get("grid") or [math.ceil(row["tokens"] / 256), 16, 16]
    packed = row.get("packed_table") and table == "cos_sin"
    return Workload(
        name=name,
        tokens=row["tokens"],
        heads=row["heads"],
        batch=row.get("batch", 1),
        head_dim=head_dim,
        rotary_dim=int(find(r"r(\d+)") or head_dim),
        rotary_offset=int(find(r"o(\d+)") or 0),
        dtype=DTYPES[dtypes[0]],
        out_dtype=DTYPES[dtypes[-1]],
        shift=row.get("shift", 0),
        layout=row.get("layout", "bshd"),
        memory="grouped" if "repeat" in words else "fused" if row.get("fused") else "separate",
        interleaved="interleaved" in words,
        inplace=row.get("in_place", False),
        norm={"head": "per_head", "token": "across_heads", None: None}[find(r"(\w+)_norm")],
        conjugate="conj" in words and "backward" not in words,
        backward="backward" in words,
        table="packed" if packed else table,
        table_dtype=table_dtype,
        per_channel="per_channel" in words,
        rows=row.get("table_rows") or max(row["tokens"], 16),
        split=split and [int(pairs) for pairs in split.split(".")],
        round_robin=find(r"(robin)[\d.]+") is not None,
        ids="ids" in words,
        sequences=row["sequences"] if "packed" in words else None,
        grid=grid if "grid" in words else None,
        start_frame=row.get("offset", 0),
        token_offset=row.get("token_offset", 0),
        target=row.get("target", 0.0),
    )


def load() -> dict[str, Workload]:
    """Return the named workloads whose stages have a formula here: a rotation after an RMSNorm."""
    rows = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return {
        row["name"]: _read(row["name"], row)
        for row in rows
        if all(map(_KNOWN_WORD.fullmatch, row["kernel"].split("-"))) and "first_stream" not in row
    }


def load_sweep(names: Sequence[str] = ()) -> dict[str, Workload]:
    """Return these groups or cases of the sweep, by default all but those that only rope-jit runs.

    No peer fuses what the groups `fusion`, `norm` and `step` do, and `scale` outgrows the GPU in
    PyTorch's formula.
    """
    command = ["rope-jit", "bench", "--sweep", "--list", "--json", *names]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {
        row["workload"]: _read(row["workload"], row)
        for row in rows["workloads"]
        if not row["workload"].startswith(("fusion/", "norm/", "step/", "scale/"))
    }
