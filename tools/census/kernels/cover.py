"""Whether the built `rope-jit precompile --model` names every kernel that a run asked for."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from census.families import table
from census.kernels.watch import Config, Run

OPTIONS = {
    "half": "--dtype bf16",
    "autocast": "--dtype bf16 --autocast",
    "fp32": "--dtype fp32",
    "exact": "--dtype bf16",
}


def missed(run: Run) -> set[str]:
    """Ask for each tower's own config with --only-patch, and for the model's without.

    Kernels of a tower that `describe` refuses do not count, nor then those of the backward.
    """
    towers = [config for config in run.forward.values() if config]
    asked = {name for (name, _), config in run.forward.items() if config}
    if len(towers) == len(run.forward):
        asked |= run.backward
    options = OPTIONS[run.mode]
    fewest = options if run.mode == "exact" else f"{options} --only-patch"
    found = asked.difference(*(_precompiled(_text(each), fewest) for each in towers))
    return found | (asked - _precompiled(_text(run.whole), options) if run.whole else set())


def _text(config: Config) -> str:
    return json.dumps({**config[1], "model_type": config[0], "_class_name": None})


@cache
def _precompiled(config: str, options: str) -> set[str]:
    build = table.FOLDER.parent / os.environ.get("ROPE_JIT_BUILD_DIR", "build/release")
    command = shutil.which("rope-jit", path=build / "bin") or "rope-jit"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        line = f"precompile --model . {options} --backward --arch 90 --cache-dir . --dry-run --json"
        done = subprocess.run([command, *line.split()], cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stderr, end="", flush=True)
        return set()
    return {re.sub(r"-h\d.*", "", row["kernel"]) for row in json.loads(done.stdout)["kernels"]}
