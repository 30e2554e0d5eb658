"""The loop of a `keras.layers.RNN`, in forms that a step and an export can use."""

import functools
from collections.abc import Callable
from typing import Any

from keras import layers, ops, tree

from keras_attention._backend.keras_private import with_attributes
from keras_attention._backend.scan import Spec, scan
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._core.masks import keep_rows
from keras_attention._layers.recurrent import cells
from keras_attention._search.exporting import EXPORT


def run_cell(
    layer: Any, x: Tensor, states: Nest, mask: Tensor | None, last: Tensor | None, spec: Spec
) -> tuple[Tensor, Tensor, Nest]:
    """What `inner_loop` returns. A masked position repeats the output before it, or `last`."""

    def one(_: Tensor, old: Nest, inputs: list[Tensor]) -> tuple[Nest, list[Tensor]]:
        output, states = cells.advance(layer.cell, inputs[0], old[0], False)
        if mask is None:
            return [states], [output]
        real, other = (
            inputs[1] > 0,
            ops.zeros_like(output) if layer.zero_output_for_mask else old[1],
        )
        states = tree.map_structure(functools.partial(keep_rows, real), states, old[0])
        return [states, output := keep_rows(real, output, other)], [output]

    start, sequences = [states], [x]
    if mask is not None:
        start, sequences = [states, last], [x, ops.cast(mask, "float32")]
    if layer.go_backwards:
        sequences = [ops.flip(x, 1) for x in sequences]
    (states, *_), (outputs,) = scan(one, start, sequences, [spec], layer)
    return outputs[:, -1], outputs, states


def as_list(states: Nest) -> list[Nest]:
    return list(states) if tree.is_nested(states) else [states]


def portable(inner_loop: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN fails on a mask with an empty row, as a one-token prompt gives, or with a gap.

    An export that holds its operation would not run on a CPU. And LiteRT cannot convert Keras's own
    loop for a batch of unknown size.
    """

    @functools.wraps(inner_loop)
    def run(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        if EXPORT.get() and type(layer) in (layers.GRU, layers.LSTM, layers.SimpleRNN):
            spec = (ops.shape(sequences)[0], layer.units), layer.compute_dtype
            states = [ops.cast(x, layer.compute_dtype) for x in as_list(initial_state)]
            mask = mask[0] if tree.is_nested(mask) else mask
            return run_cell(layer, sequences, states, mask, ops.zeros_like(states[0]), spec)
        if mask is not None or EXPORT.get():
            layer = with_attributes(layer, use_cudnn=False)
        return inner_loop(layer, sequences, initial_state, mask, training)

    return run
