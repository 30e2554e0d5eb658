"""Luong's "general" attention."""

from typing import Any

from keras import ops

from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import WeightOptions, register
from keras_attention._base.memory import PreparedMemory
from keras_attention._core.attention import attention
from keras_attention._core.heads import one_head
from keras_attention._core.scores import DotProduct


@register
class LuongAttention(AttentionBase):
    """Attention with the "general" score of Luong, Pham and Manning (2015, section 3.1).

        output = softmax(query·W·keyᵀ) · value

    Its one weight is W (query width, key width). The paper's "dot" score is
    `ScaledDotProductAttention(scale=False)`.

    Args:
        scale: `True` divides scores by the square root of the key width, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        dropout: The share of weights that is dropped in training.
        position_bias: A `PositionBias`, or a list of them, which is added to the scaled scores.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

    Examples:
        >>> tuple(ka.LuongAttention()(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        *,
        scale: bool | float | str = False,
        dropout: float = 0.0,
        position_bias: Any = None,
        implementation: str = "plain",
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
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
        self._options = WeightOptions(locals())

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = self._read_widths(query_shape, value_shape, key_shape)
        self.kernel = self._options.add(self, "kernel", (query_width, key_width))
        super().build(query_shape, value_shape, key_shape)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, queries, keys)."""
        query, key = map(widen, self._score_inputs(query, key))
        return ops.matmul(project(query, self.kernel), ops.swapaxes(key, 1, 2))

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Tensor, Tensor]:
        query = one_head(project(widen(query), self.kernel))
        mix, weights = attention(query, memory.key, memory.value, score=DotProduct(), **rules)
        return ops.squeeze(mix, 1), weights

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self._options.get_config()}
        if self.implementation == "plain":  # which a subclass need not take
            del config["implementation"]
        return config
