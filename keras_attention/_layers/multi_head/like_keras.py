"""What stands around `MultiHeadAttention` so that it can take the place of Keras's layer."""

import functools
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import axes, inputs
from keras_attention._arguments.request import Request, Source
from keras_attention._backend.keras_private import (
    KerasNames,
    projections,
    sublayers,
)
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.attention_base import AttentionBase
from keras_attention._hooks.patching import holding
from keras_attention._hooks.tap import LOOKING
from keras_attention._layers.multi_head import keras_masks
from keras_attention._layers.multi_head.projection import HeadNorm, Projection, own_policy

ROLES = ("query", "value", "key")


def for_whole_batch(request: Request, source: Source) -> tuple[Request, Source]:
    """Keras's layer lets any input or mask have a batch of 1, as a learned memory has."""
    given = [x for x in (request.query, request.query_mask, *source) if x is not None]
    sizes = {x.shape[0] for x in given}
    is_self = source.value is request.query and (source.key is None or source.key is source.value)
    if (len(sizes) == 1 and (is_self or None not in sizes)) or any(map(is_ragged, given)):
        return request, source
    batch = next((n for n in sizes if n not in (1, None)), None)
    if batch is None:  # which of them is 1 may be known only when the graph runs
        batch = functools.reduce(ops.maximum, [ops.shape(x)[0] for x in given if x.shape[0] != 1])

    def repeat(x: Tensor) -> Tensor:
        if x is None or x.shape[0] not in (1, None):
            return x
        return ops.broadcast_to(x, (batch, *ops.shape(x)[1:]))

    request = request._replace(query=repeat(request.query), query_mask=repeat(request.query_mask))
    key = None if source.key is source.value else source.key
    return request, Source(*map(repeat, source._replace(key=key)))


class LikeKeras(AttentionBase, KerasNames):
    """Inputs of any rank, Keras's treatment of masks, and projections with dtypes of their own."""

    _heads: int
    _axes: axes.Axes | None
    keras_masks: bool
    _erases_masks = True  # with `keras_masks`

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        if not axes.is_grid(query_shape):
            return super().compute_weights_shape(query_shape, value_shape)
        return axes.grid_weights_shape(self._axes, self._heads, query_shape, value_shape)

    def _respond(self, request: Request, source: Source) -> Any:
        self._check_call(request, source)
        options = {}
        if self.keras_masks:
            if self._erases_masks:
                request = keras_masks.take_masks(request, source, self.compute_dtype)
            _, along = axes.split_axes(self._axes, len(source.value.shape))
            request, source = keras_masks.read_masks(request, source, len(along))
            request, source = for_whole_batch(request, source)
            if self._averages_empty_rows(request, source):
                options["by"] = keras_masks.attention_or_mean
        elif not axes.is_grid(request.query.shape):
            return self._read(request, self._remember(source))
        folding = None
        if axes.is_grid(request.query.shape):
            folding = axes.Folding(self._axes, self._heads, request.query, source.value)
            request, source = folding.fold(request, source)
        super()._check_call(request, source)
        with holding(axes.EXAMPLES, folding and folding.shape[0]):
            result = self._read(request, self._remember(source), **options)
        return result if folding is None else folding.unfold(result)

    def _averages_empty_rows(self, request: Request, source: Source) -> bool:
        """As on Keras's fused path. On its other one they get zeros, as ours do."""
        asked = request.return_attention_scores and request.return_attention_scores is not LOOKING
        masks = request.query_mask, request.attention_mask, source.value_mask, source.key_mask
        may_be_empty = any(x is not None for x in (*masks, self.sliding_window))
        return may_be_empty and not (self.dropout or asked or axes.is_grid(request.query.shape))

    def _clear(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x if self.keras_masks else super()._clear(x, mask)

    def _marks_output(self, request: Request) -> bool:
        return not self.keras_masks

    def _check_shapes(self, query: Shape, value: Shape, key: Shape | None) -> list[Shape]:
        """Returns them as sequences."""
        shapes = [tuple(shape) for shape in (query, value, value if key is None else key)]
        if self.keras_masks:  # a batch of 1 fits any other
            shapes = [(None, *x[1:]) if x[:1] == (1,) else x for x in shapes]
        axes.check_grids(self._axes, *shapes)
        return [axes.as_sequence(shape) for shape in shapes]

    def _check_call(self, request: Request, source: Source) -> None:
        """What has yet to be folded, or read as Keras reads it, is checked again after that."""
        shape = inputs.shape_of(request.query)
        query, value, key = self._check_shapes(shape, *source.shapes)
        if not self.keras_masks and not axes.is_grid(shape):
            return super()._check_call(request, source)
        self._check_memory(value, key)
        inputs.check_query(query, value)
        inputs.check_width("query", query, self._widths[0])
        if not self.keras_masks:
            masks = request.query_mask, source.value_mask, source.key_mask
            for name, mask, of in zip(ROLES, masks, (shape, *source.shapes), strict=True):
                inputs.check_padding_mask(f"{name}_mask", mask, of)

    # Dtypes and saving.

    @property
    def dtype_policy(self) -> Any:
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, policy: Any) -> None:
        keras.layers.Layer.dtype_policy.fset(self, policy)
        for part in sublayers(self):
            if isinstance(part, Projection | HeadNorm) and part.quantization_mode is None:
                part.dtype_policy = policy

    def get_build_config(self) -> Any:
        """With the policies of the projections, where `quantize` has changed them."""
        config, changed = super().get_build_config(), {}
        for role, dense in projections(self).items():
            if (policy := dense.dtype_policy) != own_policy(self, dense.name):
                changed[role] = keras.dtype_policies.serialize(policy)
        return {**config, "policies": changed} if changed else config

    def build_from_config(self, config: Any) -> None:
        super().build_from_config(config)
        for role, policy in config.get("policies", {}).items():
            projections(self)[role].dtype_policy = policy
