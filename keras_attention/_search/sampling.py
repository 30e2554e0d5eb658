"""Sampling as the largest of the logits plus Gumbel noise, which is a hash of the seed."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.modes import random_seed
from keras_attention._backend.tensors import Tensor
from keras_attention._core.dropout import Draws, fold_in
from keras_attention._search.exporting import EXPORT


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def read(cls, temperature: Any, top_k: Any, top_p: Any) -> "Sampling":
        checks.not_negative("temperature", temperature)
        if top_p is not None and not (checks.is_number(top_p) and 0 < top_p <= 1):
            checks.refuse("top_p", "be a number above 0 and up to 1, or None", top_p)
        if not temperature and (top_k, top_p) != (None, None):
            checks.refuse("temperature", "be above 0, as `top_k` and `top_p` sample", temperature)
        return cls(float(temperature), checks.optional_integer("top_k", top_k), top_p)

    def __call__(self, logits: Tensor, seed: Tensor, step: Tensor) -> Tensor:
        if not self.temperature:
            return logits
        uniform = Draws.of(fold_in(seed, step), ops.shape(logits)).uniform()
        return self.narrow(logits) - ops.log(-ops.log(uniform))

    def narrow(self, logits: Tensor) -> Tensor:
        """Tempered, and -inf for what may not be drawn. Tokens that tie stay or go together."""
        logits = ops.cast(logits, "float32") / self.temperature
        if self.top_k is None and self.top_p in (None, 1):
            return logits
        vocabulary = logits.shape[-1] or ops.shape(logits)[-1]
        count = min(self.top_k, vocabulary) if self.top_k else vocabulary
        best, _ = ops.top_k(logits, count)
        if self.top_p not in (None, 1):
            shares = ops.exp(ops.log_softmax(best, axis=-1))
            best = ops.where(ops.cumsum(shares, axis=-1) - shares < self.top_p, best, math.inf)
        return ops.where(logits >= ops.min(best, axis=-1, keepdims=True), logits, -math.inf)


def fresh_seed() -> Tensor:
    return random_seed(ignore_global_seed=EXPORT.get() is not None)
