"""What changes without each head."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import projections
from keras_attention._backend.tensors import dtype_of, to_floats
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call
from keras_attention._inspection.listening import Choice, Listening
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN


def head_effects(
    model: Any, inputs: Any, measure: Callable[[Any], Any], *, layers: Choice = None
) -> dict[str, np.ndarray]:
    """For each head, `measure(outputs)` without it, less `measure(outputs)` with it.

    A head is taken out by zeroing its mix, before the output projection. The model runs once for
    each head, and is left as it was. Layers that have no heads are left out.

    Args:
        model: As in `attention_maps`, with multi-head layers of this package or of Keras.
        inputs: As in `attention_maps`.
        measure: From the model's outputs to a number, such as a loss or one class's logit.
        layers: As in `attention_maps`.

    Returns:
        (heads,) for each key that `attention_maps` would give. If `measure` gives an array, its
        axes follow.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> model = keras.Model(x, ka.MultiHeadAttention(4, 2, name="self")(x, x))
        >>> ka.inspection.head_effects(model, np.ones((1, 3, 8)), keras.ops.sum)["self"].shape
        (4,)
    """
    if not callable(measure):
        checks.refuse("measure", "be a function from the model's outputs to a number", measure)
    listening, heads = Listening(model, inputs, layers), {}

    def measured(without: tuple[str, int] | None) -> np.ndarray:
        # The key of the call that each output projection serves, and whether it does so only once.
        serving: dict[Any, tuple[str, bool]] = {}

        def note(key: str, call: Call) -> Any:
            has_steps = isinstance(call.layer, AttentionRNN)
            dense = projections(call.layer.attention if has_steps else call.layer).get("output")
            serving[dense] = key, not has_steps
            result = call.run()
            if has_steps:
                del serving[dense]
            return result

        def project(call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if layer not in serving:
                return call(layer, *args, **kwargs)
            (key, once), (mix, *rest) = serving[layer], args
            if once:
                del serving[layer]
            heads[key] = mix.shape[-2]
            if without is not None and without[0] == key:
                mix *= ops.cast(np.arange(heads[key])[:, None] != without[1], dtype_of(mix))
            return call(layer, mix, *rest, **kwargs)

        with intercepting(keras.layers.Layer, "__call__", project):
            outputs = listening.run(note)
        return to_floats(measure(outputs))

    whole = measured(None)
    if not heads:
        checks.refuse("model", "call a multi-head attention layer, among those picked", model)
    return {
        key: np.array([measured((key, head)) - whole for head in range(count)])
        for key, count in heads.items()
    }
