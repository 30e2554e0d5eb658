"""Language models and translators, written in the ways that users write them."""

import re

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from tests.helpers import randomize

VOCABULARY, WIDTH, POSITIONS = 11, 8, 24
PROMPTS = np.array([[1, 5, 3, 7], [0, 0, 1, 4], [1, 0, 0, 0]], "int32")
SOURCE = np.array([[4, 5, 6, 7, 8], [8, 9, 0, 0, 0], [3, 3, 2, 0, 0]], "int32")
CACHE, STATE, ONCE, AGAIN = (
    "from a cache",
    "by its state",
    "computed once",
    "recomputed over the whole sequence at every step (slow)",
)
RECENT = "from its recent inputs"
register = keras.saving.register_keras_serializable(package="decoding")


def ids(name="tokens", length=None):
    return keras.Input((length,), dtype="int32", name=name)


def embed(x, **options):
    return layers.Embedding(VOCABULARY, WIDTH, **options)(x)


def finish(inputs, x, activation=None):
    return keras.Model(
        inputs, layers.Dense(VOCABULARY, activation, name="head")(layers.LayerNormalization()(x))
    )


@register
class Positions(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.words = layers.Embedding(VOCABULARY, WIDTH, name="words")
        self.places = layers.Embedding(POSITIONS, WIDTH, name="places")

    def call(self, x):
        return self.words(x) + self.places(ops.arange(ops.shape(x)[1]))


@register
class Block(layers.Layer):
    """On Keras's attention, with a causal mask that is built by hand."""

    def __init__(self, window=None, **kwargs):
        super().__init__(**kwargs)
        self.window, self.norm = window, layers.LayerNormalization()
        self.own = layers.MultiHeadAttention(2, 3, name="own")
        self.cross = layers.MultiHeadAttention(2, 3, name="cross")

    def call(self, x, memory):
        batch, length, _ = ops.shape(x)
        distance = ops.arange(length)[:, None] - ops.arange(length)
        mask = ops.cast(ops.logical_and(distance >= 0, distance < (self.window or 99)), "int32")
        x = self.norm(x + self.own(x, x, attention_mask=ops.tile(mask[None], (batch, 1, 1))))
        return x + self.cross(x, memory)


def ours(**options):
    x = embed(tokens := ids(), mask_zero=True)
    for name in ("first", "second"):
        attention = ka.MultiHeadAttention(2, 4, rotary_base=50.0, name=name, **options)
        x = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=True))
    return finish(tokens, x)


def keras_io(length=None):
    """Position embeddings, blocks of one's own, and a softmax at the end."""
    source, target = ids("source", length), ids("target", length)
    memory = layers.Dense(WIDTH, name="encoder")(Positions(name="read")(source))
    x = Block(name="block")(Positions(name="positions")(target), memory)
    return finish([source, target], x, "softmax")


def far_window(window=10):
    source, target = ids("source"), ids("target")
    return finish([source, target], Block(window, name="block")(embed(target), embed(source)))


def recurrent():
    """A Keras RNN and then attention, as in TensorFlow's tutorial."""
    source, target = ids("source"), ids("target")
    memory, state = layers.GRU(WIDTH, return_sequences=True, return_state=True, name="read")(
        embed(source)
    )
    x = layers.GRU(WIDTH, return_sequences=True, name="gru")(
        embed(target, mask_zero=True), initial_state=state
    )
    x, _, _ = layers.LSTM(WIDTH, return_sequences=True, return_state=True, name="lstm")(x)
    return finish([source, target], x + layers.Attention()([x, memory]))


def captioner():
    """A dict of inputs, an image, `AttentionRNN` and cross-attention with a position bias."""
    inputs = {"words": ids("words"), "image": keras.Input((4, 4, 3), name="image")}
    cells = layers.Reshape((4, WIDTH))(
        layers.Conv2D(WIDTH, 2, 2, name="convolution")(inputs["image"])
    )
    rnn = ka.AttentionRNN(
        layers.GRUCell(4), ka.BahdanauAttention(5), input_feeding=True, name="rnn"
    )
    x, _ = rnn(embed(inputs["words"], mask_zero=True), cells, return_attention_scores=True)
    return finish(inputs, ka.LuongAttention(position_bias=ka.ALiBi(1), name="luong")(x, cells))


