"""Times calls on a GPU: in a CUDA graph over buffers that no cache holds, and on the host."""

import contextlib
import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

DEVICE = "cuda"
_LAUNCHES = 12
_FOOTPRINT = 500e6
_MOST_SETS = 64


@contextlib.contextmanager
def on_gpu() -> Iterator[None]:
    """Make a stream current that can be captured; a backward runs on that of its forward."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def buffer_sets(make: Callable[[], Sequence], moved_bytes: int) -> list[Sequence]:
    """Return enough sets of buffers that a pass over them leaves nothing in L2."""
    return [make() for _ in range(min(_MOST_SETS, int(_FOOTPRINT // moved_bytes) + 1))]


def _settle() -> None:
    """Free cached memory, which a capture would do anyway, and wait.

    For a while after gigabytes are freed, every kernel runs up to a sixth slower.
    """
    torch.cuda.synchronize()
    before = torch.cuda.memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    time.sleep((before - torch.cuda.memory_reserved()) / 50e9)


def gpu_time(call: Callable, sets: list[Sequence]) -> float:
    """Return the median microseconds of `call(*buffers)`, replayed from a graph."""
    call(*sets[0])  # Compiles and tunes, which a capture would not.
    _settle()
    launches, graph = max(_LAUNCHES, len(sets)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        outputs = [call(*sets[index % len(sets)]) for index in range(launches)]
    # With the replays queued ahead, the GPU never waits for the host between two events.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    del outputs
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(spans) * 1e3 / launches


def copy_time(moved_bytes: int) -> float:
    """Return the microseconds of a device-to-device copy that reads and writes that many bytes."""

    # The driver copies a fifth slower unless the size is a multiple of 4 KiB.
    floats = moved_bytes // 8 // 1024 * 1024 or moved_bytes // 8

    def pair() -> list[torch.Tensor]:
        return [torch.randn(floats, device=DEVICE) for _ in range(2)]

    return gpu_time(torch.Tensor.copy_, buffer_sets(pair, moved_bytes))


def host_times(*calls: Callable[[], object]) -> list[float]:
    """Return each call's median wall microseconds. They take turns, so that drift hits all."""
    rounds, repeats = [], 300
    for _ in range(16):
        rounds.append([])
        for call in calls:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            rounds[-1].append((time.perf_counter() - start) * 1e6 / repeats)
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Report:
    """Prints each row as it comes and keeps the JSON file current, so that a crash loses none."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.rows = path, []
        self.machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        print(", ".join(self.machine.values()), flush=True)

    def add(self, **row: object) -> None:
        self.rows.append(row)
        cells = [
            f"{key} {value:<8.4g}" if isinstance(value, float) else f"{value!s:<16}"
            for key, value in row.items()
        ]
        print("  ".join(cells).rstrip(), flush=True)
        if self.path:
            self.path.write_text(json.dumps({**self.machine, "results": self.rows}, indent=1))
