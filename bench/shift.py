"""Times `Rope.shift` beside a copy and torch.compile, and measures the error of repeated shifts."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import rope_jit
from timing import DEVICE, Report, buffer_sets, copy_time, gpu_time, on_gpu

HEADS, HEAD_DIM, PAGE, BY = 8, 128, 16, -256
FP8 = torch.float8_e4m3fn
ROPE = rope_jit.Rope(HEAD_DIM, theta=5e5)


def formula(caches: list[Tensor], slots: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Gather, rotate and scatter, as engines do without a kernel."""
    for cache in caches:
        rows = cache.view(-1, HEADS, HEAD_DIM)
        u, v = rows[slots].float().chunk(2, -1)
        rows[slots] = torch.cat([u * cos - v * sin, v * cos + u * sin], -1).to(cache.dtype)


def new_cache(rows: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows // PAGE, PAGE, HEADS, HEAD_DIM, device=DEVICE).to(dtype)


def compiled_shift(slots: Tensor) -> Callable[[list[Tensor]], None]:
    angles = (BY * ROPE.frequencies()).to(DEVICE)
    cos, sin, function = angles.cos().float(), angles.sin().float(), torch.compile(formula)
    return lambda caches: function(caches, slots, cos, sin)


def time_many_rows(report: Report, dtype: torch.dtype, rows: int = 32768) -> None:
    """Half of the rows of one cache, in random order."""
    slots = torch.randperm(2 * rows, device=DEVICE)[:rows]
    moved = 2 * rows * HEADS * HEAD_DIM * dtype.itemsize
    sets = buffer_sets(lambda: [new_cache(2 * rows, dtype)], moved // 2)
    ours = gpu_time(lambda cache: ROPE.shift(cache, BY, slots=slots), sets)
    copy, theirs = copy_time(moved), compiled_shift(slots)
    compiled = gpu_time(lambda cache: theirs([cache]), sets)
    case = f"{rows} rows of {dtype}"
    report.add(case=case, us=ours, copy_ratio=copy / ours, speedup=compiled / ours)


def wall_time(call: Callable[[], None]) -> float:
    """Return the median microseconds from a call on an idle GPU until its work is done."""
    times = []
    for _ in range(200):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def time_many_layers(report: Report, layers: int = 32, rows: int = 256) -> None:
    caches = [new_cache(8192, torch.bfloat16) for _ in range(layers)]
    slots = torch.randperm(8192, device=DEVICE)[:rows]
    theirs = compiled_shift(slots)
    ours = wall_time(lambda: ROPE.shift(caches, BY, slots=slots))
    compiled = wall_time(lambda: theirs(caches))
    report.add(case=f"{layers} layers of {rows} rows", wall_us=ours, speedup=compiled / ours)


def print_errors() -> None:
    """Print |shifted - exact| / |exact| for normal keys after so many shifts. It needs no GPU."""
    x = torch.randn(16, HEADS, HEAD_DIM, generator=torch.Generator().manual_seed(0))
    counts = (0, 1, 10, 100, 1000)
    print(f"{'':28}" + "".join(f"{count:>10}" for count in counts))
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int8, FP8):
        for by in (-1, BY):
            scales = torch.ones(16, HEADS, 1)
            options = {"dynamic_scale": scales} if dtype.itemsize == 1 else {}
            keys, errors = ROPE(x, out_dtype=dtype, **options), []
            for count in range(counts[-1] + 1):
                if count in counts:
                    exact = ROPE(x, offset=count * by)
                    errors.append(float((keys.float() * scales - exact).norm() / exact.norm()))
                ROPE.shift(keys, by, **options)
            print(f"{dtype!s:20} by {by:<4}" + "".join(f"{error:10.1e}" for error in errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--errors", action="store_true", help="the errors, on the CPU")
    parser.add_argument("--json", type=Path, help="write the times here too")
    arguments = parser.parse_args()
    if arguments.errors:
        print_errors()
        return
    with on_gpu(), torch.no_grad():
        report = Report(arguments.json)
        for dtype in (torch.bfloat16, FP8):
            time_many_rows(report, dtype)
        time_many_layers(report)


if __name__ == "__main__":
    main()
