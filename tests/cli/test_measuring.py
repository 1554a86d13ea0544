"""`bench`, `demo` and `doctor`. The fake GPU takes 10 us for a launch and for a copy."""

import csv
import io
import json
import subprocess

import pytest
from command import NO_NVRTC, PROGRAM, ROOT

FEW = "tokens/1-in-place tokens/1-out-of-place tokens/4-in-place"


def test_list_shows_the_table_of_workloads(cli):
    table = json.loads((ROOT / "bench/workloads.json").read_text())
    listed = cli.json("bench --list")["workloads"]
    assert [row["workload"] for row in listed] == [row["name"] for row in table]
    cases = cli.json("bench --list --sweep packed")["workloads"]
    assert {row["workload"].split("/")[0] for row in cases} == {"packed"}


@pytest.mark.parametrize("line", ["bench decode", "bench --latency", "tune decode"])
def test_measuring_needs_a_gpu(cli, line):
    assert "driver" in cli.refusal(line, status=1)


def test_bench_reports_time_bandwidth_and_copy_ratio(gpu):
    report = gpu.json("bench decode", SCRIPTED_CUDA="ids=15")
    assert (report["gpu"], report["driver"], report["nvrtc"]) == ("Fake GPU 90", "13.0", "13.0")
    (row,) = report["results"]
    moved = 64 * (32 + 8) * 128 * 2 * 2
    assert (row["bytes"], row["status"], row["target"], row["met"]) == (moved, "right", 0.72, False)
    measured = row["time_us"], row["gb_per_s"], row["copy_ratio"]
    assert measured == pytest.approx((25, moved / 25e3, 0.4), rel=1e-4)
    assert gpu("bench decode", SCRIPTED_CUDA="ids=15").stdout.splitlines()[1].split()[:5] == [
        "decode",
        "25.00",
        "52",
        "10.00",
        "0.400",
    ]


@pytest.mark.parametrize(("rule", "status"), [("skip", "WRONG"), ("kill", "failed")])
def test_a_bad_case_fails_the_run_and_loses_no_other(gpu, rule, status):
    result = gpu(f"bench --sweep {FEW} --csv", status=1, SCRIPTED_CUDA=f"linear={rule}")
    rows = csv.DictReader(io.StringIO(result.stdout))
    assert [row["status"] for row in rows] == ["right", status, "right"]
    assert "tokens/1-out-of-place: " in result.stderr


def test_the_sweep_sums_up_its_large_cases(gpu):
    cases = "tokens/1-in-place layout/25MB-128-interleaved"
    report = gpu.json(f"bench --sweep {cases}", SCRIPTED_CUDA="ids=90,interleaved=10")
    assert report["summary"] == {
        "cases": 1,
        "median_ratio": pytest.approx(0.5),
        "worst_ratio": pytest.approx(0.5),
        "worst_case": "layout/25MB-128-interleaved",
        "count_table": [],
    }


def test_reader_compares_the_hints_in_use_with_none(gpu):
    tune = "tune decode --heads-per-thread 1 --hints stream_loads --block-size 128"
    gpu(tune, SCRIPTED_CUDA="stream_loads=-5")
    (row,) = gpu.json("bench decode --reader", SCRIPTED_CUDA="-sum-&after:loads=5")["results"]
    assert (row["hints"], row["met"]) == ("stream_loads", False)
    assert (row["hinted_us"], row["unhinted_us"]) == pytest.approx((25, 20), rel=1e-4)


def test_latency_is_of_an_empty_and_then_a_warm_cache(gpu):
    (row,) = gpu.json("bench decode --latency", FAKE_CUDA_EXECUTE="0")["results"]
    assert (row["cold_compiles"], row["compiles"]) == (3, 0)
    assert row["overhead_us"] == pytest.approx(row["warm_call_us"] - row["bare_launch_us"])
    assert not gpu.cache.exists()


def topics(output):
    return {line[:14].strip(): line[14:] for line in output.splitlines()}


