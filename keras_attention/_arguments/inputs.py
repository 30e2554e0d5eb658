"""Checks a call's tensors, and brings them to the one form that the core reads.

The `check_` functions read shapes and dtypes only, so they also run on `keras.Input`s.
"""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.checks import refuse, refuse_shape
from keras_attention._arguments.failures import expect
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.modes import is_ragged, to_padded, to_ragged
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    as_tensor,
    broadcasts_to,
    dtype_of,
    dynamic_shape,
    is_floating,
    same_shape,
    sizes_differ,
    static_shape,
)
from keras_attention._core.masks import all_of, clear_padding
from keras_attention._core.positions import LAST_POSITION


def check_sequence(name: str, shape: Shape, *, or_one_step: bool = False) -> None:
    rule = "have shape (batch, length, width)" + (" or (batch, width)" if or_one_step else "")
    if any(isinstance(size, list | tuple) for size in shape):
        refuse(name, "be one tensor, not a list of them", shape)
    if len(shape) > 3:
        refuse_shape(name, f"{rule}; flatten a grid to one axis with `keras.layers.Reshape`", shape)
    if len(shape) < (2 if or_one_step else 3):
        refuse_shape(name, rule, shape)
    if shape[-1] is None:
        refuse_shape(name, "have a known width (if ragged, make it with `ragged_rank=1`)", shape)


def check_dense(name: str, x: Any) -> None:
    if is_ragged(x):
        refuse(name, "be dense: pad prompts on the left, and give `mask`", type(x))


def check_width(name: str, shape: Shape, width: int | None) -> None:
    if sizes_differ(shape[-1], width):
        refuse_shape(name, f"have the width that the layer was built for, {width}", shape)


def check_batch(name: str, shape: Shape, other_name: str, other: Shape) -> None:
    if sizes_differ(shape[0], other[0]):
        refuse_shape(name, f"have the batch size of `{other_name}`, {other[0]}", shape)


def output_batch(query: Shape, memory: Shape) -> int | None:
    """The output's batch size. A query with a batch size of 1 is used for every example."""
    return memory[0] if isinstance(query[0], int) and query[0] == 1 else query[0]


def read_widths(query: Shape, value: Shape, key: Shape | None) -> tuple[Any, Any, Any]:
    """Checks the shapes that `build` is given, and returns the query, value and key widths."""
    key = value if key is None else key
    check_sequence("query", query, or_one_step=True)
    check_sequence("value", value)
    check_sequence("key", key)
    check_keys_match(value, key)
    if query[0] != 1:
        check_batch("query", query, "value", value)
    return query[-1], value[-1], key[-1]


def check_keys_match(value: Shape, key: Shape) -> None:
    check_batch("key", key, "value", value)
    if not same_shape(key[1:-1], value[1:-1]):
        rule = f"have the length of `value`, {value}: all their axes but the last must be equal"
        refuse_shape("key", rule, key)


def check_heads(query: Shape, value: Shape, key: Shape) -> None:
    """Checks the heads axes of inputs that may be (batch, heads, length, width)."""
    ranks = {len(shape) for shape in (query, value, key)}
    if 4 not in ranks:
        return
    if ranks != {4}:
        rule = (
            f"have a heads axis only if `value`, {value}, and `key`, {key}, have one too; flatten "
            "a grid to one axis with `keras.layers.Reshape`"
        )
        refuse_shape("query", rule, query)
    if not query[1] or not value[1] or query[1] % value[1] or key[1] != value[1]:
        rule = f"have a known number of heads that equals `key`'s ({key[1]}) and divides `query`'s"
        refuse_shape("value", f"{rule} ({query[1]})", value)


def check_split_in_heads(**named: Tensor) -> None:
    """Checks that each input of a function in `ka.ops` is (batch, length, heads, width)."""
    for name, x in named.items():
        if len(x.shape) != 4 or None in x.shape[2:]:
            rule = "have shape (batch, length, heads, width), with known heads and width"
            refuse_shape(name, rule, x.shape)


def common_dtype(*tensors: Tensor) -> str:
    """The tensors' dtype if they share a floating-point one, and otherwise float32 or float64."""
    dtypes = {dtype_of(x) for x in tensors}
    if len(dtypes) == 1 and is_floating(tensors[0]):
        return dtypes.pop()
    return "float64" if "float64" in dtypes else "float32"


def check_is_mask(name: str, mask: Tensor) -> None:
    if is_floating(mask):
        raise ValueError(not_a_mask(f"`{name}`", f"{name}.dtype={dtype_of(mask)}"))


