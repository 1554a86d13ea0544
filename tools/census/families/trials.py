"""Config files of tiny models, each with what the library makes of it.

The first trial of a tower is the census's own. The others change what checkpoints change, and so
show which fields the class reads. A change that the library fails on shows nothing, and is dropped.
"""

import copy
import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from census import of_diffusers, of_transformers
from census.case import Case
from census.diffusers_sizes import HEADS, SIZES, WIDTH
from census.families.observe import Sighting, observe
from census.families.pipelines import INPUTS
from census.shrink import shrunk, small_settings

File = dict[str, Any]

THETA = re.compile(r"(\w+_)?theta|rope_(local_)?base(_freq)?|rotary_emb(edding)?_base")
EPSILON = re.compile(r"\w*eps(ilon)?")
SWITCH = re.compile(r"\w*(rope|rotary|qk_\w*norm|q_norm|alibi|multi_query|new_decoder)\w*")
HEAD_SHAPE = re.compile(r"(attention_|linear_)?head_dim|\w*axes_dim\w*|rope_(freq_)?dim\w*")
KEY_HEAD_COUNT = re.compile(r"(num|n)_(key_value|kv)_heads")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
ALPHA = {"rope_type": "dynamic", "factor": 2.0, "alpha": 50.0}


@dataclass
class Trial:
    """`files` are one config as it was given, with few fields, and as the library saves it."""

    change: str
    files: list[File]
    sightings: list[Sighting]


@dataclass
class Subject:
    """A class that takes a config, and the changes to try on it.

    Given a change, `set_up` returns the files of its trial, and what builds the model.
    """

    owner: type
    changes: Callable[[], dict[str, File]]
    set_up: Callable[[File], tuple[list[File], Callable[[], Case]]]


def as_file(config: Any) -> File:
    def plain(value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else str(value)

    return json.loads(json.dumps(config, default=plain))


def declared(model_or_config: type) -> File:
    """The fields that a class takes, with their defaults."""
    if dataclasses.is_dataclass(model_or_config):
        fields = {field.name: field.default for field in dataclasses.fields(model_or_config)}
    else:
        parameters = inspect.signature(model_or_config).parameters
        fields = {name: parameter.default for name, parameter in parameters.items()}
    absent = (dataclasses.MISSING, inspect.Parameter.empty)
    return as_file({name: None if value in absent else value for name, value in fields.items()})


def keyed(parameters: Any) -> File:
    """The rope parameters of each layer type, if they differ by it."""
    items = parameters.items() if isinstance(parameters, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, Mapping)}


def norm_choices(fields: File) -> list[str]:
    return [key for key, value in fields.items() if type(value) is str and "qk_norm" in key]


def subjects_in(tower: of_transformers.Tower) -> Iterator[Subject]:
    """The tower's config, and each of its parts that the same folder defines."""
    default, overrides = tower.config_class(), tower.recipe.config
    settings = small_settings(default, overrides)

    def own(key: str | None) -> File:
        return settings if key is None else small_settings(parts[key], overrides.get(key, {}))

    def set_up(key: str | None, fields: File) -> tuple[list[File], Callable[[], Case]]:
        given = _changed(own(key), fields)
        part = type(parts[key])(**copy.deepcopy(given))
        whole = part if key is None else tower.config_class(**copy.deepcopy(settings) | {key: part})
        return [as_file(given), as_file(part)], partial(tower.case, whole)

    def changes(key: str | None) -> dict[str, File]:
        return _changes_of_tower(type(parts[key]), own(key))

    parts = {None: default} | {key: getattr(default, key, None) for key in default.sub_configs}
    for key, part in parts.items():
        if type(part).__module__ == tower.config_class.__module__:
            yield Subject(type(part), partial(changes, key), partial(set_up, key))


def subject_of(name: str) -> Subject:
    """The same for a class of diffusers."""
    model_class, settings = of_diffusers.class_of(name), of_diffusers.small_settings(name)
    defaults = declared(model_class)

    def inputs(model: Any) -> File:
        tables = INPUTS[name](model) if name in INPUTS else {}
        return of_diffusers.recipe_of(name).inputs(model) | tables

    def set_up(fields: File) -> tuple[list[File], Callable[[], Case]]:
        given = _changed(settings, fields)
        files = [as_file(given), as_file(defaults | given)]
        return files, partial(of_diffusers.case, name, given, inputs)

    changes = {"numbers": _numbers(defaults), "default heads": _default_heads(defaults, settings)}
    changes["one key head"] = _one_key_head(defaults)
    changes |= _switches(model_class, defaults | settings)
    return Subject(model_class, lambda: changes, set_up)


def of_folder(name: str) -> dict[type, list[Trial]]:
    """The trials of a folder of transformers, by the config class of the modules that rotate."""
    found: dict[type, list[Trial]] = {}
    for tower in of_transformers.towers_in(name):
        whole = tower.config_class
        seen = observe(tower.case(shrunk(whole, tower.recipe.config)))
        owners = {_owner(sighting, whole) for sighting in seen}
        for subject in subjects_in(tower):
            if subject.owner in owners:
                found.setdefault(subject.owner, []).extend(_tried(subject, whole))
    return found


