"""Exports a SavedModel from strings to strings."""

import os
from collections.abc import Callable
from typing import Any

import keras

from keras_attention._arguments import checks
from keras_attention._backend import files
from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor
from keras_attention._search.exporting import exporting
from keras_attention._text.codecs import codec_of
from keras_attention._text.serving import (
    MAX_BATCH_SIZE,
    MAX_LENGTH,
    TOKENS_PER_BATCH,
    Sizes,
    answer,
)


def export_generator(
    path: str | os.PathLike[str],
    model: Any,
    tokenizer: Any,
    generate: Callable[[Tensor], Any],
    *,
    target_tokenizer: Any = None,
    continues: bool | None = None,
    max_length: int = MAX_LENGTH,
    tokens_per_batch: int = TOKENS_PER_BATCH,
    max_batch_size: int = MAX_BATCH_SIZE,
) -> None:
    """Saves a SavedModel from text to text, with the tokenizer and the search inside its graph.

    The `serving_default` signature takes `text`, a batch of strings. It returns the generated
    `text` and its `score` for each string, in the same order. To load the SavedModel, you need
    TensorFlow and `import tensorflow_text`, but not this package.

    Args:
        path: The folder to write.
        model: The Keras model whose weights `generate` uses, or a list of such models.
        tokenizer: The `Tokenizer` or `keras.layers.TextVectorization` that encodes the input.
        generate: A function from the ids that `tokenizer` gives to a `SearchResult`, such as a
            `Generator` returns. If the result has several beams, the best one is used. The function
            is traced without AutoGraph.
        target_tokenizer: The tokenizer that decodes the output. The default is `tokenizer`.
        continues: Whether the output continues the input. If so, it keeps its first space, so that
            input + output reads right. By default this is true for a language model: one whose only
            input is a sequence of tokens, given without a `target_tokenizer`.
        max_length: The most tokens that an input string may have. A longer string makes the call
            fail before any text is generated.
        tokens_per_batch: The approximate number of input tokens that `generate` gets at once. The
            SavedModel sorts its strings by length and splits them into batches of this size. That
            bounds the memory, and keeps a long string from slowing down short ones. With more than
            4 beams, the batches shrink in proportion.
        max_batch_size: The most strings that one call may have. More make the call fail before any
            text is generated.

    Examples:
        >>> tokenizer = ka.text.Tokenizer.learn(["echo"], 300)
        >>> def echo(ids):
        ...     lengths = keras.ops.count_nonzero(ids, axis=1)
        ...     return ka.SearchResult(ids, lengths, keras.ops.zeros_like(lengths, "float32"))
        >>> ka.text.export_generator("echo", [], tokenizer, echo)
        >>> serve = tf.saved_model.load("echo").signatures["serving_default"]
        >>> serve(text=tf.constant(["hello"]))["text"].numpy().tolist()
        [b'hello']
    """
    given = Sizes(max_length, tokens_per_batch, max_batch_size)
    sizes = Sizes(*map(checks.integer, Sizes._fields, given))
    reader = codec_of("tokenizer", tokenizer)
    writer = reader if target_tokenizer is None else codec_of("target_tokenizer", target_tokenizer)
    if continues is None:
        continues = writer.layer is reader.layer and is_language_model(model)
    continues = checks.flag("continues", continues)

    def serve(text: Tensor) -> dict[str, Tensor]:
        return answer(text, generate, reader, writer, continues, sizes)

    with exporting(takes_strings=True) as export:
        signatures = {
            "serving_default": files.traced(serve, [tf.TensorSpec((None,), tf.string, "text")])
        }
    layers = [*tf.nest.flatten(model), reader.layer, writer.layer]
    files.save_served(path, signatures, layers, export.seed_generators)


def is_language_model(model: Any) -> bool:
    """Whether it is a model whose only input, apart from masks, is a sequence of tokens."""
    if not isinstance(model, keras.Model):
        return False
    if inputs := getattr(model, "inputs", None):
        return [len(x.shape) for x in inputs if "mask" not in x.name] == [2]
    shape = (model.get_build_config() or {}).get("input_shape") or ()  # of a subclassed model
    return len(shape) == 2 and all(isinstance(size, int | None) for size in shape)
