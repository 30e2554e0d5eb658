"""What a recorded pass shows of the embeddings that read a model's inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import layers, ops

from keras_attention._backend.tensors import dtype_of
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.roles import values
from keras_attention._generation.step.sites import Record, record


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


def is_masked(record: Record, ids: Any) -> bool:
    """Whether a layer made a Keras mask from these ids, as `mask_zero=True` does."""
    return any(mask is not None for x in readers(record, values(ids)) for mask in x.made[1::2])


def sizes(model: Model, flat: list[Any], first: Record) -> dict[int, int]:
    """The number of ids of each input that an embedding reads. `first` is a call on `flat`."""

    def embeddings_reading(i: int) -> list[Any]:
        x = flat[i]
        if dtype_of(x) == "string" or not (candidates := embeddings_of(first, values(x))):
            return []
        if model.targets == [i] and not model.others:
            return candidates
        # Two inputs may hold the same ids, so this one gets others.
        changed = np.full(tuple(x.shape), 0 if values(x).all() else 1)
        inputs = [*flat[:i], ops.cast(changed, x.dtype), *flat[i + 1 :]]
        second = record(lambda: model.inputs.call(inputs))
        return [layer for layer in embeddings_of(second, changed) if layer in candidates]

    found = {i: [x.input_dim for x in embeddings_reading(i)] for i in model.targets + model.others}
    # A later embedding may read something else that equals the trial's one repeated token.
    return {i: own[0] if i in model.targets else min(own) for i, own in found.items() if own}
