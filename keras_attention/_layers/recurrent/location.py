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
    """Attention that sees where it last looked (Chorowski et al., 2015; Shen et al., 2018).

        weights = softmax(vᵀ tanh(query·W + key·U + b + convolve([last, total], F)·V))

    `last` is the last step's weights, at first all on the first key. `total` is the sum of all
    earlier steps' weights. They are its state. F (kernel_size, 1 or 2, filters) and V (filters,
    units) follow the weights of `BahdanauAttention`, whose other arguments it takes.

    Args:
        units: The width of the tanh.
        filters: How many features the convolution finds.
        kernel_size: How many keys it spans.
        cumulative: Whether it reads `total` too, as Tacotron 2 does.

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
        # As one product, which trains several times faster under XLA than a convolution does.
        windows = ops.concatenate([looked[:, i : i + 1 - size or None] for i in range(size)], -1)
        filters = ops.reshape(self.location_filters, (-1, self.filters))
        features = ops.einsum("bkw,wf->bkf", windows, filters)
        return ops.einsum("bkf,fu->bku", features, self.location_kernel)

    def weigh(self, step: AttentionStep) -> tuple[Tensor, State]:
        weights = step.softmax()
        return weights, (weights, *(total + weights for total in step.state[1:]))

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("filters", "kernel_size", "cumulative")}
        return {**super().get_config(), **own}