def test_demo_without_a_gpu_compiles_and_caches(real):
    result = real("demo", TMPDIR=str(real.folder), ROPE_JIT_LOG="1")
    lines = topics(result.stdout)
    assert "No GPU" in lines
    assert "cubin for sm_90" in lines["Cold compile"]
    assert f"cache hit: {lines['Kernel']}" in result.stderr
    assert [path.name for path in real.folder.iterdir()] == ["config.json"]


def test_demo_shows_each_step_on_a_gpu(gpu):
    result = gpu("demo", SCRIPTED_CUDA="block:64=-2", ROPE_JIT_LOG="1")
    lines = topics(result.stdout)
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == [
        *["compiled"] * 3,
        "tuned",
        *["cache hit"] * 3,
    ]
    assert lines["Kernel"].startswith("d128-interleaved-bf16-grid-split22.21.21-complex.fp64")
    assert lines["Block size"].startswith("64 threads, tuned")
    assert f"all {4680 * 12 * 128} elements" in lines["Error"]
    assert lines["Copy ratio"].startswith("1.250")
    assert {"Cold compile", "Cache hit"} <= lines.keys()


def checks(command, line="", status=1, **variables):
    report = command.json(f"doctor {line}", status=status, **variables)
    assert report["healthy"] == (status == 0)
    return {row["check"]: f"{row['status']}: {row['detail']}" for row in report["checks"]}


def test_doctor_runs_a_checked_kernel_and_changes_nothing(gpu):
    found = checks(gpu, status=0)
    assert found["GPU 0"].startswith("ok: Fake GPU 90, sm_90")
    assert "matched fp64" in found["kernel"]
    assert not gpu.cache.exists()
    assert "wrong results" in checks(gpu, SCRIPTED_CUDA="d128=skip")["kernel"]


def test_doctor_says_how_to_mend_what_is_missing(cli, gpu):
    found = checks(cli)
    assert found["driver"].startswith("problem")
    assert "not run" in found["kernel"]
    assert "pip install nvidia-cuda-nvrtc" in checks(gpu, **NO_NVRTC)["NVRTC"]
    assert "on or off" in checks(gpu, ROPE_JIT_TUNE="maybe")["settings"]
    assert "ROPE_JIT_CACHE_PATH" in checks(gpu, ROPE_JIT_CACHE_PATH="typo")["read-only cache"]
    assert "ROPE_JIT_CACHE_DIR" in checks(gpu, "--cache-dir config.json/x")["cache writing"]
    gpu("precompile --head-dim 64")
    assert checks(gpu, status=0, ROPE_JIT_COMPILE="off", **NO_NVRTC)["NVRTC"].startswith("note")


@pytest.mark.parametrize("blocks", [0, 8])
def test_a_full_disk_is_found_by_doctor_and_fails_other_commands(cli, blocks):
    def on_full_disk(line):
        words = ["sh", "-c", f'ulimit -f {blocks}; exec "$0" {line}', PROGRAM]
        result = subprocess.run(
            words, env=cli.environment, cwd=cli.folder, capture_output=True, text=True
        )
        assert result.returncode == 1
        return result

    rows = json.loads(on_full_disk("doctor --json").stdout)["checks"]
    (row,) = (row for row in rows if row["check"] == "cache writing")
    assert (row["status"], "File too large" in row["detail"]) == ("problem", True)
    assert [path.name for path in cli.folder.iterdir()] == ["config.json"]
    for line in ("precompile --head-dim 64 --arch 90", "source -o rope.cu", "demo"):
        assert "File too large" in on_full_disk(line).stderr


def test_doctor_finds_a_cache_that_is_a_broken_link(cli):
    cli.cache.symlink_to("unmounted/cache")
    assert checks(cli)["cache writing"].startswith("problem")


def test_dependent_launch_can_be_switched_off(gpu):
    def time_us(setting):
        report = gpu.json("bench decode", SCRIPTED_CUDA="dependent=-3", ROPE_JIT_PDL=setting)
        return report["results"][0]["time_us"]

    assert (time_us("on"), time_us("off")) == pytest.approx((7, 10), rel=1e-4)
    assert "PDL off" in checks(gpu, status=0, ROPE_JIT_PDL="off")["settings"]
