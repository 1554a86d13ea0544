"""What a model's own code does to q and k during one forward. Nothing here reads a config."""

import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from census.case import Case
from census.witness import ROTARY_NAME, tensors

ATTENTION = re.compile(r"eager_attention_forward|_attn|flex_attention|dispatch_attention_fn")
HELPER = re.compile(r"_?rotate_(half|every)")
# Far enough to tell slow pairs apart, and near enough for the libraries' fp32 angles.
FARTHEST = 900


@dataclass
class Norm:
    """An RMSNorm, a LayerNorm or an L2 norm, as its answers to a few inputs show it."""

    width: int
    epsilon: float
    weight_offset: float
    kind: str
    weights: int
    bias: bool
    after: bool = False


@dataclass
class Sighting:
    """One tensor on its way through a rotary function."""

    before: Tensor
    after: Tensor
    config: Any  # Of the innermost module that has a config of transformers.
    layer: str | None  # The layer's type, or "indexer".
    ids: Tensor | None  # Where the model has a module that turns position ids into tables.
    norm: Norm | None
    # Of the whole head, and where in it this tensor's channels start.
    head_dim: int
    offset: int


def observe(case: Case) -> list[Sighting]:
    """Run `case`, with random position ids wherever a rotary module takes any."""
    observer = _Observer()
    attend = torch.nn.functional.scaled_dot_product_attention

    def attended(query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Tensor:
        observer.reach_attention([query, key])
        return attend(query, key, *rest, **options)

    with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        stack.enter_context(mock.patch.object(nn.functional, attend.__name__, attended))
        for module in case.model.modules():
            name = type(module).__name__
            if hasattr(module, "create_weight"):  # A table of sines, which was drawn at random.
                module.weight.copy_(module.create_weight())
            elif "Norm" in name:
                stack.enter_context(module.register_forward_hook(observer.note_norm))
            elif "Rotary" in name:
                hook = module.register_forward_pre_hook(observer.scatter_ids, with_kwargs=True)
                stack.enter_context(hook)
        sys.setprofile(observer.trace)
        try:
            case.run(case.model)
        finally:
            sys.setprofile(None)
    return observer.sightings


class _Observer:
    def __init__(self) -> None:
        self.sightings: list[Sighting] = []
        self._inline: list[Sighting] = []  # Rotated by no function: an attention gets the results.
        self._placed = 0  # So many sightings have reached an attention.
        self._ids: Tensor | None = None
        self._norms: list[tuple[nn.Module, tuple[Any, ...], Tensor]] = []
        self._calls: dict[FrameType, tuple[int, list[tuple[Tensor, Tensor]]]] = {}

    def note_norm(self, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        if len(arguments) == 1 and isinstance(result, Tensor):
            parts = set(module.modules()) - {module}  # A norm may be a module for each head.
            others = [each for each in self._norms if each[0] not in parts]
            self._norms = [*others[-7:], (module, arguments, result.clone())]
            for sighting in self.sightings[self._placed :]:
                if sighting.norm is None and _share(sighting.after, arguments[0]) > 0.9:
                    norm = _probed(module, arguments[0])
                    sighting.norm = norm and replace(norm, after=True)

    def scatter_ids(self, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        call = inspect.signature(module.forward).bind(*arguments, **keywords)
        ids = call.arguments.get("position_ids")
        if not isinstance(ids, Tensor) or type(module).__module__.startswith("diffusers"):
            return None
        shape = ids.shape
        if sections := getattr(module, "mrope_section", None):
            shape = (3 if isinstance(sections, Mapping) else len(sections), *shape[-2:])
        self._ids = torch.randint(FARTHEST, shape, generator=torch.Generator().manual_seed(0))
        call.arguments["position_ids"] = self._ids.to(ids.dtype)
        return call.args, call.kwargs

    def trace(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            name = frame.f_code.co_name
            if HELPER.match(name):
                if not self._calls:
                    self._inline += [
                        self._sighting(frame, x, x.clone(), x) for x in _operands(frame)
                    ]
            elif ROTARY_NAME.search(name):
                given = [(x, x.clone()) for x in _operands(frame)]
                self._calls[frame] = len(self.sightings), given
            elif ATTENTION.fullmatch(name):
                self.reach_attention(_operands(frame)[:2])
        elif event == "return" and frame in self._calls:
            first, given = self._calls.pop(frame)
            # The outermost function counts: those that it calls may see parts of a head.
            if found := list(self._rotated(frame, given, result)):
                self.sightings[first:] = found

    def reach_attention(self, operands: list[Tensor]) -> None:
        for begun, x in zip(self._inline, operands, strict=False):
            if begun.before.squeeze().shape == x.squeeze().shape:
                self.sightings.append(replace(begun, after=x.clone().view_as(begun.before)))
        self._inline = []
        # By width, so that q, which some models scale on the way, is placed as k is.
        places = {}
        waiting = [each for each in self.sightings[self._placed :] if each.layer != "indexer"]
        for sighting, x in itertools.product(waiting, operands):
            share = torch.isin(x, sighting.after).flatten(0, -2).float().mean(0)
            channels = (share > 0.1).nonzero().flatten()
            if len(channels) == sighting.after.size(-1):
                places[len(channels)] = x.size(-1), int(channels[0])
        for sighting in waiting:
            if place := places.get(sighting.after.size(-1)):
                sighting.head_dim, sighting.offset = place
        self._placed = len(self.sightings)

    def _rotated(
        self, frame: FrameType, given: list[tuple[Tensor, Tensor]], result: Any
    ) -> Iterator[Sighting]:
        for after in tensors(result):
            same = [i for i, (x, _) in enumerate(given) if x.shape == after.shape and x.numel()]
            if not same:
                continue
            yield self._sighting(frame, *given.pop(same[0]), after)

    def _sighting(self, frame: FrameType, x: Tensor, before: Tensor, after: Tensor) -> Sighting:
        # Until an attention shows it, a slice's strides tell what it was cut from.
        steps = [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        layer = _layer_of(frame)
        head_dim = min(steps[:-1]) if layer == "indexer" and x.dim() == 4 else x.size(-1)
        offset = x.storage_offset() % head_dim if head_dim > x.size(-1) else 0
        config = next(_attributes(frame, "config", "sub_configs"), None)
        norm = self._norm_of(before)
        return Sighting(before, after.clone(), config, layer, self._ids, norm, head_dim, offset)

    def _norm_of(self, x: Tensor) -> Norm | None:
        noted = self._norms
        for module, (given,), result in reversed(noted):
            if _share(x, result) > 0.1:
                norm = _probed(module, given)
                self._norms = noted  # Without the parts that the probe ran.
                return norm
        return None


def _share(x: Tensor, whole: Tensor) -> float:
    """Of a sample of the numbers of `x`, how many are found in `whole`."""
    sample = x.flatten()[:: max(x.numel() // 200, 1) | 1]
    return float(torch.isin(sample[sample != 0], whole).float().mean())


def _operands(frame: FrameType) -> list[Tensor]:
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    values = [frame.f_locals.get(name) for name in names]
    return [x for x in values if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 2]


def _modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """Those whose code is running, from the innermost on."""
    while frame is not None:
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
        frame = frame.f_back


def _attributes(frame: FrameType, name: str, mark: str = "__class__") -> Iterator[Any]:
    values = (vars(module).get(name) for module in _modules(frame))
    return (value for value in values if value is not None and hasattr(value, mark))


def _layer_of(frame: FrameType) -> str | None:
    if any("Indexer" in type(module).__name__ for module in _modules(frame)):
        return "indexer"
    if own := next(_attributes(frame, "rope_layer_type"), None):
        return own
    index = next(_attributes(frame, "layer_idx"), None)
    config = next(_attributes(frame, "config", "layer_types"), None)
    if index is None or config is None or index >= len(config.layer_types or ()):
        return None
    return config.layer_types[index]


def _probed(module: nn.Module, given: Tensor) -> Norm | None:
    """None for anything but a `Norm` with at most one weight and bias for a channel."""
    signs = torch.ones_like(given, memory_format=torch.contiguous_format)
    signs[..., ::2] = -1  # With a mean of 0, both kinds answer alike.
    bias = module.forward(0 * signs)

    def gain_of(x: Tensor) -> Tensor:
        return (module.forward(x) - bias) * signs

    if bias.shape != given.shape or not (gain := gain_of(1e4 * signs)).any():
        return None
    spike = 1e4 * signs
    spike.view(-1)[0] *= 100
    width = int((~torch.isclose(gain_of(spike), gain)).sum())
    shrinkage = (gain_of(1e-4 * signs) / gain).median().item()
    epsilon = 1e-8 * (shrinkage**-2 - 1)
    centres = torch.allclose(gain_of(1e4 * (signs + 1)), gain, atol=1e-4)
    named = list(module.named_parameters())
    own = [each.flatten() for name, each in named if "bias" not in name]
    weights = torch.cat(own) if own else torch.ones(width)
    if not width or len(weights) % width or gain.numel() % len(weights):
        return None
    # Sorted, they compare in any layout of the heads.
    offset = gain.flatten().sort().values.view(len(weights), -1) - weights.sort().values[:, None]
    if not torch.allclose(offset, offset[0, 0], atol=1e-3):
        return None
    rounded, kind = round(offset[0, 0].item(), 2) + 0.0, "layer" if centres else "rms"
    if not named and torch.allclose(gain, torch.full_like(gain, width**-0.5)):
        epsilon, rounded, kind = (epsilon * width) ** 0.5, 0.0, "l2"
    epsilon = float(f"{epsilon:.3g}")
    return Norm(width, epsilon, rounded, kind, sum(map(len, own)), len(own) < len(named))
