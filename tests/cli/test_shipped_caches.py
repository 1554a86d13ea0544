"""What tells an operator, before and after shipping, that an image cannot serve."""

import json
import os
import re
import shlex
import subprocess

import pytest
from command import LLAMA, NO_NVRTC, PLAIN, PROGRAM, write_kernel, write_tuning

CALL = "bench --sweep tokens/1-in-place"
OFF = {"ROPE_JIT_COMPILE": "off", **NO_NVRTC}


def test_check_fails_until_every_kernel_is_there(cli):
    line = "precompile --head-dim 64 --arch 80"
    result = cli(f"{line} --check", status=1, **NO_NVRTC)
    assert (result.stdout.count("missing"), "3 of 3 kernels" in result.stderr) == (3, True)
    assert not cli.cache.exists()
    cli(line)
    cli(f"{line} --check", **NO_NVRTC)
    cli(f"{line},86 --check")
    cli(f"{line},90 --check", status=1)
    write_tuning(cli.cache, f"{PLAIN.replace('128', '64')}-h7")
    assert cli.json(f"{line} --check", status=1)["missing"] == 1


def test_check_looks_where_a_job_would_unless_a_cache_is_named(cli):
    line = "precompile --head-dim 64 --arch 90"
    cli(f"{line} --cache-dir shipped")
    cli(f"{line} --check", ROPE_JIT_CACHE_PATH="shipped")
    cli(f"{line} --check --cache-dir other", status=1, ROPE_JIT_CACHE_PATH="shipped")


@pytest.mark.parametrize(
    ("state", "finding"),
    [
        ("misspelt", "does not exist"),
        ("empty", "has no kernels"),
        ("outdated", "1 outdated"),
        ("other GPU", "for sm_80"),
    ],
)
@pytest.mark.parametrize("line", [CALL, "doctor"])
def test_a_cache_that_cannot_serve_is_named_with_its_remedy(gpu, line, state, finding):
    kernel = gpu.json(f"{CALL} --cache-dir trial", ROPE_JIT_TUNE="off")["results"][0]["kernel"]
    shipped = gpu.folder / "it's shipped"
    if state == "empty":
        shipped.mkdir()
    elif state == "outdated":
        write_kernel(shipped, kernel)
    elif state == "other GPU":
        gpu("precompile --from trial --arch 80 --cache-dir", shipped)
    path = {"ROPE_JIT_CACHE_PATH": str(shipped)}

    result = gpu(line, status=1, **OFF, **path)
    message = result.stdout + result.stderr
    assert f"{gpu.cache} does not exist" in message
    assert re.search(f"{shipped} [^;]*{finding}", message)
    gpu("", *shlex.split(re.search(r"Run: rope-jit (.*)", message)[1]))
    shipped.mkdir(exist_ok=True)
    gpu(line, **OFF, **path)


def test_list_and_verify_cover_the_read_only_caches(cli):
    entry = write_kernel(cli.folder / "shipped", f"{PLAIN}-h1")
    path = {"ROPE_JIT_CACHE_PATH": "shipped"}
    (row,) = cli.json("cache list", **path)["entries"]
    assert (row["cache_dir"], row["file"]) == ("shipped", entry.name)
    assert cli.json("cache list --cache-dir other", **path)["entries"] == []
    cli("cache verify", **path)
    cli("cache clear", **path)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert entry.name in cli("cache verify", status=1, **path).stdout
    assert "typo; check ROPE_JIT_CACHE_PATH" in cli.refusal(
        "cache verify", status=1, ROPE_JIT_CACHE_PATH="shipped:typo"
    )


def test_prune_takes_outdated_kernels_only_when_asked(cli):
    cli("precompile --head-dim 128 --arch 80")
    write_tuning(cli.cache, f"{PLAIN}-h1")
    kept = set(cli.cache.iterdir())
    outdated = write_kernel(cli.cache, f"{PLAIN}-h1")
    cli("cache prune")
    assert outdated.exists()
    cli("cache prune --outdated")
    assert set(cli.cache.iterdir()) == kept


def test_a_model_may_keep_its_norm_weights_in_another_dtype(cli):
    config = {**LLAMA, "model_type": "qwen3", "head_dim": 64}
    (cli.folder / "config.json").write_text(json.dumps(config))

    def kernels(more=""):
        rows = cli.json(f"precompile --model config.json --slots --arch 90 --dry-run {more}")
        return {row["kernel"] for row in rows["kernels"]}

    plain = kernels()
    assert any("fp16_by_fp16" in name and "slots" in name for name in plain)
    wider = {name.replace("_by_fp16", "_by_fp32") for name in plain}
    assert kernels("--weight-dtype fp32") == plain | wider


def test_a_read_only_home_is_named_as_the_cause(cli):
    home = cli.folder / "home"
    home.mkdir(0o555)
    words = [PROGRAM, "precompile", "--head-dim", "64", "--arch", "90"]
    if os.geteuid() == 0:  # Root must give up its right to write anywhere.
        words[:0] = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    variables = {"HOME": str(home), "ROPE_JIT_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    result = subprocess.run(words, env=cli.environment | variables, capture_output=True, text=True)
    assert (result.returncode, "Permission denied" in result.stderr) == (1, True)
