"""Strings to a model's inputs, and its ids back to strings, for a `Generator` with a tokenizer."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._backend.modes import is_abstract, require
from keras_attention._backend.tensors import Nest, Tensor, dtype_of, to_numpy
from keras_attention._generation.language_model import LanguageModel
from keras_attention._search.common import Texts
from keras_attention._text.codecs import Codec, codec_of
from keras_attention._text.vocabulary import PAD_ID

NO_TOKENIZER = (
    "This `Generator` has no tokenizer, so it takes ids, and not strings. Make it as "
    "`Generator(model, tokenizer=...)`, with the tokenizer that the model was trained with."
)


def strings_in(inputs: Nest) -> np.ndarray | None:
    """One string, or a list of them, as an array of 0 or 1 axes. None if these are ids."""
    if isinstance(inputs, list | tuple):
        items: Iterable[Any] = inputs
    elif ops.is_tensor(inputs) and dtype_of(inputs) != "string":
        return None
    elif ops.is_tensor(inputs) and is_abstract(inputs):
        raise ValueError("In a `tf.function`, give `Generator` ids. `export` can serve strings.")
    else:
        items = (inputs := np.array(inputs, object)).ravel()
    are_strings = [isinstance(x, str | bytes) for x in items]
    if not any(are_strings) and (are_strings or np.ndim(inputs) != 1):
        return None
    if not all(are_strings) or np.ndim(inputs) > 1:
        checks.refuse("inputs", "be one string, or a list of nothing but strings", inputs)
    strings = [x.decode() if isinstance(x, bytes) else str(x) for x in items]
    return np.array(strings, object).reshape(np.shape(inputs))


class Tokenizers:
    """A generator's `tokenizer` and `target_tokenizer`."""

    def __init__(self, tokenizer: Any, target_tokenizer: Any) -> None:
        self.layers = tokenizer, target_tokenizer
        self.reader = self.writer = codec_of("tokenizer", tokenizer)
        if target_tokenizer not in (None, tokenizer):
            self.writer = codec_of("target_tokenizer", target_tokenizer)

    @functools.cached_property
    def prompt_reader(self) -> Codec:
        return codec_of("tokenizer", self.reader.layer, reads_prompts=True)

    def ids_for(self, name: str, given: Any) -> Any:
        """The argument `name`, with an id for each word, and the tokenizer's if it is left out."""
        if given is ... and (given := getattr(self.writer, name)) is None:
            raise TypeError(
                f"`Generator` needs `{name}`, as a `TextVectorization` has no such token. Give "
                "the id or the word that the model was trained with, or None if there is none."
            )
        if isinstance(given, list | tuple | set):
            return [self.writer.id_of(name, x) for x in given]
        return self.writer.id_of(name, given)


class TextModel:
    """A model for which a string is the source, or else the prompt that it `continues`."""

    def __init__(self, model: LanguageModel, tokenizers: Tokenizers, start_id: Any) -> None:
        self.model, self.writer = model, tokenizers.writer
        start_id = tokenizers.ids_for("start_id", start_id)
        self.start_id = None if start_id is None else checks.integer("start_id", start_id)
        self.masks = [i for i in model.others if model.inputs.may_be_mask(i)]
        sources = [i for i in model.others if i not in self.masks]
        kinds = [(len(model.specs[i].shape), model.specs[i].dtype == "string") for i in sources]
        if model.others and kinds != [(2, False)]:
            rule = "take only ids, of a prompt or of a source and a target, to be given strings"
            checks.refuse("model", rule, {x.name: (x.shape, x.dtype) for x in model.specs})
        self.source, self.continues = next(iter(sources), None), not sources
        if self.continues and tokenizers.reader is not self.writer:
            rule = "be left out, as the model has one input, and so continues a prompt"
            checks.refuse("target_tokenizer", rule, self.writer.layer)
        if not self.continues and start_id is None:
            checks.refuse("start_id", "be the token that begins a translation", start_id)
        self.reader = tokenizers.prompt_reader if self.continues else tokenizers.reader

    def encode(self, strings: np.ndarray) -> Nest:
        return self.inputs(self.reader.encode([*strings.flat]))

    def inputs(self, ids: Tensor) -> Nest:
        """The model's inputs, from what the `reader` gives."""
        model, start = self.model, ops.zeros_like(ids[:, :1]) + (self.start_id or 0)
        if self.source is None:
            prompts = ids if self.start_id is None else ops.concatenate([start, ids], axis=1)
            given = {model.target: prompts}
        else:
            ids = of_width(ids, model.specs[self.source].shape[1])
            given = dict.fromkeys(self.masks, ops.not_equal(ids, PAD_ID))
            given |= {self.source: ids, model.target: start}
        flat = [given.get(i) for i in range(len(model.specs))]
        return tree.pack_sequence_as(model.inputs.structure, flat)

    def decode(self, texts: Texts, strings: np.ndarray, ends: tuple[int, ...]) -> np.ndarray:
        """A string for each of the texts. Several in a row may belong to one of the `strings`."""
        ids, lengths, scores, _ = map(to_numpy, texts)
        strings = np.repeat(strings, len(ids) // max(strings.size, 1))
        if failed := [*strings[np.isnan(scores)]]:
            raise FloatingPointError(
                f"The model gave NaN for {failed[0]!r}. Check its weights and its dtype."
            )
        rows = zip(ids, lengths, strings, strict=True)
        return np.array([self.writer.decode(x[:n], ends, self.prompt(y)) for x, n, y in rows], "O")

    def stream(self, ids: Iterable[Tensor], string: str, ends: tuple[int, ...]) -> Iterator[str]:
        return self.writer.stream((to_numpy(x)[0] for x in ids), ends, self.prompt(string))

    def prompt(self, string: str) -> str:
        """What the text follows."""
        return string if self.continues else ""


def of_width(ids: Tensor, width: int | None) -> Tensor:
    """Padded for an input whose length is fixed."""
    if width is None:
        return ids
    room = width - ops.shape(ids)[1]
    room = require(room >= 0, f"The model reads at most {width} tokens of a string.", then=room)
    return ops.reshape(ops.pad(ids, ((0, 0), (0, room))), (-1, width))
