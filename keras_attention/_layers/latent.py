"""Latent attention."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import read_widths
from keras_attention._backend.tensors import Shape, Tensor, dtype_of
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register
from keras_attention._base.projection import (
    Projection,
    WithProjections,
    read_output_shape,
)
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.heads import one_head, swap_heads_and_length
from keras_attention._layers.rotary import Rotary, read_rotary


@register
class LatentAttention(WithProjections, AttentionBase):
    """Multi-head attention that caches one short vector for each position, to save memory.

        latent, shared = rms_norm(value·L), rotary(value·R)
        keyᵢ, valueᵢ = [latent·Kᵢ, shared], latent·Vᵢ
        output = Σ softmax(queryᵢ·keyᵢᵀ / √(key_dim + rotary_dim)) · valueᵢ · Oᵢ

    This is the multi-head latent attention of DeepSeek-V2 (DeepSeek-AI, 2024). The keys and values
    of every head i are computed from one latent vector. The cache holds only that vector and the
    shared rotary key, which is `latent_dim + rotary_dim` numbers for each position.

    Call it as `layer(query, value)`. It takes no `key`; `AttentionBase.call` describes the other
    arguments. A call expands the latent into keys and values, as in the equation. `step` and
    `attend` get the same result without expanding it: they apply Kᵢ to the query, and Vᵢ to the
    weighted sum of the latents.

    The projections are the sublayers `query_latent_dense`, `query_dense`, `latent_dense` (L and R),
    `key_dense`, `value_dense` and `output_dense`. They have no biases, and all support LoRA.
    `quantize` leaves `key_dense` and `value_dense` in floating point, because `step` uses their
    kernels directly.

    Args:
        num_heads: The number of heads.
        key_dim: The width of the part of each head's queries and keys that is not rotated.
        value_dim: The width of each head's values. The default is `key_dim`.
        latent_dim: The width of the latent vector.
        rotary_dim: The width of the part of the queries and keys that rotary embedding rotates. It
            must be even. All heads share this part of the key.
        query_latent_dim: If given, the query is first projected to this width and normalized.
        rotary: The `Rotary` that rotates queries and keys. The default is DeepSeek's,
            `Rotary(interleaved=True)`.
        output_shape: The width of the output, or a tuple that gives its last axes. The default is
            the query's width.
        scale: How scores are scaled. `True` divides them by √(`key_dim` + `rotary_dim`), and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size.
        kernel_initializer: The initializer of the projections' kernels.
        kernel_regularizer: The regularizer of the projections' kernels.
        kernel_constraint: The constraint on the projections' kernels.
        **kwargs: The other options of `AttentionBase`, such as `dropout`, `use_sinks` and
            `sliding_window`, and standard layer arguments such as `name`.

    Examples:
        >>> layer, x = ka.LatentAttention(4, 16, latent_dim=24, rotary_dim=8), np.ones((2, 5, 64))
        >>> tuple(layer(x, x, use_causal_mask=True).shape)
        (2, 5, 64)
        >>> tuple(layer.init_cache(batch_size=2, max_length=10).key.shape)
        (2, 1, 10, 32)
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        *,
        latent_dim: int,
        rotary_dim: int,
        query_latent_dim: int | None = None,
        rotary: Rotary | None = None,
        output_shape: int | Sequence[int] | None = None,
        scale: bool | float | str = True,
        implementation: str = "auto",
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale=scale,
            implementation=implementation,
            num_heads=checks.integer("num_heads", num_heads),
            uses_positions=True,
            **kwargs,
        )
        self.key_dim = checks.integer("key_dim", key_dim)
        self.value_dim = checks.optional_integer("value_dim", value_dim) or self.key_dim
        self.latent_dim = checks.integer("latent_dim", latent_dim)
        self.rotary_dim = checks.integer("rotary_dim", rotary_dim)
        if self.rotary_dim % 2:
            rule = "be even, because rotary embedding rotates pairs of features"
            checks.refuse("rotary_dim", rule, rotary_dim)
        self.query_latent_dim = checks.optional_integer("query_latent_dim", query_latent_dim)
        rotary = Rotary(interleaved=True) if rotary is None else rotary
        self.rotary: Any = read_rotary(rotary, None, self.rotary_dim)
        self._output_axes = read_output_shape(output_shape)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint)
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, value_width, _ = read_widths(query_shape, value_shape, key_shape)
        heads, latent = self.num_heads, self.latent_dim
        projection, norm = self._projection, self._rms_norm

        # These attribute names, in this order, are the layout of saved files.
        if narrow := self.query_latent_dim:
            self.query_latent_dense = projection("query_latent", (query_width,), (narrow,))
            self.query_latent_norm = norm("query_latent_norm", narrow)
        of_queries = (heads, self.key_dim + self.rotary_dim)
        self.query_dense = projection("query", (narrow or query_width,), of_queries)
        self.latent_dense = projection("latent", (value_width,), (latent + self.rotary_dim,))
        self.latent_norm = norm("latent_norm", latent)
        self.key_dense = projection("key", (latent,), (heads, self.key_dim), Expansion)
        self.value_dense = projection("value", (latent,), (heads, self.value_dim), Expansion)
        self.output_dense = projection(
            "attention_output", (heads, self.value_dim), tuple(self._output_axes) or (query_width,)
        )
        super().build(query_shape, value_shape, key_shape)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        if self.query_latent_dim:
            query = self.query_latent_norm(self.query_latent_dense(query))
        plain, turned = ops.split(self._to_heads(self.query_dense, query), [self.key_dim], axis=3)
        return ops.concatenate([plain, self.rotary(turned, positions)], axis=3)

    def project_memory(self, key: Tensor, value: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        if key is not value:
            raise ValueError(
                "`LatentAttention` computes both its keys and its values from `value`, so it "
                "takes no `key`. Call it as `layer(query, value)`."
            )
        both = one_head(ops.cast(self.latent_dense(value), self.compute_dtype))
        latent, shared = ops.split(both, [self.latent_dim], axis=3)
        latent = ops.cast(self.latent_norm(latent), self.compute_dtype)
        return ops.concatenate([latent, self.rotary(shared, positions)], axis=3), None

    def attend_heads(
        self, attend: Any, query: Tensor, key: Tensor, value: None
    ) -> tuple[Tensor, Tensor | None]:
        if attend.is_whole_call:  # with many queries, expanding the latent once is cheaper
            latent, shared = ops.split(key, [self.latent_dim], axis=3)
            keys, values = (
                self._to_heads(dense, ops.squeeze(latent, 1))
                for dense in (self.key_dense, self.value_dense)
            )
            shared = ops.repeat(shared, self.num_heads, axis=1)
            return attend(query, ops.concatenate([keys, shared], axis=3), values)
        plain, turned = ops.split(query, [self.key_dim], axis=3)
        folded = for_each_head(plain, ops.transpose(self.key_dense.kernel, (1, 2, 0)))
        mix, weights = attend(ops.concatenate([folded, turned], axis=3), key, None)
        to_values = ops.transpose(self.value_dense.kernel, (1, 0, 2))
        return for_each_head(mix[..., : self.latent_dim], to_values), weights

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        return self.output_dense(swap_heads_and_length(mix))

    def get_config(self) -> dict[str, Any]:
        own = {"num_heads": self.num_heads, "output_shape": tuple(self._output_axes) or None}
        return {**super().get_config(), **own}


class Expansion(Projection):
    """Projects the latent to each head. It is never quantized, so that `step` equals `call`."""

    @property
    def quantization_mode(self) -> None:
        return None

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        return None


def for_each_head(x: Tensor, matrices: Tensor) -> Tensor:
    """(batch, heads, length, m) times each head's own matrix, (heads, m, n)."""
    batch, heads, length, width = ops.shape(x)
    rows = ops.reshape(ops.transpose(x, (1, 0, 2, 3)), (heads, batch * length, width))
    rows = ops.matmul(rows, ops.cast(matrices, dtype_of(x)))
    return ops.transpose(ops.reshape(rows, (heads, batch, length, matrices.shape[2])), (1, 0, 2, 3))
