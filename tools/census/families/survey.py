"""Derive and judge the rows of a folder of transformers or of a class of diffusers."""

from dataclasses import dataclass, field

from census import of_diffusers
from census.families import towers, trials
from census.families.judge import Disagreement, Refused, judge
from census.families.table import Row, Rows, completed, describe, type_of

UNEXPLAINED = {"@unsupported": "no description gives the rotation that its code performs"}


@dataclass
class Findings:
    """`rows` are derived ones. Only a fault is a wrong description."""

    rows: dict[str, Row] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    types: set[str] = field(default_factory=set)  # All that were run, written ones too.


def examine(name: str, written: Rows) -> Findings:
    """Judge the rows that are `written` by hand, and derive the others."""
    found = Findings()
    tried = trials.of_folder(name) if name.islower() else trials.of_class(name)
    # A config class that only renames another speaks for that one too.
    tried |= {base: own for each, own in tried.items() for base in renamed_by(each)}
    for owner, own in tried.items():
        row = type_of(owner)
        found.types.add(row)
        if row in written:
            check(owner, own, written, found)
            continue
        try:
            found.rows[row] = towers.derive(owner, own, written)
        except Disagreement as error:
            found.rows[row] = UNEXPLAINED
            found.notes.append(f"{row} needs a row or a reason in families.jsonc; {error}")
    rows = {**written, **found.rows}
    for owner, own in tried.items():
        refusals = towers.refused_as_saved(rows, type_of(owner), own)
        found.faults += [f"{type_of(owner)}, {change}: {why}" for change, why in refusals.items()]
    return found


def check(owner: type, own: list[trials.Trial], rows: Rows, found: Findings) -> None:
    name = type_of(owner)
    if "@tower" not in completed(rows, name):
        return
    for trial in own:
        try:
            judge(rows, name, trial)
        except Refused as error:
            found.notes.append(f"{name}, {trial.change}: refused, since {error}")
        except Disagreement as error:
            found.faults.append(f"{name}, {trial.change}: {error}")
    try:
        towers.compare_defaults(owner, rows)
    except Disagreement as error:
        found.faults.append(f"{name}: {error}")


def outcome(name: str, rows: Rows) -> tuple[str, str]:
    """What becomes of the default config of a folder or class, and the reasons."""
    owner = _top_class(name) if name.islower() else of_diffusers.class_of(name)
    if type_of(owner) not in rows:
        return "refused", f"{type_of(owner)} is unknown"
    try:
        file = trials.as_file(owner()) if name.islower() else trials.declared(owner)
    except Exception as error:
        return "no default", str(error).strip().splitlines()[0]
    model = describe(rows, type_of(owner), file, strict=True)
    if "refusal" in model:
        return "no RoPE" if "has no RoPE" in model["refusal"] else "refused", model["refusal"]
    left = "; ".join(f"{each['name']}: {each['reason']}" for each in model["unsupported"])
    return "partly" if left else "described", left


def renamed_by(owner: type) -> list[type]:
    """The config class, if any, to which `owner` only gives another name."""
    base = owner.__base__
    same_folder = base is not None and base.__module__ == owner.__module__
    same_fields = same_folder and trials.declared(base) == trials.declared(owner)
    return [base] if same_fields and hasattr(base, "model_type") else []


def _top_class(folder: str) -> type:
    """The folder's config class that is no part of another."""
    from transformers import CONFIG_MAPPING

    own = [each for each in CONFIG_MAPPING.values() if each.__module__.split(".")[2] == folder]
    parts = {part for each in own for part in each.sub_configs.values()}
    return min(own, key=lambda each: (each in parts, len(each.model_type)))
