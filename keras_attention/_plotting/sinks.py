"""The share of a query's attention that goes to no key."""

import numpy as np

SUM_TOLERANCE = 0.01  # the tolerance for a row's sum, wide enough for bfloat16


def sink_shares(weights: np.ndarray) -> np.ndarray | None:
    """1 minus the sum of each row of (heads, queries, keys) weights, or 0 for an empty row.

    Returns None if the rows sum to 1, or if the weights are not probabilities (linear attention).
    """
    sums = weights.sum(axis=-1)
    shares = np.where(sums > 0, np.maximum(1 - sums, 0), 0)
    are_shares = np.all(weights >= 0) and np.all(sums < 1 + SUM_TOLERANCE)
    return shares if are_shares and np.any(shares > SUM_TOLERANCE) else None
