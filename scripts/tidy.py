"""Run clang-tidy on all C++ of a configured build, the templates included."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = "base|cache|capi|cli|examples|generator|include|measure|models|python|request|runtime"
FOLDERS += "|templates|tests"
# Neither is part of the build.
LOOSE_FILES = ["examples/consumer/main.cpp", "tests/fuzz/readers_fuzzer.cpp"]


def jobs(build: Path) -> list[list[str]]:
    units = [Path(u["file"]) for u in json.loads((build / "compile_commands.json").read_text())]
    own = [unit for unit in units if "nanobind" not in str(unit)]
    found = [["-p", str(build), str(unit)] for unit in own]
    flags = ["--", "-std=c++20", f"-I{ROOT}", f"-I{ROOT}/include"]
    found += [[str(ROOT / name), *flags] for name in LOOSE_FILES]
    device = ["--", "-x", "c++", "-std=c++17", "-Wno-pragma-once-outside-header"]
    device += [f"-I{ROOT}/templates", "-include", str(ROOT / "tests/fake_cuda/prelude.h")]
    found += [[str(header), *device] for header in sorted(ROOT.glob("templates/**/*.cuh"))]
    return found


def passes(arguments: list[str]) -> bool:
    options = [f"--config-file={ROOT}/.clang-tidy", f"--header-filter=^{ROOT}/({FOLDERS})/"]
    result = subprocess.run(
        ["clang-tidy-14", "--quiet", *options, *arguments], capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, jobs(Path(sys.argv[1]).resolve())))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
