"""The attention maps of generated texts, from one more pass over the texts that were chosen."""

import numpy as np
from keras import ops, tree

from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.options import Options
from keras_attention._generation.searching import CallInputs
from keras_attention._generation.text import TextModel
from keras_attention._inspection.labelled import Sentence, with_tokens
from keras_attention._inspection.maps import attention_maps
from keras_attention._search.common import Texts, repeat_rows
from keras_attention._text.codecs import Codec


def maps_of(
    model: LanguageModel, options: Options, given: CallInputs, texts: Texts, text: TextModel | None
) -> dict[str, np.ndarray]:
    """Their batch has one row for each text. With a `text`, they carry their tokens."""
    others, prompts = repeat_rows((given.others, given.prompts), options.num_results)
    counts, pad_id = to_numpy(prompts.lengths + texts.lengths) - 1, max(options.pad_id or 0, 0)
    width = model.length or model.fixed_length or int(counts.max(initial=1))
    new = ops.pad(texts.ids, ((0, 0), (0, 1)))  # which gives it a column in any case
    whole = to_numpy(prompts.followed_by(new, texts.lengths, width + 1, pad_id))
    # At each position the model reads one token and writes the next. It never reads the last.
    is_used = np.arange(width) < counts[:, None]
    read, written = (np.where(is_used, x, pad_id) for x in (whole[:, :-1], whole[:, 1:]))

    flat = model.in_order(others, [read], ops.convert_to_tensor(is_used))
    maps = attention_maps(model.layer, tree.pack_sequence_as(model.inputs.structure, flat))
    if text is None:
        return maps
    sentences = [Sentence(model.target, labels(text.writer, read), labels(text.writer, written))]
    if text.source is not None:
        source = labels(text.reader, ops.cast(flat[text.source], "int32"))
        sentences.append(Sentence(text.source, source, source))
    return with_tokens(maps, *sentences)


def labels(codec: Codec, ids: Tensor) -> list[list[str]]:
    return [*map(codec.tokens, to_numpy(ids))]
