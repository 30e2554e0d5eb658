"""The private part of `AttentionBase`: it runs the projections, infers shapes and builds masks."""

import functools
import inspect
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.expected import Expected
from keras_attention._arguments.positions import read_positions
from keras_attention._arguments.request import MemoryArguments, QueryArguments
from keras_attention._arguments.segments import read_segments
from keras_attention._backend.keras_private import sublayers
from keras_attention._backend.portable import per_key, per_query
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    dynamic_shape,
    infer_shapes,
    static_shape,
    wide_dtype,
)
from keras_attention._base.attend import Attend
from keras_attention._base.held_biases import HeldBiases
from keras_attention._base.layer import freeze_parts
from keras_attention._base.memory import Layout, PreparedMemory
from keras_attention._base.own_score import OwnScore
from keras_attention._base.scale import LearnedScale
from keras_attention._base.seeds import draw_dropout
from keras_attention._base.sinks import Sinks
from keras_attention._core.heads import transposed
from keras_attention._core.masks import clear_padding
from keras_attention._core.modifiers import Band, Bias, Mask, SoftCap
from keras_attention._core.positions import positions
from keras_attention._core.problem import Modifier, Score
from keras_attention._core.substitution import CurrentWeights

FROM_INPUTS = "inputs"
# The methods that make a mechanism, with how many arguments each takes after `self`.
METHODS = {
    "project_query": 2,
    "project_memory": 3,
    "score_heads": 2,
    "attend_heads": 4,
    "project_output": 2,
}


