"""Runs the drop-ins beside the Triton kernels that they replace, and judges each target.

    python bench/originals.py --originals DIR [--json FILE]

DIR holds wan_causal.py, wan_sequence_parallel.py, lightllm_rotary.py and flash_attn_rotary.py.
Times are in microseconds, and the first call's in milliseconds.
"""

import argparse
import dataclasses
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

import rope_jit
import timing
import workloads
from rope_jit.compat import flash_attn, lightllm, vllm, wan
from workloads import ROUNDED_OFTEN, ROUNDED_ONCE, Workload, error

# Each function below takes a module with the original's functions, or ours. It returns a call from
# the workload's tensors to its results, and the (cos, sin) that the call uses.
Prepared = tuple[Callable, tuple[Tensor, Tensor]]
Prepare = Callable[..., Prepared]


def causal(module: ModuleType, work: Workload, grid_device: str | None = None) -> Prepared:
    # The originals upload a grid that is on the CPU, which a capture forbids.
    grid = torch.tensor([work.grid], device=grid_device or timing.DEVICE)
    freqs = torch.complex(*work.cos_sin)
    return (
        lambda x: [module.causal_rope_apply_triton(x, grid, freqs, work.start_frame)]
    ), work.cos_sin


def sequence_parallel(
    module: ModuleType, work: Workload, grid_device: str | None = None
) -> Prepared:
    grid = torch.tensor([work.grid], device=grid_device or timing.DEVICE)
    freqs, rank = work.cos_sin, work.token_offset // work.tokens
    return (lambda x: [module.rope_apply_triton(x, grid, freqs, 8, rank)]), freqs


def in_place(module: ModuleType, work: Workload) -> Prepared:
    def call(x: Tensor) -> list[Tensor]:
        module.rotary_embedding_fwd(x[0], *work.cos_sin)
        return [x]

    return call, work.cos_sin


def flash(module: ModuleType, work: Workload) -> Prepared:
    # The original takes only tables in the tensors' dtype, and ids only as samples of one token.
    cos, sin = (table.bfloat16() for table in work.cos_sin)
    offsets = work.coordinates[0] if work.ids else 0

    def rotate(x: Tensor) -> Tensor:
        x = x.transpose(0, 1) if work.ids else x
        return module.apply_rotary_emb(x, cos, sin, work.interleaved, work.inplace, offsets)

    return (lambda *tensors: [rotate(x) for x in tensors]), (cos, sin)


MODULES = {
    causal: ("wan_causal", wan),
    sequence_parallel: ("wan_sequence_parallel", wan),
    in_place: ("lightllm_rotary", lightllm),
    flash: ("flash_attn_rotary", flash_attn),
}

# Workload, original, and how many times faster the drop-in must be.
SPEEDUPS = [
    ("wan-causal", causal, 2.85),
    ("wan-720p", causal, 3.0),
    ("wan-shard", sequence_parallel, 3.0),
    ("gptj-partial", flash, 1.8),
    ("lightllm", in_place, 1.0),
    *((name, flash, 1.0) for name in ("flux", "llama-prefill", "head-80", "head-72")),
    ("serve-prefill", flash, 1.0),
    ("decode", flash, 0.95),
]


