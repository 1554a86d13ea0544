"""`patch`, which switches one loaded model to rope-jit. docs/patch-internals.md has the parts."""

from typing import Any

from torch.nn import Module

from rope_jit._options import flag
from rope_jit._patch.report import Patch

__all__ = ["Patch", "patch"]


def patch(model: Any, *, exact: bool = False) -> Patch:
    """Make a module, or a pipeline's models, run RoPE and the norm beside it on rope-jit.

    The model's own code stays in charge. A call is taken from it only where a probe on small CPU
    tensors shows the same result. Weights stay as they are, and so do other instances of a class.

    With `exact`, an eager forward keeps every bit: a rotation is taken only where rope-jit can
    round as the model does, and norms are left to the model.
    """
    from rope_jit._patch.planning import Planner  # It imports PyTorch's compiler, which is slow.

    if isinstance(model, Module):
        models = {"": model}
    elif hasattr(model, "components"):
        models = {name: each for name, each in model.components.items() if isinstance(each, Module)}
    else:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline, not {type(model).__name__}"
        )
    report = Patch()
    planner = Planner(report, flag(exact, "exact"))
    try:
        for name, each in models.items():
            planner.patch(each.named_modules(prefix=name))
    except BaseException:
        report.undo()
        raise
    return report
