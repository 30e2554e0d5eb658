"""`rollout` and the monitor, on weights whose rows do not sum to 1."""

import numpy as np

from keras_attention.inspection import rollout
from tests.helpers import assert_close


def test_rollout_takes_each_head_s_shares_of_the_absolute_weights():
    signed = np.array([[[[2.0, 0], [-3, 1]], [[-0.1, 0], [0.01, 0.03]]]])
    assert_close(rollout([signed]), np.array([[[1, 0], [0.25, 0.75]]]))


def test_in_a_rollout_a_sink_s_weight_leaves_more_to_the_residual():
    # All its rows together come near 1, as those of a pooled grid do.
    weights = np.array([[[0.51, 0], [0.25, 0.25]]], "float32")
    assert_close(rollout([weights]), np.array([[[1, 0], [1 / 6, 5 / 6]]]))