def of_class(name: str) -> dict[type, list[Trial]]:
    """The same for a class of diffusers."""
    subject = subject_of(name)
    return {subject.owner: list(_tried(subject, None))}


def _changed(settings: File, fields: File) -> File:
    """`...` takes a setting away."""
    return {key: value for key, value in (settings | fields).items() if value is not ...}


def _owner(sighting: Sighting, whole: type) -> type:
    return type(sighting.config) if sighting.config else whole


def _tried(subject: Subject, whole: type | None) -> Iterator[Trial]:
    """With the config class of a `whole` tower, only the subject's own sightings count."""

    def attempt(change: str, fields: File) -> Trial:
        files, build = subject.set_up(fields)
        own = [x for x in observe(build()) if not whole or _owner(x, whole) is subject.owner]
        return Trial(change, files, own)

    yield (first := attempt("nothing", {}))
    for change, fields in subject.changes().items():
        with suppress(Exception):
            trial = attempt(change, fields) if fields else None
            if trial and not (change == "head_dim" and _is_half_read(first, trial)):
                yield trial


def _is_half_read(first: Trial, trial: Trial) -> bool:
    """Whether a head_dim changed the tables but not the heads, which no checkpoint can mean."""
    one, other = first.sightings[0], trial.sightings[0]
    return one.head_dim == other.head_dim and not one.after.equal(other.after)


def _numbers(fields: File) -> File:
    """Another value for each theta and epsilon, no two alike."""
    numbers = [name for name, value in fields.items() if type(value) in (int, float)]
    thetas = filter(THETA.fullmatch, numbers)
    changed = {name: type(fields[name])(777 + 100 * i) for i, name in enumerate(thetas)}
    small = {name: (i + 2) / 1000 for i, name in enumerate(filter(EPSILON.fullmatch, numbers))}
    return changed | small


def _one_key_head(fields: File) -> File:
    return dict.fromkeys(filter(KEY_HEAD_COUNT.fullmatch, fields), 1)


def _switches(owner: type, fields: File) -> dict[str, File]:
    """Each flag flipped, and each choice of norm set to the other words that its code knows."""
    flags = [name for name, value in fields.items() if type(value) is bool]
    changes = {name: {name: not fields[name]} for name in flags if SWITCH.fullmatch(name)}
    source = inspect.getsource(sys.modules[owner.__module__]).splitlines()
    for name in norm_choices(fields):
        words = re.findall(r'"(\w+)"', " ".join(line for line in source if name in line))
        for word in sorted({*words, "layer_norm"} - {fields[name], name}):
            changes[f"{name}={word}"] = {name: word}
    return changes


def _changes_of_tower(config_class: type, settings: File) -> dict[str, File]:
    fields = declared(config_class)
    small = as_file(config_class(**copy.deepcopy(settings)))
    legacy = ("rope_local_base_freq", "local_rope_theta", "global_rope_theta", "rotary_emb_base")
    layers = keyed(small.get("rope_parameters"))
    thetas = dict.fromkeys(
        ("rope_theta", *legacy[:3]) if layers else ("rope_theta", legacy[3]), 1.0
    )
    changes = {
        "numbers": _numbers(thetas | {k: v for k, v in fields.items() if v is not None}),
        "fraction": {"partial_rotary_factor": 0.75},
        "head_dim": {"head_dim": 48},
    }
    changes["one key head"] = _one_key_head(fields)
    if "rope_parameters" in fields and config_class.default_rope_type == "default":
        kept = {} if layers else settings.get("rope_parameters", {})
        changes["yarn"] = {"rope_parameters": ..., "rope_scaling": kept | YARN}
        changes["alpha"] = {"rope_parameters": ..., "rope_scaling": kept | ALPHA}
        changes["alpha"]["max_position_embeddings"] = 512
    if layers:
        each = {
            name: own | YARN | {"rope_theta": 555.0 + 100 * i, "factor": 3.0 + i}
            for i, (name, own) in enumerate(layers.items())
        }
        changes["layers"] = {"rope_parameters": each}
        if set(small.get("layer_types", ())) < set(layers):
            changes["all layers"] = {"layer_types": list(layers), "num_hidden_layers": len(layers)}
    return changes | _switches(config_class, fields | settings)


def _default_heads(defaults: File, settings: File) -> File:
    """The class's own size of a head, on as few heads as the census's."""
    change: File = {name: ... for name in settings if HEAD_SHAPE.fullmatch(name)}
    widths = [name for name in settings if SIZES.get(name) == WIDTH and "cross" not in name]
    counts = [defaults[name] for name in settings if SIZES.get(name) == HEADS]
    for name in widths:
        if head_dim := sum(defaults.get("axes_dims", ())) or defaults[name] // counts[0]:
            change[name] = HEADS * defaults.get("attention_head_dim", head_dim)
    return change
