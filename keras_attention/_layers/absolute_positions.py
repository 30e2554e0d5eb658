"""Absolute positions, which are added to a sequence before its first attention."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import expect, nan_on_failure
from keras_attention._arguments.segments import document_starts, last_real
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    constant,
    dynamic_shape,
    static_shape,
    wide_dtype,
    widen,
)
from keras_attention._base.layer import register, require_built
from keras_attention._base.one_sequence import OneSequenceLayer
from keras_attention._core.masks import clear_padding
from keras_attention._core.positions import angles_at


class AbsolutePositions(OneSequenceLayer):
    """Numbers the positions of a sequence. A subclass says in `_add` what each number adds."""

    causal = uses_positions = True

    def _add(self, x: Tensor, positions: Tensor, is_whole: bool) -> Tensor:
        """x is float32 or wider, and the positions are int32, of shape (batch or 1, length).

        If x `is_whole`, and no step, each position is less than the length.
        """
        raise NotImplementedError

    @nan_on_failure
    def call(
        self, x: Tensor, mask: Tensor | None = None, segment_ids: Tensor | None = None
    ) -> Tensor:
        """Adds a vector to each position. The first position that is not padding is number 0.

        Args:
            x: (batch, length, width).
            mask: (batch, length), False at padding. The default is the Keras mask of `x`.
            segment_ids: For packed sequences: integers of shape (batch, length). The numbers
                restart at 0 wherever the id changes.

        Returns:
            The output, with the shape and the mask of `x`, and with zeros for padding.
        """
        mask = self._check_call(x, mask, segment_ids)
        return self._advance(x, None, mask, segment_ids)[0]

    def init_cache(self, batch_size: Tensor, max_length: Tensor | None = None) -> Tensor:
        """Creates an empty cache for `step`.

        Args:
            batch_size: The number of sequences.
            max_length: Ignored, because this cache never fills.

        Returns:
            The number of each sequence's next position: zeros of int32, (batch,).
        """
        return ops.zeros((checks.integer_or_tensor("batch_size", batch_size, minimum=0),), "int32")

    @nan_on_failure
    def step(self, x: Tensor, cache: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Computes the outputs for the next positions. The layer must be built.

        Args:
            x: The new positions, (batch, steps, width).
            cache: The cache from `init_cache`, or from the previous `step`.
            mask: (batch, steps), False at padding. The default is the Keras mask of `x`.

        Returns:
            The pair `(output, cache)`, with the updated cache.
        """
        require_built(self, "step", x, cache, mask)
        mask = self._check_call(x, mask)
        inputs.check_states("cache", [cache], [static_shape(x)[:1]])
        return self._advance(x, ops.convert_to_tensor(cache, "int32"), mask, None)

    def _advance(self, x: Tensor, cache: Any, mask: Any, ids: Any) -> tuple[Tensor, Tensor]:
        """Returns the output and the new cache. A whole sequence has no `cache`."""
        dense, mask = inputs.read_sequence(x, mask, self.compute_dtype)
        before = ops.zeros((1,), "int32") if cache is None else cache
        (batch, length, _), first = dynamic_shape(dense), ops.expand_dims(before, 1)
        if mask is None:
            at, after = first + places(length), before + length
        else:
            real = ops.cast(mask, "int32")
            counts = ops.minimum(first + ops.cumsum(real, axis=1), 1)  # 0 until the text begins
            at, after = first + ops.cumsum(counts, axis=1) - counts, before + ops.sum(counts, 1)
        if ids is not None:
            starts = document_starts(ids, mask, batch, length) | ops.equal(places(length), 0)
            at = at - pick(at, last_real(starts))
        output = self._add(widen(dense), at if mask is None else at * real, cache is None)
        output = clear_padding(ops.cast(output, self.compute_dtype), mask)
        return inputs.shaped_like(x, output, mask), after


@register
class SinusoidalPositions(AbsolutePositions):
    """Adds sines and cosines of each position to a sequence of embeddings.

        output[2i] = √width · x[2i] + sin(position / base^(2i / width))
        output[2i + 1] = √width · x[2i + 1] + cos(position / base^(2i / width))

    It is from Vaswani et al. (2017, section 3.5). It has no weights, and takes any length.

    Args:
        base: The base in the equation. A larger base makes the later features change more slowly.
        scale_inputs: Whether to multiply the input by √width, as the paper does. Without that, the
            sinusoids drown the small numbers that a Keras `Embedding` starts with.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> output = ka.SinusoidalPositions()(np.zeros((1, 2, 2)))
        >>> output.numpy().astype(float).round(2).tolist()
        [[[0.0, 1.0], [0.84, 0.54]]]
    """

    def __init__(self, base: float = 10_000.0, scale_inputs: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base = checks.positive("base", base)
        self.scale_inputs = checks.flag("scale_inputs", scale_inputs)

    def _add(self, x: Tensor, positions: Tensor, is_whole: bool) -> Tensor:
        width, dtype = x.shape[-1], wide_dtype(self.compute_dtype)
        pair, is_cosine = np.divmod(np.arange(width), 2)
        # The rows of a whole sequence share one table, which a converter can also compute ahead.
        at = places(dynamic_shape(x)[1]) if is_whole else positions
        angles = angles_at(ops.expand_dims(at, 2), self.base ** (-2 * pair / width), dtype)
        waves = ops.sin(angles + ops.convert_to_tensor(is_cosine * np.pi / 2, dtype))
        waves = ops.take(waves[0], positions, axis=0) if is_whole else waves
        return (x * constant(width**0.5, x) if self.scale_inputs else x) + waves


@register
class LearnedPositions(AbsolutePositions):
    """Adds a learned vector for each position to a sequence of embeddings, as BERT and GPT-2 do.

        output = x + table[position]

    Its only weight, `table`, has the shape (max_length, width), and starts with a standard
    deviation of 0.02. A longer text raises an error. Code compiled with XLA cannot raise, so its
    output is NaN instead.

    Args:
        max_length: The length of the longest text. Padding at either end does not count.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> layer = ka.LearnedPositions(100)
        >>> tuple(layer(np.zeros((2, 5, 8))).shape), tuple(layer.table.shape)
        ((2, 5, 8), (100, 8))
    """

    def __init__(self, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_length = checks.integer("max_length", max_length)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        shape, start = (self.max_length, self._width), keras.initializers.RandomNormal(stddev=0.02)
        self.table = self.add_weight(shape=shape, initializer=start, name="table")

    def _add(self, x: Tensor, positions: Tensor, is_whole: bool) -> Tensor:
        message = (
            f"'{self.name}' has {self.max_length:,} positions, and a text is longer than that. Cut "
            "the text, give the layer a larger `max_length`, or use `SinusoidalPositions`."
        )
        positions = expect(ops.all(positions < self.max_length), message, then=positions)
        return x + ops.take(widen(self.table), ops.minimum(positions, self.max_length - 1), axis=0)
