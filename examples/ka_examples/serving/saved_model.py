"""Exports a translator as a SavedModel, and loads one."""

import functools
import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from ka_examples import silenced_stderr
from ka_examples.data.files import atomic_write, exit_if_unreadable
from ka_examples.data.translation import MAX_SERVING_TOKENS
from ka_examples.models.decoding import Decoder
from keras_attention import text

BEAM_SIZE = 4
LINES_PER_CALL = 1000


@functools.lru_cache(maxsize=1)  # a run exports, draws and checks with one
def decoder_of(model: keras.Model, tokenizer: text.Tokenizer, beam_size: int) -> Decoder:
    return Decoder(model, tokenizer.start_id, tokenizer.end_id, beam_size)


def export(path: Path, model: keras.Model, tokenizer: text.Tokenizer, beam_size: int) -> None:
    search = decoder_of(model, tokenizer, beam_size)
    text.export_generator(path, model, tokenizer, search, max_length=MAX_SERVING_TOKENS)


class SavedTranslator:
    def __init__(self, folder: Path) -> None:
        """`folder` is a run's `--out`, or the `saved_model` in it."""
        import tensorflow_text  # noqa: F401  (registers the tokenizer's operations)

        found = [p for p in (folder / "saved_model", folder) if (p / "saved_model.pb").is_file()]
        if not found:
            sys.exit(f"{folder} holds no SavedModel. Give the --out folder of a finished run.")
        # The tokenizer in an export of release 0.3.0 or earlier logs a line as it loads.
        with exit_if_unreadable(found[0]) as path, silenced_stderr():
            self._loaded = tf.saved_model.load(str(path))
        if "text" not in getattr(
            self._loaded.signatures.get("serving_default"), "output_dtypes", ()
        ):
            sys.exit(f"{found[0]} is not a translator. Give the --out folder of translate.py.")

    def __call__(self, sentences: list[str]) -> list[str]:
        serve = self._loaded.signatures["serving_default"]
        calls = (
            sentences[i : i + LINES_PER_CALL] for i in range(0, len(sentences), LINES_PER_CALL)
        )
        return [x.decode() for call in calls for x in serve(text=tf.constant(call))["text"].numpy()]


def load(folder: Path, beam_size: int | None) -> SavedTranslator:
    """A run's translator. Its graph holds the search, so another beam size is exported anew."""
    if beam_size is None:
        return SavedTranslator(folder)
    with tempfile.TemporaryDirectory() as scratch:
        parts = load_parts(folder, "--beam-size")
        with atomic_write(Path(scratch) / "saved_model") as path:
            export(path, *parts, beam_size)
        return SavedTranslator(Path(scratch))


def load_parts(folder: Path, flag: str) -> tuple[keras.Model, text.Tokenizer]:
    if missing := [n for n in ("model.keras", "tokenizer.model") if not (folder / n).is_file()]:
        sys.exit(
            f"{folder} lacks {' and '.join(missing)}, which {flag} needs. "
            "Give the --out folder of a finished run."
        )
    with exit_if_unreadable(folder / "model.keras") as path:
        model = keras.saving.load_model(path)
    with exit_if_unreadable(folder / "tokenizer.model") as path:
        return model, text.Tokenizer.load(path)
