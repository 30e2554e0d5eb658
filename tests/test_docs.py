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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", "".join(content.split("```")[::2])):
        # The site makes a page of each tutorial.
        source = re.sub(r"^tutorials/(\w+)\.md$", r"../examples/tutorials/\1.py", target)
        assert (page.parent / source).exists(), target
    if page.name != "runtimes.md":  # `make runtimes` runs that one
        run_page(page)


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
