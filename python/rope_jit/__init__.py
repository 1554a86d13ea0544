"""Rotary position embeddings for PyTorch, by kernels that are generated and compiled on demand.

`apply` does all that the engine can; `rope_jit.compat` has drop-ins for other libraries' functions.
"""

from rope_jit import _native
from rope_jit._apply import apply
from rope_jit._patch import Patch, patch
from rope_jit._rope import Rope
from rope_jit._statistics import Statistics, statistics

__version__: str = _native.version

__all__ = [
    "Patch",
    "Rope",
    "Statistics",
    "__version__",
    "apply",
    "patch",
    "statistics",
]
