"""Attention as functions, for use inside a layer of your own."""

from keras_attention._layers.functions import dot_product_attention
from keras_attention._layers.linear.function import linear_attention

__all__ = ["dot_product_attention", "linear_attention"]
