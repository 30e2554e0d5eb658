import io
import itertools

import keras
import matplotlib
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from matplotlib.image import AxesImage, imread

import keras_attention as ka
from keras_attention.plotting import plot_alignment, plot_heads, plot_overlay, view
from tests.helpers import assert_close, randomize, shown_in

WEIGHTS = np.pad(np.arange(1, 7).reshape(2, 3) / 7, (0, 1))  # the last row and column are padding


def test_source_across_target_down_without_padding_and_with_tokens_as_they_are():
    settings = dict(matplotlib.rcParams)
    ax = plot_alignment(tf.constant(WEIGHTS), ["$a^^$", "é", "▁b"], tf.constant(["l'", "été"]))
    ax.figure.savefig(io.BytesIO())  # fails if "$a^^$" is read as a formula
    np.testing.assert_array_equal(ax.images[0].get_array(), WEIGHTS[:2, :3])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$a^^$", "é", "▁b"]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["l'", "été"]
    assert dict(matplotlib.rcParams) == settings


def test_one_strip_on_given_axes():
    ax = Figure().subplots()
    assert plot_alignment(WEIGHTS[0], list("abcd"), ax=ax) is ax
    assert ax.images[0].get_array().shape == (1, 4)


@pytest.mark.parametrize(
    ("weights", "tokens", "message"),
    [
        (WEIGHTS[None], ["a"], "pick one example"),
        (WEIGHTS, list("abcde"), "1 to 4"),
        (WEIGHTS, "ab", "one string"),
    ],
)
def test_refusals(weights, tokens, message):
    with pytest.raises(ValueError, match=message):
        plot_alignment(weights, tokens)


def texts(labels):
    return [label.get_text() for label in labels]


def test_a_strip_s_colour_scale_is_inside_the_picture():
    ax = plot_alignment(np.full(13, 1 / 13), ["because"] * 13)
    ax.figure.draw_without_rendering()
    scale = ax.child_axes[0].get_tightbbox()
    assert 0 <= scale.y0 < scale.y1 < ax.get_window_extent().y0


def test_control_characters_are_spelled_out():
    ax = plot_alignment([0.5, 0.3, 0.2], ["a\n", "\x02", "\x85"])
    ax.figure.savefig(io.BytesIO())  # warns of a character that it cannot draw
    assert texts(ax.get_xticklabels()) == [r"a\n", r"\x02", r"\x85"]


def test_labelled_padding_goes_unless_it_was_read():
    weights = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0.5, 0.5, 0, 0], [0, 0, 0, 0, 0]])
    ax = plot_alignment(weights, ["<pad>", "a", "b", "unread", ""], ["0", "x", "y", "[PAD]"])
    assert texts(ax.get_xticklabels()) == ["a", "b", "unread"]
    assert texts(ax.get_yticklabels()) == ["x", "y"]
    np.testing.assert_array_equal(ax.images[0].get_array(), weights[1:3, 1:4])
    assert texts(plot_alignment([0.9, 0.1], ["a", "<pad>"]).get_xticklabels()) == ["a", "<pad>"]


WORDS = ["the", "red", "car"]


def weights_in(shown):
    bits = np.frombuffer(shown["weights"]["places"].encode(), "uint8").reshape(-1, 2) - ord("?")
    return np.array(shown["weights"]["values"].split(), float)[bits @ [64, 1]].tolist()


def to_two_digits(weights):
    return [float(f"{x:.1e}") for x in np.ravel(weights)]


def test_a_page_holds_two_right_digits_of_every_weight():
    rng = np.random.default_rng(0)
    weights = rng.choice([-1, 1], (1, 200, 200)) * 10 ** rng.uniform(-17, 2.9, (1, 200, 200))
    weights[0, 0, :2] = 0, 1e-30
    found = weights_in(shown_in(view({"linear": weights}))[0])
    assert len({*found}) > 3500  # nearly every code
    assert found == [0, 0, *to_two_digits(weights)[2:]]


@pytest.fixture(scope="module")
def maps_of():
    """With Keras's `Attention` too, which spreads a padded query over all the keys."""
    x = keras.layers.Embedding(9, 4, mask_zero=True)(ids := keras.Input((None,), dtype="int32"))
    ours = ka.AttentionPooling(name="pool")(ka.MultiHeadAttention(2, 3, name="self")(x, x))
    y = keras.layers.Attention(name="causal")([x, x], use_causal_mask=True)
    model = randomize(keras.Model(ids, [ours, y]))
    return lambda ids: ka.inspection.attention_maps(model, np.array([ids]))


