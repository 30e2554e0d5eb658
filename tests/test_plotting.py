import io

import matplotlib
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure

from keras_attention.plotting import plot_alignment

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
