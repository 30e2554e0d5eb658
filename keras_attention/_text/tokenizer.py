"""A SentencePiece tokenizer that runs inside the graph and loses no character."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.files import write_file
from keras_attention._backend.keras_private import take_inputs_unconverted
from keras_attention._backend.modes import on_tensorflow, tf
from keras_attention._backend.tensors import Shape, Tensor, sizes_differ
from keras_attention._base.layer import register
from keras_attention._text import vocabulary
from keras_attention._text.vocabulary import END_ID, ESCAPES, PAD_ID, START_ID


@register
class Tokenizer(keras.layers.Layer):
    """Strings to subword ids and back. Make one with `learn`.

    The layer holds its vocabulary, and saves it with any model that it is part of. Id 0 pads. A
    character outside the vocabulary is spelled in bytes, so `detokenize` gives back any text.

    Args:
        model: A serialized SentencePiece model, as `learn` makes and `save` writes.

    Attributes:
        start_id: The id of the token that starts a text.
        end_id: The id of the token that ends a text.

    Examples:
        >>> tokenizer = ka.text.Tokenizer.learn(["the cat sleeps", "the cats sleep"], 300)
        >>> ids = tokenizer(["the café sleeps", "cats"])
        >>> [text.decode() for text in tokenizer.detokenize(ids).numpy()]
        ['the café sleeps', 'cats']
    """

    start_id = START_ID
    end_id = END_ID

    def __init__(self, model: bytes, **kwargs: Any) -> None:
        from keras_attention._text import resource  # which needs TensorFlow

        super().__init__(**kwargs)
        take_inputs_unconverted(self)
        self.supports_jit = False  # XLA has no strings, and `compile` asks every layer
        with tf.init_scope():
            self._model, self._sentencepiece = model, resource.load(model)
            self.vocabulary_size = int(self._sentencepiece.vocab_size())
        self.built = True

    @classmethod
    def learn(cls, sentences: Iterable[str], vocabulary_size: int, **kwargs: Any) -> "Tokenizer":
        """Learns `vocabulary_size` pieces by byte-pair encoding, or fewer if the text runs out.

        `sentences` is what `TextVectorization.adapt` takes: an iterable, an array, a tensor or a
        dataset of strings. 260 pieces are reserved, and each character gets one if there is room;
        otherwise the rarest are spelled in bytes. `kwargs` go to the layer.
        """
        return cls(vocabulary.learn(sentences, vocabulary_size), **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary, as a SentencePiece model file."""
        write_file(path, self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **kwargs: Any) -> "Tokenizer":
        """Reads a file that `save` wrote."""
        try:
            return cls(Path(path).read_bytes(), **kwargs)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def get_vocabulary(self) -> list[str]:
        """Every piece, in the order of the ids."""
        with tf.init_scope():
            return self.tokens(np.arange(self.vocabulary_size))

    def __call__(self, strings: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(strings, keras.KerasTensor):
            strings = as_strings(strings)
        return super().__call__(strings, *args, **kwargs)

    def call(self, strings: Tensor) -> Tensor:
        """Strings (batch,) or (batch, 1) to int32 (batch, length), padded with 0.

        It adds no start or end token.
        """
        shape = self.compute_output_shape(tuple(strings.shape))
        rows = tf.squeeze(strings, 1) if strings.shape.rank == 2 else tf.reshape(strings, [-1])
        ids = self.tokenize(rows).to_tensor(PAD_ID)
        # A batch of empty strings gets one column of padding: recurrent layers fail on none.
        ids = tf.pad(ids, [[0, 0], [0, tf.maximum(0, 1 - tf.shape(ids)[1])]])
        ids = tf.ensure_shape(ids if len(shape) == 2 else ids[0], shape)
        # Under another backend, `tf.data` still wants TensorFlow's tensors.
        return (
            ids if on_tensorflow() or not tf.executing_eagerly() else keras.ops.array(ids.numpy())
        )

    def tokenize(self, strings: Any) -> Tensor:
        """(batch,) strings to ragged ids: as a call, but without padding."""
        strings = as_strings(strings)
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

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) > 2 or any(sizes_differ(size, 1) for size in input_shape[1:]):
            rule = "be one string, or have shape (batch,) or (batch, 1)"
            checks.refuse_shape("strings", rule, input_shape)
        return (*input_shape[:1], None)

    def compute_output_spec(self, strings: Tensor) -> Tensor:
        return keras.KerasTensor(self.compute_output_shape(strings.shape), "int32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": base64.b64encode(self._model).decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        return cls(**{**config, "model": base64.b64decode(config["model"])})


def as_strings(strings: Any) -> Tensor:
    if isinstance(strings, tf.RaggedTensor):
        strings = strings.to_tensor()
    return tf.convert_to_tensor(strings, tf.string)
