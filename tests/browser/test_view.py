"""`plotting.view` and `plotting.highlight` in headless Chromium."""

import io
import itertools

import keras
import numpy as np
import pytest
from keras import layers
from matplotlib.image import imread
from playwright.sync_api import expect

import keras_attention as ka
from keras_attention.plotting import highlight, view

TOKENS = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "&lt;",
]
# In head 0 each token reads the next, and in head 1 mostly itself.
HEADS = np.array([[np.roll(np.eye(3), 1, axis=1), 0.7 * np.eye(3) + 0.1]])
WORDS = [f"word{i}" for i in range(128)]
in_light_and_dark = pytest.mark.parametrize("scheme", ["light", "dark"])


def visit(tab, page, folder, scheme="light"):
    tab.emulate_media(color_scheme=scheme)
    page.save(folder / "page.html")
    tab.goto((folder / "page.html").as_uri())


def point_at_cell(tab, row, column, shape):
    box = tab.locator("#cells").bounding_box()
    x, y = (column + 0.5) / shape[1], (row + 0.5) / shape[0]
    tab.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])


def on_screen(element):
    """Its pixels as the user sees them: (rows, columns, 3), from 0 to 1."""
    return imread(io.BytesIO(element.screenshot()))[..., :3]


def ink(pixels, scheme):
    """How far each pixel is from the page's background, from 0 to 1."""
    return 1 - pixels.min(axis=-1) if scheme == "light" else pixels.max(axis=-1)


def test_the_pointer_and_the_keyboard_show_what_a_token_reads(tab, tmp_path):
    visit(tab, view({"self": HEADS, "pool": [[0.25, 0.75, 0]]}, [*"abc"]), tmp_path)
    reads = tab.locator("#reads")
    tab.locator("#queries button").nth(2).hover()
    expect(reads).to_have_text("c reads a 1.0")
    point_at_cell(tab, 1, 0, (3, 3))
    expect(reads).to_have_text("b reads c 1.0")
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
    expect(second.locator("#reads")).to_have_text("שלום reads עולם 1.0")
    expect(first.locator("#reads")).to_have_text(f"{TOKENS[0]} reads {TOKENS[1]} 1.0")
    lefts = [x.bounding_box()["x"] for x in second.locator("#keys bdi").all()]
    assert lefts == sorted(lefts, reverse=True)


def test_twelve_layers_of_twelve_heads_and_128_tokens(tab, tmp_path):
    maps = {
        f"layer {i}": np.array([[np.roll(np.eye(128), i + h, 1) for h in range(12)]])
        for i in range(12)
    }
    visit(tab, view(maps, WORDS), tmp_path)
    assert (tmp_path / "page.html").stat().st_size < 5e6
    expect(tab.locator("nav canvas")).to_have_count(144)
    tab.get_by_label("layer 11, head 10").click()
    expect(tab.locator("#reads")).to_have_text("word0 reads word21 1.0")
    opacity = "x => [20, 21].map(i => x.getContext('2d').getImageData(i, 0, 1, 1).data[3])"
    assert tab.locator("#cells").evaluate(opacity) == [0, 255]


def test_a_clicked_token_stays_until_another_click_or_escape(tab, tmp_path):
    visit(tab, view({"self": HEADS, "next": HEADS}, [*"abc"]), tmp_path)
    reader, (a, b, c) = tab.locator("#reads b").first, tab.locator("#queries button").all()

    def after_wandering():
        point_at_cell(tab, 2, 0, (3, 3))
        a.hover()
        tab.mouse.move(0, 0)
        return expect(reader)

    b.click()
    after_wandering().to_have_text("b")
    expect(b).to_have_attribute("aria-pressed", "true")
    tab.get_by_label("next, head 1").click()
    after_wandering().to_have_text("b")
    c.click()
    after_wandering().to_have_text("c")
    c.click()
    after_wandering().to_have_text("a")
    point_at_cell(tab, 1, 1, (3, 3))
    tab.mouse.down()
    tab.mouse.up()
    after_wandering().to_have_text("b")
    tab.keyboard.press("Escape")
    after_wandering().to_have_text("a")


@in_light_and_dark
def test_a_head_that_reads_only_the_first_or_the_last_token_shows_a_stripe(tab, tmp_path, scheme):
    heads = np.zeros((1, 3, 128, 128))
    heads[0, 1, :, 0] = heads[0, 2, :, -1] = 1
    heads[0, 0, :, 64] = 1
    visit(tab, view({"self": heads}, WORDS), tmp_path, scheme)
    for head, place in ((1, 0), (2, 1)):
        pixels = ink(on_screen(tab.locator("nav canvas").nth(head)), scheme)[5:-5]
        stripe = np.flatnonzero(pixels.min(axis=0) > 0.8) / pixels.shape[1]
        assert len(stripe) >= 2
        assert np.all(np.abs(stripe - place) < 0.15)


