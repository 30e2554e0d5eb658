"""The base class of the layers that turn one sequence into another with the same positions."""

from typing import Any

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.options import by_name
from keras_attention._arguments.segments import check_own_segments
from keras_attention._backend.tensors import Shape, Tensor, static_shape
from keras_attention._base.layer import weights_spec
from keras_attention._base.padding.layer import SequenceLayer


class OneSequenceLayer(SequenceLayer):
    """Its `call` takes `x`, `mask` and `segment_ids`, and its output has the mask of `x`."""

    def build(self, input_shape: Shape) -> None:
        inputs.check_sequence("x", input_shape)
        self._width: Any = input_shape[-1]

    def _check_call(
        self, x: Tensor, mask: Any, segment_ids: Any = None, or_one_step: bool = False, **_: Any
    ) -> Any:
        """Checks a call, and returns its mask. Keras omits `mask` if a call has a second tensor."""
        shape, mask = static_shape(x), inputs.mask_of(x, mask)
        inputs.check_sequence("x", shape, or_one_step=or_one_step)
        inputs.check_width("x", shape, self._width)
        if mask is not None and len(static_shape(mask)) == 3:
            rule = "be (batch, length). The layer takes one sequence: `layer(x)`, not `layer(x, x)`"
            checks.refuse_shape("mask", rule, static_shape(mask))
        inputs.check_padding_mask("mask", mask, shape)
        check_own_segments(segment_ids, *shape[:2])
        return mask

    def _weights_specs(self, x: Tensor, given: dict[str, Any]) -> list[Tensor]:
        """The symbolic attention weights that follow the output, if the caller asks for them."""
        return [weights_spec(self, x.shape)]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(type(self).call, args, kwargs)
        x = given.pop(next(iter(given)))  # which a subclass may have renamed
        mask = self._check_call(x, given.pop("mask", None), **given)
        output = inputs.spec_like(x, self.compute_output_shape(x.shape), self.compute_dtype, mask)
        if given.get("return_attention_scores"):
            return output, *self._weights_specs(x, given)
        return output
