"""A causal convolution or pooling, which keeps only the inputs that it reaches."""

from typing import Any

from keras import layers, ops

from keras_attention._backend.keras_private import with_attributes
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._hooks.tap import Call
from keras_attention._stepping.dataflow import PADDED, Label
from keras_attention._stepping.sites import Record, Site, is_stock
from keras_attention._stepping.strategies.general import SiteCache, WithState, input_of

CONVOLUTIONS = (layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D)
POOLINGS = (layers.AveragePooling1D, layers.MaxPooling1D)


class Convolution(WithState):
    """The earlier inputs take the place of the padding on its left.

    That is its own, with `padding="causal"`, or what the model has put there before the call.
    """

    label = "from its recent inputs"
    obeys_masks = False

    def __init__(self, own_padding: int, given_padding: int) -> None:
        self.own_padding, self.given_padding = own_padding, given_padding
        self.kept = own_padding + given_padding

    @classmethod
    def of(cls, record: Record, length: int) -> "Convolution | None":
        """For a call in a pass over `length` positions."""
        layer, own = record.call.layer, 0
        if not isinstance(layer, CONVOLUTIONS + POOLINGS) or layer.padding == "same":
            return None
        if tuple(layer.strides) != (1,) or layer.data_format != "channels_last":
            return None
        if layer.padding == "causal":
            own = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        given = input_of(record.call)[0].shape[1] - length
        return cls(own, given) if given >= 0 and own + given else None

    def takes(self, site: Site, label: Label) -> bool:
        return label.form == PADDED

    def needs_long_trial(self, site: Site) -> bool:
        return not is_stock(site.layer)

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        padded = ops.pad(input_of(call)[0], ((0, 0), (self.own_padding, 0), (0, 0)))
        return call.run(), SiteCache(pick(padded, ops.expand_dims(read, 1) + places(self.kept), 1))

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        x = ops.concatenate([cache.state, input_of(call)[0][:, self.given_padding :]], axis=1)
        unpadded = call._replace(layer=with_attributes(call.layer, padding="valid"))
        return unpadded.run(args=(x,), kwargs={}), x[:, -self.kept :]
