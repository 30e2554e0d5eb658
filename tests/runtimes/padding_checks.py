"""Padding, and gradients that would be wrong, under another backend."""

import sys
import warnings

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import normal
from tests.padding import grammar

assert keras.backend.backend() == sys.argv[1]
warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")

steps = ["rms", "attention", "both_ways", "gate", "convolution", "reversed"]
assert grammar.check(steps, slice(1, 3), paddings=[(2, 1)])
assert not grammar.check(["reverse"])

# A compiled step has the masks too.
model, padded = grammar.build(["rms", "block"]), np.pad(grammar.TEXT, ((0, 0), (0, 2)))
np.testing.assert_allclose(*map(model.predict_on_batch, (padded, grammar.TEXT)), atol=1e-5)

x, monotonic = keras.ops.convert_to_tensor(normal(1, 3, 2)), ka.MonotonicAttention(2)
monotonic(x, x)
if sys.argv[1] == "jax":
    import jax

    with pytest.raises(ValueError, match="`training=True`"):
        jax.grad(lambda x: monotonic(x, x).sum())(x)
    assert np.isnan(jax.jit(jax.grad(lambda x: monotonic(x, x).sum()))(x)).all()
    layer = ka.MultiHeadAttention(1, 2, rotary_base=9.0)
    with pytest.raises(ValueError, match="must fit int32"):
        layer(x, positions=np.array([[0, 1, 2**31]]))
    layer(x)
    with pytest.raises(ValueError, match="must fit int32"):
        layer.step(x, layer.init_cache(1, 3), positions=np.array([[0, 1, 2**31]]))
    assert np.isnan(
        jax.jit(lambda mask: layer(x, x, value_mask=mask))(-np.eye(1, 3, dtype="int32"))
    ).all()
else:
    with pytest.raises(ValueError, match="`training=True`"):
        monotonic(x, x).sum().backward()
    layer = ka.MultiHeadAttention(1, 2, dropout=0.5)
    layer(x, x)
    with pytest.raises(ValueError, match="remat"):
        keras.remat(lambda x: layer(x, x, training=True))(x).sum().backward()
