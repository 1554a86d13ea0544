import json
import os
import pty
import re
import subprocess

import pytest
from command import LLAMA, NO_NVRTC, PLAIN, PROGRAM, ROOT, operation_of, write_kernel, write_tuning

ONE_TOKEN = "bench --sweep tokens/1-in-place"


def test_lists_are_multiplied_out_and_what_is_there_is_skipped(cli):
    line = "precompile --head-dim 64,128 --dtype fp16,bf16 --arch sm_80,sm_90"
    planned = cli.json(f"{line} --dry-run")["kernels"]
    assert not cli.cache.exists()
    first = cli.json(line)
    built = {(entry["name"], entry["arch"]) for entry in cli.entries()}
    assert built == {(kernel["kernel"], kernel["arch"]) for kernel in planned}
    assert {(operation_of(name), arch) for name, arch in built} == {
        (f"d{size}-half-{dtype}-linear-cos_sin.fp32-w8", arch)
        for size in (64, 128)
        for dtype in ("fp16", "bf16")
        for arch in ("sm_80", "sm_90")
    }
    assert (first["compiled"], first["present"]) == (len(built), 0)
    assert f"0 compiled, {len(built)} already there" in cli(line, **NO_NVRTC).stdout

    next(cli.cache.iterdir()).write_bytes(b"RJKERNEL")
    assert cli.json(line)["compiled"] == 1


def test_real_nvrtc_fills_a_new_directory_even_with_compiling_off(real):
    line = f"precompile --kernel {PLAIN}-h1 --arch 75,120 -j 2 --cache-dir made/here"
    result = real(line, ROPE_JIT_LOG="1", ROPE_JIT_COMPILE="off")
    assert result.stderr.count("compiled: ") == 2
    assert [entry["image"] for entry in real.entries(cache="made/here")] == ["cubin"] * 2


def test_the_driver_is_opened_only_to_find_the_architecture(gpu):
    def opens_driver(line):
        return "scripted_cuda/libcuda.so.1" in gpu(line, LD_DEBUG="files").stderr

    assert opens_driver("precompile --head-dim 64")
    assert not opens_driver("precompile --head-dim 64 --arch 80")
    assert {entry["arch"] for entry in gpu.entries()} == {"sm_80", "sm_90"}


def test_the_command_in_a_miss_fills_the_gap(gpu):
    message = gpu(ONE_TOKEN, status=1, ROPE_JIT_COMPILE="off").stderr
    gpu(re.search(r"Run: rope-jit (.*)", message)[1])
    log = gpu(ONE_TOKEN, ROPE_JIT_COMPILE="off", ROPE_JIT_LOG="1", **NO_NVRTC).stderr
    assert "cache hit: " in log


def test_a_cache_is_complete_without_the_read_only_ones(cli):
    cli("precompile --head-dim 128 --arch 90 --cache-dir other")
    write_tuning(cli.folder / "other", f"{PLAIN}-h7")
    write_tuning(cli.folder / "other", f"{PLAIN.replace('128', '64')}-h7")
    cli("precompile --head-dim 128 --arch 90", ROPE_JIT_CACHE_PATH="other")
    assert cli.names() == cli.names(cache="other") | {f"{PLAIN}-h7"}


def test_from_rebuilds_an_old_cache_with_its_tunings(cli):
    old, tuned = cli.folder / "old", "d64-half-fp16-ids-cos_sin.fp32-w8-h8-stream_both"
    write_kernel(old, f"{PLAIN}-h3")
    write_tuning(old, tuned)
    assert cli.json("precompile --from old --arch 90,100")["tunings_carried"] == 1
    cli(f"precompile --kernel {PLAIN},{operation_of(tuned)} --arch 90 --cache-dir defaults")
    assert cli.names() == cli.names(cache="defaults") | {f"{PLAIN}-h3", tuned}
    assert {entry["arch"] for entry in cli.entries()} == {"sm_90", "sm_100"}
    assert cli.names("tuning") == {tuned}

    write_tuning(cli.cache, tuned, block_size=512)
    cli("precompile --from old")
    assert "sm_80" in {entry["arch"] for entry in cli.entries()}
    assert [entry["block_size"] for entry in cli.entries("tuning")] == [512]


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 1), ("0.1.1", 2), ("0.2.0", 1)])
def test_a_released_cache_opens_and_serves_again_after_from(gpu, release, count):
    # Each release wrote its files, with a block size of 256 as the winner. Never regenerate them.
    released = ROOT / f"tests/formats/release-{release}"
    old = gpu.entries(cache=released)
    assert [entry["state"] for entry in old] == ["outdated"] * count
    assert [entry["state"] for entry in gpu.entries("tuning", cache=released)] == ["intact"]
    gpu("precompile --from", released)
    rebuilt = {(entry["name"], entry["arch"], entry["state"]) for entry in gpu.entries()}
    assert {(entry["name"], entry["arch"], "intact") for entry in old} <= rebuilt
    gpu("precompile --arch 90 --from", released)
    (row,) = gpu.json(ONE_TOKEN, ROPE_JIT_COMPILE="off", **NO_NVRTC)["results"]
    assert (row["status"], row["block_size"]) == ("right", 256)


