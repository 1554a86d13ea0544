"""The row of a class that rotates: its fields and defaults, and the traits that fit its trials."""

import inspect
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from census.families.judge import Detail, Disagreement, Refused, fills_grid, judge, norm_of
from census.families.table import Row, Rows, describe, type_of
from census.families.trials import EPSILON, File, Trial, as_file, declared, keyed, norm_choices

# What a row calls each quantity, then what classes do, the most specific first.
NAMES = {
    "hidden_size": "d_model n_embd embed_dim dim model_dim dit_dim",
    "num_attention_heads": "num_heads n_heads n_head dit_heads decoder_num_attention_heads",
    "num_key_value_heads": """num_kv_heads n_kv_heads num_key_value_attention_heads
        decoder_num_key_value_heads""",
    "head_dim": "attention_head_dim kv_channels",
    "rotary_dim": "",
    "qk_nope_head_dim": "",
    "qk_rope_head_dim": "",
    "kv_lora_rank": "",
    "rope_interleave": "",
    "rope_theta": "theta rope_base rotary_embedding_base",
    "max_position_embeddings": "max_seq_len",
    "axes_dims_rope": "axes_dim_rope rope_axes_dim axes_dims axes_dim rope_dim rope_dim_list",
}
THETAS = (10000, 100000)
PLANE = {"@axes": [2, 4, 2]}
AXES: tuple[Row, ...] = (
    PLANE,
    PLANE | {"@ladder": "dealt"},
    PLANE | {"@round_robin": True},
    PLANE | {"@round_robin": True, "@ladder": "shared"},
    PLANE | {"@reversed_axes": True},
    PLANE | {"@reversed_axes": True, "@round_robin": True},
    {"@axes": [3, 6, 2]},
    {"@axes": [3, 8, 3]},
)
INDEXER = {"@name": "indexer", "index_head_dim": None, "index_n_heads": None}
NO_INDEXER = {
    "@name": "indexer",
    "@unsupported": "it has the attention's RoPE on heads of another size; give that RoPE the "
    "rotated channels alone",
}


def derive(owner: type, trials: list[Trial], bases: Rows) -> Row:
    """The first row that passes every trial, or else one that refuses some and is never wrong."""
    name, problems, cautious = type_of(owner), [], None
    for row in _candidates(owner, trials):
        rows = {**bases, name: row}
        passed, refused = 0, False
        try:
            for trial in trials:
                try:
                    judge(rows, name, trial)
                except Refused:
                    if trial is trials[0]:
                        raise
                    refused = True
                passed += 1
            compare_defaults(owner, rows)
        except (Disagreement, Refused) as error:
            change = trials[passed].change if passed < len(trials) else "defaults"
            problems.append((passed, isinstance(error, Detail), f"{change}: {error}"))
        else:
            if not refused:
                return _labelled(owner, rows, trials)
            cautious = cautious or rows
    if cautious:
        return _labelled(owner, cautious, trials)
    raise Disagreement(max(problems, key=lambda problem: problem[:2])[2])


def compare_defaults(owner: type, rows: Rows) -> None:
    """A file with few fields must read as the complete one that the library makes of it."""
    name, fields = type_of(owner), declared(owner)
    sizes = [
        key
        for quantity in ("hidden_size", "num_attention_heads")
        for key in (quantity, *NAMES[quantity].split())
        if type(fields.get(key)) is int
    ]
    for given in ({}, *({key: 2 * fields[key]} for key in sizes), {"num_key_value_heads": None}):
        saved = None
        with suppress(Exception):
            saved = as_file(owner(**given)) if _is_config(owner) else fields | given
        if saved is None or not given.keys() <= fields.keys():
            continue
        few, complete = (describe(rows, name, file)["ropes"] for file in (given, saved))
        # Without its list of layers, a file cannot show that a type of layer is unused.
        if few and any(_bare(rope) not in map(_bare, few) for rope in complete):
            raise Disagreement(f"{given} reads as {few}, but the library makes {complete} of it")


def refused_as_saved(rows: Rows, name: str, trials: list[Trial]) -> dict[str, str]:
    """By trial, why a file with only the class's own fields is refused for one that is not read."""
    own = (trials[0], *(trial for _, trial in _flipped(trials)))
    files = {each.change: each.files[1] for each in own}
    return {
        change: refusal
        for change, file in files.items()
        if (refusal := describe(rows, name, file, strict=True).get("refusal"))
        and describe(rows, name, file)["ropes"]
    }


def _bare(description: dict[str, Any]) -> dict[str, Any]:
    return description | {"dtype": None}


def _is_config(owner: type) -> bool:
    return hasattr(owner, "model_type")


