"""The loop that carries the state, over positions or over chunks."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attention._backend.modes import is_for_xla, is_traced, on_jax, tf
from keras_attention._backend.portable import with_shape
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
    if is_for_xla():
        return in_xla(advance, state, sequences, inputs.value)
    if is_traced():
        spec = ops.shape(inputs.value)[1:], dtype_of(state)
        state, (outputs,) = in_tensorflow(lambda _, *x: advance(*x), state, sequences, [spec])
        return outputs, state
    outputs = []
    for row in zip(*map(ops.unstack, sequences), strict=True):
        state, output = advance(state, row)
        outputs += output
    return ops.stack(outputs), state


def in_xla(
    advance: Callable[..., Any], state: Tensor, sequences: list[Tensor], like: Tensor
) -> tuple[Tensor, Tensor]:
    """Appends each output to a list. The stacked outputs have the shape of `like`.

    Writing by index, as the converters need, makes XLA's backward pass copy all the outputs at
    every turn, which takes quadratic time.
    """
    count, *row_shape = ops.shape(like)
    element = {"element_shape": tf.stack(row_shape), "element_dtype": like.dtype}
    sources = [tf.TensorArray(x.dtype, count).unstack(x) for x in sequences]

    def turn(t: Tensor, old: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new, (output,) = advance(old, [source.read(t) for source in sources])
        outputs = tf.raw_ops.TensorListPushBack(input_handle=outputs, tensor=output)
        return t + 1, with_shape(new, old.shape), outputs

    first = 0, state, tf.raw_ops.EmptyTensorList(max_num_elements=count, **element)
    _, state, outputs = tf.while_loop(
        lambda t, *_: t < count, turn, first, maximum_iterations=count
    )
    return with_shape(
        tf.raw_ops.TensorListStack(input_handle=outputs, **element), like.shape
    ), state
