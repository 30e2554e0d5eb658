"""The base class of the layers that take padding masks."""

import functools
import re
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_unless
from keras_attention._arguments.options import by_name, with_changes
from keras_attention._backend.keras_graph import node_of, set_arguments
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.tensors import as_tensor
from keras_attention._base.layer import BaseLayer
from keras_attention._base.padding.gaps import GAPS, gap_refusals, has_no_gap
from keras_attention._base.padding.handing import CARRIERS, passing
from keras_attention._base.padding.lost import LostMaskCheck
from keras_attention._base.padding.search import found_masks
from keras_attention._base.padding.state import mask_arguments
from keras_attention._core.masks import all_of


class SequenceLayer(BaseLayer):
    """In a functional model, it passes itself the masks that its inputs have lost.

    Each comes by an edge of the model's graph, which Keras saves, clones and exports. The edge is
    the mask itself, or a carrier: an earlier tensor that still has the mask.
    """

    def __init__(self, *, find_masks: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.find_masks = checks.flag("find_masks", find_masks)
        self._lost_mask_check = LostMaskCheck()  # weight files hold it under this name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        carriers, gaps, call = kwargs.pop(CARRIERS, {}), kwargs.pop(GAPS, {}), type(self).call
        given, masks = by_name(call, args, kwargs), mask_arguments(self)
        if any(isinstance(given.get(name), keras.KerasTensor) for name in masks):
            return self._add_to_graph(given, carriers, gaps, args, kwargs)
        changes = as_tensors(given)
        if carriers:
            changes |= passing(self, given, masks, masks_on(carriers))
        given |= changes
        if self.find_masks:
            self._lost_mask_check(self, given, masks)
        for name, mask in masks.items():
            if given.get(mask) is True:  # Keras would fill in the input's own mask for None
                x = given.get(name)
                changes |= {mask: None} | ({} if get_keras_mask(x) is None else {name: ops.copy(x)})
        args, kwargs = with_changes(call, args, kwargs, changes)
        is_sound = None
        for name in gaps if self._lost_mask_check.is_on else ():  # older weights may rely on a gap
            real = inputs.mask_of(given[name], given.get(masks[name]))
            if real is not None:
                is_sound = all_of(is_sound, has_no_gap(real, gaps[name]))
        outputs = super().__call__(*args, **kwargs)
        if is_sound is None:
            return outputs
        return tree.map_structure(functools.partial(nan_unless, is_sound), outputs)

    def _add_to_graph(
        self, given: dict[str, Any], before: Any, gaps: dict[str, str], args: Any, kwargs: Any
    ) -> Any:
        """`before` and `gaps` are the carriers and the refusals of a call that is made again."""
        masks = [given.get(name) for name in mask_arguments(self).values()]
        for mask in masks:
            if isinstance(mask, np.ndarray):  # whose values can be checked already
                inputs.read_mask(mask)
        changes, carriers = found_masks(self, given, before) if self.find_masks else ({}, {})
        gaps = {**gaps, **gap_refusals(self, given)} if self.find_masks else {}
        args, kwargs = with_changes(type(self).call, args, kwargs, changes)
        outputs = super().__call__(*args, **kwargs)
        output = tree.flatten(outputs)[0]
        if masks[0] is True:
            set_keras_mask(output, None)
        # Only now, as Keras would refuse an argument that `call` does not take.
        if notes := {name: x for name, x in ((CARRIERS, carriers), (GAPS, gaps)) if x}:
            arguments = node_of(output).arguments
            set_arguments(node_of(output), arguments.args, {**arguments.kwargs, **notes})
        return outputs

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates a layer from its config.

        A subclass may fix an option in its constructor, as in `super().__init__(scale=10.0)`. That
        option's entry in the config is then ignored.
        """
        options = {name: x for name, x in config.items() if name != "find_masks"}
        while True:
            try:
                layer: Self = super().from_config(options)
                break
            except TypeError as error:
                fixed = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
                if not fixed or fixed[1] not in options:
                    raise
                del options[fixed[1]]
        # A file without this key holds a model that may have been trained with its masks lost.
        layer.find_masks = config.get("find_masks", False)
        return layer


def masks_on(carriers: dict[str, Any]) -> dict[str, Any]:
    """The masks that the carriers have, now that the model runs."""
    found = {name: get_keras_mask(x) for name, (x, _) in carriers.items()}
    for name, (_, refusal) in carriers.items():
        if refusal and found[name] is not None:
            raise ValueError(refusal)
    return {name: mask for name, mask in found.items() if mask is not None}


def as_tensors(given: dict[str, Any]) -> dict[str, Any]:
    """Converts each array once, so that self-attention can be told by its having one input."""
    arrays = {id(x): x for x in given.values() if isinstance(x, np.ndarray)}
    tensors = {key: as_tensor(x) for key, x in arrays.items()}
    return {name: tensors[id(x)] for name, x in given.items() if id(x) in tensors}
