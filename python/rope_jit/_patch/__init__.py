"""`patch`, which switches one loaded model to rope-jit. docs/internals/patch.md has the parts."""

from typing import Any

from torch.nn import Module

from rope_jit._call.options import flag
from rope_jit._patch.callees import RECORD
from rope_jit._patch.report import Finding, Patch

__all__ = ["Finding", "Patch", "patch"]


def patch(model: Any, *, exact: bool = False) -> Patch:
    """Make a module, or a pipeline's models, run RoPE and the norms of q and k on rope-jit.

    The model's own code stays in charge. A call is taken from it only where its operators are shown
    to be a rotation or a norm, for that call's own sizes, dtypes and settings. Weights stay as they
    are, and so do other instances of a class. For a patched model, this returns its report again.

    With `exact`, an eager forward keeps every bit: a rotation is taken only where rope-jit can
    round as the model does, and norms are left to the model.
    """
    # These import PyTorch's compiler, which is slow.
    from rope_jit._patch import install
    from rope_jit._patch.planner import Planner

    exact, models = flag(exact, "exact"), _models(model)
    named = [[*each.named_modules(prefix=name)] for name, each in models.items()]
    patched = {name: module for each in named for name, module in each if RECORD in vars(module)}
    records = {name: vars(module)[RECORD] for name, module in patched.items()}
    for name, record in records.items():
        if exact and not record.status.progress.exact:
            raise ValueError(
                f"exact=True cannot hold, since {name or 'the model'} is patched already "
                "without it; undo that patch first"
            )
    exact = exact or any(each.status.progress.exact for each in records.values())
    report = next((each.report for each in records.values()), None)
    if report is None or not report._is_of(
        {name: module for each in named for name, module in each}
    ):
        report = Patch(install.undo, install.bypass)
    try:
        for modules in named:
            Planner(report, exact).patch(modules)
    except BaseException:
        report.undo()
        raise
    return report


def _models(model: Any) -> dict[str, Module]:
    if isinstance(model, Module):
        return {"": model}
    if hasattr(model, "components"):  # A pipeline of diffusers.
        return {name: each for name, each in model.components.items() if isinstance(each, Module)}
    if isinstance(getattr(model, "model", None), Module):  # One of transformers.
        return {"model": model.model}
    raise TypeError(f"model must be a torch.nn.Module or a pipeline, not {type(model).__name__}")
