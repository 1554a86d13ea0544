"""`tune` and the plots, on a fake GPU where a launch takes 10 us unless a rule says otherwise."""

import csv
import io
import itertools
import json
import runpy
import subprocess
import sys

import pytest
from command import NO_NVRTC, ROOT, operation_of

# Few variants, since each is compiled for the CPU. The workload is that of CASE.
TUNE = "tune decode --tokens 1 --heads-per-thread 1,2 --hints keep_table,stream_loads"
CASE = "bench --sweep tokens/1-in-place"


def setting(row):
    return row["heads_per_thread"], row["hints"], row["block_size"]


def operations(rows):
    return {operation_of(row["kernel"]) for row in rows}


def winners(report):
    return [setting(row) for row in report["results"] if row["winner"]]


def test_the_winner_is_stored_and_the_runtime_uses_it(gpu):
    # Only the whole grid finds this one: no single knob gains anything.
    rules = {"SCRIPTED_CUDA": "-h2-stream_loads&block:64=-2"}
    report = gpu.json(TUNE, **rules)
    assert {setting(row) for row in report["results"]} == set(
        itertools.product((1, 2), ("keep_table", "stream_loads"), (64, 128, 256, 512))
    )
    assert (report["complete"], report["stored"]) == (True, 1)
    assert winners(report) == [(2, "stream_loads", 64)]
    best = next(row for row in report["results"] if row["winner"])
    assert (best["time_us"], best["copy_ratio"]) == pytest.approx((8, 1.25), rel=1e-4)
    (used,) = gpu.json(CASE, ROPE_JIT_COMPILE="off", **NO_NVRTC)["results"]
    assert (used["kernel"], used["block_size"]) == (best["kernel"], 64)

    # With no time to search, the earlier winner is still in the race.
    hurried = gpu.json(f"{TUNE} --budget 0", **rules)
    assert (len(hurried["results"]), hurried["complete"]) == (2, False)
    assert winners(hurried) == winners(report)

    # Once it is behind, the default takes its place.
    gpu(f"{TUNE} --budget 0", SCRIPTED_CUDA="block:64=5")
    assert [record["block_size"] for record in gpu.entries("tuning")] == [
        report["results"][0]["block_size"]
    ]


def test_a_gain_within_the_noise_keeps_and_stores_the_default(gpu):
    result = gpu(TUNE, SCRIPTED_CUDA="d128=990,block:64=-5")
    assert "default" in result.stdout
    assert "winner" not in result.stdout
    assert [record["block_size"] for record in gpu.entries("tuning")] == [128]
    assert "tuned:" not in gpu(CASE, ROPE_JIT_LOG="1").stderr


def test_what_the_budget_leaves_out_is_named_and_wins_nothing(gpu):
    result = gpu("tune decode mrope --tokens 1,2 --budget 0 --json")
    report = json.loads(result.stdout)
    assert report["skipped"] == [
        {"workload": name, "tokens": [1, 2]} for name in ("decode", "mrope")
    ]
    assert "skipped: mrope with --tokens 1,2" in result.stderr
    assert (len(report["results"]), winners(report), report["stored"]) == (1, [], 0)


def test_the_calls_that_a_model_makes_come_first_at_every_size(gpu):
    def order(options):
        report = gpu.json(f"tune --model config.json --tokens 1,64 --budget 0 {options}")
        assert all(row["tokens"] == [1, 64] for row in report["skipped"])
        return [row["workload"] for row in report["skipped"]]

    (patched,) = operations(
        gpu.json("precompile --model config.json --only-patch --dry-run")["kernels"]
    )
    assert order("")[0] == patched
    served = order("--slots")
    assert "-slots-" in served[0]
    assert all("-slots-" in name for name in served[: served.index(patched)])


def test_the_backward_of_a_norm_varies_only_what_keeps_its_bits(gpu):
    report = gpu.json("tune qwen3-norm-backward --tokens 2 --hints none")
    assert {setting(row) for row in report["results"]} == {(4, "none", 128)}
    assert len({row["lookahead"] for row in report["results"]}) > 1
    assert report["stored"] == 1


def test_a_candidate_that_skips_work_never_wins(gpu):
    report = gpu.json(TUNE, status=1, SCRIPTED_CUDA="block:64=skip,block:64=-9,block:512=-1")
    assert {row["block_size"] for row in report["results"] if row["status"] == "WRONG"} == {64}
    assert winners(report)[0][2] == 512


def test_nothing_is_tuned_where_the_default_is_wrong(gpu):
    report = gpu.json(TUNE, status=1, SCRIPTED_CUDA="d128=skip,block:64=-5")
    assert [row["status"] for row in report["results"]] == ["WRONG"]
    assert gpu.names("tuning") == set()


def test_hints_that_slow_the_next_kernel_do_not_win(gpu):
    report = gpu.json(TUNE, SCRIPTED_CUDA="stream_loads=-3,-sum-&after:loads=4,block:64=-2")
    assert winners(report)[0][1:] == ("keep_table", 64)
    assert "slows reader" in {row["status"] for row in report["results"]}


