"""Attention in linear memory, from stock TensorFlow operations."""