@pytest.mark.parametrize("ids", [[0, 0, 3, 4, 5], [3, 0, 4, 0, 5], [0, 3, 4, 5, 0], [3, 4, 5, 0]])
def test_labels_stand_on_the_real_positions(ids, maps_of):
    padded, alone = maps_of(ids), maps_of([3, 4, 5])
    for shown, expected in zip(shown_in(view(padded, WORDS)), alone.values(), strict=True):
        assert shown["keys"] == WORDS
        assert weights_in(shown) == to_two_digits(expected)
    for plot, key, pick in ((plot_heads, "self", 0), (plot_alignment, "self", (0, 0))):
        image = plot(padded[key][pick], WORDS, WORDS).figure.findobj(AxesImage)[0]
        assert_close(image.get_array(), alone[key][0, 0])
        assert texts(image.axes.get_xticklabels()) == texts(image.axes.get_yticklabels()) == WORDS
    assert_close(plot_alignment(padded["pool"][0], WORDS).images[0].get_array(), alone["pool"])


def test_a_map_that_reads_the_padding_takes_its_positions_from_one_that_does_not():
    unmasked = np.arange(25).reshape(1, 5, 5) / 25
    shown, _ = shown_in(view({"unmasked": unmasked, "pool": [[0, 0, 0.2, 0.3, 0.5]]}, WORDS))
    assert (shown["queries"], shown["keys"]) == (WORDS, ["", "", *WORDS])
    assert weights_in(shown) == to_two_digits(unmasked[0, 2:])


@pytest.mark.parametrize("weights", [[0, 0, 0.25, 0, 0.75], [0.25, 0, 0.75, 0, 0]])
def test_a_token_without_weight_does_not_move_the_labels(weights):
    ax = plot_alignment(weights, WORDS)
    assert texts(ax.get_xticklabels()) == WORDS
    assert ax.images[0].get_array().tolist() == [[0.25, 0, 0.75]]


@pytest.mark.parametrize("weights", [[0.2] * 5, [0, 0, 1, 0, 0], [0.5, 0, 0, 0, 0.5]])
def test_tokens_that_could_stand_at_either_end_are_refused(weights):
    with pytest.raises(ValueError, match=r"which 3 of the 5 positions.*Give tokens for all"):
        plot_alignment(weights, WORDS)


@pytest.mark.parametrize("given", [None, "one", "each"])
def test_heads_share_one_scale(given):
    heads, ax = np.stack([WEIGHTS, WEIGHTS / 2, WEIGHTS / 3]), None
    if given:
        ax = Figure().subplots(1, 3 if given == "each" else 1)
    figure = plot_heads(heads, list("abc"), list("xy"), ax=ax)
    figure.savefig(io.BytesIO())
    images = figure.findobj(AxesImage)
    np.testing.assert_array_equal([image.get_array() for image in images], heads[:, :2, :3])
    assert {image.get_clim() for image in images} == {(0, WEIGHTS[1, 2])}
    assert given is None or figure is np.ravel(ax)[0].figure
    with pytest.raises(ValueError, match="pick one example"):
        plot_heads(heads[None], list("abc"), list("xy"))


@pytest.mark.parametrize("length", [5, 50])
def test_labels_are_legible_apart_and_inside_the_picture(length):
    tokens = [f"word{i}" for i in range(length)]
    weights = np.full((2, length, length), 1 / length)
    for figure in (
        plot_alignment(weights[0], tokens, tokens).figure,
        plot_alignment(weights[0, 0], tokens).figure,
        plot_heads(weights, tokens, tokens),
    ):
        figure.draw_without_rendering()
        ax = figure.axes[0]
        points_per_token = ax.get_window_extent().width / length * 72 / figure.dpi
        for label in ax.get_xticklabels() + ax.get_yticklabels():
            assert 7 <= label.get_fontsize() <= points_per_token
            assert all(figure.bbox.contains(*x) for x in label.get_window_extent().corners())


def test_long_inputs_stay_a_readable_size():
    def tokens(count):
        return [f"t{i}" for i in range(count)]

    speech = plot_alignment(np.ones((20, 1500)), tokens(1500), tokens(20))
    heads = plot_heads(np.ones((12, 197, 197)))
    for picture, ax in ((speech, speech), (heads, heads.axes[0])):
        height, width, _ = imread(io.BytesIO(picture._repr_png_())).shape
        assert 400 < height < width < 2400
        assert min(label.get_fontsize() for label in ax.get_xticklabels()) >= 7
    assert texts(speech.get_yticklabels()) == tokens(20)