def test_from_builds_what_it_can_read_and_fails_for_the_rest(cli):
    write_kernel(cli.cache, f"{PLAIN}-h3")
    newer = write_kernel(cli.cache, f"{PLAIN}-h5", version=2)
    assert f"{newer.name}: it is newer" in cli("precompile --from cache", status=1).stderr
    states = {(entry.get("name"), entry["state"]) for entry in cli.entries()}
    assert {(f"{PLAIN}-h3", "outdated"), (f"{PLAIN}-h3", "intact"), (None, "newer")} <= states
    assert "no cache with kernels" in cli.refusal("precompile --from typo", status=1)


def test_a_model_takes_its_dtype_from_the_config_or_the_option(cli):
    def operations(options):
        kernels = cli.json(f"precompile --model . --arch 90 --dry-run {options}")["kernels"]
        return {operation_of(kernel["kernel"]) for kernel in kernels}

    assert "d64-half-fp16-linear-cos_sin.fp16-per_channel-w8" in operations("")
    assert "d64-interleaved-fp16-linear-cos_sin.fp16-per_channel-w8" in operations("--interleaved")
    assert not any("conj" in name for name in operations(""))
    assert "d32-half-conj-bf16-ids-frequencies.fp64-w8" in operations(
        "--backward --dtype bf16 --head-dim 32"
    )


@pytest.mark.parametrize(
    ("config", "kernel"),
    [
        (
            {"model_type": "qwen3", "head_dim": 40},
            "d40-half-fp16_by_fp16-linear-cos_sin.fp16-per_channel-head_norm-w4",
        ),
        (
            {"_class_name": "ZImageTransformer2DModel"},
            "d128-interleaved-fp16_by_fp16-linear-complex.fp32-head_norm-w8",
        ),
    ],
)
def test_only_patch_builds_a_few_of_the_model_s_kernels(cli, config, kernel):
    def operations(options):
        line = f"precompile --model . --dtype fp16 --arch 90 --dry-run {options}"
        return {operation_of(row["kernel"]) for row in cli.json(line)["kernels"]}

    (cli.folder / "config.json").write_text(json.dumps(config))
    few = operations("--only-patch")
    assert kernel in few
    assert len(few) <= 2
    assert few < operations("")


def test_only_patch_needs_a_record(cli):
    (cli.folder / "config.json").write_text(json.dumps({**LLAMA, "model_type": "novel"}))
    line = "precompile --model . --pairing half --arch 90 --dry-run"
    assert "cos_sin.fp16-per_channel" in cli(line).stdout
    assert "not on record" in cli.refusal(f"{line} --only-patch", status=1)


def test_failures_are_told_once(cli):
    line = "precompile --head-dim 32,64,128 --arch 90"
    assert cli.refusal(line, status=1, **NO_NVRTC).count("was not found") == 1
    assert "cannot write to" in cli.refusal(f"{line} --cache-dir config.json", status=1)
    assert "--cache-dir" in cli.refusal(
        line, status=1, ROPE_JIT_CACHE_DIR="", XDG_CACHE_HOME="", HOME=""
    )


def test_an_unknown_architecture_gets_ptx_and_a_message(cli):
    assert "does not know sm_130" in cli("precompile --head-dim 64 --arch 130").stderr
    assert {entry["image"] for entry in cli.entries()} == {"ptx"}


def test_progress_shows_only_on_a_terminal(cli):
    line = f"precompile --kernel {PLAIN}-h1 --arch 80,90"
    assert cli(line).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run([PROGRAM, *line.split()], env=cli.environment, stderr=terminal, check=True)
    os.close(terminal)
    shown = os.read(screen, 4096)
    os.close(screen)
    assert b"[1/2]" in shown
