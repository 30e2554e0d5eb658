"""Advances a `SeedGenerator` that threads share, such as those of a server."""

import threading
from typing import Any

from keras_attention._backend.keras_private import in_stateless_scope
from keras_attention._backend.modes import is_for_xla, on_tensorflow, tf
from keras_attention._backend.tensors import Tensor

LOCK = threading.Lock()


def thread_safe_next(generator: Any) -> Tensor:
    """Like `generator.next()`, but two threads never get the same state.

    Keras reads the state and then assigns it, which is a race. In Python a lock prevents that, and
    XLA locks the variable itself. A plain graph has no lock that LiteRT can convert, so it detects
    the race: `assign_add` is atomic, and if the counter has risen by more than 1 between the two
    reads, another call has overlapped this one. This call then takes a random state instead.
    """
    with LOCK:
        if not on_tensorflow() or is_for_xla() or in_stateless_scope():
            return generator.next()
        variable = generator.state.value
        before = variable.read_value()
        variable.assign_add([0, 1])
        had_no_race = tf.equal(variable.read_value()[1], before[1] + 1)
    # The seed differs for each graph, and leaves the user's own series of random numbers alone.
    noise = tf.random.uniform((2,), seed=id(tf.compat.v1.get_default_graph()))
    return tf.where(had_no_race, before, tf.cast(noise * 2**24, before.dtype))
