"""`AttentionBase`: the call, the masks and the decoding methods that attention layers share."""

import math
from collections.abc import Callable, Collection
from typing import Any

from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_on_failure, nan_unless
from keras_attention._arguments.options import QueryOptions, by_name
from keras_attention._arguments.positions import read_positions
from keras_attention._backend.keras_private import put_last, sublayers
from keras_attention._backend.modes import is_ragged, is_taped, on_tensorflow
from keras_attention._backend.tensors import Shape, Tensor, dynamic_shape, static_shape, wide_dtype
from keras_attention._base import call_checks
from keras_attention._base import position_bias as biases
from keras_attention._base.attend import Attend
from keras_attention._base.cache import CacheView, KeyValueCache
from keras_attention._base.layer import freeze_parts, require_built, weights_spec
from keras_attention._base.masking import modifiers_of
from keras_attention._base.memory import PreparedMemory, WholeMemory
from keras_attention._base.one_weight import OneWeight
from keras_attention._base.own_score import OwnScore, computed_by, overrides, score_of
from keras_attention._base.padding.layer import SequenceLayer
from keras_attention._base.seeds import draw_dropout, read_seed_option
from keras_attention._base.shapes import build_sublayers, check_made_by, projected_specs
from keras_attention._core.heads import join_heads, split_heads
from keras_attention._core.kernels import IMPLEMENTATIONS
from keras_attention._core.masks import clear_overflow
from keras_attention._core.positions import positions as count_from
from keras_attention._core.scores import DotProduct
from keras_attention._hooks.tap import tappable


