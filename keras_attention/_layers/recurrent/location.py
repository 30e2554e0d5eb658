"""Location-sensitive attention."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.layer import register
from keras_attention._layers.recurrent.stateful_attention import (
    AttentionStep,
    State,
    StatefulAttention,
)


@register
class LocationSensitiveAttention(StatefulAttention):
    """Additive attention whose scores also depend on where the earlier steps attended.

        weights = softmax(vᵀ tanh(query·W + key·U + b + convolve([last, total], F)·V))

    It is from Chorowski et al. (2015) and Tacotron 2 (Shen et al., 2018). Use the layer in an
    `AttentionRNN`, or call it on a sequence of queries.

    The layer's state is `last` and `total`. `last` is the previous step's attention weights, and
    starts with all the weight on the first unpadded key. `total` is the sum of the attention
    weights of all earlier steps.

    The layer has the weights of `BahdanauAttention`, followed by F (kernel_size, 1 or 2, filters)
    and V (filters, units).

    Args:
        units: The width of the hidden layer, which is the tanh in the equation.
        filters: The number of filters in the convolution.
        kernel_size: The number of keys that each filter spans.
        cumulative: Whether the convolution reads `total` as well as `last`, as in Tacotron 2.
        **kwargs: The other arguments of `BahdanauAttention`, except `use_sinks`.

    Examples:
        >>> rnn = ka.AttentionRNN(keras.layers.GRUCell(16), ka.LocationSensitiveAttention(16))
        >>> tuple(rnn(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 24)
    """

    def __init__(
        self,
        units: int,
        *,
        filters: int = 32,
        kernel_size: int = 31,
        cumulative: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.filters = checks.integer("filters", filters)
        self.kernel_size = checks.integer("kernel_size", kernel_size)
        self.cumulative = checks.flag("cumulative", cumulative)

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        super().build(query_shape, value_shape, key_shape)
        shape = (self.kernel_size, 1 + self.cumulative, self.filters)
        self.location_filters = self.add_kernel("location_filters", shape)
        self.location_kernel = self.add_kernel("location_kernel", (self.filters, self.units))

    def first_state(self, mask: Tensor) -> State:
        return *super().first_state(mask), *[ops.zeros_like(mask)] * self.cumulative

    def state_terms(self, state: State) -> Tensor:
        size = self.kernel_size
        looked = ops.pad(ops.stack(state, axis=-1), ((0, 0), ((size - 1) // 2, size // 2), (0, 0)))
        # The convolution is one matrix product here, which trains several times faster under XLA.
        windows = ops.concatenate([looked[:, i : i + 1 - size or None] for i in range(size)], -1)
        filters = ops.reshape(self.location_filters, (-1, self.filters))
        features = ops.einsum("bkw,wf->bkf", windows, filters)
        return ops.einsum("bkf,fu->bku", features, self.location_kernel)

    def weigh(self, step: AttentionStep) -> tuple[Tensor, State]:
        weights = step.softmax()
        return weights, (weights, *(total + weights for total in step.state[1:]))
