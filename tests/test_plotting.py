import io

import matplotlib
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from keras_attention.plotting import plot_alignment, plot_heads

WEIGHTS = np.arange(12).reshape(3, 4) / 12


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
