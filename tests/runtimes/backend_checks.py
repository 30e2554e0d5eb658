"""What test_backends.py runs under each other backend, in a process of its own."""

import functools
import sys

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from tests import reference, stock
from tests.helpers import (
    STATEFUL_LAYERS,
    WIDTH,
    NoisyCell,
    built,
    in_steps,
    normal,
    padding,
    randomize,
    sequences,
)
from tests.released import models

assert keras.backend.backend() == sys.argv[1]


def assert_close(actual, expected):
    np.testing.assert_allclose(ops.convert_to_numpy(actual), expected, atol=2e-5, equal_nan=False)


# Every layer opens the files that TensorFlow saved, and gives its numbers.
inputs, loaded = models.inputs(), {}
# Opening older files is the same code on every backend, so the last release's stand for them all.
for path in (release := models.RELEASES[-1]).glob("*.weights.h5"):
    name = path.name.removesuffix(".weights.h5")
    model = loaded[name] = keras.saving.load_model(release / f"{name}.keras")
    model.load_weights(path)
    assert_close(model.predict_on_batch(inputs), models.expected(release)[name])
assert loaded.keys() == models.expected(models.RELEASES[-1]).keys() & models.MODELS.keys()
# A layer that no release has saved yet is made anew. Its name must differ from the loaded ones'.
for name in models.LAYERS.keys() - loaded.keys():
    loaded[name] = models.MODELS[name]()
    loaded[name].name = name

# The blocked path has the plain one's numbers.
tiled = models.build(ka.BahdanauAttention(5, scale="learned", implementation="tiled"))
tiled.set_weights(loaded["bahdanau"].get_weights())
assert_close(tiled(inputs), ops.convert_to_numpy(loaded["bahdanau"](inputs)))

(weights,) = ka.inspection.attention_maps(loaded["rnn"], inputs).values()
assert_close(weights.sum(axis=-1), [[1, 1, 0, 0, 0], [1] * 5, [0] * 5])

# A decoder with a cache: the search's score is the full causal pass's.
attention = loaded["multi_head_options"].layers[-1]
table = ops.convert_to_tensor(inputs[1][1, :6])


def step(ids, cache, constants):
    return attention.step(ops.take(table, ids, axis=0), cache)


for search, options in ((ka.greedy_search, {}), (ka.beam_search, {"length_penalty": 0.0})):
    result = search(step, attention.init_cache(1, 4), [1], 0, 4, **options)
    ids, length, score = (ops.convert_to_numpy(x).reshape(-1) for x in result)
    x = ops.take(table, np.array([[1, *ids[:3]]]), axis=0)
    full = ops.convert_to_numpy(ops.log_softmax(attention(x, x, use_causal_mask=True)))
    assert_close(full[0, range(4), ids[:4]][: length[0]].sum(), score[0])

# The layers train, with dropout and with rows that have nothing to read.
symbols = [keras.Input(x.shape[1:]) for x in inputs]
model = keras.Model(symbols, [loaded[name](symbols) for name in models.LAYERS])
model.compile(keras.optimizers.Adam(0.01), "mse")
targets = [np.ones((3, *x.shape[1:]), "float32") for x in model.outputs]
before = [w.numpy().copy() for w in model.trainable_weights]
losses = model.fit(inputs, targets, epochs=10, verbose=0).history["loss"]
assert losses[-1] < 0.9 * losses[0], losses
for weight, old in zip(model.trainable_weights, before, strict=True):
    assert np.isfinite(weight.numpy()).all(), weight.path
    assert "bias" in weight.path or (weight.numpy() != old).any(), weight.path

dropout = ka.HashedDropout(0.25, seed=1)
first, second = (ops.convert_to_numpy(dropout(np.ones((99, 99)), training=True)) for _ in range(2))
assert abs(np.mean(first == 0) - 0.25) < 0.02
assert abs(np.mean((first == 0) & (second == 0)) - 0.25**2) < 0.02

