"""The rows of models/, read from their files so that a change needs no build to be tried."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rope_jit import _native

Row = dict[str, Any]
Rows = Mapping[str, Row]

FOLDER = Path(__file__).parents[3] / "models"
DERIVED = ("transformers", "wrappers", "diffusers", "checked")
HEADER = (
    "// Written by `python tools/census/families --write`. ../families.jsonc explains the keys.\n"
)


def written() -> dict[str, Row]:
    """The rows that are kept by hand."""
    return _read(FOLDER / "families.jsonc")


def derived(group: str) -> dict[str, Row]:
    return _read(FOLDER / "derived" / f"{group}.jsonc")


def everything() -> dict[str, Row]:
    return written() | {name: row for group in DERIVED for name, row in derived(group).items()}


def write(group: str, rows: Rows) -> None:
    lines = (f"  {json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
    text = HEADER + "{\n" + ",\n".join(lines) + "\n}\n"
    (FOLDER / "derived" / f"{group}.jsonc").write_text(text, "utf-8")


def with_checked(stored: Rows, release: str, names: set[str]) -> dict[str, Row]:
    """The rows of checked.jsonc, once these types have been compared with this release."""
    earlier = {key: set(own) - names for key, own in stored.get(".checked", {}).items()}
    types = earlier | {release: earlier.get(release, set()) | names}
    return {".checked": {key: sorted(types[key]) for key in sorted(types) if types[key]}}


def completed(rows: Rows, name: str) -> Row:
    row = rows[name]
    return (completed(rows, row["@like"]) if "@like" in row else {}) | row


def describe(
    rows: Rows, name: str, file: Mapping[str, Any], strict: bool = False
) -> dict[str, Any]:
    """What `rope-jit describe --json` prints for `file` as one of type `name`, or a `refusal`.

    Unless `strict`, a key that the row does not read is ignored, as its class should ignore it.
    """
    config = json.dumps({**file, "model_type": name, "_class_name": None})
    own = completed(rows, name)
    try:
        table = json.dumps(rows if "@parts" in own else {name: _without_base(own)})
        return json.loads(_native.describe_by_rows(config, table, strict))
    except ValueError as error:
        return {"refusal": str(error), "ropes": [], "unsupported": []}


def type_of(model_or_config: type) -> str:
    """The name of a class's row. Some sub-configs have no type, or that of another class."""
    from transformers import CONFIG_MAPPING

    if not hasattr(model_or_config, "model_type"):
        return model_or_config.__name__
    name = model_or_config.model_type
    if name and (name not in CONFIG_MAPPING or CONFIG_MAPPING[name] is model_or_config):
        return name
    words = model_or_config.__name__.removesuffix("Config")
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", words).lower()


def _without_base(row: Row) -> Row:
    return {key: value for key, value in row.items() if key != "@like"}


def _read(path: Path) -> dict[str, Row]:
    return json.loads(re.sub(r"(?m)^\s*//.*", "", path.read_text("utf-8")))
