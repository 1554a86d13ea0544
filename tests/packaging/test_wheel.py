"""A wheel, built from the checkout and installed away from it."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = """
import importlib.metadata, importlib.resources, sys, torch, rope_jit.compat.wan
assert rope_jit.__file__.startswith(sys.argv[1]), rope_jit.__file__
assert importlib.resources.files("rope_jit").joinpath("py.typed").is_file()
y = rope_jit.apply(torch.tensor([[[1.0, 0.0]]]), frequencies=torch.ones(1), offset=5)
torch.testing.assert_close(y, torch.tensor([[[0.283662, -0.958924]]]))
assert rope_jit.__version__ == importlib.metadata.version("rope-jit")
print(rope_jit.__version__)
"""
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("rope_jit.plot", run_name="__main__")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("wheel") / "site"


@pytest.fixture(scope="module")
def run(site):
    """Runs a command beside the installed wheel."""

    def run(*command, **variables):
        environment = {**os.environ, "PYTHONPATH": str(site), "ROPE_JIT_NVRTC": "", **variables}
        result = subprocess.run(
            command, cwd=site.parent, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    pip = (sys.executable, "-m", "pip")
    # In isolation, as `pip install .` builds it, so that a missing build requirement shows.
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    run(*pip, "install", "--no-deps", "--target", site, *site.parent.glob("dist/*.whl"))
    return run


def test_the_installed_wheel_has_the_package_and_the_command(run, site):
    version = run(sys.executable, "-c", CHECK, site).stdout.strip()
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    ran = "counts = rope_jit.statistics(); assert counts.launches + counts.host_calls > 0"
    run(sys.executable, "-c", "\n".join([*examples, "import rope_jit", ran]))

    command = site / "bin/rope-jit"
    started = run(command, "--version", PYTHONPROFILEIMPORTTIME="1")
    assert version in started.stdout
    assert "torch" not in started.stderr
    # PTX takes NVRTC, which only the launcher can find among the wheels.
    assert ".entry" in run(command, "source", "--head-dim=64", "--emit=ptx", "--arch=sm_90").stdout


def test_a_c_program_builds_against_the_wheel(run, site):
    prefix = Path(run(site / "bin/rope-jit", "--prefix").stdout.strip())
    assert (prefix / "include/dlpack/dlpack.h").is_file()
    run(
        "cmake",
        "-S",
        ROOT / "examples/decode",
        "-B",
        "decode",
        "-GNinja",
        f"-Dropejit_ROOT={prefix}",
    )
    run("cmake", "--build", "decode")
    printed = run("decode/decode").stdout
    for step, position in enumerate(range(100, 103), 1):
        k = (math.cos(position) - math.sin(position)) / 2
        assert f"{position}: q {-k:.4f}, cached k {k:.4f}, cached v {step:.4f}" in printed


def test_the_wheel_holds_the_engine_once(run, site):
    files = [path for path in (site / "rope_jit").rglob("*") if path.is_file()]
    for text in (b"__grid_constant__", b"ROPE_JIT_COMPILE is off"):
        assert [path.name for path in files if text in path.read_bytes()] == ["libropejit.so"]


def test_plot_needs_no_pytorch(run, site):
    row = {"workload": "decode", "copy_ratio": 0.9, "status": "right", "met": True}
    document = {"command": "bench", "mode": "speed", "gpu": "A GPU", "results": [row]}
    (site.parent / "bench.json").write_text(json.dumps(document))
    run(sys.executable, "-c", WITHOUT_TORCH, "bench.json")
    assert (site.parent / "bench.png").read_bytes().startswith(b"\x89PNG")
