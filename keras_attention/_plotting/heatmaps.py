"""Weights as a grid of coloured cells."""

import math
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._plotting.figures import colour_range, new_axes
from keras_attention._plotting.tokens import Shown, Tokens, read_sides, without_padding

FONT_SIZES = (7, 10)
MOST_INCHES = (12, 18)  # of one head's cells, and of a whole row or column of heads
SINK_INCHES = 0.5


def plot_alignment(
    weights: Any,
    source_tokens: Tokens | None = None,
    target_tokens: Tokens | None = None,
    ax: Any = None,
) -> Any:
    """Draws one example's weights, with the source across and the target down.

    Give a token for every position, or for the real ones alone: if just as many positions have
    weight, the tokens label those, wherever the padding is. Otherwise they label the first ones.

    Padding is left out: positions without a token and, at either end, queries with no weights and
    tokens that are `""`, `"<pad>"` or `"[PAD]"`. Such a key stays if it was read, since it shows a
    missing mask. Of more tokens than can be read, every few get their label.

    Negative weights are red. If rows sum to less than 1, a bar beside each shows the rest, which is
    the share that a sink took.

    Args:
        weights: (queries, keys), or (keys,) for one strip, as from `AttentionPooling`.
        source_tokens: A label for each key; by default, their numbers.
        target_tokens: A label for each query.
        ax: The matplotlib axes to draw on. Without it, a figure is made to fit the tokens; it
            needs no screen, and pyplot does not know of it.

    Returns:
        The axes. `ax.figure.savefig(path)` saves the picture, and a notebook shows it.

    Examples:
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
    weights = np.atleast_2d(weights)[None]
    picture = Picture(*without_padding(weights, *read_sides(weights, source_tokens, target_tokens)))
    if ax is None:
        (ax,) = picture.new_axes(1, 1)
    picture.add_scale(picture.draw(ax, 0), ax)
    return ax


def plot_heads(
    weights: Any,
    source_tokens: Tokens | None = None,
    target_tokens: Tokens | None = None,
    ax: Any = None,
) -> Any:
    """Draws each head of one example as `plot_alignment` does, all on one colour scale.

    Args:
        weights: (heads, queries, keys).
        source_tokens: A label for each key; by default, their numbers.
        target_tokens: A label for each query.
        ax: Axes to draw on: one for each head, or a single one whose place they share.

    Returns:
        The figure. `figure.savefig(path)` saves the picture.

    Examples:
        >>> x, words = np.ones((1, 3, 8)), ["the", "red", "car"]
        >>> _, weights = ka.MultiHeadAttention(4, 2)(x, x, return_attention_scores=True)
        >>> ka.plotting.plot_heads(weights[0], words, words).savefig("heads.png")
    """
    weights = to_floats(weights)
    if weights.ndim != 3 or len(weights) == 0:
        rule = "have shape (heads, queries, keys): pick one example, as `weights[0]`"
        checks.refuse_shape("weights", rule, weights.shape)
    picture = Picture(*without_padding(weights, *read_sides(weights, source_tokens, target_tokens)))
    heads = len(weights)
    columns = min(
        heads, 2 if picture.weights.shape[2] > 20 and heads <= 4 else max(4, math.isqrt(heads))
    )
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


class Picture(Shown):
    def new_axes(self, rows: int, columns: int) -> Any:
        """One for each head. The cells are about square, until the figure would grow too large."""
        heads, queries, keys = self.weights.shape
        per_token = float(np.interp(max(queries, keys), [5, 15, 50], [0.45, 0.3, 0.17]))
        width, height = (
            min(per_token * tokens, MOST_INCHES[0], MOST_INCHES[1] / panels)
            for tokens, panels in ((keys, columns), (queries, rows))
        )
        height = min(height, width * max(queries / keys, 1))
        left, top = (0.08 * max(map(len, x), default=3) for x in (self.rows, self.columns))
        right = 0.3 if self.sink is None else 0.5 + SINK_INCHES
        width = columns * (width + left + right) + 1.0 + top / 2
        height = rows * (height + top + 0.6) + 0.7 * (queries == 1)
        return new_axes((width, height), rows, columns, heads)

    def draw(self, ax: Any, head: int) -> Any:
        _, queries, keys = self.weights.shape
        # A layout engine cuts labels off axes of a fixed shape; without one, a strip needs it.
        aspect = "equal" if queries == 1 and ax.figure.get_layout_engine() is None else "auto"
        low, high = colour_range(self.weights)
        scale = {"cmap": "RdBu" if low < 0 else "Blues", "vmin": low, "vmax": high}
        image = ax.imshow(self.weights[head], aspect=aspect, **scale)
        box, points = ax.get_window_extent(), 72 / ax.figure.dpi
        slanted = {"rotation": 60, "ha": "left", "va": "center", "rotation_mode": "anchor"}
        ax.xaxis.tick_top()
        label(ax.xaxis, self.columns, keys, box.width * points, **slanted)
        label(ax.yaxis, self.rows, queries, box.height * points)
        ax.tick_params(length=0)
        if self.sink is not None:
            draw_sink(ax, self.sink[head])
        return image

    def add_scale(self, image: Any, ax: Any) -> None:
        _, queries, keys = self.weights.shape
        if queries == 1:
            from matplotlib.transforms import ScaledTranslation, blended_transform_factory

            # In inches below the strip: a share of its height would move while it is laid out.
            below = ax.figure.dpi_scale_trans + ScaledTranslation(0, 0, ax.transAxes)
            frame = blended_transform_factory(ax.transAxes, below)
            place, orientation = [0, -0.25, min(1, 10 / keys), 0.12], "horizontal"
        else:
            frame, gap = ax.transAxes, max(0.3 / keys, 0.015)
            start = 1 if self.sink is None else 1 + 1.3 * sink_width(ax)
            place, orientation = [start + gap, 0, gap, 1], "vertical"
        bar = ax.inset_axes(place, transform=frame)
        ax.figure.colorbar(image, cax=bar, orientation=orientation, label="weight")


def sink_width(ax: Any) -> float:
    """As a fraction of the map's width."""
    return float(min(SINK_INCHES * ax.figure.dpi / ax.get_window_extent().width, 0.3))


def draw_sink(ax: Any, shares: np.ndarray) -> None:
    """As bars, since a large share on the weights' colour scale would leave them all white."""
    bars = ax.inset_axes([1 + 0.2 * sink_width(ax), 0, sink_width(ax), 1], label="sink")
    bars.barh(range(len(shares)), shares, height=0.8 if len(shares) < 50 else 1, color="0.45")
    bars.set(xlim=(0, 1), ylim=ax.get_ylim(), xticks=[0, 1], yticks=[])
    bars.set_title("sink", fontsize=FONT_SIZES[1], y=1)
    bars.tick_params(length=0, labelsize=FONT_SIZES[0])


def label(axis: Any, labels: list[str], count: int, points: float, **style: Any) -> None:
    if not labels and count > 1:
        axis.get_major_locator().set_params(integer=True)
        return
    room = points / count
    every = 1 if room >= FONT_SIZES[0] else math.ceil(1.5 * FONT_SIZES[0] / room)
    # Tokens are text as it stands: "$5 or $6" is no formula.
    text = {"parse_math": False, "usetex": False, "fontsize": np.clip(0.8 * room, *FONT_SIZES)}
    axis.set_ticks(range(0, len(labels), every), labels[::every], **text, **style)
