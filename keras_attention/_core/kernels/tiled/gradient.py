"""Joins the tiled forward and backward passes into one differentiable operation."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from keras_attention._backend.gradients import pull_back
from keras_attention._backend.modes import is_taped, is_traced, tf
from keras_attention._backend.tensors import Tensor, dtype_of, widen
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels.costs import can_be_cut, in_parts, is_too_large, tile_of
from keras_attention._core.kernels.results import joined, separated
from keras_attention._core.kernels.tiled.backward import backward, whole_backward
from keras_attention._core.kernels.tiled.forward import forward
from keras_attention._core.problem import BY_QUERY, Problem, TileAxes

NO_SECOND_DERIVATIVE = (
    "Tiled attention has no second derivative in a SavedModel. Export the layer with "
    '`implementation="plain"`.'
)


def supports(problem: Problem, implementation: str) -> bool:
    return can_be_cut(problem) and in_parts(problem, implementation) is not False


def run(problem: Problem, implementation: str) -> Attended:
    """Never holds all the weights, unless they prove to be few when the graph runs.

    A choice that is left to run time is made inside the custom gradient, once for each pass,
    because XLA cannot differentiate a `tf.cond` between tensors of unknown shape.
    """
    value_dtype, was_taped = dtype_of(problem.value), is_taped()
    decide = functools.partial(is_too_large, with_gradients=was_taped)
    # Only the tiles give a log-sum-exp from inside the custom gradient.
    choice = implementation == "tiled" or problem.needs_log_sum_exp or decide(problem)
    keeps_weights = was_taped and choice is not True
    problem = dataclasses.replace(problem, value=tf.cast(problem.value, problem.query.dtype))
    problem = problem.map(lambda x, _: tf.convert_to_tensor(x))

    def either(tiled: Any, whole: Any, problem: Problem, *results: Tensor) -> Any:
        if choice is True:
            return run_pass(tiled, problem, *results)
        paths = [lambda: whole(problem, *results), lambda: run_pass(tiled, problem, *results)]
        # Decided again here, as a saved gradient cannot reach a tensor of the forward pass.
        in_tiles = decide(problem)
        if keeps_weights:  # their shapes differ, which XLA takes only from a switch
            return tf.switch_case(tf.cast(in_tiles, tf.int32), paths)
        return tf.cond(in_tiles, *reversed(paths))  # converters take only this

    def plain_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        mix, weights = (widen(x) for x in attention(problem)[:2])
        # The two fillers differ, as tf2onnx fails on a repeated result.
        column = mix[..., :1]
        return mix, weights if keeps_weights else tf.zeros_like(column), tf.ones_like(column)

    def plain_backward(problem: Problem, mix: Tensor, kept: Tensor, _: Any, upstream: Any) -> Any:
        weights = kept if keeps_weights else attention(problem).weights
        return whole_backward(problem, mix, weights, upstream)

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
                lambda *x: [widen(joined(attention(problem.with_sources(x))))], inputs, [upstream]
            )

        return pull_back(first_by_tape, arguments, seeds)

    return separated(mix(*problem.sources()), problem.needs_log_sum_exp, value_dtype)


def detached(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Unless stopped on both sides, a tape would record the loop and keep every tile."""
    return [tf.stop_gradient(x) for x in tensors]


def run_pass(function: Any, problem: Problem, *by_query: Tensor) -> Any:
    """Runs a pass as a graph that is traced once for all layers, batch sizes and lengths.

    Eager loops are slow, and so is tracing. Only a graph that knows its lengths gets its own.
    """
    has_own = is_traced() and problem.query.shape[2] and problem.key.shape[2]
    if has_own or any(part.calls_a_layer for part in (problem.score, *problem.modifiers)):
        return function(problem, *by_query)

    def spec(x: Tensor, axes: TileAxes) -> Any:
        shape = [n if axis is None else None for n, axis in zip(x.shape, axes, strict=False)]
        return tf.TensorSpec(shape if axes else x.shape, x.dtype)

    specs = [spec(x, BY_QUERY) for x in by_query]
    graph = graph_of(function, problem.map(spec), tile_of(problem), *specs)
    return graph([x for x, _ in problem.tensors()], *by_query)


@functools.lru_cache(maxsize=128)
def graph_of(function: Any, outline: Problem, tile: Any, *by_query: Any) -> Any:
    """`tile` is here to tell one graph from another."""

    def run(tensors: list[Tensor], *rest: Tensor) -> Any:
        return function(outline.with_tensors(tensors), *rest)

    return tf.function(run, [[x for x, _ in outline.tensors()], *by_query], autograph=False)
