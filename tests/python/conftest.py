import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

LOCAL_RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def pytest_configure(config):
    # The engine reads its settings at the first call. Workers of xdist inherit this cache.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="rope-jit-cache-")
        config.add_cleanup(cache.cleanup)
        for name in ("CACHE_PATH", "COMPILE", "TUNE", "CHECK", "LOG", "PDL", "EARLY_TRIGGER"):
            os.environ.pop(f"ROPE_JIT_{name}", None)
        os.environ["ROPE_JIT_CACHE_DIR"] = str(Path(cache.name, "kernels"))
        # Inductor's cache knows nothing of changes to the package's operators.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cache.name, "inductor"))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run_python(tmp_path):
    """Runs source in a new process for each rank, with an empty kernel cache."""

    def run(source, ranks=1, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        paths = [Path(__file__).parent, *(Path(entry).resolve() for entry in sys.path if entry)]
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "ROPE_JIT_CACHE_DIR": str(tmp_path / "cache"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **environment,
        }
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOCAL_RENDEZVOUS]
        command = [sys.executable, *(torchrun if ranks > 1 else ()), str(script)]
        result = subprocess.run(
            command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run
