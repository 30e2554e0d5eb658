"""`AttentionBase`, and what it gives every layer: the prepared memory, the cache, biases."""
