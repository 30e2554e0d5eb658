"""Strings to ids and back, in one way for a `Tokenizer` and for a `TextVectorization`."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.modes import require, tf
from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._text.tokenizer import Tokenizer, with_a_column
from keras_attention._text.tokens import Token, characters, piece_of, readable
from keras_attention._text.vocabulary import (
    END_ID,
    ESCAPES,
    PAD_ID,
    START_ID,
    UNKNOWN_ID,
    unescaped,
)

OUTSIDE = (
    "The model wrote an id that the tokenizer lacks. Give the tokenizer that it was trained with."
)


class Codec:
    """The adapter for a `Tokenizer`.

    A text is the `pieces` of its ids, one after another, up to the first end token. It drops its
    first `space` after a prompt that matches `needs_no_space`. A translation's prompt is "".
    `stream` does that in Python, and `write` in a graph.
    """

    pad_id = PAD_ID
    start_id: int | None = START_ID
    end_id: int | None = END_ID
    width: int | None = None  # of the ids that `read` gives
    space, needs_no_space = " ", ""

    def __init__(self, layer: Any) -> None:
        self.layer, self.names = layer, [*map(str, layer.get_vocabulary())]
        self.pieces = [self.piece(i, name) for i, name in enumerate(self.names)]

    def piece(self, number: int, name: str) -> bytes:
        return piece_of(name) if number > END_ID else b""

    def id_of(self, name: str, word: Any) -> Any:
        """The id of a word, for the argument `name`. Whatever is no string stays as it is."""
        if not isinstance(word, str):
            return word
        ids = {x: i for i, x in [*enumerate(map(str.encode, self.names)), *enumerate(self.pieces)]}
        # A word follows a space, and a punctuation mark follows a word.
        spellings = [self.space + word, word] if word[:1].isalnum() else [word, self.space + word]
        for spelling in map(str.encode, spellings):
            if word and spelling in ids:
                return ids[spelling]
        rule = (
            "be an id, or one token of the vocabulary. Note that a `TextVectorization` drops "
            "capitals and punctuation, unless it has `standardize=None`"
        )
        checks.refuse(name, rule, word)

    def encode(self, strings: Sequence[str]) -> np.ndarray:
        """What `read` gives, for Python's strings."""
        return to_numpy(self.read(tf.constant(strings, tf.string)))

    def read(self, strings: Tensor) -> Tensor:
        """int32 ids of at least one column, padded on the right, with no start or end token."""
        return self.layer.call(strings)

    def count(self, strings: Tensor) -> Tensor:
        return self.layer.tokenize(strings).row_lengths()

    def fewest_tokens(self, strings: Tensor) -> Tensor:
        """A lower bound on each string's number of tokens, found without tokenizing."""
        return tf.strings.length(strings) // max(map(len, self.pieces))

    def tokens(self, ids: Tensor) -> list[str]:
        """A label for each id of one text."""
        return [*map(readable, self.layer.tokens(ids))]

    def stream(self, ids: Iterable[Any], ends: Collection[int], prompt: str = "") -> Iterator[str]:
        """Yields the text of these ids in whole characters, and reads no id before it must."""
        inside = itertools.takewhile(lambda x: x != self.end_id and x not in ends, map(int, ids))
        pieces = filter(None, (self.pieces[self.known(x)] for x in inside))
        first = next(pieces, b"")
        if re.fullmatch(self.needs_no_space, prompt, re.ASCII):
            first = first.removeprefix(self.space.encode())
        yield from filter(None, characters(itertools.chain([first], pieces)))

    def decode(self, ids: Tensor, ends: Collection[int], prompt: str = "") -> str:
        return "".join(self.stream(to_numpy(ids), ends, prompt))

    def write(self, ids: Tensor, lengths: Tensor, ends: Collection[int], prompts: Tensor) -> Tensor:
        """The text of each row's first `lengths` ids."""
        ids, stops = tf.cast(ids, tf.int32), tf.constant([*{*ends, self.end_id} - {None}], tf.int32)
        ended = tf.cumsum(tf.math.count_nonzero(ids[..., None] == stops, axis=2), axis=1) > 0
        ids = tf.where(tf.sequence_mask(lengths, tf.shape(ids)[1]) & ~ended, ids, self.pad_id)
        texts = tf.strings.reduce_join(tf.gather(self.pieces, self.known(ids)), axis=1)
        texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")  # which mends broken bytes
        drops = tf.strings.regex_full_match(prompts, self.needs_no_space)
        bare = tf.strings.regex_replace(texts, f"^{self.space}", "", replace_global=False)
        return unescaped(tf.where(drops, bare, texts))

    def known(self, ids: Tensor) -> Tensor:
        """`ids` is an integer or a tensor."""
        is_known = (ids >= 0) & (ids < len(self.pieces))
        return require(is_known if isinstance(ids, int) else tf.reduce_all(is_known), OUTSIDE, ids)


