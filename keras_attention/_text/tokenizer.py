"""A SentencePiece tokenizer that runs inside the graph and loses no character."""

import base64
import io
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_attention._core import checks
from keras_attention._core.tensors import Tensor
from keras_attention._extras import import_extra
from keras_attention._layers.layer import register

PAD_ID, UNKNOWN_ID, START_ID, END_ID = range(4)
RESERVED = 4 + 256  # those, and one piece for each byte

# SentencePiece would read U+2581, its sign for a space, back as a space, and would drop a leading
# space. Both are escaped with a noncharacter, itself escaped first. Saved ids depend on this.
ESCAPES = (("\ufdd0", "\ufdd00"), ("\u2581", "\ufdd01"), ("^ ", "\ufdd02"))


@register
class Tokenizer(keras.layers.Layer):
    """Strings to subword ids and back. Make one with `learn`.

    The layer holds its vocabulary, and saves it with any model that it is part of. Id 0 pads. A
    character outside the vocabulary is spelled in bytes, so `detokenize` gives back any text.

    Args:
        model: A serialized SentencePiece model, as `learn` makes and `save` writes.

    Example:
        >>> tokenizer = ka.text.Tokenizer.learn(["the cat sleeps", "the cats sleep"], 300)
        >>> ids = tokenizer(["the café sleeps", "cats"])
        >>> [text.decode() for text in tokenizer.detokenize(ids).numpy()]
        ['the café sleeps', 'cats']
    """

    start_id = START_ID
    end_id = END_ID

    def __init__(self, model: bytes, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(model, bytes):
            rule = "be a serialized SentencePiece model; make one with `Tokenizer.learn`"
            checks.refuse("model", rule, type(model))
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self._model = model
        tensorflow_text = import_extra("tensorflow_text", "text")
        try:
            with tf.init_scope():
                self._sentencepiece = tensorflow_text.SentencepieceTokenizer(model)
                self.vocabulary_size = int(self._sentencepiece.vocab_size())
                special = self._sentencepiece.id_to_string(tf.range(4)).numpy().tolist()
        except tf.errors.OpError as error:
            raise ValueError(
                f"`model` is not a whole SentencePiece model: {error.message}"
            ) from None
        if special != [b"<pad>", b"<unk>", b"<s>", b"</s>"]:
            checks.refuse(
                "model", "begin with <pad>, <unk>, <s> and </s>, as from `learn`", special
            )
        self.built = True

    @classmethod
    def learn(cls, sentences: Iterable[str], vocabulary_size: int, **kwargs: Any) -> "Tokenizer":
        """Learns `vocabulary_size` pieces by byte-pair encoding, or fewer if the text runs out.

        260 of them are reserved, and each character in `sentences` gets one if there is room;
        otherwise the rarest are spelled in bytes. `kwargs` go to the layer.
        """
        sentencepiece = import_extra("sentencepiece", "text")
        vocabulary_size = checks.integer("vocabulary_size", vocabulary_size, RESERVED + 2)
        if isinstance(sentences, str | bytes):
            checks.refuse("sentences", "be an iterable of strings, not one string", sentences[:40])
        lines = [line.decode() if isinstance(line, bytes) else line for line in sentences]
        if not any(line.strip() for line in lines):
            checks.refuse("sentences", "hold some text", lines[:3])
        lines, model = [escape(line) for line in lines], io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(without_rare_characters(lines, vocabulary_size - RESERVED - 1)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocabulary_size,
            hard_vocab_limit=False,
            # The defaults of these four change or drop characters.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            byte_fallback=True,
            character_coverage=1.0,
            max_sentence_length=2**30,
            pad_id=PAD_ID,
            unk_id=UNKNOWN_ID,
            bos_id=START_ID,
            eos_id=END_ID,
            minloglevel=2,
        )
        return cls(model.getvalue(), **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary, as a SentencePiece model file."""
        Path(path).write_bytes(self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **kwargs: Any) -> "Tokenizer":
        """Reads a file that `save` wrote."""
        return cls(Path(path).read_bytes(), **kwargs)

    def __call__(self, strings: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(strings, keras.KerasTensor):
            strings = tf.convert_to_tensor(strings, tf.string)
        return super().__call__(strings, *args, **kwargs)

    def call(self, strings: Tensor) -> Tensor:
        """(batch,) strings to int32 (batch, length), padded with 0, with no start or end token."""
        if strings.shape.rank == 0:
            return self.call(strings[None])[0]
        if strings.shape.rank != 1:
            checks.refuse_shape("strings", "be one string or have shape (batch,)", strings.shape)
        ids = self.tokenize(strings).to_tensor(PAD_ID)
        # A batch of empty strings gets one column of padding: recurrent layers fail on none.
        return tf.pad(ids, [[0, 0], [0, tf.maximum(0, 1 - tf.shape(ids)[1])]])

    def tokenize(self, strings: Any) -> Tensor:
        """(batch,) strings to ragged ids: as a call, but without padding."""
        strings = tf.convert_to_tensor(strings, tf.string)
        for plain, escaped in ESCAPES:
            strings = tf.strings.regex_replace(strings, plain, escaped)
        return self._sentencepiece.tokenize(strings)

    def detokenize(self, ids: Tensor) -> Tensor:
        """(..., length) ids to (...) strings. Each stops at its first end token."""
        ids = ids.to_tensor(PAD_ID) if isinstance(ids, tf.RaggedTensor) else ids
        ids = tf.cast(tf.convert_to_tensor(ids), tf.int32)
        shape = tf.shape(ids)
        rows = tf.reshape(ids, (tf.reduce_prod(shape[:-1]), shape[-1]))
        ended = tf.cumsum(tf.cast(rows == END_ID, tf.int32), axis=1) > 0
        strings = self._sentencepiece.detokenize(
            tf.ragged.boolean_mask(rows, ~ended & (rows > END_ID))
        )
        for plain, escaped in reversed(ESCAPES):
            strings = tf.strings.regex_replace(strings, escaped, plain.lstrip("^"))
        return tf.reshape(strings, shape[:-1])

    def tokens(self, ids: Tensor) -> list[str]:
        """The pieces of one row of ids, as labels. A piece that starts a word starts with ▁."""
        pieces = self._sentencepiece.id_to_string(np.asarray(ids, "int32"))
        return [piece.decode() for piece in pieces.numpy()]

    def compute_output_spec(self, strings: Tensor) -> Tensor:
        return keras.KerasTensor((*strings.shape, None), "int32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": base64.b64encode(self._model).decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        return cls(**{**config, "model": base64.b64decode(config["model"])})


def escape(line: str) -> str:
    for plain, escaped in ESCAPES:
        line = re.sub(plain, escaped, line)
    return line


def without_rare_characters(lines: list[str], room: int) -> list[str]:
    """Blanks all but the `room` commonest characters: SentencePiece fails on more than fit."""
    characters = set().union(*lines) - {" "}
    if len(characters) <= room:
        return lines
    counts = Counter(character for line in lines for character in line if character != " ")
    blanks = {ord(character): " " for character, _ in counts.most_common()[room:]}
    return [line.translate(blanks) for line in lines]
