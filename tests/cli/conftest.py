import json

import pytest
from command import FAKE_GPU, FAKE_NVRTC, LLAMA, PROGRAM, Command


@pytest.fixture
def real(tmp_path):
    """The command with the real NVRTC and no GPU. Its folder holds a config.json."""
    assert PROGRAM.exists(), "build rope-jit, or name its build directory in ROPE_JIT_BUILD_DIR"
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return Command(tmp_path)


@pytest.fixture
def cli(real):
    """The same with the fake NVRTC."""
    return Command(real.folder, **FAKE_NVRTC)


@pytest.fixture
def gpu(real):
    """The same with the fake GPU, which takes rules as scripted_cuda.cpp explains."""
    return Command(real.folder, **FAKE_GPU)