def both(prepare: Prepare, work: Workload, **keywords: str) -> tuple[Prepared, Prepared]:
    original, ours = MODULES[prepare]
    return prepare(ours, work, **keywords), prepare(
        importlib.import_module(original), work, **keywords
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def agreement(work: Workload, prepare: Prepare) -> dict:
    (ours, tables), (theirs, _) = both(prepare, work)
    tensors = work.inputs()
    results = [call(*(x.clone() for x in tensors)) for call in (ours, theirs)]
    row = {
        "to_fp64": error(results[0], work.expected(tensors, tables)),
        "to_original": error(*results),
    }
    if prepare in (causal, flash) and not work.inplace:
        leaves, grads = [x.requires_grad_() for x in tensors], work.inputs()
        found = [torch.autograd.grad(call(*leaves), leaves, grads) for call in (ours, theirs)]
        row["backward_to_original"] = error(*found)
    met = row["to_fp64"] <= ROUNDED_ONCE and max(row.values()) <= ROUNDED_OFTEN
    return row | {"verdict": verdict(met)}


def gpu_time(work: Workload, prepare: Prepare, target: float) -> dict:
    sets = timing.buffer_sets(work.inputs, work.moved_bytes)
    ours, original = (timing.gpu_time(call, sets) for call, _ in both(prepare, work))
    row = {"ours": ours, "original": original, "speedup": original / ours, "target": target}
    return row | {"verdict": verdict(original / ours >= target)}


def host_calls(table: dict[str, Workload]) -> dict:
    """Name -> (ours, the original, the most times torch.neg), on tensors too small to matter."""
    flash_original = functools.partial(importlib.import_module, MODULES[flash][0])
    x = torch.randn(1, 8, 4, 128, device=timing.DEVICE, dtype=torch.bfloat16)
    k, qkv, flat_q, flat_k = (
        x.clone(),
        torch.stack([x] * 3, 2),
        x.view(8, -1) + 1,
        x.view(8, -1) + 2,
    )
    cos, sin = torch.rand(2, 8, 64, device=timing.DEVICE, dtype=torch.bfloat16)
    cache, ids = torch.cat([cos, sin], 1), torch.arange(8, device=timing.DEVICE)

    def wan_calls(prepare: Prepare, name: str) -> list[Callable]:
        work = dataclasses.replace(table[name], tokens=8, token_offset=0, grid=(2, 2, 2))
        return [functools.partial(call, x) for call, _ in both(prepare, work, grid_device="cpu")]

    def flash_calls() -> list[Callable]:
        return [lambda m=m: m.apply_rotary_emb(x, cos, sin) for m in (flash_attn, flash_original())]

    def beside_flash(ours: Callable) -> tuple[Callable, Callable]:
        original = flash_original().apply_rotary_emb
        return ours, lambda: [original(t, cos, sin, inplace=True) for t in (x, k)]

    in_place_calls = {
        "apply": lambda: rope_jit.apply(x, k, cos=cos, sin=sin, inplace=True),
        "flash_attn qkv": lambda: flash_attn.apply_rotary_emb_qkv_(qkv, cos, sin),
        "vllm": lambda: vllm.rotary_embedding(ids, flat_q, flat_k, 128, cache, True),
    }
    return {
        "wan causal": (lambda: wan_calls(causal, "wan-causal"), 1.25),
        "wan shard": (lambda: wan_calls(sequence_parallel, "wan-shard"), 1.25),
        "flash_attn": (flash_calls, 1.25),
        **{
            name: (functools.partial(beside_flash, call), 1.0)
            for name, call in in_place_calls.items()
        },
    }


def host_cost(make_calls: Callable, target: float) -> dict:
    x = torch.randn(4096, device=timing.DEVICE, dtype=torch.bfloat16)
    ours, original, neg = timing.host_times(*make_calls(), lambda: torch.neg(x))
    row = {"ours": ours, "original": original, "neg": neg, "to_neg": ours / neg, "target": target}
    return row | {"verdict": verdict(ours / neg <= target)}


def time_first_call(whose: str) -> float:
    """With the imports done and a context made."""
    work = workloads.load()["wan-causal"]
    module = wan if whose == "ours" else importlib.import_module(MODULES[causal][0])
    (call, _), (x,) = causal(module, work, "cpu"), work.inputs()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def first_call(folder: Path, target: float) -> dict:
    row = {}
    for whose in ("ours", "original"):
        with tempfile.TemporaryDirectory() as cache:
            caches = {
                "ROPE_JIT_CACHE_DIR": cache,
                "TRITON_CACHE_DIR": cache,
                "CUDA_CACHE_PATH": cache,
            }
            command = [sys.executable, __file__, "--originals", folder, "--first-call", whose]
            environment = os.environ | caches | {"ROPE_JIT_CACHE_PATH": ""}
            row[whose] = float(subprocess.check_output(command, env=environment))
    speedup = row["original"] / row["ours"]
    return row | {"speedup": speedup, "target": target, "verdict": verdict(speedup >= target)}


def run_all(folder: Path, report: timing.Report) -> None:
    def measure(check: str, name: str, function: Callable, *arguments: object) -> None:
        try:
            row = function(*arguments)
        except Exception as failure:
            row = {"verdict": "FAILED", "reason": timing.describe_failure(failure)}
        report.add(check=check, name=name, **row)

    table = workloads.load()
    for name, prepare, target in SPEEDUPS:
        measure("agreement", name, agreement, table[name], prepare)
        measure("gpu time", name, gpu_time, table[name], prepare, target)
    for name, (make_calls, target) in host_calls(table).items():
        measure("host cost", name, host_cost, make_calls, target)
    measure("first call", "wan-causal", first_call, folder, 5.0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--originals", type=Path, required=True, metavar="DIR")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    parser.add_argument("--first-call", choices=["ours", "original"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.originals.is_dir():
        parser.error(f"--originals is {arguments.originals}, which is not a folder")
    sys.path.append(str(arguments.originals))
    sys.dont_write_bytecode = True
    with timing.on_gpu():
        if arguments.first_call:
            print(time_first_call(arguments.first_call))
            return 0
        report = timing.Report(arguments.json)
        run_all(arguments.originals, report)
    return int(any(row["verdict"] != "met" for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
