"""`ka.ops.dot_product_attention`: Keras's function, on our kernels."""

from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.segments import check_segments, read_segments
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import (
    Tensor,
    as_tensor,
    constant,
    dtype_of,
    is_floating,
    same_shape,
    wide_dtype,
)
from keras_attention._base.attend import Attend
from keras_attention._base.held_biases import HeldBiases
from keras_attention._base.layer import register
from keras_attention._base.seeds import draw_dropout
from keras_attention._core.heads import swap_heads_and_length, transposed
from keras_attention._core.modifiers import Band, Bias, Mask, SoftCap
from keras_attention._core.positions import positions
from keras_attention._core.problem import Modifier
from keras_attention._core.scores import DotProduct

IMPLEMENTATION = {None: "auto", True: "tiled", False: "plain"}  # by `flash_attention`


def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
    *,
    sliding_window: int | None = None,
    position_bias: Any = None,
    segment_ids: Any = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Any = None,
) -> Tensor:
    """softmax(scale · query·keyᵀ + bias) · value, in linear memory where that pays.

    It takes the arguments of `keras.ops.dot_product_attention`, and can take its place. Unlike
    there, a query that may read nothing gets zeros, and whatever `mask` hides whole may hold NaN.

    Args:
        query: (batch, queries, heads, width).
        key: (batch, keys, heads, width). Keys and values may have fewer heads, each shared by
            consecutive query heads.
        value: (batch, keys, heads, value width).
        bias: Added to the scaled scores. It broadcasts to (batch, heads, queries, keys), and -inf
            hides a key.
        mask: True where a query may read a key. It broadcasts as `bias` does.
        scale: Multiplies the scores; 1/√width by default.
        is_causal: Whether a query reads only keys up to its own position.
        flash_attention: `True` always takes the path in linear memory, and `False` never does.
        attn_logits_soft_cap: If c, a scaled score s becomes c·tanh(s/c), before any bias is added.
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
        position_bias: A `PositionBias`, or a list of them. Your layer must hold them, so that
            their weights are trained and saved.
        segment_ids: Integers, (batch, length), or a pair of those for queries and for keys. A query
            reads only keys of its own id.
        sinks: (heads,). Each is a logit that joins its head's softmax and has no value.
        dropout: The share of weights that is dropped. It applies whenever it is above 0, so pass 0
            outside training.
        seed: For dropout: a `keras.random.SeedGenerator`, or an integer, whose draws repeat.

    Returns:
        (batch, queries, heads, value width).

    Examples:
        >>> x = np.ones((2, 5, 4, 8), "float32")
        >>> tuple(ka.ops.dot_product_attention(x, x, x, is_causal=True).shape)
        (2, 5, 4, 8)
    """
    options: dict[str, Any] = {
        "is_causal": checks.flag("is_causal", is_causal),
        "flash_attention": None
        if flash_attention is None
        else checks.flag("flash_attention", flash_attention),
        "attn_logits_soft_cap": checks.optional_positive(
            "attn_logits_soft_cap", attn_logits_soft_cap
        ),
        "sliding_window": checks.optional_integer("sliding_window", sliding_window),
    }
    query, key, value = map(as_tensor, (query, key, value))
    dtype = check_inputs(query, key, value)
    shape = (query.shape[0], query.shape[2], query.shape[1], key.shape[1])
    bias, mask = check_pairwise("bias", bias, shape), check_pairwise("mask", mask, shape)
    if segment_ids is not None:
        check_segments(segment_ids, shape[0], *shape[2:])
    sinks = None if sinks is None else as_tensor(sinks)
    if sinks is not None and tuple(sinks.shape) != shape[1:2]:
        checks.refuse_shape("sinks", f"have one logit for each head, {shape[1:2]}", sinks.shape)
    tensors = query, key, value, bias, mask, scale, segment_ids
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((tensors, sinks))):
        if position_bias is not None or dropout:
            rule = "be left out on a `keras.Input`: call the function inside a layer of your own"
            checks.refuse(
                *(("dropout", rule, dropout) if dropout else ("position_bias", rule, position_bias))
            )
        return DotProductAttention(**options)(*tensors, sinks=sinks)

    query, key, value = (swap_heads_and_length(ops.cast(x, dtype)) for x in (query, key, value))
    (batch, heads, queries, _), keys = ops.shape(query), ops.shape(key)[2]
    at, keys_at, shape = (
        positions(queries),
        transposed(positions(keys)),
        (batch, heads, queries, keys),
    )
    modifiers: list[Modifier] = []
    if mask is not None:
        mask = inputs.read_pairwise(with_rank_4(mask), "bool", shape)
        modifiers.append(Mask(mask))
        query, key, value = without_hidden(query, key, value, mask)
    if is_causal or sliding_window:
        modifiers.append(Band.of(at, keys_at, is_causal, sliding_window, from_zero=True))
    if segment_ids is not None:
        modifiers.append(read_segments(segment_ids, queries, keys))
    if attn_logits_soft_cap:
        modifiers.append(SoftCap(attn_logits_soft_cap))
    if bias is not None:
        modifiers.append(Bias(inputs.read_pairwise(with_rank_4(bias), wide_dtype(dtype), shape)))
    biases = HeldBiases(position_bias)
    biases.build_any_unbuilt(heads)
    attend = Attend(
        DotProduct(),
        True if scale is None else float(scale) if checks.is_number(scale) else scale,
        (*modifiers, *biases.modifiers(at, keys_at)),
        draw_dropout(seed, checks.rate("dropout", dropout), shape),
        IMPLEMENTATION[options["flash_attention"]],
        sinks=sinks,
    )
    return swap_heads_and_length(attend(query, key, value)[0])


