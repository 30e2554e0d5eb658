"""Weights out of a built model, and their statistics."""
