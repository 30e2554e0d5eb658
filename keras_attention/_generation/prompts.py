"""Prompts that are padded on either side, moved to the left edge."""

from typing import NamedTuple

from keras import ops

from keras_attention._arguments.inputs import check_padding_mask
from keras_attention._backend.modes import require
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._core.positions import LAST_POSITION
from keras_attention._search.exporting import EXPORT


class Prompts(NamedTuple):
    tokens: Tensor  # (batch, width). What follows a prompt is some valid id
    lengths: Tensor  # (batch,)
    usable: Tensor  # (batch,): False where a check failed that did not raise

    @classmethod
    def read(
        cls,
        given: Tensor,
        mask: Tensor | None,
        counters: list[Tensor],
        pad_id: int | None,
        vocabulary: int,
        filler: int,
    ) -> "Prompts":
        """A `mask` of the real tokens takes the place of `pad_id`. `counters` number them."""
        hint = f" If {pad_id} is a real token, give another `pad_id`, or None."
        if mask is not None:
            check_padding_mask("padding_mask", ops.cast(mask, "int32"), (*given.shape, None))
            real, hint = ops.not_equal(ops.cast(mask, "int32"), 0), " Its mask is all zeros."
        else:
            real = ops.equal(given, given) if pad_id is None else ops.not_equal(given, pad_id)
        if given.shape[1] == 0:
            given = ops.pad(given, ((0, 0), (0, 1)))
            real, hint = ops.not_equal(given, given), ""
        width = ops.shape(given)[1]
        at = places(width)
        if mask is not None:
            lengths = ops.sum(ops.cast(real, "int32"), axis=1)
            _, order = ops.top_k(ops.cast(ops.where(real, width - at, -at), "float32"), width)
        else:  # a `pad_id` between two tokens stays
            first = ops.min(ops.where(real, at, width), axis=1, initial=LAST_POSITION)
            lengths = ops.max(ops.where(real, at + 1, 0), axis=1, initial=0) - first
            order = ops.minimum(ops.expand_dims(first, 1) + at, width - 1)
        moved = pick(given, ops.cast(order, "int32"))
        tokens = ops.where(at < ops.expand_dims(lengths, 1), moved, filler)
        prompts = cls(ops.clip(tokens, 0, vocabulary - 1), ops.maximum(lengths, 1), lengths > 0)
        message = f"A prompt is empty. Each needs a token, such as the start token.{hint}"
        if not ((export := EXPORT.get()) and export.takes_strings):
            prompts = prompts.requiring(lengths > 0, message)
        for x in counters:
            counts = ops.equal(pick(ops.cast(x, "int32"), ops.cast(order, "int32")), at)
            counts = ops.all(counts | (at >= ops.expand_dims(lengths, 1)), axis=1)
            message = "`position_ids` must count each prompt's tokens from 0. You can leave it out."
            prompts = prompts.requiring(counts, message)
        known = ops.all(ops.equal(tokens, prompts.tokens), axis=1)
        message = f"A prompt has an id outside the model's vocabulary, 0 to {vocabulary - 1:,}."
        return prompts.requiring(known, message)

    @property
    def longest(self) -> int:
        """Outside a trace."""
        return int(to_numpy(self.lengths).max())

    def requiring(self, holds: Tensor, message: str) -> "Prompts":
        lengths = require(ops.all(holds), message, then=self.lengths)
        return Prompts(self.tokens, lengths, ops.logical_and(self.usable, holds))

    def resized(self, width: Tensor, filler: int) -> Tensor:
        return self.followed_by(self.tokens, ops.zeros_like(self.lengths), width, filler)

    def followed_by(self, new: Tensor, counts: Tensor, width: Tensor, filler: int) -> Tensor:
        """(batch, width): each prompt, then `counts` tokens of `new`, then `filler`."""
        at, lengths = places(width), ops.expand_dims(self.lengths, 1)
        own = pick(self.tokens, ops.minimum(at, lengths - 1))
        added = pick(new, ops.clip(at - lengths, 0, ops.shape(new)[1] - 1))
        added = ops.where(at < lengths + ops.expand_dims(counts, 1), added, filler)
        return ops.where(at < lengths, own, added)
