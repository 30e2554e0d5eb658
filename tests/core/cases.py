"""Random layers and calls, on which every kernel must agree with the plain path."""

import random

import numpy as np

import keras_attention as ka
from tests.helpers import normal


def random_case(seed):
    """A layer's maker, its differentiable inputs and the call's other arguments."""
    rng = random.Random(seed)
    batch, queries, keys = rng.choice([1, 3, 5]), rng.randint(1, 14), rng.randint(1, 14)
    queries = max(queries, 2)  # one query is never tiled

    def maybe(value, otherwise=None):
        return value if rng.random() < 0.5 else otherwise

    options = {"scale": rng.choice([True, 0.7, "learned"]), "dropout": maybe(0.3, 0.0), "seed": 1}
    kind, heads = (
        [ka.MultiHeadAttention, ka.ScaledDotProductAttention, ka.BahdanauAttention][seed % 3],
        1,
    )
    if kind is ka.BahdanauAttention:
        options |= {"units": 5}
    else:
        options |= {"soft_cap": maybe(1.5), "sliding_window": maybe(rng.randint(1, 6))}
    if kind is ka.MultiHeadAttention:
        heads = 4
        options |= {"num_heads": 4, "key_dim": 6, "value_dim": 3, "qk_norm": maybe(True, False)}
        options |= {"num_key_value_heads": rng.choice([1, 2, 4]), "rotary_base": maybe(50.0)}

    def pairwise(seed):
        return normal(*(rng.choice([1, n, n]) for n in (batch, heads, queries, keys)), seed=seed)

    inputs = [normal(batch, queries, 7, seed=seed), normal(batch, keys, 7, seed=seed + 1)]
    if rng.random() < 0.5:
        bias = pairwise(seed)
        inputs.append(np.where(bias < -1.2, -np.inf, bias))
    arguments = {
        "query_mask": maybe(normal(batch, queries, seed=seed) > -1),
        "value_mask": maybe(
            (normal(batch, keys, seed=seed) > -1) & (np.arange(batch) != 1)[:, None]
        ),
        "attention_mask": maybe(pairwise(seed + 1) > -0.7),
        "query_offset": maybe(np.array([rng.randint(0, 6) for _ in range(batch)]), maybe(2)),
        "use_causal_mask": maybe(True, False),
    }
    return lambda **kwargs: kind(**options, **kwargs), inputs, arguments
