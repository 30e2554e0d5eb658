"""Ablates attention heads one at a time, and measures the effect on the model's outputs."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, dtype_of, to_floats
from keras_attention._base.attention_base import AttentionBase
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call
from keras_attention._inspection.by_hand import CallSite, HandWritten
from keras_attention._inspection.inspector import Inspector, LayerSelection
from keras_attention._inspection.weights import MIXES_HEADS, attention_of


def head_effects(
    model: Any, inputs: Any, measure: Callable[[Any], Any], *, layers: LayerSelection = None
) -> dict[str, np.ndarray]:
    """Measures how much each attention head matters, by switching off one head at a time.

        effect = measure(outputs without the head) - measure(outputs with every head)

    A head is switched off by setting its output to zero before the output projection. The model
    runs once for each head, and is not modified.

    `LinearAttention` and layers with no heads of their own are skipped. Hand-written attention is
    skipped with a warning if its weights have no heads axis.

    Args:
        model: A built Keras model or layer that contains multi-head attention.
        inputs: One batch, in the form that the model takes. If the model's `call` has several
            arguments, pass a tuple of them, or a dict by argument name.
        measure: A function from the model's outputs to a number, such as a loss or the logit of one
            class. It may also return an array.
        layers: The layers to measure, as keys of `attention_maps` or as layer objects. A block
            selects every layer inside it. The default is all layers.

    Returns:
        A dict with the same keys as `attention_maps` uses, for the layers that were measured. Each
            value is a NumPy array of shape (heads,). If `measure` returns an array, that array's
            axes follow the heads axis.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> model = keras.Model(x, ka.MultiHeadAttention(4, 2, name="self")(x, x))
        >>> ka.inspection.head_effects(model, np.ones((1, 3, 8)), keras.ops.sum)["self"].shape
        (4,)
    """
    if not callable(measure):
        checks.refuse("measure", "be a function from the model's outputs to a number", measure)
    inspector = Inspector(model, inputs, layers)
    heads: dict[str, int] = {}  # how many each key has. The first run counts them.
    hand_written: dict[str, tuple[Any, np.ndarray | None]] = {}  # each key's site and heads

    def measured(silent_key: str | None = None, silent_head: int = -1) -> np.ndarray:
        def cleared(x: Tensor, numbers: np.ndarray | None) -> Tensor:
            return x * ops.cast(np.asarray(numbers) != silent_head, dtype_of(x))

        def stand_in(key: str, call: Call) -> Any:
            def silence(mix: Tensor, axis: int) -> Tensor:
                heads[key] = mix.shape[axis]
                numbers = np.arange(heads[key]).reshape(-1, *[1] * (-axis - 1))
                return cleared(mix, numbers) if key == silent_key else mix

            if call.name == MIXES_HEADS:
                mix, weights = call.run()
                return silence(mix, -2), weights
            if not isinstance(layer := attention_of(call.layer), AttentionBase):
                return call.run()
            with changing_the_mix(layer, lambda mix: silence(mix, -3)):
                return call.run()

        def by_hand(key: str, found: HandWritten) -> None:
            hand_written[key] = found.site, found.heads
            if found.heads is not None:
                heads[key] = found.heads.size
            if key == silent_key and found.flow.is_scores and found.weights()[:, silent_head].any():
                inspector.refuse(
                    f"A head of '{key}' cannot be silenced: with its softmax set to 0, it still "
                    "has weights. The layer may divide the weights by their sum, or add to them. "
                    "Pass `layers=[...]` without this layer."
                )

        def rewrite(site: CallSite, x: Tensor) -> Tensor:
            silent_site, numbers = hand_written.get(silent_key or "", (None, None))
            return cleared(x, numbers) if site == silent_site else x

        return to_floats(measure(inspector.run(stand_in, by_hand, rewrite)[0]))

    whole = measured()
    headless = [key for key in hand_written if key not in heads]
    why = f"No head of {headless} can be silenced, as no heads axis was found in their weights"
    if not heads:
        rule = "call a multi-head attention layer (one of `layers`, if you pass that)"
        checks.refuse("model", f"{rule}. {why}" if headless else rule, model)
    if headless:
        warnings.warn(f"{why}. The result leaves those layers out.", stacklevel=2)
    return {
        key: np.array([measured(key, head) - whole for head in range(count)])
        for key, count in [*heads.items()]
    }


def changing_the_mix(layer: AttentionBase, change: Callable[[Tensor], Tensor]) -> Any:
    """A context that applies `change` to the mix before `project_output`, in a layer with heads."""
    if not layer.heads_axis:
        return contextlib.nullcontext()

    def project_output(method: Any, called: Any, mix: Tensor, query: Tensor) -> Tensor:
        return method(called, change(mix) if called is layer else mix, query)

    owner = next(x for x in type(layer).__mro__ if "project_output" in vars(x))
    return intercepting(owner, "project_output", project_output)
