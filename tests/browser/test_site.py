"""The built site, opened from its folder with no network."""

import jupytext
import pytest
from playwright.sync_api import expect

from tests.helpers import ROOT


def test_the_first_entry_that_the_search_finds_is_the_name_s_own(tab, site):
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto((site / "tutorials/1_copying.html").as_uri())
    box = tab.get_by_role("textbox", name="Search")
    entry = tab.locator(".md-search-result__link[href*='#']").first
    for name in ("Generator.__call__", "ka.Generator"):
        box.fill(name)
        box.press("End")  # the theme listens for keys
        expect(entry.locator("h2")).to_have_text(name, timeout=60_000)
    entry.click()
    expect(tab.locator(":target")).to_have_id("keras_attention.Generator")
    expect(tab.locator(":target")).to_be_in_viewport()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/tutorials/*.py")), ids=lambda x: x.stem)
def test_a_tutorial_s_page_has_its_text_its_code_and_its_picture(tab, site, path):
    tab.goto((site / f"tutorials/{path.stem}.html").as_uri())
    cells, article = jupytext.read(path).cells, tab.locator("article")
    code = [x.strip() for x in article.locator("pre code").all_text_contents()]
    assert code == [x.source.strip() for x in cells if x.cell_type == "code"]
    text = article.text_content()
    for line in "\n".join(x.source for x in cells if x.cell_type == "markdown").splitlines():
        assert line.lstrip("# ").replace("`", "") in text
    assert article.locator("img").evaluate("x => x.naturalWidth") > 300
    assert article.get_by_role("link", name="Download").get_attribute("href") == path.name
    assert (site / "tutorials" / path.name).read_bytes() == path.read_bytes()
