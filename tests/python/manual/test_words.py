"""Python's `Options`, the manual and the engine's table of words name the same options."""

import re

import rope_jit
from rope_jit import _native
from rope_jit._call.options import Options, tensor_options
from support import ROOT

DOCS = ROOT / "docs/reference"
KEYWORDS = {keyword: tensors for keyword, tensors, _ in _native.words() if keyword}


def test_options_has_the_keywords_of_the_table():
    assert set(Options.__annotations__) == set(KEYWORDS)


def test_both_agree_on_what_may_hold_tensors():
    held = tensor_options(dict.fromkeys(KEYWORDS, 1))
    assert set(held) == {keyword for keyword, tensors in KEYWORDS.items() if tensors}


def test_the_docstring_explains_each_keyword_and_no_other():
    options = rope_jit.apply.__doc__.split("Returns:")[0]
    heads = re.findall(r"^ +([a-z0-9_*, ]+): ", options, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(heads))) == set(KEYWORDS)


def test_the_manual_has_a_row_for_each_keyword_and_no_other():
    page = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("apply.md", "caches.md"))
    tables = re.findall(r"^\| Option \|.*?\n\n", page, re.MULTILINE | re.DOTALL)
    cells = re.findall(r"^\| (`.*?) \|", "".join(tables), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == set(KEYWORDS)


def test_the_manual_has_each_flag():
    page = (DOCS / "command.md").read_text(encoding="utf-8")
    flags = {flag for _, _, flag in _native.words() if flag}
    assert flags - set(re.findall(r"--([a-z-]+)", page)) == set()
