"""`rollout` on maps whose axes are not (examples, heads, positions, positions)."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.inspection import attention_maps, rollout
from tests.helpers import assert_close, normal, randomize

GRID = normal(2, 3, 3, 5)


def maps_of(attend):
    x = keras.Input(GRID.shape[1:])
    model = keras.Model(x, ka.AttentionPooling(name="pool")(attend(x)))
    return attention_maps(randomize(model), GRID)


def as_sequences(length):
    """Attention within each run of `length` positions of the grid."""

    def attend(x):
        y = ops.reshape(x, (-1, length, 5))
        return ops.reshape(ka.MultiHeadAttention(2, 3, name="self")(y, y), (-1, 3, 3, 5))

    return attend


@pytest.mark.parametrize("axes", [None, 1])
def test_attention_over_a_grid_is_refused(axes):
    maps = maps_of(lambda x: ka.MultiHeadAttention(2, 3, attention_axes=axes)(x, x))
    with pytest.raises(ValueError, match=r"not a grid.*reshape its map"):
        rollout(maps)


def test_a_square_grid_s_pooling_is_passed_over_and_a_reshaped_grid_is_its_sequence():
    flat = maps_of(as_sequences(9))
    assert flat["pool"].shape == (2, 3, 3)
    expected = (flat["self"].mean(axis=1) + np.eye(9)) / 2
    assert_close(rollout(flat), expected)
    grid = maps_of(lambda x: ka.MultiHeadAttention(2, 3, name="self")(x, x))
    assert_close(rollout([grid["self"].reshape(2, 2, 9, 9)]), expected)
    with pytest.raises(ValueError, match="hold self-attention maps"):
        rollout([flat["pool"]])


def test_windows_are_refused():
    maps = maps_of(as_sequences(3))
    for given in (maps, [maps["self"]]):
        with pytest.raises(ValueError, match=r"\['self'\] holds more than .* in windows"):
            rollout(given)
    with pytest.raises(ValueError, match="one batch size"):
        rollout([maps["self"].copy(), np.ones((2, 9))])


def test_a_page_refuses_to_label_a_grid_or_a_window_as_a_sentence():
    maps = maps_of(as_sequences(3))
    for key, message in (("pool", "plot_overlay"), ("self", "two dicts")):
        with pytest.raises(ValueError, match=message):
            ka.plotting.view({key: maps[key]}, [*"abc"])
