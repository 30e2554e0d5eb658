"""The short causal convolution that comes before the recurrence."""

from keras import ops

from keras_attention._backend.modes import is_for_xla
from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape
from keras_attention._core.linear.attention import by_position


def convolve(
    x: Tensor, earlier: Tensor, kernel: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Convolves each feature over the last few positions. Returns that, and the next `earlier`.

    Args:
        x: (batch, length, heads, width).
        earlier: The size - 1 positions before x.
        kernel: (size, heads, width). Its last row multiplies the present position.
        starts: (batch, length), True where a document begins. No document reads an earlier one.
    """
    joined, kernel = ops.concatenate([earlier, x], axis=1), ops.cast(kernel, dtype_of(x))
    last = ops.reshape(joined[:, 1 - kernel.shape[0] :], dynamic_shape(earlier))
    # XLA fuses the shifted products. Without XLA, the backend's convolution takes fewer passes.
    if starts is not None or is_for_xla() or x.shape[1] in (0, 1):
        return by_shifts(joined, kernel, starts), last
    batch, length, heads, width = dynamic_shape(joined)
    column = ops.reshape(joined, (batch, length, 1, heads * width))
    kernel = ops.reshape(kernel, (-1, 1, heads * width, 1))
    output = ops.depthwise_conv(column, kernel, data_format="channels_last")
    return ops.reshape(output, dynamic_shape(x)), last


def by_shifts(joined: Tensor, kernel: Tensor, starts: Tensor | None) -> Tensor:
    *older, present = ops.unstack(kernel)
    reach = len(older)
    if starts is not None:
        documents = ops.pad(ops.cumsum(ops.cast(starts, "int32"), axis=1), ((0, 0), (reach, 0)))
    output = joined[:, reach:] * present
    for i, row in enumerate(older):
        term = joined[:, i : i - reach] * row
        if starts is not None:
            is_own = ops.equal(documents[:, i : i - reach], documents[:, reach:])
            term = term * ops.cast(by_position(is_own), dtype_of(term))
        output = output + term
    return output
