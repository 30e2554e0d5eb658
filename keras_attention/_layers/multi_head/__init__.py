"""`MultiHeadAttention`, its projections, and its likeness to Keras's layer."""
