"""Pairs of id sequences as `tf.data` batches of a few fixed shapes.

XLA compiles once for each shape, so sentences go into a few buckets of similar length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

Ids = Sequence[int]
MATRIX = tf.TensorSpec((None, None), tf.int32)


def pad(rows: Sequence[Ids]) -> np.ndarray:
    padded = np.zeros((len(rows), max(1, *map(len, rows))), np.int32)
    for i, row in enumerate(rows):
        padded[i, : len(row)] = row
    return padded


def bucket_limits(lengths: np.ndarray, count: int) -> list[int]:
    """At most `count` upper limits that leave the least padding, by dynamic programming."""
    sizes, counts = np.unique(lengths, return_counts=True)
    before = np.concatenate([[0], np.cumsum(counts)])
    # best[j] is (padded tokens, limits) for the sentences of the j + 1 shortest lengths.
    best = [(int(size * before[j + 1]), [int(size)]) for j, size in enumerate(sizes)]
    for _ in range(count - 1):
        best = [
            min(
                [best[j]]
                + [
                    (cost + int(size * (before[j + 1] - before[i + 1])), [*limits, int(size)])
                    for i, (cost, limits) in enumerate(best[:j])
                ]
            )
            for j, size in enumerate(sizes)
        ]
    return best[-1][1]


@dataclass(frozen=True)
class Batcher:
    """Makes batches `((source, start + target), target + end)`, for teacher forcing."""

    start_id: int
    end_id: int
    tokens_per_batch: int
    buckets: int

    def endless(self, sources: Sequence[Ids], targets: Sequence[Ids], seed: int) -> tf.data.Dataset:
        """Shuffled epochs without end, with one batch shape for each bucket."""
        buckets = self._split(sources, targets)
        random = np.random.default_rng(seed)

        def epochs() -> Iterator[Any]:
            while True:
                batches = []
                for bucket, size in buckets:
                    order = random.permutation(len(bucket[0]))
                    # The last batch is filled from the first, to keep its shape.
                    order = np.resize(order, (-(-len(order) // size), size))
                    batches += [(bucket, rows) for rows in order]
                for i in random.permutation(len(batches)):
                    yield take(*batches[i])

        return dataset(epochs)

    def once(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> tf.data.Dataset:
        """Every pair exactly once."""
        batches = [
            take(bucket, slice(first, first + size))
            for bucket, size in self._split(sources, targets)
            for first in range(0, len(bucket[0]), size)
        ]
        return dataset(lambda: iter(batches))

    def _split(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[tuple[Any, int]]:
        """Each bucket's three padded matrices, and its batch size."""
        source_lengths = np.array([len(row) for row in sources])
        target_lengths = np.array([len(row) + 1 for row in targets])
        # One language is usually wordier: measure both sides in the target's tokens.
        ratio = target_lengths.sum() / source_lengths.sum()
        lengths = np.maximum(target_lengths, np.ceil(source_lengths * ratio).astype(int))
        limits = bucket_limits(lengths, self.buckets)
        bucket_of = np.searchsorted(limits, lengths)
        buckets = []
        for bucket, limit in enumerate(limits):
            rows = np.flatnonzero(bucket_of == bucket).tolist()
            matrices = (
                pad([sources[i] for i in rows]),
                pad([[self.start_id, *targets[i]] for i in rows]),
                pad([[*targets[i], self.end_id] for i in rows]),
            )
            buckets.append((matrices, int(np.clip(self.tokens_per_batch // limit, 1, len(rows)))))
        return buckets


def take(bucket: Any, rows: Any) -> Any:
    source, target, labels = (matrix[rows] for matrix in bucket)
    return (source, target), labels


def dataset(batches: Any) -> tf.data.Dataset:
    signature = ((MATRIX, MATRIX), MATRIX)
    return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(4)
