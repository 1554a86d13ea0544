"""Times rope-jit beside PyTorch and every installed peer, and checks each result against fp64.

    python bench/peers.py [--sweep] [WORKLOAD ...] [--peers NAME,...] [--json FILE]

--sweep takes the groups and cases of `rope-jit bench --sweep`, and needs that command on the PATH.
FlashInfer compiles its kernels with nvcc at their first use, which takes minutes. Times are in
microseconds.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch._functorch.config
from torch import Tensor

import timing
import workloads
from peer_calls import PEERS, in_pytorch
from workloads import ROUNDED_OFTEN, ROUNDED_ONCE, Workload, error

MOST_BEHIND = 1.01  # The time of rope-jit over that of the best peer.


def forward(work: Workload, peer: str, sets: list) -> tuple[float, float] | None:
    call = PEERS[peer][0](work)
    if call is None:
        return None
    tensors = work.inputs()
    expected = work.expected(tensors)
    found = error(call(*tensors), expected)
    del expected
    return timing.gpu_time(call, sets), found


def backward(work: Workload, peer: str, sets: list) -> tuple[float, float] | None:
    if peer not in ("rope-jit", "eager", "torch.compile"):
        return None

    def exact(tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return work.formula(tensors, weights, *map(work.gather, work.cos_sin))

    def record(
        function: Callable, tensors: Sequence[Tensor], dtype: torch.dtype = torch.bfloat16
    ) -> tuple[list[Tensor], ...]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in (*tensors, *work.weights)]
        outputs = function(leaves[: len(tensors)], leaves[len(tensors) :])
        return outputs, leaves, [torch.randn_like(y) for y in outputs]

    def differentiate(
        outputs: list[Tensor], leaves: list[Tensor], grads: list[Tensor]
    ) -> tuple[Tensor, ...]:
        return torch.autograd.grad(outputs, leaves, grads, retain_graph=True)

    function = work.ours if peer == "rope-jit" else in_pytorch(work)
    if peer == "torch.compile":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    graphs = [record(function, tensors) for tensors in sets]
    outputs, leaves, _ = record(exact, sets[0], torch.float64)
    expected = differentiate(outputs, leaves, [grad.double() for grad in graphs[0][2]])
    found = error(differentiate(*graphs[0]), expected)
    return timing.gpu_time(differentiate, graphs), found


def compare(work: Workload, peers: list[str], report: timing.Report) -> bool:
    """Add a row for each peer and one with the verdict, and return that."""
    add = functools.partial(report.add, workload=work.name)
    copy, times = timing.copy_time(work.moved_bytes), {}
    add(peer="copy", time_us=copy)
    sets = timing.buffer_sets(work.inputs, work.moved_bytes)
    for peer in peers:
        try:
            result = (backward if work.backward else forward)(work, peer, sets)
        except Exception as failure:
            status = "missing" if isinstance(failure, ModuleNotFoundError) else "failed"
            add(peer=peer, status=status, reason=timing.describe_failure(failure))
            continue
        if result is None:
            add(peer=peer, status="no kernel")
            continue
        time, found = result
        right = found <= (ROUNDED_ONCE if peer == "rope-jit" else ROUNDED_OFTEN)
        if right:
            times[peer] = time
        status = "right" if right else "WRONG"
        add(peer=peer, time_us=time, copy_ratio=copy / time, error=found, status=status)

    ours = times.pop("rope-jit", math.inf)
    best = min(times, key=times.get, default=None)
    # The copy ratios of forward workloads are for `rope-jit bench` to judge.
    met = ours < math.inf and (not work.backward or copy / ours >= work.target)
    if best is None:
        add(verdict="met" if met else "MISSED")
        return met
    met = met and ours <= times[best] * MOST_BEHIND
    add(best_peer=best, speedup=times[best] / ours, verdict="met" if met else "MISSED")
    return met


def main() -> int:
    table = workloads.load()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(table))
    parser.add_argument("--sweep", action="store_true", help="run the sweep's cases instead")
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    arguments = parser.parse_args()
    peers = list(dict.fromkeys(["rope-jit", *arguments.peers.split(",")]))
    chosen = arguments.workloads or list(table)
    if arguments.sweep:
        table = workloads.load_sweep(arguments.workloads)
        chosen = list(table)
    for names, known in ((chosen, table), (peers, PEERS)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{unknown[0]} is not one of {', '.join(known)}")

    # A compiled backward that may overwrite its saved tensors cannot run twice.
    torch._functorch.config.donated_buffer = False
    with timing.on_gpu():
        report = timing.Report(arguments.json)
        for package in filter(None, (PEERS[peer][1] for peer in peers)):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                report.machine[package] = importlib.metadata.version(package)
        met = []
        for name in chosen:
            # FlashInfer's Wan kernel knows no start frame, and no one's time depends on it.
            met.append(compare(dataclasses.replace(table[name], start_frame=0), peers, report))
            if len(met) == 1:
                gc.freeze()  # All peers are imported now, and collections need not search them.
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
