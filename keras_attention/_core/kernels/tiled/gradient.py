"""Joins the tiled forward and backward passes into one differentiable operation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention._core.kernels.tiled.backward import backward
from keras_attention._core.kernels.tiled.forward import forward
from keras_attention._core.problem import BY_QUERY, Layout, Problem
from keras_attention._core.tensors import Tensor

NO_SECOND_DERIVATIVE = (
    'Tiled attention has no second derivative. Give the layer `implementation="plain"`.'
)


def tiled_mix(
    problem: Problem, use_tiles: Tensor, otherwise: Callable[[Problem], Tensor]
) -> Tensor:
    """The mix that `otherwise` gives, without ever holding all the weights.

    `use_tiles` is True, or a choice left to run time. That is made inside the custom gradient, once
    for each pass, because XLA cannot differentiate a `tf.cond` between tensors of unknown shape.
    """
    value_dtype = problem.value.dtype
    problem = dataclasses.replace(problem, value=tf.cast(problem.value, problem.query.dtype))
    problem = problem.map(lambda x, _: tf.convert_to_tensor(x))

    def plain_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        mix = otherwise(problem)
        # The backward pass reads neither. They differ, as tf2onnx fails on a repeated result.
        return mix, tf.zeros_like(mix[..., :1]), tf.ones_like(mix[..., :1])

    def plain_backward(problem: Problem, *results_and_upstream: Tensor) -> list[Tensor]:
        watched = problem.sources()
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            mix = otherwise(problem)
        found = tape.gradient(mix, watched, results_and_upstream[-1], unconnected_gradients="zero")
        return [tf.convert_to_tensor(x) for x in found]

    def run(tiled: Any, plain: Any, *arguments: Any) -> Any:
        if use_tiles is not True:
            return tf.cond(use_tiles, lambda: tiled(*arguments), lambda: plain(*arguments))
        return as_graph(tiled, *arguments) if tf.executing_eagerly() else tiled(*arguments)

    @tf.custom_gradient
    def mix(*inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        # Unless stopped on both sides, a tape would record the loop and keep every tile.
        detached = problem.with_sources(map(tf.stop_gradient, inputs))
        results = [tf.stop_gradient(x) for x in run(forward, plain_forward, detached)]

        def gradient(upstream: Tensor) -> Any:
            # `results` count as constants below, which would make a second derivative wrong.
            upstream, *guarded = (
                tf.raw_ops.PreventGradient(input=x, message=NO_SECOND_DERIVATIVE)
                for x in (upstream, *inputs)
            )
            return run(backward, plain_backward, problem.with_sources(guarded), *results, upstream)

        return results[0], gradient

    return tf.cast(mix(*problem.sources()), value_dtype)


def as_graph(function: Any, problem: Problem, *by_query: Tensor) -> Any:
    """Runs a pass as a graph, traced once for all batch sizes and lengths. Eager loops are slow."""
    if any(part.calls_a_layer for part in (problem.score, *problem.modifiers)):
        return function(problem, *by_query)

    def spec(x: Tensor, layout: Layout) -> tf.TensorSpec:
        shape = [n if axis is None else None for n, axis in zip(x.shape, layout, strict=False)]
        return tf.TensorSpec(shape if layout else x.shape, x.dtype)

    graph = traced(function, problem.map(spec), *(spec(x, BY_QUERY) for x in by_query))
    return graph([x for x, _ in problem.tensors()], *by_query)


@functools.lru_cache(maxsize=128)
def traced(function: Any, outline: Problem, *by_query: tf.TensorSpec) -> Any:
    def run(tensors: list[Tensor], *rest: Tensor) -> Any:
        return function(outline.with_tensors(tensors), *rest)

    return tf.function(run, [[x for x, _ in outline.tensors()], *by_query], autograph=False)
