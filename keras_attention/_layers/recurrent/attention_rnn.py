"""A recurrent decoder with attention inside its recurrence."""

import functools
from typing import Any, Self

import keras
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._arguments import inputs as arguments
from keras_attention._arguments.failures import nan_on_failure
from keras_attention._arguments.options import by_name
from keras_attention._backend.keras_private import deserialize_part, set_keras_mask
from keras_attention._backend.tensors import (
    Nest,
    Shape,
    Tensor,
    infer_shapes,
    static_shape,
    wide_dtype,
)
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import freeze_parts, register, require_built
from keras_attention._base.memory import PreparedMemory
from keras_attention._base.own_score import overrides
from keras_attention._base.padding.layer import SequenceLayer
from keras_attention._core.masks import clear_padding, keep_rows
from keras_attention._hooks.tap import tappable
from keras_attention._layers.recurrent import cells
from keras_attention._layers.recurrent.loop import by_step, run_steps
from keras_attention._layers.recurrent.state_shapes import state_specs


@register
class AttentionRNN(SequenceLayer):
    """A recurrent decoder that attends to an encoder's output, its memory, at every step.

        context = attention(h, memory)
        cell_output, states = cell([input, context], states)
        output = [cell_output, context]

    It is the decoder of Bahdanau, Cho and Bengio (2014). The query h is the top cell's hidden state
    from the previous step, and brackets mean concatenation. A padded step leaves the states
    unchanged and gets an output of zeros.

    Args:
        cell: A Keras RNN cell, such as `keras.layers.GRUCell(64)`, or a list of cells to stack.
        attention: An attention layer that derives from `AttentionBase`, such as
            `BahdanauAttention(64)`.
        input_feeding: Whether to run the cell before the attention, as Luong et al. (2015) do. The
            cell then reads `[input, previous context]`, and its new output is the query. The
            context becomes one more state, after the cell's states.
        return_state: Whether to return the final states after the output.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> rnn = ka.AttentionRNN(keras.layers.GRUCell(16), ka.BahdanauAttention(16))
        >>> targets, memory = np.ones((2, 5, 3)), np.ones((2, 7, 8))
        >>> output, weights = rnn(targets, memory, return_attention_scores=True)
        >>> tuple(output.shape), tuple(weights.shape)
        ((2, 5, 24), (2, 5, 7))
    """

    _input_width: Any
    _context_width: Any

    def __init__(
        self,
        cell: Any,
        attention: AttentionBase,
        *,
        input_feeding: bool = False,
        return_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for member in cell if isinstance(cell, list | tuple) and cell else [cell]:
            if isinstance(member, keras.layers.RNN) or not hasattr(member, "state_size"):
                checks.refuse("cell", "be an RNN cell, such as `keras.layers.GRUCell(64)`", cell)
        if not isinstance(attention, AttentionBase):
            rule = "be a layer that derives from `AttentionBase`, such as `BahdanauAttention(64)`"
            checks.refuse("attention", rule, attention)
        if isinstance(cell, list | tuple):
            cell = keras.layers.StackedRNNCells(list(cell), dtype=self.dtype_policy)
        self.cell = cell
        self.attention = attention
        self.input_feeding = checks.flag("input_feeding", input_feeding)
        self.return_state = checks.flag("return_state", return_state)
        freeze_parts(self)

    def build(self, inputs_shape: Any, memory_shape: Any, key_shape: Any = None) -> None:
        self._check_shapes(inputs_shape, memory_shape)
        width = (cells.output_size if self.input_feeding else cells.top_state_size)(self.cell)
        shapes = [(inputs_shape[0], width), tuple(memory_shape)]
        if not self.attention.built:
            self.attention.build(*shapes, *([] if key_shape is None else [tuple(key_shape)]))
        context_shape = self.attention.compute_output_shape(*shapes)
        if len(context_shape) != 2:
            rule = "give one vector for each query, so its `output_shape` can have one axis only"
            checks.refuse_shape("attention", rule, context_shape)
        self._input_width, self._memory_width = inputs_shape[-1], memory_shape[-1]
        self._query_width, self._context_width = width, context_shape[-1]
        if not self.cell.built:
            self.cell.build((inputs_shape[0], self._input_width + self._context_width))
        if regularizer := self.attention.activity_regularizer:
            # Keras applies this regularizer only in `__call__`, which the steps bypass.
            self._activity = keras.layers.Identity(
                activity_regularizer=regularizer, dtype=self.attention.dtype_policy
            )

    def get_initial_state(
        self, batch_size: Tensor, prepared: PreparedMemory | None = None
    ) -> list[Nest]:
        """Creates the states to pass to the first `step`.

        Args:
            batch_size: The number of sequences.
            prepared: The result of `rnn.attention.prepare(memory)`. It is needed only if the
                attention has a state, as a `StatefulAttention` does.

        Returns:
            A list that starts with the cell's states. With `input_feeding`, a context of zeros
                comes next. The attention's state, if it has one, comes last.
        """
        arguments.check_concrete("get_initial_state", batch_size, prepared)
        states = cells.initial_states(self.cell, batch_size)
        if self.input_feeding:
            require_built(self, "get_initial_state")
            states.append(ops.zeros((batch_size, self._context_width)))
        states = tree.map_structure(lambda x: ops.convert_to_tensor(x, self.compute_dtype), states)
        if not self._attention_has_state:
            return states
        return [*states, *self.attention.get_initial_state(PreparedMemory.read(prepared))]

    @tappable
    @nan_on_failure
    def call(
        self,
        inputs: Tensor,
        memory: Tensor,
        initial_state: Nest = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        key: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Any:
        """Runs the decoder over a whole sequence of inputs.

        Args:
            inputs: The decoder's inputs, (batch, steps, width).
            memory: The sequence to attend to, (batch, keys, width), usually an encoder's output.
            initial_state: A list of states in the order of `get_initial_state`. It may hold just
                the cell's states, such as an encoder's final states.
            inputs_mask: (batch, steps), False at padding. The default is the Keras mask of
                `inputs`.
            memory_mask: (batch, keys), False at padding. The default is the Keras mask of `memory`.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether the cell and the attention run in training mode, with dropout.
            key: The attention's keys, (batch, keys, width). The default is `memory`.
            key_mask: (batch, keys), False at padding. The default is the Keras mask of `key`.
            attention_mask: (batch, steps, keys), True where a step may attend to a key. It may have
                a heads axis after the batch.
            attention_bias: Floats that are added to the attention's scaled scores. The shape is
                that of the attention weights, where any axis may have size 1.

        Returns:
            The output, (batch, steps, cell width + context width). With `return_state` or
                `return_attention_scores`, a tuple of the output, then each final state, then the
                attention weights, as requested. The weights are (batch, steps, keys), or
                (batch, heads, steps, keys) if the attention has heads.
        """
        if self.find_masks:  # Keras passes no masks to an override whose signature lacks them
            inputs_mask = arguments.mask_of(inputs, inputs_mask)
        masks = {"inputs_mask": inputs_mask, "memory_mask": memory_mask, "key_mask": key_mask}
        pairwise = {"attention_mask": attention_mask, "attention_bias": attention_bias}
        self._check_call(inputs, memory, initial_state, key=key, **masks, **pairwise)
        x, mask = arguments.read_sequence(inputs, inputs_mask, self.compute_dtype)
        prepared = self.attention.prepare(
            memory, key, arguments.joined_mask([memory_mask, key_mask])
        )
        batch, steps, _ = ops.shape(x)
        states = self._read_states("initial_state", initial_state, batch, prepared)

        shape = (batch, cells.output_size(self.cell) + self._context_width)
        weights_shape = self.attention.compute_weights_shape(shape, ops.shape(prepared.mask))
        score_dtype = wide_dtype(self.attention.compute_dtype)
        specs = [(shape, self.compute_dtype), (weights_shape, score_dtype)]
        sequences = {
            "x": clear_padding(x, mask),
            "query_mask": mask,
            "attention_mask": by_step(attention_mask, "bool", steps),
            "attention_bias": by_step(attention_bias, score_dtype, steps),
        }
        step = functools.partial(
            self._step,
            prepared=prepared,
            training=training,
            return_attention_scores=return_attention_scores,
        )
        generator = self.attention.seed_generator if training else None
        with cells.fresh_dropout_masks(self.cell, training, x):
            if training:
                # Makes the cell draw its masks now: inside a graph's loop they could not be kept.
                blank = ops.zeros((batch, self._input_width + self._context_width))
                cells.advance(self.cell, blank, states[: len(cells.widths(self.cell))], training)
            states, (output, *weights) = run_steps(
                self, step, states, sequences, specs[: 1 + return_attention_scores], generator
            )

        if hasattr(self, "_activity"):
            self._activity(output[..., -self._context_width :])
        output = arguments.shaped_like(inputs, output, mask)
        return self._result(output, states, [ops.moveaxis(w, 1, -2) for w in weights])

    @tappable
    def step(
        self,
        x: Tensor,
        states: Nest,
        prepared: PreparedMemory,
        *,
        query_offset: Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Runs the decoder for one step, for use in a decoding loop of your own.

        Args:
            x: This step's input, (batch, width).
            states: The states from `get_initial_state`, or from the previous `step`.
            prepared: The result of `rnn.attention.prepare(memory, mask=memory_mask)`.
            query_offset: The number of this step, counted from 0. It is required if the attention
                has a sliding window, a position bias or rotary embedding.
            training: Whether the cell and the attention run in training mode, with dropout.
            return_attention_scores: Whether to return the attention weights too.
            attention_mask: This step's part of the `attention_mask` of `call`, with a steps axis of
                size 1.
            attention_bias: This step's part of the `attention_bias` of `call`, with a steps axis of
                size 1.

        Returns:
            The pair `(output, states)`. With `return_attention_scores=True`, the tuple
                `(output, states, weights)`.
        """
        require_built(self, "step", x, states, prepared)
        shape, mask = static_shape(x), arguments.mask_of(x, None)
        if len(shape) != 2:
            checks.refuse_shape("x", "be one step, of shape (batch, width)", shape)
        arguments.check_width("x", shape, self._input_width)
        self._check_states("states", states, shape[0])
        x = clear_padding(ops.convert_to_tensor(x, self.compute_dtype), mask)
        with cells.fresh_dropout_masks(self.cell, training, x):
            states, (output, *weights) = self._step(
                self._read_states("states", states, ops.shape(x)[0], prepared),
                x,
                prepared,
                query_mask=mask,
                query_offset=query_offset,
                training=training,
                return_attention_scores=return_attention_scores,
                attention_mask=attention_mask,
                attention_bias=attention_bias,
            )
        set_keras_mask(output, mask)
        return output, states, *weights

    def _step(
        self, states: list[Nest], x: Tensor, prepared: PreparedMemory, **options: Any
    ) -> tuple[list[Nest], list[Tensor]]:
        """Returns the new states, and a list of the output and, if requested, the weights."""
        training, mask = options["training"], options.get("query_mask")
        count = len(cells.widths(self.cell))
        own, looked = states[:count], tuple(states[count + self.input_feeding :])

        def read(query: Tensor) -> Any:
            return self.attention.attend_step(query, prepared, looked, **options)

        def join(*parts: Tensor) -> Tensor:
            return ops.concatenate([ops.cast(part, self.compute_dtype) for part in parts], axis=-1)

        if self.input_feeding:
            output, new = cells.advance(self.cell, join(x, states[count]), own, training)
            context, weights, looked = read(output)
            new = [*new, context]
        else:
            context, weights, looked = read(cells.top_state(self.cell, own))
            output, new = cells.advance(self.cell, join(x, context), own, training)
        outputs = [clear_padding(join(output, context), mask), weights]
        new = tree.map_structure(functools.partial(keep_rows, mask), [*new, *looked], states)
        return new, outputs[: 1 + options["return_attention_scores"]]

    @property
    def _attention_has_state(self) -> bool:
        return overrides(self.attention, "get_initial_state")

    def _state_widths(self) -> list[Nest]:
        """The widths of the cell's states and of any fed-back context."""
        return cells.widths(self.cell) + [self._context_width] * self.input_feeding

    def _read_states(self, name: str, given: Nest, batch: Tensor, prepared: PreparedMemory) -> Any:
        """Arranges `given` as `get_initial_state` does, which also supplies any missing states."""
        flat, layout = [] if given is None else tree.flatten(given), self._state_widths()
        rows = batch if isinstance(batch, int) else None
        specs: list[Any] = [((rows, width), self.compute_dtype) for width in tree.flatten(layout)]
        if self._attention_has_state:
            own = state_specs(self.attention, prepared)
            specs += own
            layout += [0] * len(own)
        arguments.check_states(name, flat, [shape for shape, _ in specs[: len(flat)]])
        # Copying drops any Keras mask from a state, which would be mistaken for the query's mask.
        flat = [
            ops.copy(ops.convert_to_tensor(x, dtype))
            for x, (_, dtype) in zip(flat, specs, strict=False)
        ]
        if len(flat) < len(specs):
            flat += tree.flatten(self.get_initial_state(batch, prepared))[len(flat) :]
        return tree.pack_sequence_as(layout, flat)

    def _result(self, output: Tensor, states: list[Nest], weights: list[Tensor]) -> Any:
        extras = (*(states if self.return_state else ()), *weights)
        return (output, *extras) if extras else output

    def _check_shapes(self, inputs_shape: Shape, memory_shape: Shape) -> None:
        arguments.check_sequence("inputs", inputs_shape)
        arguments.check_sequence("memory", memory_shape)
        arguments.check_batch("inputs", inputs_shape, "memory", memory_shape)

    def _check_states(self, name: str, states: Nest, batch: int | None) -> None:
        given = tree.flatten(states)
        expected = [(batch, width) for width in tree.flatten(self._state_widths())]
        if self.input_feeding and len(given) == len(expected) - 1:
            expected.pop()  # an encoder has no context to hand over
        arguments.check_states(
            name, given[: len(expected) if self._attention_has_state else None], expected
        )

    def _check_call(
        self, inputs: Tensor, memory: Tensor, initial_state: Nest = None, **given: Any
    ) -> Any:
        """Checks the arguments of `call`, and returns the weights' spec."""
        inputs_shape, memory_shape = tuple(inputs.shape), tuple(memory.shape)
        self._check_shapes(inputs_shape, memory_shape)
        arguments.check_width("inputs", inputs_shape, self._input_width)
        arguments.check_width("memory", memory_shape, self._memory_width)
        arguments.check_padding_mask("inputs_mask", given.get("inputs_mask"), inputs_shape)
        arguments.check_padding_mask("memory_mask", given.get("memory_mask"), memory_shape)
        if inputs_shape[1] == 0:
            checks.refuse_shape("inputs", "have at least one step", inputs_shape)
        if initial_state is not None:
            self._check_states("initial_state", initial_state, inputs_shape[0])
        _, weights = AttentionBase.compute_output_spec(
            self.attention,
            query=keras.KerasTensor((*inputs_shape[:2], self._query_width)),
            value=memory,
            return_attention_scores=True,
            **{x: given.get(x) for x in ("key", "key_mask", "attention_mask", "attention_bias")},
        )
        return weights

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(type(self).call, args, kwargs)
        inputs, weights = given["inputs"], self._check_call(**given)
        batch, steps, _ = inputs.shape
        shape = (batch, steps, cells.output_size(self.cell) + self._context_width)
        output = arguments.spec_like(inputs, shape, self.compute_dtype, given.get("inputs_mask"))
        states = tree.map_structure(
            lambda width: keras.KerasTensor((batch, width), self.compute_dtype),
            self._state_widths(),
        )
        if self._attention_has_state:
            attention, memory, key = self.attention, given["memory"], given.get("key")
            states += infer_shapes(
                lambda *x: [*attention.get_initial_state(attention.prepare(*x))], memory, key
            )
        return self._result(output, states, [weights] * bool(given.get("return_attention_scores")))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        parts = {name: deserialize_part(config[name]) for name in ("cell", "attention")}
        thawed = [part for part in parts.values() if part.trainable]
        config = {name: x for name, x in config.items() if name != "seed"}  # of older files
        rnn = super().from_config({**config, **parts})
        # In files from 0.1.0, both parts of a frozen layer are marked trainable. If only one part
        # is, the user unfroze it on purpose.
        if len(thawed) == 1 and not rnn.trainable:
            thawed[0].trainable = True
        return rnn