def test_the_enlarged_head_keeps_a_stripe_that_is_thinner_than_a_pixel(tab, tmp_path):
    for column in (700, 701):
        visit(tab, view({"cross": np.tile(np.eye(1500)[column], (1, 4, 1))}, None), tmp_path)
        assert ink(on_screen(tab.locator("#cells")), "light")[-10].max() > 0.8


def test_equally_long_sentences_each_label_their_own_sides(tab, tmp_path):
    source, target = keras.Input((3, 4)), keras.Input((3, 4))
    # Nothing is causal, and the decoder runs first: only the model can tell the maps apart.
    y = ka.MultiHeadAttention(1, 2, name="decoder")(target, target)
    x = layers.MultiHeadAttention(1, 2, name="encoder")(source, source)
    model = keras.Model([source, target], ka.LuongAttention(name="cross")(layers.Dense(4)(y), x))
    maps = ka.inspection.attention_maps(model, [*np.random.normal(size=(2, 1, 3, 4))])
    assert [*maps] == ["decoder", "encoder", "cross"]
    english, french = ["the", "red", "car"], ["la", "voiture", "rouge"]
    visit(tab, view(maps, english, french), tmp_path)
    sides = {"encoder": (english, english), "decoder": (french, french), "cross": (english, french)}
    for name, (keys, queries) in sides.items():
        tab.get_by_label(f"{name}, head 0").click()
        expect(tab.locator("#across span")).to_have_text(keys)
        expect(tab.locator("#down span")).to_have_text(queries)


