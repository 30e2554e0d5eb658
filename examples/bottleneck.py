"""Measures how much a GRU model can copy through one vector, and with attention.

    python examples/bottleneck.py

It trains four models to copy random letters, and plots their accuracy by length
and by position. With --length-test, it instead compares six attention
mechanisms on inputs that are far longer than those they were trained on.
docs/why-attention.md explains the results.
"""

from typing import Any

if __name__ == "bottleneck":  # as pandas asks, in a notebook that was opened in this folder
    raise ImportError("examples/bottleneck.py is a script, and not the package of that name.")

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from ka_examples.data.batching import Batcher
from ka_examples.data.copying import END_ID, FIRST_LETTER, START_ID, SYMBOLS, copied_right, draw
from ka_examples.experiments import length
from ka_examples.experiments.command import Experiment
from ka_examples.models import probes, recurrent
from ka_examples.models.decoding import Decoder
from ka_examples.training.loop import Budget, train

LONGEST = 50  # in training
LENGTHS = [4, 6, 8, 10, 12, 15, 20, 30, 40, 50, 52, 55, 60, 70]
PROBED_LENGTH = 30
TEST_SEQUENCES = 500  # of each length
# Units of the encoder and the decoder. 68 gives about as many weights as the attention model has.
MODELS = {"attention": 64, "fixed 24": 24, "fixed 68": 68, "fixed 128": 128}
PROBED = "fixed 68"


def build(name: str) -> keras.Model:
    # The encoder reads left to right only, as the claim about its beginning assumes.
    attention = ka.BahdanauAttention(32) if name == "attention" else None
    return recurrent.build(
        len(SYMBOLS), attention, width=32, units=MODELS[name], dropout=0.0, bidirectional=False
    )


def copy_accuracy(model: keras.Model, tests: dict[int, np.ndarray]) -> dict[str, list[float]]:
    """From free decoding. A copy is exact if it also ends in the right place."""
    copy = Decoder(model, START_ID, END_ID)
    right = {n: copied_right(copy(rows).ids, rows) for n, rows in tests.items()}
    return {
        "exact": [x.all(axis=1).mean() for x in right.values()],
        "symbols": [x[:, :-1].mean() for x in right.values()],
        "by_position": right[PROBED_LENGTH][:, :-1].mean(axis=0).tolist(),
    }


def recall_accuracy(
    copier: keras.Model, frozen: bool, test: np.ndarray, budget: Budget, seed: int
) -> list[float]:
    """Trains a head to name the symbol at a given position, from `copier`'s one vector."""
    encoder = keras.Model(copier.inputs[0], copier.get_layer("summary").output)
    encoder.trainable = not frozen
    model = probes.recall(encoder, len(SYMBOLS), PROBED_LENGTH)

    def questions(rows: np.ndarray) -> Any:
        return (rows, np.broadcast_to(np.arange(PROBED_LENGTH, dtype="int32"), rows.shape)), rows

    shape = (budget.steps + 8, 32, PROBED_LENGTH)
    rows = np.random.default_rng([seed, 1]).integers(FIRST_LETTER, len(SYMBOLS), shape, "int32")
    batches = tf.data.Dataset.from_tensor_slices(questions(rows))
    train(model, batches.skip(8), batches.take(8), budget)
    inputs, answers = questions(test)
    return list(np.mean(np.argmax(model(inputs), axis=-1) == answers, axis=0))


def main() -> None:
    run = Experiment("bottleneck", __doc__, steps=3000, other=("length-test", 1200))
    if run.name == "length-test":
        return run.finish(**length.measure(run.seed, run.steps))
    random = np.random.default_rng(run.seed)
    tests = {n: np.array(draw(random, [n] * TEST_SEQUENCES), "int32") for n in LENGTHS}
    unseen = {tuple(row) for rows in tests.values() for row in rows.tolist()}
    drawn = draw(random, random.integers(1, LONGEST + 1, 100_000))
    sequences = [row for row in drawn if row not in unseen]
    validation, training = sequences[:300], sequences[300:]
    batcher = Batcher(START_ID, END_ID, tokens_per_batch=800, buckets=2)
    budget = Budget(run.steps, minutes=np.inf, learning_rate=1e-2, warmup_steps=100)

    models, copying = {}, {}
    for name in MODELS:
        print(f"\nCopying: {name}")
        keras.utils.set_random_seed(run.seed)
        model = models[name] = build(name)
        batches = batcher.endless(training, training, run.seed)
        trained = train(model, batches, batcher.once(validation, validation), budget)
        accuracy = copy_accuracy(model, tests)
        copying[name] = {**trained, **accuracy}
        exact = zip(LENGTHS, accuracy["exact"], strict=True)
        print("Exact copies, by length:", ", ".join(f"{n}: {share:.0%}" for n, share in exact))

    recall = {}
    for name, frozen in (("encoder of the copier", True), ("encoder trained to recall", False)):
        print(f"\nRecall: {name}")
        copier = models[PROBED] if frozen else build(PROBED)
        recall[name] = recall_accuracy(copier, frozen, tests[PROBED_LENGTH], budget, run.seed)
        fifths = np.reshape(recall[name], (5, -1)).mean(axis=1)
        print(
            "Letters recalled, in each fifth of the string:",
            ", ".join(f"{share:.0%}" for share in fifths),
        )

    run.finish(
        lengths=LENGTHS, longest_trained=LONGEST, probed=PROBED, copying=copying, recall=recall
    )


if __name__ == "__main__":
    process.run(main)
