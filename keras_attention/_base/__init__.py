"""`AttentionBase` and its parts: the prepared memory, the cache, biases and projections."""
