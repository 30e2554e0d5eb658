"""Converts a model from Keras's attention layers to this package's."""
