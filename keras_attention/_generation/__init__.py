"""`Generator`, which searches over a step that is derived from the model."""
