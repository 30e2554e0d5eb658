"""Pictures of attention weights. Needs the `plot` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_attention._core import checks
from keras_attention._extras import import_extra

__all__ = ["plot_alignment"]

INCHES_PER_TOKEN = 0.3


def plot_alignment(
    weights: Any,
    source_tokens: Sequence[str | bytes],
    target_tokens: Sequence[str | bytes] | None = None,
    ax: Any = None,
) -> Any:
    """Draws one example's weights, with the source across and the target down.

    Args:
        weights: (queries, keys), or (keys,) for one strip, as from `AttentionPooling`. Rows and
            columns past the last token are taken for padding and left out.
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
    weights = np.asarray(
        ops.convert_to_numpy(weights) if ops.is_tensor(weights) else weights, float
    )
    if weights.ndim not in (1, 2):
        rule = "have shape (queries, keys) or (keys,): pick one example and head, as `weights[0]`"
        checks.refuse_shape("weights", rule, weights.shape)
    weights = np.atleast_2d(weights)
    columns = _labels("source_tokens", source_tokens, weights.shape[1])
    rows = [] if target_tokens is None else _labels("target_tokens", target_tokens, len(weights))
    weights = weights[: len(rows) or None, : len(columns)]

    if ax is None:
        figure_module = import_extra("matplotlib.figure", "plot")
        height, width = (INCHES_PER_TOKEN * n for n in weights.shape)
        size = (max(width + 2.2, 3.5), height + 1.4)
        ax = figure_module.Figure(figsize=size, layout="compressed").subplots()
    image = ax.imshow(weights, cmap="Blues", vmin=0, vmax=1)
    # Tokens are text as it stands: "$5 or $6" is no formula.
    literal = {"parse_math": False, "usetex": False}
    slanted = {"rotation": 55, "ha": "left", "rotation_mode": "anchor"}
    ax.xaxis.tick_top()
    ax.set_xticks(range(len(columns)), columns, **literal, **slanted)
    ax.set_yticks(range(len(rows)), rows, **literal)
    ax.tick_params(length=0)
    if len(weights) > 1:
        ax.figure.colorbar(image, ax=ax, label="weight", ticks=[0, 0.5, 1])
    return ax


def _labels(name: str, tokens: Any, room: int) -> list[str]:
    if isinstance(tokens, str | bytes):
        checks.refuse(name, "be a list of tokens, not one string", tokens)
    tokens = tokens.numpy() if hasattr(tokens, "numpy") else tokens
    labels = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in tokens]
    if not 0 < len(labels) <= room:
        checks.refuse(name, f"have from 1 to {room} tokens, to match the weights", labels)
    return labels
