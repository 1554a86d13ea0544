"""A sample of what `python tools/census/kernels` checks, and that its check can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("transformers")


from census.families import table
from census.kernels import cover, patterns, watch

SAMPLE = """minimax_m2 muse_spark Kandinsky5Transformer3DModel PRXTransformer2DModel
    StableAudio3DiTModel""".split()  # noqa: SIM905


def test_precompile_names_the_kernels_that_patched_models_ask_for():
    # In a process of its own, since the engine's log is switched on before its first call.
    words = [sys.executable, Path(cover.__file__).parent, *SAMPLE]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.stdout == f"{len(SAMPLE)} covered\n", result.stderr


def test_a_kernel_that_precompile_misses_is_found_out():
    config = "llama", {"hidden_size": 256, "num_attention_heads": 4}
    usual = "d64-half-bf16-linear-cos_sin.bf16-per_channel-w8"
    other = usual.replace("half", "interleaved")
    run = watch.Run("nothing", "half", forward={(usual, json.dumps([])): config}, backward={other})
    assert cover.missed(run) == {other}


def test_each_tower_that_the_census_runs_has_a_record():
    rows = table.everything()
    checked = {kind for kinds in rows[".checked"].values() for kind in kinds}
    described = {kind for kind in checked if table.describe(rows, kind, {})["ropes"]}
    towers = {kind for kind in described if "@parts" not in table.completed(rows, kind)}
    assert towers - patterns.stored().keys() == set()
