"""Random models, of the layers that people put between an embedding and attention."""

import warnings

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from tests.helpers import randomize

WIDTH = 6
register = keras.saving.register_keras_serializable(package="padding")


@register
class Gate(layers.Layer):
    """It says nothing about masks, as most users' layers do not."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return x * ops.sigmoid(x * self.gain)


@register
class Block(layers.Layer):
    """Its attention takes the mask from the input, and the `+` then drops it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = ka.MultiHeadAttention(2, 2)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x)


@register
class MinusMean(layers.Layer):
    """It takes the mask by name, and does not hand it on."""

    def call(self, x, mask=None):
        real = ops.ones_like(x[..., :1]) if mask is None else ops.cast(mask, x.dtype)[..., None]
        return x - ops.sum(x * real, 1, keepdims=True) / ops.sum(real, 1, keepdims=True)


@register
class Reverse(layers.Layer):
    def call(self, x):
        return ops.flip(x, 1)


def on_itself(layer, **options):
    return lambda x: layer(x, x, **options)


def residual(branch):
    return lambda x: x + branch(x)


def recurrent(kind, units=WIDTH, **options):
    return kind(units, return_sequences=True, **options)


def with_state(x):
    """Keras gives no mask to a recurrent layer that has an initial state."""
    return recurrent(layers.GRU)(x, initial_state=layers.GlobalAveragePooling1D()(x))


def in_heads(x):
    heads = layers.Permute((2, 1, 3))(layers.Reshape((-1, 2, WIDTH // 2))(x))
    heads = ka.ScaledDotProductAttention()(heads, heads)
    return layers.Reshape((-1, WIDTH))(ops.transpose(heads, (0, 2, 1, 3)))


def decoder(x):
    memory, state = recurrent(layers.GRU, return_state=True)(x * 0.5)
    rnn = ka.AttentionRNN(layers.GRUCell(WIDTH), ka.BahdanauAttention(3))
    return rnn(x, memory, initial_state=[state])[..., :WIDTH]


# Each gives a function from a sequence to a sequence. No flat model of these may be refused.
SERVED = {
    "dense": lambda: layers.Dense(WIDTH, "tanh"),
    "rms": layers.RMSNormalization,
    "norm": layers.LayerNormalization,
    "batch_norm": layers.BatchNormalization,
    "dropout": lambda: layers.Dropout(0.1),
    "lambda": lambda: layers.Lambda(ops.sin),
    "pointwise": lambda: layers.Conv1D(WIDTH, 1),
    "gru": lambda: recurrent(layers.GRU),
    "both_ways": lambda: layers.Bidirectional(recurrent(layers.LSTM, WIDTH // 2)),
    "linear": lambda: ka.LinearAttention(2, 2),
    "positions": ka.SinusoidalPositions,
    "transformer": lambda: ka.TransformerBlock(ka.MultiHeadAttention(2)),
    "gate": Gate,
    "block": Block,
    "minus_mean": MinusMean,
    "convolution": lambda: layers.Conv1D(WIDTH, 3, padding="same"),
    "causal_convolution": lambda: layers.Conv1D(WIDTH, 2, padding="causal"),
    "scaled": lambda: lambda x: 2 * ops.gelu(x),
    "features": lambda: lambda x: ops.concatenate([x[..., 3:], -x[..., :3]], axis=-1),
    "add": lambda: lambda x: layers.Add()([ops.tanh(x), x]),
    "attention": lambda: residual(on_itself(ka.MultiHeadAttention(2, 2, rotary_base=9.0))),
    "causal": lambda: on_itself(ka.LuongAttention(), use_causal_mask=True),
    "keras_attention": lambda: residual(on_itself(layers.MultiHeadAttention(2, 2))),
    "state": lambda: with_state,
    "heads": lambda: in_heads,
    "decoder": lambda: decoder,
    "reversed": lambda: lambda x: ops.flip(x, 1),
    "backwards": lambda: recurrent(layers.GRU, go_backwards=True),
    "repeated": lambda: layers.UpSampling1D(2),
    "joined": lambda: lambda x: layers.Concatenate(axis=1)([x, 2 * x]),
}
NOT_SERVED = {
    "pooled": lambda: layers.MaxPooling1D(2),
    "strided": lambda: layers.Conv1D(WIDTH, 2, strides=2, padding="same"),
    "valid": lambda: layers.Conv1D(WIDTH, 2),
    "normalized_in_time": lambda: layers.UnitNormalization(axis=1),
    "running_sum": lambda: lambda x: ops.cumsum(x, axis=1),
    "centred": lambda: lambda x: x - ops.mean(x, axis=1, keepdims=True),
    "reverse": Reverse,
}
BY_DISTANCE = {"attention", "linear", "convolution", "causal_convolution", "positions"}
STEPS = SERVED | NOT_SERVED
TEXT = np.array([[3, 8, 4, 5, 7]], "int32")


def chain(steps, x):
    for step in steps:
        x = step(x)
    return x


def nested(steps, x):
    """The steps as a model of their own, for inputs like x."""
    if all(isinstance(step, keras.Layer) for step in steps):
        return keras.Sequential(steps)
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    return keras.Model(inputs, chain(steps, inputs))


def build(names, nest=None):
    """A classifier. `nest` is a slice of its steps, the embedding included, to make a model of."""
    ids = keras.Input((None,), dtype="int32")
    steps = [layers.Embedding(9, WIDTH, mask_zero=True), *(STEPS[name]() for name in names)]
    if nest:
        steps[nest] = [lambda x, inner=steps[nest]: nested(inner, x)(x)]
    steps.append(ka.AttentionPooling())
    if all(isinstance(step, keras.Layer) for step in steps):
        return randomize(keras.Sequential([ids, *steps]))
    return randomize(keras.Model(ids, chain(steps, ids)))


def counts_a_gap(names):
    return "joined" in names and bool(BY_DISTANCE & {*names[names.index("joined") :]})


def check(names, nest=None, paddings=((0, 3), (2, 1))):
    """Returns whether the model is served, and then has checked that padding changes nothing."""
    with warnings.catch_warnings(action="ignore"):  # Keras warns of each mask that it drops
        try:
            model = build(names, nest)
        except ValueError as error:
            assert "cannot keep padding out" in str(error), (names, error)  # noqa: PT017
            return False
        expected = ops.convert_to_numpy(model(TEXT))
        for padding in paddings:
            try:
                found = ops.convert_to_numpy(model(np.pad(TEXT, ((0, 0), padding))))
            except ValueError as error:
                assert counts_a_gap(names) and "between real" in str(error), (names, error)  # noqa: PT017, PT018
                return False
            np.testing.assert_allclose(
                found, expected, atol=2e-5, equal_nan=False, err_msg=str(names)
            )
    return True


def check_a_random_model(seed):
    random = np.random.default_rng(seed)
    names = [*random.choice([*SERVED], random.integers(2, 5))]
    if random.random() < 0.2:
        names.insert(random.integers(len(names)), random.choice([*NOT_SERVED]))
    start = random.integers(len(names))
    nest = slice(start, start + random.integers(1, 4)) if random.random() < 0.5 else None
    is_served = check(names, nest, [(0, random.integers(1, 9)), random.integers(1, 5, 2)])
    assert is_served or nest or counts_a_gap(names) or {*names} & {*NOT_SERVED}, names
    return is_served
