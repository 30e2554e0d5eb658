"""Advances a `SeedGenerator` that threads share, such as those of a server."""

import threading
from typing import Any

from keras_attention._backend.keras_private import in_stateless_scope
from keras_attention._backend.modes import is_for_xla, on_tensorflow, tf
from keras_attention._backend.tensors import Tensor

LOCK = threading.Lock()


def next_state_alone(generator: Any) -> Tensor:
    """`generator.next()`, which reads and then assigns, so that two threads could get one state.

    XLA locks the state while it runs. A plain graph has no lock that LiteRT can convert, but its
    `assign_add` is atomic. If the count has risen by just 1 around that, no other call has this
    state. Otherwise calls have met, in no fixed order, and a random number tells them apart.
    """
    with LOCK:
        if not on_tensorflow() or is_for_xla() or in_stateless_scope():
            return generator.next()
        variable = generator.state.value
        before = variable.read_value()
        variable.assign_add([0, 1])
        is_alone = tf.equal(variable.read_value()[1], before[1] + 1)
    # With a seed of its own, each graph draws other numbers, and takes none from the user's series.
    noise = tf.random.uniform((2,), seed=id(tf.compat.v1.get_default_graph()))
    return tf.where(is_alone, before, tf.cast(noise * 2**24, before.dtype))
