"""Monotonic attention."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.options import with_signature_of
from keras_attention._backend.gradients import refusing_gradient
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.layer import register
from keras_attention._base.memory import PreparedMemory
from keras_attention._layers.recurrent.stateful_attention import (
    AttentionStep,
    State,
    StatefulAttention,
)

CERTAIN = 1e4  # a logit whose sigmoid is exactly 1
BLOCK = 16


@register
class MonotonicAttention(StatefulAttention):
    """Additive attention that moves through the keys from left to right, and never goes back.

        stop[j] = sigmoid(vᵀ tanh(query·W + key[j]·U + b) + r)
        reach[j] = last[j] + reach[j - 1] · (1 - stop[j - 1])
        weights[j] = reach[j] · stop[j]

    It is from Raffel et al. (2017), and the stepwise form is from He, Deng and He (2019). Use the
    layer in an `AttentionRNN`, or call it on a sequence of queries.

    Each step starts at the key where the previous step stopped. It moves forward, skipping masked
    keys, and stops at key j with probability `stop[j]`. The attention weights are the probabilities
    of ending at each key. They are also the layer's state, `last`, for the next step. The weights
    need not sum to 1: once attention has moved past the last key, they are all zero.

    The layer has the weights of `BahdanauAttention`, followed by the scalar r.

    Args:
        units: The width of the hidden layer, which is the tanh in the equation.
        stepwise: Whether to move by at most one key at each step. Attention then stays at key j
            with probability `stop[j]`, and otherwise moves to the next key.
        noise: The standard deviation of the Gaussian noise that is added inside the sigmoid in
            training. The noise drives `stop` towards 0 or 1.
        hard: Whether to make hard choices outside training. `stop` then counts as 1 if it is above
            ½, and otherwise as 0.
        **kwargs: The other arguments of `BahdanauAttention`, except `use_sinks`.

    Examples:
        >>> layer = ka.MonotonicAttention(4, hard=False, kernel_initializer="zeros")
        >>> _, weights = layer(np.ones((1, 3)), np.ones((1, 3, 8)), return_attention_scores=True)
        >>> np.round(weights, 3).tolist()
        [[0.5, 0.25, 0.125]]
    """

    def __init__(
        self,
        units: int,
        *,
        stepwise: bool = False,
        noise: float = 1.0,
        hard: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.stepwise, self.hard = checks.flag("stepwise", stepwise), checks.flag("hard", hard)
        self.noise = checks.not_negative("noise", noise)

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        super().build(query_shape, value_shape, key_shape)
        self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

    @with_signature_of(StatefulAttention.attend)
    def attend(self, query: Tensor, prepared: PreparedMemory, **options: Any) -> Any:
        result = super().attend(query, prepared, **options)
        if not self.hard or options.get("training") is not None:
            return result
        message = (
            f"'{self.name}' makes hard choices outside training, and those have no gradient. To "
            "train it, call it or its model with `training=True`. To take a gradient through its "
            "hard choices, pass `training=False`."
        )
        output, *rest = result if isinstance(result, tuple) else (result,)
        checked = refusing_gradient(output, message)
        set_keras_mask(checked, get_keras_mask(output))
        return (checked, *rest) if rest else checked

    def weigh(self, step: AttentionStep) -> tuple[Tensor, State]:
        (last,), logits = step.state, ops.add(step.scores, self.offset)
        if step.training:
            logits += self.noise * step.noise
        elif self.hard:
            logits = CERTAIN * (2 * ops.sign(logits) - 1)
        if self.stepwise:
            is_key = ops.cast(step.mask, last.dtype)
            moved = walk(one_later(last * ops.sigmoid(-logits)), -CERTAIN * is_key)
            weights = last * ops.sigmoid(logits) + moved * is_key
        else:
            weights = walk(last, -ops.softplus(logits)) * ops.sigmoid(logits)
        return weights, (weights,)


def walk(start: Tensor, log_pass: Tensor) -> Tensor:
    """reach[j] = start[j] + reach[j - 1] · exp(log_pass[j - 1]), for (batch, keys) tensors.

    The usual closed form divides by a running product, which soon underflows. This one only
    multiplies and adds: within blocks of keys, and then from block to block.
    """
    keys = ops.shape(start)[1]
    blocks = keys // BLOCK + 1
    start, log_enter = (
        ops.reshape(ops.pad(x, ((0, 0), (0, blocks * BLOCK - keys))), (-1, blocks, BLOCK))
        for x in (start, one_later(log_pass))
    )
    within = carry(start, log_enter)
    from_before = one_later(carry(within[..., -1], ops.sum(log_enter, axis=-1)))
    reach = within + ops.expand_dims(from_before, -1) * ops.exp(ops.cumsum(log_enter, axis=-1))
    return ops.reshape(reach, (-1, blocks * BLOCK))[:, :keys]


def carry(start: Tensor, log_enter: Tensor) -> Tensor:
    """result[j] = Σ over k ≤ j of start[k] · exp(log_enter[k + 1] + … + log_enter[j])."""
    j = ops.arange(ops.shape(start)[-1])
    k, zero = ops.expand_dims(j, 1), ops.zeros((), start.dtype)
    logs = ops.cumsum(ops.where(j > k, ops.expand_dims(log_enter, -2), zero), axis=-1)
    return ops.sum(ops.where(j >= k, ops.expand_dims(start, -1) * ops.exp(logs), zero), axis=-2)


def one_later(x: Tensor) -> Tensor:
    return ops.pad(x, ((0, 0), (1, 0)))[:, :-1]
