"""Each mechanism on inputs far longer than it was trained on: copying, and the toy translator."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from ka_examples.data import grammar
from ka_examples.data.batching import MATRIX, Batcher, Ids, pad
from ka_examples.data.copying import END_ID, START_ID, copied_right, draw
from ka_examples.models import recurrent
from ka_examples.models.mechanisms import MECHANISMS, location
from ka_examples.training.loop import Budget, train

LONGEST = 20  # letters, in training
LENGTHS = [20, 40, 100, 200, 500, 1000]
CLAUSES = [2, 3, 4, 6]  # training has one or two
TESTS = 100  # of each length
COMPARED: dict[str, Callable[..., Any]] = {
    **{name: MECHANISMS[name] for name in ("bahdanau", "coverage", "location")},
    "location, last weights alone": functools.partial(location, cumulative=False),
    **{name: MECHANISMS[name] for name in ("monotonic", "stepwise")},
}
Examples = Sequence[tuple[Ids, Ids]]
Decode = Callable[[Sequence[Ids], int], np.ndarray]


def trained(name: str, examples: Examples, two_way: bool, seed: int, steps: int) -> Decode:
    """Greedy search by a new model. Every source gets an end token."""
    keras.utils.set_random_seed(seed)
    sources, targets = [(*x, END_ID) for x, _ in examples], [y for _, y in examples]
    model = recurrent.build(
        1 + max(map(max, [*sources, *targets])),
        COMPARED[name](32, scale=False),
        width=32,
        units=64,
        dropout=0.0,
        bidirectional=two_way,
    )
    batcher = Batcher(START_ID, END_ID, tokens_per_batch=32 * (LONGEST + 1), buckets=1)
    batches = batcher.endless(sources[300:], targets[300:], seed)
    budget = Budget(steps, minutes=np.inf, learning_rate=1e-2, warmup_steps=100)
    train(model, batches, batcher.once(sources[:300], targets[:300]), budget)
    generator = ka.Generator(model, END_ID)

    @tf.function(input_signature=[MATRIX, tf.TensorSpec((), tf.int32)], autograph=False)
    def search(source: tf.Tensor, most: tf.Tensor) -> tf.Tensor:  # one graph for all lengths
        return generator([source, tf.fill((tf.shape(source)[0], 1), START_ID)], most).ids

    return lambda rows, most: search(pad([(*x, END_ID) for x in rows]), most).numpy()


def copying(seed: int, steps: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    tests = [np.array(draw(rng, [n] * TESTS)) for n in LENGTHS]
    examples = [(row, row) for row in draw(rng, rng.integers(1, LONGEST + 1, 50_000))]
    results = {}
    for name in COMPARED:
        print(f"\nCopying: {name}")
        copy = trained(name, examples, False, seed, steps)
        right = [copied_right(copy(list(rows), rows.shape[1] + 1), rows) for rows in tests]
        exact = [x.all(axis=1).mean() for x in right]
        print(
            "Exact copies, by length:",
            ", ".join(f"{n}: {x:.0%}" for n, x in zip(LENGTHS, exact, strict=True)),
        )
        before_a_mistake = np.median(np.cumprod(right[-1][:, :-1], axis=1).sum(axis=1))
        results[name] = {"exact": exact, "letters_before_a_mistake": before_a_mistake}
    return results


def judge(outputs: np.ndarray, references: Sequence[Ids]) -> dict[str, float]:
    """The share of exact outputs, and of wrong ones by their length."""
    kinds = []
    for row, reference in zip(outputs.tolist(), references, strict=True):
        words = row[: row.index(END_ID)] if END_ID in row else row
        surplus = np.sign(len(words) - len(reference))
        kinds.append("exact" if words == list(reference) else ("other", "long", "short")[surplus])
    return {kind: kinds.count(kind) / len(kinds) for kind in ("exact", "short", "long", "other")}


def translating(seed: int, steps: int) -> dict[str, Any]:
    rng, ids = random.Random(f"{seed} test"), dict[str, int]()

    def encode(sentence: grammar.Aligned) -> tuple[Ids, Ids]:
        english, french = ([ids.setdefault(x, 3 + len(ids)) for x in side] for side in sentence[:2])
        return english, french

    tests = [[encode(grammar.sentence(rng, n)) for _ in range(TESTS)] for n in CLAUSES]
    examples = [x for x in map(encode, grammar.make_sentences(40_000, seed)) if x not in tests[0]]
    results = {}
    for name in COMPARED:
        print(f"\nTranslating: {name}")
        translate, found = trained(name, examples, True, seed, steps), []
        for sources, references in (zip(*test, strict=True) for test in tests):
            found.append(judge(translate(sources, 2 * max(map(len, references))), references))
        results[name] = {kind: [x[kind] for x in found] for kind in found[0]}
        exact = zip(CLAUSES, results[name]["exact"], strict=True)
        print(
            "Exact translations, by number of clauses:",
            ", ".join(f"{n}: {share:.0%}" for n, share in exact),
        )
    return results


def measure(seed: int, steps: int) -> dict[str, Any]:
    results = {"copying": copying(seed, steps), "translating": translating(seed, steps)}
    return {"lengths": LENGTHS, "clauses": CLAUSES, **results}
