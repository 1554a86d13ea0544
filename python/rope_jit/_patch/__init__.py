"""`patch`, which switches one loaded model to rope-jit."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module
from typing_extensions import Self

from rope_jit._patch.classes import is_patched, rotary_uses, with_replacements
from rope_jit._patch.functions import find_replacement

_Undo = Callable[[], None]


class Patch:
    """What `patch` did to a model. As a context manager, it is undone on exit.

    Attributes:
        replaced: For each module's name, what now runs on rope-jit.
        left: For each module's name, the rotary code that stays as it was, and why.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._undo: list[_Undo] = []

    def undo(self) -> None:
        """Give the model its own code back. A second call does nothing."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = []
        for verb, entries in (("replaced", self.replaced), ("left", self.left)):
            texts = list(entries.values())
            for text in dict.fromkeys(texts):
                count = texts.count(text)
                lines.append(f"{verb} in {count} module{'s' * (count > 1)}: {text}")
        return "\n".join(lines) or "found no rotary function"


def patch(model: Any) -> Patch:
    """Make a transformers or diffusers model, or a pipeline's models, run RoPE on rope-jit.

    Code is replaced only where a probe on small CPU tensors shows the same result. Weights stay as
    they are, and so do other instances of the model's class.
    """
    patcher = _Patcher()
    try:
        for name, module in list(_named_modules(model)):
            patcher.visit(name, module)
    except BaseException:
        patcher.report.undo()
        raise
    return patcher.report


def _named_modules(model: Any) -> Iterator[tuple[str, Module]]:
    if isinstance(model, Module):
        yield from model.named_modules()
    elif hasattr(model, "components"):
        for name, component in model.components.items():
            if isinstance(component, Module):
                yield from component.named_modules(prefix=name)
    else:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline, not {type(model).__name__}"
        )


class _Verdict:
    """What to do with every instance of one class: give it `patched`, unless that is None."""

    def __init__(self, cls: type) -> None:
        self.patched: type | None = None
        self.replaced: list[str] = []
        self.left: list[str] = []
        if is_patched(cls):
            self.left.append(f"{cls.__name__}, which is patched already")
        elif fused := _fused_processor(cls):
            self.patched = fused
            self.replaced.append(f"norm and RoPE of {cls.__name__}, fused")
        else:
            self._replace_functions(cls)

    def _replace_functions(self, cls: type) -> None:
        replacements = []
        for use in rotary_uses(cls):
            what = f"{use.name} of {cls.__name__}"
            if use.function is None:
                self.left.append(f"{what}, which is local to its method")
            elif (replacement := find_replacement(use.function)) is None:
                self.left.append(f"{what}, which no function of ours matched in a probe")
            else:
                replacements.append((use, replacement))
                self.replaced.append(what)
        if replacements:
            self.patched = with_replacements(cls, tuple(replacements))


def _fused_processor(cls: type) -> type | None:
    if not cls.__module__.startswith("diffusers.") or cls.__name__ not in (
        "WanAttnProcessor",
        "FluxAttnProcessor",
    ):
        return None
    from rope_jit._patch.processors import fused_processor  # It needs diffusers.

    return fused_processor(cls)


class _Patcher:
    def __init__(self) -> None:
        self.report = Patch()
        self._verdicts: dict[type, _Verdict] = {}

    def visit(self, name: str, module: Module) -> None:
        processor = vars(module).get("processor")
        if callable(processor):  # A processor that is a module is visited as one.
            self._change(name, processor, lambda cls: _swap_processor(module, processor, cls))
        self._change(name, module, lambda cls: _swap_class(module, cls))

    def _change(self, name: str, target: Any, swap: Callable[[type], _Undo]) -> None:
        cls = type(target)
        if cls not in self._verdicts:
            self._verdicts[cls] = _Verdict(cls)
        verdict = self._verdicts[cls]
        left = verdict.left
        if verdict.patched is not None and _has_foreign_forward(target):
            left = [f"{cls.__name__}, whose forward something else has replaced"]
        elif verdict.patched is not None:
            self.report._undo.append(swap(verdict.patched))
            self.report.replaced[name] = "; ".join(dict.fromkeys(verdict.replaced))
        if left:
            self.report.left[name] = "; ".join(dict.fromkeys(left))


def _own_forward_slot(module: Any) -> str | None:
    """Return where an instance keeps its class's forward bound, as Accelerate's hooks do."""
    for slot in ("_old_forward", "forward"):
        method = getattr(vars(module).get(slot), "__func__", None)
        if method is not None and method is type(module).forward:
            return slot
    return None


def _has_foreign_forward(module: Any) -> bool:
    return "forward" in vars(module) and _own_forward_slot(module) is None


def _set_class(module: Any, cls: Any) -> None:
    slot = _own_forward_slot(module)
    module.__class__ = cls
    if slot is not None:
        setattr(module, slot, cls.forward.__get__(module))


def _swap_class(module: Module, patched: type) -> _Undo:
    original = type(module)
    _set_class(module, patched)
    return lambda: _set_class(module, original) if type(module) is patched else None


def _swap_processor(attention: Any, original: Any, patched: type) -> _Undo:
    ours = copy.copy(original)  # Other models may share the original.
    ours.__class__ = patched
    attention.processor = ours

    def undo() -> None:
        if attention.processor is ours:
            vars(original).update(vars(ours))  # Such as a backend that was chosen meanwhile.
            attention.processor = original

    return undo
