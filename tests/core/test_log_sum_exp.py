"""What each kernel gives beside its mix, if the problem asks for it."""

import numpy as np
import pytest
import tensorflow as tf

from keras_attention._core import kernels
from keras_attention._core.modifiers import Mask
from keras_attention._core.problem import Problem
from keras_attention._core.scores import Additive, DotProduct
from tests.helpers import (
    assert_close,
    assert_gradients_match_differences,
    in_mode,
    normal,
    padding,
    with_gradients,
)

VECTOR = normal(4, dtype="float64")


@pytest.mark.parametrize(
    ("name", "implementation", "queries", "mode"),
    [
        ("plain", "plain", 9, "eager"),
        ("one query", "auto", 1, "eager"),
        ("tiled", "tiled", 9, "eager"),
        ("tiled", "auto", 9, "xla"),
    ],
)
def test_it_and_its_gradient_are_the_formula_s(name, implementation, queries, mode, small_tiles):
    arrays = [normal(3, 2, n, 4, seed=i, dtype="float64") for i, n in enumerate((queries, 37, 37))]
    allowed = padding([37, 5, 0], 37)[:, None, None]
    score = Additive(tf.constant(VECTOR)) if queries == 1 else DotProduct()

    def run(*arrays):
        problem = Problem(*arrays, score, (Mask(tf.constant(allowed)),), needs_log_sum_exp=True)
        kernel = kernels.kernel_for(problem, implementation)
        assert kernel.name == name
        mix, _, total = kernel.run(problem, implementation)
        return tf.concat([mix[:2] + total[:2], tf.exp(total[2:]) + 0 * mix[2:]], 0)

    def formula(arrays):
        query, key, value = arrays
        scores = query @ key.swapaxes(2, 3)
        scores = np.tanh(query + key).dot(VECTOR)[:, :, None] if queries == 1 else scores
        shares = (np.exp(scores) * allowed)[:2]
        total = shares.sum(-1, keepdims=True)
        return np.pad(shares @ value[:2] / total + np.log(total), [(0, 1), *[(0, 0)] * 3])

    signature = [tf.TensorSpec((3, 2, None, 4), "float64")] * 3
    output, *gradients = in_mode(mode, lambda *x: with_gradients(run, x), signature)(*arrays)
    assert_close(output, formula(arrays), 1e-9)
    assert_gradients_match_differences(gradients, formula, arrays)
