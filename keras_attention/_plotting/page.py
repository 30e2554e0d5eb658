"""`view`: all of a model's maps in one page, which needs no network."""

import base64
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
from keras_attention._inspection.roles import ROLES
from keras_attention._plotting.sides import tokens_of
from keras_attention._plotting.tokens import Shown, Tokens, read_sides, without_padding

MOST_WEIGHTS = 8_000_000  # about 11 MB


@dataclass(frozen=True)
class Page:
    """What `view` returns. A notebook shows it.

    Attributes:
        html: The whole page.

    Examples:
        >>> ka.plotting.view({"pool": [[0.9, 0.1]]}, ["good", "film"]).save("pool.html")
    """

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which any browser opens."""
        write_file(path, self.html.encode())

    def _repr_html_(self) -> str:
        # A frame keeps each page's script and styles from the notebook's, and from each other's.
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts" '
            'title="Attention weights" style="width: 100%; height: 640px; border: 0"></iframe>'
        )


def view(
    maps: Mapping[str, Any],
    source_tokens: Tokens | Mapping[str, Tokens],
    target_tokens: Tokens | Mapping[str, Tokens] | None = None,
    example: int = 0,
) -> Page:
    """A page with every layer and head at a glance, and what each token reads in any one of them.

    Negative weights are red. If rows sum to less than 1, a bar beside each shows the rest, which is
    the share that a sink took.

    For a translator, give `target_tokens` too. Each map gets the tokens of its own sides, and a
    warning tells you if those had to be guessed. To name the sides yourself, give two dicts with
    the keys of `maps`: `source_tokens` for the tokens that each map reads, and `target_tokens` for
    those that do the reading.

    Args:
        maps: From `attention_maps`: of self-attention, cross-attention or pooling. Over 8 million
            weights of one example are refused.
        source_tokens: The labels of the example's input. They are placed, and padding is left
            out, as in `plot_alignment`.
        target_tokens: Those of a decoder's positions.
        example: Which of the batch to show.

    Examples:
        >>> x, layer = np.ones((1, 3, 8)), ka.MultiHeadAttention(4, 2)
        >>> _, weights = layer(x, x, return_attention_scores=True)
        >>> ka.plotting.view({"self": weights}, ["the", "red", "car"]).save("heads.html")
    """
    if not isinstance(maps, Mapping) or not maps:
        rule = "be a dict of weights by name, as `attention_maps` gives"
        checks.refuse("maps", rule, maps if isinstance(maps, Mapping) else type(maps))
    chosen = {key: one_example(key, weights, example) for key, weights in maps.items()}
    roles = {key: ROLES[weights] for key, weights in maps.items()}
    tokens = tokens_of(chosen, roles, source_tokens, target_tokens)
    sides = {key: read_sides(x, *tokens[key]) for key, x in chosen.items()}
    every_side = [side for pair in sides.values() for side in pair]
    shown = {key: without_padding(x, *sides[key], every_side) for key, x in chosen.items()}
    if (count := sum(x.weights.size for x in shown.values())) > MOST_WEIGHTS:
        raise ValueError(
            f"These maps have {count:,} weights, and a page takes {MOST_WEIGHTS:,}. Pick layers, "
            f"as in `attention_maps(model, inputs, layers=[{next(iter(maps))!r}])`, or give fewer "
            "tokens."
        )
    data = [packed(str(key), x) for key, x in shown.items()]
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # With no "<" in it, no token can end the script that holds it.
    return Page(template.replace("MAPS_AS_JSON", json.dumps(data).replace("<", "\\u003c")))


def one_example(key: str, weights: Any, example: int) -> np.ndarray:
    """(heads, queries, keys)."""
    weights = to_floats(weights)
    if weights.ndim not in (2, 3, 4) or 0 in weights.shape:
        rule = "be a batch of weights over sequences. For a grid, use `plot_overlay`"
        checks.refuse_shape(f"maps[{key!r}]", rule, weights.shape)
    if checks.integer("example", example, minimum=-len(weights)) >= len(weights):
        checks.refuse("example", f"be below the batch size, {len(weights)}", example)
    if not np.isfinite(weights[example]).all():
        checks.refuse(f"maps[{key!r}]", "be finite: its layer has diverged", np.nan)
    return np.array(weights[example], ndmin=3)


def packed(name: str, shown: Shown) -> dict[str, Any]:
    """A byte for each weight: the square root of its size, as a share of its row's largest.

    The root keeps small weights apart. Signs take a bit each, and only if some are negative.
    """
    sizes, is_negative = np.abs(shown.weights), shown.weights < 0
    tops = sizes.max(axis=-1, keepdims=True)
    levels = np.round(255 * np.sqrt(sizes / np.where(tops > 0, tops, 1)))
    return {
        "name": name,
        "shape": sizes.shape,
        "keys": shown.columns,
        "queries": shown.rows,
        "tops": as_text(tops.astype("<f4")),
        "sink": "" if shown.sink is None else as_text(shown.sink.astype("<f4")),
        "signs": as_text(np.packbits(is_negative, bitorder="little")) if is_negative.any() else "",
        "bytes": as_text(levels.astype("uint8")),
    }


def as_text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
