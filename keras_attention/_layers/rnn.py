"""A recurrent decoder with attention inside its recurrence."""

from typing import Any

import keras
from keras import ops, tree

from keras_attention._core import checks
from keras_attention._core.dropout import fold_in
from keras_attention._core.masks import clear_padding
from keras_attention._core.tensorflow_ops import is_ragged, scan, to_ragged
from keras_attention._core.tensors import Nest, Shape, Tensor, sizes_differ
from keras_attention._layers import cells, recording
from keras_attention._layers import inputs as arguments
from keras_attention._layers.base import AttentionBase, PreparedMemory, Request
from keras_attention._layers.keras_private import deserialize_part, serialize_part, set_keras_mask
from keras_attention._layers.layer import Layer, register


@register
class AttentionRNN(Layer):
    """The decoder of Bahdanau, Cho and Bengio (2014).

    At each step the top cell's previous state h queries the memory, the cell reads
    `[input, context]`, and the output is `[cell output, context]`. A padded step keeps the states
    and outputs zeros.

    Args:
        cell: Any Keras RNN cell, or a list of cells to stack.
        attention: Any query-key layer.
        input_feeding: Use the order of Luong et al. (2015): the cell reads
            `[input, previous context]`, its new output is the query, and the context is one more
            state, the last.
        return_state: Whether the last states follow the output.
        seed: Taken as by every layer here. `cell` and `attention` draw from their own seeds.

    Example:
        >>> rnn = ka.AttentionRNN(keras.layers.GRUCell(16), ka.BahdanauAttention(16))
        >>> targets, memory = np.ones((2, 5, 3)), np.ones((2, 7, 8))
        >>> output, weights = rnn(targets, memory, return_attention_scores=True)
        >>> tuple(output.shape), tuple(weights.shape)
        ((2, 5, 24), (2, 5, 7))
    """

    def __init__(
        self,
        cell: Any,
        attention: AttentionBase,
        *,
        input_feeding: bool = False,
        return_state: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for member in cell if isinstance(cell, list | tuple) and cell else [cell]:
            if isinstance(member, keras.layers.RNN) or not hasattr(member, "state_size"):
                checks.refuse("cell", "be an RNN cell, such as `keras.layers.GRUCell(64)`", cell)
        if not isinstance(attention, AttentionBase):
            rule = "be a query-key layer of this package, such as `BahdanauAttention(64)`"
            checks.refuse("attention", rule, attention)
        if isinstance(cell, list | tuple):
            cell = keras.layers.StackedRNNCells(list(cell), dtype=self.dtype_policy)
        self.cell = cell
        self.attention = attention
        self.input_feeding = checks.flag("input_feeding", input_feeding)
        self.return_state = checks.flag("return_state", return_state)
        self._set_seed(seed, draws=False)
        self._freeze_parts()

    def build(self, inputs_shape: Any, memory_shape: Any) -> None:
        self._check_shapes(inputs_shape, memory_shape)
        width = (cells.output_size if self.input_feeding else cells.top_state_size)(self.cell)
        query_shape = (inputs_shape[0], width)
        context_shape = self.attention.compute_output_shape(query_shape, memory_shape)
        if len(context_shape) != 2:
            rule = "give one vector for each query, so its `output_shape` can have one axis only"
            checks.refuse_shape("attention", rule, context_shape)
        self._input_width: int = inputs_shape[-1]
        self._context_width: Any = context_shape[-1]
        if not self.attention.built:
            self.attention.build(query_shape, tuple(memory_shape))
        if not self.cell.built:
            self.cell.build((inputs_shape[0], self._input_width + self._context_width))

    def get_initial_state(self, batch_size: Tensor) -> list[Nest]:
        """The cell's initial states and, with input feeding, a context of zeros."""
        arguments.check_concrete("get_initial_state", batch_size)
        states = cells.initial_states(self.cell, batch_size)
        if self.input_feeding:
            self._require_built("get_initial_state")
            states.append(ops.zeros((batch_size, self._context_width)))
        return self._cast_states(states)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor,
        initial_state: Nest = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        self._check_call(inputs, memory, initial_state, inputs_mask, memory_mask)
        x, mask = arguments.read_sequence(inputs, inputs_mask, self.compute_dtype)
        x = clear_padding(x, mask)
        prepared = self.attention.prepare(memory, mask=memory_mask)
        states = self._read_states(initial_state, ops.shape(x)[0])
        seed = self.attention._dropout_seed(training)
        keep = recording.offer(self, lambda: self.attention._map_shape(x, prepared))
        with_weights = return_attention_scores or keep is not None

        def one_step(t: Tensor, states: Nest, step_inputs: list[Tensor]) -> tuple[Nest, list[Any]]:
            request = Request(
                query_mask=None if mask is None else step_inputs[1],
                query_offset=t,
                return_attention_scores=with_weights,
            )
            step_seed = None if seed is None else fold_in(seed, t)
            output, states, weights = self._step(
                step_inputs[0], states, prepared, request, step_seed, training
            )
            return states, [output, *weights]

        shape = (ops.shape(x)[0], cells.output_size(self.cell) + self._context_width)
        weights_shape = self.attention._weights_shape(shape, ops.shape(prepared.key)[2])
        specs = [(shape, self.compute_dtype), (weights_shape, self.attention._score_dtype)]
        with cells.fresh_dropout_masks(self.cell):
            if training:
                # Makes the cell draw its masks now: inside a graph's loop they could not be kept.
                blank = ops.zeros((ops.shape(x)[0], self._input_width + self._context_width))
                cells.advance(self.cell, blank, self._cell_states(states), training)
            sequences = [x] if mask is None else [x, mask]
            states, (output, *weights) = scan(
                one_step, states, sequences, specs[: 1 + with_weights]
            )

        if is_ragged(inputs):
            output = to_ragged(output, like=inputs)
        else:
            set_keras_mask(output, mask)
        if self.attention._heads:
            weights = [ops.swapaxes(w, 1, 2) for w in weights]
        if keep:
            keep(*weights)
        return self._result(output, states, weights if return_attention_scores else [])

    def step(
        self,
        x: Tensor,
        states: Nest,
        prepared: PreparedMemory,
        *,
        query_offset: Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> tuple[Any, ...]:
        """One step on a (batch, width) input: returns `(output, states)`, then weights if asked.

        `prepared` is `rnn.attention.prepare(memory, mask=memory_mask)`. `query_offset` is this
        step's number, which attention with a window or rotary positions needs.
        """
        self._require_built("step", x, states, prepared)
        shape, mask = arguments.shape_of(x), arguments.mask_of(x, None)
        if len(shape) != 2:
            checks.refuse_shape("x", "be one step, of shape (batch, width)", shape)
        arguments.check_width("x", shape, self._input_width)
        self._check_states("states", states, shape[0])
        prepared = self.attention._read_prepared(prepared)
        keep = recording.offer(self, lambda: self.attention._map_shape(x, prepared))
        request = Request(
            query_mask=mask,
            query_offset=query_offset,
            return_attention_scores=return_attention_scores or keep is not None,
        )
        self.attention._check_request(
            (shape[0], self.attention._widths[0] or 1), tuple(prepared.mask.shape), request
        )
        x = clear_padding(ops.convert_to_tensor(x, self.compute_dtype), mask)
        states = self._read_states(states, ops.shape(x)[0])
        seed = self.attention._dropout_seed(training)
        with cells.fresh_dropout_masks(self.cell):
            output, states, weights = self._step(x, states, prepared, request, seed, training)
        set_keras_mask(output, mask)
        if keep:
            keep(*weights)
        return output, states, *(weights if return_attention_scores else [])

    def _step(
        self,
        x: Tensor,
        states: list[Nest],
        memory: PreparedMemory,
        request: Request,
        seed: Tensor | None,
        training: bool | None,
    ) -> tuple[Tensor, list[Nest], list[Tensor]]:
        def read(query: Tensor) -> tuple[Tensor, list[Tensor]]:
            result = self.attention._attend(query, memory, request, seed)
            context, *weights = result if request.return_attention_scores else (result,)
            return context, weights

        def join(*parts: Tensor) -> Tensor:
            return ops.concatenate([ops.cast(part, self.compute_dtype) for part in parts], axis=-1)

        if self.input_feeding:
            output, new = cells.advance(self.cell, join(x, states[-1]), states[:-1], training)
            context, weights = read(output)
            new = [*new, context]
        else:
            context, weights = read(cells.top_state(self.cell, states))
            output, new = cells.advance(self.cell, join(x, context), states, training)
        new, mask = self._cast_states(new), request.query_mask
        if mask is not None:
            real = ops.expand_dims(mask, -1)
            new = tree.map_structure(lambda now, old: ops.where(real, now, old), new, states)
        return clear_padding(join(output, context), mask), new, weights

    def _cell_states(self, states: list[Nest]) -> list[Nest]:
        return states[:-1] if self.input_feeding else states

    def _cast_states(self, states: list[Nest]) -> Any:
        return tree.map_structure(lambda x: ops.convert_to_tensor(x, self.compute_dtype), states)

    def _read_states(self, given: Nest, batch_size: Tensor) -> Any:
        """`given` in the layout of `get_initial_state`, which also supplies what is left out."""
        defaults = self.get_initial_state(batch_size)
        flat = [] if given is None else tree.flatten(given)
        flat += tree.flatten(defaults)[len(flat) :]
        return self._cast_states(tree.pack_sequence_as(defaults, flat))

    def _state_widths(self) -> list[Nest]:
        def widths(cell: Any) -> list[Nest]:
            if isinstance(cell, keras.layers.StackedRNNCells):
                return [widths(inner) for inner in cell.cells]
            return list(tree.flatten(cell.state_size))

        return widths(self.cell) + [self._context_width] * self.input_feeding

    def _result(self, output: Tensor, states: list[Nest], weights: list[Tensor]) -> Any:
        extras = (*(states if self.return_state else ()), *weights)
        return (output, *extras) if extras else output

    def _check_shapes(self, inputs_shape: Shape, memory_shape: Shape) -> None:
        arguments.check_sequence("inputs", inputs_shape)
        arguments.check_sequence("memory", memory_shape)
        arguments.check_batch("inputs", inputs_shape, "memory", memory_shape)

    def _check_states(self, name: str, states: Nest, batch: int | None) -> None:
        shapes = [tuple(state.shape) for state in tree.flatten(states)]
        expected = [(batch, width) for width in tree.flatten(self._state_widths())]
        if self.input_feeding and len(shapes) == len(expected) - 1:
            expected.pop()  # an encoder has no context to hand over
        if len(shapes) != len(expected) or any(
            len(shape) != 2 or any(map(sizes_differ, shape, wanted))
            for shape, wanted in zip(shapes, expected, strict=True)
        ):
            checks.refuse(name, f"hold tensors of the shapes {expected}", shapes)

    def _check_call(
        self, inputs: Tensor, memory: Tensor, states: Nest, inputs_mask: Any, memory_mask: Any
    ) -> None:
        inputs_shape, memory_shape = tuple(inputs.shape), tuple(memory.shape)
        self._check_shapes(inputs_shape, memory_shape)
        arguments.check_width("inputs", inputs_shape, self._input_width)
        arguments.check_width("memory", memory_shape, self.attention._widths[1])
        arguments.check_padding_mask("inputs_mask", inputs_mask, inputs_shape)
        arguments.check_padding_mask("memory_mask", memory_mask, memory_shape)
        if inputs_shape[1] == 0:
            checks.refuse_shape("inputs", "have at least one step", inputs_shape)
        if states is not None:
            self._check_states("initial_state", states, inputs_shape[0])

    def compute_output_spec(
        self,
        inputs: Tensor,
        memory: Tensor,
        initial_state: Nest = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        self._check_call(inputs, memory, initial_state, inputs_mask, memory_mask)
        batch, steps, _ = inputs.shape
        shape = (batch, steps, cells.output_size(self.cell) + self._context_width)
        output = keras.KerasTensor(shape, self.compute_dtype, ragged=is_ragged(inputs))
        set_keras_mask(output, inputs_mask)
        states = tree.map_structure(
            lambda width: keras.KerasTensor((batch, width), self.compute_dtype),
            self._state_widths(),
        )
        weights = keras.KerasTensor(
            self.attention._weights_shape(tuple(inputs.shape), memory.shape[1]),
            self.attention._score_dtype,
        )
        return self._result(output, states, [weights] if return_attention_scores else [])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "cell": serialize_part(self.cell),
            "attention": serialize_part(self.attention),
            "input_feeding": self.input_feeding,
            "return_state": self.return_state,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AttentionRNN":
        parts = {name: deserialize_part(config[name]) for name in ("cell", "attention")}
        thawed = [part for part in parts.values() if part.trainable]
        rnn = cls(**{**config, **parts})
        # Both are trainable in a frozen layer that 0.1.0 saved. One alone was thawed on purpose.
        if len(thawed) == 1 and not rnn.trainable:
            thawed[0].trainable = True
        return rnn
