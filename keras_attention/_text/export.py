"""Exports a SavedModel from strings to strings."""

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
    """Saves a SavedModel from text to text, with the tokenizer and the search inside its graph.

    The `serving_default` signature takes `text`, a batch of strings. It returns the generated
    `text` and its `score` for each string, in the same order. To load the SavedModel, you need
    TensorFlow and `import tensorflow_text`, but not this package.

    Args:
        path: The folder to write.
        model: The Keras model whose weights `generate` uses, or a list of such models.
        tokenizer: The `Tokenizer` or `keras.layers.TextVectorization` that encodes the input.
        generate: A function from the ids that `tokenizer` gives to a `SearchResult`, such as a
            `Generator` returns. If the result has several beams, the best one is used. The function
            is traced without AutoGraph.
        target_tokenizer: The tokenizer that decodes the output. The default is `tokenizer`.
        max_length: The most tokens that an input string may have. A longer string makes the call
            fail before any text is generated.
        tokens_per_batch: The approximate number of input tokens that `generate` gets at once. The
            SavedModel sorts its strings by length and splits them into batches of this size. That
            bounds the memory, and keeps a long string from slowing down short ones. With more than
            4 beams, the batches shrink in proportion.
        max_batch_size: The most strings that one call may have. More make the call fail before any
            text is generated.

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
    with exporting(takes_strings=True) as export, files.as_in_saving():
        search = traced.get_concrete_function(tf.TensorSpec((None, reader.width), tf.int32))
    beams = search.output_shapes[0][1:-1]  # empty if there is no beam axis
    widest = max([USUAL_BEAMS, *filter(None, beams), export.beams])
    budget = tokens_per_batch * USUAL_BEAMS // widest
    ends = {end for end in export.ends if isinstance(end, int)}

    def answer(strings: Tensor) -> tuple[Tensor, Tensor]:
        found = search(reader.read(strings))
        ids, lengths, scores = (x[:, 0] if len(beams) else x for x in found)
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
    signatures = {"serving_default": files.traced(serve, signature)}
    files.save_served(path, signatures, layers, export.seed_generators)


def measure(text: Tensor, reader: Codec, max_length: int) -> Tensor:
    """Counts each string's tokens. A string with too many fails the call as early as possible."""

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
