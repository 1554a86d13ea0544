"""Show whether the kernels of the named workloads have the same machine code as at another commit.

    ./run same-kernels COMMIT [WORKLOAD...]

That builds the command at both commits and starts this script, which compiles every default
variant with each, through the real NVRTC, and compares the instructions. It needs no GPU.
The exit status is 1 if a kernel differs or is gone.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKLOADS = json.loads((Path(__file__).parents[1] / "bench/workloads.json").read_text())
BAD_USAGE = 2  # The command's exit status for a kernel that it does not know.


def output(*words: str | Path) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def variants(command: Path, operation: str, arch: str) -> set[str]:
    """Return the kernels that the runtime may pick, or none if the command lacks the operation."""
    with tempfile.TemporaryDirectory() as empty:
        options = ["--kernel", operation, "--arch", arch, "--cache-dir", empty]
        try:
            listing = output(command, "precompile", *options, "--dry-run", "--json")
        except subprocess.CalledProcessError as error:
            if error.returncode != BAD_USAGE:
                raise
            return set()
    return {row["kernel"] for row in json.loads(listing)["kernels"]}


def instructions(command: Path, kernel: str, arch: str) -> list[str]:
    """Return the SASS instructions of a kernel's entry points."""
    sass = output(command, "source", "--kernel", kernel, "--arch", arch, "--emit", "sass")
    # Constant bank 4 has an address for each global that the source names, used or not. Its slots
    # are renumbered in their order of use, so that naming another constant is no difference.
    slots: dict[str, int] = {}
    sass = re.sub(
        r"c\[0x4\]\[\w+\]", lambda slot: f"global{slots.setdefault(slot[0], len(slots))}", sass
    )
    return re.findall(r"^\s*/\*\w+\*/\s+(.*?)\s*;", sass, re.MULTILINE)


def compare(old: Path, new: Path, operation: str, arch: str) -> list[tuple[str, str]]:
    """Return a verdict and a line for each variant that either command has."""
    before, after = variants(old, operation, arch), variants(new, operation, arch)
    rows = [("new", kernel) for kernel in sorted(after - before)]
    rows += [("gone", kernel) for kernel in (sorted(before - after) if after else [operation])]
    for kernel in sorted(before & after):
        was, now = instructions(old, kernel, arch), instructions(new, kernel, arch)
        if not now:
            sys.exit(f"nvdisasm printed no instruction of {kernel} that this script can read")
        verdict = "same" if was == now else "different"
        rows.append((verdict, f"{kernel} ({len(was)} -> {len(now)} instructions)"))
    return rows


def main() -> int:
    operations = {row["name"]: row["kernel"] for row in WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("old", type=Path, help="rope-jit, as built at the other commit")
    parser.add_argument("new", type=Path, help="rope-jit, as built from this tree")
    parser.add_argument("workloads", nargs="*", help="of bench/workloads.json (default: all)")
    parser.add_argument("--arch", default="sm_90", help="default: sm_90")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.workloads) - set(operations):
        parser.error(f"bench/workloads.json has no {', '.join(sorted(unknown))}")
    chosen = sorted({operations[name] for name in arguments.workloads or operations})
    if triton := importlib.util.find_spec("triton"):  # It has nvdisasm, which a toolkit may lack.
        os.environ["PATH"] += f"{os.pathsep}{Path(str(triton.origin)).parent}/backends/nvidia/bin"

    def compare_one(operation: str) -> list[tuple[str, str]]:
        return compare(arguments.old.resolve(), arguments.new.resolve(), operation, arguments.arch)

    counts: Counter[str] = Counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for rows in pool.map(compare_one, chosen):
            for verdict, line in rows:
                counts[verdict] += 1
                if verdict != "same":
                    print(f"{verdict:9} {line}", flush=True)
    print(f"{arguments.arch}:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return 1 if counts["different"] or counts["gone"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as failure:
        sys.exit(f"{failure}\n{failure.stderr}")
