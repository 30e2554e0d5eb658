"""Maps of attention that is written by hand, on the backend that `KERAS_BACKEND` names."""

import sys

import keras

from tests.inspection import by_hand

assert keras.backend.backend() == sys.argv[1]
for way in by_hand.WAYS.values():
    by_hand.check_maps_and_effects(way)
for use in by_hand.NO_ATTENTION.values():
    by_hand.check_no_map(use)
for product in by_hand.PRODUCTS.values():
    by_hand.check_equal_sizes(product)
by_hand.check_masking_after_the_softmax()
by_hand.check_sinks()
by_hand.check_sentences()
