"""Ways to write attention by hand, and softmaxes that are no attention, for any backend."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_attention as ka
from keras_attention.inspection import attention_maps, head_effects, rollout
from tests.helpers import normal, randomize, shown_in

BATCH, HEADS, LENGTH, WIDTH = 3, 2, 5, 7
X, CAUSAL = normal(BATCH, LENGTH, 11), np.tri(LENGTH, dtype=bool)


def scores(q, k):
    return ops.where(CAUSAL, ops.einsum("bqhd,bkhd->bhqk", q, k) / WIDTH**0.5, -1e9)


def mixed(weights, v):
    return ops.einsum("bhqk,bkhd->bqhd", weights, v)


def with_operator(layer, q, k, v):
    weights = layer.dropout(ops.softmax(scores(q, k)))
    return ops.swapaxes(weights @ ops.swapaxes(v, 1, 2), 1, 2)


def with_queries_first(layer, q, k, v):
    return ops.einsum("bqhk,bkhd->bqhd", ops.softmax(ops.swapaxes(scores(q, k), 1, 2)), v)


def with_keys_first(layer, q, k, v):
    weights = ops.softmax(ops.swapaxes(scores(q, k), 2, 3), axis=2)
    return ops.einsum("bhkq,bkhd->bqhd", weights, v)


def with_a_sum(layer, q, k, v):
    products = ops.softmax(scores(q, k))[..., None] * ops.swapaxes(v, 1, 2)[:, :, None]
    return ops.swapaxes(ops.sum(products, axis=3), 1, 2)


def with_copies(layer, q, k, v):
    weights = ops.reshape(keras.activations.softmax(scores(q, k)), (-1, LENGTH, LENGTH))
    weights = ops.copy(ops.multiply(weights, CAUSAL.astype("float32")))
    return mixed(ops.reshape(weights, (-1, HEADS, LENGTH, LENGTH)), v)


def masked_afterwards(layer, q, k, v):
    """The weights are transposed before they are masked, so the map must be moved back."""
    weights = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / WIDTH**0.5)
    weights = ops.where(CAUSAL.T[:, None], ops.transpose(weights, (0, 3, 1, 2)), 0.0)
    return ops.einsum("bkhq,bkhd->bqhd", weights / ops.sum(weights, 1, keepdims=True), v)


# Each goes from (batch, length, heads, width) queries, keys and values to their causal mix.
WAYS = {
    "ops.softmax": lambda layer, q, k, v: mixed(ops.softmax(scores(q, k)), v),
    "Softmax": lambda layer, q, k, v: mixed(layer.softmax(scores(q, k), mask=CAUSAL), v),
    "@": with_operator,
    "queries first": with_queries_first,
    "keys first": with_keys_first,
    "a sum": with_a_sum,
    "copies": with_copies,
    "Keras's function": lambda layer, *qkv: ops.dot_product_attention(*qkv, is_causal=True),
    "our function": lambda layer, *qkv: ka.ops.dot_product_attention(*qkv, mask=CAUSAL),
}


class Block(layers.Layer):
    def __init__(self, way, **kwargs):
        super().__init__(**kwargs)
        self.way, self.softmax, self.dropout = way, layers.Softmax(), layers.Dropout(0.5)
        self.project = layers.EinsumDense("btm,mrhd->btrhd", (None, 3, HEADS, WIDTH))
        self.join = layers.EinsumDense("bthd,hdm->btm", (None, X.shape[-1]))

    def build(self, shape):
        self.project.build(shape)
        self.join.build((*shape[:2], HEADS, WIDTH))

    def call(self, x):
        return self.join(self.way(self, *ops.unstack(self.project(x), axis=2)))

    def compute_output_shape(self, shape):
        return shape


def tagger(way):
    """Its last softmax is a classifier's, with as many classes as there are positions."""
    parts = [Block(way, name="first"), Block(way, name="second"), layers.Dense(LENGTH, "softmax")]
    return randomize(keras.Sequential([keras.Input(X.shape[1:]), *parts]))


def expected_weights(block, x):
    q, k, _ = np.einsum("btm,mrhd->rbhtd", array(x), array(block.project.kernel), dtype="float64")
    shares = np.exp(q @ k.swapaxes(2, 3) / WIDTH**0.5) * CAUSAL
    return shares / shares.sum(axis=-1, keepdims=True)


def array(x):
    return ops.convert_to_numpy(x)


def effects_by_zeroing(kernel, measure):
    """`kernel` is an output projection's, with the heads on its first axis."""
    original, whole, effects = array(kernel).copy(), measure(), []
    for head in range(len(original)):
        kernel.assign(original * (np.arange(len(original)) != head)[:, None, None])
        effects.append(measure() - whole)
    kernel.assign(original)
    assert np.abs(effects).min() > 1e-4
    return np.array(effects)


def check_maps_and_effects(way):
    def measure(outputs):
        return array(outputs)[..., 0].sum()

    model = tagger(way)
    first, second, _ = model.layers
    maps, effects = attention_maps(model, X), head_effects(model, X, measure)
    assert [*maps] == [*effects] == ["first", "second"]
    for block, x in ((first, X), (second, first(X))):
        np.testing.assert_allclose(maps[block.name], expected_weights(block, x), atol=1e-5)
        expected = effects_by_zeroing(block.join.kernel, lambda: measure(model(X)))
        np.testing.assert_allclose(effects[block.name], expected, atol=1e-4)


