"""The same computation by this package, Keras and PyTorch. Each imports only what it needs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.cases import HEAD_WIDTH, Case

# (mode, forward pass, training step). A step returns the output, the input's gradient, and then
# the weights' gradients, of half the sum of the squared outputs.
Modes = Iterator[tuple[str, Callable[[], Any], Callable[[], list[Any]]]]


def ours(case: Case, implementation: str = "auto") -> Modes:
    import keras_attention as ka

    layer: Any = ka.BahdanauAttention(case.width, implementation=implementation)
    if not case.additive:
        layer = ka.MultiHeadAttention(
            case.heads,
            HEAD_WIDTH,
            sliding_window=case.window,
            position_bias=case.bias and getattr(ka, case.bias)(case.heads),
            implementation=implementation,
        )

    def attend(x: Any) -> Any:
        (batch, length, _), given = x.shape, {}
        if case.documents > 1:
            given["segment_ids"] = np.arange(length)[None] * case.documents // length
        if case.padded_from:
            real = (np.arange(length) < case.padded_from) | (np.arange(batch) == 0)[:, None]
            given |= {"query_mask": real, "value_mask": real}
        return layer(x, x, use_causal_mask=case.causal, **given)

    return tensorflow_modes(case, [layer], attend)


def stock_keras(case: Case) -> Modes:
    from keras import layers

    if not case.additive:
        layer = layers.MultiHeadAttention(case.heads, HEAD_WIDTH, sliding_window=case.window)
        return tensorflow_modes(case, [layer], lambda x: layer(x, x, use_causal_mask=case.causal))
    query, key = layers.Dense(case.width, use_bias=False), layers.Dense(case.width)
    additive = layers.AdditiveAttention()
    return tensorflow_modes(case, [query, key, additive], lambda x: additive([query(x), x, key(x)]))


def block(case: Case, converted: bool) -> Modes:
    """A Transformer block of Keras's layers, before or after `convert`."""
    import keras
    from keras import layers

    import keras_attention as ka

    keras.utils.set_random_seed(0)
    x = keras.Input((None, case.width))
    normed = layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(case.heads, HEAD_WIDTH, name="attention")
    y = x + attention(normed, normed, use_causal_mask=case.causal)
    hidden = layers.Dense(4 * case.width, "tanh")(layers.LayerNormalization()(y))
    model = keras.Model(x, y + layers.Dense(case.width)(hidden))
    model = ka.convert(model) if converted else model
    others = [layer for layer in model.layers if layer.name != "attention"]
    return tensorflow_modes(case, [model.get_layer("attention"), *others], model)


def tensorflow_modes(case: Case, layers: list[Any], attend: Callable[[Any], Any]) -> Modes:
    import tensorflow as tf

    array, values = case.arrays()
    x = tf.constant(array)
    attend(x[:1, :2])
    weights = [weight for layer in layers for weight in layer.weights]
    for weight, value in zip(weights[: len(values)], values, strict=True):
        weight.assign(value)

    def step(x: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = attend(x)
            loss = tf.nn.l2_loss(output)
        return [output, *tape.gradient(loss, [x, *weights])]

    def compiled(function: Any, xla: bool) -> Callable[[], Any]:
        graph = tf.function(function, jit_compile=xla, autograph=False)
        return lambda: graph(x)

    for mode, xla in (("graph", False), ("XLA", True)):
        yield mode, compiled(attend, xla), compiled(step, xla)


def pytorch(case: Case) -> Modes:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    array, values = case.arrays()
    x, *weights = (torch.tensor(value, requires_grad=True) for value in (array, *values))

    def project(x: Any, kernel: Any, bias: Any) -> Any:
        product = torch.addmm(
            bias.flatten(), x.reshape(-1, case.width), kernel.view(case.width, -1)
        )
        return product.view(case.batch, case.length, *bias.shape)

    def attend() -> Any:
        query, key, value = (project(x, *weights[i : i + 2]).transpose(1, 2) for i in (0, 2, 4))
        mix = scaled_dot_product_attention(query, key, value, is_causal=case.causal)
        return project(mix.transpose(1, 2), *weights[6:])

    def step() -> list[Any]:
        output = attend()
        return [output.detach(), *torch.autograd.grad(output.square().sum() / 2, [x, *weights])]

    yield "eager", torch.no_grad()(attend), step


SIDES: dict[str, Callable[[Case], Modes]] = {
    "ours": ours,
    "Keras": stock_keras,
    "PyTorch": pytorch,
    "block": lambda case: block(case, converted=False),
    "converted block": lambda case: block(case, converted=True),
    "plain": lambda case: ours(case, "plain"),
    "tiled": lambda case: ours(case, "tiled"),
}
