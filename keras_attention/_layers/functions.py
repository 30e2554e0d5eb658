"""`ka.ops.dot_product_attention`: Keras's function, computed by this package's kernels."""

from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_on_failure
from keras_attention._arguments.options import QueryOptions
from keras_attention._arguments.segments import check_segments
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import Tensor, as_tensor, broadcasts_to, dtype_of, is_floating
from keras_attention._base.attend import Attend
from keras_attention._base.layer import register
from keras_attention._base.masking import modifiers_of
from keras_attention._base.position_bias import build_and_check, members, read_biases
from keras_attention._base.seeds import draw_dropout
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._core.scores import DotProduct

IMPLEMENTATION = {None: "auto", True: "tiled", False: "plain"}  # by `flash_attention`


@nan_on_failure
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
    """Computes dot-product attention, using linear memory for long sequences.

        output = softmax(scale · query·keyᵀ + bias) · value

    It takes the arguments of `keras.ops.dot_product_attention`, so you can use it in place of that
    function. It treats masks differently in two ways:

    - A query whose keys are all masked gets an output of zeros.
    - Padding may hold NaN. That covers any key that `mask` hides from every query, and any query
      from which `mask` hides every key.

    Args:
        query: (batch, queries, heads, width).
        key: (batch, keys, heads, width). Keys and values may have fewer heads than the queries;
            consecutive query heads then share one.
        value: (batch, keys, heads, value width).
        bias: Floats that are added to the scaled scores. The shape must broadcast to
            (batch, heads, queries, keys). A bias of -inf hides a key.
        mask: True where a query may attend to a key. The shape must broadcast to
            (batch, heads, queries, keys).
        scale: The factor that multiplies the scores. The default is 1/√width.
        is_causal: Whether to hide the keys that come after each query's position.
        flash_attention: `True` computes the scores in parts, so memory grows linearly with the
            length. `False` builds the whole matrix of scores. `None` chooses by the input's size.
        attn_logits_soft_cap: A number c that bounds the scores: each scaled score s becomes
            c·tanh(s/c), before any bias is added.
        sliding_window: A number w. Each query then attends only to the keys that are at most w - 1
            positions away from it.
        position_bias: A `PositionBias` such as `ALiBi`, or a list of them. Keep each in an
            attribute of your layer, so that Keras trains and saves its weights.
        segment_ids: For packed sequences: integers of shape (batch, length). A query attends only
            to keys with the same id. For cross-attention, pass the pair `(query_ids, key_ids)`.
        sinks: The logits of attention sinks, (heads,). Each takes part in its head's softmax but
            has no value.
        dropout: The fraction of the attention weights that is dropped. The function has no
            `training` argument, so pass 0 outside training.
        seed: The random seed for dropout: a `keras.random.SeedGenerator` or an integer. An integer
            drops the same weights in every call.

    Returns:
        The output, (batch, queries, heads, value width).

    Examples:
        >>> x = np.ones((2, 5, 4, 8), "float32")
        >>> tuple(ka.ops.dot_product_attention(x, x, x, is_causal=True).shape)
        (2, 5, 4, 8)
    """
    is_causal = checks.flag("is_causal", is_causal)
    if flash_attention is not None:
        flash_attention = checks.flag("flash_attention", flash_attention)
    soft_cap = checks.optional_positive("attn_logits_soft_cap", attn_logits_soft_cap)
    window = checks.optional_integer("sliding_window", sliding_window)
    query, key, value = map(as_tensor, (query, key, value))
    dtype = check_inputs(query, key, value)
    shape = (query.shape[0], query.shape[2], query.shape[1], key.shape[1])
    bias, mask = read_mask_or_bias("bias", bias, shape), read_mask_or_bias("mask", mask, shape)
    if segment_ids is not None:
        check_segments(segment_ids, shape[0], *shape[2:])
    sinks = None if sinks is None else as_tensor(sinks)
    if sinks is not None and tuple(sinks.shape) != shape[1:2]:
        checks.refuse_shape("sinks", f"have one logit for each head, {shape[1:2]}", sinks.shape)
    tensors = query, key, value, bias, mask, scale, segment_ids
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((tensors, sinks))):
        for name, option in {"dropout": dropout or None, "position_bias": position_bias}.items():
            if option is not None:
                rule = "be left out on a `keras.Input`: use it inside a layer of your own"
                checks.refuse(name, rule, option)
        options: dict[str, Any] = {"is_causal": is_causal, "flash_attention": flash_attention}
        node = DotProductAttentionNode(
            **options, attn_logits_soft_cap=soft_cap, sliding_window=window
        )
        return node(*tensors, sinks=sinks)

    query, key, value = (swap_heads_and_length(ops.cast(x, dtype)) for x in (query, key, value))
    shape = (*ops.shape(query)[:3], ops.shape(key)[2])
    mask, bias = (None if x is None else with_rank_4(x) for x in (mask, bias))
    if mask is not None:
        mask = inputs.read_pairwise(mask, "bool", shape)
        query, key, value = without_hidden(query, key, value, mask)
    for unbuilt in (x for x in members(read_biases(position_bias)) if not x.built):
        build_and_check(unbuilt, shape[1])
    modifiers = modifiers_of(
        QueryOptions(None, mask, bias, segment_ids=segment_ids, use_causal_mask=is_causal),
        shape,
        dtype,
        sliding_window=window,
        soft_cap=soft_cap,
        position_bias=position_bias,
    )
    attend = Attend(
        DotProduct(),
        True if scale is None else float(scale) if checks.is_number(scale) else scale,
        modifiers,
        draw_dropout(seed, checks.rate("dropout", dropout), shape),
        IMPLEMENTATION[flash_attention],
        sinks=sinks,
    )
    return swap_heads_and_length(attend(query, key, value)[0])


