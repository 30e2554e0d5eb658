"""The tokenizer and the string-to-string export. Both need TensorFlow itself."""
