"""The rows of the configs that hold others, such as a language model and a vision tower."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from census.families.judge import Disagreement
from census.families.table import Row, Rows, completed, describe, type_of
from census.families.trials import File, as_file
from census.of_diffusers import ROTATION

# Where the main tower stands, if in any of these.
MAIN_KEYS = ("text_config", "thinker_config", "vlm_config", "decoder", "decoder_config")
NO_ROPE = {"@no_rope": True}


def classes() -> dict[str, type]:
    """By name, the config classes of transformers that have parts, each after its own parts."""
    found: dict[str, type] = {}

    def visit(config_class: type) -> None:
        try:
            parts = [_part_class(config_class, key) for key in config_class.sub_configs_defaults]
        except KeyError:  # It names a type that transformers has not.
            return
        for part in parts:
            visit(part)
        if parts:
            found.setdefault(type_of(config_class), config_class)

    for config_class in CONFIG_MAPPING.values():
        visit(config_class)
    return found


def derive(whole: type, rows: Rows) -> dict[str, Row]:
    """Its "@parts", if one rotates, and a row for each of the others that surely does not."""
    name, parts, more = type_of(whole), {}, {}
    for key, spec in whole.sub_configs_defaults.items():
        part = _part_class(whole, key)
        words = {"open": spec.config_class is AutoConfig, "optional": spec.optional}
        if words["open"] and _is_plain(part):
            more[type_of(part)] = NO_ROPE
        if words["open"] or rows.get(type_of(part), NO_ROPE) != NO_ROPE:
            parts[key] = [type_of(part), *(word for word in words if words[word])]
    rotating = [key for key, words in parts.items() if rows.get(words[0], NO_ROPE) != NO_ROPE]
    default = _saved(whole, {})
    if not rotating or default is None:
        return {}
    for key in rotating:
        usual = (_ropes(rows, parts[key][0], file) for file in ({}, default[key] or {}))
        if not _covers(*usual) or key == "backbone_config":
            parts[key].append("needed")
    row = {"@parts": parts}
    beneath = {key: _defaults_beneath(whole, key, parts[key][0], rows) for key in rotating}
    if any(beneath.values()):
        row["@defaults"] = {key: own for key, own in beneath.items() if own}
    if name not in rows:
        main = next((key for key in MAIN_KEYS if key in rotating), rotating[0])
        parts[main] += ["flat"] * _is_flat(whole, main, default)
        row |= {} if main == "text_config" else {"@main": main}
    return more | {name: rows.get(name, {}) | row}


def judge(whole: type, rows: Rows) -> None:
    """Raise unless a file reads as the parts that the library makes of it."""
    name = type_of(whole)
    parts = completed(rows, name).get("@parts", {})
    for given in _files(parts):
        saved = _saved(whole, given)
        ropes = _ropes(rows, name, given)
        if saved is None or not ropes:
            continue
        config = whole(**copy.deepcopy(given))
        expected = [] if "@tower" not in completed(rows, name) else _ropes(rows, name, saved)
        for key in parts:
            if type_of(type(part := getattr(config, key, None))) in rows:
                expected += _ropes(rows, type_of(type(part)), as_file(part))
        complete = _ropes(rows, name, saved)
        if not _covers(expected, complete):
            raise Disagreement(f"{given} is saved as {complete}, but has the parts {expected}")
        # A part that the file lacks may be refused.
        types = {rope["model_type"] for rope in ropes}
        if not _covers(ropes, [rope for rope in complete if rope["model_type"] in types]):
            raise Disagreement(f"{given} reads as {ropes}, but the library makes {complete} of it")


def _files(parts: Row) -> Iterator[File]:
    yield {}
    yield {key: {"model_type": words[0]} for key, words in parts.items()}
    yield {"rope_theta": 555.0}


def _part_class(whole: type, key: str) -> type:
    spec = whole.sub_configs_defaults[key]
    return CONFIG_MAPPING[spec.model_type] if spec.config_class is AutoConfig else spec.config_class


def _is_plain(part: type) -> bool:
    """Whether no file of its folder speaks of a rotation, and no other code does its work."""
    folder = Path(find_spec(part.__module__).origin).parent
    source = "".join(path.read_text("utf-8") for path in folder.glob("modeling_*.py"))
    elsewhere = part.sub_configs or "import timm" in source
    return not ROTATION.search(source) and not elsewhere


def _saved(whole: type, given: File) -> File | None:
    with suppress(Exception):
        return as_file(whole(**copy.deepcopy(given)))
    return None


def _defaults_beneath(whole: type, key: str, part: str, rows: Rows) -> File:
    """The defaults of its own that `whole` gives a part that is there but lacks fields."""
    saved = _saved(whole, {key: {"model_type": part}})
    if saved is None or _covers(_ropes(rows, part, {}), _ropes(rows, part, saved[key])):
        return {}
    own = as_file(whole.sub_configs_defaults[key].init_kwargs)
    return {name: value for name, value in own.items() if name in completed(rows, part)}


def _is_flat(whole: type, key: str, default: File) -> bool:
    heads = (default[key] or {}).get("num_attention_heads")
    saved = _saved(whole, {"num_attention_heads": 2 * heads}) if heads else None
    return saved is not None and saved[key]["num_attention_heads"] == 2 * heads


def _ropes(rows: Rows, name: str, file: File) -> list[dict[str, Any]]:
    ropes = describe(rows, name, file)["ropes"]
    blank = dict.fromkeys(("dtype", "checked_against"))
    return [rope | blank | {"name": rope["name"].partition(".")[2]} for rope in ropes]


def _covers(ropes: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    return all(rope in ropes for rope in others)
