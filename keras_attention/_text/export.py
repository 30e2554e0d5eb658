"""A SavedModel that takes and gives strings."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention._core import checks
from keras_attention._core.tensors import Tensor
from keras_attention._text.tokenizer import Tokenizer

MOST_BYTES_A_TOKEN = 16 * 4  # SentencePiece's longest piece, in the longest characters


def export_generator(
    path: str | os.PathLike[str],
    model: Any,
    tokenizer: Tokenizer,
    generate: Callable[[Tensor], Any],
    *,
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
        tokenizer: Reads the input and writes the output.
        generate: Takes `tokenizer(text)` and returns the result of `greedy_search` or
            `beam_search`, whose best beam is used. It is traced without AutoGraph.
        max_length: An input of more tokens is refused, before any work is done.
        tokens_per_batch: The input is sorted by length and given to `generate` in batches of
            about this size, so memory stays bounded and a long sentence slows no short one.
        max_batch_size: A call with more strings is refused, likewise.

    Example:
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
    if not isinstance(tokenizer, Tokenizer):
        checks.refuse("tokenizer", "be a `keras_attention.text.Tokenizer`", tokenizer)

    def answer(ids: Tensor) -> tuple[Tensor, Tensor]:
        ids, _, scores = generate(ids)
        if ids.shape.rank == 3:
            ids, scores = ids[:, 0], scores[:, 0]
        return tokenizer.detokenize(ids), tf.cast(scores, tf.float32)

    def serve(text: Tensor) -> dict[str, Tensor]:
        refusal = [f"A call may hold at most {max_batch_size} strings. Make several calls."]
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.size(text) <= max_batch_size, refusal)]
        ):
            # This much is already too long, and a whole book would be slow to tokenize.
            ids = tokenizer.tokenize(
                tf.strings.substr(text, 0, MOST_BYTES_A_TOKEN * (max_length + 1))
            )
        lengths = tf.cast(ids.row_lengths(), tf.int32)
        too_long = tf.where(lengths > max_length)[:, 0]
        refusal = [f"Inputs may have at most {max_length} tokens. Split those at:", too_long]
        with tf.control_dependencies([tf.debugging.Assert(tf.size(too_long) == 0, refusal)]):
            order = tf.argsort(lengths, direction="DESCENDING", stable=True)

        def next_batch(done: Tensor, texts: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            width = tf.maximum(lengths[order[done]], 1)
            rows = order[done : done + tf.maximum(tokens_per_batch // width, 1)]
            batch = tf.gather(ids, rows).to_tensor(shape=tf.stack([tf.size(rows), width]))
            new_texts, new_scores = answer(tf.ensure_shape(batch, (None, None)))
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

    root = tf.Module()
    # A SavedModel holds only the variables and resources that its root can reach.
    root.tokenizer = tokenizer._sentencepiece
    root.weights = [v.value for part in tf.nest.flatten(model) for v in part.variables]
    signature = [tf.TensorSpec((None,), tf.string, name="text")]
    root.serve = tf.function(serve, input_signature=signature, autograph=False)
    tf.saved_model.save(root, os.fspath(path), signatures={"serving_default": root.serve})
