"""Infers the shapes that a layer's projections give, by running them on one position."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, dtype_of, infer_shapes, same_shape
from keras_attention._base.attend import Attend
from keras_attention._base.call_checks import built_widths, projected_memory, projected_query
from keras_attention._base.own_score import score_of
from keras_attention._core.positions import positions


@dataclass(frozen=True)
class ProjectedShapes:
    """The shapes and dtypes of a layer's projected queries, keys, values and output."""

    compute_dtype: str  # of the layer, when they were inferred
    heads: Any  # of the keys and values; None for any number
    query_width: Any
    key_width: Any
    value_width: Any
    output_axes: tuple[Any, ...]
    key_dtype: str
    value_dtype: str | None  # None where the keys serve as values

    def check(self, name: str, maker: str, memory: tuple[Tensor, ...]) -> None:
        """Refuses a prepared memory, or a cache, that another layer made."""
        shapes = [None if x is None else tuple(x.shape) for x in memory[:3]]
        batch, keys = (*(shapes[2] or ()), None, None)[:2]
        key, value = ((batch, self.heads, keys, n) for n in (self.key_width, self.value_width))
        expected = [key, value if self.value_dtype else None, (batch, keys)]
        dtype, found = self.value_dtype or self.key_dtype, dtype_of(memory[memory[1] is not None])
        if found != dtype or not all(map(same_shape, shapes, expected)):
            rule = f"come from this layer's `{maker}`, with dtype {dtype} and shapes {expected}"
            checks.refuse(name, rule, (found, shapes))


def projected_shapes(layer: Any) -> ProjectedShapes:
    known: ProjectedShapes | None = vars(layer).get("_projected_shapes")
    if known is not None and known.compute_dtype == layer.compute_dtype:
        return known
    specs = (keras.KerasTensor((1, 1, n), layer.compute_dtype) for n in built_widths(layer))
    query, key, value, output = infer_shapes(lambda *x: run_projections(layer, *x), *specs)
    # This bypasses `setattr`, which Keras's NNX mode forbids while JAX traces the layer.
    vars(layer)["_projected_shapes"] = found = ProjectedShapes(
        layer.compute_dtype,
        None if layer.heads_in_inputs else key.shape[1],
        query.shape[-1],
        key.shape[-1],
        None if value is None else value.shape[-1],
        output.shape[2:],
        key.dtype,
        None if value is None else value.dtype,
    )
    return found


def build_sublayers(layer: Any) -> None:
    """Builds them by calling them. They need their weights before a saved file is loaded."""
    run_projections(layer, *(ops.ones((1, 1, n), layer.compute_dtype) for n in built_widths(layer)))


def run_projections(layer: Any, query: Tensor, value: Tensor, key: Tensor) -> list[Any]:
    """The projected query, key and value, and then the output."""
    value = key if key.shape[-1] == value.shape[-1] else value  # as in a call with no `key`
    heads = projected_query(layer, query, positions(1))
    memory = projected_memory(layer, key, value, positions(1))
    mix, _ = layer.attend_heads(Attend(score_of(layer)), heads, *memory)
    return [heads, *memory, layer.project_output(mix, query)]
