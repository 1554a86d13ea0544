"""Derive the families of models/ from transformers and diffusers, and check them against those.

    python tools/census/families [--write] [--rows] [NAME...]

The status is 1 if a description is wrong, or if models/derived/ is out of date without --write.
"""

import argparse
import logging
import sys
import warnings
from argparse import Namespace
from collections import Counter
from importlib.metadata import version
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[2])

from census import of_diffusers, of_transformers  # noqa: E402
from census.families import survey, table, wrappers  # noqa: E402
from census.families.judge import Disagreement  # noqa: E402

OUTCOMES = ("described", "partly", "no RoPE", "refused", "no default")
Groups = dict[str, dict[str, table.Row]]


def parse_options() -> Namespace:
    parser = argparse.ArgumentParser(prog="families", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="folders of transformers, classes of diffusers")
    parser.add_argument("--write", action="store_true", help="update models/derived/")
    parser.add_argument("--rows", action="store_true", help="print what is refused, and why")
    options = parser.parse_args()
    options.models = [
        (library, name)
        for library, source in (("transformers", of_transformers), ("diffusers", of_diffusers))
        for name in source.names()
        if name in options.names or not options.names
    ]
    if unknown := set(options.names) - {name for _, name in options.models}:
        parser.error(f"not among the models that rotate: {', '.join(sorted(unknown))}")
    return options


def add_towers(groups: Groups, options: Namespace) -> list[str]:
    faults, written = [], table.written()
    for library, name in options.models:
        try:
            found = survey.examine(name, written)
        except Exception as error:
            if options.names:
                raise
            found = survey.Findings(faults=[f"{name} needs a recipe; {error!r}"])
        groups[library] |= found.rows
        release = f"{library} {version(library)}"
        groups["checked"] = table.with_checked(groups["checked"], release, found.types)
        faults += found.faults
        for note in (
            found.notes if options.rows or survey.UNEXPLAINED in found.rows.values() else ()
        ):
            print(note, flush=True)
    return faults


def add_wrappers(groups: Groups) -> list[str]:
    faults, written = [], table.written()
    rows = written | groups["transformers"]
    classes = wrappers.classes()
    for name, whole in classes.items():
        for key, row in ({} if name in written else wrappers.derive(whole, rows)).items():
            if key not in written:
                group = "transformers" if key in groups["transformers"] else "wrappers"
                groups[group][key] = rows[key] = row
    for name in classes.keys() & rows.keys():
        try:
            wrappers.judge(classes[name], rows)
        except Disagreement as error:
            faults.append(f"{name}: {error}")
    return faults


def print_coverage(options: Namespace, rows: table.Rows) -> None:
    counts = {library: Counter() for library, _ in options.models}
    for library, name in options.models:
        outcome, reasons = survey.outcome(name, rows)
        counts[library][outcome] += 1
        if options.rows and reasons:
            print(f"{name}: {outcome}: {reasons}")
    print("| Library | Models that rotate |", " | ".join(OUTCOMES), "|")
    print("|---|" + "--:|" * (1 + len(OUTCOMES)))
    for library, own in counts.items():
        cells = f"{library} {version(library)}", own.total(), *(own[each] for each in OUTCOMES)
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    options = parse_options()
    # The trials give the libraries fields that they warn about.
    logging.disable(logging.ERROR)
    warnings.filterwarnings("ignore", module="transformers|diffusers|torch")
    stored = {group: table.derived(group) for group in table.DERIVED}
    groups = {group: dict(rows) if options.names else {} for group, rows in stored.items()}
    groups["wrappers"] = {}
    faults = add_towers(groups, options) + add_wrappers(groups)
    for group, rows in groups.items():
        stale = [key for key in rows | stored[group] if rows.get(key) != stored[group].get(key)]
        if options.write:
            table.write(group, rows)
        elif stale:
            faults.append(f"derived/{group}.jsonc is out of date: {', '.join(sorted(stale))}")
    rows = table.written() | {key: row for own in groups.values() for key, row in own.items()}
    print_coverage(options, rows)
    for fault in faults:
        print(f"FAULT: {fault}")
    sys.exit(bool(faults))


main()