class AttentionBase(SequenceLayer):
    """The base class of the attention layers. Subclass it to write your own attention.

        output = softmax(scale · score(query, key) + bias) · value

    To change only how a query is compared with a key, override `score`. For a mechanism with
    projections or heads, override any of `project_query`, `project_memory`, `score_heads`,
    `attend_heads` and `project_output`. Your layer inherits masking, dropout, the key-value cache
    and attention in linear memory. It also works with `Generator` and `inspection.attention_maps`.

    If your layer has weights, create them in `build(query_shape, value_shape, key_shape=None)`. End
    that method with `super().build(query_shape, value_shape, key_shape)`.

    Args:
        scale: How scores are scaled. `True` divides them by the square root of the key width, and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        dropout: The fraction of the attention weights that is dropped in training.
        soft_cap: A number c that bounds the scores: each scaled score s becomes c·tanh(s/c).
        sliding_window: A number w. Each query then attends only to the keys that are at most w - 1
            positions away from it.
        position_bias: A `PositionBias` such as `ALiBi`, or a list of them. Each adds a bias to the
            scaled scores.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size. The last
            two need each score to depend only on its own query and key.
        seed: The random seed for dropout.
        num_heads: The number of query heads. The default is one head, whose attention weights have
            no heads axis. The value `"inputs"` lets the inputs have a heads axis of their own,
            (batch, heads, length, width).
        heads_axis: Whether the returned attention weights have a heads axis. `False` needs
            `num_heads=1`.
        uses_positions: Pass `True` if your projections use their `positions` argument. Calls may
            then pass `positions`, and a call with a query of shape (batch, width) must pass
            `query_offset`.
        use_sinks: Whether each head gets an attention sink: a learned logit that takes part in the
            softmax but has no value. A query's weights then sum to less than 1.
        **kwargs: Standard layer arguments, such as `name` and `dtype`. With `find_masks=False`,
            the layer uses only the masks that reach it, and does not look for those that Keras
            has dropped on the way.

    Examples:
        >>> class Nearest(ka.AttentionBase):
        ...     def score(self, query, key):
        ...         return -keras.ops.sum((query[:, :, None] - key[:, None]) ** 2, axis=-1)
        >>> tuple(Nearest()(np.ones((2, 5, 8)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        *,
        scale: bool | float | str = False,
        dropout: float = 0.0,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        position_bias: Any = None,
        implementation: str = "plain",
        seed: int | None = None,
        num_heads: int | str | None = None,
        heads_axis: bool = True,
        uses_positions: bool = False,
        use_sinks: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = checks.scale(scale, "learned")
        self.dropout = checks.rate("dropout", dropout)
        self.soft_cap = checks.optional_positive("soft_cap", soft_cap)
        self.sliding_window = checks.optional_integer("sliding_window", sliding_window)
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
        self.seed, self.seed_generator = read_seed_option(seed, draws=self.dropout > 0)
        self.position_bias = biases.read_biases(position_bias, self.trainable)
        self.uses_positions = checks.flag("uses_positions", uses_positions)
        self.use_sinks = checks.flag("use_sinks", use_sinks)
        if not checks.flag("heads_axis", heads_axis) and num_heads not in (None, 1):
            checks.refuse("num_heads", "be 1, as `heads_axis` is False", num_heads)
        self.heads_in_inputs, has_count = num_heads == "inputs", num_heads not in (None, "inputs")
        self.num_heads = checks.integer("num_heads", num_heads) if has_count else 1
        self.heads_axis = has_count and heads_axis
        self.input_widths: tuple[int, int, int] | None = None  # of the query, value and key
        if num_heads is not None and overrides(self, "score"):
            raise TypeError(
                f"{type(self).__name__} overrides `score`, which takes tensors with no heads "
                "axis, but this layer has heads. Override `score_heads` instead. Or subclass "
                "`AttentionBase`, and do not pass `num_heads`."
            )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = [tuple(x) for x in (query_shape, value_shape, key_shape or value_shape)]
        if self.heads_in_inputs:
            inputs.check_heads(*shapes)
        sequences = (call_checks.without_heads(self, x) for x in shapes)
        self.input_widths = inputs.read_widths(*sequences)
        self._input_key_heads = shapes[2][1] if len(shapes[2]) == 4 else None
        heads = call_checks.heads_of_weights(self, shapes[0]) or 1
        for bias in (held := biases.members(self.position_bias)):
            biases.build_and_check(bias, heads)
        if not all(part.built for part in sublayers(self)):
            build_sublayers(self)
        if self.implementation != "plain" and isinstance(score := score_of(self), OwnScore):
            specs = projected_specs(self)
            score.check_it_can_be_tiled(self.num_heads, specs.query.shape[3], specs.key.shape[3])
        freeze_parts(self, but=held)

        # The biases, the sinks and the scale end the list of weights, in this order.
        put_last(self, held)
        options = {"trainable": self.trainable, "dtype": self.dtype_policy}
        if self.use_sinks:
            self.sinks = OneWeight("logits", (heads,), 0.0, name="sinks", **options)
        if self.scale == "learned":  # as its logarithm, so that it stays positive
            specs = projected_specs(self)
            width = (specs.query if overrides(self, "attend_heads") else specs.key).shape[-1]
            start = math.log(width**-0.5)
            self.learned_scale = OneWeight("log_scale", (), start, name="learned_scale", **options)

    # The methods that a subclass overrides.

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Compares every query with every key. Override it to define your own score.

        Your override receives tensors that are float32 or wider, with zeros at padded positions.
        The layer applies the scale, biases and masks afterwards.

        A layer with heads must override `score_heads` instead. Unless it is overridden, this
        method projects its arguments and returns their scores.

        Args:
            query: (batch, queries, width).
            key: (batch, keys, width).

        Returns:
            The unscaled scores, (batch, queries, keys). If the layer's attention weights have a
                heads axis, the shape is (batch, heads, queries, keys).
        """
        require_built(self, "score", query, key)
        query, key = (ops.convert_to_tensor(x, self.compute_dtype) for x in (query, key))
        width = call_checks.built_widths(self)[1]
        value = key if width == key.shape[-1] else ops.repeat(0 * key[..., :1], width, axis=-1)
        heads = self.project_query(query, count_from(ops.shape(query)[-2]))
        memory = self.project_memory(key, value, count_from(ops.shape(key)[-2]))
        _, scores = self.attend_heads(Attend(score_of(self), only_scores=True), heads, *memory)
        return scores if call_checks.heads_of_weights(self, query.shape) else ops.squeeze(scores, 1)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        """Projects the queries into heads. The default splits the features evenly among the heads.

        Args:
            query: (batch, queries, width).
            positions: The queries' positions, in the form that a `Rotary` takes: int32, of shape
                (batch or 1, 1, queries, axes).

        Returns:
            The projected queries, (batch, heads, queries, head width).
        """
        return split_heads(query, self.num_heads)

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Projects the keys and values into heads. The default splits the features among the heads.

        The cache and `prepare` store exactly what this method returns.

        Args:
            key: (batch, keys, width).
            value: (batch, keys, width).
            positions: The keys' positions: int32, of shape (batch or 1, 1, keys, axes).

        Returns:
            The pair `(keys, values)`, each of shape (batch, heads, keys, head width). They may have
                fewer heads than the queries; consecutive query heads then share one. Return None
                for the values if the keys also serve as values.
        """
        return split_heads(key, self.num_heads), split_heads(value, self.num_heads)

    @computed_by(lambda _: DotProduct())
    def score_heads(self, query: Tensor, key: Tensor) -> Tensor:
        """Compares the projected queries with the projected keys. The default is the dot product.

        Your override receives tensors that are float32 or wider, with the same number of heads.

        Args:
            query: (batch, heads, queries, head width).
            key: (batch, heads, keys, head width).

        Returns:
            The unscaled scores, (batch, heads, queries, keys).
        """
        return DotProduct()(query, key)

    def attend_heads(
        self, attend: Any, query: Tensor, key: Tensor, value: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Computes attention on the projected queries, keys and values.

        The default returns `attend(query, key, value)`. Override it to transform the tensors before
        or after that call. With `scale=True`, the scale comes from the width of the `query` that
        this method receives, even if you pass `attend` another width.

        Args:
            attend: A function of `(query, key, value)` that computes attention with this call's
                masks, scale and dropout. `attend.is_whole_call` is False if the keys come from a
                cache or from `prepare`.
            query: The result of `project_query`.
            key: The keys from `project_memory`.
            value: The values from `project_memory`, which may be None.

        Returns:
            The pair `(mix, weights)`. The mix is each head's weighted sum of the values,
                (batch, heads, queries, head width). The attention weights may be None if the caller
                did not ask for them.
        """
        return attend(query, key, value)

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        """Combines the heads into the layer's output. The default concatenates them.

        Args:
            mix: Each head's weighted sum of the values, (batch, heads, queries, head width).
            query: The unprojected query that `project_query` received, for example for a gate.

        Returns:
            The output, (batch, queries, width).
        """
        return mix if len(query.shape) == 4 else join_heads(mix)

    # The methods that a subclass inherits.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) + ("query" in kwargs) == 1 and "value" not in kwargs:
            x = args[0] if args else kwargs.pop("query")
            args, kwargs = (x, x), call_checks.self_attention_options(x, kwargs)
        return super().__call__(*args, **kwargs)

    @tappable
    @nan_on_failure
    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        attention_bias: Tensor | None = None,
        query_offset: Tensor | None = None,
        segment_ids: Any = None,
        positions: Tensor | None = None,
    ) -> Any:
        """Computes attention: for each query, a weighted average of the values.

        `layer(x)` is self-attention. It is `layer(x, x)`, with one padding mask for the queries and
        the keys, which you may pass as `mask`.

        A query that is padding, or whose keys are all masked, gets attention weights of zero. Each
        padding mask may also be `True`, which says that nothing in that input is padding.

        Args:
            query: (batch, queries, width), or (batch, width) for one decoder step. A query with a
                batch size of 1 is used for every example of `value`.
            value: (batch, keys, width).
            key: (batch, keys, width). The default is `value`.
            query_mask: (batch, queries), False at padding. The default is the Keras mask of
                `query`.
            value_mask: (batch, keys), False at padding. The default is the Keras mask of `value`.
            key_mask: (batch, keys), False at padding. The default is the Keras mask of `key`.
            attention_mask: True where a query may attend to a key. Its shape is
                (batch, queries, keys) or (batch, heads, queries, keys), and any axis may have size
                1.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether to apply dropout.
            use_causal_mask: Whether to hide the keys that come after each query's position.
            attention_bias: Floats that are added to the scaled scores. A bias of -inf hides a key.
                The shape is (batch, heads, queries, keys), where any axis may have size 1. A layer
                with no heads also takes (batch, queries, keys).
            query_offset: The position of the first query among the keys: an integer, or one integer
                for each example. The default is 0. A query of shape (batch, width) needs it if a
                causal mask, a window, a position bias or rotary embedding applies.
            segment_ids: For packed sequences: integers of shape (batch, length). A query attends
                only to keys with the same id. For cross-attention, pass the pair
                `(query_ids, key_ids)`.
            positions: The positions for rotary embedding in self-attention, in place of 0, 1, 2 and
                so on: integers of shape (batch, length) or (batch, length, axes). Masks, windows
                and position biases ignore them.

        Returns:
            The output, (batch, queries, width). With `return_attention_scores=True`, the pair
                `(output, weights)`. The attention weights are taken before dropout. Their shape is
                (batch, queries, keys), or (batch, heads, queries, keys) if the layer has heads. For
                one decoder step, neither result has a queries axis.
        """
        if self.find_masks:  # Keras passes no masks to an override whose signature lacks them
            value_mask, key_mask = inputs.mask_of(value, value_mask), inputs.mask_of(key, key_mask)
        elif query_mask is None:
            query_mask = True
        named = {"value_mask": value_mask, "key_mask": key_mask}
        masks = {name: mask for name, mask in named.items() if mask is not None}
        call_checks.check_memory(self, value, key, masks, positions, query)
        memory = WholeMemory(*self._project_memory(value, key, masks.values(), None, positions))
        memory.has_padding = bool(masks) or is_ragged(value) or is_ragged(key)
        if query is value and masks and inputs.mask_of(query, query_mask) is None:
            query = without_nan(query, memory.mask, self.compute_dtype)
        return self.attend(
            query,
            memory,
            query_mask=query_mask,
            attention_mask=attention_mask,
            return_attention_scores=return_attention_scores,
            training=training,
            use_causal_mask=use_causal_mask,
            attention_bias=attention_bias,
            query_offset=query_offset,
            segment_ids=segment_ids,
            positions=positions,
        )

    @nan_on_failure
    def prepare(
        self,
        value: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        key_offset: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> PreparedMemory:
        """Projects the keys and values once, so that many calls of `attend` can reuse them.

        A decoder uses this for the encoder's output, its memory, which is the same at every step.
        The layer must be built.

        Args:
            value: (batch, keys, width).
            key: (batch, keys, width). The default is `value`.
            mask: (batch, keys), False at padding. By default, the Keras masks of `value` and `key`
                apply.
            key_offset: The position of the first key, for rotary embedding. Use it to prepare a
                later part of a longer memory. The default is 0.
            positions: The position of every key, for rotary embedding: integers of shape
                (batch, keys) or (batch, keys, axes). They override `key_offset`.

        Returns:
            A `PreparedMemory` to pass to `attend`.
        """
        require_built(self, "prepare", value, key, mask, positions)
        call_checks.check_memory(self, value, key, {"mask": mask}, positions)
        masks = [inputs.mask_of(x, mask) for x in (value, key)]
        offset = None
        if key_offset is not None:
            offset = inputs.read_offset(key_offset, inputs.length_of(value), "key_offset")
        return self._project_memory(value, key, masks, offset, positions)

    @tappable
    @nan_on_failure
    def attend(
        self,
        query: Tensor,
        prepared: PreparedMemory,
        *,
        return_attention_scores: bool = False,
        attention_fn: Callable[..., tuple[Tensor, Tensor]] | None = None,
        **options: Any,
    ) -> Any:
        """Computes attention over keys and values that `prepare` has already projected.

        `layer.attend(query, layer.prepare(value))` equals `layer(query, value)`.

        Args:
            query: (batch, queries, width), or (batch, width) for one decoder step.
            prepared: The result of this layer's `prepare`.
            return_attention_scores: Whether to return the attention weights too.
            attention_fn: A function that replaces the attention between the projections, for this
                call only. It takes `(attend, queries, keys, values)` and returns `(mix, weights)`,
                as the method `attend_heads` does. Calling `attend(queries, keys, values)` inside it
                runs the layer's usual attention.
            **options: `query_mask`, `attention_mask`, `training`, `use_causal_mask`,
                `attention_bias`, `query_offset`, `segment_ids` and the queries' `positions`, as
                `call` describes them.

        Returns:
            The output, or the pair `(output, weights)` if `return_attention_scores` is true.
        """
        memory = prepared
        if not isinstance(prepared, WholeMemory):
            require_built(self, "attend", query, prepared, options)
            memory = PreparedMemory.read(prepared)
            check_made_by(self, "prepare", "prepared", memory)
        options["query_mask"] = inputs.mask_of(query, options.get("query_mask"))
        given = QueryOptions(return_attention_scores=return_attention_scores, **options)
        call_checks.check_query(self, static_shape(query), tuple(memory.mask.shape), given)
        offset = None
        if given.query_offset is not None and call_checks.needs_offset(self, given):
            offset = inputs.read_offset(given.query_offset, inputs.length_of(query))
        return self._attend(query, memory, given._replace(query_offset=offset), None, attention_fn)

    def get_initial_state(self, prepared: PreparedMemory) -> tuple[Tensor, ...]:
        """Returns the state to pass to the first `attend_step`.

        The state is an empty tuple, except in layers such as `StatefulAttention` that keep one.

        Args:
            prepared: The result of this layer's `prepare`.
        """
        return ()

    def attend_step(
        self, query: Tensor, prepared: PreparedMemory, state: tuple[Tensor, ...], **options: Any
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
        """Computes attention for one step of a recurrent decoder, and updates the layer's state.

        Args:
            query: (batch, width).
            prepared: The result of this layer's `prepare`.
            state: The state from `get_initial_state`, or from the previous step.
            **options: The keyword arguments of `attend`.

        Returns:
            The tuple `(output, weights, state)`. The attention weights may be None unless you pass
                `return_attention_scores=True`.
        """
        result = self.attend(query, prepared, **options)
        output, weights = result if options.get("return_attention_scores") else (result, None)
        return output, weights, state

    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> KeyValueCache:
        """Creates an empty key-value cache for `step`. The layer must be built.

        Args:
            batch_size: The number of sequences.
            max_length: The number of positions that the cache holds for each sequence.

        Returns:
            A `KeyValueCache`.
        """
        require_built(self, "init_cache", batch_size, max_length)
        specs = projected_specs(self)
        batch = checks.integer_or_tensor("batch_size", batch_size, minimum=0)
        length = checks.integer_or_tensor("max_length", max_length)
        slots = batch, self._input_key_heads or specs.key.shape[1], length
        key, value = (
            None if x is None else ops.zeros((*slots, x.shape[3]), x.dtype)
            for x in (specs.key, specs.value)
        )
        mask, index = ops.zeros((batch, length), "bool"), ops.zeros((batch,), "int32")
        return KeyValueCache(key, value, mask, index)

    @tappable
    @nan_on_failure
    def step(
        self,
        x: Tensor,
        cache: KeyValueCache,
        mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        *,
        training: bool | None = None,
        return_attention_scores: bool = False,
        segment_ids: Any = None,
        value: Tensor | None = None,
        key: Tensor | None = None,
        value_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Computes causal self-attention for the next positions, using a key-value cache.

        Stepping past the cache's `max_length` raises an error. Code compiled with XLA cannot raise,
        so its output is NaN instead. A cache never fills if the layer has a `sliding_window` and
        `max_length` is at least that window.

        Args:
            x: The new positions: (batch, steps, width), or (batch, width) for a single one.
            cache: The cache from `init_cache`, or from the previous `step`. It is not modified.
            mask: (batch, steps), False at padding. The cache remembers the mask, so prompts of
                different lengths can share a batch if you pad them on the left.
            attention_bias: Floats that are added to the scaled scores, as in `call`. Its keys axis
                has one entry for each of the cache's `max_length` slots.
            training: Whether to apply dropout.
            return_attention_scores: Whether to return the attention weights too.
            segment_ids: For packed sequences: the ids of all the positions so far, including the
                new ones. The cache does not store ids.
            value: The values at the new positions. The default is `x`.
            key: The keys at the new positions. The default is `value`.
            value_mask: The padding mask of `value` and `key`. The default is `mask`.
            positions: The positions of the new steps only, for rotary embedding. By default they
                continue from the number of positions that the cache has seen.

        Returns:
            The pair `(output, cache)`, with the updated cache. With `return_attention_scores=True`,
                the tuple `(output, cache, weights)`. The weights' last axis has one entry for each
                slot of the cache.
        """
        require_built(self, "step", x, cache, mask, attention_bias, segment_ids, value, key)
        cache, mask = KeyValueCache.read(cache), inputs.mask_of(x, mask)
        value = x if value is None else value
        value_mask = mask if value_mask is None else inputs.mask_of(value, value_mask)
        check_made_by(self, "init_cache", "cache", cache)
        masks, slots = {"mask": mask, "value_mask": value_mask}, tuple(cache.mask.shape)
        call_checks.check_step(self, x, value, value if key is None else key, masks, slots)
        named = {
            "attention_bias": attention_bias,
            "query_offset": cache.index,
            "positions": positions,
        }
        for name, option in named.items():
            if option is not None:
                call_checks.check_option(self, name, option, static_shape(x), slots)
        new = self._project_memory(value, key, [value_mask], cache.index, positions)
        for bias in filter(biases.hides, biases.members(self.position_bias)):
            length = ops.shape(cache.mask)[1]
            new = new._replace(key=biases.expect_no_lookahead(bias, length, then=new.key))
        view = CacheView(cache, new, self.sliding_window)
        options = QueryOptions(
            query_mask=mask,
            attention_bias=view.by_key(attention_bias),
            query_offset=cache.index,
            segment_ids=view.segments(segment_ids),
            use_causal_mask=True,
            return_attention_scores=return_attention_scores,
            training=training,
            positions=positions,
        )
        if x is value and value_mask is not None and mask is None:
            x = without_nan(x, new.mask, self.compute_dtype)
        result = self._attend(x, view.memory, options, view.positions)
        output, *weights = result if return_attention_scores else (result,)
        return nan_unless(view.fits, output), view.after, *map(view.by_slot, weights)

    # What `call`, `prepare`, `attend` and `step` share, once their arguments are checked.

    def _project_memory(
        self, value: Any, key: Any, masks: Collection[Any], offset: Tensor, positions: Any
    ) -> PreparedMemory:
        keys, values, mask = inputs.read_memory(value, key, masks, self.compute_dtype)
        at = read_positions(positions, offset, value, dynamic_shape(keys)[-2])
        keys, values = call_checks.projected_memory(self, keys, values, at)
        if mask is None:  # a compiled loop needs one structure to carry
            batch, _, length, _ = dynamic_shape(keys)
            mask = ops.ones((batch, length), "bool")
        return PreparedMemory(keys, values, mask)

    def _attend(
        self,
        query: Any,
        memory: PreparedMemory,
        options: QueryOptions,
        key_positions: Tensor | None,
        attention_fn: Any = None,
    ) -> Any:
        examples, _, keys, _ = dynamic_shape(memory.key)
        x, mask = inputs.read_query(query, options.query_mask, self.compute_dtype, examples)
        batch, *_, queries, _ = dynamic_shape(x)
        heads = call_checks.heads_of_weights(self, x.shape)
        shape = (batch, heads or 1, queries, keys)

        scale = self.scale or None
        if scale == "learned":
            scale = ops.exp(ops.cast(self.learned_scale.log_scale, wide_dtype(self.compute_dtype)))
        attend = Attend(
            score_of(self),
            scale,
            modifiers_of(
                options._replace(query_mask=mask),
                shape,
                self.compute_dtype,
                sliding_window=self.sliding_window,
                soft_cap=self.soft_cap,
                position_bias=self.position_bias,
                key_mask=memory.mask if getattr(memory, "has_padding", True) else None,
                key_positions=key_positions,
            ),
            draw_dropout(self.seed_generator, self.dropout, shape) if options.training else None,
            self.implementation,
            needs_weights=bool(options.return_attention_scores),
            sinks=self.sinks.logits if self.use_sinks else None,
            attend_heads=self.attend_heads if overrides(self, "attend_heads") else None,
            is_whole_call=isinstance(memory, WholeMemory),
        )
        at = read_positions(options.positions, options.query_offset, query, queries)
        projected = call_checks.projected_query(self, x, at), memory.key, memory.value
        mix, weights = attention_fn(attend, *projected) if attention_fn else attend(*projected)
        output = ops.cast(self.project_output(mix, x), self.compute_dtype)
        # Later layers would misread the mask of an output that has a heads axis.
        output = inputs.shaped_like(query, output, mask if len(x.shape) == 3 else None)
        if not options.return_attention_scores:
            return output
        weights = ops.squeeze(weights, 2) if len(static_shape(query)) == 2 else weights
        return output, weights if heads else ops.squeeze(weights, 1)

    # The methods that Keras calls.

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        value_shape = value_shape or query_shape
        last_axes = tuple(value_shape[-1:])
        if any(overrides(self, x) for x in ("project_memory", "attend_heads", "project_output")):
            if not self.built:
                self.build(query_shape, value_shape, key_shape)
            last_axes = projected_specs(self).output.shape[2:]
        return (inputs.output_batch(query_shape, value_shape), *query_shape[1:-1], *last_axes)

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        """Returns the shape of the attention weights, for a query and a value of these shapes."""
        heads = (self.num_heads,) if self.heads_axis else ()
        keys = call_checks.without_heads(self, value_shape)[1]
        return (inputs.output_batch(query_shape, value_shape), *heads, *query_shape[1:-1], keys)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(type(self).call, args, kwargs)
        options, query = QueryOptions.among(given), given["query"]
        masks = {name: given.get(name) for name in ("value_mask", "key_mask")}
        value, key = given["value"], given.get("key")
        memory = call_checks.check_memory(self, value, key, masks, options.positions, query)
        call_checks.check_query(self, static_shape(query), memory, options)
        return output_spec(self, given, None if len(query.shape) == 4 else options.query_mask)

    def get_config(self) -> dict[str, Any]:
        # A subclass usually fixes these three, so they are saved only if its constructor got them.
        fixed = ("num_heads", "heads_axis", "uses_positions")
        config = {name: x for name, x in super().get_config().items() if name not in fixed}
        return config | {
            name: x for name, x in self._constructor_arguments.items() if name in fixed
        }


def without_nan(query: Any, mask: Tensor, dtype: str) -> Tensor:
    """If only the keys have a mask, padding makes queries, whose NaN would reach the gradients."""
    if is_ragged(query) or len(query.shape) == 2 or (on_tensorflow() and not is_taped()):
        return query
    return clear_overflow(ops.convert_to_tensor(query, dtype), mask)


def output_spec(layer: Any, given: dict[str, Any], mask: Any) -> Any:
    """The symbolic result of calling `layer` with these arguments."""
    shapes, dtype = (tuple(given["query"].shape), tuple(given["value"].shape)), layer.compute_dtype
    output = inputs.spec_like(given["query"], layer.compute_output_shape(*shapes), dtype, mask)
    return (
        (output, weights_spec(layer, *shapes)) if given.get("return_attention_scores") else output
    )
