"""Maps of attention that is written by hand, on the backend that `KERAS_BACKEND` names."""

import sys

import keras

from tests.inspection import by_hand

assert keras.backend.backend() == sys.argv[1]
for way in by_hand.WAYS.values():
    by_hand.check_maps_and_effects(way)
for use in by_hand.NO_ATTENTION.values():
    by_hand.check_no_map(use)
