"""`MultiHeadAttention`, and the code that makes it compatible with Keras's layer."""
