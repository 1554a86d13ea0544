"""What holds for all commands, and `describe`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from command import LLAMA, PROGRAM, ROOT

COMMANDS = ["source", "precompile", "cache", "describe", "tune", "bench", "doctor", "demo"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_the_manual_has_every_option(cli, command):
    result = cli(f"{command} --help")
    assert f"  rope-jit {command}" in result.stdout.split("Examples:")[1]
    assert result.stderr == ""
    assert cli(f"help {command}").stdout == result.stdout
    assert f"\n  {command} " in cli("--help").stdout
    everything = cli(f"{command} --help-all").stdout
    manual = (ROOT / "docs/reference/command.md").read_text(encoding="utf-8")
    options = re.findall(r"^  (?:-\w \[ )?(--[a-z-]+)", everything, re.MULTILINE)
    assert [name for name in options if not re.search(f"{name}(?![a-z-])", manual)] == []


def test_help_leaves_the_rare_options_to_help_all(cli):
    short, full = (cli(f"precompile {flag}").stdout for flag in ("--help", "--help-all"))
    assert all(f"  {name} " in short for name in ("--model", "--head-dim", "--check"))
    assert ("--head-map" in short, "--head-map" in full) == (False, True)
    assert "--help-all shows" in short


def test_version_is_that_of_the_project(cli):
    version = re.search(r"ropejit VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert cli("--version").stdout == f"rope-jit {version}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage: rope-jit COMMAND"),
        ("precompil", "did you mean precompile?"),
        ("--verison", "did you mean --version?"),
        ("source --hed-dim=64", "no option --hed-dim; did you mean --head-dim?"),
        ("source --head_dim 64", "did you mean --head-dim?"),
        ("source --inter", "did you mean --interleaved?"),
        ("source --head-dim", "--head-dim"),
        ("source --head-dim 64 128", "'128' belongs to no option"),
        ("source --head-dim 65536", "--head-dim is '65536', but must be a whole number from 2 to"),
        ("source --head-dim -4", "--head-dim is '-4'"),
        ("source --head-dim 64 --rotary-dim 128", "rotary_dim is 128"),
        ("source --head-dim 64 --split 22,21,21", "--split is 22,21,21, but must add up to the 32"),
        ("source --split 1,1,1,1,60", "--split has 5 axes"),
        ("source --round-robin", "needs --split"),
        ("source --dtype fp8", "--dtype is 'fp8', but must be fp16, bf16 or fp32"),
        ("source --dtype fp16,bf16", "one kernel is shown at a time"),
        ("source --arch sm_70", "--arch is 'sm_70', but must be sm_75 or later"),
        ("source --arch hopper", "--arch is 'hopper'"),
        ("source --emit ptx --emit cuda", "--emit is given 2 times"),
        ("source --emit llvm", "must be one of cuda, ptx, cubin, sass"),
        ("source --table angles --table-dtype complex64", "--table-dtype is 'complex64'"),
        ("source --weight-dtype fp32", "needs --norm"),
        ("source --interleaved --pairing half", "exclude each other"),
        ("source --slots --backward", "has none"),
        ("source --page-table", "needs slots"),
        ("source --out-dtype fp8 --dynamic-scales 1 --head-dim 1024", "at most 512 channels"),
        ("source --tokens 8", "needs --emit program"),
        ("source --model config.json --emit ptx", "takes one kernel"),
        ("bench decode --tokens 8", "--tokens needs --model"),
        ("bench decode --model config.json", "does not go with --model"),
        ("source --json", "needs --stats"),
        ("source --kernel d128-half", "is not a kernel name"),
        ("source --kernel x --dtype fp16", "--dtype does not go with --kernel"),
        ("precompile --arch 90", "name the kernels"),
        ("precompile --head-dim 64 --cache-dir --backward", "cache-dir"),
        ("precompile --head-dim 64 --theta 5", "--theta needs --model"),
        ("precompile --model config.json --conjugate", "--conjugate does not go with --model"),
        ("precompile --model config.json --page-table", "a page table needs slots"),
        ("precompile --model config.json --dynamic-scales 0,1", "need an 8-bit output"),
        ("precompile --head-dim 64 --serving", "--serving needs --model"),
        ("precompile --model config.json --from x", "exclude each other"),
        ("precompile --head-dim 64 --check --dry-run", "exclude each other"),
        ("cache list --outdated", "goes only with prune"),
        ("cache", "name an action"),
        ("cache purne", "did you mean prune?"),
        ("cache clear --older-than 3d", "goes only with prune"),
        ("cache prune --older-than 3", "must be a time such as"),
        ("cache prune --older-than 1M", "1m for a minute, or 30d for a month"),
        ("cache prune --max-size -1", "must be a size such as"),
        ("describe", "name a config.json"),
        ("bench wan", "choose from wan-shard"),
        ("bench --sweep head-dims", "did you mean head_dim?"),
        ("bench --json --csv", "exclude each other"),
        ("tune", "name a workload"),
        ("tune decode --tokens 64..8", "--tokens is '8'"),
        ("tune decode --block-size 100", "multiple of 32"),
        ("tune decode --budget nan", "--budget is 'nan'"),
    ],
)
def test_bad_usage_is_explained_and_does_nothing(cli, line, message):
    assert message in cli.refusal(line)
    assert not cli.cache.exists()


def test_an_empty_value_is_not_the_default(cli):
    cli("precompile --head-dim 64 --arch 90")
    assert "--cache-dir" in cli.refusal("cache clear --cache-dir", "")
    assert cli.names()


@pytest.mark.parametrize("line", ["precompile --dry-run", "source --stats", "tune --tokens 1"])
def test_too_many_combinations_are_counted_and_refused(cli, line):
    def evens(first, last):
        return ",".join(map(str, range(first, last + 1, 2)))

    lists = f"--head-dim {evens(514, 1024)} --rotary-dim {evens(2, 256)}"
    message = cli.refusal(f"{line} {lists} --rotary-offset {evens(0, 254)}")
    assert all(text in message for text in ("4194304", "100000", "256 of --head-dim"))
    assert "491520" in cli.refusal(f"tune {lists}")  # With the 15 usual token counts.


def test_a_leading_tilde_is_the_home_directory(cli):
    home = cli.folder / "home"
    home.mkdir()
    (cli.folder / "config.json").rename(home / "config.json")
    variables = {"HOME": str(home)}
    cli("precompile --model=~/config.json --arch 90 --cache-dir=~/a", **variables)
    cli("precompile --from=~/a", ROPE_JIT_CACHE_DIR="~/b", **variables)
    cli("source --output=~/rope.cu", **variables)
    report = cli("doctor --cache-dir=~/a", status=1, ROPE_JIT_CACHE_PATH="~/b", **variables).stdout
    assert all(f"{home / name}: " in report for name in "ab")
    assert {path.name for path in home.iterdir()} == {"a", "b", "config.json", "rope.cu"}
    assert list(cli.folder.iterdir()) == [home]
    for path in ("~root/x", "~no-such-user/x", "x/~/y"):
        listed = cli.json(f"precompile --head-dim 64 --arch 90 --dry-run --cache-dir={path}")
        assert listed["cache_dir"] == os.path.expanduser(path)  # noqa: PTH111


def test_output_that_cannot_be_written_is_a_failure(cli):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([PROGRAM, "source"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, "cannot write" in result.stderr) == (1, True)
    assert "cannot write /dev/full" in cli.refusal("source -o /dev/full", status=1)


def test_describe_reads_a_file_or_its_folder(cli):
    (rope,) = cli.json("describe config.json")["ropes"]
    expected = {"head_dim": 64, "rotary_dim": 64, "rotary_offset": 0, "interleaved": False}
    expected |= {"split": [32], "theta": 5e5, "scaling": "none", "scale": 1.0}
    assert {key: rope[key] for key in expected} == expected
    header, row = (line.split() for line in cli("describe .").stdout.splitlines())
    table = dict(zip(header, row, strict=True))
    assert (table["head_dim"], table["pairing"], table["theta"]) == ("64", "half", "500000")
    assert "llama" in cli("describe --list-types").stdout.split()


def test_describe_takes_the_options_that_its_refusals_name(cli):
    (cli.folder / "new.json").write_text(json.dumps({**LLAMA, "model_type": "novel"}))
    message = cli.refusal("describe new.json", status=1)
    assert all(word in message for word in ("novel", "--pairing", "--model-type"))
    assert cli.json("describe new.json --model-type llama")["ropes"][0]["head_dim"] == 64
    (rope,) = cli.json(
        "describe new.json --pairing interleaved --head-dim 96 --rotary-dim 32 --rotary-offset 64 "
        "--theta 1e6 --split 16,8,8 --round-robin --ladder shared --scaling",
        '{"rope_type": "linear", "factor": 4}',
    )["ropes"]
    expected = {"interleaved": True, "head_dim": 96, "rotary_dim": 32, "rotary_offset": 64}
    expected |= {"theta": 1e6, "split": [8, 4, 4], "axis_order": "round_robin", "ladder": "shared"}
    assert {key: rope[key] for key in expected} == expected
    assert rope["scaling"] == "linear"
    assert "missing.json" in cli.refusal("describe missing.json", status=1)
