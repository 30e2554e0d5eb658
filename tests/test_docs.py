"""Runs the code in the README, the manual and the docstrings."""

import doctest
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.helpers import ROOT, run_page
from tests.released.signatures import MODULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [getattr(m, name) for m in MODULES for name in m.__all__]
WITH_EXAMPLES = [x for x in PUBLIC if callable(x)]


def prose_of(page):
    return "".join(page.read_text(encoding="utf-8").split("```")[::2])


def anchors_of(page):
    """Those that a repository's host gives the headings."""
    headings = re.findall("^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name != "saving.md":  # `make runtimes` runs that one
        run_page(page)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_page_s_links_work_in_the_repository(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)


def test_the_manual_with_the_readme_has_at_most_20_000_words():
    """Code counts too, as does anything else between spaces."""
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 20_000


def test_the_four_programs_stay_short():
    page = (ROOT / "docs/programs.md").read_text(encoding="utf-8")
    _imports_and_data, *programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for program, most in zip(programs, (20, 20, 10, 15), strict=True):
        assert len(program.splitlines()) <= most, program
        assert max(map(len, program.splitlines())) <= 100, program


@pytest.mark.parametrize("public", WITH_EXAMPLES, ids=lambda public: public.__name__)
def test_a_docstring_s_example(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"ka": ka, "keras": keras, "np": np, "tf": tf}
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


def test_the_reference_has_every_public_name():
    listed = re.findall("^::: (.*)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    names = [(m.__name__, x) for m in MODULES for x in m.__all__ if callable(getattr(m, x))]
    assert sorted(listed) == sorted(map(".".join, names))
