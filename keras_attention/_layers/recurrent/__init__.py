"""Layers that take their queries in order: the recurrent decoder, and attention with a state."""
