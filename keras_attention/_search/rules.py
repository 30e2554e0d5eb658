"""What `Generator` rules out or discourages, with the meanings of Hugging Face's `generate`."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._search.common import Stopping, among, only_if, read_ids


class TextRules(NamedTuple):
    repetition_penalty: Tensor
    no_repeat_ngram_size: int | None
    min_new_tokens: Tensor
    suppress_ids: tuple[int, ...]

    @classmethod
    def read(cls, penalty: Any, ngram: Any, least: Any, suppress_ids: Any) -> "TextRules":
        return cls(
            checks.positive("repetition_penalty", penalty),
            checks.optional_integer("no_repeat_ngram_size", ngram or None),
            checks.integer("min_new_tokens", least, minimum=0),
            read_ids("suppress_ids", suppress_ids),
        )

    def __call__(
        self, scores: Tensor, tokens: Tensor, last: Tensor, made: Tensor, stop: Stopping
    ) -> Tensor:
        """`tokens` has each row's prompt and text up to its index `last`, and `made` are new."""
        vocabulary, last = scores.shape[-1], ops.expand_dims(last, 1)
        at = places(ops.shape(tokens)[1])
        scores = only_if(
            self.repetition_penalty != 1,
            lambda x: self.penalize(x, marked(tokens, at <= last, vocabulary)),
            scores,
        )
        if size := self.no_repeat_ngram_size:
            # A token is ruled out if it has once followed what the text now ends with.
            repeats = ops.logical_and(at >= size - 1, at <= last)
            for back in range(1, size):
                before = pick(tokens, ops.maximum(at - back, ops.zeros_like(last)))
                now = pick(tokens, ops.maximum(last + 1 - back, 0))
                repeats = ops.logical_and(repeats, ops.equal(before, now))
            scores = ops.where(marked(tokens, repeats, vocabulary), -math.inf, scores)
        if stop.ends and (ops.is_tensor(self.min_new_tokens) or self.min_new_tokens):
            is_end = among(ops.arange(vocabulary, dtype="int32"), stop.ends)
            too_early = ops.logical_and(is_end, made < self.min_new_tokens)
            scores = ops.where(too_early, -math.inf, scores)
        if self.suppress_ids:
            scores = ops.where(np.isin(np.arange(vocabulary), self.suppress_ids), -math.inf, scores)
        return scores

    def penalize(self, scores: Tensor, seen: Tensor) -> Tensor:
        factor = ops.cast(self.repetition_penalty, dtype_of(scores))
        return ops.where(seen, ops.where(scores < 0, scores * factor, scores / factor), scores)


def marked(tokens: Tensor, chosen: Tensor, vocabulary: int) -> Tensor:
    """(batch, vocabulary): whether an id is among a row's `chosen` tokens."""
    batch = ops.shape(tokens)[0]
    chosen = ops.logical_and(chosen, tokens < vocabulary)  # a start token may be no output
    starts = ops.expand_dims(ops.arange(batch, dtype="int32") * vocabulary, 1)
    where = ops.reshape(starts + ops.where(chosen, tokens, 0), (-1, 1))
    counts = ops.scatter(
        where, ops.reshape(ops.cast(chosen, "float32"), (-1,)), (batch * vocabulary,)
    )
    return ops.reshape(counts, (batch, vocabulary)) > 0
