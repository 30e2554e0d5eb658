"""Adapters that let an export encode and decode with a `Tokenizer` or a `TextVectorization`."""

from typing import Any

import keras

from keras_attention._arguments import checks
from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor
from keras_attention._search.common import among
from keras_attention._text.tokenizer import Tokenizer, with_a_column


class Codec:
    """The adapter for a `Tokenizer`."""

    width: int | None = None

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def read(self, strings: Tensor) -> Tensor:
        return self.layer.call(strings)

    def count(self, strings: Tensor) -> Tensor:
        return self.layer.tokenize(strings).row_lengths()

    def fewest_tokens(self, strings: Tensor) -> Tensor:
        """A lower bound on each string's number of tokens, found without tokenizing."""
        longest_piece = max(len(piece.encode()) for piece in self.layer.get_vocabulary())
        return tf.strings.length(strings) // longest_piece

    def write(self, ids: Tensor, lengths: Tensor, ends: set[int]) -> Tensor:
        """Each row's text, without its end token and what fills it up."""
        is_text = tf.sequence_mask(lengths, tf.shape(ids)[1]) & ~among(ids, {0, *ends})
        return self.join(tf.ragged.boolean_mask(ids, is_text))

    def join(self, ids: Tensor) -> Tensor:
        return self.layer.detokenize(ids)


class Words(Codec):
    """The adapter for a `TextVectorization`, whose padding id is 0."""

    def __init__(self, layer: Any, config: dict[str, Any]) -> None:
        super().__init__(layer)
        self.width, self.vocabulary = config["output_sequence_length"], layer.get_vocabulary()
        self.separator = "" if config["split"] == "character" else " "

    def read(self, strings: Tensor) -> Tensor:
        ids = self.layer(strings)
        ids = tf.cast(ids.to_tensor() if isinstance(ids, tf.RaggedTensor) else ids, tf.int32)
        return ids if self.width else with_a_column(ids)

    def count(self, strings: Tensor) -> Tensor:
        return tf.math.count_nonzero(self.read(strings), axis=1)

    def fewest_tokens(self, strings: Tensor) -> Tensor:
        return tf.zeros_like(strings, tf.int32)  # a word may have any length

    def join(self, ids: Tensor) -> Tensor:
        # A model may have more ids than the layer has words. Those are unknown, as id 1 is.
        words = tf.gather(self.vocabulary, tf.where(ids < len(self.vocabulary), ids, 1))
        return tf.strings.reduce_join(words, axis=1, separator=self.separator)


def codec_of(name: str, layer: Any) -> Codec:
    if isinstance(layer, Tokenizer):
        return Codec(layer)
    if not isinstance(layer, keras.layers.TextVectorization):
        rule = "be a `keras_attention.text.Tokenizer` or a `keras.layers.TextVectorization`"
        checks.refuse(name, rule, layer)
    config = layer.get_config()
    if config["output_mode"] != "int" or config["ngrams"]:
        rule = 'give one id for each token: `output_mode="int"`, and no `ngrams`'
        checks.refuse(name, rule, layer)
    return Words(layer, config)
