"""Record which kernels `patch` runs in each family, and check `precompile --model` against them.

    python tools/census/kernels [--write] [NAME...]

Without --write, the status is 1 if the built command misses a kernel of a forward or a backward.
"""

import argparse
import logging
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[2])

from census.compare import models  # noqa: E402
from census.families import table  # noqa: E402
from census.kernels import cover, patterns, watch  # noqa: E402


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="kernels", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="folders of transformers, classes of diffusers")
    parser.add_argument("--write", action="store_true", help="update models/derived/kernels.jsonc")
    options = parser.parse_args()
    options.all = [name for _, name in models()]
    if unknown := set(options.names) - set(options.all):
        parser.error(f"not among the models that rotate: {', '.join(sorted(unknown))}")
    return options


def outcome(name: str, runs: list[watch.Run]) -> str:
    if not any(run.whole or any(run.forward.values()) for run in runs):
        return "not described"
    missed = {f"{run.mode}: {kernel}" for run in runs for kernel in cover.missed(run)}
    for text in sorted(missed):
        print(f"FAULT: {name} in {text}", flush=True)
    if missed:
        return "faults"
    if not any(run.forward for run in runs):
        return "left by patch"
    return "covered" if all(all(run.forward.values()) for run in runs) else "covered if described"


def main() -> None:
    options, rows = parse_options(), table.everything()
    os.environ["ROPE_JIT_LOG"] = "on"
    # The trials give the libraries fields that they warn about.
    logging.disable(logging.ERROR)
    warnings.filterwarnings("ignore", module="transformers|diffusers|torch")
    runs = {name: [*watch.runs_of(name, rows)] for name in options.names or options.all}
    if options.write:
        kept = patterns.stored() if options.names else {}
        patterns.store(kept | patterns.derive(run for own in runs.values() for run in own))
        return
    counts = Counter(outcome(name, own) for name, own in runs.items())
    print(", ".join(f"{count} {text}" for text, count in counts.most_common()))
    sys.exit(counts["faults"] > 0)


main()
