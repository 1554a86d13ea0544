"""Run clang-tidy on all C++ of a configured build, the templates included."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = "base|cache|cli|examples|generator|include|measure|models|python|runtime|tests"
# Neither is part of the build.
LOOSE_FILES = ["examples/consumer/main.cpp", "tests/fuzz/readers_fuzzer.cpp"]
# Templates are no programs by themselves. These kernels hold every one of them between them.
KERNELS = [
    "d64-half-fp16.fp16_to_e4m3-ids-robin12.10.10-frequencies.fp64-slots-w8",
    "d64-half-bf16-packed-angles.fp32-per_channel-sum-w8",
    "d64-interleaved-bf16_by_bf16-grid-split12.10.10-complex.fp32-token_norm-w8",
    "d64-interleaved-conj-bf16_by_bf16-linear-matrices.fp32-head_norm-backward-w8",
    "d64-half-bf16-linear-cos_sin.bf16-w8",
]


def jobs(build: Path) -> list[list[str]]:
    units = [Path(u["file"]) for u in json.loads((build / "compile_commands.json").read_text())]
    own = [unit for unit in units if "nanobind" not in str(unit)]
    found = [["-p", str(build), str(unit)] for unit in own]
    flags = ["--", "-std=c++20", f"-I{ROOT}", f"-I{ROOT}/include"]
    found += [[str(ROOT / name), *flags] for name in LOOSE_FILES]
    for index, kernel in enumerate(KERNELS):
        source = build / f"tidy_kernel_{index}.cpp"
        command = [build / "bin/rope-jit", "source", "--kernel", kernel]
        source.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        prelude = ROOT / "tests/fake_cuda/prelude.h"
        found.append([str(source), "--", "-std=c++17", "-include", str(prelude)])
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
