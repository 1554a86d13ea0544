"""Time parts of real models before and after `rope_jit.patch`, eager and under torch.compile.

    python bench/models.py [--json] [--only wan,generate] [--modes eager,compiled] [--tiny]

Weights are random, in bf16. Times are wall-clock medians, host work included. The versions take
turns, so that drifting clocks meet all alike. It needs transformers and diffusers, and times Liger
too where liger-kernel is installed.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

import diffusion_models
import language_models
import rope_jit
from model_profile import peak_gib, shares
from model_workloads import MODES, Workload

WORKLOADS = diffusion_models.WORKLOADS | language_models.WORKLOADS
ROUNDS = 15
WARM_UP = 3
# In bf16 the versions round differently. This catches a broken run; the tests check exactness.
LARGEST_DIFFERENCE = 0.05


def launches() -> int:
    counts = rope_jit.statistics()
    return counts.launches + counts.host_calls


def seconds_per_call(step: Callable[[], Tensor], calls: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def warmed(
    workload: Workload, module: torch.nn.Module, mode: str
) -> tuple[Callable[[], Tensor], Tensor, int]:
    """Return a function that runs one step, its output after the warm-up, and its launches."""
    kind = "default" if mode == "compiled" else mode
    run = (
        module
        if mode == "eager"
        else torch.compile(module, fullgraph=True, dynamic=False, mode=kind)
    )
    step = partial(workload.make_step(), run)
    for _ in range(WARM_UP):
        step()
    before = launches()
    return step, step().float(), launches() - before


def measure(workload: Workload, mode: str, options: Namespace) -> dict:
    torch.compiler.reset()
    peers = workload.peers if mode == "eager" and options.peers else {}
    modules = {name: copy.deepcopy(workload.module) for name in ("stock", "patched")}
    report = rope_jit.patch(modules["patched"])
    modules |= {name: make(copy.deepcopy(workload.module)) for name, make in peers.items()}
    runs = {name: warmed(workload, module, mode) for name, module in modules.items()}
    expected, count = runs["stock"][1], runs["patched"][2]
    differences = {
        n: ((run[1] - expected).norm() / expected.norm()).item() for n, run in runs.items()
    }
    idle = count == 0 and mode == "eager"  # Inductor does the work of small layers itself.
    if idle or not all(each < LARGEST_DIFFERENCE for each in differences.values()):
        sys.exit(f"{workload.title}: {count} launches, outputs differ by {differences}\n{report}")

    calls = 1 if options.tiny else workload.calls_per_round
    rounds = [
        {name: seconds_per_call(run[0], calls, options.device) for name, run in runs.items()}
        for _ in range(ROUNDS)
    ]
    times = {name: statistics.median(each[name] for each in rounds) for name in runs}
    quartiles = statistics.quantiles(each["stock"] / each["patched"] for each in rounds)
    return {
        "workload": workload.title,
        "mode": mode,
        "before_ms": times["stock"] * 1e3,
        "after_ms": times["patched"] * 1e3,
        "speedup": times["stock"] / times["patched"],
        "speedup_quartiles": [quartiles[0], quartiles[2]],
        "peer_speedups": {name: times["stock"] / times[name] for name in peers},
        "launches": count,
        "relative_difference": differences["patched"],
    }


def profiled(workload: Workload) -> dict:
    patched = copy.deepcopy(workload.module)
    report = rope_jit.patch(patched)
    steps = [warmed(workload, each, "eager")[0] for each in (workload.module, patched)]
    peaks = [peak_gib(each) for each in steps]
    ours, left = shares(steps[1], map(patched.get_submodule, report.replaced))
    return {"peak_gib": peaks, "ours_share": ours, "left_share": left}


def print_table(device: str, rows: list[dict]) -> None:
    print(f"{device}, torch {torch.__version__}")
    print(f"{'':56} {'mode':15} {'before ms':>10} {'after ms':>10} {'speedup':>8}  quartiles")
    for row in rows:
        low, high = row["speedup_quartiles"]
        peers = "".join(f"  {name} {ratio:.3f}" for name, ratio in row["peer_speedups"].items())
        if "peak_gib" in row:
            peers += f"  ours {row['ours_share']:.1%}, left {row['left_share']:.1%}"
            peers += ", peak {:.2f} to {:.2f} GiB".format(*row["peak_gib"])
        print(
            f"{row['workload']:56} {row['mode']:15} {row['before_ms']:10.3f} "
            f"{row['after_ms']:10.3f} {row['speedup']:8.3f}  {low:.3f} to {high:.3f}{peers}"
        )


def parse_options() -> Namespace:
    def some_of(choices: Collection[str]) -> dict:
        def parse(text: str) -> list[str]:
            if not set(text.split(",")) <= set(choices):
                raise argparse.ArgumentTypeError(f"'{text}' is not among {', '.join(choices)}")
            return text.split(",")

        return {"type": parse, "default": list(choices), "help": ",".join(choices)}

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", **some_of(WORKLOADS))
    parser.add_argument("--modes", **some_of(MODES))
    parser.add_argument("--wan-repository", type=Path, help="a checkout of Wan 2.1")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which also run on a CPU")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.tiny:
        parser.error("found no GPU; --tiny checks the benchmark on the CPU")
    options.peers = options.device == "cuda" and find_spec("liger_kernel") is not None
    is_alone = len(options.only) == 1
    for name, need, is_there in (
        ("wan-repository", "--wan-repository", options.wan_repository),
        ("beside-liger", "a GPU, liger-kernel and a run of its own", options.peers and is_alone),
    ):
        if not is_there and options.only is not parser.get_default("only") and name in options.only:
            parser.error(f"the workload {name} needs {need}")
        if not is_there and name in options.only:
            options.only.remove(name)
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    rows, eager = [], {}
    for name in options.only:
        with torch.device(options.device):
            workload = WORKLOADS[name](options)
        for mode in options.modes:
            if mode not in workload.modes:
                continue
            print(f"{workload.title}, {mode}", file=sys.stderr)
            rows.append(measure(workload, mode, options))
            eager |= {name: rows[-1]} if mode == "eager" and options.device == "cuda" else {}
    # Last, since a profiler makes all later launches of the process slower.
    for name, row in eager.items():
        with torch.device(options.device):
            workload = WORKLOADS[name](options)
        row |= profiled(workload)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    if options.json:
        print(json.dumps({"device": device, "torch": torch.__version__, "rows": rows}, indent=2))
    else:
        print_table(device, rows)


if __name__ == "__main__":
    main()
