import os
import subprocess
import sys
import time

import pytest
from command import PLAIN, PROGRAM, write_kernel, write_tuning

DAY = 86400


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2, follow_symlinks=False)
    return path


def files(cli):
    return set(cli.cache.iterdir())


def test_listed_names_are_taken_back(cli):
    cli("precompile --norm per_head --out-dtype bf16:fp8 --slots --arch 90")
    table = cli("cache list").stdout.splitlines()
    column = table[0].split().index("name") + 1  # A size is two words.
    assert len(table) == 1 + len(files(cli))
    for line in table[1:]:
        name = line.split()[column]
        assert name in cli("source --kernel", name).stdout


def test_a_missing_cache_is_empty_but_does_not_verify(cli):
    for action in ("list", "prune", "clear"):
        assert cli.json(f"cache {action}")["entries"] == []
    assert "no cache at" in cli.refusal("cache verify", status=1)
    assert not cli.cache.exists()


@pytest.mark.parametrize("write", [write_kernel, write_tuning])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    ],
)
def test_verify_fails_on_damage_and_prune_removes_only_that(cli, write, damage):
    kept = {write_kernel(cli.cache, f"{PLAIN}-h1"), write_kernel(cli.cache, f"{PLAIN}-h2", 2)}
    path = write(cli.cache, f"{PLAIN}-h3")
    assert {"outdated", "newer"} <= set(cli("cache verify").stdout.split())
    path.write_bytes(damage(path.read_bytes()))
    assert path.name in cli("cache verify", status=1).stdout
    assert "1 damaged file" in cli("doctor", status=1).stdout
    cli("cache prune")
    assert files(cli) == kept
    cli("cache verify")


def test_a_whole_entry_under_another_name_is_damage(cli):
    write_kernel(cli.cache, f"{PLAIN}-h1").rename(cli.cache / "\x1b[2J\udcff.ropejit-kernel")
    assert b"\x1b" not in cli("cache verify", status=1, text=False).stdout
    assert [entry["state"] for entry in cli.entries()] == ["damaged"]


def test_prune_takes_the_oldest_kernels_first(cli):
    new, middle, old = (
        aged(write_kernel(cli.cache, f"{PLAIN}-h{days}"), days * DAY) for days in (1, 3, 5)
    )
    tuning = aged(write_tuning(cli.cache, f"{PLAIN}-h1"), 3.5 * DAY)
    assert [
        row["file"] for row in cli.json("cache prune --older-than 4d --dry-run")["entries"]
    ] == [old.name]
    assert old.exists()
    cli("cache prune --older-than 96h --max-size 1.5MiB")
    assert files(cli) == {new, middle, tuning}
    room = new.stat().st_size + tuning.stat().st_size
    cli("cache prune --max-size", room)
    assert files(cli) == {new, tuning}
    cli("cache prune --max-size", room - 1)
    assert files(cli) == {tuning}


@pytest.mark.parametrize("line", ["clear", "prune --max-size 0", "prune --older-than 0s"])
def test_only_own_finished_files_are_removed(cli, line):
    elsewhere = write_kernel(cli.folder / "elsewhere", f"{PLAIN}-h1")
    cli.cache.mkdir()
    nested = write_kernel(cli.cache / "folder.ropejit-kernel", f"{PLAIN}-h1")
    (cli.cache / "linked").symlink_to(elsewhere.parent)
    os.mkfifo(cli.cache / "pipe.ropejit-tuning")
    for name in ("notes.txt", "x.ropejit-kernel.bak", "young.ropejit-tmp"):
        (cli.cache / name).write_bytes(elsewhere.read_bytes())
    others = files(cli)
    write_kernel(cli.cache, f"{PLAIN}-h2")
    write_tuning(cli.cache, f"{PLAIN}-h2")
    (cli.cache / elsewhere.name).symlink_to(elsewhere)
    (cli.cache / "old.ropejit-tmp").touch()
    aged(cli.cache / "old.ropejit-tmp", DAY)

    cli("cache verify")
    assert "removed 4 files" in cli(f"cache {line}").stderr
    assert files(cli) == others
    assert elsewhere.exists()
    assert nested.exists()


def test_linked_entries_are_seen_as_a_lookup_sees_them(cli):
    real = cli.folder / "real"
    cli("precompile --head-dim 128 --arch 90 --cache-dir real")
    cli.cache.mkdir()
    first, *others = sorted(real.iterdir())
    for target in (first, *others):
        (cli.cache / target.name).symlink_to(target)

    def seen():
        found = cli.json("precompile --head-dim 128 --arch 90 --dry-run")["kernels"]
        return sorted(row["status"] for row in found), [entry["state"] for entry in cli.entries()]

    assert seen() == (["present"] * 3, ["intact"] * 3)
    assert cli.entries()[0]["bytes"] == first.stat().st_size
    assert cli.json("precompile --from cache --cache-dir rebuilt")["compiled"] == 3
    one_damaged = (["missing", "present", "present"], ["damaged", "intact", "intact"])
    first.write_bytes(first.read_bytes()[:100])
    assert seen() == one_damaged
    assert first.name in cli("cache verify", status=1).stdout
    first.unlink()
    assert seen() == one_damaged
    first.mkdir()
    assert seen() == one_damaged
    assert "removed 3 files" in cli("cache clear").stderr
    assert (files(cli), set(real.iterdir())) == (set(), {first, *others})


def test_memory_does_not_grow_with_the_size_of_entries(cli):
    def peak_kib(action):
        # A child's peak starts at its parent's size, so the parent has to be small.
        script = (
            "import resource, subprocess, sys;"
            "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        words = [sys.executable, "-Sc", script, PROGRAM, "cache", action]
        return int(subprocess.check_output(words, env=cli.environment))

    empty = peak_kib("list")
    for number in range(1000):
        write_kernel(cli.cache, f"{PLAIN}-h1", source=b"// %d" % number + b" " * 40_000)
    for action in ("list", "verify", "clear"):
        assert peak_kib(action) - empty < 1000 * 5, action


def test_maintenance_is_safe_beside_a_running_job(cli):
    sizes = ",".join(map(str, range(8, 520, 8)))
    words = [PROGRAM, "precompile", "--head-dim", sizes, "--arch", "90"]
    cli.cache.mkdir()
    with subprocess.Popen(words, env=cli.environment) as job:
        while job.poll() is None:
            cli("cache verify")
            cli("cache clear")
    assert job.returncode == 0


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read and write anything")
def test_permissions_are_reported_and_are_no_damage(cli):
    path = write_kernel(cli.cache, f"{PLAIN}-h1")
    path.chmod(0)
    assert "unreadable" in cli("cache verify", status=1).stdout
    cli("cache prune")
    cli.cache.chmod(0o500)
    assert "cannot remove" in cli.refusal("cache clear", status=1)
    assert path.exists()