def test_ctrl_c_keeps_what_is_finished(gpu):
    line = "tune --positions ids,linear --table-dtype fp32 --heads-per-thread 1 --hints keep_table"
    rules = "block:512=-2,linear=interrupt"
    result = gpu(f"{line} --tokens 1,2 --csv", status=130, SCRIPTED_CUDA=rules)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert {row["tokens"] for row in rows if "ids" in row["workload"]} == {"1", "2"}
    assert gpu.names("tuning") == {"d128-half-bf16-ids-cos_sin.fp32-w8-h1-keep_table-small"}
    assert "skipped: d128-half-bf16-linear-cos_sin.fp32-w8 with --tokens 1,2" in result.stderr


def test_a_model_is_tuned_over_a_range_of_tokens(gpu):
    knobs = "--heads-per-thread 1 --hints keep_table --block-size 64"
    line = f"tune --model config.json --tokens 2..6 {knobs}"
    report = gpu.json(line, SCRIPTED_CUDA="per_channel&block:64=-1")
    cases = {(row["workload"], row["tokens"], row["bytes"]) for row in report["results"]}
    planned = gpu.json("precompile --model config.json --dry-run")["kernels"]
    assert operations(report["results"]) == operations(planned)
    assert {case[1:] for case in cases} == {(n, n * (4 + 2) * 64 * 2 * 2) for n in (2, 4, 6)}
    # Three sizes of the two kernels that gain: those of `patch`, without and with `exact`.
    assert len({name for name in operations(planned) if "per_channel" in name}) == 2
    assert report["stored"] == len(cases)
    assert [row["block_size"] for row in report["results"] if row["winner"]].count(64) == 6


def test_only_what_a_norm_across_heads_allows_is_swept(gpu):
    line = "tune --norm across_heads --slots --tokens 1 --heads 256 --heads-per-thread 1,2"
    rows = gpu.json(line)["results"]
    # At two heads per thread, a token would need 1024 threads in one block.
    assert {row["heads_per_thread"] for row in rows} == {1}
    assert {row["block_size"] for row in rows} == {64, 128, 256, 512}
    assert len({row["hints"] for row in rows}) == 1


@pytest.mark.parametrize(
    "options",
    ["--head-map repeat --grouped --backward", "--split 22,21,21 --per-head --width 2"],
)
def test_tensors_are_made_to_suit_the_kernel(gpu, options):
    line = f"tune {options} --tokens 3 --heads-per-thread 1 --hints keep_table --block-size 128"
    result = gpu(f"{line} --json", ROPE_JIT_LOG="1")
    planned = gpu.json(f"precompile {options} --dry-run")["kernels"]
    tuned = json.loads(result.stdout)["results"]
    assert operations(tuned) == operations(planned)
    assert ("no multiple of 16 bytes" in result.stderr) == ("--width" in options)


@pytest.mark.parametrize(
    ("subject", "heads"),
    [
        ("split-qkv --batch 1", (32 + 8 + 8) + (32 + 32 + 32)),
        ("--head-map sum --heads 32,16", (32 + 16) + (32 + 4)),
    ],
)
def test_a_backward_reads_the_heads_that_its_forward_wrote(gpu, subject, heads):
    knobs = "--heads-per-thread 1 --hints keep_table --block-size 128"
    rows = gpu.json(f"tune {subject} --backward --tokens 2 {knobs}")["results"]
    assert len(operations(rows)) == 2
    assert {row["bytes"] for row in rows} == {2 * heads * 128 * 2}


def test_plots_show_what_was_measured(gpu):
    matplotlib = pytest.importorskip("matplotlib")
    plot = runpy.run_path(str(ROOT / "python/rope_jit/plot.py"))["_main"]
    path = gpu.folder / "results.json"

    def drawn(report):
        path.write_text(json.dumps(report))
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            plot([str(path), "-o", str(path.with_suffix(".svg"))])
        return path.with_suffix(".svg").read_text(encoding="utf-8")

    assert "8 µs  winner" in drawn(gpu.json(TUNE, SCRIPTED_CUDA="block:64=-2"))
    assert ">candidates<" in drawn(gpu.json(f"{TUNE} --tokens 2"))
    bench = gpu.json(CASE, SCRIPTED_CUDA="ids=15")
    assert "0.400  25 µs" in drawn(bench)
    assert "tokens (50)" in drawn(bench | {"results": bench["results"] * 50})
    peers = [
        {"workload": "flux", "peer": peer, "copy_ratio": ratio, "status": status}
        for peer, ratio, status in [
            ("rope-jit", 1, "right"),
            ("a", 0.8, "right"),
            ("b", 2, "WRONG"),
        ]
    ]
    assert "1.25x a" in drawn({"gpu": "X", "results": [*peers, {"verdict": "met"}]})
    with pytest.raises(SystemExit, match="is not the JSON of"):
        plot([str(gpu.folder / "config.json")])

    path.write_text(json.dumps(bench))
    subprocess.run([sys.executable, "-m", "rope_jit.plot", path], env=gpu.environment, check=True)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    chart = path.with_suffix(".png").read_bytes()
    limited = ["sh", "-c", 'ulimit -f 2; exec "$@"', "-", sys.executable, plot.__code__.co_filename]
    assert subprocess.run([*limited, path], env=gpu.environment).returncode == 1
    assert path.with_suffix(".png").read_bytes() == chart