def check_inputs(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Checks the three inputs' shapes, and returns the dtype to compute in."""
    inputs.check_split_in_heads(query=query, key=key, value=value)
    inputs.check_batch("key", key.shape, "query", query.shape)
    inputs.check_keys_match(tuple(value.shape), tuple(key.shape))
    if key.shape[3] != query.shape[3] or query.shape[2] % key.shape[2]:
        rule = (
            f"have the width of `query`, {tuple(query.shape)}, and heads that divide the query's "
            "heads evenly"
        )
        checks.refuse_shape("key", rule, key.shape)
    return inputs.common_dtype(query, key, value)


def read_mask_or_bias(name: str, x: Any, scores: tuple[Any, ...]) -> Tensor | None:
    if x is None:
        return None
    x = as_tensor(x)
    if name == "mask" and is_floating(x):
        rule = "be boolean. Pass `mask > 0`, or pass it as `bias` to add it to the scores"
        checks.refuse(name, rule, dtype_of(x))
    if name == "bias" and not is_floating(x):
        checks.refuse(name, "be floating-point. Pass a mask as `mask`", dtype_of(x))
    if not broadcasts_to(tuple(x.shape), scores):
        checks.refuse_shape(name, f"broadcast to (batch, heads, queries, keys), {scores}", x.shape)
    return x


def with_rank_4(x: Tensor) -> Tensor:
    return ops.reshape(x, (1,) * (4 - len(x.shape)) + tuple(ops.shape(x)))


def without_hidden(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> list[Tensor]:
    """Zeroes the queries, keys and values that `mask` hides completely, as they may hold NaN."""
    reads, is_read = ops.any(mask, 3, keepdims=True), ops.expand_dims(ops.any(mask, 2), 3)
    if is_read.shape[1] not in (1, key.shape[1]):
        # A key is read if any of its query heads reads it.
        batch, _, keys, _ = ops.shape(is_read)
        is_read = ops.broadcast_to(is_read, (batch, query.shape[1], keys, 1))
        is_read = ops.any(ops.reshape(is_read, (batch, key.shape[1], -1, keys, 1)), axis=2)
    return [select(reads, query), select(is_read, key), select(is_read, value)]


@register
class DotProductAttentionNode(keras.Operation):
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
