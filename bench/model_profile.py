"""Where a patched model's GPU time and memory go."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

LABEL = "patched module"
HEAVY = re.compile(r"linear|matmul|mm$|attention")


def peak_gib(step: Callable[[], Any]) -> float:
    """Return the most memory that one step needs, beside what is held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def shares(step: Callable[[], Any], modules: Iterable[torch.nn.Module]) -> tuple[float, float]:
    """Return the shares of GPU time that our kernels take, and that is left.

    Left is all else in the forwards of `modules` that is neither a matrix product nor attention.
    """
    with ExitStack() as hooks, ExitStack() as running:
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda *_: running.enter_context(record_function(LABEL)) and None
                )
            )
            hooks.enter_context(module.register_forward_hook(lambda *_: running.close()))
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            step()
            torch.cuda.synchronize()
    events = profiler.events()
    kernels = [e for e in events if e.device_type == DeviceType.CUDA and e.name != LABEL]
    total = sum(each.device_time for each in kernels)
    ours = sum(each.device_time for each in kernels if each.name.startswith("rope"))
    return ours / total, sum(_left(each) for each in events if each.name == LABEL) / total


def _left(event: Any) -> float:
    own = sum(k.duration for k in event.kernels if not k.name.startswith(("rope", LABEL)))
    return 0 if HEAVY.search(event.name) else own + sum(map(_left, event.cpu_children))
