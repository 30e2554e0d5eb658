"""Each public feature through the interface that users call, beside the plainest stock way.

`python -m benchmarks.features [NAME ...]`. The sides take turns in one process. Where they return
something, they have the same weights and must agree.
"""

import itertools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import sentencepiece
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from benchmarks.attention import header, row
from benchmarks.measure import processor, seconds_of

HEADS, VOCABULARY, BATCHES, NEW_TOKENS, SECONDS = 4, 1000, 4, 20, 2.0
SMALL, LARGE = (4, 24, 48), (12, 200, 192)  # batch, length and width
Size = tuple[int, int, int]
Sides = tuple[Callable[[], Any], Callable[[], Any]]  # ours and the stock way
FEATURES: dict[str, tuple[Callable[[Size], Sides], str]] = {}


def beside(stock: str) -> Callable[[Any], Any]:
    return lambda function: FEATURES.setdefault(function.__name__, (function, stock))[0]


def numbers(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def stock_block(x: Any, module: Any = layers) -> Any:
    width, normed = x.shape[-1], layers.LayerNormalization(epsilon=1e-5)(x)
    x += module.MultiHeadAttention(HEADS, width // HEADS)(normed, normed, use_causal_mask=True)
    hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization(epsilon=1e-5)(x))
    return x + layers.Dense(width)(hidden)


def language_models(width: int) -> tuple[Any, Any]:
    """Two blocks with our attention, and the same with Keras's."""

    def build(module: Any) -> Any:
        ids = keras.Input((None,), dtype="int32")
        x = stock_block(stock_block(layers.Embedding(VOCABULARY, width)(ids), module), module)
        return keras.Model(ids, layers.Dense(VOCABULARY)(x))

    ours, stock = build(ka), build(layers)
    ours.set_weights(stock.get_weights())
    return ours, stock


def ids_of(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, VOCABULARY, (batch, length)).astype("int32")


def fitting(size: Size, *functions: Callable[[Any], Any]) -> Any:
    """For each function of a sequence, a few steps of plain `fit`."""
    x = numbers(BATCHES * size[0], *size[1:])

    def side(function: Callable[[Any], Any]) -> Callable[[], None]:
        given = keras.Input(size[1:])
        model = keras.Model(given, function(layers.Dense(size[2])(given)))
        model.compile("adam", "mse")
        y = np.zeros((len(x), *model.output.shape[1:]), "float32")
        return lambda: model.fit(x, y, size[0], verbose=0) and None

    return tuple(map(side, functions))


def self_attention(module: Any, width: int) -> Callable[[Any], Any]:
    layer = module.MultiHeadAttention(HEADS, width // HEADS)
    return lambda x: layer(x, x, use_causal_mask=True)


@beside("Keras's layer")
def fit(size: Size) -> Any:
    return fitting(size, *(self_attention(module, size[2]) for module in (ka, layers)))


@beside("Keras's layer")
def predict(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(BATCHES * size[0], size[1])
    return lambda: ours.predict(ids, size[0], 0), lambda: stock.predict(ids, size[0], 0)


@beside("Keras's layer")
def eager_call(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(*size[:2])
    return lambda: ours(ids), lambda: stock(ids)


class CoverageByScan(layers.Layer):
    def build(self, shape: Any) -> None:
        self.query, self.key = layers.Dense(shape[-1], use_bias=False), layers.Dense(shape[-1])
        self.coverage, self.vector = (self.add_weight(shape[-1:]) for _ in range(2))

    def call(self, x: Any) -> Any:
        keys = self.key(x)

        def step(before: Any, query: Any) -> Any:
            hidden = ops.tanh(query[:, None] + keys + before[1][..., None] * self.coverage)
            weights = ops.softmax(ops.sum(hidden * self.vector, -1))
            return (weights[:, None] @ x)[:, 0], before[1] + weights

        found = tf.scan(step, ops.swapaxes(self.query(x), 0, 1), (0 * x[:, 0], 0 * x[..., 0]))
        return ops.swapaxes(found[0], 0, 1)


@beside("`tf.scan`, in `fit`")
def coverage(size: Size) -> Any:
    size = (size[0], size[1] // 2, size[2])
    return fitting(size, ka.CoverageAttention(size[2]), CoverageByScan())


@beside("two `Dense` layers, in `fit`")
def pooling(size: Size) -> Any:
    def stock(x: Any) -> Any:
        scores = layers.Dense(1, use_bias=False)(layers.Dense(size[2], "tanh")(x))
        return ops.sum(ops.softmax(scores, axis=1) * x, axis=1)

    return fitting(size, ka.AttentionPooling(), stock)


@beside("Keras's layers, in `fit`")
def block(size: Size) -> Any:
    ours = ka.TransformerBlock(ka.MultiHeadAttention(HEADS), causal=True)
    return fitting(size, ours, stock_block)


@beside("`clone_model` and `set_weights`")
def convert(size: Size) -> Sides:
    model = language_models(size[2])[1]
    return (
        lambda: ka.convert(model) and None,
        lambda: keras.models.clone_model(model).set_weights(model.get_weights()),
    )


def attention_of(model: Any) -> list[Any]:
    return [x for x in model.layers if isinstance(x, layers.MultiHeadAttention)]


@beside("calling each layer again on its input")
def attention_maps(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(*size[:2])
    attention = attention_of(stock)
    inputs_of = keras.Model(stock.inputs[0], [layer.input[0] for layer in attention])

    def by_hand() -> list[Any]:
        options = {"use_causal_mask": True, "return_attention_scores": True}
        calls = zip(attention, inputs_of(ids), strict=True)
        return [layer(x, x, **options)[1].numpy() for layer, x in calls]

    return lambda: [*ka.inspection.attention_maps(ours, ids).values()], by_hand


@beside("zeroing each head's output kernel")
def head_effects(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(*size[:2])

    def measure(logits: Any) -> Any:
        return logits[0, -1]

    def by_hand() -> list[Any]:
        whole, effects = measure(stock(ids)), []
        for layer, head in itertools.product(attention_of(stock), range(HEADS)):
            kernel = layer.output_dense.kernel
            before = kernel.numpy()
            kernel.assign(before * (np.arange(HEADS) != head)[:, None, None])
            effects.append(measure(stock(ids)) - whole)
            kernel.assign(before)
        return effects

    return lambda: [*ka.inspection.head_effects(ours, ids, measure).values()], by_hand


@beside("SentencePiece, and Keras's padding")
def tokenizer(size: Size) -> Sides:
    random = np.random.default_rng(0)
    words = ["".join(random.choice([*"etaoinshrdlu"], n)) for n in random.integers(2, 9, 3000)]
    texts = [" ".join(random.choice(words, n)) for n in random.integers(5, 25, 5000)]
    ours, texts = ka.text.Tokenizer.learn(texts, VOCABULARY), texts[: size[0] * size[1] * 2]
    with tempfile.TemporaryDirectory() as folder:
        ours.save(path := f"{folder}/tokenizer.model")
        stock = sentencepiece.SentencePieceProcessor(path)
    return lambda: ours(texts), lambda: keras.utils.pad_sequences(
        stock.encode(texts), padding="post"
    )


def whole_model_for_each_token(model: Any, ids: Any) -> Any:
    def extend(ids: Any) -> list[Any]:
        return [tf.concat([ids, tf.argmax(model(ids)[:, -1:], -1, "int32")], 1)]

    (ids,) = tf.while_loop(lambda _: True, extend, [ids], maximum_iterations=NEW_TOKENS)
    return ids[:, -NEW_TOKENS:]


@beside("an exported loop over the whole model")
def served_export(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), tf.constant(ids_of(*size[:2]))
    archive = keras.export.ExportArchive()
    archive.track(stock)
    archive.add_endpoint(
        "serve",
        lambda ids: whole_model_for_each_token(stock, ids),
        [tf.TensorSpec((None, None), "int32")],
    )
    with tempfile.TemporaryDirectory() as folder:
        ka.Generator(ours, None, pad_id=0).export(f"{folder}/ours", NEW_TOKENS)
        archive.write_out(f"{folder}/stock", verbose=False)
        a, b = (tf.saved_model.load(f"{folder}/{name}") for name in ("ours", "stock"))
    return lambda: a.signatures["serving_default"](ids)["ids"], lambda: b.serve(ids)


@beside("the whole model for each token, eagerly")
def new_generator(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(*size[:2])
    return (
        lambda: ka.Generator(ours, None, pad_id=0)(ids, NEW_TOKENS).ids,
        lambda: whole_model_for_each_token(stock, tf.constant(ids)),
    )


@beside("one eager call")
def new_stepper(size: Size) -> Sides:
    (ours, stock), ids = language_models(size[2]), ids_of(*size[:2])

    def first_step() -> Any:
        stepper = ka.Stepper(ours)
        return stepper.step(ids, stepper.init_cache(size[0], 2 * size[1]))[0]

    return first_step, lambda: stock(ids)


def compare(sides: Sides) -> list[float]:
    """Each side's quickest call, after a first one that may compile."""
    found, expected = (side() for side in sides)
    if expected is not None:
        np.testing.assert_allclose(np.ravel(found), np.ravel(expected), atol=2e-3)
    turns: list[list[float]] = []
    while len(turns) < 2 or np.sum(turns) < SECONDS:
        turns.append([seconds_of(side) for side in sides])
    return [*np.min(turns, axis=0)]


def main() -> None:
    print(processor())
    print(header("feature", "stock way", "small: ms", "faster by", "large: ms", "faster by"))
    for name in sys.argv[1:] or FEATURES:
        (function, stock), cells = FEATURES[name], list[str]()
        for size in (SMALL, LARGE):
            keras.utils.set_random_seed(0)
            ours, theirs = compare(function(size))
            cells += [f"{1e3 * ours:,.1f}", f"{theirs / ours:.2f}×"]
        print(row(name.replace("_", " "), stock, *cells), flush=True)


if __name__ == "__main__":
    main()
