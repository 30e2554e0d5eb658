"""The graph that answers a batch of strings, in an export."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor
from keras_attention._search.exporting import EXPORT
from keras_attention._text.codecs import Codec

MAX_LENGTH, TOKENS_PER_BATCH, MAX_BATCH_SIZE = 1024, 1024, 100_000
USUAL_BEAMS = 4  # what `tokens_per_batch` is meant for
STRINGS_AT_ONCE = 16  # so that few strings are tokenized in vain before a refusal


class Sizes(NamedTuple):
    """The arguments of `export_generator` that have these names."""

    max_length: int = MAX_LENGTH
    tokens_per_batch: int = TOKENS_PER_BATCH
    max_batch_size: int = MAX_BATCH_SIZE


def answer(
    text: Tensor,
    generate: Callable[[Tensor], Any],
    reader: Codec,
    writer: Codec,
    continues: bool,
    sizes: Sizes,
) -> dict[str, Tensor]:
    """The `text` and the `score` for each string. It must be traced inside `exporting`."""
    traced = tf.function(lambda ids: tuple(generate(ids)), autograph=False)
    search = traced.get_concrete_function(tf.TensorSpec((None, reader.width), tf.int32))
    export, beams = EXPORT.get(), search.output_shapes[0][1:-1]  # there may be no beam axis
    assert export is not None
    widest = max([USUAL_BEAMS, *filter(None, beams), export.beams])
    budget = sizes.tokens_per_batch * USUAL_BEAMS // widest
    ends = {end for end in export.ends if isinstance(end, int)}

    refusal = [f"A call may hold at most {sizes.max_batch_size} strings. Make several calls."]
    with tf.control_dependencies([tf.Assert(tf.size(text) <= sizes.max_batch_size, refusal)]):
        counts = measure(tf.identity(text), reader, sizes.max_length)
    order = tf.argsort(counts, direction="DESCENDING", stable=True)

    def next_batch(done: Tensor, texts: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        rows = order[done : done + tf.maximum(budget // tf.maximum(counts[order[done]], 1), 1)]
        strings = tf.gather(text, rows)
        ids, lengths, found = (x[:, 0] if len(beams) else x for x in search(reader.read(strings)))
        written = writer.write(ids, lengths, ends, strings if continues else "")
        return (
            done + tf.size(rows),
            tf.tensor_scatter_nd_update(texts, rows[:, None], written),
            tf.tensor_scatter_nd_update(scores, rows[:, None], tf.cast(found, tf.float32)),
        )

    _, texts, scores = tf.while_loop(
        lambda done, *_: done < tf.size(order),
        next_batch,
        (0, tf.zeros_like(text), tf.zeros(tf.shape(text))),
        parallel_iterations=1,
    )
    # JSON has neither NaN nor infinity, and a single one would make a server's reply unreadable.
    is_nan = tf.math.is_nan(scores)
    broken = tf.where(is_nan & (counts > 0))[:, 0]
    refusal = ["The model gave NaN. Check its weights and its dtype. The strings are at:", broken]
    with tf.control_dependencies([tf.Assert(tf.size(broken) == 0, refusal)]):
        scores = tf.where(is_nan, 0.0, tf.clip_by_value(scores, tf.float32.min, tf.float32.max))
        return {"text": tf.where(is_nan, "", texts), "score": scores}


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
