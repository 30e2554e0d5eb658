"""The signature of a generator's SavedModel: from ids to ids, or from strings to strings."""

from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_attention._backend.modes import require
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._generation.engine import Engine
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.options import (
    INPUTS_OF_EXPORTS,
    NO_SEED,
    Options,
    checked_input,
    read_names,
)
from keras_attention._generation.text import TextModel
from keras_attention._search.common import SearchResult
from keras_attention._search.exporting import exporting
from keras_attention._stepping.for_devices import exporting_for_devices
from keras_attention._stepping.serving import Named, Setting, signature_of
from keras_attention._text.serving import Sizes, answer

Generate = Callable[[Nest, Any, Options], SearchResult]  # of the inputs, the limit and the options


class Export:
    """`names` are the options that its callers can set. `most` is the limit of new tokens."""

    def __init__(self, engine: Engine, own: Options, most: int, names: Iterable[str]) -> None:
        self.model, self.own, self.most = engine.model, own, most
        self.names = read_names(names, own, self.model.inputs.names)
        top_k = own.top_k or engine.vocabulary.outputs
        defaults = own._asdict() | {"top_k": top_k, "seed": NO_SEED, "max_new_tokens": most}
        self.settings = [Setting(x, INPUTS_OF_EXPORTS[x].dtype, defaults[x]) for x in self.names]

    def of_ids(self, generate: Generate) -> Any:
        def serve(given: Named) -> Named:
            flat = [given.get(x.name) for x in self.model.specs]
            inputs = keras.tree.pack_sequence_as(self.model.inputs.structure, flat)
            return generate(inputs, *self._read_options(given))._asdict()

        with exporting_for_devices(has_a_loop=True):
            return signature_of(serve, input_specs(self.model), self.settings)

    def of_strings(self, generate: Generate, text: TextModel) -> Any:
        def serve(given: Named) -> Named:
            options = self._read_options(given)

            def search(ids: Tensor) -> SearchResult:
                return generate(text.inputs(ids), *options)

            return answer(given["text"], search, text.reader, text.writer, text.continues, Sizes())

        with exporting(takes_strings=True):
            strings = keras.KerasTensor((None,), "string", name="text")
            return signature_of(serve, [strings], self.settings)

    def _read_options(self, given: Named) -> tuple[Any, Options]:
        numbers = {name: checked_input(name, given[name]) for name in self.names}
        limit = numbers.pop("max_new_tokens", self.most)
        if "max_new_tokens" in self.names:
            message = f"`max_new_tokens` must be at most {self.most}."
            limit = require(limit <= self.most, message, limit)
        return limit, self.own._replace(**numbers)


def input_specs(model: LanguageModel) -> list[Any]:
    growing = (model.target, *model.masks)
    return [
        keras.KerasTensor(
            (None, None) if i in growing else (None, *x.shape[1:]), x.dtype, name=x.name
        )
        for i, x in enumerate(model.specs)
        if i not in model.counters
    ]