def experts(x):
    """(batch, length, experts, width), with as many experts as there are positions."""
    return ops.stack([x * i for i in range(LENGTH)], axis=2)


def with_dense_then_pairs(shares, x):
    y = ops.matmul(shares, normal(LENGTH, LENGTH))
    return ops.matmul(y, ops.swapaxes(y * 2, 1, 2))


# Each uses a softmax's (batch, length, length) `shares` of the input `x`.
NO_ATTENTION = {
    "a classifier": lambda shares, x: shares,
    "a table": lambda shares, x: ops.matmul(shares, normal(LENGTH, WIDTH)),
    "a router": lambda shares, x: ops.einsum("bte,bted->btd", shares, experts(x)),
    "a router's sum": lambda shares, x: ops.sum(shares[..., None] * experts(x), axis=2),
    "a gate": lambda shares, x: ops.sum(shares * x[..., :LENGTH], axis=-1),
    "features": with_dense_then_pairs,
}


def check_no_map(use):
    last = layers.Lambda(lambda x: use(ops.softmax(x[..., :LENGTH]), x))
    model = keras.Sequential([Block(WAYS["@"], name="block"), last])
    model(X)
    assert [*attention_maps(model, X)] == ["block"]


def around(function, *inputs):
    """A built layer called "own", which computes `function`, and its inputs."""
    layer = layers.Lambda(lambda xs: function(*xs), name="own")
    layer(list(inputs))
    return layer, list(inputs)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def check_masking_after_the_softmax():
    model = tagger(masked_afterwards)
    expected = expected_weights(model.layers[0], X)
    np.testing.assert_allclose(attention_maps(model, X)["first"], expected, atol=1e-5)


def check_sinks():
    """A sink's column is cut off again, at either end. No other slice gives a map."""

    def attend(kept):
        return around(
            lambda s, v: mixed(ops.cast(ops.softmax(s), "float32")[kept], v), score, values
        )

    score, values = normal(3, HEADS, LENGTH, LENGTH + 1), normal(3, LENGTH, HEADS, WIDTH)
    for kept in (np.s_[..., :-1], np.s_[..., 1:]):
        maps = attention_maps(*attend(kept))
        np.testing.assert_allclose(maps["own"], softmax(score)[kept], atol=1e-6)
    effects = head_effects(*attend(kept), ops.sum)["own"]
    expected = -np.einsum("bhqk,bkhd->h", softmax(score)[kept], values)
    np.testing.assert_allclose(effects, expected, atol=1e-4)
    values = values[:, 1:]
    with pytest.raises(ValueError, match="hold an attention layer"):
        attention_maps(*attend(np.s_[..., 2:]))


# Each mixes (batch, length, heads, width) values by (batch, queries, heads, keys) weights.
PRODUCTS = {
    "einsum": lambda w, v: ops.einsum("bqhk,bkhd->bqhd", w, v),
    "ellipsis": lambda w, v: ops.einsum("...khd,...qhk->...qhd", v, w),
    "matmul": lambda w, v: ops.swapaxes(w, 1, 2) @ ops.swapaxes(v, 1, 2),
    "a sum": lambda w, v: ops.sum(w[..., None] * ops.swapaxes(v, 1, 2)[:, None], axis=3),
}


def check_equal_sizes(product):
    """With as many heads as positions, in both layouts."""
    score, values = normal(2, 4, 4, 4), normal(2, 4, 4, 3)
    first = around(lambda s, v: product(ops.softmax(s), v), score, values)
    last = around(lambda s, v: product(ops.swapaxes(ops.softmax(s), 1, 2), v), score, values)
    for given, expected in ((first, softmax(score).swapaxes(1, 2)), (last, softmax(score))):
        np.testing.assert_allclose(attention_maps(*given)["own"], expected, atol=1e-6)


def translator():
    """Its sentences are equally long, nothing is causal, and a mask is one of its inputs."""

    def attend(name, query, memory, mask):
        def function(xs):
            score = xs[0] @ ops.swapaxes(xs[1], 1, 2) + 99 * (xs[2][:, None] - 1)
            return xs[0] + ops.softmax(score) @ xs[1]

        return layers.Lambda(function, query.shape[1:], name=name)([query, memory, mask])

    inputs = source, target, mask = keras.Input((3, 4)), keras.Input((3, 4)), keras.Input((3,))
    x, y = attend("encoder", source, source, mask), attend("decoder", target, target, mask)
    y = attend("cross_again", attend("cross", y, x, mask), x, mask)
    model = keras.Model(inputs, attend("decoder_again", y, y, mask))
    return attention_maps(model, [*normal(2, 1, 3, 4), np.ones((1, 3), "float32")])


def sides(page):
    shown = shown_in(page)
    return {x["name"]: "".join(x["queries"]) + ">" + "".join(x["keys"]) for x in shown}


LABELS = {"encoder": "abc>abc", "decoder": "xyz>xyz", "cross": "xyz>abc"}


def check_sentences():
    maps = translator()
    expected = {key: LABELS[key.removesuffix("_again")] for key in maps}
    assert len(maps) == 5
    assert sides(ka.plotting.view(maps, [*"abc"], [*"xyz"])) == expected
    first, last = ((maps[key] + np.eye(3)) / 2 for key in ("decoder", "decoder_again"))
    through = rollout([maps["decoder"], maps["decoder_again"]])
    np.testing.assert_allclose(through, last @ first, atol=1e-6)
