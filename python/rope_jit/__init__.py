"""Rotary position embeddings for PyTorch, by kernels that are generated and compiled on demand.

`apply` does all that the engine can; `rope_jit.compat` has drop-ins for other libraries' functions.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from rope_jit import _native

# `rope_jit.plot` needs no PyTorch. With it, this import registers the operators of exported graphs.
if TYPE_CHECKING or find_spec("torch"):
    from rope_jit._apply import apply
    from rope_jit._patch import Finding, Patch, patch
    from rope_jit._rope import Rope
    from rope_jit._statistics import Statistics, statistics
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ModuleNotFoundError(f"rope_jit.{name} needs PyTorch; install it", name="torch")
        raise AttributeError(f"module 'rope_jit' has no attribute {name!r}")


__version__: str = _native.version

__all__ = [
    "Finding",
    "Patch",
    "Rope",
    "Statistics",
    "__version__",
    "apply",
    "patch",
    "statistics",
]
