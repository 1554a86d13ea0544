"""Whether a `Rope` built from a config does to q and k what the model was seen to do."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from census.families.observe import Norm, Sighting
from census.families.table import Rows, describe
from census.families.trials import Trial
from rope_jit import Rope

Description = dict[str, Any]

# Where a model shows no ids, its positions are looked for among these.
WHOLE_NUMBERS = torch.arange(-64, 320, dtype=torch.float64)


class Disagreement(Exception):
    """A description is wrong, or a RoPE is missing from it."""


class Detail(Disagreement):
    """The rotation itself is right."""


class Refused(Exception):
    """A config that the library runs has no description."""


def judge(rows: Rows, name: str, trial: Trial) -> None:
    """Raise unless each file of the trial is described as the model was seen to act."""
    passed = set()
    for file in trial.files:
        model = describe(rows, name, file)
        if not trial.sightings:
            _require(not model["ropes"], "the model does not rotate")
        elif "refusal" in model:
            raise Refused(model["refusal"])
        elif (key := json.dumps(model["ropes"])) not in passed:
            _judge_model(model, name, trial)
            passed.add(key)


def norm_of(sightings: list[Sighting]) -> Description | None:
    """The norm, as a description's `qk_norm`, if the same one stands beside each rotation."""
    norms = [_described_norm(each.norm, each) for each in sightings]
    for i, each in enumerate(sightings):
        if norms[0] and norms[i] and 1 in each.before.shape[1:-1]:  # One head is all heads.
            norms[i]["scope"] = norms[0]["scope"]
    if all(norms):  # Of q and k, one alone may have weights, or several heads.
        traits = {key: any(norm[key] for norm in norms) for key in ("weight", "head_weights")}
        norms = [norm | traits for norm in norms]
    return norms[0] if all(norm == norms[0] for norm in norms) else None


def fills_grid(description: Description, sightings: list[Sighting]) -> bool:
    """Whether the tokens that move count through a grid from its origin, last axis fastest."""
    rope = Rope._described(description)
    places = _positions(rope, _in_order_of_input(sightings[0], description), None, 1).tolist()
    seen = list(dict.fromkeys(map(tuple, places)))
    sides = [torch.arange(int(max(axis)) + 1) for axis in zip(*seen, strict=True)]
    if len(sides) == 1 or min(map(len, sides)) < 2:
        return False
    return seen == list(map(tuple, torch.cartesian_prod(*sides).tolist()))


def _require(condition: Any, problem: str, kind: type[Exception] = Disagreement) -> None:
    if not condition:
        raise kind(problem)


def _layer(description: Description) -> str:
    return description["name"].partition(".")[2]


def _judge_model(model: dict[str, Any], name: str, trial: Trial) -> None:
    ropes = [each for each in model["ropes"] if each["model_type"] == name]
    refused = {_layer(each) for each in model["unsupported"]}
    seen_layers = {each.layer for each in trial.sightings}
    ids = [each.ids for each in trial.sightings if each.ids is not None]
    matches: dict[int, list[tuple[Sighting, Tensor]]] = {}
    for sighting in trial.sightings:
        if sighting.layer and sighting.layer in refused:
            continue
        named = [i for i, each in enumerate(ropes) if _layer(each) == sighting.layer]
        _require(named or sighting.layer != "indexer", "the indexer is not listed")
        others = [i for i, each in enumerate(ropes) if _layer(each) not in seen_layers]
        problem = Disagreement(f"no RoPE is listed for {sighting.layer}")
        for index in named or others:
            try:
                places = _reproduce(ropes[index], sighting, ids)
            except Disagreement as error:
                problem = error
                if index in matches and _is_undone(ropes[index], sighting, ids):
                    break
            else:
                matches.setdefault(index, []).append((sighting, places))
                break
        else:
            raise problem
    for index, found in matches.items():
        _judge_rope(ropes[index], [each for each, _ in found], torch.cat([p for _, p in found]))


def _judge_rope(description: Description, sightings: list[Sighting], places: Tensor) -> None:
    axes = places.T
    moving = axes[1:] if len(axes) > 2 else axes  # An image is one frame.
    _require((moving.amax(1) > 0).all(), "an axis never advances", Detail)
    _require(len(axes.unique(dim=0)) == len(axes), "two axes have the same positions", Detail)
    if description["positions"] == "grid":
        _require(fills_grid(description, sightings), "the tokens fill no grid", Detail)

    norm = norm_of(sightings)
    claimed = description["qk_norm"] and description["qk_norm"] | {
        "epsilon": float(f"{description['qk_norm']['epsilon']:.3g}")
    }
    _require(claimed == norm, f"the norm is {norm}, not {claimed}", Detail)

    first, second = (each.before.shape[:-1] for each in (sightings * 2)[:2])
    heads, kv_heads = description["heads"], description["kv_heads"]
    counted = any(
        heads in (None, *q) and kv_heads in (None, *k, 1 if len(k) < 3 else None)
        for q, k in ((first, second), (second, first))
    )
    _require(counted, f"heads of {[*first]} and {[*second]} are not {heads} and {kv_heads}", Detail)