def stateful():
    """Attention with a state, inside a decoder and on its own."""
    source, target = ids("source"), ids("target")
    memory, x = embed(source, mask_zero=True), embed(target, mask_zero=True)
    location = ka.LocationSensitiveAttention(5, filters=2, kernel_size=3)
    x = ka.AttentionRNN(layers.GRUCell(4), location, name="rnn")(x, memory)
    covered, _ = ka.CoverageAttention(5, name="alone")(x, memory, return_attention_scores=True)
    return finish([source, target], covered + ka.MonotonicAttention(5, stepwise=True)(x, memory))


def convolutional():
    inner = keras.Sequential(
        [layers.Conv1D(WIDTH, 3, padding="causal", name="causal")], name="inner"
    )
    parts = [layers.Embedding(VOCABULARY, WIDTH), inner, layers.Dense(VOCABULARY, name="head")]
    return keras.Sequential([ids(), *parts])


def signal_model():
    """Numbers in and out, through layers that each reach back a bounded way."""
    signal = keras.Input((None, 3), name="signal")
    x = layers.Conv1D(WIDTH, 3, padding="causal", name="convolution")(signal)
    x += ka.MultiHeadAttention(2, 4, sliding_window=4, rotary_base=9.0)(x, x, use_causal_mask=True)
    return randomize(keras.Model(signal, layers.GRU(2, return_sequences=True)(x)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.places = (
            layers.Embedding(VOCABULARY, WIDTH),
            layers.Embedding(POSITIONS, WIDTH),
        )
        self.attention, self.head = (
            layers.GroupQueryAttention(3, 4, 2, name="own"),
            layers.Dense(VOCABULARY),
        )

    def call(self, tokens):
        x = self.words(tokens) + self.places(ops.arange(ops.shape(tokens)[1])[None])
        return self.head(x + self.attention(x, x, use_causal_mask=True))


def subclassed():
    model = Subclassed()
    model(np.ones((2, 3), "int32"))
    return model


def sharp(model):
    """Random weights, large enough that a text follows its context."""
    for weight in randomize(model).trainable_weights:
        weight.assign(2 * weight)
    return model


def by_definition(model, inputs, key, count, end_id=None, change=lambda logits, text: logits):
    """Greedy search by running the whole model again for every token, on each row alone."""
    prompts, results = inputs if key is None else inputs[key], []
    for i, prompt in enumerate(prompts):
        text, new, score = np.trim_zeros(prompt).tolist(), [], 0.0
        while len(new) < count and end_id not in new:
            row = keras.tree.map_structure(lambda x, i=i: x[i : i + 1], inputs)
            tokens = np.array([text + new], "int32")
            if key is not None:
                length = (model.input[key].shape[1] or tokens.size) - tokens.size
                row[key] = np.pad(tokens, ((0, 0), (0, length)))
            logits = ops.convert_to_numpy(model(tokens if key is None else row))[0, tokens.size - 1]
            logits = np.log(logits + 1e-38) if abs(logits.sum() - 1) < 1e-5 else logits
            new.append(int(np.argmax(change(logits.copy(), text + new))))
            score += logits[new[-1]] - np.logaddexp.reduce(logits)
        results.append((new, score))
    return results


def assert_same(result, expected):
    found, lengths, scores = map(ops.convert_to_numpy, result)
    assert [x[:n].tolist() for x, n in zip(found, lengths, strict=True)] == [x for x, _ in expected]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-3, atol=1e-3)


def summary(generator):
    """How each layer is computed, and whether any call ran without a cache."""
    generator.summary(print_fn=(text := []).append)
    return dict(re.findall(r"(\S+)  +([^:\n]+)", text[0])), "without a cache" in text[0]
