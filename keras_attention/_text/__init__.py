"""Strings: the tokenizer, and the export from text to text. Using them needs TensorFlow."""
