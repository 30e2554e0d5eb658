"""Pictures of attention weights. Needs the `plot` extra."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._core import checks
from keras_attention._core.tensors import to_floats, to_numpy
from keras_attention._extras import import_extra

__all__ = ["plot_alignment", "plot_heads"]

PADDING_LABEL = re.compile(r"|[<\[]pad[>\]]", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
FONT_SIZE = 10


def plot_alignment(
    weights: Any,
    source_tokens: Sequence[str | bytes],
    target_tokens: Sequence[str | bytes] | None = None,
    ax: Any = None,
) -> Any:
    """Draws one example's weights, with the source across and the target down.

    Padding is left out: whatever lies past the last token and, at either end, queries with no
    weights and tokens that are `""`, `"<pad>"` or `"[PAD]"`. A padded key that was read stays,
    since it shows a missing mask.

    Args:
        weights: (queries, keys), or (keys,) for one strip, as from `AttentionPooling`.
        source_tokens: A label for each key.
        target_tokens: A label for each query.
        ax: The matplotlib axes to draw on. Without it, a figure is made to fit the tokens; it
            needs no screen, and pyplot does not know of it.

    Returns:
        The axes. `ax.figure.savefig(path)` saves the picture.

    Example:
        >>> ax = ka.plotting.plot_alignment([[0, 1], [1, 0]], ["red", "car"], ["voiture", "rouge"])
        >>> ax.figure.savefig("alignment.png")
    """
    weights = to_floats(weights)
    if weights.ndim not in (1, 2):
        rule = (
            "have shape (queries, keys) or (keys,): pick one example, as `weights[0]`, and for "
            "several heads use `plot_heads`"
        )
        checks.refuse_shape("weights", rule, weights.shape)
    picture = _Picture.of(np.atleast_2d(weights)[None], source_tokens, target_tokens)
    if ax is None:
        (ax,) = picture.new_axes(1, 1)
    picture.add_scale(picture.draw(ax, 0), ax)
    return ax


def plot_heads(
    weights: Any,
    source_tokens: Sequence[str | bytes],
    target_tokens: Sequence[str | bytes] | None = None,
    ax: Any = None,
) -> Any:
    """Draws each head of one example as `plot_alignment` does, all on one colour scale.

    Args:
        weights: (heads, queries, keys).
        source_tokens: A label for each key.
        target_tokens: A label for each query.
        ax: Axes to draw on: one for each head, or a single one whose place they share.

    Returns:
        The figure. `figure.savefig(path)` saves the picture.

    Example:
        >>> x, words = np.ones((1, 3, 8)), ["the", "red", "car"]
        >>> _, weights = ka.MultiHeadAttention(4, 2)(x, x, return_attention_scores=True)
        >>> ka.plotting.plot_heads(weights[0], words, words).savefig("heads.png")
    """
    weights = to_floats(weights)
    if weights.ndim != 3 or len(weights) == 0:
        rule = "have shape (heads, queries, keys): pick one example, as `weights[0]`"
        checks.refuse_shape("weights", rule, weights.shape)
    picture, heads = _Picture.of(weights, source_tokens, target_tokens), len(weights)
    columns = min(heads, 4 if len(picture.columns) <= 20 else 2)
    rows = math.ceil(heads / columns)
    if ax is None:
        axes = picture.new_axes(rows, columns)
    elif hasattr(ax, "imshow") and heads > 1:
        ax.set_axis_off()
        corners = [(i % columns / columns, 1 - (i // columns + 1) / rows) for i in range(heads)]
        axes = [ax.inset_axes((*corner, 0.65 / columns, 0.65 / rows)) for corner in corners]
    else:
        axes = list(np.ravel(ax))
        if len(axes) < heads:
            checks.refuse("ax", f"be one axes, or one for each of the {heads} heads", ax)
    for head, one in enumerate(axes[:heads]):
        image = picture.draw(one, head)
        one.set_xlabel(f"head {head}")
    picture.add_scale(image, axes[columns - 1])
    return axes[0].figure


class _Picture(NamedTuple):
    weights: np.ndarray  # (heads, queries, keys), without padding
    columns: list[str]
    rows: list[str]  # empty if the queries have no labels

    @classmethod
    def of(cls, weights: np.ndarray, source_tokens: Any, target_tokens: Any) -> "_Picture":
        _, queries, keys = weights.shape
        columns = _labels("source_tokens", source_tokens, keys)
        rows = [] if target_tokens is None else _labels("target_tokens", target_tokens, queries)
        weights = weights[:, : len(rows) or None, : len(columns)]
        reads = np.any(weights != 0, axis=(0, 2))
        down = _span(reads & ~_marks_padding(rows) if rows else reads)
        across = _span(np.any(weights[:, down] != 0, axis=(0, 1)) | ~_marks_padding(columns))
        return cls(weights[:, down, across], columns[across], rows[down])

    def new_axes(self, rows: int, columns: int) -> list[Any]:
        """One for each head, in a figure of a size that makes the cells about square."""
        heads, queries, keys = self.weights.shape
        inches_per_token = float(np.interp(max(queries, keys), [5, 15, 50], [0.45, 0.3, 0.17]))
        inches_per_token *= min(1.0, 200 / max(queries, keys))  # or the image grows too large
        left, top = (0.08 * max(map(len, x), default=0) for x in (self.rows, self.columns))
        width = columns * (inches_per_token * keys + left + 0.3) + 1.0 + top / 2
        height = rows * (inches_per_token * queries + top + 0.6) + 0.7 * (queries == 1)
        figure_module = import_extra("matplotlib.figure", "plot")
        figure = figure_module.Figure(figsize=(width, height), layout="constrained")
        return [figure.add_subplot(rows, columns, i + 1) for i in range(heads)]

    def draw(self, ax: Any, head: int) -> Any:
        # Up to the largest weight, not to 1: over 50 keys, most weights would all look white.
        top = np.max(self.weights, initial=0, where=np.isfinite(self.weights)) or 1
        _, queries, keys = self.weights.shape
        # A layout engine cuts labels off axes of a fixed shape; without one, a strip needs it.
        aspect = "equal" if queries == 1 and ax.figure.get_layout_engine() is None else "auto"
        image = ax.imshow(self.weights[head], cmap="Blues", vmin=0, vmax=top, aspect=aspect)
        box = ax.get_window_extent()
        points_per_token = min(box.width / keys, box.height / queries) * 72 / ax.figure.dpi
        size = float(np.clip(0.8 * points_per_token, 1, FONT_SIZE))
        # Tokens are text as it stands: "$5 or $6" is no formula.
        text = {"parse_math": False, "usetex": False, "fontsize": size}
        slanted = {"rotation": 60, "ha": "left", "va": "center", "rotation_mode": "anchor"}
        ax.xaxis.tick_top()
        ax.set_xticks(range(keys), self.columns, **text, **slanted)
        ax.set_yticks(range(len(self.rows)), self.rows, **text)
        ax.tick_params(length=0)
        return image

    def add_scale(self, image: Any, ax: Any) -> None:
        _, queries, keys = self.weights.shape
        if queries == 1:
            place, orientation = [0, -0.5, min(1, 10 / keys), 0.2], "horizontal"
        else:
            gap = max(0.3 / keys, 0.015)
            place, orientation = [1 + gap, 0, gap, 1], "vertical"
        bar = ax.figure.colorbar(image, cax=ax.inset_axes(place), orientation=orientation)
        bar.set_label("weight")


def _labels(name: str, tokens: Any, room: int) -> list[str]:
    if isinstance(tokens, str | bytes):
        checks.refuse(name, "be a list of tokens, not one string", tokens)
    tokens = to_numpy(tokens) if hasattr(tokens, "shape") else tokens
    labels = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in tokens]
    if not 0 < len(labels) <= room:
        checks.refuse(name, f"have from 1 to {room} tokens, to match the weights", labels)
    # No font draws a control character, so each is shown as Python writes it.
    return [CONTROL.sub(lambda found: repr(found[0])[1:-1], label) for label in labels]


def _marks_padding(labels: list[str]) -> np.ndarray:
    return np.array([bool(PADDING_LABEL.fullmatch(label)) for label in labels])


def _span(real: np.ndarray) -> slice:
    """From the first True to the last, or everything if there is none."""
    found = np.flatnonzero(real)
    return slice(found[0], found[-1] + 1) if len(found) else slice(None)
