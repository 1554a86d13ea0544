"""A precompiled model runs with no compiler."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from command import clean_environment

# One for each way in which `patch` meets a table.
FAMILIES = """llama qwen3 gemma3_text phi gpt_neox cohere glm4 gpt_oss gptj codegen llama4_text
    deepseek_v2 deepseek_v3 qwen2_vl qwen3_next persimmon hunyuan_v1_dense wan_repository
    llama+autocast qwen3+autocast cohere+autocast wan_repository+autocast"""
DIFFUSION = "wan flux qwen_image wan+autocast"
QUICK = {"FAKE_CUDA_EXECUTE": "0", "ROPE_JIT_TUNE": "off"}


def installed(package):
    return importlib.util.find_spec(package) is not None


def deploy(mode, folder, names, environment):
    if not installed("transformers"):
        pytest.skip("needs transformers")
    script = Path(__file__).with_name("deployed.py")
    words = [sys.executable, script, mode, folder, *names]
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=500)
    for path in folder.glob("*/shipped-*"):
        path.chmod(0o700)
    reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert [report["model"] for report in reports] == names, result.stderr
    for report in reports:
        assert report["launches"] > report["patched"] > 0, report
        assert report["cache_hits"] > report["compiles"] == 0, report


def test_precompile_covers_every_call_of_rope_and_patch(gpu):
    names = FAMILIES.split() + (DIFFUSION.split() if installed("diffusers") else [])
    deploy("fake", gpu.folder, names, gpu.environment | QUICK)


def test_precompile_covers_the_calls_of_a_server(gpu):
    pytest.importorskip("transformers")
    words = [sys.executable, Path(__file__).with_name("served.py"), gpu.folder]
    result = subprocess.run(words, env=gpu.environment | QUICK, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "qwen2_vl"])
def test_a_shipped_cache_serves_a_model_on_a_real_gpu(tmp_path, name):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    deploy("cuda", tmp_path, [name], clean_environment())
