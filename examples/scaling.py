"""Shows why dot-product attention divides its scores by √d.

    python examples/scaling.py

It measures the softmax of random queries and keys at several widths d, with and
without the division. It then trains a layer on a lookup task, and plots the
learning curves. docs/why-attention.md explains the results.
"""

from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from ka_examples.experiments.command import Experiment
from ka_examples.models import probes

WIDTHS = [4, 8, 16, 32, 64, 128, 256, 512, 1024]
KEYS = 16
TRAINED_WIDTHS = [16, 1024]
SCORES = ["scaled", "unscaled", "additive"]
SYMBOLS, QUESTIONS, BATCH = 256, 2, 64
POINTS = 50  # on a learning curve


def softmax_statistics(d: int, scale: bool, random: Any, queries: int = 1000) -> dict[str, float]:
    """Of queries and keys with independent components of unit variance."""
    # In float64, where no weight rounds to 0 and a logarithm gives the score back.
    layer = ka.ScaledDotProductAttention(scale=scale, dtype="float64")
    query, key = random.standard_normal((queries, 1, d)), random.standard_normal((queries, KEYS, d))
    # A bias is added to the scores, so the gradient for it is the gradient for them.
    bias = tf.zeros((queries, 1, KEYS), tf.float64)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(bias)
        _, weights = layer(query, key, attention_bias=bias, return_attention_scores=True)
        each = tf.unstack(weights, axis=-1)
    jacobians = np.concatenate([tape.gradient(weight, bias) for weight in each], axis=1)
    return {
        "variance": np.log(weights).var(axis=-1, ddof=1).mean(),
        "max_weight": np.max(weights, axis=-1).mean(),
        "entropy": ka.inspection.entropy(weights).mean(),
        "gradient": np.median(np.linalg.norm(jacobians, axis=(1, 2))),
    }


def tables(random: Any, count: int) -> tuple[Any, np.ndarray]:
    """Tables of different keys with a value each, some keys to look up, and the answers."""
    keys = random.permuted(np.tile(np.arange(SYMBOLS, dtype="uint8"), (count, 1)), axis=1)[:, :KEYS]
    values = random.integers(SYMBOLS, size=(count, KEYS))
    rows = random.integers(KEYS, size=(count, QUESTIONS))
    asked, answers = (np.take_along_axis(x, rows, axis=1) for x in (keys, values))
    return tuple(x.astype("int32") for x in (keys, values, asked)), answers.astype("int32")


def learning_curve(score: str, d: int, steps: int, seed: int) -> dict[str, Any]:
    """Every model gets the same batches, each once, and the same optimizer."""
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng([seed, 1])
    held_out, training = tables(random, 512), tables(random, steps * BATCH)
    model = probes.lookup(score, d, SYMBOLS)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, jit_compile=True)
    batches = tf.data.Dataset.from_tensor_slices(training).batch(BATCH).as_numpy_iterator()
    marks, accuracy = np.unique(np.linspace(0, steps, POINTS + 1).astype(int)), []
    for gap in np.diff(marks, prepend=0):
        for _ in range(gap):
            model.train_on_batch(*next(batches))
        accuracy.append(np.mean(model.predict_on_batch(held_out[0]).argmax(-1) == held_out[1]))
    print(f"d = {d:4d}, {score:8s}: {accuracy[-1]:6.1%} right after {steps} steps", flush=True)
    return {"parameters": model.count_params(), "steps": marks.tolist(), "accuracy": accuracy}


def main() -> None:
    run = Experiment("scaling", __doc__, steps=3000)
    random, softmax = np.random.default_rng(run.seed), {}
    for name in ("scaled", "unscaled"):
        rows = [softmax_statistics(d, name == "scaled", random) for d in WIDTHS]
        softmax[name] = {figure: [row[figure] for row in rows] for figure in rows[0]}
        print(f"\n{name:8s}", *(f"{figure:>11s}" for figure in rows[0]))
        for d, row in zip(WIDTHS, rows, strict=True):
            print(f"d = {d:4d}", *(f"{value:11.4g}" for value in row.values()))

    print(f"\nLearning to look up one of {KEYS} keys.")
    learning = {
        str(d): {score: learning_curve(score, d, run.steps, run.seed) for score in SCORES}
        for d in TRAINED_WIDTHS
    }
    run.finish(widths=WIDTHS, softmax=softmax, learning=learning)


if __name__ == "__main__":
    process.run(main)