def not_a_mask(name: str, received: str) -> str:
    return (
        f"{name} must be boolean or integer, with True or 1 where attention is allowed. Floats and "
        "negative values are ambiguous. If your mask holds 1.0 and 0.0, pass `mask > 0`. If it is "
        "meant to be added to the scores (0 with -inf or -10000), pass it as a floating-point "
        f"`attention_bias`. Received: {received}"
    )


def read_mask(mask: Any) -> Tensor:
    mask = mask.to_tensor() if is_ragged(mask) else as_tensor(mask)
    if dtype_of(mask).startswith("int"):
        is_mask = ops.all(mask >= 0)
        # Where that cannot raise, every key is read, so that the NaN in them reaches every query.
        return (expect(is_mask, not_a_mask("A mask", "negative values"), mask) > 0) | ~is_mask
    return ops.cast(mask, "bool")


def check_concrete(method: str, *arguments: Any) -> None:
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(arguments)):
        raise ValueError(
            f"`{method}` computes on tensors, and was given a symbolic `keras.Input`. In a "
            f"functional model, call the layer itself, or use `{method}` inside the `call` of a "
            "layer of your own."
        )


def check_padding_mask(name: str, mask: Any, of: Shape) -> None:
    if mask is None or mask is True:
        return
    mask = as_tensor(mask)
    check_is_mask(name, mask)
    shape, expected = tuple(mask.shape), tuple(of[:-1])
    if len(expected) == 1 and shape[1:] == (1,):
        shape = shape[:1]
    if not same_shape(shape, expected):
        refuse_shape(name, f"have one entry for each position, shape {expected}", mask.shape)


def check_pairwise(name: str, x: Any, scores: Shape, has_heads: bool) -> None:
    """Checks `attention_mask` or `attention_bias` against (batch, heads, queries, keys)."""
    x = as_tensor(x)
    shape, is_bias = tuple(x.shape), name == "attention_bias"
    if not is_bias:
        check_is_mask(name, x)
    elif not is_floating(x):
        raise ValueError(
            "`attention_bias` must be floating-point, as it is added to the scores; pass a mask "
            f"as `attention_mask`. Received: attention_bias.dtype={dtype_of(x)}"
        )
    rule = "have shape (batch, queries, keys) or (batch, heads, queries, keys)"
    if len(shape) == 2:
        heads = "None, " if is_bias and has_heads else ""
        fix = (
            f"rank 2 is ambiguous. For (queries, keys) pass `{name}[None, {heads}...]`; for "
            f"(batch, keys) pass `{name}[:, {heads}None]`, or a padding mask as `value_mask`"
        )
        refuse_shape(name, f"{rule}: {fix}", shape)
    if len(shape) == 3 and is_bias and has_heads:
        fix = f"pass `{name}[None]` for one per head, or `{name}[:, None]` for one per example"
        rule = "have shape (batch, heads, queries, keys)"
        refuse_shape(name, f"{rule}: rank 3 is ambiguous, so {fix}", shape)
    expected = scores if len(shape) == 4 else (scores[0], *scores[2:])
    if len(shape) != len(expected) or not broadcasts_to(shape, expected):
        refuse_shape(name, f"{rule}, here {expected}, where any axis may be 1", shape)


def check_states(name: str, states: Any, expected: list[Any]) -> None:
    shapes = [static_shape(x) for x in states] if isinstance(states, list | tuple) else None
    if shapes is None or len(shapes) != len(expected) or not all(map(same_shape, shapes, expected)):
        refuse(name, f"hold tensors of the shapes {expected}", shapes or type(states))


def check_offset(offset: Any, batch: int | None) -> None:
    if isinstance(offset, Integral):
        checks.integer("query_offset", offset, minimum=0)
        return
    tensor = as_tensor(offset)
    if "int" not in dtype_of(tensor):
        refuse("query_offset", "be an integer, or one integer for each example", offset)
    if not broadcasts_to(tuple(tensor.shape), (batch,)):
        refuse_shape("query_offset", "be a scalar or have shape (batch,)", tensor.shape)


def mask_of(x: Any, named: Any) -> Any:
    """The mask that was passed by name, or else the Keras mask of `x`. True stands for none."""
    return None if named is True else get_keras_mask(x) if named is None else named


def read_sequence(x: Any, mask: Any, dtype: str) -> tuple[Tensor, Tensor | None]:
    """A dense (batch, length, width) tensor of `dtype`, and its boolean (batch, length) mask."""
    present = None
    if is_ragged(x):
        x, present = to_padded(x)
    x = ops.convert_to_tensor(x, dtype)
    if mask is not None:
        mask = read_mask(mask)
    if len(x.shape) == 2:
        x = ops.expand_dims(x, 1)
        mask = None if mask is None else ops.reshape(mask, (-1, 1))
    return x, all_of(present, mask)


