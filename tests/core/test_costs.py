"""What `auto` chooses, and what it would choose on a GPU."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import keras_attention as ka
from keras_attention._core import kernels as our_kernels
from keras_attention._core.attention import Attended
from keras_attention._core.kernels import costs
from keras_attention._core.kernels.tiled.tiles import choose_grid
from tests.helpers import WIDTH, assert_close, built, normal, with_gradients

needs_gpu_kernels = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="It has no GPU kernels to look up."
)


@pytest.fixture
def gpu(monkeypatch):
    devices = [tf.config.LogicalDevice(f"/device:{x}:0", x) for x in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: devices)


@pytest.fixture
def choice(monkeypatch):
    """For 8 heads: "plain", "at run time", or a tile's rows."""

    def record(problem, implementation):
        tiles = costs.in_parts(problem, implementation)
        found.append("at run time" if tf.is_tensor(tiles) else choose_grid(problem).sizes[1])
        return Attended(problem.query)

    def record_plain(problem, implementation):
        found.append("plain")
        return Attended(problem.query)

    def choose(batch, length, taped=True, dtype="float32"):
        def call(x):
            layer = ka.ScaledDotProductAttention(dtype=dtype)
            return with_gradients(lambda x: layer(x, x), [x]) if taped else layer(x, x)

        spec = tf.TensorSpec((batch, 8, length, 4), dtype)
        tf.function(call, autograph=False).get_concrete_function(spec)
        return found[-1]

    found = []
    runs = {"tiled": record, "plain": record_plain}
    listing = [x._replace(run=runs.get(x.name)) for x in our_kernels.KERNELS]
    monkeypatch.setattr(our_kernels, "KERNELS", listing)
    return choose


def test_on_a_cpu_it_goes_by_the_bytes_of_all_scores(choice):
    assert [choice(n, 256) for n in (1, 8, 128, None)] == ["plain", "plain", 256, 256]
    assert [choice(8, 256, dtype="float64"), choice(1, 1024)] == [256, 256]
    assert [choice(1, n, taped=False) for n in (1024, 2048)] == ["plain", 256]
    assert [choice(None, 32), choice(1, None)] == ["plain", "at run time"]


def test_on_a_gpu_it_stays_plain_until_memory_demands_large_tiles(choice, gpu):
    assert [choice(128, 256), choice(1, 4096), choice(1, 8192)] == ["plain", "plain", 2048]
    assert [choice(1, n, taped=False) for n in (8192, 16384)] == ["plain", 2048]


def all_operations(graph):
    for op in graph.get_operations():
        yield op
        if hasattr(op, "_body_graph"):
            yield from all_operations(op._body_graph)


def stays_on_a_gpu(op):
    def takes(kernel):
        allowed = {x.name: x.allowed_values.list.type for x in kernel.constraint}
        return all(op.get_attr(name).as_datatype_enum in types for name, types in allowed.items())

    results = {x.name for x in op.op_def.output_arg}
    return any(
        x.device_type in ("GPU", "DEFAULT") and takes(x) and not results & {*x.host_memory_arg}
        for x in kernels.get_registered_kernels_for_op(op.type).kernel
    )


@needs_gpu_kernels
@pytest.mark.parametrize("implementation", ["plain", "tiled"])
def test_whatever_is_large_has_a_gpu_kernel(implementation, gpu):
    layer = built("multi_head_options", dropout=0.1, implementation=implementation)
    x, ids = normal(1, 64, WIDTH), np.arange(64, dtype="int32")[None] // 9

    def work(x):
        options = {"use_causal_mask": True, "training": True, "segment_ids": ids}
        trained = with_gradients(lambda x: layer(x, x, value_mask=ids < 6, **options), [x])
        return trained, layer.step(x[:, 0], layer.init_cache(1, 1024))

    graph = tf.function(work, autograph=False).get_concrete_function(tf.constant(x)).graph
    large = [
        op
        for op in all_operations(graph)
        if "Scatter" in op.type or any((y.shape.num_elements() or 0) > 2048 for y in op.outputs)
    ]
    assert {"Bitcast", "TensorScatterUpdate", "LessEqual"} <= {op.type for op in large}
    loops = {"While", "StatelessWhile", "IdentityN", "Placeholder"}
    assert {op.type for op in large if op.type not in loops and not stays_on_a_gpu(op)} == set()


@needs_gpu_kernels
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_precision_cache_stays_on_a_gpu(half, gpu, monkeypatch):
    layer, x = built("multi_head_options", dtype=f"mixed_{half}"), normal(2, 5, WIDTH)

    def steps():
        return layer.step(x[:, 4], layer.step(x[:, :4], layer.init_cache(2, 6))[1])

    graph = tf.function(steps, autograph=False).get_concrete_function().graph
    scatters = [op for op in all_operations(graph) if "Scatter" in op.type]
    assert half in {op.outputs[0].dtype.name for op in scatters}
    assert all(map(stays_on_a_gpu, scatters))
    found = steps()
    monkeypatch.undo()
    assert_close(found, steps(), 0)


def test_masks_for_a_gpu_are_the_same_masks(gpu, monkeypatch):
    layer, x = built("multi_head_options"), normal(2, 9, WIDTH)
    options = {"use_causal_mask": True, "segment_ids": np.arange(9)[None] // 4}
    found = layer(x, x, **options)
    monkeypatch.undo()
    assert_close(found, layer(x, x, **options), 0)


@pytest.mark.parametrize("implementation", ["plain", "tiled"])
@pytest.mark.parametrize(("half", "scores"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_half_precision_products_and_a_wide_softmax(implementation, half, scores):
    layer = ka.ScaledDotProductAttention(implementation=implementation, dtype=f"mixed_{half}")
    step = tf.function(lambda x: with_gradients(lambda x: layer(x, x), [x]), autograph=False)
    operations = list(all_operations(step.get_concrete_function(tf.ones((2, 5, 3), half)).graph))

    def dtypes(*kinds):
        return [op.outputs[0].dtype.name for op in operations if op.type in kinds]

    products = dtypes("BatchMatMulV2", "BatchMatMulV3")
    assert products[0] == scores
    assert half == "float16" or set(products) == {"bfloat16"}
    assert set(dtypes("Exp", "Softmax")) == {"float32"}
