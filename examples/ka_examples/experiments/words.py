"""A subword translator's weights and probabilities, word by word."""

from typing import Any, NamedTuple

import keras
import numpy as np

import keras_attention as ka
from ka_examples.data.batching import pad
from ka_examples.data.grammar import Aligned


class WordScores(NamedTuple):
    """One sentence, with the reference translation fed to the decoder."""

    weights: np.ndarray  # (French words, English words), at each French word's first token
    effects: np.ndarray  # likewise: the fall in its log-probability without that English word


def word_of_each_token(tokenizer: Any, ids: list[int], words: list[str]) -> np.ndarray:
    """(tokens, words): 1 where a token begins inside a word. Lone spaces go with the next word."""
    sizes = [len(token.replace("▁", "")) for token in tokenizer.tokens(ids)]
    starts, ends = np.cumsum([0, *sizes[:-1]]), np.cumsum([len(word) for word in words])
    return np.eye(len(words))[np.searchsorted(ends, starts, side="right")]


def score_words(model: keras.Model, tokenizer: Any, sentences: list[Aligned]) -> list[WordScores]:
    sources, targets = (
        tokenizer.tokenize(list(side)).to_list()
        for side in zip(*(sentence.pair for sentence in sentences), strict=True)
    )
    previous, labels = pad([[tokenizer.start_id, *ids[:-1]] for ids in targets]), pad(targets)
    weights = ka.inspection.attention_maps(model, (pad(sources), previous))["decoder"]

    # Each sentence whole, then without each of its words in turn.
    versions = [
        (i, " ".join(word for j, word in enumerate(sentence.english) if j != removed))
        for i, sentence in enumerate(sentences)
        for removed in range(-1, len(sentence.english))
    ]
    owners = np.array([i for i, _ in versions])
    ids = tokenizer([english for _, english in versions]).numpy()
    log_probabilities = np.zeros((len(versions), labels.shape[1]))
    for rows in np.array_split(np.arange(len(versions)), -(-len(versions) // 1000)):
        logits = model((ids[rows], previous[owners[rows]]))
        losses = keras.ops.sparse_categorical_crossentropy(labels[owners[rows]], logits, True)
        log_probabilities[rows] = -losses.numpy()

    scored = []
    for i, (sentence, source, target) in enumerate(zip(sentences, sources, targets, strict=True)):
        english = word_of_each_token(tokenizer, source, sentence.english)
        french = word_of_each_token(tokenizer, target, sentence.french)
        first_tokens = french.argmax(axis=0)
        by_word = log_probabilities[owners == i, : len(target)] @ french
        effects = (by_word[0] - by_word[1:]).T
        scored.append(WordScores(weights[i, first_tokens, : len(source)] @ english, effects))
    return scored


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's, in which ties share a rank. It is 0 if either side is all one value."""
    # A rank, less the mean rank, is half of how many more values lie below than above.
    x, y = (np.sign(values[:, None] - values).sum(axis=1) for values in (a, b))
    return float(x @ y / (np.sqrt((x @ x) * (y @ y)) or 1))
