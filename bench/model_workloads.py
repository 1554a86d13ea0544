"""What models.py times: a module, and how to run one step of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

MODES = ("eager", "compiled", "reduce-overhead")

# Runs a module, or its compiled form, once.
Step = Callable[[Callable[..., Any]], Tensor]


@dataclass
class Workload:
    title: str
    module: nn.Module
    # Called once for each version of the module, since a decode step changes its cache.
    make_step: Callable[[], Step]
    calls_per_round: int
    # Each makes another version from a copy of the module, for eager mode with Liger installed.
    peers: dict[str, Callable[[nn.Module], nn.Module]] = field(default_factory=dict)
    modes: tuple[str, ...] = MODES[:2]


def inference(**arguments: Any) -> Step:
    return torch.no_grad()(lambda run: run(**arguments)[0])
