"""Exports a translator as a SavedModel, and translates with one."""

import codecs
import functools
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ka_examples.data.corpus import tidy
from ka_examples.data.lines import UNREADABLE, misencoded
from ka_examples.data.translation import MAX_SERVING_TOKENS
from ka_examples.files import reading, replacing, save_figure
from ka_examples.models.decoding import Decoder, attention_layers, draw_alignment
from keras_attention import text

BEAM_SIZE = 4
LINES_PER_CALL = 1000


@functools.lru_cache(maxsize=1)  # a run exports, draws and checks with one
def decoder_of(model: keras.Model, tokenizer: text.Tokenizer, beam_size: int) -> Decoder:
    return Decoder(model, tokenizer.start_id, tokenizer.end_id, beam_size)


def export(path: Path, model: keras.Model, tokenizer: text.Tokenizer, beam_size: int) -> None:
    search = decoder_of(model, tokenizer, beam_size)
    text.export_generator(path, model, tokenizer, search, max_length=MAX_SERVING_TOKENS)


class Translator:
    def __init__(self, folder: Path) -> None:
        """`folder` is a run's `--out`, or the `saved_model` in it."""
        import tensorflow_text  # noqa: F401  (registers the tokenizer's operations)

        found = [p for p in (folder / "saved_model", folder) if (p / "saved_model.pb").is_file()]
        if not found:
            sys.exit(f"{folder} holds no SavedModel. Give the --out folder of a finished run.")
        with reading(found[0]) as path:
            self._loaded = tf.saved_model.load(str(path))
        if "text" not in getattr(
            self._loaded.signatures.get("serving_default"), "output_dtypes", ()
        ):
            sys.exit(f"{found[0]} is no translator. Give the --out folder of translate.py.")

    def __call__(self, sentences: list[str]) -> list[str]:
        serve = self._loaded.signatures["serving_default"]
        calls = (
            sentences[i : i + LINES_PER_CALL] for i in range(0, len(sentences), LINES_PER_CALL)
        )
        return [x.decode() for call in calls for x in serve(text=tf.constant(call))["text"].numpy()]


def load(folder: Path, beam_size: int | None) -> Translator:
    """A run's translator. Its graph holds the search, so another beam size is exported anew."""
    if beam_size is None:
        return Translator(folder)
    with tempfile.TemporaryDirectory() as scratch:
        parts = load_parts(folder, "--beam-size")
        with replacing(Path(scratch) / "saved_model") as path:
            export(path, *parts, beam_size)
        return Translator(Path(scratch))


def load_parts(folder: Path, flag: str) -> tuple[keras.Model, text.Tokenizer]:
    if missing := [n for n in ("model.keras", "tokenizer.model") if not (folder / n).is_file()]:
        sys.exit(f"{folder} lacks {' and '.join(missing)}, which {flag} needs.")
    with reading(folder / "model.keras") as path:
        model = keras.saving.load_model(path)
    with reading(folder / "tokenizer.model") as path:
        return model, text.Tokenizer.load(path)


def labels(tokenizer: Any, ids: Any) -> list[str]:
    """Tokens as text. A character that is spelled in bytes stands at the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def label(token: str) -> str:
        if byte := re.fullmatch(r"<0x(\w\w)>", token):
            return decoder.decode(bytes.fromhex(byte[1])) or "…"
        return token.lstrip("▁") or token

    return [label(token) for token in tokenizer.tokens(ids)]


def draw(path: Path, model: keras.Model, tokenizer: Any, ids: list[int], beam_size: int) -> str:
    """Draws the alignment of one source sentence, and returns its translation."""
    decode = decoder_of(model, tokenizer, beam_size)
    figure, output = draw_alignment(decode, ids, lambda x: labels(tokenizer, x))
    save_figure(path, figure)
    return str(tokenizer.detokenize(output).numpy().decode())


def plot(folder: Path, path: Path, sentence: str, beam_size: int | None) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or path.is_dir():
        sys.exit(f"--plot needs a picture's file name, such as one in .png, .pdf or .svg: {path}")
    model, tokenizer = load_parts(folder, "--plot")
    if not attention_layers(model):
        sys.exit(f"The model in {folder} has no attention to draw. Train one with another --model.")
    (ids,) = tokenizer.tokenize([tidy(sentence)]).to_list()
    if not 0 < len(ids) <= MAX_SERVING_TOKENS:
        sys.exit(f"--plot draws a sentence of 1 to {MAX_SERVING_TOKENS} tokens, not {len(ids)}.")
    if beam_size is None and (folder / "metrics.json").is_file():
        with reading(folder / "metrics.json") as metrics:
            beam_size = json.loads(metrics.read_text())["beam_size"]
    print(draw(path, model, tokenizer, ids, beam_size or BEAM_SIZE))


def translate_lines(
    translator: Translator, lines: Iterable[str], batch_size: int, encoding: str | None
) -> None:
    """Prints one line for each line, in order. A refused one is left empty, and reported."""
    refused = False

    def refuse(message: str) -> str:
        nonlocal refused
        refused = True
        print(message, file=sys.stderr)
        return ""

    def readable(number: int, line: str) -> str:
        if re.search(f"[{UNREADABLE}\ud800-\udfff]", line):  # the latter, in arguments
            return refuse(misencoded("The input", number, encoding))
        return tidy(line)

    def answers(batch: list[tuple[int, str]]) -> list[str]:
        try:
            return translator([line for _, line in batch])
        except tf.errors.InvalidArgumentError as error:
            if "Inputs may have at most" not in error.message:
                raise
        if len(batch) > 1:
            return answers(batch[: len(batch) // 2]) + answers(batch[len(batch) // 2 :])
        limit = f"over {MAX_SERVING_TOKENS} tokens"
        return [refuse(f"Line {batch[0][0]} is {limit}: split it into sentences.")]

    numbered = ((i, readable(i, line)) for i, line in enumerate(lines, start=1))
    while batch := list(itertools.islice(numbered, batch_size)):
        print("\n".join(re.sub("[\r\n]", " ", x) for x in answers(batch)), flush=True)
    if refused:
        sys.exit(1)
