"""The calls that `MultiHeadAttention` takes for compatibility: grids, and `keras_masks=True`."""

from typing import Any

from keras_attention._arguments import axes, inputs
from keras_attention._arguments.request import MemoryArguments, QueryArguments
from keras_attention._backend.tensors import Shape, static_shape
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.projection import EXAMPLES
from keras_attention._hooks.patching import holding
from keras_attention._layers.multi_head import keras_masks


class LikeKeras:
    """Turns a call on a grid, or with Keras's masks, into an ordinary call on sequences."""

    def __init__(
        self, attention_axes: axes.Axes | None, heads: int, sections: tuple[int, ...] | None
    ) -> None:
        self.axes, self.heads = attention_axes and tuple(attention_axes), heads
        self.sections = sections and tuple(sections)  # of its `Rotary`
        self.widths: tuple[Any, ...] = ()  # of the query, the value and the key
        self.erases_masks = True  # with `keras_masks`

    def build(self, layer: Any, query: Shape, value: Shape, key: Shape | None) -> list[Shape]:
        shapes = self.as_sequences(layer, query, value, key)
        self.widths = inputs.read_widths(*shapes)
        return shapes

    def as_sequences(
        self, layer: Any, query: Shape, value: Shape, key: Shape | None
    ) -> list[Shape]:
        shapes = [tuple(shape) for shape in (query, value, value if key is None else key)]
        if layer.keras_masks:  # a batch of 1 fits any other
            shapes = [(None, *x[1:]) if x[:1] == (1,) else x for x in shapes]
        axes.check_grids(self.axes, *shapes)
        return [axes.as_sequence(shape) for shape in shapes]

    def check(self, layer: Any, asked: QueryArguments, memory: MemoryArguments) -> None:
        """Checks the inputs and the padding masks. The base class checks the rest afterwards."""
        shapes = static_shape(asked.query), *memory.shapes
        inputs.read_widths(*self.as_sequences(layer, *shapes))
        masks = asked.query_mask, memory.value_mask, memory.key_mask
        for name, shape, width, mask in zip(
            ("query", "value", "key"), shapes, self.widths, masks, strict=True
        ):
            inputs.check_width(name, shape, width)
            if not layer.keras_masks:
                inputs.check_padding_mask(f"{name}_mask", mask, shape)
        if axes.is_grid(shapes[0]) and (self.sections or asked.positions is not None):
            axes.check_grid_positions(self.axes, self.sections, asked.positions, *shapes[:2])

    def call(self, layer: Any, asked: QueryArguments, memory: MemoryArguments) -> Any:
        self.check(layer, asked, memory)
        if layer.keras_masks:
            if self.erases_masks:
                asked = keras_masks.take_masks(asked, memory, layer.compute_dtype)
            _, along = axes.split_axes(self.axes, len(memory.value.shape))
            asked, memory = keras_masks.for_whole_batch(
                *keras_masks.read_masks(asked, memory, len(along))
            )
        if not axes.is_grid(asked.query.shape):
            return keras_masks.attend(layer, asked, memory)
        folding = axes.Folding(self.axes, self.heads, asked.query, memory.value)
        asked, memory = folding.fold(asked, memory)
        if self.sections and asked.positions is None:
            asked = asked._replace(positions=folding.coordinates())
        with holding(EXAMPLES, folding.shape[0]):
            return folding.unfold(AttentionBase.call(layer, **asked.by_name(), **memory._asdict()))
