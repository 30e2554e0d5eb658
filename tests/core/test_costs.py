"""What `auto` chooses, and what it would choose on a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import keras_attention as ka
from keras_attention._backend.devices import device_of
from keras_attention._core import kernels as our_kernels
from keras_attention._core.attention import Attended
from keras_attention._core.kernels import costs
from keras_attention._core.kernels.tiled.tiles import choose_grid
from keras_attention._core.problem import Problem
from keras_attention._core.scores import DotProduct
from tests.helpers import ALL_OPTIONS, WIDTH, assert_close, built, normal, positions, with_gradients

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


def test_a_device_scope_is_obeyed_also_by_a_loop_inside_it(choice, gpu):
    with tf.device("/CPU:0"):
        assert choice(128, 256) == 256

    def note():
        found.append(device_of(None))
        return 0

    @tf.function(autograph=False)
    def nested(x):
        with tf.device("/CPU:0"):
            tf.while_loop(lambda _: x, lambda _: [note()], [0])
        return note()

    found = []
    nested.get_concrete_function(tf.TensorSpec((), tf.bool))
    assert found == ["cpu", "gpu"]


@pytest.mark.parametrize("way", ["Keras's", "TensorFlow's", "ours"])
def test_an_export_beside_a_gpu_suits_a_cpu(way, gpu, small_budget, tmp_path):
    def attend(x):
        x = tf.cast(x, tf.float32)[..., None, None]
        return tf.reduce_sum(ka.ops.dot_product_attention(x, x, x), axis=(1, 2, 3))

    ids = keras.Input((100,), dtype="int32")
    model = keras.Model(ids, keras.layers.Lambda(attend, output_shape=())(ids))
    module, spec = tf.Module(), tf.TensorSpec(ids.shape, tf.int32)
    module.serve = serve = tf.function(lambda x: model(x), [spec], autograph=False)
    softmax = b"\x12\x07Softmax"  # a node of that type, which only the plain path has
    assert softmax in serve.get_concrete_function().graph.as_graph_def().SerializeToString()
    if way == "Keras's":
        model.export(tmp_path, verbose=False)
    elif way == "TensorFlow's":
        tf.saved_model.save(module, tmp_path)
    else:
        words = keras.layers.TextVectorization(vocabulary=["a"], output_sequence_length=100)
        ka.text.export_generator(tmp_path, model, words, lambda x: (x, x[:, 0], serve(x)))
    saved = (tmp_path / "saved_model.pb").read_bytes()
    assert b"\x12\x03Exp" in saved
    assert softmax not in saved


def test_a_backend_without_a_tiled_path_refuses_it(monkeypatch):
    x = tf.ones((1, 1, 5, 2))
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    assert our_kernels.kernel_for(Problem(x, x, x, DotProduct()), "auto").name == "plain"
    with pytest.raises(ValueError, match="openvino backend has no tiled path"):
        our_kernels.kernel_for(Problem(x, x, x, DotProduct()), "tiled")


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
    biases = positions(4)["position_bias"]
    options = {"dropout": 0.1, "position_bias": biases, "implementation": implementation}
    layer = ka.MultiHeadAttention(4, 72, **ALL_OPTIONS, **options)  # so wide that its angles count
    layer.build(*[(None, None, WIDTH)] * 2)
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


def test_masks_and_biases_for_a_gpu_are_the_same(gpu, monkeypatch):
    layer = built("multi_head_options", position_bias=positions(4)["position_bias"])
    x = normal(2, 9, WIDTH)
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
