"""Maps over words, from maps over subwords."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._inspection.labelled import LabelledWeights, carried, labelled
from keras_attention._inspection.lineage import MAP_INFO
from keras_attention._text.tokens import words_of


def by_word(maps: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Joins the subwords or the characters of labelled maps into words.

    A word's weight as a key is the sum of its tokens' weights. Its row as a query is the mean of
    its tokens' rows. So a row that summed to 1 still does. Spaces separate the words. Scripts that
    are written without spaces, such as Chinese, keep their tokens.

    Args:
        maps: Maps that carry their tokens, as a `Generator` with a tokenizer returns them.

    Returns:
        The maps under the same names, which now carry words. An example with fewer words than
            another is filled up with zeros. An axis that has no tokens stays as it is.

    Examples:
        >>> tokenizer = ka.text.Tokenizer.learn(["a cat"], 300)
        >>> strings = keras.Input((), dtype="string")
        >>> x = keras.layers.Embedding(300, 8)(tokenizer(strings))
        >>> model = keras.Model(strings, ka.AttentionPooling(name="pool")(x))
        >>> maps = ka.inspection.attention_maps(model, ["a dog"])
        >>> ka.inspection.by_word(maps)["pool"][0].key_tokens
        ['a', 'dog']
    """
    if not isinstance(maps, Mapping) or not any(
        isinstance(x, LabelledWeights) for x in maps.values()
    ):
        rule = (
            "be a dict of maps that carry their tokens. Get them from a `Generator` with a "
            "`tokenizer`, or from `attention_maps` of a model that takes strings"
        )
        checks.refuse("maps", rule, [*maps] if isinstance(maps, Mapping) else type(maps))
    return {name: joined(x) if isinstance(x, LabelledWeights) else x for name, x in maps.items()}


def joined(weights: np.ndarray) -> np.ndarray:
    keys, queries = zip(*map(carried, weights), strict=True)
    result, key_words, query_words = np.asarray(weights), None, None
    if None not in keys:
        key_words, members = membership(keys)
        result = np.einsum("b...k,bkw->b...w", result, members)
    if None not in queries:
        query_words, members = membership(queries)
        shares = members / np.maximum(members.sum(axis=1, keepdims=True), 1)
        result = np.einsum("b...qk,bqw->b...wk", result, shares)
    return labelled(result, MAP_INFO.get(weights), key_words, query_words)


def membership(rows: Any) -> tuple[list[list[str]], np.ndarray]:
    """Each example's words, and (batch, tokens, words), which is 1 where a token is in a word."""
    words, numbers = zip(*map(words_of, rows), strict=True)
    most = max(map(len, words))
    padded = [[*x, *[""] * (most - len(x))] for x in words]
    return padded, np.eye(most, dtype="float32")[np.array(numbers)]
