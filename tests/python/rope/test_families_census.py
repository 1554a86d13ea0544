"""A sample of what `python tools/census/families` checks, and that its checks can fail."""

from importlib.metadata import version

import pytest

from rope_jit import _native

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

from census import of_diffusers, of_transformers
from census.families import survey, table, trials, wrappers

# The trials give the libraries fields that they warn about.
pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::diffusers")

SAMPLE = """ernie4_5 falcon hunyuan_v1_dense modernbert olmo2 qwen3 stablelm step3p7
    HunyuanDiT2DModel OmniGenTransformer2DModel ZImageTransformer2DModel""".split()  # noqa: SIM905


def test_each_type_has_one_row_and_is_built_in():
    names = [*table.written(), *(name for group in table.DERIVED for name in table.derived(group))]
    rows = table.everything()
    assert len(names) == len(rows)
    listed = [name for name in names if name[0] != "." and "@no_rope" not in rows[name]]
    assert _native.known_model_types() == sorted(listed)


def test_rows_were_checked_against_the_installed_releases():
    releases = {f"{library} {version(library)}" for library in ("transformers", "diffusers")}
    assert table.derived("checked")[".checked"].keys() == releases


@pytest.mark.parametrize("name", SAMPLE)
def test_rows_are_those_that_the_models_code_gives(name):
    found, stored = survey.examine(name, table.written()), table.everything()
    assert (found.faults, found.notes) == ([], [])
    assert found.rows == {key: stored[key] for key in found.rows}


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "qwen3_omni_moe", "voxtral"])
def test_parts_read_as_the_library_builds_them(name):
    from transformers import CONFIG_MAPPING

    rows = table.everything()
    others = {key: row for key, row in rows.items() if key != name}
    assert wrappers.derive(CONFIG_MAPPING[name], others)[name] == rows[name]
    wrappers.judge(CONFIG_MAPPING[name], rows)


@pytest.fixture(scope="module")
def qwen3():
    (class_and_trials,) = trials.of_folder("qwen3").items()
    return class_and_trials


@pytest.mark.parametrize(
    "mistake",
    [
        {"@interleaved": True},
        {"@theta": 1e4},
        {"@fraction": 0.5},
        {"@norm": "none"},
        {"@norm": ["per_head", "layer"]},
        {"@norm": ["per_head", "after"]},
        {"@norm": ["per_head", "bias"]},
        {"@norm": ["per_head", "head_weights"]},
        {"@epsilon": 1e-6},
        {"@norm_offset": 1},
        {"@alpha": True},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_wrong_row_is_found_out(qwen3, mistake):
    rows, found = table.written(), survey.Findings()
    rows["qwen3"] |= mistake
    survey.check(*qwen3, rows, found)
    assert found.faults


@pytest.mark.parametrize(("library", "least"), [(of_transformers, 185), (of_diffusers, 45)])
def test_most_default_configs_are_described_and_no_type_is_unknown(library, least):
    rows = table.everything()
    outcomes = [survey.outcome(name, rows) for name in library.names()]
    assert sum(outcome in ("described", "partly") for outcome, _ in outcomes) >= least
    assert [reason for _, reason in outcomes if "is unknown" in reason] == []
