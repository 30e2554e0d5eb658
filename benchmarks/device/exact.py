"""Self-attention and its gradient in float64 NumPy, for x of shape (batch, heads, length, width).

The gradient is that of half the sum of the squared outputs, as in `benchmarks.modes`.
"""

import numpy as np


def softmax_and_back(
    scores: np.ndarray, allowed: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The output, and the gradients of the scores and of x as the values."""
    weights = np.where(allowed, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    output = weights @ x
    of_weights = output @ x.swapaxes(-1, -2)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True))
    return output, of_scores, weights.swapaxes(-1, -2) @ output


def dot_product(x: np.ndarray, allowed: np.ndarray) -> list[np.ndarray]:
    scale = x.shape[-1] ** -0.5
    output, of_scores, of_x = softmax_and_back(scale * x @ x.swapaxes(-1, -2), allowed, x)
    return [output, of_x + scale * (of_scores + of_scores.swapaxes(-1, -2)) @ x]


def additive(x: np.ndarray, allowed: np.ndarray, weights: list[np.ndarray]) -> list[np.ndarray]:
    w, u, b, v = weights
    hidden = np.tanh((x @ w)[..., :, None, :] + (x @ u + b)[..., None, :, :])
    output, of_scores, of_x = softmax_and_back(hidden @ v, allowed, x)
    of_hidden = of_scores[..., None] * v * (1 - hidden**2)
    return [output, of_x + of_hidden.sum(-2) @ w.T + of_hidden.sum(-3) @ u.T]
