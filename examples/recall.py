"""Measures how many key-value pairs linear and softmax attention can recall.

    python examples/recall.py

Each position of the input presents a new pair, and asks for the value of one of
the keys seen so far. The accuracy at position n is thus the recall among n
pairs. The task follows Arora et al. (2023), "Zoology".
docs/why-attention.md explains the results.
"""

from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
from keras import layers

import keras_attention as ka
from ka_examples.experiments.command import Experiment

PAIRS, KEYS, VALUES = 64, 128, 32
HEAD_WIDTHS = [8, 16]  # a layer has one head, so a linear layer's state is the square of this
EMBEDDING_WIDTH, BATCH, TEST_SEQUENCES = 16, 32, 2000
REPORTED = [4, 8, 16, 32, 64]
LEARNING_RATE = 1e-2  # chosen on the sequences of other seeds
# Each model's two layers.
MODELS = {
    "softmax": ("softmax", "softmax"),
    "plain linear": ("plain", "plain"),
    "gated delta rule": ("delta", "delta"),
    "hybrid": ("delta", "softmax"),
}


def draw(random: np.random.Generator, count: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """`(keys, values, questions), answers`, each (count, PAIRS)."""
    keys = random.random((count, KEYS)).argsort(axis=1)[:, :PAIRS].astype("int32")
    values = random.integers(0, VALUES, keys.shape, "int32")
    asked = random.integers(1 + np.arange(PAIRS), size=keys.shape)
    questions, answers = (np.take_along_axis(x, asked, axis=1) for x in (keys, values))
    return (keys, values, questions), answers


def attend(kind: str, width: int, x: Any) -> Any:
    if kind == "softmax":
        return ka.MultiHeadAttention(1, width, use_bias=False)(x, x, use_causal_mask=True)
    # A pair is one position, so no convolution has to join its halves.
    if kind == "delta":
        return ka.LinearAttention(1, width, conv_size=None)(x)
    plain: dict[str, Any] = {"decay": None, "delta_rule": False, "use_gate": False}
    return ka.LinearAttention(1, width, conv_size=None, **plain)(x)


def build(kinds: tuple[str, str], width: int) -> keras.Model:
    keys, values, questions = inputs = [keras.Input((PAIRS,), dtype="int32") for _ in range(3)]
    of_keys, of_values = (layers.Embedding(n, EMBEDDING_WIDTH) for n in (KEYS, VALUES))
    x = layers.Concatenate()([of_keys(keys), of_values(values), of_keys(questions)])
    x = layers.RMSNormalization()(x)
    for kind in kinds:
        x = layers.RMSNormalization()(x + attend(kind, width, x))
    return keras.Model(tuple(inputs), layers.Dense(VALUES)(x))


def train(model: keras.Model, inputs: Any, answers: np.ndarray) -> None:
    """One pass, so that no sequence is seen twice."""
    steps = len(answers) // BATCH
    warmup = {"warmup_target": LEARNING_RATE, "warmup_steps": steps // 10}
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - steps // 10, **warmup)
    model.compile(
        keras.optimizers.Adam(schedule, beta_2=0.98, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(inputs, answers, BATCH, shuffle=False, verbose=0)


def accuracy(model: keras.Model, inputs: Any, answers: np.ndarray) -> np.ndarray:
    """At each position."""
    return np.asarray(np.mean(np.argmax(model(inputs), axis=-1) == answers, axis=0))


def main() -> None:
    run = Experiment("recall", __doc__, steps=1000)
    random = np.random.default_rng(run.seed)
    test, training = draw(random, TEST_SEQUENCES), draw(random, run.steps * BATCH)

    results: dict[str, dict[str, Any]] = {str(width): {} for width in HEAD_WIDTHS}
    for width in HEAD_WIDTHS:
        for name, kinds in MODELS.items():
            print(f"\n{name}, with a head width of {width}")
            keras.utils.set_random_seed(run.seed)
            model = build(kinds, width)
            train(model, *training)
            right = accuracy(model, *test)
            reported = {str(n): right[n - 1] for n in REPORTED}
            results[str(width)][name] = {
                "parameters": model.count_params(),
                "right": right.tolist(),
                "among": reported,
            }
            print(
                "Values recalled, by number of pairs:",
                ", ".join(f"{n}: {x:.0%}" for n, x in reported.items()),
            )
    run.finish(recall=results)


if __name__ == "__main__":
    process.run(main)
