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
class ProjectedSpecs:
    """What a layer's projections give for one position of one example, as `KerasTensor`s."""

    compute_dtype: str  # of the layer, when they were inferred
    query: Tensor
    key: Tensor
    value: Tensor | None  # None where the keys serve as values
    output: Tensor


def projected_specs(layer: Any) -> ProjectedSpecs:
    known: ProjectedSpecs | None = vars(layer).get("_projected_specs")
    if known is None or known.compute_dtype != layer.compute_dtype:
        given = (keras.KerasTensor((1, 1, n), layer.compute_dtype) for n in built_widths(layer))
        found = infer_shapes(lambda *x: run_projections(layer, *x), *given)
        # This bypasses `setattr`, which Keras's NNX mode forbids while JAX traces the layer.
        known = vars(layer)["_projected_specs"] = ProjectedSpecs(layer.compute_dtype, *found)
    return known


def check_made_by(layer: Any, maker: str, name: str, memory: tuple[Tensor, ...]) -> None:
    """Refuses a prepared memory, or a cache, that another layer's method `maker` has made."""
    specs = projected_specs(layer)
    own = specs.key, specs.value
    shapes = [None if x is None else tuple(x.shape) for x in memory[:3]]
    batch, keys = (*(shapes[2] or ()), None, None)[:2]
    heads = None if layer.heads_in_inputs else specs.key.shape[1]
    key, value = (None if x is None else (batch, heads, keys, x.shape[3]) for x in own)
    expected = [key, value, (batch, keys)]
    dtype, found = (dtype_of(x[0] if x[1] is None else x[1]) for x in (own, memory))
    if found != dtype or not all(map(same_shape, shapes, expected)):
        rule = f"come from this layer's `{maker}`, with dtype {dtype} and shapes {expected}"
        checks.refuse(name, rule, (found, shapes))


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
