"""Runs one node of a graph twice, with other numbers in the padding, to see where those go."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.compiling import right_now
from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.tensors import Shape, Tensor, is_floating, to_floats
from keras_attention._base.padding.state import Padding
from keras_attention._hooks.patching import intercepting

LENGTH = 12  # of an axis whose size the model leaves open


def probe_shape(shape: Shape) -> tuple[int, ...]:
    return tuple(n or (LENGTH if i else 1) for i, n in enumerate(shape))


def probe_mask(open_shape: Shape) -> np.ndarray:
    """Padding on both sides, and more before the text than after it, so that a reversal shows."""
    shape = probe_shape(open_shape)
    # Beside the sequence's axis, which is open or else the longest, there may be one of heads.
    axis = max(range(1, len(shape)), key=lambda i: open_shape[i] or np.inf)
    place, size = np.indices(shape)[axis], shape[axis]
    return np.asarray((place >= (3 if size > 5 else size > 1)) & (place < size - (size > 5)))


@contextlib.contextmanager
def quietly(operation: Any) -> Iterator[None]:
    """Inside, an operation gives values at once. It changes nothing, and warns of nothing.

    A layer gets random weights. Its own may have no values yet, or be zeros that hide a branch.
    """
    random = np.random.default_rng(0)

    def stand_in(weight: Any) -> np.ndarray:
        *inputs, _ = shape = tuple(weight.shape) or (1,)
        if not is_floating(weight) or not inputs:
            return np.ones(weight.shape, weight.dtype)
        return random.standard_normal(shape, "float32") / math.prod(inputs) ** 0.5

    with contextlib.ExitStack() as stack:
        stack.enter_context(right_now())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if isinstance(operation, keras.Layer):
            values = [(weight, stand_in(weight)) for weight in operation.variables]
            stack.enter_context(left_as_found(operation))
            stack.enter_context(keras.StatelessScope(values, initialize_variables=False))
        yield


def changed_by_padding(node: Any, paddings: dict[int, Padding]) -> list[np.ndarray]:
    """For each output, True at each number that depends on the padding of the node's inputs."""
    operation, masks = node.operation, {id(x.mask) for x in paddings.values() if x.is_certain}

    def value(x: Tensor, filling: int) -> Tensor:
        shape = probe_shape(x.shape)
        if id(x) in masks or not is_floating(x):
            is_mask = id(x) in masks or (x.dtype == "bool" and len(shape) == 2)
            return ops.convert_to_tensor(
                probe_mask(x.shape) if is_mask else np.ones(shape), x.dtype
            )
        numbers = np.random.default_rng(0).uniform(0.5, 1.5, shape)
        if id(x) not in paddings:
            return ops.convert_to_tensor(numbers, x.dtype)
        is_real = probe_mask(x.shape[: paddings[id(x)].axes])
        numbers[~is_real] = np.random.default_rng(filling).uniform(2, 4, shape)[~is_real] * filling
        tensor = ops.convert_to_tensor(numbers, x.dtype)
        if paddings[id(x)].is_carried:
            set_keras_mask(tensor, ops.convert_to_tensor(is_real))
        return tensor

    def run(filling: int) -> list[np.ndarray]:
        with quietly(operation):
            given = {id(x): value(x, filling) for x in node.input_tensors}
            args, kwargs = node.arguments.fill_in(given)
            return [*map(to_floats, tree.flatten(operation(*args, **kwargs)))]

    pairs = zip(run(1), run(2), strict=True)
    return [~np.isclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in pairs]


def reaches_embedding(layer: Any, embedding: Any, ids: Tensor, output: int) -> bool:
    """Whether `layer` gives its ids to `embedding` as they are, and has an output for each."""
    given = np.random.default_rng(0).integers(embedding.input_dim, size=probe_shape(ids.shape))
    seen = []

    def note(method: Any, called: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen.append(called is embedding and np.array_equal(to_floats(x), given))
        return method(called, x, *args, **kwargs)

    with quietly(layer), intercepting(keras.layers.Embedding, "compute_mask", note):
        result = tree.flatten(layer(ops.convert_to_tensor(given, ids.dtype)))[output]
    return any(seen) and tuple(result.shape[:2]) == given.shape
