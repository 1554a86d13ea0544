"""A tiny model and its forward: what the census compares before and after patching."""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

SPREAD = 0.3
MOST_PARAMETERS = 40_000_000
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Inputs that pipelines keep in fp32, whatever the model's dtype.
TABLES = re.compile(r"rotary|rope|freqs|_ids")


@dataclass
class Case:
    """`run(model)` is one deterministic forward, of `model` or of a copy of it."""

    model: nn.Module
    run: Callable[[nn.Module], Any]


def require_tiny(model: nn.Module) -> None:
    """Refuse a model, built on the meta device, with a size that was not shrunk."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    if sum(sizes.values()) > MOST_PARAMETERS:
        raise ValueError(
            f"{type(model).__name__} has {sum(sizes.values())} parameters, and its largest "
            f"tensor is {max(sizes, key=sizes.get)}; shrink the setting behind it"
        )


def randomised(model: nn.Module) -> nn.Module:
    """Redraw every weight so that each layer shows in the output, and switch to evaluation.

    The libraries start gates and output layers at zero and norms at one, which would hide a wrong
    rotation or a forgotten norm weight.
    """
    generator = torch.Generator().manual_seed(0)
    for module in model.float().modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point():
                noise = torch.randn(weight.shape, generator=generator)
                weight.data.copy_(_drawn(module, weight, noise))
    return model.eval()


def _drawn(module: nn.Module, weight: Tensor, noise: Tensor) -> Tensor:
    if bool((weight == 1).all()):
        return 1 + SPREAD * noise
    if weight.ndim < 2 or isinstance(module, nn.Embedding):
        return SPREAD * noise
    fan_in = weight[0].numel() if isinstance(module, CONVOLUTIONS) else weight.shape[-1]
    return noise / fan_in**0.5


def calling(model: nn.Module, inputs: Mapping[str, Any]) -> Case:
    """The case that calls `model` with fresh copies of `inputs`, which some models overwrite.

    An input with state, such as a cache, is given as a function that makes it.
    """

    def run(module: nn.Module) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            narrow = any(weight.dtype == torch.bfloat16 for weight in module.parameters())
            given = {k: _copied(v, narrow and not TABLES.search(k)) for k, v in inputs.items()}
            return module(**given)

    return Case(model, run)


def _copied(value: Any, narrow: bool) -> Any:
    if isinstance(value, Tensor):
        dtype = torch.bfloat16 if narrow and value.dtype == torch.float32 else value.dtype
        return value.detach().to(dtype, copy=True)
    if type(value) is dict:
        return {key: _copied(item, narrow) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, narrow) for item in value)
    return value() if callable(value) else value


def in_bf16(case: Case) -> Case | None:
    """The case with bf16 weights, or None if the library's own code fails on them.

    Buffers stay in fp32 if the model lets them, as its tables do when a checkpoint is loaded.
    """
    model = copy.deepcopy(case.model)
    for tensors in (model.parameters(), model.buffers()):
        for x in tensors:
            if x.dtype == torch.float32:
                x.data = x.data.bfloat16()
        with suppress(RuntimeError, TypeError, ValueError), torch.no_grad():
            case.run(model)
            return Case(model, case.run)
    return None
