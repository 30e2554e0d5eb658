"""A decoder's weight gradients under XLA, which are taken after its loop, equal the eager ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from keras_attention._backend import after_the_loop
from tests.helpers import assert_close


class OtherRows(layers.Layer):
    """A cell whose products have more rows than the batch, and fewer, and share a weight."""

    state_size = output_size = 6

    def build(self, shape):
        self.first, self.second = (self.add_weight(x) for x in ((shape[-1], 6), (3, 3)))

    def call(self, x, states):
        halves = ops.reshape(ops.tanh(x @ self.first) + states[0], (-1, 3))
        new = ops.reshape(halves @ self.second + halves[:1] @ self.second, (-1, 6))
        return ops.tanh(new), [ops.tanh(new)]


DECODERS = {
    "GRU": lambda: (layers.GRUCell(6), ka.BahdanauAttention(5)),
    "stack": lambda: ([layers.LSTMCell(6), layers.GRUCell(6)], ka.MultiHeadAttention(2, 3)),
    "stateful": lambda: (layers.GRUCell(6), ka.CoverageAttention(5)),
    "other rows": lambda: (OtherRows(), ka.LuongAttention()),
}


@pytest.fixture
def deferred(monkeypatch):
    """The shapes of the weights whose gradients were left until after the loop."""
    shapes, slots_of = [], after_the_loop.slots_of

    def noting(weight, *sizes):
        shapes.append(tuple(weight.shape))
        return slots_of(weight, *sizes)

    monkeypatch.setattr(after_the_loop, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(after_the_loop, "slots_of", noting)
    return shapes


@pytest.mark.parametrize("name", DECODERS)
def test_the_gradients_are_the_eager_ones_with_unknown_shapes_and_padding(name, deferred):
    keras.utils.set_random_seed(0)
    rnn, random = ka.AttentionRNN(*DECODERS[name]()), np.random.default_rng(0)
    x, memory = (tf.constant(random.normal(size=(3, n, 4)), "float32") for n in (5, 7))

    def gradients(x, memory):
        with tf.GradientTape() as tape:
            tape.watch([x, memory])
            loss = tf.nn.l2_loss(rnn(x, memory, inputs_mask=x[..., 0] > -0.5))
        return tape.gradient(loss, [x, memory, *rnn.trainable_weights])

    expected = gradients(x, memory)
    assert not deferred
    compiled = tf.function(gradients, [tf.TensorSpec((None, None, 4))] * 2, jit_compile=True)
    for found, right in zip(compiled(x, memory), expected, strict=True):
        assert_close(found, right, 1e-4)
    assert {tuple(x.shape) for x in rnn.cell.weights if "bias" not in x.name} <= {*deferred}
