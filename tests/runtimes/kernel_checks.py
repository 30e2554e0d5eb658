"""The fused and the blocked kernels against the plain path, under another backend."""

import sys
from unittest import mock

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from keras_attention._core import scores
from keras_attention._core.kernels import blocked, fused
from tests.core.cases import random_case
from tests.helpers import normal, padding, randomize

backend = sys.argv[1]
assert keras.backend.backend() == backend
scores.DotProduct.TILE = scores.Additive.TILE = (2, 2, 30)
used = []


def listed(module, name):
    function = getattr(module, name)
    setattr(module, name, lambda *args: used.append(name) or function(*args))


def gradients(function, arrays):
    """Of a fixed function of the result. They can be differentiated again."""
    if backend == "jax":
        import jax

        return jax.grad(lambda xs: ops.sum(ops.sin(function(*xs) + 1)))(list(arrays))
    import torch

    loss = ops.sum(ops.sin(function(*arrays) + 1))
    again = function.__name__ == "inner"
    return list(torch.autograd.grad(loss, arrays, create_graph=again, materialize_grads=True))


def results(layer, inputs, arguments, second):
    layer.build(inputs[0].shape, inputs[1].shape)
    weights = randomize(layer).trainable_weights
    seeds = [x.value for x in layer.non_trainable_variables]

    def call(query, value, *rest):
        bias = rest[0] if len(inputs) == 3 else None
        given = {"attention_bias": bias, "training": True, **arguments}
        return layer.stateless_call(rest[len(inputs) - 2 :], seeds, query, value, **given)[0]

    def inner(*arrays):
        return call(*arrays)

    def run(*arrays):
        slope = gradients(lambda *xs: gradients(inner, xs)[0], arrays) if second else []
        return [call(*arrays), *gradients(call, arrays), *slope]

    arrays = [ops.convert_to_tensor(x) for x in (*inputs, *(w.numpy() for w in weights))]
    if backend == "torch":
        return run(*(x.requires_grad_() for x in arrays))
    import jax

    return jax.jit(run)(*arrays)


def check(make, inputs, arguments, *kernels, second=False, tolerance=2e-4):
    used.clear()
    found, expected = (
        results(make(implementation=x), inputs, arguments, second) for x in ("tiled", "plain")
    )
    assert set(used) == {*kernels}, (used, arguments)
    for a, b in zip(found, expected, strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in (a, b))
        np.testing.assert_allclose(a, b, atol=tolerance * max(1, abs(b).max()), equal_nan=False)


listed(blocked, "along"), listed(fused, f"by_{backend}")
for seed in (0, 2, 3, 4, 6):
    check(*random_case(seed), "along")

inputs, real = [normal(3, 9, 8), normal(3, 7, 8)], padding([7, 0, 4], 7)
causal = {"use_causal_mask": True}


def make(**options):
    return ka.MultiHeadAttention(4, 8, num_key_value_heads=2, **options)


check(make, inputs, {**causal, "value_mask": real[:, ::-1].copy()}, "along", second=True)

padded = {"value_mask": real, "query_mask": padding([9, 9, 2], 9)}
if backend == "torch":
    for arguments in (causal, padded):
        check(make, inputs, arguments, "by_torch", second=True)
    keras.config.disable_flash_attention()
    check(make, inputs, causal, "along")
    sys.exit()

import jax  # noqa: E402

keras.config.set_dtype_policy("mixed_bfloat16")
scores.DotProduct.TILE = (1, 1, 1)  # an accelerator's tiles are wider
coarse, real_kernel = {"tolerance": 8e-2}, jax.nn.dot_product_attention
with mock.patch.object(jax, "default_backend", return_value="gpu"):
    check(make, inputs, causal, "by_jax", "along", **coarse)  # there is no cuDNN here

    def as_if_cudnn(*args, implementation, **kwargs):
        assert implementation == "cudnn"
        return real_kernel(*args, **kwargs)

    jax.nn.dot_product_attention = as_if_cudnn
    for arguments in (causal, {"query_mask": padded["query_mask"]}):
        check(make, inputs, arguments, "by_jax", **coarse)
    check(make, inputs, padded, "along", **coarse)
    with mock.patch.object(jax, "default_backend", return_value="tpu"):
        check(make, inputs, {}, "along", **coarse)
    keras.config.disable_flash_attention()
    check(make, inputs, causal, "along", **coarse)
