"""`view`: all of a model's maps in one page, which needs no network."""

import html
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.files import write_file
from keras_attention._backend.tensors import to_floats
from keras_attention._inspection.labelled import LabelledWeights
from keras_attention._inspection.lineage import MAP_INFO
from keras_attention._plotting.sides import tokens_of
from keras_attention._plotting.tokens import (
    LabelledMap,
    Tokens,
    check_finite,
    read_sides,
    without_padding,
)

MOST_WEIGHTS = 8_000_000  # about 16 MB


@dataclass(frozen=True)
class Page:
    """The HTML page that `view` or `highlight` returns. A notebook displays it as a cell's result.

    Attributes:
        html: The page's complete HTML, as a string.
        height: The page's height in a notebook, in pixels.

    Examples:
        >>> ka.plotting.view({"pool": [[0.9, 0.1]]}, ["good", "film"]).save("pool.html")
    """

    html: str = field(repr=False)
    height: int = 640

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page as one HTML file, which opens in a browser without a network connection.

        Args:
            path: The file to write.
        """
        write_file(path, self.html.encode())

    def _repr_html_(self) -> str:
        # A frame keeps each page's script and styles from the notebook's, and from each other's.
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts" '
            f'title="Attention weights" style="width: 100%; height: {self.height}px; border: 0">'
            "</iframe>"
        )


def view(
    maps: Mapping[str, Any],
    source_tokens: Tokens | Mapping[str, Tokens] | None = None,
    target_tokens: Tokens | Mapping[str, Tokens] | None = None,
    example: int = 0,
) -> Page:
    """Creates an interactive HTML page for exploring a model's attention weights.

    The page has a thumbnail for every layer and head. Click a thumbnail to enlarge it, and point at
    a token to see what it attends to. Negative weights are red. If rows sum to less than 1, a bar
    beside each row shows the rest, which is the share that an attention sink took.

    Maps that carry their tokens need no other argument. Positions without tokens are numbered.

    For an encoder-decoder model, pass both lists of tokens. The encoder's maps then get the source
    tokens, the decoder's maps get the target tokens, and cross-attention gets both. `view` knows
    which map is which from `attention_maps`, or else from the shapes. If neither settles it, it
    raises a `ValueError`.

    To assign the tokens yourself, pass two dicts with the same keys as `maps`. `source_tokens` then
    labels each map's keys, and `target_tokens` labels its queries.

    Args:
        maps: A dict of attention weights by name, such as `attention_maps` returns. The maps may be
            from self-attention, cross-attention or pooling. A page holds at most 8 million weights
            of the chosen example; more raise a `ValueError`.
        source_tokens: The tokens of the example's input. Give one for every position, or tokens for
            the unpadded positions only. `plot_alignment` describes how padding is left out.
        target_tokens: The tokens of the decoder's positions, if the model has an encoder too.
        example: The index of the example to show, within the batch.

    Returns:
        A `Page`. A notebook displays it, and `page.save(path)` writes it to a file.

    Examples:
        >>> x, layer = np.ones((1, 3, 8)), ka.MultiHeadAttention(4, 2)
        >>> _, weights = layer(x, x, return_attention_scores=True)
        >>> ka.plotting.view({"self": weights}, ["the", "red", "car"]).save("heads.html")
    """
    if not isinstance(maps, Mapping) or not maps:
        rule = "be a dict of weights by name, as `attention_maps` gives"
        checks.refuse("maps", rule, maps if isinstance(maps, Mapping) else type(maps))
    sentences = source_tokens, target_tokens
    chosen = {key: one_example(key, weights, example) for key, weights in maps.items()}
    sides = {
        key: read_sides(x, *tokens_of(key, MAP_INFO.get(maps[key]), chosen, *sentences))
        for key, x in chosen.items()
    }
    every_side = [side for pair in sides.values() for side in pair]
    shown = {
        key: without_padding(np.asarray(x), sides[key], every_side) for key, x in chosen.items()
    }
    if (count := sum(x.weights.size for x in shown.values())) > MOST_WEIGHTS:
        raise ValueError(
            f"These maps have {count:,} weights, and a page holds at most {MOST_WEIGHTS:,}. Pick "
            f"fewer layers, as in `attention_maps(model, inputs, layers=[{next(iter(maps))!r}])`, "
            "or give fewer tokens."
        )
    data = [packed(str(key), x) for key, x in shown.items()]
    # With no "<" in it, no token can end the script that holds it.
    return Page(filled("page.html", json.dumps(data).replace("<", "\\u003c")))


def filled(template: str, content: str) -> str:
    text = resources.files(__package__).joinpath(template).read_text(encoding="utf-8")
    return text.replace("CONTENT", content)


def one_example(key: str, weights: Any, example: int) -> Any:
    """Checks a map, and returns one example's weights as (heads, queries, keys)."""
    info = MAP_INFO.get(weights)
    weights = weights if isinstance(weights, LabelledWeights) else to_floats(weights)
    if weights.ndim not in (2, 3, 4) or 0 in weights.shape or (info and info.pools_a_grid):
        rule = "be a batch of weights over sequences. For a grid, use `plot_overlay`"
        checks.refuse_shape(f"maps[{key!r}]", rule, weights.shape)
    if checks.integer("example", example, minimum=-len(weights)) >= len(weights):
        checks.refuse("example", f"be below the batch size, {len(weights)}", example)
    check_finite(f"maps[{key!r}]", chosen := weights[example])
    if info and not info.has_queries:
        chosen = chosen[..., None, :]
    return chosen[(None,) * (3 - chosen.ndim)]


def packed(name: str, shown: LabelledMap) -> dict[str, Any]:
    # A share below this is the rounding error of a row's sum.
    sink = None if shown.sink is None else encoded(np.where(shown.sink < 1e-4, 0, shown.sink))
    return {
        "name": name,
        "shape": shown.weights.shape,
        "keys": shown.columns,
        "queries": shown.rows,
        "weights": encoded(shown.weights),
        "sink": sink,
    }


def encoded(numbers: np.ndarray) -> dict[str, str]:
    """The numbers to two significant digits: a table of `values`, and each number's place in it.

    A place takes two characters of six bits. That is enough for 20 powers of ten, of either sign.
    """
    numbers = numbers.ravel().astype(float)
    numbers[np.abs(numbers) < 1e-20 * np.abs(numbers).max()] = 0
    unit = 10 ** (np.floor(np.log10(np.abs(np.where(numbers == 0, 1, numbers)))) - 1)
    values, places = np.unique(np.round(numbers / unit) * unit, return_inverse=True)
    characters = ord("?") + np.stack(np.divmod(places, 64), axis=1).astype("uint8")
    return {"values": " ".join(f"{x:.2g}" for x in values), "places": characters.tobytes().decode()}
