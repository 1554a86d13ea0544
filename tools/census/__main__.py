"""Patch a tiny random model of everything in transformers and diffusers that rotates.

    python tools/census [--library diffusers] [--sample 20 --seed 1] [--exact] [--rows] [NAME...]

Outputs and gradients are compared on the CPU; with --exact, the bits of the outputs. The status
is 1 if a result is wrong, a report is untrue, `patch` warned, or a model no longer reaches what
outcomes.txt has for it. --update writes that file anew.
"""

import argparse
import sys
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from census import outcomes  # noqa: E402
from census.compare import LIBRARIES, Row, examine, models  # noqa: E402


def parse_options() -> Namespace:
    parser = argparse.ArgumentParser(prog="census", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="folders of transformers, classes of diffusers")
    parser.add_argument("--library", choices=LIBRARIES)
    parser.add_argument("--sample", type=int, help="this many models of each library")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--exact", action="store_true", help="patch bf16 models with exact=True")
    parser.add_argument("--rows", action="store_true", help="print each model, and what was left")
    parser.add_argument("--update", action="store_true", help="write outcomes.txt")
    options = parser.parse_args()
    chosen = models(
        [options.library] if options.library else LIBRARIES, options.sample, options.seed
    )
    options.models = [each for each in chosen if each[1] in options.names or not options.names]
    if unknown := set(options.names) - {name for _, name in options.models}:
        parser.error(f"not among the chosen models that rotate: {', '.join(sorted(unknown))}")
    return options


def print_row(row: Row) -> None:
    outcome = "fused" if row.fused else "taken" if row.taken else "left"
    missed = ", though it has a norm" * (row.has_norm and not row.fused)
    print(f"{row.name}: {outcome}{missed}; launches: {row.launches}")
    if row.passes:
        print(f"    other passes: {', '.join(dict.fromkeys(row.passes))}")
    for text in (*row.left, *row.surprises, *(f"FAULT: {each}" for each in row.faults)):
        print(f"    {text}", flush=True)


def print_coverage(rows: list[Row]) -> None:
    print("| Library | Models that rotate | Taken | In one pass | With a norm | Fused | Faults |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for library in dict.fromkeys(row.library for row in rows):
        own = [row for row in rows if row.library == library]
        normed = [row for row in own if row.has_norm]
        taken = sum(r.taken for r in own), sum("one-pass" in r.reached for r in own)
        counts = len(own), *taken, len(normed), sum(r.fused for r in normed)
        cells = f"{library} {version(library)}", *counts, sum(bool(r.faults) for r in own)
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    options, rows = parse_options(), []
    for library, name in options.models:
        try:
            row = examine(library, name, options.exact)
        except Exception as error:
            if options.names:
                raise
            row = Row(library, name, options.exact, faults=[repr(error)])
        row.faults += [] if options.update else [f"no longer {each}" for each in row.lost()]
        rows.append(row)
        if options.rows or row.faults:
            print_row(row)
    print_coverage(rows)
    if options.update:
        outcomes.update([(row.name, row.reached) for row in rows], options.exact)
    sys.exit(any(row.faults for row in rows))


main()
