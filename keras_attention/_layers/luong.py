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
        scale: How scores are scaled. `True` divides them by the square root of the key width, and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        dropout: The fraction of the attention weights that is dropped in training.
        position_bias: A `PositionBias` such as `ALiBi`, or a list of them. Each adds a bias to the
            scaled scores.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size.
        kernel_initializer: The initializer of W.
        kernel_regularizer: The regularizer of W.
        kernel_constraint: The constraint on W.
        seed: The random seed for dropout.
        **kwargs: `soft_cap`, `sliding_window` and `use_sinks`, which `AttentionBase` describes, and
            standard layer arguments such as `name`.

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
        if self.implementation == "plain":  # a subclass's constructor may not accept it
            del config["implementation"]
        return config
