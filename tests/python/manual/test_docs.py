"""The examples of the manual run. A page's ```python blocks run in order, as one program."""

import re

import pytest

from support import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        # Blank lines keep the numbers in a traceback those of the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)


def test_the_recipes_run_on_two_ranks(run_python):
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    source = "\n".join([*BLOCK.findall(page), "assert ranks == 2"])
    run_python(source, ranks=2, CUDA_VISIBLE_DEVICES="")


def test_every_drop_in_has_a_row_in_the_manual():
    manual = (ROOT / "docs/compat.md").read_text(encoding="utf-8")
    for path in sorted((ROOT / "python/rope_jit/compat").glob("[!_]*.py")):
        module = __import__(f"rope_jit.compat.{path.stem}", fromlist=["__all__"])
        assert [name for name in module.__all__ if f"`{path.stem}.{name}`" not in manual] == []
