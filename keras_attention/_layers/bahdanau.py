"""Additive attention."""

from typing import Any

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import read_widths
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register
from keras_attention._base.own_score import computed_by
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.heads import one_head
from keras_attention._core.scores import Additive


@register
class BahdanauAttention(AttentionBase):
    """Additive attention, which scores each query and key with a small neural network.

        output = softmax(vᵀ tanh(query·W + key·U + b)) · value

    It is from Bahdanau, Cho and Bengio (2014, appendix A.1.2). To use it inside a recurrent
    decoder, as the paper does, pass it to `AttentionRNN`. Call it as `layer(query, value)`;
    `AttentionBase.call` describes the other arguments.

    The layer's weights, in order, are W (query width, units), U (key width, units), b (units,) and
    v (units,).

    Args:
        units: The width of the hidden layer, which is the tanh in the equation.
        use_bias: Whether the layer has the bias b.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size.
        kernel_initializer: The initializer of W, U and v.
        bias_initializer: The initializer of b.
        kernel_regularizer: The regularizer of W, U and v.
        bias_regularizer: The regularizer of b.
        kernel_constraint: The constraint on W, U and v.
        bias_constraint: The constraint on b.
        **kwargs: The other options of `AttentionBase`, such as `scale` and `dropout`, and standard
            layer arguments such as `name`. `scale=True` divides the scores by √`units`.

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
        use_bias: bool = True,
        implementation: str = "auto",
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation=implementation, num_heads=1, heads_axis=False, **kwargs)
        self.units = checks.integer("units", units)
        self.use_bias = checks.flag("use_bias", use_bias)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint),
            bias=(bias_initializer, bias_regularizer, bias_constraint),
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = read_widths(query_shape, value_shape, key_shape)
        add = self._options.add
        self.query_kernel = add(self, "query_kernel", (query_width, self.units))
        self.key_kernel = add(self, "key_kernel", (key_width, self.units))
        self.bias = add(self, "bias", (self.units,)) if self.use_bias else None
        self.score_vector = add(self, "score_vector", (self.units,))
        super().build(query_shape, value_shape, key_shape)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        return one_head(project(widen(query), self.query_kernel))

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        return one_head(project(widen(key), self.key_kernel, self.bias)), one_head(value)

    @computed_by(lambda layer: Additive(widen(layer.score_vector)))
    def score_heads(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns vᵀ tanh(query + key) for every pair of a projected query and a projected key."""
        return Additive(widen(self.score_vector))(query, key)