class Words(Codec):
    """The adapter for a `TextVectorization`, whose tokens may also be characters."""

    start_id = end_id = None
    needs_no_space = r"(?s)(.*\s)?"

    def __init__(self, layer: Any, width: int | None) -> None:
        self.layer, self.width = layer, width
        # The layer is asked whether it splits a word, because its `split` may be any function.
        one, two = np.count_nonzero(self.encode(["a", "aa"]), axis=1)
        self.space = "" if two > one else " "
        super().__init__(layer)

    def piece(self, number: int, name: str) -> bytes:
        return (self.space + name.replace(*ESCAPES[0])).encode() if number != PAD_ID else b""

    def read(self, strings: Tensor) -> Tensor:
        ids = self.layer(strings)
        ids = tf.cast(ids.to_tensor() if isinstance(ids, tf.RaggedTensor) else ids, tf.int32)
        return ids if self.width else with_a_column(ids)

    def count(self, strings: Tensor) -> Tensor:
        return tf.math.count_nonzero(self.read(strings), axis=1)

    def fewest_tokens(self, strings: Tensor) -> Tensor:
        return tf.zeros_like(strings, tf.int32)  # a word may have any length

    def tokens(self, ids: Tensor) -> list[str]:
        names = [self.names[self.known(int(x))] for x in to_numpy(ids)]
        return [x if self.space or not x else readable(Token.of(x, x)) for x in names]

    def known(self, ids: Tensor) -> Tensor:
        """A model may have more ids than the layer has words. Those are unknown words."""
        if isinstance(ids, int):
            return super().known(ids if ids < len(self.pieces) else UNKNOWN_ID)
        return super().known(tf.where(ids < len(self.pieces), ids, UNKNOWN_ID))


def codec_of(name: str, layer: Any, reads_prompts: bool = False) -> Codec:
    """The adapter for the argument `name`. One that `reads_prompts` cuts no string short."""
    if isinstance(layer, Tokenizer):
        return Codec(layer)
    if not isinstance(layer, keras.layers.TextVectorization):
        rule = "be a `keras_attention.text.Tokenizer` or a `keras.layers.TextVectorization`"
        checks.refuse(name, rule, layer)
    config = layer.get_config()
    if config["output_mode"] != "int" or config["ngrams"]:
        rule = 'give one id for each token: `output_mode="int"`, and no `ngrams`'
        checks.refuse(name, rule, layer)
    if len(words := layer.get_vocabulary()) <= UNKNOWN_ID + 1:
        checks.refuse(name, "have a vocabulary: call its `adapt` first", layer)
    if reads_prompts and config["output_sequence_length"]:
        kept = {key: config[key] for key in ("standardize", "split", "encoding")}
        return codec_of(name, keras.layers.TextVectorization(vocabulary=words, **kept))
    return Words(layer, config["output_sequence_length"])
