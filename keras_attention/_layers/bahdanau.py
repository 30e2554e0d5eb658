"""Additive attention."""

from typing import Any

from keras import ops

from keras_attention._core import checks
from keras_attention._core.tensors import Tensor, project, widen
from keras_attention._layers.built_in import BuiltInAttention
from keras_attention._layers.layer import WeightOptions, register


@register
class BahdanauAttention(BuiltInAttention):
    """Scores by vᵀ tanh(qW + kU + b) (Bahdanau, Cho and Bengio, 2014).

    Its weights are W (query width, units), U (key width, units), b (units,) and v (units,).
    `AttentionRNN` puts it inside a recurrent decoder, as the paper does.

    Args:
        units: The width of the tanh.
        scale: `True` divides scores by the square root of `units`, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        use_bias: Whether there is a b.
        dropout: The share of weights that is dropped in training.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

    Example:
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
            scale=scale, dropout=dropout, implementation=implementation, seed=seed, **kwargs
        )
        self.units = checks.integer("units", units)
        self.use_bias = checks.flag("use_bias", use_bias)
        self._options = WeightOptions(locals())

    def _build_weights(self, query_width: int, value_width: int, key_width: int) -> None:
        add = self._options.add
        self.query_kernel = add(self, "query_kernel", (query_width, self.units))
        self.key_kernel = add(self, "key_kernel", (key_width, self.units))
        self.bias = add(self, "bias", (self.units,)) if self.use_bias else None
        self.score_vector = add(self, "score_vector", (self.units,))

    def _terms(self, key_width: int) -> int:
        return self.units

    def _memory_layout(self) -> tuple[int | None, ...]:
        return 1, self.units, self._widths[1]

    def _project_query(self, query: Tensor, offset: Tensor | None) -> Tensor:
        projected = project(widen(query), self.query_kernel)
        return ops.expand_dims(projected, 1)

    def _project_key(self, key: Tensor, offset: Tensor | None) -> Tensor:
        projected = project(widen(key), self.key_kernel)
        if self.use_bias:
            projected = projected + ops.cast(self.bias, self._score_dtype)
        return ops.expand_dims(projected, 1)

    def _score_vector(self) -> Tensor:
        return ops.cast(self.score_vector, self._score_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("units", "use_bias", "implementation")}
        return {**super().get_config(), **own, **self._options.get_config()}
