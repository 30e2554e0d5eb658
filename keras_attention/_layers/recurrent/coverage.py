"""Coverage attention."""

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
class CoverageAttention(StatefulAttention):
    """Additive attention that tracks how much attention each key has received so far.

        weights = softmax(vᵀ tanh(query·W + key·U + b + total·w))
        loss = Σ min(weights, total)

    It is from See, Liu and Manning (2017, section 2.3). The layer's state, `total`, is the sum of
    the attention weights of all earlier steps. The optional loss penalizes attending to the same
    key again, which discourages a decoder from repeating itself. Use the layer in an
    `AttentionRNN`, or call it on a sequence of queries.

    The layer has the weights of `BahdanauAttention`, followed by w (units,).

    Args:
        units: The width of the hidden layer, which is the tanh in the equation.
        loss_weight: The factor of the coverage loss, or 0 for no loss. The loss is averaged over
            the unpadded steps and added to the layer's `losses`.
        **kwargs: The other arguments of `BahdanauAttention`, except `use_sinks`.

    Examples:
        >>> layer = ka.CoverageAttention(16, loss_weight=1.0)
        >>> _ = layer(np.ones((1, 2, 3)), np.ones((1, 7, 8)))  # the second step repeats the first
        >>> round(float(layer.losses[0]), 2)
        0.5
    """

    def __init__(self, units: int, *, loss_weight: float = 0.0, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.loss_weight = checks.not_negative("loss_weight", loss_weight)

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        super().build(query_shape, value_shape, key_shape)
        self.coverage_vector = self.add_kernel("coverage_vector", (self.units,))

    def first_state(self, mask: Tensor) -> State:
        return (ops.zeros_like(mask),)

    def state_terms(self, state: State) -> Tensor:
        return ops.multiply(ops.expand_dims(state[0], -1), self.coverage_vector)

    def weigh(self, step: AttentionStep) -> tuple[Any, ...]:
        weights, (total,) = step.softmax(), step.state
        if not self.loss_weight:
            return weights, (total + weights,)
        repeated = ops.sum(ops.minimum(weights, total), axis=1)
        return weights, (total + weights,), self.loss_weight * repeated
