"""Strings as the input of a model whose maps are read."""

from typing import Any

import keras
import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.modes import tf
from keras_attention._base.layer import is_declared
from keras_attention._inspection.labelled import Sentence
from keras_attention._text.codecs import codec_of
from keras_attention._text.tokenizer import Tokenizer

TOKENIZERS = (Tokenizer, keras.layers.TextVectorization)


def with_string_tensors(model: Any, inputs: Any) -> Any:
    """Makes a tensor of each batch of strings. Keras would take a list for several inputs."""

    def converted(x: Any) -> Any:
        items = x.flat if isinstance(x, np.ndarray) else x if isinstance(x, list | tuple) else ()
        if not (len(items) and all(isinstance(item, str | bytes) for item in items)):
            return None  # which tells `traverse` to look inside
        if dtypes and "string" not in dtypes:
            rule = "be token ids, as the model takes no strings. Call your tokenizer on them first"
            checks.refuse("inputs", rule, x[:3])
        return tf.constant(x)

    if isinstance(inputs, str):
        checks.refuse("inputs", "be a batch, and not one string", inputs)
    dtypes = [spec.dtype for spec in getattr(model, "inputs", None) or ()]
    return keras.tree.traverse(converted, inputs)


def is_string_tensor(x: Any) -> bool:
    """It goes by the dtype's name, as TensorFlow may be absent under another backend."""
    return getattr(getattr(x, "dtype", None), "name", None) == "string"


def raise_if_untokenized(model: Any, inputs: Any, error: Exception) -> None:
    """Explains the `error` of a subclassed model that was given strings and has no tokenizer.

    Such a model does not declare its inputs' dtypes, so it cannot be refused before it runs.
    """
    has_strings = any(map(is_string_tensor, keras.tree.flatten(inputs)))
    if has_strings and not is_declared(model) and not tokenizers_in(model):
        raise ValueError(
            f"'{model.name}' holds no tokenizer, and failed on strings. If it takes token ids, "
            "call your tokenizer on the strings first."
        ) from error


def tokenizers_in(model: Any) -> list[Any]:
    return [x for x in all_layers(model) if isinstance(x, TOKENIZERS)]


def sentences_of(model: Any, inputs: Any) -> list[Sentence]:
    """The tokens of the input, if that is one batch of strings and the model has one tokenizer."""
    tokenizers = tokenizers_in(model)
    strings, *others = keras.tree.flatten(inputs)
    if others or len(tokenizers) != 1 or not is_string_tensor(strings):
        return []
    try:
        codec = codec_of("tokenizer", tokenizers[0])
    except ValueError:  # its ids are not one for each token
        return []
    rows = [*map(codec.tokens, codec.read(strings))]
    return [Sentence(0, rows, rows)]
