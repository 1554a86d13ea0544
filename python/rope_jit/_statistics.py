"""What the engine has done in this process."""

from typing import NamedTuple

from rope_jit import _native


class Statistics(NamedTuple):
    """Counts since the process began."""

    launches: int
    """Kernel launches for callers. Tuning trials and replays of a CUDA graph do not count."""
    host_calls: int
    """Calls computed on the CPU."""
    compiles: int
    """Kernels compiled by NVRTC."""
    cache_hits: int
    """Kernels read from disk."""
    tunings: int
    """Searches for the best block size."""


def statistics() -> Statistics:
    """Return how many launches, CPU calls, compiles, cache hits and tunings there have been."""
    return Statistics(*_native.statistics())
