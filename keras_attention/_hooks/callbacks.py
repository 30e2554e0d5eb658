"""Changes the order in which Keras runs callbacks."""

import inspect
import traceback

import keras


def run_first(callback: keras.callbacks.Callback) -> None:
    """Moves a callback, from one of its own methods, to the front of the list that is calling it.

    Keras gives a callback no reference to that list, so it is taken from the callers' frames. The
    move does not disturb the loop over the list, since the later callbacks keep their places.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            caller.callbacks.sort(key=lambda other: other is not callback)
            return
