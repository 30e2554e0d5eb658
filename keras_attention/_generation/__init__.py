"""`Stepper`, a step that is derived from a model, and `Generator`, which searches over it."""
