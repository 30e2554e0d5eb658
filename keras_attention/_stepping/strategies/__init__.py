"""The ways in which one call of a layer can be computed a position at a time."""
