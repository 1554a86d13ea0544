"""What Inductor compiles in the place of our operators. Other backends keep them as they are."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rope_jit._call import streams
from rope_jit._call.options import SCALED_TYPES, AnyOptions
from rope_jit._call.shapes import dimension_names
from rope_jit._formula.rotation import evaluate
from rope_jit._internals import decompose_in_inductor, dynamo_feeds_inductor
from rope_jit._torch import operators

# Up to this many tokens a launch costs more than its work, so Inductor fuses that work elsewhere.
_FEW_TOKENS = 64
# Below this many elements of input, a compiled layer waits for the host and not for the GPU.
_FEW_ELEMENTS = 1 << 22
# An older Dynamo fails on the tuples that `patch` hands through it.
_TRACES_SITES = bool(torch.__version__ >= "2.11.0.dev")


def is_left_to_compiler(inputs: tuple[Any, ...]) -> bool:
    """Tell whether a patched module that Dynamo traces should run the model's own code.

    Even where Inductor fuses our operator away, the guards on a site cost a decode step 4%.
    """
    if not _TRACES_SITES:
        return True
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    found = False
    for x in inputs:
        if isinstance(x, Tensor) and x.is_floating_point():
            one_token = x.dim() == 3 and statically_known_true(x.shape[1] == 1)
            few = one_token or statically_known_true(x.numel() < _FEW_ELEMENTS)
            if not (few and x.device.type == "cuda"):  # `is_cuda` would leave a node in the graph.
                return False
            found = True
    return found and dynamo_feeds_inductor()


def _is_few(x: Tensor, options: AnyOptions) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    names = dimension_names(x, options.get("layout"), options.get("head_dim"))
    sizes = dict(zip(names.replace("t", "s"), x.shape, strict=True))
    tokens = sizes["s"] * sizes.get("b", 1)
    return bool(
        statically_known_true(sizes["s"] == 1) or statically_known_true(tokens <= _FEW_TOKENS)
    )


def _apply(overload: str, *arguments: Any) -> Any:
    tensors, options = operators.decode_apply(*arguments)
    table = options.get("table")
    fusable = (
        tensors[0].is_cuda and overload == "default" and (table is None or not table.is_complex())
    )
    # Inductor would not round where the formula does.
    fusable = fusable and options.get("rounding") != "stepwise"
    # Nor would it make one kernel of a Hadamard transform.
    fusable = fusable and not options.get("hadamard")
    if fusable and all(_is_few(x, options) for x in tensors):
        outputs = operators.check_shapes(tensors, options)
        if all(y.dtype not in SCALED_TYPES for y in outputs):
            return list(evaluate(tensors, outputs, options))
    if streams.count_outputs(tensors, options) > 1:
        return getattr(torch.ops.rope_jit.apply_several, overload)(*arguments)
    return [getattr(torch.ops.rope_jit.apply_single, overload)(*arguments)]


def _backward(overload: str, grads: list[Tensor], *arguments: Any) -> Any:
    tensors, weight_grads = arguments[:2]
    if len(tensors) > 1 or weight_grads:
        return getattr(torch.ops.rope_jit.backward_several, overload)(grads, *arguments)
    return [getattr(torch.ops.rope_jit.backward_single, overload)(grads, *arguments)]


@cache
def _register() -> None:
    """Register the decompositions. This imports the compiler, so it waits until that is used."""
    for name, function in (("apply", _apply), ("backward", _backward)):
        for overload in operators.OVERLOADS:
            operator = getattr(getattr(torch.ops.rope_jit, name), overload)
            decompose_in_inductor(operator, partial(function, overload))


operators.BEFORE_INDUCTOR.append(_register)
