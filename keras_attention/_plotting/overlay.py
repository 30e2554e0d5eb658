"""Draws attention weights over the image that they belong to."""

import math
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats, to_numpy
from keras_attention._plotting.figures import colour_range, new_axes
from keras_attention._plotting.sinks import sink_shares

POSITIVE, NEGATIVE = (1, 0.1, 0.5), (0, 0.75, 0.9)


def plot_overlay(weights: Any, image: Any, ax: Any = None) -> Any:
    """Draws one example's attention weights over its image, with more colour for more weight.

    Positive weights are pink, and negative weights are cyan. If the weights sum to less than 1, a
    caption says how much is missing. That happens with an attention sink, or if you have removed a
    class token.

    Args:
        weights: The weights of the image's patches, (rows, columns). If the patches are square, you
            may also pass the weights flattened row by row.
        image: One image, (height, width) or (height, width, channels), with 1, 3 or 4 channels. It
            is shown as it is if it is uint8 or lies between 0 and 1. Any other range of values is
            rescaled to run from black to white.
        ax: The matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes. A notebook displays them, and `ax.figure.savefig(path)` saves the plot.

    Examples:
        >>> ax = ka.plotting.plot_overlay(np.eye(4) / 4, np.zeros((32, 32, 3)))
        >>> ax.figure.savefig("overlay.png")
    """
    image = read_image(image)
    height, width = image.shape[:2]
    grid = read_grid(to_floats(weights), height / width)
    if ax is None:
        inches = 4.5 / max(height, width)
        (ax,) = new_axes((max(inches * width, 1) + 1.6, max(inches * height, 1) + 0.3))
        ax.set_anchor("W")  # which leaves the spare room to the colour scale's labels
    from matplotlib.colors import ListedColormap

    ax.imshow(image, cmap="gray", vmin=0, vmax=1)
    low, high = colour_range(grid)
    levels = np.linspace(low / high, 1, 255)
    veil = ListedColormap([(*(NEGATIVE if x < 0 else POSITIVE), 0.8 * abs(x)) for x in levels])
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    drawn = ax.imshow(grid, veil, vmin=low, vmax=high, extent=extent, interpolation="bilinear")
    ax.set(xticks=[], yticks=[])
    if (sink := sink_shares(grid.reshape(1, 1, -1))) is not None:
        ax.set_xlabel(f"{sink.item():.0%} of the weight is outside the image")
    ax.figure.colorbar(drawn, cax=ax.inset_axes([1.04, 0, 0.04, 1]), label="weight")
    return ax


def read_image(image: Any) -> np.ndarray:
    """Checks the image, and returns it as floats from 0 to 1."""
    image = to_numpy(image)
    if image.ndim != 2 and (image.ndim != 3 or image.shape[2] not in (1, 3, 4)):
        rule = "be one image, with 1, 3 or 4 channels last: pick one, as `images[0]`"
        checks.refuse_shape("image", rule, image.shape)
    image = image / 255 if image.dtype == np.uint8 else to_floats(image)
    low, high = np.nanmin(image), np.nanmax(image)
    return image if 0 <= low <= high <= 1 else (image - low) / (high - low or 1)


def read_grid(weights: np.ndarray, height_to_width: float) -> np.ndarray:
    rows = round(math.sqrt(weights.size * height_to_width))
    columns = round(math.sqrt(weights.size / height_to_width))
    if weights.ndim == 1 and rows * columns == weights.size:
        return weights.reshape(rows, columns)
    if weights.ndim != 2:
        rule = (
            "be one example's grid, (rows, columns): pick the example, the head and the query, "
            "leave out any class token, and reshape"
        )
        checks.refuse_shape("weights", rule, weights.shape)
    return weights
