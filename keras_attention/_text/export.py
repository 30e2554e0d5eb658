"""A SavedModel that takes and gives strings."""

import os
from collections.abc import Callable
from typing import Any

from keras_attention._arguments import checks
from keras_attention._backend import files
from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor
from keras_attention._search.exporting import exporting
from keras_attention._text.codecs import Codec, codec_of

USUAL_BEAMS = 4  # what `tokens_per_batch` is meant for
STRINGS_AT_ONCE = 16  # so that few strings are tokenized in vain before a refusal


def export_generator(
    path: str | os.PathLike[str],
    model: Any,
    tokenizer: Any,
    generate: Callable[[Tensor], Any],
    *,
    target_tokenizer: Any = None,
    max_length: int = 1024,
    tokens_per_batch: int = 1024,
    max_batch_size: int = 100_000,
) -> None:
    """Saves a SavedModel with the tokenizer and the search inside its graph.

    Its `serving_default` takes `text`, a batch of strings, and returns `text` and `score` in the
    same order. It needs TensorFlow and `import tensorflow_text`, and nothing of this package.

    Args:
        path: The folder to write.
        model: The Keras model, or list of models, that holds the weights which `generate` uses.
        tokenizer: Reads the input: a `Tokenizer` or a `keras.layers.TextVectorization`.
        generate: Takes `tokenizer(text)`, and returns the result of a `Generator` or of a search,
            whose best beam is used. It is traced without AutoGraph.
        target_tokenizer: Writes the output; `tokenizer` by default.
        max_length: An input of more tokens is refused, before any work is done.
        tokens_per_batch: The input is sorted by length and given to `generate` in batches of
            about this size, so memory stays bounded and a long sentence slows no short one.
            With more than 4 beams, batches shrink in proportion.
        max_batch_size: A call with more strings is refused, likewise.

    Examples:
        >>> tokenizer = ka.text.Tokenizer.learn(["echo"], 300)
        >>> def echo(ids):
        ...     lengths = keras.ops.count_nonzero(ids, axis=1)
        ...     return ka.SearchResult(ids, lengths, keras.ops.zeros_like(lengths, "float32"))
        >>> ka.text.export_generator("echo", [], tokenizer, echo)
        >>> serve = tf.saved_model.load("echo").signatures["serving_default"]
        >>> serve(text=tf.constant(["hello"]))["text"].numpy().tolist()
        [b'hello']
    """
    max_length = checks.integer("max_length", max_length)
    tokens_per_batch = checks.integer("tokens_per_batch", tokens_per_batch)
    max_batch_size = checks.integer("max_batch_size", max_batch_size)
    reader = codec_of("tokenizer", tokenizer)
    writer = reader if target_tokenizer is None else codec_of("target_tokenizer", target_tokenizer)

    traced = tf.function(lambda ids: tuple(generate(ids)), autograph=False)
    with exporting(takes_strings=True) as export:
        search = traced.get_concrete_function(tf.TensorSpec((None, reader.width), tf.int32))
    beams = search.output_shapes[0][1:-1]  # empty if there is no beam axis
    widest = max([USUAL_BEAMS, *filter(None, beams), export.beams])
    budget = tokens_per_batch * USUAL_BEAMS // widest
    ends = {end for end in export.ends if isinstance(end, int)}

    def answer(strings: Tensor) -> tuple[Tensor, Tensor]:
        found = search(reader.read(strings))
        ids, lengths, scores = (x[:, 0] if len(beams) and x is not None else x for x in found)
        return writer.write(ids, lengths, ends), tf.cast(scores, tf.float32)

    def serve(text: Tensor) -> dict[str, Tensor]:
        refusal = [f"A call may hold at most {max_batch_size} strings. Make several calls."]
        with tf.control_dependencies([tf.Assert(tf.size(text) <= max_batch_size, refusal)]):
            lengths = measure(tf.identity(text), reader, max_length)
        order = tf.argsort(lengths, direction="DESCENDING", stable=True)

        def next_batch(done: Tensor, texts: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            count = tf.maximum(budget // tf.maximum(lengths[order[done]], 1), 1)
            rows = order[done : done + count]
            new_texts, new_scores = answer(tf.gather(text, rows))
            return (
                done + tf.size(rows),
                tf.tensor_scatter_nd_update(texts, rows[:, None], new_texts),
                tf.tensor_scatter_nd_update(scores, rows[:, None], new_scores),
            )

        _, texts, scores = tf.while_loop(
            lambda done, *_: done < tf.size(order),
            next_batch,
            (0, tf.zeros_like(text), tf.zeros(tf.shape(text))),
            parallel_iterations=1,
        )
        return {"text": texts, "score": scores}

    layers = [*tf.nest.flatten(model), reader.layer, writer.layer]
    signature = [tf.TensorSpec((None,), tf.string, name="text")]
    files.save_served(
        path, {"serving_default": files.traced(serve, signature)}, layers, export.seed_generators
    )


def measure(text: Tensor, reader: Codec, max_length: int) -> Tensor:
    """Each string's number of tokens. One that has too many is refused as early as it shows."""

    def checked(lengths: Tensor, positions: Tensor) -> Tensor:
        over = tf.boolean_mask(positions, lengths > max_length)
        refusal = [f"Inputs may have at most {max_length} tokens. Split those at:", tf.sort(over)]
        with tf.control_dependencies([tf.Assert(tf.size(over) == 0, refusal)]):
            return tf.identity(lengths)

    at_least = checked(reader.fewest_tokens(text), tf.range(tf.size(text)))
    order = tf.argsort(at_least, direction="DESCENDING", stable=True)

    def next_strings(i: Tensor, found: Any) -> tuple[Tensor, Any]:
        rows = order[i * STRINGS_AT_ONCE : (i + 1) * STRINGS_AT_ONCE]
        lengths = reader.count(tf.gather(text, rows))
        return i + 1, found.write(i, checked(tf.cast(lengths, tf.int32), rows))

    turns = tf.size(order) // STRINGS_AT_ONCE + 1
    found = tf.TensorArray(tf.int32, turns, infer_shape=False, element_shape=(None,))
    _, found = tf.while_loop(
        lambda i, _: i < turns, next_strings, (0, found), parallel_iterations=1
    )
    return tf.gather(found.concat(), tf.math.invert_permutation(order))