class Mechanism:
    """A layer's internal state, kept here so that it cannot clash with a subclass's attributes."""

    def __init__(
        self,
        kind: type,
        base: type,
        num_heads: int | str | None,
        heads_axis: bool,
        uses_positions: bool,
        use_sinks: bool,
        position_bias: Any,
        implementation: str,
    ) -> None:
        self.base: Any = base
        self.methods: Any = base if num_heads is None else class_with_methods(kind, base)
        self.is_custom = num_heads is not None and not is_built_in(kind, base)
        self.has_projections, from_inputs = num_heads is not None, num_heads == FROM_INPUTS
        self.heads = (
            1 if num_heads is None or from_inputs else checks.integer("num_heads", num_heads)
        )
        if not checks.flag("heads_axis", heads_axis) and num_heads != 1:
            checks.refuse("num_heads", "be 1, as `heads_axis` is False", num_heads)
        shows_heads = self.has_projections and heads_axis and not from_inputs
        uses_positions = checks.flag("uses_positions", uses_positions)
        self.expected = Expected(self.heads if shows_heads else None, from_inputs, uses_positions)
        self.biases = HeldBiases(position_bias)
        self.uses_positions = uses_positions or bool(self.biases.layers)
        self.use_sinks = checks.flag("use_sinks", use_sinks)
        self.may_tile = self.has_projections or implementation != "plain"
        self.options = {"num_heads": num_heads}  # for the config, which leaves out defaults
        self.options |= {} if heads_axis else {"heads_axis": False}
        self.options |= {"uses_positions": True} if uses_positions else {}
        self.input_heads: Any = 1  # the number of heads in the keys that `build` was given
        self._layouts: dict[str, Layout] = {}  # by compute dtype

    def build(self, layer: Any, query: Shape, value: Shape, key: Shape) -> None:
        self.expected.build(query, value, key)
        self.input_heads = key[1] if len(key) == 4 else 1
        if self.is_custom or any(not part.built for part in sublayers(layer)):
            # A trial run reports mistakes early. It also builds the sublayers, as loading needs.
            self._run_on(layer, *(ops.ones(x.shape, x.dtype) for x in self._one_position(layer)))
        score = self.score(layer)
        if isinstance(score, OwnScore) and layer.implementation != "plain" and self.may_tile:
            layout = self.layout(layer)
            score.check_it_can_be_tiled(self.heads, layout.query_width, layout.key_width)
        freeze_parts(layer)
        self.biases.attach(layer, self.expected.heads_of(query) or 1)
        options = {"trainable": layer.trainable, "dtype": layer.dtype_policy}
        if self.use_sinks:
            layer.sinks = Sinks(self.expected.heads_of(query) or 1, name="sinks", **options)
        if layer.scale == "learned":
            layout = self.layout(layer)
            start = (layout.query_width if self.own_attend(layer) else layout.key_width) ** -0.5
            layer.learned_scale = LearnedScale(start, name="learned_scale", **options)
            layer.learned_scale.build()

    def score(self, layer: Any) -> Score:
        score_heads = self.methods.score_heads if self.has_projections else None
        if make := getattr(score_heads, "make_score", None):
            return make(layer)
        return OwnScore(CurrentWeights(layer.weights), None, layer, score_heads)

    def own_attend(self, layer: Any) -> Any:
        """The layer's `attend_heads` if it overrides that method, and otherwise None."""
        method = self.methods.attend_heads
        return None if method is self.base.attend_heads else functools.partial(method, layer)

    def scores_of(self, layer: Any, query: Tensor, key: Tensor) -> Tensor:
        """Projects `query` and `key`, and returns their scores, (batch, heads, queries, keys)."""
        width = self.expected.value_width
        value = (
            key if width == key.shape[-1] else ops.zeros((*ops.shape(key)[:-1], width), key.dtype)
        )
        heads = self.methods.project_query(layer, query, positions(ops.shape(query)[-2]))
        memory = self.methods.project_memory(layer, key, value, positions(ops.shape(key)[-2]))
        attend = Attend(self.score(layer), own=self.own_attend(layer), only_scores=True)
        return attend(heads, *memory)[1]

    def layout(self, layer: Any) -> Layout:
        """The projections' shapes and dtypes, inferred from one position once for each dtype."""
        dtype, expected = layer.compute_dtype, self.expected
        if not self.has_projections:
            widths = expected.query_width, expected.key_width, expected.value_width
            return Layout(1, *widths, widths[2:], dtype, dtype)
        if dtype not in self._layouts:
            if expected.query_width is None:
                refuse_unfinished_build(layer, "num_heads")
            query, key, value, output = infer_shapes(
                lambda *x: self._run_on(layer, *x), *self._one_position(layer)
            )
            self._layouts[dtype] = Layout(
                None if expected.heads_in_inputs else key.shape[1],
                query.shape[-1],
                key.shape[-1],
                None if value is None else value.shape[-1],
                output.shape[2:],
                key.dtype,
                None if value is None else value.dtype,
            )
        return self._layouts[dtype]

    def _one_position(self, layer: Any) -> list[Any]:
        widths = self.expected.query_width, self.expected.key_width, self.expected.value_width
        return [keras.KerasTensor((1, 1, width), layer.compute_dtype) for width in widths]

    def _run_on(self, layer: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
        """Runs the layer, and returns the projected query, key and value, and then the output."""
        value = key if key.shape[-1] == value.shape[-1] else value  # as in a call with no `key`
        heads = self.methods.project_query(layer, query, positions(1))
        memory = self.methods.project_memory(layer, key, value, positions(1))
        self.check_projections(heads, memory)
        mix, _ = Attend(self.score(layer), own=self.own_attend(layer))(heads, *memory)
        return [heads, *memory, self.methods.project_output(layer, mix, query)]

    def check_projections(self, query: Tensor, memory: Any) -> None:
        if self.expected.heads_in_inputs:
            return
        if len(query.shape) != 4 or query.shape[1] != self.heads:
            rule = f"have shape (batch, {self.heads} heads, queries, width)"
            checks.refuse_shape("project_query(query, positions)", rule, query.shape)
        name = "project_memory(key, value, positions)"
        if not isinstance(memory, tuple | list) or len(memory) != 2:
            checks.refuse(name, "be a pair: the keys, and the values or None", type(memory))
        for x in memory:
            if x is not None and (len(x.shape) != 4 or x.shape[1] != memory[0].shape[1]):
                rule = "give keys and values of shape (batch, heads, keys, width), with equal heads"
                checks.refuse_shape(name, rule, x.shape)

    def changes_width(self) -> bool:
        """Whether the output may have another width than the values."""
        return any(
            getattr(self.methods, x) is not getattr(self.base, x)
            for x in ("project_memory", "project_output")
        )

    def is_positional(self, layer: Any) -> bool:
        return self.uses_positions or layer.sliding_window is not None

    def prepare(
        self,
        layer: Any,
        given: MemoryArguments,
        offset: Tensor | None,
        checks_offset: bool = True,
        given_positions: Tensor | None = None,
    ) -> PreparedMemory:
        key, value, mask = given.read(layer.compute_dtype)
        batch, *_, keys, _ = dynamic_shape(key)
        offset = inputs.read_offset(offset, keys, "key_offset") if checks_offset else offset
        at = positions(keys, offset)
        if given_positions is not None:
            at = read_positions(given_positions, keys, one_step=len(given.shapes[0]) == 2)
        key, value = self.methods.project_memory(layer, key, value, at)
        return PreparedMemory(key, value, ops.ones((batch, keys), "bool") if mask is None else mask)

    def attend(
        self,
        layer: Any,
        asked: QueryArguments,
        memory: PreparedMemory,
        key_positions: Tensor | None = None,
        attention_fn: Any = None,
    ) -> Any:
        """Finishes a call whose keys and values are already projected."""
        attend = self.read(layer, asked, memory.key, memory.mask, key_positions)
        queries = self.methods.project_query(layer, attend.query, attend.positions)
        mix, weights = (attention_fn or Attend.__call__)(attend, queries, memory.key, memory.value)
        output = self.methods.project_output(layer, mix, attend.query)
        return self.result(layer, asked, attend, output, weights)

    def result(
        self, layer: Any, asked: QueryArguments, attend: Attend, output: Tensor, weights: Tensor
    ) -> Any:
        # Later layers would misread a mask on an output that has a heads axis.
        mask = None if len(attend.query.shape) == 4 else attend.query_mask
        has_heads = bool(self.expected.heads_of(attend.query.shape))
        return asked.result(ops.cast(output, layer.compute_dtype), weights, mask, has_heads)

    def read(
        self,
        layer: Any,
        given: QueryArguments,
        key: Tensor,
        key_mask: Tensor | None,
        key_positions: Tensor | None = None,
    ) -> Attend:
        """Collects a call's masks, biases, scale and dropout in an `Attend`.

        `key` may be projected or not, as only its batch size and length are used. The keys'
        positions are 0, 1, 2… unless `key_positions` is given.
        """
        query, mask = inputs.read_sequence(given.query, given.query_mask, layer.compute_dtype)
        examples, *_, keys, _ = dynamic_shape(key)
        if query.shape[0] == 1:
            query, mask = (inputs.for_each_example(x, examples) for x in (query, mask))
        batch, *_, queries, _ = dynamic_shape(query)
        shape = (batch, self.expected.heads_of(query.shape) or 1, queries, keys)

        offset, window = given.query_offset, layer.sliding_window
        from_zero = offset is None and key_positions is None
        if given.use_causal_mask or self.is_positional(layer):
            offset = inputs.read_offset(offset, queries)
            key_positions = transposed(positions(keys)) if key_positions is None else key_positions
        at = positions(queries, offset)

        modifiers: list[Modifier] = []
        if key_mask is not None:
            modifiers.append(Mask(per_key(key_mask)))
        if mask is not None:
            modifiers.append(Mask(per_query(mask)))
        if given.use_causal_mask or window:
            modifiers.append(Band.of(at, key_positions, given.use_causal_mask, window, from_zero))
        if given.segment_ids is not None:
            modifiers.append(read_segments(given.segment_ids, queries, keys))
        if given.attention_mask is not None:
            modifiers.append(Mask(inputs.read_pairwise(given.attention_mask, "bool", shape)))
        if layer.soft_cap:
            modifiers.append(SoftCap(layer.soft_cap))
        if given.attention_bias is not None:
            dtype = wide_dtype(layer.compute_dtype)
            modifiers.append(Bias(inputs.read_pairwise(given.attention_bias, dtype, shape)))
        if self.biases.layers:
            if not self.biases.is_attached:
                refuse_unfinished_build(layer, "position_bias")
            modifiers += self.biases.modifiers(at, key_positions)

        scale = layer.scale or None
        if scale == "learned":
            if not hasattr(layer, "learned_scale"):
                refuse_unfinished_build(layer, 'scale="learned"')
            scale = layer.learned_scale.factor()
        if self.use_sinks and not hasattr(layer, "sinks"):
            refuse_unfinished_build(layer, "use_sinks")
        if given.positions is not None:  # this comes last, as masks and biases must ignore them
            at = read_positions(given.positions, queries, len(static_shape(given.query)) == 2)
        return Attend(
            self.score(layer),
            scale,
            tuple(modifiers),
            draw_dropout(layer.seed_generator, layer.dropout, shape) if given.training else None,
            layer.implementation if self.may_tile else "plain",
            needs_weights=bool(given.return_attention_scores),
            sinks=layer.sinks.logits if self.use_sinks else None,
            own=self.own_attend(layer),
            query=clear_padding(query, mask),
            query_mask=mask,
            positions=at,
        )


def is_built_in(kind: type, base: type) -> bool:
    """Whether `kind` is, or derives from, a layer of this package other than `base`."""
    parents = kind.__mro__[: kind.__mro__.index(base)]
    return any(parent.__module__.startswith("keras_attention.") for parent in parents)


def class_with_methods(kind: type, base: type) -> type:
    """The class whose `METHODS` are called, for a layer that has passed `num_heads`.

    That is normally `kind` itself. But a user's subclass of a built-in layer may use one of these
    names for something else, with another signature. The nearest parent whose signatures fit is
    used then.
    """

    def takes(method: Any, count: int) -> bool:
        try:
            inspect.signature(method).bind(*range(1 + count))
        except TypeError:
            return False
        return True

    if not is_built_in(kind, base):
        return kind
    return next(
        parent
        for parent in kind.__mro__
        if issubclass(parent, base)
        and all(takes(getattr(parent, x), n) for x, n in METHODS.items())
    )


def refuse_unfinished_build(layer: Any, option: str) -> None:
    raise ValueError(
        f"`{option}` needs {type(layer).__name__}.build to end with "
        "`super().build(query_shape, value_shape, key_shape)`."
    )
