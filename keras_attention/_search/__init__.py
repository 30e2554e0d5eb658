"""Searches over any decoder that is described by one step function."""
