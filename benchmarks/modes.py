"""A case's work as each backend runs it: the output and, in training, every gradient.

The loss is half the sum of the squared outputs. The input's gradient comes before the weights'.
A call returns when the device has finished.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

Modes = dict[str, Callable[[], list[Any]]]
Attend = Callable[[Any], Any]


def cpu_info() -> str:
    """Empty but on Linux."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def modes_of(case: Case, layers: list[Any], attend: Attend) -> Modes:
    from keras import ops

    array, values = case.arrays()
    x = ops.convert_to_tensor(array)
    attend(x[:1, :2])
    weights = [weight for layer in layers for weight in layer.weights]
    for weight, value in zip(weights[: len(values)], values, strict=True):
        weight.assign(value)
    return BY_BACKEND[case.backend](case, attend, x, weights)


def on_tensorflow(case: Case, attend: Attend, x: Any, weights: list[Any]) -> Modes:
    import tensorflow as tf

    def work(x: Any) -> list[Any]:
        if not case.training:
            return [attend(x)]
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = attend(x)
            loss = tf.nn.l2_loss(tf.cast(output, tf.float32))
        return [output, *tape.gradient(loss, [x, *weights])]

    if case.eager:
        return {"eager": lambda: work(x)}
    signature = [tf.TensorSpec((None, None, case.width) if case.unknown_lengths else x.shape)]
    graph, xla = (tf.function(work, signature, False, jit_compile=j) for j in (False, True))
    on_cpu = not tf.config.list_logical_devices("GPU")

    def finished(function: Any) -> list[Any]:
        results = function(x)
        if not on_cpu:
            tf.test.experimental.sync_devices()
        return results

    if "bfloat16" in case.dtype and on_cpu and "bf16" not in cpu_info():
        return {"XLA": lambda: finished(xla)}  # in graph mode, a step can take minutes
    return {"graph": lambda: finished(graph), "XLA": lambda: finished(xla)}


def on_jax(case: Case, attend: Attend, x: Any, weights: list[Any]) -> Modes:
    import jax
    import keras

    def forward(x: Any, *values: Any) -> Any:
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            return attend(x)

    @jax.jit
    def work(*arguments: Any) -> list[Any]:
        output, pull_back = jax.vjp(forward, *arguments)
        return [output, *pull_back(output)]

    return {"XLA": lambda: jax.block_until_ready(work(x, *(w.value for w in weights)))}


def on_torch(case: Case, attend: Attend, x: Any, weights: list[Any]) -> Modes:
    import torch

    def work() -> list[Any]:
        output = attend(x.requires_grad_())
        sources = [x, *(w.value for w in weights)]
        results = [output.detach(), *torch.autograd.grad(output, sources, output.detach())]
        if x.device.type != "cpu":
            torch.accelerator.synchronize()
        return results

    return {"eager": work}


BY_BACKEND = {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}
