"""The same computation by this package and by its peers. Each imports only what it needs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import HEAD_WIDTH, Case
from benchmarks.modes import Modes, modes_of


def masks_of(case: Case, x: Any) -> dict[str, Any]:
    masks: dict[str, Any] = {"use_causal_mask": case.causal}
    if case.padded_from:
        real = (np.arange(x.shape[1]) < case.padded_from) | (np.arange(x.shape[0]) == 0)[:, None]
        masks["value_mask"] = real
        if case.pads_queries:
            masks["query_mask"] = real
    return masks


def ours(case: Case, implementation: str = "auto") -> Modes:
    import keras

    import keras_attention as ka

    layer: Any = ka.BahdanauAttention(case.width, implementation=implementation)
    if case.decoder:
        rnn = ka.AttentionRNN(cell := keras.layers.GRUCell(case.width), layer)
        return modes_of(case, [layer, cell], lambda x: rnn(x, x))
    if not case.additive:
        layer = ka.MultiHeadAttention(
            case.heads,
            HEAD_WIDTH,
            sliding_window=case.window,
            position_bias=case.bias and getattr(ka, case.bias)(case.heads),
            implementation=implementation,
        )

    def attend(x: Any) -> Any:
        given = masks_of(case, x)
        if case.documents > 1:
            given["segment_ids"] = np.arange(x.shape[1])[None] * case.documents // x.shape[1]
        return layer(x, x, **given)

    return modes_of(case, [layer], attend)


def stock_keras(case: Case) -> Modes:
    from keras import layers

    if not case.additive:
        layer = layers.MultiHeadAttention(case.heads, HEAD_WIDTH)
        return modes_of(case, [layer], lambda x: layer(x, x, **masks_of(case, x)))
    query, key = layers.Dense(case.width, use_bias=False), layers.Dense(case.width)
    additive = layers.AdditiveAttention()
    return modes_of(case, [query, key, additive], lambda x: additive([query(x), x, key(x)]))


def pytorch_decoder(case: Case) -> Modes:
    """The loop of `AttentionRNN` as a PyTorch user writes it, with weights in Keras's layout."""
    import torch

    array, values = case.arrays()
    x, *weights = sources = [torch.tensor(y, requires_grad=True) for y in (array, *values)]

    def for_pytorch(gates: Any) -> Any:
        update, reset, candidate = gates.chunk(3, dim=-1)
        return torch.cat([reset, update, candidate], dim=-1)

    def work() -> list[Any]:
        of_query, of_key, bias, vector, *cell = weights
        kernel, recurrent, biases = map(for_pytorch, cell)
        keys, state, outputs = x @ of_key + bias, x.new_zeros(case.batch, case.width), []
        for step in x.unbind(1):
            scores = torch.tanh((state @ of_query)[:, None] + keys) @ vector
            context = torch.bmm(scores.softmax(-1)[:, None], x)[:, 0]
            joined = torch.cat([step, context], -1)
            state = torch.gru_cell(joined, state, kernel.T, recurrent.T, *biases)
            outputs.append(torch.cat([state, context], -1))
        output = torch.stack(outputs, 1)
        return [output.detach(), *torch.autograd.grad(output, sources, output.detach())]

    return {"eager": work}


def block(case: Case, converted: bool) -> Modes:
    """A Transformer block of Keras's layers, before or after `convert`."""
    import keras
    from keras import layers

    import keras_attention as ka

    x = keras.Input((None, case.width))
    normed = layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(case.heads, HEAD_WIDTH, name="attention")
    y = x + attention(normed, normed, use_causal_mask=case.causal)
    hidden = layers.Dense(4 * case.width, "tanh")(layers.LayerNormalization()(y))
    model = keras.Model(x, y + layers.Dense(case.width)(hidden))
    model = ka.convert(model) if converted else model
    others = [layer for layer in model.layers if layer.name != "attention"]
    return modes_of(case, [model.get_layer("attention"), *others], model)


SIDES: dict[str, Callable[[Case], Modes]] = {
    "ours": ours,
    "Keras": stock_keras,
    "PyTorch": pytorch_decoder,
    "block": lambda case: block(case, converted=False),
    "converted block": lambda case: block(case, converted=True),
    "plain": lambda case: ours(case, "plain"),
    "tiled": lambda case: ours(case, "tiled"),
}
