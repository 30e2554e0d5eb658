"""The picture of where a translator looked in one sentence."""

import json
import sys
from pathlib import Path
from typing import Any

import keras

import keras_attention as ka
from ka_examples.data.corpus import normalize
from ka_examples.data.files import exit_if_unreadable, save_figure
from ka_examples.data.translation import MAX_SERVING_TOKENS
from ka_examples.models.decoding import draw_alignment
from ka_examples.serving.saved_model import BEAM_SIZE, decoder_of, load_parts


def draw(path: Path, model: keras.Model, tokenizer: Any, ids: list[int], beam_size: int) -> str:
    """Draws the alignment of one source sentence, and returns its translation."""
    decode = decoder_of(model, tokenizer, beam_size)
    figure, output = draw_alignment(decode, ids, tokenizer.tokens)
    save_figure(path, figure)
    return str(tokenizer.detokenize(output).numpy().decode())


def plot(folder: Path, path: Path, sentence: str, beam_size: int | None) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or path.is_dir():
        sys.exit(f"--plot needs a picture's file name, such as a .png, .pdf or .svg, not {path}")
    model, tokenizer = load_parts(folder, "--plot")
    if not any(isinstance(x, ka.AttentionBase | ka.AttentionRNN) for x in model.layers):
        sys.exit(f"The model in {folder} has no attention to draw. Train one with another --model.")
    (ids,) = tokenizer.tokenize([normalize(sentence)]).to_list()
    if not 0 < len(ids) <= MAX_SERVING_TOKENS:
        sys.exit(f"--plot draws a sentence of 1 to {MAX_SERVING_TOKENS} tokens, not {len(ids)}.")
    if beam_size is None and (folder / "metrics.json").is_file():
        with exit_if_unreadable(folder / "metrics.json") as metrics:
            beam_size = json.loads(metrics.read_text())["beam_size"]
    print(draw(path, model, tokenizer, ids, beam_size or BEAM_SIZE))
