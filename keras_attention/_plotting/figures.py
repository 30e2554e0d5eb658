"""Creates matplotlib figures without pyplot. They need no screen, and show in a notebook."""

import functools
import io
from typing import Any

import numpy as np

from keras_attention._backend.extras import import_extra


def new_axes(inches: tuple[float, float], rows: int = 1, columns: int = 1, count: int = 1) -> Any:
    figure = import_extra("matplotlib.figure", "plot").Figure(inches, layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for result in (figure, *axes):
        result._repr_png_ = functools.partial(as_png, figure)
    return axes


def as_png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def colour_range(weights: np.ndarray) -> tuple[float, float]:
    """The limits of the colour scale. If any weight is negative, 0 is in the middle.

    The scale ends at the largest weight and not at 1, or weights over 50 keys would all look white.
    """
    finite = weights[np.isfinite(weights)]
    top = float(np.max(np.abs(finite), initial=0)) or 1.0
    return -top if np.any(finite < 0) else 0.0, top
