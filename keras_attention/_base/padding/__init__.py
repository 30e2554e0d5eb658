"""Finds the padding masks that Keras drops, as after `x + y` or a recurrent layer."""
