"""What a recorded pass shows of the embeddings that read a model's inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import layers, ops

from keras_attention._backend.tensors import dtype_of
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.roles import values
from keras_attention._generation.step.sites import Record


def readers(record: Record, ids: np.ndarray) -> Iterator[Record]:
    """The calls whose first argument held just these ids, outer ones first."""
    if record.given and record.given[0] is not None:  # noqa: SIM102
        if record.given[0].shape == ids.shape and np.array_equal(values(record.given[0]), ids):
            yield record
    for child in record.children.values():
        yield from readers(child, ids)


def embeddings_of(record: Record, ids: np.ndarray) -> list[Any]:
    called = (x.call.layer for x in readers(record, ids))
    return [layer for layer in called if isinstance(layer, layers.Embedding)]


def size_for(record: Record, ids: np.ndarray) -> int | None:
    """The size of the first embedding that was given these ids."""
    return next((layer.input_dim for layer in embeddings_of(record, ids)), None)


def is_masked(record: Record, tokens: np.ndarray) -> bool:
    """Whether a layer made a Keras mask from the tokens, as `mask_zero=True` does."""
    return any(mask is not None for x in readers(record, tokens) for mask in x.made[1::2])


def sizes_for_others(
    model: Model, others: list[Any], tokens: np.ndarray, first: Record
) -> list[int | None]:
    """For each other input, the size of the smallest embedding that reads it."""

    def size(i: int, x: Any) -> int | None:
        if dtype_of(x) == "string" or not (candidates := embeddings_of(first, values(x))):
            return None
        # Two inputs may hold the same ids, so this one gets others.
        changed = np.full(tuple(x.shape), 0 if values(x).all() else 1)
        second = model.record([*others[:i], ops.cast(changed, x.dtype), *others[i + 1 :]], tokens)
        sure = [layer for layer in embeddings_of(second, changed) if layer in candidates]
        return min((layer.input_dim for layer in sure), default=None)

    return [size(i, x) for i, x in enumerate(others)]
