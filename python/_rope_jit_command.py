"""Starts the `rope-jit` program that the wheel holds.

This module stands beside the package because importing that imports PyTorch, which takes seconds.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path

# Where NVIDIA's wheels put NVRTC, by CUDA's major version.
_NVRTC_FOLDERS = {"13": "cu13/lib", "12": "cuda_nvrtc/lib"}


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def nvrtc_directories(cuda_version: str | None = None) -> list[Path]:
    """Return the folders of NVIDIA's wheels that hold NVRTC, that of `cuda_version` first."""
    majors = sorted(_NVRTC_FOLDERS, key=lambda major: not (cuda_version or "").startswith(major))
    roots = _package_folders("nvidia")
    folders = [root / _NVRTC_FOLDERS[major] for major in majors for root in roots]
    return [folder for folder in folders if any(folder.glob("libnvrtc.so*"))]


def main() -> None:
    """Replace this process by the program."""
    if not os.environ.get("ROPE_JIT_NVRTC") and (folders := nvrtc_directories()):
        os.environ["ROPE_JIT_NVRTC"] = os.pathsep.join(map(str, folders))
    program = Path(__file__).parent / "rope_jit" / "bin" / "rope-jit"
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(program, ["rope-jit", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"rope-jit: cannot start {program}: {error.strerror}; reinstall the package")
