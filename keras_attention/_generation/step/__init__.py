"""A step, derived from a model that was written for whole sequences.

The model's own code runs on the new positions, while a listener stands in for each call of a layer
in it (`sites`). A `trial` on random tokens shows what each tensor's axes mean (`roles`). A `proof`
then finds the calls that need earlier positions too, and those get one of the `strategies`: a
cache, a state or a buffer. Together they are the `plan`, which the `derived` step follows.
"""
