"""From the kernels of a tiny model to names that hold for any config of its family."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable

from transformers import CONFIG_MAPPING

from census.families import survey, table
from census.kernels.watch import Description, Run

Kernels = dict[str, list[str]]  # A row's "@kernels", which models/families.jsonc explains.

_FILE = table.FOLDER / "derived" / "kernels.jsonc"
_SIZES = re.compile(r"d([\d.]+)(?:-r([\d.]+))?(?:-o([\d.]+))?-(.*)")


def derive(runs: Iterable[Run]) -> dict[str, Kernels]:
    """The patterns of each type, in each mode in which it launched something."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for name, ropes in run.forward:
            for kind, pattern in _readings(name, json.loads(ropes))[:1]:
                found[kind][run.mode].add(pattern)
    for kind in [kind for kind in found if kind in CONFIG_MAPPING]:
        for base in survey.renamed_by(CONFIG_MAPPING[kind]):
            found.setdefault(table.type_of(base), found[kind])
    return {kind: {mode: sorted(own[mode]) for mode in sorted(own)} for kind, own in found.items()}


def _readings(name: str, ropes: list[Description]) -> list[tuple[str, str]]:
    """A size that no RoPE has stays as it is only for transformers, whose heads are not shrunk."""
    found = [(rope["model_type"], pattern_of(name, rope)) for rope in ropes]
    found += [(kind, name) for kind, _ in found if kind.islower()]
    return [(kind, pattern) for kind, pattern in found if pattern]


def pattern_of(name: str, rope: Description) -> str | None:
    """Put the RoPE's fields in the place of a name's sizes, if it has them all."""
    heads, windows, offsets, rest = _SIZES.fullmatch(name).groups()
    if "-none." in rest and "-token_norm" in rest:  # It is too wide to be one head.
        return f"d{{token}}-r0-{rest.replace('-token_norm', '-head_norm')}"
    counts = (rope["heads"], rope["kv_heads"]) if rope["heads"] else range(2, 9)
    wide = {count * rope["head_dim"]: "{token}" for count in counts if count and windows == "0"}
    fields = (
        (heads, wide | {rope["rotary_dim"]: "{rotary}", rope["head_dim"]: "{head}"}),
        (windows or heads, {0: "0", rope["rotary_dim"]: "{rotary}"}),
        (offsets or "0", {rope["rotary_offset"]: "{offset}", 0: "0"}),
    )
    try:
        d, r, o = (".".join(known[int(n)] for n in text.split(".")) for text, known in fields)
    except KeyError:
        return None
    split = re.escape(".".join(map(str, rope["split"])))
    rest = re.sub(rf"(half_by_axis|split|robin){split}-", r"\1{split}-", rest)
    return f"d{d}-r{r}{f'-o{o}' * (o != '0')}-{rest}"


def stored() -> dict[str, Kernels]:
    rows = table.derived("kernels")[".kernels"]
    return {kind: rows[own] if isinstance(own, str) else own for kind, own in rows.items()}


def store(rows: dict[str, Kernels]) -> None:
    """A type that repeats an earlier one names it."""
    first: dict[str, str] = {}
    lines = []
    for kind in sorted(rows):
        earlier = first.setdefault(text := json.dumps(rows[kind]), kind)
        lines.append(f"  {json.dumps(kind)}: {text if earlier == kind else json.dumps(earlier)}")
    header = table.HEADER.replace("families --write", "kernels --write")
    _FILE.write_text(header + '{".kernels": {\n' + ",\n".join(lines) + "\n}}\n", "utf-8")
