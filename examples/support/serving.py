"""Exports a translator as a SavedModel, and translates with one."""

import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import keras
import tensorflow as tf

from data.corpus import CorpusError, tidy
from data.translation import MAX_SERVING_TOKENS
from keras_attention import text
from models.decoding import generate

LINES_PER_CALL = 1000


def export(path: Path, model: keras.Model, tokenizer: text.Tokenizer, beam_size: int) -> None:
    def search(source: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return generate(model, source, tokenizer.start_id, tokenizer.end_id, beam_size)

    text.export_generator(path, model, tokenizer, search, max_length=MAX_SERVING_TOKENS)


class Translator:
    def __init__(self, folder: Path) -> None:
        """`folder` is a run's `--out`, or the `saved_model` in it."""
        import tensorflow_text  # noqa: F401  (registers the tokenizer's operations)

        found = [p for p in (folder / "saved_model", folder) if (p / "saved_model.pb").is_file()]
        if not found:
            sys.exit(f"{folder} holds no SavedModel. Give the --out folder of a finished run.")
        self._loaded = tf.saved_model.load(str(found[0]))

    def __call__(self, sentences: list[str]) -> list[str]:
        serve = self._loaded.signatures["serving_default"]
        answers = serve(text=tf.constant(sentences, tf.string))["text"].numpy()
        return [answer.decode() for answer in answers]


def load(folder: Path, beam_size: int | None) -> Translator:
    """A run's translator. Its graph holds the search, so another beam size is exported anew."""
    if beam_size is None:
        return Translator(folder)
    if missing := [n for n in ("model.keras", "tokenizer.model") if not (folder / n).is_file()]:
        sys.exit(f"{folder} lacks {' and '.join(missing)}, which --beam-size needs.")
    model = keras.saving.load_model(folder / "model.keras")
    with tempfile.TemporaryDirectory() as scratch:
        export(Path(scratch), model, text.Tokenizer.load(folder / "tokenizer.model"), beam_size)
        return Translator(Path(scratch))


def translate_lines(translator: Translator, lines: Iterable[str], batch_size: int) -> None:
    """Prints one line for each line, in order. A refused one is left empty, and reported."""
    numbered, refused = enumerate(map(tidy, lines), start=1), False

    def answers(batch: list[tuple[int, str]]) -> list[str]:
        nonlocal refused
        try:
            return translator([line for _, line in batch])
        except tf.errors.InvalidArgumentError as error:
            if "Inputs may have at most" not in error.message:
                raise
        if len(batch) > 1:
            return answers(batch[: len(batch) // 2]) + answers(batch[len(batch) // 2 :])
        refused = True
        message = (
            f"Line {batch[0][0]} is over {MAX_SERVING_TOKENS} tokens: split it into sentences."
        )
        print(message, file=sys.stderr)
        return [""]

    while batch := list(itertools.islice(numbered, batch_size)):
        print("\n".join(answer.replace("\n", " ") for answer in answers(batch)), flush=True)
    if refused:
        sys.exit(1)


def standard_input() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise CorpusError(f"Standard input, line {number}: this is not UTF-8.") from None
