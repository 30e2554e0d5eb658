"""`convert` changes no prediction, and nothing in the original."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from keras_attention._backend.keras_private import sublayers
from tests import stock
from tests.helpers import assert_close, in_mode, needs, normal, randomize, with_gradients
from tests.stock import IDS, WIDTH, classifier, trained

STOCK = layers.MultiHeadAttention, layers.GroupQueryAttention
MODELS = [classifier, stock.nested, stock.sequential, stock.Subclassed]


def below(model):
    return [x for layer in sublayers(model) for x in (layer, *below(layer))]


def gradients(model):
    def joined():
        return tf.concat([tf.reshape(x, [-1]) for x in tf.nest.flatten(model(IDS))], 0)

    return with_gradients(joined, [], model.trainable_weights)


@pytest.mark.parametrize("make", MODELS)
def test_it_predicts_trains_saves_and_loads(make, tmp_path):
    original = trained(make)
    original.compile("adam", lambda y, prediction: ops.mean(prediction))
    expected, before = original(IDS), original.get_weights()
    model = ka.convert(original)
    assert type(model) is type(original)
    assert not any(isinstance(x, STOCK) for x in below(model))
    assert not {*below(model)} & {*below(original)}
    assert [w.path for w in model.weights] == [w.path for w in original.weights]
    assert_close(model(IDS), expected)

    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(IDS, tf.nest.map_structure(np.ones_like, expected), verbose=0)
    pairs = zip(model.get_weights(), before, strict=True)
    assert np.mean([(a != b).any() for a, b in pairs]) > 0.8  # a key's bias has no gradient
    assert_close([original(IDS), original.get_weights()], [expected, before], 0)

    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(IDS), model(IDS))
    model.save_weights(tmp_path / "model.weights.h5")
    (on_keras := trained(make)).load_weights(tmp_path / "model.weights.h5")
    assert_close(on_keras(IDS), model(IDS))


@pytest.mark.parametrize("make", [classifier, stock.Subclassed])  # a graph, and a user's own code
def test_it_is_traced_and_exported(make, tmp_path):
    original = trained(make)
    model = ka.convert(original, "auto" if make is classifier else "plain")  # which traces sooner
    model(IDS)
    model.export(
        tmp_path / "saved", verbose=False, input_signature=[tf.TensorSpec((None, None), "int32")]
    )
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_close(saved.serve(IDS), original(IDS))


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {"use_causal_mask": True}),
        ({"dropout": 0.1}, {}),
        ({}, {"return_attention_scores": True}),
        ({}, {"query_mask": IDS > 2, "attention_mask": (normal(1, 6, 6) > 0).astype("float32")}),
        ({}, {"attention_mask": normal(6, 6) > 0.5}),
        ({"use_gate": True, "sliding_window": 2}, {}),
    ],
)
@pytest.mark.sweep(every=3)
def test_every_treatment_of_padding_on_the_tiled_path(kind, options, given, small_tiles):
    needs(kind, options)
    make = functools.partial(kind, *((2, 3) if kind is STOCK[0] else (3, 4, 2)), **options)
    original = trained(lambda: classifier(make, **given))
    model = ka.convert(original, implementation="tiled")
    (output, *found), (expected, *rest) = gradients(model), gradients(original)
    assert_close(output, expected)
    assert_close(found, rest, 1e-4)
    assert bool(small_tiles) != ("return_attention_scores" in given)


@pytest.mark.parametrize("axes", [1, 2])
def test_axial_attention_over_a_padded_grid(axes):
    x = stock.embedded(ids := keras.Input((4, 4), dtype="int32"))
    y = layers.MultiHeadAttention(2, 3, attention_axes=axes)(x, x)
    original, grids = randomize(keras.Model(ids, y)), np.resize(IDS, (3, 4, 4))
    assert_close(ka.convert(original)(grids), original(grids))


@pytest.mark.parametrize("kind", STOCK)
def test_a_memory_a_key_or_a_mask_of_batch_1_serves_every_example(kind):
    original = kind(*((2, 3) if kind is STOCK[0] else (3, 4, 2)), dropout=0.1)
    query, one, each = (tf.constant(normal(n, 5, WIDTH, seed=i)) for i, n in enumerate((3, 1, 3)))
    original(query, one)
    layer, mask = ka.convert(randomize(original)), IDS[1:2, :5] > 0
    for inputs, given in (
        ((query, one), {"value_mask": mask}),
        ((query, each, one), {}),
        ((one, one, each), {}),
        ((query, query), {"value_mask": mask}),
    ):
        found, expected = (
            with_gradients(functools.partial(x, **given), inputs, x.weights)
            for x in (layer, original)
        )
        assert_close(found, expected, 1e-4)
    assert layer(query, one, training=True).shape == query.shape
    unknown = [tf.TensorSpec((None, None, WIDTH))] * 2
    assert_close(in_mode("graph", layer.call, unknown)(query, one), original(query, one))


def test_a_layer_that_two_graphs_share_stays_one():
    original = trained(lambda: stock.nested(share_with_inner=True))
    model = ka.convert(original)
    assert model.get_layer("shared") in model.get_layer("stack").get_layer("inner").layers
    assert_close(gradients(model), gradients(original), 1e-4)


def test_without_convert_keras_s_weights_predict_otherwise_on_padding():
    original, ours = trained(classifier), classifier(lambda: ka.MultiHeadAttention(2, 3))
    ours.set_weights(original.get_weights())
    change = np.abs(ours(IDS)[0] - original(IDS)[0]).max(axis=-1)
    assert ((change > 1e-3) == (IDS == 0)).all()


def test_what_is_frozen_stays_so_and_can_be_thawed():
    original = trained(stock.Subclassed)
    first, second = original.blocks.values()
    first.trainable = second.attention.key_dense.trainable = False
    second.attention.value_dense.bias.trainable = False
    model = ka.convert(original)
    assert [w.trainable for w in model.weights] == [w.trainable for w in original.weights]
    model.blocks["first"].trainable = model.blocks["second"].attention.key_dense.trainable = True
    assert len(model.trainable_weights) == len(model.weights) - 1
    assert not first.trainable_weights


def test_a_model_with_no_config_a_closure_and_our_own_layers_trains_its_own_weights():
    class Model(keras.Model):
        def __init__(self, attention, vectorize):
            super().__init__()
            self.parts = vectorize, layers.Embedding(9, WIDTH, mask_zero=True), attention
            self.attend = lambda x: attention(x, x)
            self.ours = ka.MultiHeadAttention(2, 3, dropout=0.5, position_bias=ka.RelativeBias(2))

        def call(self, text):
            x = self.attend(self.parts[1](self.parts[0](text)))
            return self.ours(x, x)

    vectorize = layers.TextVectorization(vocabulary=["a", "b", "c"])
    original, text = Model(layers.MultiHeadAttention(2, 3), vectorize), tf.constant(["a b c", "b"])
    original(text)
    model = ka.convert(randomize(original))
    output, *found = with_gradients(lambda: model(text), [], model.trainable_weights)
    assert_close(
        [output, *found], with_gradients(lambda: original(text), [], original.trainable_weights)
    )
    seeds = [x.numpy() for x in original.variables]
    model(text, training=True)
    assert_close([x.numpy() for x in original.variables], seeds, 0)


def test_a_subclass_stays_with_a_warning():
    class Sharp(layers.MultiHeadAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(3 * scores, mask)

    original = trained(lambda: classifier(lambda: Sharp(2, 3, dropout=0.1, name="sharp")))
    with pytest.warns(UserWarning, match="left 'sharp' as it is. It is a Sharp, a subclass"):
        model = ka.convert(original)
    assert type(model.get_layer("sharp")) is Sharp
    assert_close(model(IDS), original(IDS), 0)


def test_refusals():
    for arguments, message in (
        ((stock.Subclassed(),), "be built"),
        ((tf.Module(),), "load the `.keras` file"),
        ((classifier(), "fast"), "`implementation` must"),
    ):
        with pytest.raises(ValueError, match=message):
            ka.convert(*arguments)


def test_it_names_each_class_of_attention_that_it_leaves_once():
    class WindowAttention(layers.Layer):
        def call(self, x):
            return x

    class SelfAttention(layers.Layer):
        """It only holds a layer that is converted."""

        def build(self, shape):
            self.inner = layers.MultiHeadAttention(2, 3)
            self.inner.build(shape, shape)

        def call(self, x):
            return self.inner(x, x)

    x = keras.Input((5, 8))
    y = WindowAttention()(WindowAttention(name="window")(SelfAttention()(x)))
    y = layers.AdditiveAttention()([layers.Attention()([y, y]), y])
    with pytest.warns(UserWarning, match="class WindowAttention, and left 'window' and 1") as seen:
        ka.convert(keras.Model(x, ka.AttentionPooling()(y)))
    assert len(seen) == 1
    assert "nothing" not in str(seen[0].message)


def test_it_warns_if_it_converts_nothing():
    with pytest.warns(UserWarning, match="converted nothing in 'plain'. It converts Keras's"):
        ka.convert(keras.Sequential([keras.Input((3,)), layers.Dense(2)], name="plain"))
