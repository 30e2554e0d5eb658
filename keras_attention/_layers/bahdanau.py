"""Additive attention."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import WeightOptions, register
from keras_attention._base.memory import MemoryLayout, PreparedMemory
from keras_attention._core.attention import attention
from keras_attention._core.heads import one_head
from keras_attention._core.scores import Additive


@register
class BahdanauAttention(AttentionBase):
    """Additive attention (Bahdanau, Cho and Bengio, 2014, appendix A.1.2).

        output = softmax(vᵀ tanh(query·W + key·U + b)) · value

    Its weights are W (query width, units), U (key width, units), b (units,) and v (units,).
    `AttentionRNN` puts it inside a recurrent decoder, as the paper does.

    Args:
        units: The width of the tanh.
        scale: `True` divides scores by the square root of `units`, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        use_bias: Whether there is a b.
        dropout: The share of weights that is dropped in training.
        position_bias: A `PositionBias`, or a list of them, which is added to the scaled scores.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

    Examples:
        >>> state, memory = np.ones((2, 3)), np.ones((2, 7, 8))
        >>> context, weights = ka.BahdanauAttention(16)(state, memory, return_attention_scores=True)
        >>> tuple(context.shape), tuple(weights.shape)
        ((2, 8), (2, 7))
    """

    def __init__(
        self,
        units: int,
        *,
        scale: bool | float | str = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        position_bias: Any = None,
        implementation: str = "auto",
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale=scale,
            dropout=dropout,
            position_bias=position_bias,
            implementation=implementation,
            seed=seed,
            **kwargs,
        )
        self.units = checks.integer("units", units)
        self.use_bias = checks.flag("use_bias", use_bias)
        self._options = WeightOptions(locals())

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = self._read_widths(query_shape, value_shape, key_shape)
        add = self._options.add
        self.query_kernel = add(self, "query_kernel", (query_width, self.units))
        self.key_kernel = add(self, "key_kernel", (key_width, self.units))
        self.bias = add(self, "bias", (self.units,)) if self.use_bias else None
        self.score_vector = add(self, "score_vector", (self.units,))
        super().build(query_shape, value_shape, key_shape)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, queries, keys)."""
        query, key = map(widen, self._score_inputs(query, key))
        query, key = project(query, self.query_kernel), project(key, self.key_kernel, self.bias)
        return Additive(widen(self.score_vector))(one_head(query), one_head(key))[:, 0]

    def _keys_and_values(self, key: Tensor, value: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        return one_head(project(widen(key), self.key_kernel, self.bias)), one_head(value)

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Tensor, Tensor]:
        query = one_head(project(widen(query), self.query_kernel))
        score = Additive(widen(self.score_vector))  # vᵀ tanh(query + key)
        mix, weights = attention(query, memory.key, memory.value, score=score, **rules)
        return ops.squeeze(mix, 1), weights

    @property
    def _layout(self) -> MemoryLayout:
        return MemoryLayout(1, self.units, self._widths[1])

    def get_config(self) -> dict[str, Any]:
        own = {"units": self.units, "use_bias": self.use_bias}
        return {**super().get_config(), **own, **self._options.get_config()}
