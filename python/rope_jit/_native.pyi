from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import Module

_Tensors: TypeAlias = tuple[Tensor, ...]
_Options: TypeAlias = Mapping[str, object]

version: str
max_tensors: int
max_head_dim: int
max_heads_under_one_norm: int
default_norm_eps: float

def is_plain(tensors: _Tensors, options: _Options, /) -> bool:
    """Tell whether the call may bypass autograd and PyTorch's dispatcher."""

def run(tensors: _Tensors, options: _Options, /) -> _Tensors:
    """Do what `apply` does, unseen by PyTorch. Lazy conjugation and negation are ignored."""

def run_if_plain(tensors: _Tensors, options: _Options, /) -> _Tensors | None:
    """Run a plain call on real tensors; for any other, do nothing and return None."""

def shift(keys: _Tensors, options: _Options, /) -> None:
    """Do what `Rope.shift` does with these options and `frequencies`, unseen by PyTorch."""

def shift_if_plain(keys: _Tensors, options: _Options, /) -> bool:
    """Run a plain shift of real tensors; for any other, do nothing and return False."""

def run_backward(
    tensors: _Tensors,
    options: _Options,
    output_grads: _Tensors,
    input_grads: _Tensors,
    weight_grads: tuple[Tensor | None, ...],
    /,
) -> None:
    """Fill `input_grads` and `weight_grads`."""

def choose_outputs(tensors: _Tensors, options: _Options, /) -> _Tensors:
    """Return the tensors that the call would write, allocating those that are not given."""

def validate(
    tensors: _Tensors, outputs: _Tensors, options: _Options, describe: Callable[[Tensor], object], /
) -> None:
    """Raise what `run` would for wrong shapes, dtypes, options and overlaps, and read no memory."""

def check_values(tensors: _Tensors, outputs: _Tensors, options: _Options, /) -> None:
    """Raise what `run` would for the values of the table and the indices, and write nothing."""

class Prepared:
    def run(self, *inputs: Tensor) -> _Tensors | None:
        """Return new outputs, or None if PyTorch must see the call or a layout has changed."""

def prepare(
    tensors: _Tensors,
    outputs: _Tensors,
    options: _Options,
    input_owners: _Tensors,
    output_owners: _Tensors,
    describe: Callable[[Tensor], object],
    /,
) -> Prepared:
    """Read a call whose tensors are views of the owners, to run it later on others like them."""

def has_hooks(module: Module, /) -> bool:
    """Tell whether calling a module does more than run its forward."""

class Sites:
    """The eager calls of `patch` that are like earlier ones; see native/sites.hpp."""

    def __init__(self, lazy: type, storage: type, describe: Callable[[Any], object], /) -> None: ...
    def key_of(self, read: tuple[Any, Any], /) -> Any: ...
    def recall(self, prover: object, callee: Any, given: Any, named: Any, /) -> Any: ...
    def call(self, site: object, scope: object, callee: Any, given: Any, named: Any, /) -> Any: ...
    def view(self, lazy: object, name: str, given: Any, named: dict[str, Any], /) -> Any: ...

def inspect_capsule(capsule: object, /) -> tuple[list[int], bool]:
    """Return the strides of the array in a DLPack capsule, and whether it is read-only."""

def statistics() -> tuple[int, int, int, int, int]:
    """Return the fields of `Statistics`."""

def words() -> list[tuple[str, bool, str]]:
    """Return each keyword of `apply`, whether it may hold tensors, and its flag. "" is none."""

def describe_file(path: bytes, options: _Options, /) -> str:
    """Return the JSON description of the model whose config lies at `path`."""

def describe_config(config: bytes, options: _Options, /) -> str:
    """Return the JSON description of the model with this config."""

def describe_by_rows(config: str, rows: str, strict: bool, /) -> str:
    """The same, by a JSON table of families in place of the built-in one."""

def describe_arguments(options: _Options, /) -> str:
    """Return the JSON description of a RoPE that has no config."""

def rope_frequencies(options: _Options, length: int, /) -> tuple[list[float], float]:
    """Return the frequencies and the scale of such a RoPE at this length."""

def grid_placement(given: _Options, /) -> tuple[list[float], list[float]]:
    """Return the origin and step that fit `grid` to `trained_grid`; empty without one."""

def known_model_types() -> list[str]:
    """Return the model types that a config may have."""
