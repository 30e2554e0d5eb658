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
from keras_attention._backend.modes import on_tensorflow, require, tf
from keras_attention._backend.tensors import Shape, Tensor, sizes_differ, to_numpy
from keras_attention._base.layer import register
from keras_attention._text import vocabulary
from keras_attention._text.tokens import Token, characters, piece_of
from keras_attention._text.vocabulary import END_ID, ESCAPES, PAD_ID, START_ID, unescaped


@register
class Tokenizer(keras.layers.Layer):
    """A layer that turns strings into subword ids, and back. Create one with `Tokenizer.learn`.

    It uses SentencePiece, and runs inside a TensorFlow graph. The vocabulary is saved with any
    model that contains the layer. The id 0 is padding.

    A character that is not in the vocabulary is encoded as its bytes, so `detokenize` restores any
    text exactly.

    Args:
        model: A serialized SentencePiece model, as the bytes that `save` writes.
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

    Attributes:
        start_id: The id of the token that starts a text.
        end_id: The id of the token that ends a text.
        vocabulary_size: The number of ids, including the special tokens.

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
        """Learns a subword vocabulary from text, by byte-pair encoding.

        Args:
            sentences: The text to learn from: an iterable, an array, a tensor or a
                `tf.data.Dataset` of strings.
            vocabulary_size: The number of tokens to learn. The result has fewer if the text is too
                short. 260 of the tokens are reserved: 4 special tokens and the 256 bytes. Every
                character gets a token if there is room, and otherwise the rarest are encoded as
                bytes.
            **kwargs: Standard layer arguments, such as `name` and `dtype`.

        Returns:
            A new `Tokenizer`.
        """
        return cls(vocabulary.learn(sentences, vocabulary_size), **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary as a SentencePiece model file.

        Args:
            path: The file to write.
        """
        write_file(path, self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **kwargs: Any) -> "Tokenizer":
        """Loads a tokenizer from a file that `save` wrote.

        Args:
            path: The file to read.
            **kwargs: Standard layer arguments, such as `name` and `dtype`.

        Returns:
            A new `Tokenizer`.
        """
        try:
            return cls(Path(path).read_bytes(), **kwargs)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def get_vocabulary(self) -> list[str]:
        """Returns every token as a string, in the order of the ids."""
        with tf.init_scope():
            return self._names(np.arange(self.vocabulary_size))

    def _names(self, ids: Tensor) -> list[str]:
        return [x.decode() for x in self._sentencepiece.id_to_string(as_ids(ids)).numpy()]

    def __call__(self, strings: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(strings, list) and not (args or kwargs):  # which `tokenize` does faster
            return self.call(strings)
        if not isinstance(strings, keras.KerasTensor):
            strings = as_strings(strings)
        return super().__call__(strings, *args, **kwargs)

    def call(self, strings: Tensor) -> Tensor:
        """Turns strings into padded ids. It adds no start or end token.

        Args:
            strings: Strings of shape (batch,) or (batch, 1), or a single string.

        Returns:
            The int32 ids, (batch, length), padded with 0 on the right. A single string gives the
                shape (length,).
        """
        return self._padded(self._rows(strings), as_strings(strings))

    def teacher_forcing(self, texts: Any) -> tuple[Tensor, Tensor]:
        """Turns texts into the inputs and the labels that train a decoder or a language model.

        The label at each position is the token that follows the input there. Both are padding at
        the same positions. So if the model masks id 0, Keras's loss and metrics count only real
        tokens. The method also works in a `tf.data` pipeline.

        Args:
            texts: Strings of shape (batch,) or (batch, 1), or a single string.

        Returns:
            `(inputs, labels)`, each of int32 ids, (batch, length). The inputs begin with
                `start_id`, and the labels end with `end_id`.
        """
        ids, texts = self._rows(texts), as_strings(texts)
        column = tf.ones((ids.nrows(), 1), tf.int32)
        inputs, labels = (
            tf.concat([START_ID * column, ids], 1),
            tf.concat([ids, END_ID * column], 1),
        )
        return self._padded(inputs, texts), self._padded(labels, texts)

    def _rows(self, strings: Any) -> Tensor:
        shape = tuple(as_strings(strings).shape)
        self.compute_output_shape(shape)  # which checks it
        if len(shape) == 1:
            return self.tokenize(strings)
        return self.tokenize(tf.squeeze(strings, 1) if shape else tf.reshape(strings, [1]))

    def _padded(self, rows: Tensor, strings: Tensor) -> Tensor:
        shape, ids = (*strings.shape[:1], None), with_a_column(rows.to_tensor(PAD_ID))
        ids = tf.ensure_shape(ids if len(shape) == 2 else ids[0], shape)
        # Under another backend, `tf.data` still wants TensorFlow's tensors.
        stays = on_tensorflow() or not tf.executing_eagerly()
        return ids if stays else keras.ops.array(ids.numpy())

    def tokenize(self, strings: Any) -> Tensor:
        """Turns strings into ids without padding. It adds no start or end token.

        Args:
            strings: Strings of shape (batch,).

        Returns:
            A `tf.RaggedTensor` of ids, with one row for each string.
        """
        texts = as_strings(strings)
        for plain, escaped in ESCAPES:
            texts = tf.strings.regex_replace(texts, plain, escaped)
        # A tensor must stay in TensorFlow's operations, which `attention_maps` follows.
        if isinstance(strings, list) and tf.executing_eagerly() and texts.shape.rank == 1:
            return vocabulary.encode_on_all_cores(self._model, texts)
        return self._sentencepiece.tokenize(texts)

    def detokenize(self, ids: Tensor) -> Tensor:
        """Turns ids back into strings. Each string stops before its first end token.

        Args:
            ids: Dense or ragged ids, (..., length). Padding and start tokens are skipped.

        Returns:
            A tensor of strings, with the shape of `ids` without the last axis.
        """
        ids = as_ids(ids)
        shape = tf.shape(ids)
        rows = tf.reshape(ids, (tf.reduce_prod(shape[:-1]), shape[-1]))
        ended = tf.cumsum(tf.cast(rows == END_ID, tf.int32), axis=1) > 0
        kept = tf.ragged.boolean_mask(rows, ~ended & (rows > END_ID))
        return tf.reshape(unescaped(self._sentencepiece.detokenize(kept)), shape[:-1])

    def tokens(self, ids: Tensor) -> list[str]:
        """Looks up the token of each id, for example to label a plot.

        Args:
            ids: The ids of one text, (length,).

        Returns:
            A list of strings. A token that starts a word begins with ▁. The functions of
                `ka.plotting` show these tokens as plain text, without that sign.
        """
        ids = to_numpy(ids)
        names = self._names(ids)
        texts = characters(map(piece_of, names))
        return [
            Token.of(name, text) if x > END_ID else name
            for x, name, text in zip(ids, names, texts, strict=False)
        ]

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


def with_a_column(ids: Tensor) -> Tensor:
    """A batch of empty strings gets one column of padding, as recurrent layers fail on none."""
    return tf.pad(ids, [[0, 0], [0, tf.maximum(0, 1 - tf.shape(ids)[1])]])


def as_ids(ids: Any) -> Tensor:
    ids = ids.to_tensor(PAD_ID) if isinstance(ids, tf.RaggedTensor) else tf.convert_to_tensor(ids)
    message = "`ids` must hold whole numbers that fit int32."
    # Not by `keras.ops`: another backend cannot read a `tf.data` graph's tensors.
    whole = tf.cast(ids, tf.int32)
    return require(tf.reduce_all(tf.cast(whole, ids.dtype) == ids), message, then=whole)


def as_strings(strings: Any) -> Tensor:
    if isinstance(strings, tf.RaggedTensor):
        strings = strings.to_tensor()
    return tf.convert_to_tensor(strings, tf.string)
