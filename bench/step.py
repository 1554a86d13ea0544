"""Times a server's step beside a copy, torch.compile and FlashInfer, and checks each against fp64.

    python bench/step.py [--forms NAME,...] [--peers NAME,...] [--json FILE]

The step normalises each head of q and k and rotates it, leaves q in place, and writes k and v to
random slots of a paged cache. FlashInfer takes four launches for that, and compiles them with nvcc
at their first use. Times are in microseconds.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import rope_jit
import timing
from workloads import EPSILON, ROUNDED_OFTEN, ROUNDED_ONCE, THETA, error

TOKENS = (2, 16, 64, 128, 256, 512, 1024, 4096)
HEAD_DIM, PAGE, ROWS = 128, 16, 32768
FP8 = torch.float8_e4m3fn
ROUNDED_TO_FP8 = 2.0**-4 + ROUNDED_OFTEN
# For the form "table", by GPU: how far behind the copy it may be up to 512 tokens, and its least
# copy ratio from 1024 tokens on.
TARGETS = {"H100": (0.7, 0.94), "H200": (1.0, 0.88)}
LEAST_OVER_COMPILED = 2.5


class Form(NamedTuple):
    heads: tuple[int, int, int]
    has_table: bool
    cache_dtype: torch.dtype


FORMS = {
    "table": Form((32, 8, 8), True, torch.bfloat16),
    "no-table": Form((16, 8, 8), False, torch.bfloat16),
    "table-fp8": Form((64, 4, 4), True, FP8),
    "no-table-fp8": Form((32, 8, 8), False, FP8),
}


class Step:
    """Its three versions take a fused QKV, the two caches, the positions and the slots."""

    def __init__(self, form: Form) -> None:
        self.form = form
        pairs = torch.arange(0, HEAD_DIM, 2, device=timing.DEVICE, dtype=torch.float64)
        self.frequencies = THETA ** -(pairs / HEAD_DIM)
        angles = torch.arange(ROWS, device=timing.DEVICE)[:, None] * self.frequencies
        self.table = torch.cat([angles.cos(), angles.sin()], 1).float()
        weights = torch.rand(2, HEAD_DIM, device=timing.DEVICE) / 4 + 0.875
        self.weights = [weight.bfloat16() for weight in weights]

    def indices(self, tokens: int) -> list[Tensor]:
        slots = torch.randperm((tokens // PAGE + 2) * PAGE, device=timing.DEVICE)[:tokens]
        return [torch.randint(ROWS, (tokens,), device=timing.DEVICE), slots.clone()]

    def buffers(self, tokens: int) -> list[Tensor]:
        qkv = torch.randn(tokens, sum(self.form.heads), HEAD_DIM, device=timing.DEVICE).bfloat16()
        shape = tokens // PAGE + 2, PAGE, self.form.heads[1], HEAD_DIM
        return [qkv, *(qkv.new_zeros(shape).to(self.form.cache_dtype) for _ in "kv")]

    def moved_bytes(self, tokens: int) -> int:
        q, k, v = self.form.heads
        return tokens * HEAD_DIM * (4 * q + (2 + self.form.cache_dtype.itemsize) * (k + v))

    def ours(self, qkv: Tensor, k_cache: Tensor, v_cache: Tensor, *indices: Tensor) -> None:
        q, k, v = qkv.split(self.form.heads, 1)
        rope_jit.apply(
            q,
            k,
            v,
            **({"table": self.table} if self.form.has_table else {"frequencies": self.frequencies}),
            positions=indices[0],
            rotate=(True, True, False),
            norm="per_head",
            norm_weight=(*self.weights, None),
            out=(q, k_cache, v_cache),
            slots=indices[1],
            to_slots=(False, True, True),
        )

    def results(self, qkv: Tensor, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
        if self.form.has_table:
            cos, sin = self.table[positions, None].to(dtype).chunk(2, -1)
        else:
            angles = positions[:, None, None] * self.frequencies.to(dtype)
            cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor, weight: Tensor) -> Tensor:
            a, b = torch.rms_norm(x, [HEAD_DIM], weight.to(dtype), EPSILON).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = (x.to(dtype) for x in qkv.split(self.form.heads, 1))
        return [rotate(q, self.weights[0]), rotate(k, self.weights[1]), v]

    def compiled(self) -> Callable:
        """It returns a new q, which moves the same bytes. To write q in place would add copies."""

        @torch.compile(dynamic=True, fullgraph=True)
        def formula(qkv: Tensor, k_rows: Tensor, v_rows: Tensor, *indices: Tensor) -> Tensor:
            q, k, v = self.results(qkv, indices[0], torch.float32)
            k_rows[indices[1]], v_rows[indices[1]] = k.to(k_rows.dtype), v.to(v_rows.dtype)
            return q.to(qkv.dtype)

        def call(qkv: Tensor, k_cache: Tensor, v_cache: Tensor, *indices: Tensor) -> Tensor:
            rows = [cache.flatten(0, 1).detach() for cache in (k_cache, v_cache)]
            return formula(qkv, *rows, *indices)

        return call

    def flashinfer(self, positions: Tensor, slots: Tensor) -> Callable:
        import flashinfer

        # One sequence that has all pages in order, so that a token's place in it is its slot.
        pages = len(slots) // PAGE + 2
        places = [torch.zeros_like(slots).int(), slots.int()]
        listed = [torch.arange(pages), torch.tensor([0, pages]), torch.tensor([PAGE])]
        listed = [x.to(timing.DEVICE, torch.int32) for x in listed]

        def call(qkv: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Tensor) -> None:
            q, k, v = qkv.split(self.form.heads, 1)
            for x, weight in zip((q, k), self.weights, strict=True):
                flashinfer.rmsnorm(x, weight, EPSILON, out=x)
            if self.form.has_table:
                flashinfer.apply_rope_with_cos_sin_cache_inplace(
                    positions, q.flatten(1), k.flatten(1), HEAD_DIM, self.table
                )
            else:
                flashinfer.apply_rope_pos_ids_inplace(q, k, positions, rope_theta=THETA)
            k, v = k.to(k_cache.dtype), v.to(v_cache.dtype)
            flashinfer.append_paged_kv_cache(k, v, *places, (k_cache, v_cache), *listed)

        return call

    def is_right(self, call: Callable, indices: Sequence[Tensor], bound: float) -> bool:
        qkv, *caches = self.buffers(len(indices[0]))
        q, *cached = self.results(qkv, indices[0], torch.float64)
        new_q = call(qkv, *caches, *indices)
        new_q = qkv[:, : q.shape[1]] if new_q is None else new_q
        found = [cache.float().flatten(0, 1)[indices[1]] for cache in caches]
        of_cache = ROUNDED_TO_FP8 if self.form.cache_dtype == FP8 else bound
        return error([new_q], [q]) <= bound and error(found, cached) <= of_cache


def meets_targets(row: dict, gpu: str) -> bool:
    behind, ratio = next((TARGETS[name] for name in TARGETS if name in gpu), TARGETS["H100"])
    ours, copy = row["rope-jit"], row["copy"]
    near = ours - copy <= behind if row["tokens"] <= 512 else copy / ours >= ratio
    return near and row.get("torch.compile", float("inf")) >= LEAST_OVER_COMPILED * ours


def measure(name: str, peers: Sequence[str], report: timing.Report) -> None:
    step = Step(FORMS[name])
    compiled = step.compiled()
    for tokens in TOKENS:
        indices, moved = step.indices(tokens), step.moved_bytes(tokens)
        calls = {"rope-jit": step.ours}
        if "torch.compile" in peers:
            calls["torch.compile"] = compiled
        if "flashinfer" in peers:
            calls["flashinfer"] = step.flashinfer(*indices)
        row = {"form": name, "tokens": tokens, "copy": timing.copy_time(moved)}
        sets = timing.buffer_sets(lambda n=tokens, i=indices: [*step.buffers(n), *i], moved)
        wrong = []
        for peer, call in calls.items():
            if not step.is_right(
                call, indices, ROUNDED_ONCE if peer == "rope-jit" else ROUNDED_OFTEN
            ):
                wrong.append(peer)
            row[peer] = timing.gpu_time(call, sets)
        met = not wrong and (name != "table" or meets_targets(row, report.machine["gpu"]))
        report.add(**row, wrong=wrong, met=met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = {"forms": list(FORMS), "peers": ["torch.compile", "flashinfer"]}
    for option, names in known.items():
        parser.add_argument(f"--{option}", default=",".join(names), help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    arguments = parser.parse_args()
    chosen = {option: list(filter(None, getattr(arguments, option).split(","))) for option in known}
    for option, names in chosen.items():
        if unknown := [name for name in names if name not in known[option]]:
            parser.error(f"{unknown[0]} is not one of {', '.join(known[option])}")
    with timing.on_gpu(), torch.no_grad():
        report = timing.Report(arguments.json)
        for name in chosen["forms"]:
            torch.compiler.reset()
            measure(name, chosen["peers"], report)
    return int(not all(row["met"] for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
