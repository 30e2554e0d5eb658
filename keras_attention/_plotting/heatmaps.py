"""Weights as a grid of coloured cells."""

import math
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._plotting.figures import colour_range, new_axes
from keras_attention._plotting.tokens import LabelledMap, Tokens, one_map

FONT_SIZES = (7, 10)
MOST_INCHES = (12, 18)  # of one head's cells, and of a whole row or column of heads
SINK_INCHES = 0.5


def plot_alignment(
    weights: Any,
    source_tokens: Tokens | None = None,
    target_tokens: Tokens | None = None,
    ax: Any = None,
) -> Any:
    """Draws one example's attention weights as a heatmap, with keys across and queries down.

    Give one token for every position, or tokens for the unpadded positions only. In the second
    case, the tokens label the positions that have weight. If the weights do not show which
    positions are padding, a `ValueError` is raised. If the labels would not fit, only every few
    tokens are labelled.

    The plot leaves out padding, but never a key that has weight, since that reveals a missing mask.
    Padding is:

    - Positions that have no token, if you give tokens for that axis.
    - Queries at either end whose weights are all zero.
    - Positions at either end whose token is `""`, `"<pad>"` or `"[PAD]"`.

    Positive weights are blue, and negative weights are red. If rows sum to less than 1, a bar
    beside each row shows the rest, which is the share that an attention sink took.

    Args:
        weights: One example's weights, (queries, keys). Weights of shape (keys,), as from
            `AttentionPooling`, are drawn as a single row.
        source_tokens: The labels of the keys. The default is the tokens that the weights carry,
            or else numbers.
        target_tokens: The labels of the queries, with the same default.
        ax: The matplotlib axes to draw on. By default, a new figure is sized to fit the tokens.
            That figure is created without pyplot, so `plt.show()` does not show it.

    Returns:
        The axes. A notebook displays them, and `ax.figure.savefig(path)` saves the plot.

    Examples:
        >>> ax = ka.plotting.plot_alignment([[0, 1], [1, 0]], ["red", "car"], ["voiture", "rouge"])
        >>> ax.figure.savefig("alignment.png")
    """
    if len(shape := to_floats(weights).shape) not in (1, 2):
        rule = (
            "have shape (queries, keys) or (keys,): pick one example, as `weights[0]`, and for "
            "several heads use `plot_heads`"
        )
        checks.refuse_shape("weights", rule, shape)
    picture = Heatmaps(*one_map(weights, source_tokens, target_tokens))
    if ax is None:
        (ax,) = picture.sized_axes(1, 1)
    picture.add_scale(picture.draw(ax, 0), ax)
    return ax


def plot_heads(
    weights: Any,
    source_tokens: Tokens | None = None,
    target_tokens: Tokens | None = None,
    ax: Any = None,
) -> Any:
    """Draws a heatmap for each attention head of one example, all on the same colour scale.

    Tokens, padding, negative weights and sinks are handled as `plot_alignment` describes.

    Args:
        weights: One example's weights, (heads, queries, keys).
        source_tokens: The labels of the keys. The default is the tokens that the weights carry,
            or else numbers.
        target_tokens: The labels of the queries, with the same default.
        ax: The matplotlib axes to draw on: one for each head, or a single one whose area is divided
            among the heads. By default, a new figure is created.

    Returns:
        The figure. A notebook displays it, and `figure.savefig(path)` saves it.

    Examples:
        >>> x, words = np.ones((1, 3, 8)), ["the", "red", "car"]
        >>> _, weights = ka.MultiHeadAttention(4, 2)(x, x, return_attention_scores=True)
        >>> ka.plotting.plot_heads(weights[0], words, words).savefig("heads.png")
    """
    if len(shape := to_floats(weights).shape) != 3 or shape[0] == 0:
        rule = "have shape (heads, queries, keys): pick one example, as `weights[0]`"
        checks.refuse_shape("weights", rule, shape)
    picture = Heatmaps(*one_map(weights, source_tokens, target_tokens))
    heads = shape[0]
    columns = min(
        heads, 2 if picture.weights.shape[2] > 20 and heads <= 4 else max(4, math.isqrt(heads))
    )
    rows = math.ceil(heads / columns)
    if ax is None:
        axes = picture.sized_axes(rows, columns)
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


class Heatmaps(LabelledMap):
    def sized_axes(self, rows: int, columns: int) -> Any:
        """Creates axes for each head. Cells are about square, unless the figure gets too big."""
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
        # A single row needs a fixed aspect, but with one a layout engine would cut off the labels.
        aspect = "equal" if queries == 1 and ax.figure.get_layout_engine() is None else "auto"
        low, high = colour_range(self.weights)
        scale = {"cmap": "RdBu" if low < 0 else "Blues", "vmin": low, "vmax": high}
        image = ax.imshow(self.weights[head], aspect=aspect, **scale)
        box, points = ax.get_window_extent(), 72 / ax.figure.dpi
        slanted = {"rotation": 60, "ha": "left", "va": "center", "rotation_mode": "anchor"}
        ax.xaxis.tick_top()
        set_labels(ax.xaxis, self.columns, keys, box.width * points, **slanted)
        set_labels(ax.yaxis, self.rows, queries, box.height * points)
        ax.tick_params(length=0)
        if self.sink is not None:
            draw_sink(ax, self.sink[head])
        return image

    def add_scale(self, image: Any, ax: Any) -> None:
        _, queries, keys = self.weights.shape
        if queries == 1:
            from matplotlib.transforms import ScaledTranslation, blended_transform_factory

            # The offset is in inches, because the row's height changes during layout.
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
    """The width of the sink's bars, as a fraction of the map's width."""
    return float(min(SINK_INCHES * ax.figure.dpi / ax.get_window_extent().width, 0.3))


def draw_sink(ax: Any, shares: np.ndarray) -> None:
    """Draws the sink as bars. On the colour scale, a large share would turn all weights white."""
    bars = ax.inset_axes([1 + 0.2 * sink_width(ax), 0, sink_width(ax), 1], label="sink")
    bars.barh(range(len(shares)), shares, height=0.8 if len(shares) < 50 else 1, color="0.45")
    bars.set(xlim=(0, 1), ylim=ax.get_ylim(), xticks=[0, 1], yticks=[])
    bars.set_title("sink", fontsize=FONT_SIZES[1], y=1)
    bars.tick_params(length=0, labelsize=FONT_SIZES[0])


def set_labels(axis: Any, labels: list[str], count: int, points: float, **style: Any) -> None:
    if not labels and count > 1:
        axis.get_major_locator().set_params(integer=True)
        return
    room = points / count
    every = 1 if room >= FONT_SIZES[0] else math.ceil(1.5 * FONT_SIZES[0] / room)
    # Tokens are plain text: matplotlib would otherwise read "$5 or $6" as a formula.
    text = {"parse_math": False, "usetex": False, "fontsize": np.clip(0.8 * room, *FONT_SIZES)}
    axis.set_ticks(range(0, len(labels), every), labels[::every], **text, **style)