@pytest.mark.parametrize("white", [np.uint8(255), 1.0, 7.0])
def test_an_overlay_colours_the_place_that_has_the_weight(white):
    image = np.full((20, 40, 3), white)
    image[0, 0] = 0
    ax = plot_overlay(np.eye(8)[3], image)  # the top right of 2 × 4
    pixels = imread(io.BytesIO(ax._repr_png_()))[::-1]

    def green(x, y):
        column, row = ax.transData.transform((x, y)).astype(int)
        return pixels[row, column, 1]

    assert green(35, 4) < 0.4
    assert green(35, 16) == green(15, 4) == 1
    with pytest.raises(ValueError, match="class token"):
        plot_overlay(np.ones(9), image)
    with pytest.raises(ValueError, match="pick one"):
        plot_overlay(np.ones(8), image[None])


def colour_at(ax, x, y):
    pixels = imread(io.BytesIO(ax._repr_png_()))[::-1]
    column, row = ax.transData.transform((x, y)).astype(int)
    return pixels[row, column, :3]


def test_negative_weights_have_their_own_colour_and_zero_has_none():
    weights = np.array([[-3.0, 0, 1.5]] * 3)
    overlay = plot_overlay(weights, np.ones((3, 3)))
    for ax in (plot_alignment(weights), plot_heads(weights[None]).axes[0], overlay):
        negative, zero, positive = (colour_at(ax, x, 1) for x in range(3))
        assert ax.images[-1].get_clim() == (-3, 3)
        assert zero.min() > 0.93
        assert (negative[0] - negative[1]) * (positive[0] - positive[1]) < -0.05
        assert sink_bars(ax) is None


def sink_bars(ax):
    found = [x for x in ax.child_axes if x.get_title() == "sink"]
    return [bar.get_width() for bar in found[0].patches] if found else None


def test_the_share_of_a_sink_stands_beside_each_row():
    weights = np.array([[0, 0, 0], [0, 0.75, 0], [0, 0.06, 0.04]])
    assert sink_bars(plot_alignment(weights, [*"ab"], [*"ab"])) == pytest.approx([0.25, 0.9])
    assert sink_bars(plot_alignment(weights)) == pytest.approx([0, 0.25, 0.9])
    figure = plot_heads([weights, weights / 2], [*"ab"], [*"ab"])
    assert sink_bars(figure.axes[1]) == pytest.approx([0.625, 0.95])
    figure.draw_without_rendering()
    first, second = figure.axes
    boxes = [x.get_window_extent() for x in (first, *first.child_axes, second, *second.child_axes)]
    assert all(a.x1 < b.x0 for a, b in itertools.pairwise(boxes))
    assert boxes[-1].x1 < figure.bbox.x1
    assert plot_overlay(np.eye(2) / 5, np.ones((4, 4))).get_xlabel().startswith("60% of the weight")
    assert plot_overlay(np.eye(2) / 2, np.ones((4, 4))).get_xlabel() == ""


@pytest.mark.parametrize(
    ("weights", "tokens"),
    [
        ([[0.5, 0.496], [0, 0]], None),  # rounding, and a query that reads nothing
        ([[0.1, 0.2], [1.3, 0.4]], None),  # linear attention
        ([[0.7, 0.3, 0.0]], [*"ab"]),  # a key that is left out
    ],
)
def test_no_sink_is_shown_where_there_is_none(weights, tokens):
    assert sink_bars(plot_alignment(weights, tokens)) is None


def test_only_its_origin_tells_a_pooled_grid_from_rows_with_a_sink():
    model = keras.Sequential([keras.Input((2, 3, 4)), ka.AttentionPooling(name="pool")])
    grid = ka.inspection.attention_maps(model, np.ones((1, 2, 3, 4)))["pool"][0]
    assert sink_bars(plot_alignment(grid)) is None
    assert sink_bars(plot_alignment(grid.copy())) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("maps", "options", "message"),
    [
        (WEIGHTS, {}, "a dict of weights"),
        ({"a": np.ones((1, 2, 2, 2, 2))}, {}, "plot_overlay"),
        ({"a": WEIGHTS}, {"example": 3}, "below the batch size"),
        ({"a": WEIGHTS * np.nan}, {}, "diverged"),
        ({"a": np.ones((1, 9, 1000, 1000), "float32")}, {"source_tokens": None}, r"layers=\['a'\]"),
    ],
)
def test_a_page_s_refusals(maps, options, message):
    with pytest.raises(ValueError, match=message):
        view(maps, **{"source_tokens": ["a"], **options})