def _candidates(owner: type, trials: list[Trial]) -> Iterator[Row]:
    """The plainest first, so that a trait is there only because a trial needs it."""
    fields = _fields(owner)
    common = _joined(fields, _norm(owner, trials), _needs(owner, trials))
    pairings = [{}] if "rope_interleave" in fields else [{}, {"@interleaved": True}]
    if "qk_rope_head_dim" in fields:
        pairings.append(pairings[-1] | {"@deinterleaves": True})
    choices = (
        [{}, {"num_key_value_heads": ...}] if "num_key_value_heads" in fields else [{}],
        _axes(owner, fields),
        _heads(owner, fields),
        _frequencies(owner, fields),
        _indexers(owner, trials),
        pairings,
    )
    for parts in itertools.product(*choices):
        yield _without_dropped(_joined(common, *parts))


def _without_dropped(row: Row) -> Row:
    """`...` takes a field away."""
    names = {key: own for key, own in row.get("@names", {}).items() if row.get(key) is not ...}
    return {key: own for key, own in (row | {"@names": names or ...}).items() if own is not ...}


def _joined(*parts: Row) -> Row:
    row: Row = {}
    for key, value in itertools.chain.from_iterable(part.items() for part in parts):
        row[key] = row.get(key, {}) | value if key == "@names" else value
    return dict(sorted(row.items(), key=lambda item: (item[0] != "@like", item[0][0] != "@")))


def _field(owner: type, quantity: str, name: str) -> Row:
    """The class's field `name` as a row's `quantity`. Given beside it, an alias wins."""
    renamed = getattr(owner, "attribute_map", {})
    aliases = [key for key, to in renamed.items() if to == name]
    spellings = [*aliases, *([renamed[name]] if name in renamed else []), name]
    names = {"@names": {quantity: spellings}} if spellings != [quantity] else {}
    return {quantity: declared(owner)[name]} | names


def _fields(owner: type) -> Row:
    known, found = declared(owner), []
    for quantity, others in NAMES.items():
        if name := next((each for each in (quantity, *others.split()) if each in known), None):
            found.append(_field(owner, quantity, name))
    row = _joined(*found)
    row.pop("rotary_dim" if "rope_parameters" in known else "max_position_embeddings", None)
    if "qk_rope_head_dim" in row:
        row = {key: value for key, value in row.items() if key not in ("head_dim", "hidden_size")}
        del row["num_key_value_heads"]
        row["@kv_heads"] = 1
    return row


def _heads(owner: type, fields: Row) -> list[Row]:
    if "qk_rope_head_dim" in fields:
        return [{}]
    if "head_dim" in fields:
        return [{}, {"head_dim": ...}]
    if _is_config(owner):  # Most classes take a head_dim that they do not declare.
        return [{"head_dim": None}, {}]
    return [{}]


def _frequencies(owner: type, fields: Row) -> list[Row]:
    if "rope_parameters" not in declared(owner):
        thetas = [{}] if "rope_theta" in fields else [{"@theta": theta} for theta in THETAS]
        return [theta | part for part in ({}, {"@fraction": 0.5}) for theta in thetas]
    usual = as_file(owner()).get("rope_parameters") or {}
    base = {"@like": ".scaled" if owner.default_rope_type == "default" else ".axial"}
    theta = owner.default_theta if isinstance(owner.default_theta, int | float) else None
    if keyed(usual):
        whole = base | {"rope_parameters": usual, "rope_theta": None}
        return [whole, whole | {"partial_rotary_factor": None}]
    lifted = ("rope_theta", "partial_rotary_factor")
    rest = {key: value for key, value in usual.items() if key not in lifted}
    scaling = {"rope_parameters": rest} if "factor" in rest else {}
    apart = base | scaling | {"rope_theta": usual.get("rope_theta", theta)}
    whole = base | {"rope_parameters": usual, "rope_theta": theta}
    fraction = {"partial_rotary_factor": usual.get("partial_rotary_factor")}
    return [
        apart,
        apart | fraction,
        whole,
        whole | {"partial_rotary_factor": None},
        apart | fraction | {"@names": {"partial_rotary_factor": []}},
        apart | {"@alpha": True},
    ]


def _axes(owner: type, fields: Row) -> list[Row]:
    if "axes_dims_rope" in fields:  # Some classes mean something else by such a name.
        return [{}, PLANE, PLANE | {"axes_dims_rope": ...}]
    # The default sections stand in the code of the model, not of its config.
    module = owner.__module__.replace(".configuration_", ".modeling_")
    source = Path(find_spec(module).origin).read_text("utf-8") if _is_config(owner) else ""
    written = re.findall(r'"mrope_section", (\[[\d, ]+\])', source + inspect.getsource(owner))
    lists = [declared(owner).get("mrope_section"), *map(json.loads, dict.fromkeys(written))]
    sections = [{"mrope_section": sizes} for sizes in lists if sizes]
    aliases = {"@scalings": {"mrope": "default"}} if _is_config(owner) else {}
    orders = ({}, {"@round_robin": True})
    # Any row takes the sections of a file, so those with the class's default must come first.
    return [*(each | order | aliases for each in sections for order in orders), {}, *AXES]


