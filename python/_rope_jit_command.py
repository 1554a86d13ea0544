"""Starts the `rope-jit` program that the wheel holds.

This module stands beside the package because importing that imports PyTorch, which takes seconds.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path

# Where NVIDIA's wheels put NVRTC 13 and 12. The engine chooses by the driver's version.
_NVRTC_FOLDERS = ("cu13/lib", "cuda_nvrtc/lib")


def nvrtc_directories() -> list[Path]:
    """Return the folders of NVIDIA's wheels that hold NVRTC."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or ()
    folders = [Path(root, folder) for root in roots for folder in _NVRTC_FOLDERS]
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
