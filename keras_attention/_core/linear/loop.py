"""The loop that carries the state, over positions or over chunks."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attention._backend.modes import is_traced, on_jax
from keras_attention._backend.scan import in_tensorflow
from keras_attention._backend.tensors import Tensor, dtype_of

Step = Callable[[Tensor, Any], tuple[Tensor, Tensor]]


def map_given(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Of a named tuple, whose Nones stay."""
    return type(inputs)(*(None if x is None else function(x) for x in inputs))


def in_order(step: Step, state: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
    """Runs `output, state = step(state, row)` for each row, and stacks the outputs.

    `inputs` is a named tuple of tensors, or Nones, whose first axis is the loop's. An output has
    the shape of a row of `inputs.value`.
    """
    given = {name: x for name, x in inputs._asdict().items() if x is not None}
    sequences = list(given.values())

    def advance(state: Tensor, row: Any) -> tuple[Tensor, list[Tensor]]:
        output, state = step(state, inputs._replace(**dict(zip(given, row, strict=True))))
        return state, [output]

    if inputs.value.shape[0] == 1:
        state, (output,) = advance(state, [ops.squeeze(x, 0) for x in sequences])
        return ops.expand_dims(output, 0), state
    if on_jax():
        state, (outputs,) = ops.scan(advance, state, sequences)
        return outputs, state
    if is_traced():
        spec = ops.shape(inputs.value)[1:], dtype_of(state)
        state, (outputs,) = in_tensorflow(lambda _, *x: advance(*x), state, sequences, [spec])
        return outputs, state
    outputs = []
    for row in zip(*map(ops.unstack, sequences), strict=True):
        state, output = advance(state, row)
        outputs += output
    return ops.stack(outputs), state
