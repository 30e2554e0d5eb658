"""A model's last layer, which makes the logits. With a large vocabulary it is much of the work.

A pass over a prompt needs no logits, and the check needs only those of the new tokens. So both
skip that layer, and the check then runs it on the positions that it needs.
"""

from collections.abc import Callable
from typing import Any

from keras import layers, ops

from keras_attention._backend.portable import pick
from keras_attention._backend.tensors import Nest, Tensor, dtype_of
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.sites import Site
from keras_attention._hooks.tap import Call


class SkippedHead:
    """A `Watch` for one pass. It skips nothing unless the output comes straight from a layer of
    Keras's that is known to treat each position on its own, as the check could not confirm that.
    """

    def __init__(self, model: LanguageModel, plan: Plan) -> None:
        self.model, (self.example,) = model, model.chosen(plan.root.example)
        self.call: Call | None = None

    def __call__(self, site: Site, call: Call, serve: Callable[[], Any]) -> Any:
        given = call.arguments.get("args", ())
        if site.example is not self.example or not is_a_readout(site.layer) or not given:
            return serve()
        self.call, shape = call, (*ops.shape(given[0])[:2], self.example.shape[2])
        return ops.broadcast_to(ops.zeros((), dtype_of(self.example)), shape)

    def output_at(self, result: Nest, at: Tensor) -> Tensor:
        """What the model's chosen output would have been at the positions `at`, (batch, n)."""
        if self.call is None:
            return pick(self.model.chosen(result)[0], at, 1)
        x, *rest = self.call.arguments["args"]
        return self.call.run(args=(pick(x, at, 1), *rest))


def is_a_readout(layer: Any) -> bool:
    """A `Dense`, or an embedding that is called in reverse. A subclass may do anything."""
    package = type(layer).__module__.partition(".")[0]
    return isinstance(layer, layers.Dense | layers.Embedding) and package in ("keras", "keras_hub")