def _indexers(owner: type, trials: list[Trial]) -> list[Row]:
    if all(each.layer != "indexer" for each in trials[0].sightings):
        return [{}]
    own = INDEXER | {key: value for key, value in declared(owner).items() if key in INDEXER}
    if "rope_interleave" in declared(owner):  # That is about the attention alone.
        own["@names"] = {"rope_interleave": []}
        own["rope_interleave"] = None
    options = [
        own | {"@interleaved": interleaved, "@last": last}
        for interleaved, last in itertools.product((False, True), repeat=2)
    ]
    return [{"@layers": [{"@name": "attention"}, each]} for each in (*options, NO_INDEXER)]


def _flipped(trials: list[Trial]) -> Iterator[tuple[str, Trial]]:
    """The trials that flip a switch, by its name."""
    return ((each.change, each) for each in trials if type(each.files[1].get(each.change)) is bool)


def _norm_words(norm: dict[str, Any] | None) -> str | list[str] | None:
    if norm is None:
        return None
    traits = {norm["kind"]: norm["kind"] != "rms", "weightless": not norm["weight"]}
    traits |= {key: norm[key] for key in ("bias", "head_weights", "after")}
    words = [word for word, holds in traits.items() if holds]
    return [norm["scope"], *words] if words else norm["scope"]


def _norm(owner: type, trials: list[Trial]) -> Row:
    def seen(trial: Trial) -> dict[str, Any] | None:
        sightings = [each for each in trial.sightings if each.layer != "indexer"]
        return norm_of(sightings) if sightings else None

    normed = [trial for trial in trials if seen(trial)]
    if not normed:
        return {}
    telling = next((trial for trial in normed if trial.change == "numbers"), normed[0])
    norm, file = seen(telling), telling.files[1]
    row = {"@norm": _norm_words(norm)}
    if norm["weight_offset"]:
        row["@norm_offset"] = norm["weight_offset"]
    sources = [key for key in filter(EPSILON.fullmatch, file) if file[key] == norm["epsilon"]]
    sources = [key for key in sources if key in declared(owner)]
    row |= _field(owner, "rms_norm_eps", sources[0]) if sources else {"@epsilon": norm["epsilon"]}
    for choice in norm_choices(file):
        words = {trial.files[1][choice]: _norm_words(seen(trial)) for trial in trials}
        if len(set(map(str, words.values()))) > 1:
            del row["@norm"]
            norms = {"@norms": {name: own for name, own in words.items() if own}}
            row = _joined(row, norms, _field(owner, "qk_norm", choice))
    for switch, trial in _flipped(trials):
        if trial.sightings and bool(seen(trial)) != bool(seen(trials[0])):
            condition = "@when" if trial.files[1][switch] == bool(seen(trial)) else "@unless"
            row |= {condition: {"@norm": switch}, switch: declared(owner)[switch]}
    return row


def _needs(owner: type, trials: list[Trial]) -> Row:
    first: File = trials[0].files[1]
    needs = {key: value for key, value in first.items() if value in ("rope", "rotary")}
    needs = {key: value for key, value in needs.items() if "position" in key}
    needs |= {switch: first[switch] for switch, trial in _flipped(trials) if not trial.sightings}
    return {"@needs": needs} | {key: declared(owner)[key] for key in needs} if needs else {}


def _labelled(owner: type, rows: Rows, trials: list[Trial]) -> Row:
    """The row with its tower's name and idle switches, and without what its base says already."""
    name = type_of(owner)
    # A switch whose trial the row passes without reading it does not change the rotation.
    idle = sorted(refused_as_saved(rows, name, trials).keys() - {trials[0].change})
    row = rows[name] | ({"@idle": idle} if idle else {})
    rope = describe(rows, name, trials[0].files[0])["ropes"][0]
    if not _is_config(owner):
        grid = {"@grid": True} if fills_grid(rope, trials[0].sightings) else {}
        return _joined({"@tower": "transformer"}, grid, row)
    tower = "vision" if len(rope["split"]) > 1 else "encoder"
    has_words = any("vocab" in key for key in declared(owner))
    is_text = "mrope_section" in row or (has_words and "vision" not in name)
    row = _joined({"@tower": "text" if is_text else tower}, row)
    base = rows.get(row.get("@like"), {})
    return {key: value for key, value in row.items() if base.get(key, ...) != value}
