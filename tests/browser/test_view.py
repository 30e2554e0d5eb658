"""`plotting.view` in headless Chromium."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from keras_attention.plotting import view

TOKENS = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "&lt;",
]
# In head 0 each token reads the next, and in head 1 mostly itself.
HEADS = np.array([[np.roll(np.eye(3), 1, axis=1), 0.7 * np.eye(3) + 0.1]])


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def tab(browser):
    tab, trouble = browser.new_page(offline=True), []
    tab.on("pageerror", trouble.append)
    tab.on("request", lambda x: x.url.startswith("file:") or trouble.append(x.url))
    yield tab
    tab.close()
    assert trouble == []


def visit(tab, page, folder):
    page.save(folder / "page.html")
    tab.goto((folder / "page.html").as_uri())


def test_the_pointer_and_the_keyboard_show_what_a_token_reads(tab, tmp_path):
    visit(tab, view({"self": HEADS, "pool": [[0.25, 0.75, 0]]}, [*"abc"]), tmp_path)
    reads = tab.locator("#reads")
    tab.locator("#queries button").nth(2).hover()
    expect(reads).to_have_text("c reads a 1.00")
    tab.locator("#large").hover(position={"x": 5, "y": 45})
    expect(reads).to_have_text("b reads c 1.00")
    tab.mouse.move(0, 0)
    for key in ("Tab", "ArrowRight", "Tab", "ArrowLeft"):
        tab.keyboard.press(key)
    expect(tab.locator("h1")).to_have_text("self, head 1")
    expect(reads).to_have_text("a reads a 0.80, b 0.10, c 0.10")
    tab.get_by_label("pool, head 0").click()
    expect(reads).to_have_text("the output reads b 0.75, a 0.25")


def test_tokens_and_names_stay_text_in_two_pages_of_one_notebook(tab):
    hebrew = ["<s>", "שלום", "עולם"]
    pages = view({TOKENS[0]: HEADS}, TOKENS), view({"b": HEADS}, hebrew)
    tab.set_content("".join(page._repr_html_() for page in pages))
    first, second = tab.frames[1:]
    expect(first.locator("#keys bdi")).to_have_text(TOKENS)
    expect(first.locator("h1")).to_have_text(f"{TOKENS[0]}, head 0")
    assert [frame.evaluate("window.ran") for frame in tab.frames] == [None] * 3
    second.locator("#queries button").nth(1).hover()
    expect(second.locator("#reads")).to_have_text("שלום reads עולם 1.00")
    expect(first.locator("#reads")).to_have_text(f"{TOKENS[0]} reads {TOKENS[1]} 1.00")
    lefts = [x.bounding_box()["x"] for x in second.locator("#keys bdi").all()]
    assert lefts == sorted(lefts, reverse=True)


def test_twelve_layers_of_twelve_heads_and_128_tokens(tab, tmp_path):
    maps = {
        f"layer {i}": np.array([[np.roll(np.eye(128), i + h, 1) for h in range(12)]])
        for i in range(12)
    }
    visit(tab, view(maps, [f"word{i}" for i in range(128)]), tmp_path)
    assert (tmp_path / "page.html").stat().st_size < 5e6
    expect(tab.locator("nav canvas")).to_have_count(144)
    tab.get_by_label("layer 11, head 10").click()
    expect(tab.locator("#reads")).to_have_text("word0 reads word21 1.00")
    opacity = "x => [20, 21].map(i => x.getContext('2d').getImageData(i, 0, 1, 1).data[3])"
    assert tab.locator("#large canvas").evaluate(opacity) == [0, 255]
