"""The examples of the manual run. CONTRIBUTING.md explains the comments that mark them."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import rope_jit
from support import ROOT
from support.pages import PAGES

BLOCK = re.compile(r"^(?:<!-- (\w+):? ?(.*) -->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
BUILD = Path(rope_jit.__file__).parents[2]


class Block(NamedTuple):
    page: Path
    line: int
    mark: str
    value: str
    language: str
    text: str

    @property
    def needs(self):
        return self.value.split() if self.mark == "needs" else []

    @property
    def runs(self):
        return self.language in ("python", "sh") and self.mark != "file"


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start(4)), *found.groups(""))
        for found in BLOCK.finditer(text)
    ]


def examples(language):
    """A page's plain blocks are one example. Each block with needs ends another."""
    for page in PAGES:
        name = page.relative_to(ROOT)
        blocks = [each for each in blocks_of(page) if each.runs and each.language == language]
        plain = [each for each in blocks if not each.needs]
        if plain:
            yield pytest.param(plain, id=str(name))
        for last in [each for each in blocks if each.needs]:
            yield pytest.param(
                [*[each for each in plain if each.line < last.line], last],
                id=f"{name}:{last.line}",
                marks=[pytest.mark.gpu] if "gpu" in last.needs else [],
            )


def joined(blocks):
    """Blank lines keep the numbers in an error those of the page."""
    source = ""
    for block in blocks:
        source += "\n" * (block.line - source.count("\n")) + block.text
    return source


def skip_unless_met(blocks):
    """A page that imports transformers needs it without saying so."""
    page = blocks[0].page.read_text(encoding="utf-8")
    for name in [*blocks[-1].needs, *re.findall(r"^from (transformers)", page, re.MULTILINE)]:
        if name != "gpu" and not (find_spec(name) or shutil.which(name)):
            pytest.skip(f"needs {name}")


def assert_printed(blocks, printed):
    page = blocks_of(blocks[0].page)
    for block, after in pairwise(page):
        if block in blocks and after.mark == "printed":
            assert after.text in printed


@pytest.fixture(scope="module")
def command_folder(tmp_path_factory):
    """Where `rope-jit` is installed, with the headers and the library beside it."""
    if not (BUILD / "cmake_install.cmake").exists():
        return Path(shutil.which("rope-jit") or pytest.skip("needs the command")).parent
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True)
    return prefix / "bin"


@pytest.mark.parametrize("blocks", list(examples("python")))
def test_python_examples_run(blocks, run_python):
    skip_unless_met(blocks)
    assert_printed(blocks, run_python(joined(blocks)).stdout)


@pytest.mark.parametrize("blocks", list(examples("sh")))
def test_shell_examples_run(blocks, command_folder, tmp_path):
    skip_unless_met(blocks)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "dtype": "bfloat16"}')
    for block in blocks_of(blocks[0].page):
        if block.mark == "file":
            (tmp_path / block.value).write_text(block.text, encoding="utf-8")
    folders = [str(command_folder), str(Path(sys.executable).parent), os.environ["PATH"]]
    variables = {
        **os.environ,
        "PATH": os.pathsep.join(folders),
        "PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in sys.path),
    }
    if not torch.cuda.is_available() and (BUILD / "fake_cuda").exists():
        # The fake takes no time to compile. Its code must stay out of other tests' cache.
        variables["ROPE_JIT_NVRTC"] = str(BUILD / "fake_cuda")
    variables["ROPE_JIT_CACHE_DIR"] = str(tmp_path / "cache")
    words = ["sh", "-eux", "-c", joined(blocks)]
    result = subprocess.run(words, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_printed(blocks, result.stdout)


def test_the_shard_runs_on_two_ranks(run_python):
    source = joined(blocks_of(ROOT / "docs/guide/shard.md")) + "assert ranks == 2"
    run_python(source, ranks=2, CUDA_VISIBLE_DEVICES="")


def test_no_example_escapes_the_tests():
    builds = ("sudo apt-get install ", "pip install ", "./run ", "cmake ")
    for block in [each for page in PAGES for each in blocks_of(page)]:
        assert block.mark in ("", "needs", "file", "printed"), block
        if block.language == "bash":
            assert all(line.startswith(builds) for line in block.text.splitlines()), block
        elif block.language == "cpp":  # tests/runtime/docs_test.cpp runs that page's.
            assert block.page == ROOT / "docs/reference/cpp.md", block
        else:
            assert block.runs or block.mark == "file" or block.language == "text", block
