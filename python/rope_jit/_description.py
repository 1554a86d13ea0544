"""The description of one RoPE, from the arguments of `Rope` or from a model's config."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from rope_jit import _native
from rope_jit._call.options import AnyOptions, without

# The keys of a description that are arguments of `Rope` too.
SHAPE = ("head_dim", "rotary_dim", "rotary_offset", "pairing", "split", "ladder", "theta")


def description_from_arguments(arguments: AnyOptions) -> dict[str, Any]:
    """Describe a `Rope` whose `scaling` has been through `as_json`."""
    return _choose(json.loads(_native.describe_arguments(arguments)), None)


def description_from_config(
    config: Any, name: str | None, model_type: str | None, overrides: AnyOptions
) -> dict[str, Any]:
    """Describe the RoPE that `Rope.from_config` is asked for."""
    for key in overrides.keys() - {*SHAPE, "interleaved", "round_robin", "scaling"}:
        raise TypeError(f"from_config() has no option '{key}'; it takes those of Rope()")
    options = {**overrides, "model_type": model_type}
    options["scaling"] = as_json(options.get("scaling"))
    model = json.loads(_describe(config, options))
    description = _choose(model, name)
    if without(overrides) and _tower(description) != _tower(model["ropes"][0]):
        raise ValueError(
            f"{', '.join(without(overrides))} would change {_tower(model['ropes'][0])} alone, "
            f"not {description['name']}; pass model_type={description['model_type']!r} in the "
            "place of the name"
        )
    return description


def as_json(scaling: Any) -> Any:
    """Return a mapping as the text that the engine reads, and anything else as it is."""
    return json.dumps(dict(scaling)) if isinstance(scaling, Mapping) else scaling


def _describe(config: Any, options: AnyOptions) -> str:
    if isinstance(config, (str, bytes, os.PathLike)):
        return _native.describe_file(os.fsencode(config), options)
    if isinstance(config, torch.nn.Module) and hasattr(config, "config"):
        model, config = config, config.config
        if isinstance(config, Mapping):  # diffusers adds the class's name only when it saves.
            config = {"_class_name": type(model).__name__, **config}
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"config must be a path, a dict, a config or a model, not {type(config).__name__}"
        )
    return _native.describe_config(json.dumps(dict(fields), default=str).encode(), options)


def _tower(rope: dict[str, Any]) -> str:
    return str(rope["name"]).partition(".")[0]


def _choose(model: dict[str, list[dict[str, Any]]], name: str | None) -> dict[str, Any]:
    """Return the RoPE of this name or part of a name, or else the main tower's only one."""
    ropes, wanted = model["ropes"], name or _tower(model["ropes"][0])
    for candidates in (ropes, model["unsupported"]):
        found = [rope for rope in candidates if wanted == rope["name"]]
        found = found or [rope for rope in candidates if wanted in rope["name"].split(".")]
        if not found:
            continue
        first = found[0]
        if "reason" in first:
            raise ValueError(f"{first['name']} is not supported: {first['reason']}")
        if any(rope | {"name": first["name"]} != first for rope in found):
            names = " or ".join(repr(rope["name"]) for rope in found)
            raise ValueError(f"{wanted} has {len(found)} RoPEs; pass name={names}")
        return first
    raise ValueError(f"name is {name!r}, but this model has {', '.join(r['name'] for r in ropes)}")
