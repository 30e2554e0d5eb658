"""A subword tokenizer, and SavedModels that take and give strings. Needs the `text` extra."""

from keras_attention._text.export import export_generator
from keras_attention._text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "export_generator"]
