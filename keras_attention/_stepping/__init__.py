"""A step, derived from a model that was written for whole sequences.

The model's own code runs on the new positions, while a listener stands in for each call of a layer
in it (`sites`). `planning` records the model once. That shows what each tensor's axes mean
(`roles`), and which operations mix positions (`dataflow`). Each call that needs earlier positions
gets one of the `strategies`: a cache, a state or a buffer. Together they are the `plan`. A short
`trial` confirms it, and a `long_trial` looks at what depends on the length. `step` then follows it.
"""
