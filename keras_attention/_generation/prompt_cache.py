"""`PromptCache`: what the last call read and wrote, for the next call of a conversation."""

from typing import Any, NamedTuple

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor
from keras_attention._generation.step.derived import Cache


class Source(NamedTuple):
    """All that a cache depends on, beside its tokens."""

    plan: Any
    size: int
    batch: int
    arrays: list[np.ndarray]  # the other inputs, and a digest of the weights

    def equals(self, other: "Source") -> bool:
        return self[:3] == other[:3] and all(map(np.array_equal, self.arrays, other.arrays))


class Contents(NamedTuple):
    source: Source
    cache: Cache
    tokens: Tensor  # (batch, size), which the cache has up to each row's position


class PromptCache:
    """Lets a `Generator` go on with a conversation without reading it all again.

    Pass the whole conversation to every call, with the same `prompt_cache`. The call computes only
    what follows the beginning that it shares with the last call. The result is the same as without
    it. With another model, other inputs beside the tokens or changed weights, it starts again.

    Args:
        max_length: The most tokens of a conversation, with the `max_new_tokens` of its next answer.

    Attributes:
        reused: How many tokens of its prompt the last call did not have to compute. In a batch, it
            is the least of any row.

    Examples:
        >>> ids = keras.Input((None,), dtype="int32")
        >>> x = keras.layers.Embedding(9, 8)(ids)
        >>> x = ka.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
        >>> generator = ka.Generator(keras.Model(ids, keras.layers.Dense(9)(x)), None, pad_id=None)
        >>> prompt_cache = ka.PromptCache(max_length=64)
        >>> _ = generator([[1, 5, 3]], 1, prompt_cache=prompt_cache)
        >>> _ = generator([[1, 5, 3, 4, 4]], 1, prompt_cache=prompt_cache)
        >>> prompt_cache.reused
        3
    """

    def __init__(self, max_length: int) -> None:
        self.max_length = checks.integer("max_length", max_length)
        self.reused = 0
        self._contents: Contents | None = None
        self._user: Any = None  # the call that may change the contents