def _described_norm(norm: Norm | None, sighting: Sighting) -> Description | None:
    # Without a negative number, a ReLU has come in between.
    if norm is None or norm.width % sighting.head_dim or sighting.before.min() >= 0:
        return None
    scope = "per_head" if norm.width == sighting.head_dim else "across_heads"
    return {
        "scope": scope,
        "epsilon": norm.epsilon,
        "weight_offset": norm.weight_offset,
        "kind": norm.kind,
        "after": norm.after,
        "weight": norm.weights > 0,
        "bias": norm.bias,
        "head_weights": norm.weights > norm.width,
    }


def _reproduce(description: Description, sighting: Sighting, ids: list[Tensor]) -> Tensor:
    """Rotate what the model rotated, and return the positions [vectors, axes] that it took."""
    rope, width = Rope._described(description), sighting.before.size(-1)
    place = f"channels {sighting.offset} to {sighting.offset + width} of {sighting.head_dim}"
    is_slice = (width, sighting.offset) == (rope.rotary_dim, rope.rotary_offset)
    fits = sighting.head_dim == rope.head_dim and (width == rope.head_dim or is_slice)
    _require(fits, f"the model rotates within {place}")

    known = _places_in(ids, len(rope.split)) if sighting.ids is not None else None
    # Dynamic scaling goes by the ids of one rotary module, and a model may have several.
    lengths = {int(each.abs().max()) + 1 for each in ids} or {1}
    before = sighting.before.reshape(1, -1, 1, width).float()
    error = float("inf")
    seen = _in_order_of_input(sighting, description)
    for length in lengths:
        places = _positions(rope, seen, known, length)
        ours = _rotated(rope, before, places, length)
        # The libraries' fp32 angles are off by some 2^-23 of the position.
        rounding = max(1e-5, torch.finfo(seen.after.dtype).eps)
        allowed = (rounding + places.abs().max() * 2.0**-21) * before.abs().max()
        error = min(error, float((ours - seen.after.reshape_as(ours)).abs().max() / allowed))
        if error <= 1:
            return places
    raise Disagreement(f"the result is off by {error:.0f} times the tolerance")


def _is_undone(description: Description, sighting: Sighting, ids: list[Tensor]) -> bool:
    """Whether this is the rotation backwards, as on the output where keys are also values."""
    with suppress(Disagreement):
        _reproduce(description, sighting, [-each for each in ids])
        return True
    return False


def _in_order_of_input(sighting: Sighting, description: Description) -> Sighting:
    """Undo the move of channels that the description says the model makes."""
    if description["model_pairing"] != "interleaved_to_half":
        return sighting
    after = torch.stack(sighting.after.chunk(2, dim=-1), dim=-1).flatten(-2)
    return replace(sighting, after=after)


def _places_in(ids: list[Tensor], axes: int) -> Tensor:
    """The model's positions as [count, axes], with the origin for tokens that it leaves alone."""
    places = [torch.zeros(1, axes)]
    for each in ids:
        leading = each.dim() == 3 and len(each) == axes and each.size(-1) != axes
        _require(axes == 1 or leading or each.size(-1) == axes, f"ids are {[*each.shape]}")
        places.append((each.movedim(0, -1) if leading else each).reshape(-1, axes))
    return torch.cat(places).double().unique(dim=0)


def _rotated(rope: Rope, x: Tensor, places: Tensor, length: int) -> Tensor:
    positions = places.T[:, None] if places.size(1) > 1 else places[:, 0]
    with torch.no_grad():
        return rope(x, positions=positions.long().contiguous(), length=length)


def _pairs(rope: Rope, x: Tensor) -> Tensor:
    start = rope.rotary_offset if x.size(-1) == rope.head_dim else 0
    x = x.reshape(-1, x.size(-1))[:, start : start + rope.rotary_dim].double()
    if rope.interleaved:
        return torch.complex(x[:, 0::2], x[:, 1::2])
    by_axis = rope.description["pairing"] == "half_by_axis"
    sections = x.split([2 * pairs for pairs in rope.split], dim=-1) if by_axis else [x]
    return torch.cat([torch.complex(*each.chunk(2, dim=-1)) for each in sections], dim=-1)


def _positions(rope: Rope, sighting: Sighting, known: Tensor | None, length: int) -> Tensor:
    """For each vector, the position that comes closest to turning it as the model did."""
    axes = len(rope.split)
    steps, ones = torch.eye(axes).double(), torch.ones(1, axes, 1, rope.rotary_dim)
    moved = _pairs(rope, _rotated(rope, ones, 1000 * steps, length))
    speeds = (moved.real != moved.imag) * rope.frequencies(length)
    turns = _pairs(rope, sighting.after) * _pairs(rope, sighting.before).conj()

    def closest(places: Tensor) -> Tensor:
        scores = (turns @ torch.exp(-1j * (places @ speeds)).T).real
        return places[scores.argmax(1)]

    if known is not None:
        return closest(known)
    nearest_first = WHOLE_NUMBERS[WHOLE_NUMBERS.abs().argsort()]
    return sum(closest(nearest_first[:, None] * step) for step in steps)
