"""The built site, opened from its folder with no network."""

import json

import jupytext
import pytest
from playwright.sync_api import expect

from tests.helpers import ROOT


def test_the_first_entry_that_the_search_finds_is_the_name_s_own(tab, site):
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto((site / "tutorials/1_copying.html").as_uri())
    tab.get_by_role("button", name="Search").click()
    box, entry = tab.get_by_role("combobox", name="Search"), tab.get_by_role("option").first
    for name in ("Generator.__call__", "ka.Generator"):
        box.fill(name)
        expect(entry.locator("h2")).to_have_text(name, timeout=60_000)
    entry.click()
    tab.wait_for_url("**/reference.html#*")
    expect(tab.locator(":target")).to_have_id("keras_attention.Generator")
    expect(tab.locator(":target")).to_be_in_viewport()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/tutorials/*.py")), ids=lambda x: x.stem)
def test_a_tutorial_s_page_has_its_text_code_output_and_picture(tab, site, path):
    tab.goto((site / f"tutorials/{path.stem}.html").as_uri())
    cells, article = jupytext.read(path).cells, tab.locator("article")
    code = [x.strip() for x in article.locator(".highlight:not(.printed) code").all_text_contents()]
    assert code == [x.source.strip() for x in cells if x.cell_type == "code"]
    record = json.loads((ROOT / f"docs/tutorials/{path.stem}.json").read_text("utf-8"))
    printed = [x.splitlines() for x in article.locator(".printed code").all_text_contents()]
    assert printed == [lines for lines in record["printed"] if lines] != []
    text = article.text_content()
    for line in "\n".join(x.source for x in cells if x.cell_type == "markdown").splitlines():
        assert line.lstrip("# ").replace("`", "") in text
    assert article.locator("img").evaluate("x => x.naturalWidth") > 300
    assert article.get_by_role("link", name="Download").get_attribute("href") == path.name
    assert (site / "tutorials" / path.name).read_bytes() == path.read_bytes()


def test_on_a_phone_pictures_stay_readable_and_only_they_scroll(tab, site):
    tab.set_viewport_size({"width": 390, "height": 800})
    for page in ("index", "why-attention", "tutorials/2_translating"):
        tab.goto((site / f"{page}.html").as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        pictures = tab.locator("article img").all()
        assert pictures
        for picture in pictures:
            picture.evaluate("x => x.parentElement.scrollBy(9999, 0)")
            box = picture.bounding_box()
            assert box["width"] > 2 / 3 * picture.evaluate("x => x.naturalWidth") > 0
            assert box["x"] + box["width"] <= 390
