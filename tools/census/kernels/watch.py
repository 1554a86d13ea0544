"""Run tiny patched models in each precision, and note the kernels that their calls would take."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

import rope_jit
from census import of_transformers, witness
from census.case import Case
from census.families import table, trials

Description = dict[str, Any]
Config = tuple[str, trials.File]  # With its type.


@dataclass
class Run:
    """One model in one mode."""

    change: str
    mode: str
    whole: Config | None = None  # Of the model itself, if it is described.
    # By kernel, and by the RoPEs of the tower that asked for it as JSON: that tower's config.
    forward: dict[tuple[str, str], Config | None] = field(default_factory=dict)
    backward: set[str] = field(default_factory=set)


def runs_of(name: str, rows: table.Rows) -> Iterator[Run]:
    """Run a folder or a class as it is, and with each change that gives another kind of RoPE."""
    towers = of_transformers.towers_in(name) if name.islower() else []
    groups = [[*trials.subjects_in(tower)] for tower in towers] or [[trials.subject_of(name)]]
    for subjects in groups:
        for subject in subjects:
            yield from _runs_of_subject(subject, subject is subjects[0], rows)


def _runs_of_subject(subject: trials.Subject, is_whole: bool, rows: table.Rows) -> Iterator[Run]:
    kind = table.type_of(subject.owner)
    if not is_whole and (kind not in rows or "@tower" not in table.completed(rows, kind)):
        return
    files, build = subject.set_up({})
    seen = {_traits(_ropes(rows, kind, files[-1]))}
    if is_whole:
        yield from _runs("nothing", build(), (kind, files[-1]), rows)
    for change, fields in subject.changes().items() if seen != {"[]"} else ():
        try:
            files, build = subject.set_up(fields)
            traits = _traits(ropes := _ropes(rows, kind, files[-1]))
            if traits in seen or not ropes:
                continue
            case = build()
            with torch.no_grad():
                case.run(case.model)
        except Exception:  # The library itself does not take this change.
            continue
        seen.add(traits)
        yield from _runs(change, case, (kind, files[-1]), rows)


def _ropes(rows: table.Rows, kind: str, file: trials.File) -> list[Description]:
    return table.describe(rows, kind, file)["ropes"] if kind in rows else []


def _traits(ropes: list[Description]) -> str:
    def traits(rope: Description) -> list[Any]:
        norm = rope["qk_norm"] and rope["qk_norm"] | {"epsilon": None}
        return [rope["model_pairing"], rope["head_dim"] == rope["rotary_dim"], norm]

    return json.dumps([traits(rope) for rope in ropes])


def _runs(change: str, case: Case, whole: Config, rows: table.Rows) -> list[Run]:
    """The model is cast step by step: a checkpoint loads with buffers and some modules in fp32."""
    model, runs = case.model, {}

    @cache
    def config_of(name: str) -> tuple[Config, list[Description]]:
        config = vars(model.get_submodule(name)).get("config")
        if hasattr(config, "sub_configs"):
            own = table.type_of(type(config)), trials.as_file(config)
        else:
            own = whole if name == "" and not whole[0].islower() else ("", {})
        return own, _ropes(rows, *own)

    def watch(run: Run, module: nn.Module) -> None:
        with _logged() as names, witness.launches(model) as launches:
            outputs = [x for x in witness.tensors(case.run(module)) if x.requires_grad]
        for name, launch in zip(names, launches, strict=True):
            towers = (each for each in map(config_of, [*launch.callers, ""]) if each[1])
            config, ropes = next(towers, (None, []))
            run.forward[name, json.dumps(ropes)] = config
        with _logged() as names:
            torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
        run.backward.update(names)

    def attempt(mode: str) -> None:
        config, ropes = config_of("")
        run = runs.setdefault(mode, Run(change, mode, config if ropes else None))
        with torch.autocast("cpu", enabled=mode == "autocast"):
            try:
                watch(run, model)
                with torch.no_grad():
                    watch(run, model)
            except (RuntimeError, TypeError, ValueError):  # Not every model's own code takes bf16.
                if mode == "fp32":
                    raise
            with suppress(Exception), torch.no_grad():
                watch(run, _OneToken(model))

    with rope_jit.patch(model):
        attempt("fp32")
        attempt("autocast")
        for tensors in (_usually_cast(model), model.parameters(), model.buffers()):
            if wide := [x for x in tensors if x.dtype == torch.float32]:
                for x in wide:
                    x.data = x.data.bfloat16()
                attempt("half")
    with rope_jit.patch(model, exact=True):
        attempt("exact")
    return list(runs.values())


def _usually_cast(model: nn.Module) -> list[torch.Tensor]:
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return [x for name, x in model.named_parameters() if kept.isdisjoint(name.split("."))]


class _OneToken(nn.Module):
    """A decode step, in which a table has no stride between rows. It fails without `input_ids`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, **_: Any) -> Any:
        return self.model(input_ids=input_ids[:1, :1], use_cache=True)


@contextmanager
def _logged() -> Iterator[list[str]]:
    """Gather the kernels that the engine's log names meanwhile. It needs ROPE_JIT_LOG."""
    names: list[str] = []
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield names
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        names += re.findall(r"rope-jit: on the CPU: (\S+)", log.read())