# Positions and the rolling cache, against the formula.
layer, x = built("multi_head_positions_tiled", sliding_window=3), normal(2, 9, WIDTH)
numbers = [w.numpy() for w in layer.trainable_weights]
expected, _ = reference.attention(layer, x, x, weights=numbers, causal=True)
step = functools.partial(layer.step, segment_ids=np.zeros((2, 9), "int32"))
assert_close(in_steps(step, layer.init_cache(2, 3), x, [4, 5, 9]), expected)

# A block and positions against their formulas, with unknown lengths and NaN in the padding.
symbol, real = keras.Input((None, WIDTH)), padding([9, 7], 9) & ~padding([0, 2], 9)
block = ka.TransformerBlock(built("multi_head"), causal=True)
model = randomize(keras.Model(symbol, block(ka.SinusoidalPositions()(symbol, mask=real))))
expected = reference.block(block, reference.sinusoids(x, real), real)
found = model.predict_on_batch(np.where(real[..., None], x, np.nan))
np.testing.assert_allclose(found[real], expected[real], atol=1e-4, rtol=1e-4, equal_nan=False)

# Attention with a state: against the formula, and in a decoder that trains.
real, (query, value) = padding([7, 6, 4], 7) & ~padding([0, 2, 1], 7), sequences()
symbols, decoders = [keras.Input((None, WIDTH)) for _ in range(2)], []
for name in STATEFUL_LAYERS:
    layer = built(name)
    numbers, masks = layer.get_weights(), {"allowed": real[:, None, None], "real": real}
    expected, _ = reference.attention(layer, query, value, weights=numbers, **masks)
    alone = keras.Model(symbols, layer(*symbols, value_mask=real))
    assert_close(alone.predict_on_batch([query, value]), expected)
    decoders.append(
        ka.AttentionRNN(keras.layers.GRUCell(WIDTH), layer, input_feeding=len(decoders) % 2)
    )
model = keras.Model(symbols, keras.layers.Add()([x(*symbols) for x in decoders]))
model.compile(keras.optimizers.Adam(0.01), "mse")
before = model.get_weights()
model.train_on_batch([query, value], np.ones((3, 5, 2 * WIDTH)))
assert all(
    (abs(new - old) > 1e-4).any() for new, old in zip(model.get_weights(), before, strict=True)
)


# A block of one's own has Keras work out its shapes, with symbols for the unknown sizes.
class Block(keras.layers.Layer):
    def __init__(self, attention):
        super().__init__()
        self.rnn = ka.AttentionRNN(keras.layers.GRUCell(4), attention)

    def call(self, x):
        return self.rnn(x, x)


for attention in (ka.BahdanauAttention(3), ka.MonotonicAttention(3)):
    assert Block(attention)(symbols[0]).shape == (None, None, 4 + WIDTH)

# JAX traces a decoder's step once, whatever its length, and a cell's own seed still advances.
if sys.argv[1] == "jax":
    import jax

    noisy = ka.AttentionRNN(NoisyCell(), ka.BahdanauAttention(4))
    noisy(query, value)

    def run(seeds, x):
        return noisy.stateless_call(noisy.get_weights(), seeds, x, value, training=True)

    seeds = [x.value for x in noisy.non_trainable_variables]
    sizes = {len(jax.make_jaxpr(run)(seeds, normal(3, n, WIDTH)).eqns) for n in (5, 50)}
    assert len(sizes) == 1, sizes
    first, seeds = jax.jit(run)(seeds, query)
    draws = np.concatenate([first[0], jax.jit(run)(seeds, query)[0][0]])[:, :64]
    assert len(np.unique(draws, axis=0)) == 10

# A converted model predicts the same, and trains its own weights.
original = stock.trained(stock.nested)
converted, expected = ka.convert(original), original.predict_on_batch(stock.IDS)
assert_close(converted(stock.IDS), expected)
converted.compile("adam", "mse")
converted.fit(stock.IDS, 0 * expected, verbose=0)
assert_close(original(stock.IDS), expected)
assert np.abs(converted.predict_on_batch(stock.IDS) - expected).max() > 1e-4