def check_inputs(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Returns the dtype to compute in."""
    inputs.check_split_in_heads(query=query, key=key, value=value)
    inputs.check_batch("key", key.shape, "query", query.shape)
    inputs.check_keys_match(tuple(value.shape), tuple(key.shape))
    if key.shape[3] != query.shape[3] or query.shape[2] % key.shape[2]:
        rule = f"have the width of `query`, {tuple(query.shape)}, and heads that divide its heads"
        checks.refuse_shape("key", rule, key.shape)
    return inputs.common_dtype(query, key, value)


def check_pairwise(name: str, x: Any, scores: tuple[Any, ...]) -> Tensor | None:
    if x is None:
        return None
    x = as_tensor(x)
    if name == "mask" and is_floating(x):
        rule = "be boolean. Compare yours (`mask > 0`), or pass it as `bias` if it is to be added"
        checks.refuse(name, rule, dtype_of(x))
    if name == "bias" and not is_floating(x):
        checks.refuse(name, "be floating-point. Pass a mask as `mask`", dtype_of(x))
    sizes = (None,) * (4 - len(x.shape)) + tuple(None if n == 1 else n for n in x.shape)
    if not same_shape(sizes, scores):
        checks.refuse_shape(name, f"broadcast to (batch, heads, queries, keys), {scores}", x.shape)
    return x


def with_rank_4(x: Tensor) -> Tensor:
    return ops.reshape(x, (1,) * (4 - len(x.shape)) + tuple(ops.shape(x)))


def without_hidden(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> list[Tensor]:
    """Zeros for the queries that read nothing and the keys that nothing reads, which may be NaN."""
    reads, is_read = ops.any(mask, 3, keepdims=True), ops.expand_dims(ops.any(mask, 2), 3)
    if is_read.shape[1] not in (1, key.shape[1]):  # by any of the heads that share it
        batch, _, keys, _ = ops.shape(is_read)
        is_read = ops.broadcast_to(is_read, (batch, query.shape[1], keys, 1))
        is_read = ops.any(ops.reshape(is_read, (batch, key.shape[1], -1, keys, 1)), axis=2)
    pairs = (reads, query), (is_read, key), (is_read, value)
    return [select(kept, x, constant(0.0, x)) for kept, x in pairs]


@register
class DotProductAttention(keras.Operation):
    """The function as a node of a functional model."""

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        self.options = options

    def call(self, *tensors: Any, sinks: Tensor | None = None) -> Tensor:
        *positional, segment_ids = tensors
        return dot_product_attention(
            *positional, segment_ids=segment_ids, sinks=sinks, **self.options
        )

    def compute_output_spec(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return keras.KerasTensor(
            (*query.shape[:3], value.shape[3]), check_inputs(query, key, value)
        )

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}
