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
    """Multiplicative attention, which scores queries and keys through one learned matrix.

        output = softmax(query·W·keyᵀ) · value

    This is the "general" score of Luong, Pham and Manning (2015, section 3.1). For the paper's
    "dot" score, use `ScaledDotProductAttention(scale=False)`. Call the layer as
    `layer(query, value)`; `AttentionBase.call` describes the other arguments.

    W has the shape (query width, key width), so queries and keys may have different widths.

    Args:
        kernel_initializer: The initializer of W.
        kernel_regularizer: The regularizer of W.
        kernel_constraint: The constraint on W.
        **kwargs: The options of `AttentionBase`, such as `scale`, `dropout` and `implementation`,
            and standard layer arguments such as `name`.

    Examples:
        >>> tuple(ka.LuongAttention()(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        *,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads=1, heads_axis=False, **kwargs)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint)
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = read_widths(query_shape, value_shape, key_shape)
        self.kernel = self._options.add(self, "kernel", (query_width, key_width))
        super().build(query_shape, value_shape, key_shape)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        return one_head(project(widen(query), self.kernel))
