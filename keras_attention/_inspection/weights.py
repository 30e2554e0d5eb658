"""Gets the weights out of one attention call, ours or Keras's, without changing its result."""

from typing import Any

from keras import tree

from keras_attention._backend.keras_private import WEIGHING_METHODS, unfused
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import static_shape
from keras_attention._convert.hub import OnOurKernels
from keras_attention._hooks.tap import ASKED_BY_LISTENER, Call, listening
from keras_attention._inspection.lineage import Flow
from keras_attention._layers.linear.layer import LinearAttention
from keras_attention._layers.pooling import AttentionPooling
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN

# This method takes projected queries, keys and values, and returns the mix and the weights or None.
# In Keras's other two methods, the first argument and the last result have the weights' shape.
MIXES_HEADS = WEIGHING_METHODS[0]


def run_with_weights(call: Call) -> tuple[Any, Any]:
    """Runs the call, and returns the result that its caller expects and the attention weights."""
    if call.name in WEIGHING_METHODS:
        result = call.run()
        weights = result[1] if isinstance(result, tuple) else result
        if weights is None and call.name == MIXES_HEADS:
            # A second call gets the weights: asking the first would change padded queries' output.
            asks = {"return_attention_scores": True} if isinstance(call.layer, OnOurKernels) else {}
            with listening(None):
                _, weights = call._replace(layer=unfused(call.layer)).run(**asks)
        return result, weights
    if call.arguments.get("return_attention_scores"):
        return (result := call.run()), result[-1]
    *result, weights = call.run(return_attention_scores=ASKED_BY_LISTENER)
    return (result[0] if len(result) == 1 else tuple(result)), weights


def arguments_of(call: Call) -> dict[str, Any]:
    """Those that are not None, by name. The first is the queries, or is computed from them."""
    given = call.arguments
    if call.name == MIXES_HEADS:
        bound = call.bind()  # a subclass may take them as *args or **kwargs
        given = dict(zip(("query", "key", "value"), bound.args[1:], strict=False), **bound.kwargs)
    return {name: x for name, x in given.items() if x is not None}


def flow_of(call: Call, result: Any) -> Flow:
    query, *_ = (given := arguments_of(call)).values()
    memory = [given[x] for x in ("key", "value", "memory", "prepared") if x in given]
    is_scores = call.name in WEIGHING_METHODS[1:]
    has_queries = len(query.shape) > 2 and not isinstance(call.layer, AttentionPooling)
    return Flow(query, memory, tree.flatten(result)[0], is_scores, has_queries)


def attention_of(layer: Any) -> Any:
    """The attention layer inside an `AttentionRNN`. Any other layer is its own."""
    return layer.attention if isinstance(layer, AttentionRNN) else layer


def shape_of_weights(call: Call) -> tuple[Any, ...]:
    def shape(x: Any) -> Any:
        x = x[2] if isinstance(x, tuple) else x  # the mask of a cache, or of a prepared memory
        return tuple(x.bounding_shape()) if is_ragged(x) else static_shape(x)

    layer, given = attention_of(call.layer), arguments_of(call)
    if call.name == MIXES_HEADS:
        along = getattr(layer, "attention_axes", None) or (1,)
        return *given["query"].shape[:-1], *(given["key"].shape[axis] for axis in along)
    first = shape(next(iter(given.values())))
    if call.name in WEIGHING_METHODS:
        return tuple(first)
    if isinstance(layer, LinearAttention):
        return layer.compute_weights_shape(first)
    memory = [shape(given[x]) for x in ("cache", "value", "memory", "prepared") if x in given]
    return tuple(layer.compute_weights_shape(first, memory[0]) if memory else first[:-1])
