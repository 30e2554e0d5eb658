"""Joins the tiled forward and backward passes into one differentiable operation."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from keras_attention._backend.modes import is_taped, is_traced
from keras_attention._backend.tensors import Tensor, widen
from keras_attention._core.costs import tile_of
from keras_attention._core.kernels.tiled.backward import backward, whole_backward
from keras_attention._core.kernels.tiled.forward import forward
from keras_attention._core.problem import BY_QUERY, Layout, Plain, Problem
from keras_attention._core.recomputation import pull_back

NO_SECOND_DERIVATIVE = (
    "Tiled attention has no second derivative in a SavedModel. Export the layer with "
    '`implementation="plain"`.'
)


def tiled_mix(problem: Problem, in_tiles: Callable[[Problem], Tensor], plain: Plain) -> Tensor:
    """The mix that `plain` gives, but never holding all the weights if `in_tiles(problem)`.

    A choice that is left to run time is made inside the custom gradient, once for each pass,
    because XLA cannot differentiate a `tf.cond` between tensors of unknown shape.
    """
    choice = in_tiles(problem)
    if choice is False:
        return plain(problem)[0]
    value_dtype, was_taped = problem.value.dtype, is_taped()
    keeps_weights = was_taped and choice is not True
    problem = dataclasses.replace(problem, value=tf.cast(problem.value, problem.query.dtype))
    problem = problem.map(lambda x, _: tf.convert_to_tensor(x))

    def either(tiled: Any, whole: Any, problem: Problem, *results: Tensor) -> Any:
        if choice is True:
            return shared(tiled, problem, *results)
        paths = [lambda: whole(problem, *results), lambda: shared(tiled, problem, *results)]
        if keeps_weights:  # their shapes differ, which XLA takes only from a switch
            return tf.switch_case(tf.cast(in_tiles(problem), tf.int32), paths)
        return tf.cond(in_tiles(problem), *reversed(paths))  # converters take only this

    def plain_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        mix, weights = (widen(x) for x in plain(problem))
        # The two fillers differ, as tf2onnx fails on a repeated result.
        column = mix[..., :1]
        return mix, weights if keeps_weights else tf.zeros_like(column), tf.ones_like(column)

    def plain_backward(problem: Problem, mix: Tensor, kept: Tensor, _: Any, upstream: Any) -> Any:
        return whole_backward(problem, mix, kept if keeps_weights else plain(problem)[1], upstream)

    @tf.custom_gradient
    def mix(*inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        results = detached(either(forward, plain_forward, problem.with_sources(detached(inputs))))

        def first(upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
            return list(
                either(backward, plain_backward, problem.with_sources(inputs), *results, upstream)
            )

        @tf.custom_gradient
        def differentiable(*arguments: Tensor) -> Any:
            found = detached(first(*detached(arguments)))
            return found, lambda *seeds: second_derivatives(list(arguments), list(seeds))

        def gradient(upstream: Tensor) -> Any:
            if was_taped or is_taped():
                return differentiable(upstream, *inputs)
            # A SavedModel keeps one custom gradient, but none inside it.
            refuse = functools.partial(tf.raw_ops.PreventGradient, message=NO_SECOND_DERIVATIVE)
            return first(*(refuse(input=x) for x in (upstream, *inputs)))

        return results[0], gradient

    def second_derivatives(arguments: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
        def first_by_tape(upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
            return pull_back(
                lambda *x: [widen(plain(problem.with_sources(x))[0])], inputs, [upstream]
            )

        return pull_back(first_by_tape, arguments, seeds)

    return tf.cast(mix(*problem.sources()), value_dtype)


def detached(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Unless stopped on both sides, a tape would record the loop and keep every tile."""
    return [tf.stop_gradient(x) for x in tensors]


def shared(function: Any, problem: Problem, *by_query: Tensor) -> Any:
    """Runs a pass as a graph that is traced once for all layers, batch sizes and lengths.

    Eager loops are slow, and so is tracing. Only a graph that knows its lengths gets its own.
    """
    has_own = is_traced() and problem.query.shape[2] and problem.key.shape[2]
    if has_own or any(part.calls_a_layer for part in (problem.score, *problem.modifiers)):
        return function(problem, *by_query)

    def spec(x: Tensor, layout: Layout) -> tf.TensorSpec:
        shape = [n if axis is None else None for n, axis in zip(x.shape, layout, strict=False)]
        return tf.TensorSpec(shape if layout else x.shape, x.dtype)

    graph = traced(
        function, problem.map(spec), tile_of(problem), *(spec(x, BY_QUERY) for x in by_query)
    )
    return graph([x for x, _ in problem.tensors()], *by_query)


@functools.lru_cache(maxsize=128)
def traced(function: Any, outline: Problem, tile: Any, *by_query: tf.TensorSpec) -> Any:
    """`tile` is here to tell one graph from another."""

    def run(tensors: list[Tensor], *rest: Tensor) -> Any:
        return function(outline.with_tensors(tensors), *rest)

    return tf.function(run, [[x for x, _ in outline.tensors()], *by_query], autograph=False)