def shaped_like(given: Any, output: Tensor, mask: Tensor | None) -> Tensor:
    """The inverse of `read_sequence`: an output in the form of the input that was `given`."""
    if is_ragged(given):
        return to_ragged(output, like=given)
    if len(static_shape(given)) == 2:
        output, mask = ops.squeeze(output, 1), None if mask is None else ops.squeeze(mask, 1)
    if mask is not None:
        set_keras_mask(output, mask)
    return output


def spec_like(given: Any, shape: Shape, dtype: str, mask: Tensor | None) -> Tensor:
    """The symbolic result of `shaped_like`."""
    output = keras.KerasTensor(shape, dtype, ragged=is_ragged(given))
    set_keras_mask(output, mask)
    return output


def read_query(query: Any, mask: Any, dtype: str, examples: Tensor) -> tuple[Tensor, Any]:
    """Dense queries for each of the memory's examples, with zeros for padding, and their mask."""
    query, mask = read_sequence(query, mask, dtype)
    if query.shape[0] == 1:
        query, mask = for_each_example(query, examples), for_each_example(mask, examples)
    return clear_padding(query, mask), mask


def read_memory(
    value: Any, key: Any, masks: Collection[Any], dtype: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Dense keys and values, with zeros for padding, and their (batch, keys) mask."""
    is_shared = key is None or key is value
    value, mask = read_sequence(value, joined_mask(masks) if masks else None, dtype)
    if is_shared:
        value = clear_padding(value, mask)
        return value, value, mask
    key, mask = read_sequence(key, mask, dtype)
    return clear_padding(key, mask), clear_padding(value, mask), mask


def joined_mask(masks: Iterable[Any]) -> Tensor | None:
    return all_of(*(read_mask(mask) for mask in masks if mask is not None))


def for_each_example(x: Tensor, batch: Tensor) -> Tensor:
    """Repeats x, if it is known to have a batch of 1."""
    if x is None or x.shape[0] != 1 or (isinstance(batch, int) and batch == 1):
        return x
    return ops.broadcast_to(x, (batch, *ops.shape(x)[1:]))


def length_of(x: Any) -> Tensor:
    """Of a sequence that may be ragged, have a heads axis, or be one step with no length axis."""
    x = x.to_tensor() if is_ragged(x) else as_tensor(x)
    return 1 if len(x.shape) == 2 else dynamic_shape(x)[-2]


def read_offset(offset: Any, length: Tensor, name: str = "query_offset") -> Tensor:
    message = f"`{name}` must leave every position within ±{LAST_POSITION:,}."
    if isinstance(offset, Integral) and int(offset) > LAST_POSITION:
        raise ValueError(message)
    is_one_step = isinstance(length, int) and length <= 1
    most = None if is_one_step else LAST_POSITION - ops.maximum(length - 1, 0)
    return in_int32(as_tensor(offset), message, most)


def read_integers(name: str, x: Any) -> Tensor:
    """Ids or positions, which may be ragged, as a dense tensor."""
    x = x.to_tensor() if is_ragged(x) and ops.is_tensor(x) else as_tensor(x)
    if "int" not in dtype_of(x):
        refuse(name, "be integers", dtype_of(x))
    return x


def fits_batch(shape: Shape, batch: int | None, *sizes: int | None) -> bool:
    """Whether the shape is (batch, *sizes), or that of one example for all."""
    return same_shape(shape, (batch, *sizes)) or same_shape(shape, (1, *sizes))


def in_int32(given: Tensor, message: str, most: Tensor | None = None) -> Tensor:
    """Integers as int32, if the cast does not wrap them and none is above `most`."""
    x = ops.cast(given, "int32")
    is_kept = None if dtype_of(given) == "int32" else ops.cast(x, dtype_of(given)) == given
    fits = all_of(is_kept, None if most is None else x <= most)
    return x if fits is None else expect(ops.all(fits), message, x)


def read_pairwise(x: Any, dtype: str, scores: tuple[Tensor, ...]) -> Tensor | None:
    """`attention_mask` or `attention_bias`, with a heads axis."""
    if x is None:
        return None
    x = read_mask(x) if dtype == "bool" else ops.cast(as_tensor(x), dtype)
    x = ops.expand_dims(x, 1) if len(x.shape) == 3 else x
    # An unknown size that meets a 1 must be 1. Left unknown, it would make the result's unknown.
    pairs = zip(ops.shape(x), scores, strict=True)
    return ops.reshape(x, [1 if isinstance(full, int) and full == 1 else n for n, full in pairs])
