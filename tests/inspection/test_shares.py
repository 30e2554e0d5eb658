"""`rollout` and the monitor, on weights whose rows do not sum to 1."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.inspection import AttentionMonitor, attention_maps, rollout
from tests.helpers import assert_close, normal, randomize


def test_rollout_takes_each_head_s_shares_of_the_absolute_weights():
    signed = np.array([[[[2.0, 0], [-3, 1]], [[-0.1, 0], [0.01, 0.03]]]])
    assert_close(rollout([signed]), np.array([[[1, 0], [0.25, 0.75]]]))


def test_in_a_rollout_a_sink_s_weight_leaves_more_to_the_residual():
    # All its rows together come near 1, as those of a pooled grid do.
    weights = np.array([[[0.51, 0], [0.25, 0.25]]], "float32")
    assert_close(rollout([weights]), np.array([[[1, 0], [1 / 6, 5 / 6]]]))


def test_the_maps_and_the_monitor_of_linear_attention():
    layer, x = ka.LinearAttention(2, 3, name="linear"), normal(3, 7, 5)
    x[0, 4:] = 0
    model = randomize(keras.Sequential([keras.Input((None, 5)), keras.layers.Masking(), layer]))
    _, weights = layer(x, mask=x.any(axis=-1), return_attention_scores=True)
    assert np.min(weights) < 0
    assert_close(attention_maps(model, x, max_bytes=4 * 3 * 2 * 7 * 7), {"linear": weights})
    with pytest.raises(ValueError, match="would take 1,176 bytes"):
        attention_maps(model, x, max_bytes=1175)

    (monitor := AttentionMonitor(x)).set_model(model)
    monitor.on_epoch_end(0, logs := {})
    rows = np.abs(weights).swapaxes(1, 2)[x.any(axis=-1)]
    shares = rows / rows.sum(axis=-1, keepdims=True)
    assert_close(logs["linear/max_weight"], shares.max(axis=-1).mean())
    assert_close(logs["linear/entropy"], -np.log(shares**shares).sum(axis=-1).mean())
