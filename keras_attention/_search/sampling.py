"""Sampling as the largest of the logits plus Gumbel noise, which is a hash of the seed."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.modes import random_seed
from keras_attention._backend.portable import places
from keras_attention._backend.shared_seeds import thread_safe_next
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._base.seeds import next_seed, read_seed
from keras_attention._core.dropout import Draws, fold_in
from keras_attention._search.common import only_if
from keras_attention._search.exporting import EXPORT


class Sampling(NamedTuple):
    """Each option is a number or a tensor."""

    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor
    min_p: Tensor

    @classmethod
    def read(cls, temperature: Any, top_k: Any, top_p: Any, min_p: Any = None) -> "Sampling":
        checks.not_negative("temperature", temperature)
        if top_p is not None and not (checks.is_number(top_p) and 0 < top_p <= 1):
            checks.refuse("top_p", "be a number above 0 and up to 1, or None", top_p)
        if min_p is not None and not (checks.is_number(min_p) and 0 <= min_p <= 1):
            checks.refuse("min_p", "be a number from 0 to 1, or None", min_p)
        if not temperature and (top_k, top_p, min_p) != (None, None, None):
            rule = "be above 0, as `top_k`, `top_p` and `min_p` apply to sampling"
            checks.refuse("temperature", rule, temperature)
        top_k = checks.optional_integer("top_k", top_k)
        return cls(float(temperature), top_k, float(top_p or 1), float(min_p or 0))

    def __call__(self, logits: Tensor, seed: Tensor, step: Tensor) -> Tensor:
        def with_noise(logits: Tensor) -> Tensor:
            uniform = Draws.of(fold_in(seed, step), ops.shape(logits)).uniform()
            return ops.cast(self.narrow(logits) - ops.log(-ops.log(uniform)), dtype_of(logits))

        return only_if(self.temperature > 0, with_noise, logits)

    def narrow(self, logits: Tensor) -> Tensor:
        """Tempered, and -inf for what may not be drawn. Tokens that tie stay or go together."""
        logits = ops.cast(logits, "float32") / self.temperature
        logits = only_if(self.top_k is not None or self.top_p < 1, self._likeliest, logits)
        return only_if(self.min_p > 0, self._near_the_likeliest, logits)

    def _likeliest(self, logits: Tensor) -> Tensor:
        count = logits.shape[-1] or ops.shape(logits)[-1]
        best, _ = ops.top_k(
            logits, min(self.top_k, count) if isinstance(self.top_k, int) else count
        )
        kept = places(ops.shape(best)[-1]) < (count if self.top_k is None else self.top_k)
        shares = ops.exp(ops.log_softmax(ops.where(kept, best, -math.inf), axis=-1))
        before = ops.cumsum(shares, axis=-1) - shares
        kept = ops.logical_and(kept, ops.logical_or(before < self.top_p, self.top_p >= 1))
        least = ops.min(ops.where(kept, best, math.inf), axis=-1, keepdims=True)
        return ops.where(logits >= least, logits, -math.inf)

    def _near_the_likeliest(self, logits: Tensor) -> Tensor:
        least = ops.max(logits, axis=-1, keepdims=True) + ops.log(self.min_p)
        return ops.where(logits >= least, logits, -math.inf)


def sampling_seed(seed: Any) -> Tensor:
    """An int32 scalar. A `SeedGenerator` or None gives a new one each time, and in each thread."""
    if isinstance(seed, keras.random.SeedGenerator):
        return next_seed(seed, thread_safe_next)
    if seed is None:
        return random_seed(ignore_global_seed=EXPORT.get() is not None)
    return read_seed(seed)
