"""`MultiHeadAttention` against Keras's own."""

import inspect

import keras
import pytest

import keras_attention as ka
from tests.helpers import BATCH, KEYS, QUERIES, assert_close, normal, padding, randomize

INPUTS = [normal(BATCH, QUERIES, 11), normal(BATCH, KEYS, 13), normal(BATCH, KEYS, 17)]


def model_of(kind, options):
    inputs = [keras.Input(x.shape[1:]) for x in INPUTS]
    mask = keras.ops.convert_to_tensor(padding([7, 5, 6], KEYS)[:, None])
    outputs = kind(2, 19, **options)(
        *inputs, attention_mask=mask, use_causal_mask=True, return_attention_scores=True
    )
    return keras.Model(inputs, outputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"value_dim": 23, "use_bias": False},
        {"output_shape": (2, 29)},
        {"output_shape": 4, "sliding_window": 2},
    ],
)
def test_it_takes_keras_s_weights_and_gives_its_numbers(options, tmp_path):
    if (
        not options.keys()
        <= inspect.signature(keras.layers.MultiHeadAttention.__init__).parameters.keys()
    ):
        pytest.skip("This version of Keras lacks the option.")
    theirs = randomize(model_of(keras.layers.MultiHeadAttention, options))
    by_list, by_file = (model_of(ka.MultiHeadAttention, options) for _ in range(2))
    by_list.set_weights(theirs.get_weights())
    theirs.save_weights(tmp_path / "keras.weights.h5")
    by_file.load_weights(tmp_path / "keras.weights.h5")
    for ours in (by_list, by_file):
        assert_close(ours(INPUTS), theirs(INPUTS), 1e-4)
        assert ours.outputs[0].shape == theirs.outputs[0].shape


def test_projections_start_unlike_each_other_at_glorot_s_size():
    layer = ka.MultiHeadAttention(8, 32)
    layer.build((None, None, 256), (None, None, 256))
    kernels = layer.get_weights()[::2]
    assert (kernels[0] != kernels[1]).any()
    assert [kernel.std() for kernel in kernels] == pytest.approx([256**-0.5] * 4, rel=0.02)
