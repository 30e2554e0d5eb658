"""The short causal convolution that comes before the recurrence."""

from keras import ops

from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape
from keras_attention._core.linear.attention import by_position


def convolve(
    x: Tensor, earlier: Tensor, kernel: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Mixes each feature over the last few positions. Returns that, and the next `earlier`.

    Args:
        x: (batch, length, heads, width).
        earlier: The size - 1 positions before x.
        kernel: (size, heads, width). Its last row multiplies the present position.
        starts: (batch, length), True where a document begins. None reads the one before it.
    """
    reach, joined = kernel.shape[0] - 1, ops.concatenate([earlier, x], axis=1)
    *older, present = ops.unstack(ops.cast(kernel, dtype_of(x)))
    if starts is not None:
        documents = ops.cumsum(ops.cast(starts, "int32"), axis=1)
        joined_documents = ops.pad(documents, ((0, 0), (reach, 0)))
    output = x * present
    for i, row in enumerate(older):
        term = joined[:, i : i - reach] * row
        if starts is not None:
            is_own = ops.equal(joined_documents[:, i : i - reach], documents)
            term = term * ops.cast(by_position(is_own), dtype_of(x))
        output = output + term
    return output, ops.reshape(joined[:, -reach:], dynamic_shape(earlier))
