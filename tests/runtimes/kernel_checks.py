"""The fused and the blocked kernels against the plain path, under another backend."""

import functools
import sys
from unittest import mock

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from keras_attention._backend import devices, fused
from keras_attention._core import kernels, scores
from keras_attention._core.heads import transposed
from keras_attention._core.kernels import costs, online
from keras_attention._core.modifiers import Band
from keras_attention._core.positions import positions
from keras_attention._core.problem import Problem
from tests.core.cases import random_case
from tests.helpers import normal, padding, randomize

backend = sys.argv[1]
assert keras.backend.backend() == backend
scores.DotProduct.TILE = scores.Additive.TILE = (2, 2, 30)
used = []


def listed(kernel):
    return kernel._replace(run=lambda *args: used.append(kernel.name) or kernel.run(*args))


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


def check(make, inputs, arguments, kernel, second=False, tolerance=2e-4):
    used.clear()
    found, expected = (
        results(make(implementation=x), inputs, arguments, second) for x in ("tiled", "plain")
    )
    assert set(used) == {kernel}, (used, arguments)
    for a, b in zip(found, expected, strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in (a, b))
        np.testing.assert_allclose(a, b, atol=tolerance * max(1, abs(b).max()), equal_nan=False)


kernels.KERNELS[:] = map(listed, kernels.KERNELS)
for seed in (0, 2, 3, 4, 6):
    check(*random_case(seed), "blocked")

inputs, real = [normal(3, 9, 8), normal(3, 7, 8)], padding([7, 0, 4], 7)
causal = {"use_causal_mask": True}


def make(**options):
    return ka.MultiHeadAttention(4, 8, num_key_value_heads=2, **options)


check(make, inputs, {**causal, "value_mask": real[:, ::-1].copy()}, "blocked", second=True)

# A block reads only the keys in its window, with a bias or without, and so none that is NaN there.
long = [normal(2, 30, 8), normal(2, 27, 8)]
for options, arguments in (({}, causal), ({"soft_cap": 2.0}, {})):
    narrow = functools.partial(make, sliding_window=3, **options)
    with mock.patch.object(fused, "is_available", return_value=False):
        check(narrow, long, arguments, "blocked")
x = normal(1, 400, 1, 4)
poisoned = np.where(np.arange(400)[:, None, None] == 0, np.nan, x)
with mock.patch.dict(costs.PLAIN_BYTES, cpu=1):
    last = [ka.ops.dot_product_attention(x, x, y, sliding_window=2)[:, 200:] for y in (x, poisoned)]
np.testing.assert_allclose(*map(ops.convert_to_numpy, last), equal_nan=False)

# Sinks need the log-sum-exp.
check(lambda **options: make(use_sinks=True, **options), inputs, {"value_mask": real}, "blocked")

# The log-sum-exp comes from the blocked kernel, as a fused one has none.
arrays = [ops.convert_to_tensor(normal(3, 2, 9, 4, seed=i)) for i in range(3)]
arrays = [x.requires_grad_() for x in arrays] if backend == "torch" else arrays
found = {}
for implementation in ("tiled", "plain"):

    def total(*arrays, implementation=implementation):
        problem = Problem(*arrays, scores.DotProduct(), needs_log_sum_exp=True)
        mix, _, total = kernels.kernel_for(problem, implementation).run(problem, implementation)
        return mix + total

    used.clear()
    found[implementation] = [total(*arrays), *gradients(total, arrays)]
    assert set(used) == ({"blocked"} if implementation == "tiled" else set())
for a, b in zip(*found.values(), strict=True):
    np.testing.assert_allclose(*map(ops.convert_to_numpy, (a, b)), atol=1e-4)

padded = {"value_mask": real, "query_mask": padding([9, 9, 2], 9)}
if backend == "torch":
    for arguments in (causal, padded):
        check(make, inputs, arguments, "fused", second=True)
    keras.config.disable_flash_attention()
    check(make, inputs, causal, "blocked")
    sys.exit()

import jax  # noqa: E402


# The derivative that is written by hand serves forward mode and `vmap` too.
def transformed(implementation):
    def attend(x):
        modifiers = (Band.of(positions(9), transposed(positions(9)), True, None, True),)
        problem = Problem(x, ops.sin(x[:, :1]), x[:, 1:], scores.DotProduct(), modifiers)
        return kernels.kernel_for(problem, implementation).run(problem, implementation).mix

    slopes = jax.vmap(jax.grad(lambda x: ops.sum(attend(x) ** 2)))(ops.stack(arrays))
    return jax.jvp(attend, arrays[:1], arrays[1:2])[1], slopes


with mock.patch.object(online, "tangent", wraps=online.tangent) as by_hand:
    pairs = zip(
        *(jax.jit(transformed, static_argnums=0)(x) for x in ("tiled", "plain")), strict=True
    )
assert by_hand.called
for a, b in pairs:
    np.testing.assert_allclose(a, b, atol=1e-4)

# An export leaves the batch size open.
layer = make(implementation="tiled")
attend = jax.jit(lambda *x: layer(*x, **causal))
layer.build(inputs[0].shape, inputs[1].shape)
expected = attend(*inputs)
used.clear()
exported = jax.export.export(attend)(*jax.export.symbolic_args_specs(tuple(inputs), "batch, ..."))
np.testing.assert_allclose(exported.call(*inputs), expected, atol=1e-5)
assert set(used) == {"blocked"}

keras.config.set_dtype_policy("mixed_bfloat16")
scores.DotProduct.TILE = (1, 1, 1)  # an accelerator's tiles are wider
coarse, real_kernel = {"tolerance": 8e-2}, jax.nn.dot_product_attention
with mock.patch.object(jax, "default_backend", return_value="gpu"):
    check(make, inputs, causal, "blocked", **coarse)  # there is no cuDNN here

    def as_if_cudnn(*args, implementation, **kwargs):
        assert implementation == "cudnn"
        return real_kernel(*args, **kwargs)

    jax.nn.dot_product_attention = as_if_cudnn
    gpu = mock.Mock(compute_capability="7.5")  # a T4
    mock.patch.object(jax, "local_devices", return_value=[gpu]).start()
    check(make, inputs, causal, "blocked", **coarse)
    gpu.compute_capability = "12.0"
    for arguments in (causal, {"query_mask": padded["query_mask"]}):
        check(make, inputs, arguments, "fused", **coarse)
    with jax.default_device(jax.devices("cpu")[0]):
        assert devices.device_of(None) == "cpu"
    check(make, inputs, padded, "blocked", **coarse)
    with mock.patch.object(jax, "default_backend", return_value="tpu"):
        check(make, inputs, {}, "blocked", **coarse)
    keras.config.disable_flash_attention()
    check(make, inputs, causal, "blocked", **coarse)
