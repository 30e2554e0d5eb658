"""What SentencePiece's own library does for the tokenizer: it learns, and encodes long lists."""

import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.extras import import_extra
from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor

PAD_ID, UNKNOWN_ID, START_ID, END_ID = range(4)
RESERVED = 4 + 256  # the four special ids, and one piece for each byte

# SentencePiece would read U+2581, its sign for a space, back as a space, and would drop a leading
# space. Both are escaped with a noncharacter, itself escaped first. Saved ids depend on this.
ESCAPE = "\ufdd0"
ESCAPES = ((ESCAPE, f"{ESCAPE}0"), ("\u2581", f"{ESCAPE}1"), ("^ ", f"{ESCAPE}2"))
# The learner skips a line with U+2585, gives no piece to a NUL or a tab, and ends the process on a
# word of 65,536 characters. So those characters become spaces, and spaces break up long runs.
UNLEARNABLE = re.compile("[\u2585\0\t\ud800-\udfff]")
LONG_RUN = re.compile("(?<![^ ])[^ ]{10000,}")


def strings_in(sentences: Any) -> Iterator[str]:
    """The strings of an iterable, an array, a tensor or a dataset, at any depth of batching."""
    if isinstance(sentences, tf.RaggedTensor):
        sentences = sentences.flat_values
    if tf.is_tensor(sentences) or hasattr(sentences, "__array__"):
        sentences = np.ravel(sentences)
    if isinstance(sentences, tf.data.Dataset):
        if sentences.cardinality() == tf.data.INFINITE_CARDINALITY:
            checks.refuse("sentences", "be finite: leave out `repeat`, or add `take`", sentences)
        if tf.nest.is_nested(sentences.element_spec):  # (inputs, targets), as for `fit`
            sentences = sentences.map(lambda *batch: batch[0])
    if not hasattr(sentences, "__iter__") or isinstance(sentences, dict):
        checks.refuse("sentences", "hold strings alone", sentences)
    for x in sentences:
        if isinstance(x, str | bytes):
            yield x.decode(errors="replace") if isinstance(x, bytes) else x
        else:
            yield from strings_in(x)


def learn(sentences: Any, vocabulary_size: int) -> bytes:
    sentencepiece = import_extra("sentencepiece", "text")
    vocabulary_size = checks.integer("vocabulary_size", vocabulary_size, RESERVED + 2)
    if isinstance(sentences, str | bytes):
        checks.refuse("sentences", "be an iterable of strings, not one string", sentences[:40])
    lines = list(strings_in(sentences))
    if not any(line.strip() for line in lines):
        checks.refuse("sentences", "hold some text", lines[:3])
    lines = without_rare_characters([*map(learnable, lines)], vocabulary_size - RESERVED - 1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=vocabulary_size,
        hard_vocab_limit=False,
        # The defaults of these four change or drop characters.
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        byte_fallback=True,
        character_coverage=1.0,
        max_sentence_length=2**30,
        pad_id=PAD_ID,
        unk_id=UNKNOWN_ID,
        bos_id=START_ID,
        eos_id=END_ID,
        minloglevel=2,
    )
    return model.getvalue()


def learnable(line: str) -> str:
    for plain, escaped in ESCAPES:
        line = re.sub(plain, escaped, line)
    line = UNLEARNABLE.sub(" ", line)
    return LONG_RUN.sub(lambda run: re.sub("(?s)(.{10000})", r"\1 ", run[0]), line)


def without_rare_characters(lines: list[str], room: int) -> list[str]:
    """Blanks all but the `room` commonest characters: SentencePiece fails on more than fit."""
    characters = set().union(*lines) - {" "}
    if len(characters) <= room:
        return lines
    counts = Counter(character for line in lines for character in line if character != " ")
    blanks = {ord(character): " " for character, _ in counts.most_common()[room:]}
    return [line.translate(blanks) for line in lines]


def encode_on_all_cores(model: bytes, strings: Tensor) -> Tensor:
    """tensorflow-text's operation gives the same ragged ids, but on one core."""
    rows = processor_of(model).encode(strings.numpy().tolist())
    ids = np.fromiter(itertools.chain(*rows), "int32")
    lengths = np.fromiter(map(len, rows), "int64")
    return tf.RaggedTensor.from_row_lengths(ids, lengths, validate=False)


@functools.lru_cache(maxsize=4)
def processor_of(model: bytes) -> Any:
    return import_extra("sentencepiece", "text").SentencePieceProcessor(model_proto=model)


def unescaped(strings: Tensor) -> Tensor:
    for plain, escaped in reversed(ESCAPES):
        strings = tf.strings.regex_replace(strings, escaped, plain.lstrip("^"))
    return strings
