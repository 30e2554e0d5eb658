"""`PromptCache`: keeps a conversation's cache from one call of a `Generator` to the next."""

from typing import Any, NamedTuple

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor
from keras_attention._stepping.step import Cache


class Source(NamedTuple):
    """Everything that a cache depends on, apart from its tokens."""

    plan: Any
    size: int
    batch: int
    arrays: list[np.ndarray]  # the other inputs, and a digest of the weights

    def equals(self, other: "Source") -> bool:
        return self[:3] == other[:3] and all(map(np.array_equal, self.arrays, other.arrays))


class Contents(NamedTuple):
    source: Source
    cache: Cache
    tokens: Tensor  # (batch, size). The cache covers each row up to that row's position


class PromptCache:
    """Lets a `Generator` continue a conversation without recomputing the earlier turns.

    Pass the whole conversation to every call, together with the same `prompt_cache`. The call finds
    the prefix that its prompt shares with the previous call's prompt and answer. It computes only
    the tokens after that prefix. The result is the same as without a `PromptCache`.

    The whole prompt is recomputed if the model, its weights, the batch size or another input of the
    model has changed. It is also recomputed if you edit earlier turns and the model's state cannot
    be rewound, as a recurrent layer's cannot.

    Args:
        max_length: The number of tokens that the cache holds. It must cover the whole conversation
            and the `max_new_tokens` of the next answer.

    Attributes:
        reused: How many tokens of the last call's prompt came from the cache. For a batch, it is
            the smallest count of any row.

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
