"""A search's `step`, derived from a model that was written for whole sequences.

The model's own code runs on one position, while a listener stands in for each call of a layer in
it (`sites`). Trials on random tokens show what each tensor's axes mean (`roles`), and which calls
need more than that one position (`trial`). Those get a cache, a state or a buffer (`strategies`).
"""
