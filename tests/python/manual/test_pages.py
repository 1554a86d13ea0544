"""The manual's links lead somewhere, its figures agree, and it names every drop-in."""

import importlib
import re

import pytest

from support import ROOT
from support.pages import PAGES


def prose(page):
    return re.sub(
        r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL
    )


def links(page):
    """Each link within the project, as a path and an anchor."""
    for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_readme_has_no_figure_of_its_own():
    section = prose(ROOT / "README.md").split("## What to expect")[1].split("\n## ")[0]
    figures = set(re.findall(r"\b\d\.\d\d\b", section))
    measured = prose(ROOT / "docs/performance.md").split("## Whole models")[1]
    assert figures
    assert figures - set(re.findall(r"\b\d\.\d\d\b", measured)) == set()


def test_each_drop_in_is_named_under_its_module():
    page = prose(ROOT / "docs/reference/drop-ins.md")
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL))
    for path in (ROOT / "python/rope_jit/compat").glob("[!_]*.py"):
        named = set(re.findall(r"`(\w+)`", sections[path.stem]))
        named |= {name + end for name in named for end in named & {"_", "_inplace"}}
        assert set(importlib.import_module(f"rope_jit.compat.{path.stem}").__all__) <= named
