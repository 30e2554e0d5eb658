"""Reads the attention weights of a built model, and computes statistics of them."""
