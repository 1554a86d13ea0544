"""rope_jit::shift, the operator that tracers and modes see in the place of `Rope.shift`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rope_jit import _native
from rope_jit._call.options import AnyOptions, Tensors, for_each, without
from rope_jit._torch.operators import LIBRARY
from rope_jit._torch.schema import SCHEMA, decode, encode


def run_shift(keys: Tensors, options: AnyOptions) -> None:
    """Shift the keys, by the quickest way that hides nothing from PyTorch."""
    if is_dynamo_compiling() or not _native.shift_if_plain(keys, options):
        _call_operator(keys, options)


def _call_operator(keys: Tensors, options: AnyOptions) -> None:
    """The operator's first list has all that is written. True marks its places in the options."""
    written: list[Tensor] = []
    sources: dict[str, list[Any]] = {"keys": [], "dynamic_scale": []}
    given = {**options, "keys": keys}
    for name, target in (("keys", "out"), ("dynamic_scale", "out_dynamic_scale")):
        read, outs = for_each(given, name, len(keys)), for_each(given, target, len(keys))
        for x, out in zip(read, outs, strict=True):
            if x is None and out is not None:
                raise ValueError(f"{target} is given without {name}")
            sources[name].append(True if x is not None and out is None else x)
            written += [] if x is None else [x if out is None else out]
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*keys, *written)):
        raise ValueError("a shift has no gradient; call under torch.no_grad()")
    if all(scales is None for scales in sources["dynamic_scale"]):
        del sources["dynamic_scale"]
    torch.ops.rope_jit.shift(written, *encode(without({**options, **sources}, "out_dynamic_scale")))


def _kernel(written: list[Tensor], *encoded: Any) -> None:
    options, outs = decode(*encoded), iter(written)
    for name, target in (("keys", "out"), ("dynamic_scale", "out_dynamic_scale")):
        if name in options:
            options[target] = [None if x is None else next(outs) for x in options[name]]
            pairs = zip(options[name], options[target], strict=True)
            options[name] = [out if x is True else x for x, out in pairs]
    _native.shift(tuple(options.pop("keys")), options)


LIBRARY.define(f"shift(Tensor(a!)[] written, {SCHEMA}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
for _backend in ("CPU", "CUDA"):
    LIBRARY.impl("shift", _kernel, _backend)
torch.library.register_fake("rope_jit::shift", lambda *arguments: None, lib=LIBRARY)
