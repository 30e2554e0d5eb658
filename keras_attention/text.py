"""A subword tokenizer, and export of models from text to text. Both need the `text` extra."""

from keras_attention._text.export import export_generator
from keras_attention._text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "export_generator"]
