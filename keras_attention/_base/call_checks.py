"""Checks a call of an `AttentionBase` layer against what the layer was built for.

They read shapes and dtypes only, so they also run on `keras.Input`s.
"""

from typing import Any

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.options import QueryOptions
from keras_attention._arguments.positions import check_positions
from keras_attention._arguments.segments import check_segments
from keras_attention._backend.tensors import Shape, Tensor, same_shape, static_shape

FLAGS = ("use_causal_mask", "return_attention_scores", "training")
PADDING_MASKS = ("mask", "query_mask", "value_mask", "key_mask")


def without_heads(layer: Any, shape: Shape) -> Shape:
    return (shape[0], *shape[2:]) if layer.heads_in_inputs and len(shape) == 4 else shape


def heads_of_weights(layer: Any, query: Shape) -> int | None:
    """The size of the attention weights' heads axis, or None if they have none."""
    if layer.heads_in_inputs and len(query) == 4:
        return query[1]
    return layer.num_heads if layer.heads_axis else None


def built_widths(layer: Any) -> tuple[int, int, int]:
    """The widths of the query, the value and the key."""
    widths: tuple[int, int, int] | None = layer.input_widths
    if widths is None:
        raise ValueError(
            f"{type(layer).__name__}.build needs to end with "
            "`super().build(query_shape, value_shape, key_shape)`."
        )
    return widths


def self_attention_options(x: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `layer(x)` as those of `layer(x, x)`. One mask serves queries and keys."""
    if isinstance(x, list | tuple | dict) or given.get("key") is not None:
        raise ValueError(
            "`query` and `value` must be separate arguments: `layer(query, value)`, or `layer(x)` "
            f"for self-attention. Received: no `value`, and a `query` of type {type(x).__name__}"
        )
    options = {name: option for name, option in given.items() if name not in PADDING_MASKS}
    mask, *others = [given[name] for name in PADDING_MASKS if given.get(name) is not None] or [None]
    if any(other is not mask for other in others):
        raise ValueError("`layer(x)` takes one padding mask. For several, call `layer(x, x, ...)`.")
    return options if mask is None else {**options, "query_mask": mask, "value_mask": mask}


def check_memory(
    layer: Any, value: Any, key: Any, masks: dict[str, Any], positions: Any, query: Any = None
) -> Shape:
    """Checks the keys and values, and their masks by name. Returns (batch, keys, width)."""
    if layer.heads_in_inputs and query is not None:
        inputs.check_heads(*map(static_shape, (query, value, value if key is None else key)))
    shape = without_heads(layer, static_shape(value))
    _, value_width, key_width = built_widths(layer)
    inputs.check_sequence("value", shape)
    inputs.check_width("value", shape, value_width)
    key_shape = shape if key is None else without_heads(layer, static_shape(key))
    if key is not None:
        inputs.check_sequence("key", key_shape)
        inputs.check_keys_match(shape, key_shape)
    inputs.check_width("key", key_shape, key_width)
    for name, mask in masks.items():
        inputs.check_padding_mask(name, mask, shape)
    if positions is not None:
        check_positions(positions, shape, layer.uses_positions)
    return shape


def check_query(layer: Any, whole: Shape, memory: Shape, options: QueryOptions) -> None:
    """`whole` is the query's shape, and `memory` a shape that begins (batch, keys)."""
    query = without_heads(layer, whole)
    inputs.check_sequence("query", query, or_one_step=True)
    if query[0] != 1:  # which is used for every example
        inputs.check_batch("query", query, "value", memory)
    inputs.check_width("query", query, built_widths(layer)[0])
    if len(query) == 2 and options.query_offset is None and needs_offset(layer, options):
        rule = (
            "give the position of a one-step query that uses a causal mask, a sliding window, "
            "a position bias or rotary positions"
        )
        checks.refuse("query_offset", rule, None)
    for name, x in options._asdict().items():
        if x is not None and name not in FLAGS:
            check_option(layer, name, x, whole, memory)


def check_option(layer: Any, name: str, x: Any, whole: Shape, memory: Shape) -> None:
    query, heads = without_heads(layer, whole), heads_of_weights(layer, whole)
    batch = inputs.output_batch(query, memory)
    scores = (batch, heads or 1, 1 if len(query) == 2 else query[1], memory[1])
    if name == "query_mask":
        inputs.check_padding_mask(name, x, query)
    elif name == "segment_ids":
        check_segments(x, batch, *scores[2:])
    elif name == "positions":
        check_positions(x, (batch, *query[1:]), layer.uses_positions)
    elif name == "query_offset":
        inputs.check_offset(x, batch)
    else:
        inputs.check_pairwise(name, x, scores, bool(heads))


def needs_offset(layer: Any, options: QueryOptions) -> bool:
    """Whether the queries' positions change the result."""
    has_bias = layer.position_bias is not None
    return bool(options.use_causal_mask or layer.uses_positions or layer.sliding_window or has_bias)


def check_step(
    layer: Any, x: Tensor, value: Tensor, key: Tensor, masks: dict[str, Any], cache: Shape
) -> None:
    """Checks the new positions of a `step`. `cache` is the shape of the cache's mask."""
    inputs.check_dense("x", x)
    shape, *others = (without_heads(layer, static_shape(each)) for each in (x, value, key))
    inputs.check_sequence("x", shape, or_one_step=True)
    inputs.check_batch("x", shape, "cache", cache)
    for name, mask in masks.items():
        inputs.check_padding_mask(name, mask, shape)
    names, widths = ("x", "value", "key"), built_widths(layer)
    for name, own, width in zip(names, (shape, *others), widths, strict=True):
        inputs.check_width("x" if own == shape else name, own, width)
        if not same_shape(own[:-1], shape[:-1]):
            checks.refuse_shape(name, f"have the batch size and length of `x`, {shape}", own)


def projected_query(layer: Any, query: Tensor, positions: Tensor) -> Tensor:
    """The result of the layer's `project_query`, which a subclass may have got wrong."""
    heads = layer.project_query(query, positions)
    if len(heads.shape) != 4 or not (layer.heads_in_inputs or heads.shape[1] == layer.num_heads):
        rule = f"have shape (batch, {layer.num_heads} heads, queries, width)"
        checks.refuse_shape("project_query(query, positions)", rule, heads.shape)
    return heads


def projected_memory(layer: Any, key: Tensor, value: Tensor, positions: Tensor) -> Any:
    """The result of the layer's `project_memory`, which a subclass may have got wrong."""
    memory = layer.project_memory(key, value, positions)
    name = "project_memory(key, value, positions)"
    if not isinstance(memory, tuple | list) or len(memory) != 2:
        checks.refuse(name, "be a pair: the keys, and the values or None", type(memory))
    for x in memory:
        if x is not None and (len(x.shape) != 4 or x.shape[1] != memory[0].shape[1]):
            rule = "give keys and values of shape (batch, heads, keys, width), with equal heads"
            checks.refuse_shape(name, rule, x.shape)
    return memory
