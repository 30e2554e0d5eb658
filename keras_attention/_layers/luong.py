"""Luong's "general" attention."""

from typing import Any

from keras_attention._arguments.inputs import read_widths
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.heads import one_head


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
            num_heads=1,
            heads_axis=False,
            **kwargs,
        )
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint)
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = read_widths(query_shape, value_shape, key_shape)
        self.kernel = self._options.add(self, "kernel", (query_width, key_width))
        super().build(query_shape, value_shape, key_shape)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        return one_head(project(widen(query), self.kernel))

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self._options.get_config()}
        if self.implementation == "plain":  # which a subclass need not take
            del config["implementation"]
        return config
