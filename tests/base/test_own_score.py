"""Subclasses of `AttentionBase`, beyond the one that all the other tests use."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import WIDTH, Distance, assert_close, randomize, sequences, with_gradients

SEEDS = keras.random.SeedGenerator(0)


@keras.saving.register_keras_serializable(package="tests")
class WithSublayer(ka.AttentionBase):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(WIDTH)

    def score(self, query, key):
        return ops.einsum("bqd,bkd->bqk", self.dense(query), key)


def test_a_score_s_own_sublayers_are_built_saved_and_loaded(tmp_path):
    inputs = [keras.Input((None, WIDTH)) for _ in range(2)]
    model = randomize(keras.Model(inputs, WithSublayer(scale="learned", soft_cap=3.0)(*inputs)))
    assert len(model.weights) == 3
    model.save(tmp_path / "model.keras")
    batch = list(sequences())
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(batch), model(batch), 0)


class Bilinear(ka.AttentionBase):
    def build(self, query_shape, value_shape, key_shape=None):
        self.kernel = self.add_weight(shape=(query_shape[-1], value_shape[-1]))
        super().build(query_shape, value_shape, key_shape)

    def score(self, query, key):
        return ops.einsum("bqd,de,bke->bqk", query, self.kernel, key)


def test_an_einsum_score_trains_inside_a_decoder_under_xla():
    rnn = ka.AttentionRNN(layers.GRUCell(4), Bilinear())
    rnn(*sequences())

    def results(*inputs):
        return with_gradients(rnn, inputs, rnn.trainable_weights)

    compiled = tf.function(results, [tf.TensorSpec((None, None, WIDTH))] * 2, jit_compile=True)
    assert_close(compiled(*sequences()), results(*sequences()), 1e-4)


def test_mistakes_in_a_subclass_are_named():
    class WrongShape(ka.AttentionBase):
        def score(self, query, key):
            return ops.einsum("bqd,bkd->bkq", query, key)

    class OverridesBuiltIn(ka.ScaledDotProductAttention):
        def score(self, query, key):
            return query

    with pytest.raises(ValueError, match=r"\(batch, queries, keys\), here \(3, 5, 7\)"):
        WrongShape()(*sequences())
    with pytest.raises(TypeError, match="Override `score_heads`"):
        OverridesBuiltIn()


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("kind", [Distance, WithSublayer])
@pytest.mark.sweep
def test_a_score_of_one_s_own_takes_the_tiled_path_if_asked(kind, mode, small_tiles):
    def results(**options):
        layer = kind(scale="learned", dropout=0.2, seed=1, **options)
        layer.build((None, None, WIDTH), (None, None, WIDTH))
        randomize(layer)

        def call(*inputs):
            return layer(*inputs, use_causal_mask=True, training=True)

        def run():
            return with_gradients(call, sequences(), layer.trainable_weights)

        return (run if mode == "eager" else tf.function(run, jit_compile=mode == "xla"))()

    plain = results()
    assert not small_tiles
    assert_close(results(implementation="tiled"), plain, 1e-4)
    assert small_tiles


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda scores: scores - ops.mean(scores, axis=-1, keepdims=True), "depends on other"),
        (lambda scores: scores + ops.arange(scores.shape[2], dtype="float32"), "their places"),
        (lambda scores: scores / ops.abs(scores), "vectors of zeros"),
        (lambda scores: scores + keras.random.normal((), seed=SEEDS), "draws random numbers"),
    ],
)
def test_a_score_that_tiles_would_change_is_refused(change, reason):
    class Changed(ka.AttentionBase):
        def score(self, query, key):
            return change(ops.einsum("bqd,bkd->bqk", query, key))

    Changed()(*sequences())
    with pytest.raises(ValueError, match=reason):
        Changed(implementation="auto")(*sequences())
