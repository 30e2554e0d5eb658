"""`highlight`: a text whose words are tinted by their weights."""

import html
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._plotting.page import Page, filled
from keras_attention._plotting.tokens import Tokens, check_finite, one_map
from keras_attention._text.tokens import words_of


def highlight(tokens: Tokens | None, weights: Any) -> Page:
    """Creates an HTML page of a text, in which each word is tinted by its weight.

    Positive weights are blue, and negative weights are red. Point at a word to see its weight.
    Subwords from `Tokenizer.tokens` are joined into words, and their weights are added.

    Args:
        tokens: The tokens of one example. Give one for every position, or tokens for the unpadded
            positions only. Give None if the weights carry their tokens.
        weights: One weight for each position, (length,), as from `AttentionPooling`.

    Returns:
        A `Page`. A notebook displays it, and `page.save(path)` writes it to a file.

    Examples:
        >>> ka.plotting.highlight(["a", "fine", "film"], [0.1, 0.7, 0.2]).save("review.html")
    """
    if len(shape := to_floats(weights).shape) != 1 or 0 in shape:
        rule = "have shape (length,): pick one example, as `weights[0]`, and one head or their mean"
        checks.refuse_shape("weights", rule, shape)
    shown = one_map(weights, tokens, None, "tokens")
    check_finite("weights", shown.weights)
    if not shown.columns:
        checks.refuse("tokens", "be given, as these weights carry none", tokens)
    words, numbers = words_of(shown.columns)
    sums = np.bincount(numbers, shown.weights.ravel())
    top = np.abs(sums).max() or 1
    marks = [
        f'<span class="{"negative" if x < 0 else "positive"}" style="--tint: {abs(x) / top:.3f}" '
        f'title="{format(x, "#.2g").rstrip(".")}">{html.escape(word or "<pad>")}</span>'
        for word, x in zip(words, sums, strict=True)
    ]
    lines = 1 + sum(len(word) + 2 for word in words) // 70
    return Page(filled("highlight.html", " ".join(marks)), min(60 + 30 * lines, Page.height))
