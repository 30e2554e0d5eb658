"""Joins the tiled forward and backward passes into one differentiable operation."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention._core.problem import Problem
from keras_attention._core.tensors import Tensor
from keras_attention._core.tiled.backward import backward
from keras_attention._core.tiled.forward import forward

NO_SECOND_DERIVATIVE = (
    'Tiled attention has no second derivative. Give the layer `implementation="plain"`.'
)
GRAPHS = {function: tf.function(function, autograph=False) for function in (forward, backward)}


def tiled_mix(problem: Problem, use_tiles: Tensor | None = None) -> Tensor:
    """The mix that the plain path gives, without ever holding all the weights.

    `use_tiles` is a choice left to run time. It is made inside the custom gradient, once for each
    pass, because XLA cannot differentiate a `tf.cond` between tensors of unknown shape.
    """
    value_dtype = problem.value.dtype
    problem = problem._replace(value=tf.cast(problem.value, problem.query.dtype))

    def run(tiled: Any, plain: Any, *arguments: Any) -> Any:
        if use_tiles is not None:
            return tf.cond(use_tiles, lambda: tiled(*arguments), lambda: plain(*arguments))
        return as_graph(tiled, *arguments) if tf.executing_eagerly() else tiled(*arguments)

    @tf.custom_gradient
    def mix(*sources: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        # Unless stopped on both sides, a tape would record the loop and keep every tile.
        detached = problem.with_sources(map(tf.stop_gradient, sources))
        results = [tf.stop_gradient(x) for x in run(forward, plain_forward, detached)]

        def gradient(upstream: Tensor) -> list[Tensor]:
            # `results` count as constants below, which would make a second derivative wrong.
            upstream, *guarded = (
                tf.raw_ops.PreventGradient(input=x, message=NO_SECOND_DERIVATIVE)
                for x in (upstream, *sources)
            )
            arguments = (problem.with_sources(guarded), *results, upstream)
            gradients = run(backward, plain_backward, *arguments)
            return [gradients[name] for name in problem.sources()]

        return results[0], gradient

    return tf.cast(mix(*map(tf.convert_to_tensor, problem.sources().values())), value_dtype)


def as_graph(function: Any, problem: Problem, *by_query: Tensor) -> Any:
    """Runs a pass as a graph, traced once for all batch sizes and lengths. Eager loops are slow."""

    def spec(x: Any, keep_width: bool) -> Any:
        if not tf.is_tensor(x) or x.shape.rank != 4:
            return x
        return tf.TensorSpec((None, x.shape[1], None, x.shape[3] if keep_width else None), x.dtype)

    loose = tf.nest.map_structure(lambda x: spec(x, keep_width=False), problem)
    loose = loose._replace(
        **{n: spec(getattr(problem, n), True) for n in ("query", "key", "value")}
    )
    graph = GRAPHS[function].get_concrete_function(loose, *(spec(x, True) for x in by_query))
    return graph(problem, *by_query)


def plain_forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    mix, _ = problem.solve_plainly()
    # The backward pass reads neither. They differ, as tf2onnx fails on a repeated result.
    return mix, tf.zeros_like(mix[..., :1]), tf.ones_like(mix[..., :1])


def plain_backward(problem: Problem, *results_and_upstream: Tensor) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(problem.sources())
        mix, _ = problem.solve_plainly()
    return tape.gradient(mix, problem.sources(), results_and_upstream[-1])