def test_an_enlarged_head_fills_the_room_with_labels_a_scale_and_values(tab, tmp_path):
    weights = np.array([[[0.6, 0.3, 0.1], [0.04, 0.16, 0.8]]])
    visit(tab, view({"cross": weights}, ["the", "red", "car"], ["la", "voiture"]), tmp_path)
    expect(tab.locator("#scale span")).to_have_text(["0", "0.80"])
    expect(tab.locator("#sink")).to_be_hidden()
    for width, height in ((1400, 900), (760, 640)):
        tab.set_viewport_size({"width": width, "height": height})
        tab.wait_for_function("() => Math.abs(cells.clientWidth / innerWidth - 0.83) < 0.1")
        box = tab.locator("#cells").bounding_box()
        assert box["height"] > 0.6 * height
        for axis, edge, size in (("across", "x", "width"), ("down", "y", "height")):
            labels = [x.bounding_box() for x in tab.locator(f"#{axis} span").all()]
            middles = [(x[edge] + x[size] / 2 - box[edge]) / box[size] for x in labels]
            expected = [1 / 6, 1 / 2, 5 / 6] if axis == "across" else [1 / 4, 3 / 4]
            np.testing.assert_allclose(middles, expected, atol=0.01)
    # The cell of weight 0.16 has the colour that the scale has a fifth of the way to 0.80.
    cells, scale = (on_screen(tab.locator(x)) for x in ("#cells", "#scale canvas"))
    np.testing.assert_allclose(cells[-20, cells.shape[1] // 2], scale[5, 21], atol=0.03)
    point_at_cell(tab, 1, 1, (2, 3))
    expect(tab.locator("#tip")).to_have_text("voiture → red 0.16")
    tab.mouse.move(0, 0)
    expect(tab.locator("#tip")).to_be_hidden()


def test_heads_are_numbered_and_what_is_read_stays_in_sight_in_a_long_text(tab):
    words = [f"word{i}" for i in range(300)]
    maps = {"self": np.array([[np.roll(np.eye(300), -10 * h, 1) for h in range(8)]])}
    tab.set_content(view(maps, words)._repr_html_())
    frame = tab.frames[1]
    expect(frame.locator("nav button")).to_have_text([*"01234567"])
    frame.locator("nav").get_by_text("7").click()
    last = frame.locator("#queries button").last
    expect(last).not_to_be_in_viewport()
    last.click()
    expect(frame.locator("#reads")).to_have_text("word299 reads word229 1.0")
    for element in (frame.locator("#reads"), frame.locator("#keys bdi").nth(229)):
        expect(element).to_be_in_viewport(ratio=0.95)
    labels = [x.bounding_box() for x in frame.locator("#down span").all()]
    assert len(labels) > 10
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(labels))


@in_light_and_dark
@pytest.mark.parametrize(
    ("size", "top", "line"),
    [(40, "40", "a \u221240, b 10"), (4e-4, "0.00040", "a \u22120.00040, b 0.00010")],
)
def test_negative_weights_of_any_size(tab, tmp_path, scheme, size, top, line):
    weights = size * np.array([[[0.9, 0], [-1, 0.25]]])
    visit(tab, view({"linear": weights}, [*"ab"]), tmp_path, scheme)
    for picture in ("#cells", "nav canvas"):
        pixels = on_screen(tab.locator(picture))
        redness = (pixels[..., 0] - pixels[..., 2])[:, 10]
        assert redness[10] < -0.3 < 0.3 < redness[len(redness) * 3 // 4]
    expect(tab.locator("#scale span")).to_have_text([f"\u2212{top}", top])
    expect(tab.locator("#sink")).to_be_hidden()
    point_at_cell(tab, 1, 0, (2, 2))
    expect(tab.locator("#tip")).to_have_text(f"b → a \u2212{top}")
    expect(tab.locator("#reads")).to_have_text(f"b reads {line}")


@in_light_and_dark
def test_the_share_that_a_sink_takes(tab, tmp_path, scheme):
    weights = np.array([[[0.75, 0, 0], [0.06, 0.04, 0], [0.2, 0.3, 0.5]]])
    visit(tab, view({"sink": weights}, [*"abc"]), tmp_path, scheme)
    bars = ink(on_screen(tab.locator("#sink canvas")), scheme) > 0.4
    lengths = [bars[len(bars) * i // 6].mean() for i in (1, 3, 5)]
    np.testing.assert_allclose(lengths, [0.25, 0.9, 0], atol=0.04)
    mean = (
        tab.locator("nav i").bounding_box()["width"]
        / tab.locator("nav button").bounding_box()["width"]
    )
    assert mean == pytest.approx((0.25 + 0.9) / 3, abs=0.02)
    tab.locator("#queries button").nth(1).hover()
    reads = expect(tab.locator("#reads"))
    reads.to_have_text("b gives 0.90 to the sink, and reads a 0.060, b 0.040")
    tab.locator("#queries button").nth(2).hover()
    reads.to_have_text("c reads c 0.50, b 0.30, a 0.20")


def test_the_colours_follow_a_change_from_light_to_dark(tab, tmp_path):
    visit(tab, view({"self": HEADS}, [*"abc"]), tmp_path)
    tab.emulate_media(color_scheme="dark")
    tab.wait_for_function("() => cells.getContext('2d').getImageData(1, 0, 1, 1).data[2] > 200")
    pixels = on_screen(tab.locator("#cells"))
    assert pixels[-20, -20].max() < 0.2 < 0.8 < pixels[-20, 20].max()


def test_the_tip_follows_the_head_under_a_resting_pointer(tab, tmp_path):
    visit(tab, view({"self": HEADS, "pool": [[0.25, 0.75, 0]]}, [*"abc"]), tmp_path)
    tab.get_by_label("self, head 0").click()
    point_at_cell(tab, 2, 0, (3, 3))
    expect(tab.locator("#tip")).to_have_text("c → a 1.0")
    tab.keyboard.press("ArrowRight")
    expect(tab.locator("#tip")).to_have_text("c → a 0.10")
    tab.set_viewport_size({"width": 760, "height": 1600})
    point_at_cell(tab, 2, 0, (3, 3))
    tab.keyboard.press("ArrowRight")  # to a single row, which ends above the pointer
    expect(tab.locator("#tip")).to_be_hidden()


def test_a_pin_outlasts_visits_to_other_sentences_maps(tab, tmp_path):
    maps = {"decoder": HEADS, "encoder": HEADS, "pool": [[0.25, 0.75, 0]]}
    tokens = {"decoder": [*"xyz"], "encoder": [*"abc"], "pool": [*"abc"]}
    visit(tab, view(maps, tokens), tmp_path)

    def reader_in(name):
        tab.get_by_label(f"{name}, head 0").click()
        tab.locator("#queries button").first.hover()
        return expect(tab.locator("#reads b").first)

    tab.locator("#queries button").nth(1).click()
    reader_in("pool").to_have_text("the output")
    reader_in("encoder").to_have_text("a")
    tab.locator("#queries button").nth(2).click()
    reader_in("decoder").to_have_text("y")
    expect(tab.locator("[aria-pressed=true]")).to_have_text("y")
    reader_in("encoder").to_have_text("c")
    tab.keyboard.press("Escape")
    reader_in("decoder").to_have_text("x")


def test_up_and_down_go_to_the_thumbnail_that_is_drawn_there(tab, tmp_path):
    heads = {"two": 2, "one": 1, "six": 6, "three": 3}
    visit(tab, view({x: np.full((1, n, 2, 2), 0.5) for x, n in heads.items()}), tmp_path)
    first, wrapped = (tab.get_by_label(f"six, head {i}").bounding_box() for i in (0, 4))
    assert first["x"] == wrapped["x"]  # the layer of six takes two rows
    tab.get_by_label("two, head 1").click()
    for key, title in [
        ("Down", "one"),
        ("Down", "six, head 0"),
        ("Right", "six, head 1"),
        ("Down", "six, head 5"),
        ("Down", "three, head 1"),
        ("Down", "three, head 1"),
        ("Right", "three, head 2"),
        ("Up", "six, head 5"),
    ]:
        tab.keyboard.press(f"Arrow{key}")
        expect(tab.locator("h1")).to_have_text(title)


def test_the_tokens_on_the_axes_are_read_and_pinned(tab, tmp_path):
    weights = np.array([[[0.6, 0.4, 0], [0.04, 0.16, 0.8]]])
    visit(tab, view({"cross": weights}, ["the", "red", "car"], ["la", "voiture"]), tmp_path)
    reads, row = expect(tab.locator("#reads")), "voiture reads car 0.80, red 0.16, the 0.040"
    (la, voiture), red = tab.locator("#down span").all(), tab.locator("#across span").nth(1)
    for label, line in ((voiture, row), (red, "red is read by la 0.40, voiture 0.16")):
        label.hover()
        reads.to_have_text(line)
        label.click()
        la.hover()
        reads.to_have_text(line)
        expect(tab.locator(".pinned")).to_have_text(line.split()[0])
        expect(tab.locator("#queries [aria-current=true]")).to_have_count(int(label is voiture))
        label.click()
        la.hover()
        reads.to_have_text("la reads the 0.60, red 0.40")


def test_a_small_weight_has_two_right_digits_and_a_key_without_weight_is_not_named(tab, tmp_path):
    visit(tab, view({"pool": [[0.9967, 0.0033, 1e-9, 0]]}), tmp_path)
    expect(tab.locator("#across span")).to_have_text([*"0123"])
    expect(tab.locator("#reads")).to_have_text("the output reads 0 1.0, 1 0.0033")
    for key, weight in ((1, "0.0033"), (2, "1.0e\u22129"), (3, "0")):
        point_at_cell(tab, 0, key, (1, 4))
        expect(tab.locator("#tip")).to_have_text(f"the output → {key} {weight}")


def test_on_a_phone_the_whole_reading_line_shows_and_a_tap_reads_a_cell(browser, tmp_path):
    screen = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    tab, words = browser.new_page(offline=True, **screen), [f"Fahrradweg{i}" for i in range(4)]
    weights = np.tile([0.1, 0.2, 0.25, 0.35], (1, 12, 4, 1))
    visit(tab, view({"first": weights, "second": weights}, words), tmp_path)
    cells, reads, tip = map(tab.locator, ("#cells", "#reads", "#tip"))
    box = cells.bounding_box()
    assert box["width"] > 200
    cells.tap(position={"x": 0.9 * box["width"], "y": 0.6 * box["height"]})
    expect(tip).to_have_text("Fahrradweg2 → Fahrradweg3 0.35")
    expect(reads).to_contain_text("Fahrradweg2 gives 0.10 to the sink, and reads")
    for element in (tip, reads):
        expect(element).to_be_in_viewport(ratio=1)
    assert reads.evaluate("x => x.scrollHeight <= x.clientHeight && x.scrollWidth <= x.clientWidth")
    tab.locator("h1").tap()
    expect(tip).to_be_hidden()
    tab.close()


@in_light_and_dark
def test_highlighted_words_stay_text_and_stay_legible(tab, tmp_path, scheme):
    words = [*TOKENS, "CONTENT"]
    visit(tab, highlight(words, [0, 0.5, 1, -1]), tmp_path, scheme)
    expect(tab.locator("p span")).to_have_text(words)
    expect(tab.locator("img, script")).to_have_count(0)
    pictures = [on_screen(x) for x in tab.locator("p span").all()]
    paper, half, full, negative = (x[len(x) // 2, 1] for x in pictures)
    np.testing.assert_allclose(half, (paper + full) / 2, atol=0.01)
    assert full[2] - full[0] > 0.4 < negative[0] - negative[2]
    for picture in pictures:  # the contrast that WCAG asks of text
        luminance = picture**2.2 @ [0.2126, 0.7152, 0.0722] + 0.05
        tint = luminance[len(picture) // 2, 1]
        assert (tint / luminance.min() if scheme == "light" else luminance.max() / tint) > 4.5
