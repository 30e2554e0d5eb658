"""The tiled path against the plain one, which other tests hold to the formulas."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.core.cases import random_case
from tests.helpers import (
    WIDTH,
    assert_close,
    built,
    in_mode,
    normal,
    randomize,
    with_gradients,
)


def results(layer, inputs, arguments, compile_as=None):
    layer.build(inputs[0].shape, inputs[1].shape)
    randomize(layer)

    def run(inputs, arrays):
        def call(query, value, bias=None):
            return layer(query, value, attention_bias=bias, training=True, **arguments | arrays)

        return with_gradients(call, inputs, layer.trainable_weights)

    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    if compile_as is None:
        return run(inputs, arrays)
    mode, known = compile_as

    def spec(x):
        # Only widths are known: not even which axes of a mask or a bias broadcast.
        width = x.shape[-1] if x.ndim == 3 else None
        return tf.TensorSpec(x.shape if known else (*[None] * (x.ndim - 1), width), x.dtype)

    signature = tf.nest.map_structure(spec, [inputs, arrays])
    return tf.function(run, signature, jit_compile=mode == "xla", autograph=False)(inputs, arrays)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(every=5)  # which meets each kind of layer and each way to compile
def test_the_paths_agree_on_outputs_and_every_gradient(seed, small_tiles):
    make, inputs, arguments = random_case(seed)
    compile_as = [("graph", True), ("graph", False), ("graph", False), ("xla", False)][seed % 4]
    tiled = results(make(implementation="tiled", dtype="float64"), inputs, arguments, compile_as)
    plain = results(make(implementation="plain", dtype="float64"), inputs, arguments)
    assert len(small_tiles) == 1
    assert_close(tiled, plain, 1e-6)


@pytest.mark.parametrize("seed", range(200, 206))
@pytest.mark.sweep(every=3)
def test_short_sequences_of_unknown_length_have_the_plain_gradients(seed):
    make, inputs, arguments = random_case(seed)
    compile_as = ("xla" if seed % 2 else "graph", False)
    auto = results(make(implementation="auto", dtype="float64"), inputs, arguments, compile_as)
    assert_close(auto, results(make(implementation="plain", dtype="float64"), inputs, arguments))


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.sweep(every=3)
def test_the_paths_agree_in_mixed_precision(seed, small_tiles):
    make, inputs, arguments = random_case(seed)
    dtype, tolerance = [("mixed_float16", 1e-2), ("mixed_bfloat16", 8e-2)][seed % 2]
    tiled = results(make(implementation="tiled", dtype=dtype), inputs, arguments, ("graph", False))
    plain = results(make(implementation="plain", dtype=dtype), inputs, arguments)
    for a, b in zip(tiled, plain, strict=True):
        a, b = np.asarray(a, "float32"), np.asarray(b, "float32")
        size = max(1.0, np.abs(b).max())
        assert_close(a / size, b / size, tolerance)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
@pytest.mark.parametrize("implementation", ["plain", "tiled"])
def test_an_axis_of_size_zero(shape, implementation):
    batch, queries, keys = shape
    layer = ka.ScaledDotProductAttention(implementation=implementation)

    def call(query, value):
        return layer(query, value, use_causal_mask=True)

    for run in (call, tf.function(call, [tf.TensorSpec((None, None, 3))] * 2)):
        output = run(normal(batch, queries, 3), normal(batch, keys, 3))
        assert_close(output, np.zeros((batch, queries, 3)))


@pytest.mark.parametrize(("window", "clean"), [(None, slice(0, 12)), (4, slice(24, None))])
def test_tiles_outside_the_band_are_never_touched(window, clean, small_tiles):
    x = normal(1, 36, 5)
    value = x.copy()
    value[:, 14] = np.nan  # a zero weight on it would still give NaN
    layer = ka.ScaledDotProductAttention(sliding_window=window, implementation="tiled")
    call = tf.function(lambda query: layer(query, value, x, use_causal_mask=True))
    for result in with_gradients(call, [x]):
        assert np.isfinite(result[0, clean]).all()
        assert np.isnan(result[0, 14]).all()


@pytest.mark.parametrize(
    "make", [ka.ScaledDotProductAttention, lambda **kw: ka.BahdanauAttention(4, **kw)]
)
def test_auto_holds_no_tensor_of_queries_by_keys(make):
    layer, length = make(dropout=0.1), 2**14
    layer.build((1, length, 4), (1, length, 4))

    @tf.function(autograph=False)
    def step(x, mask):
        masks = {"query_mask": mask, "value_mask": mask, "use_causal_mask": True}
        return with_gradients(lambda x: layer(x, x, **masks, training=True), [x])

    def sizes(graph):
        for op in graph.get_operations():
            yield from (x.shape.num_elements() or 0 for x in op.outputs)
            if hasattr(op, "_body_graph"):
                yield from sizes(op._body_graph)

    specs = tf.TensorSpec((1, length, 4)), tf.TensorSpec((1, length), tf.bool)
    assert length * 4 <= max(sizes(step.get_concrete_function(*specs).graph)) < length**2 / 100


@pytest.mark.parametrize("implementation", ["plain", "tiled"])
def test_a_mask_of_the_wrong_length_fails_at_run_time_too(implementation):
    layer = ka.ScaledDotProductAttention(implementation=implementation)
    signature = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None), tf.bool)]
    call = tf.function(lambda x, mask: layer(x, x, value_mask=mask), signature, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        call(normal(2, 6, 3), np.ones((2, 3), bool))


def test_a_compiled_layer_under_a_persistent_eager_tape():
    layer, x = ka.ScaledDotProductAttention(implementation="tiled"), tf.constant(normal(2, 5, 3))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.sin(tf.function(layer, jit_compile=True)(x, x) + 1))
    _, expected = with_gradients(lambda x: ka.ScaledDotProductAttention()(x, x), [x])
    assert_close(tape.gradient(loss, x), expected)


def second_derivative(layer, x):
    def slope(x):
        return with_gradients(lambda x: layer(x, x, use_causal_mask=True), [x])[1]

    return with_gradients(slope, [x], layer.weights)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_second_derivatives_are_the_plain_path_s(mode, small_budget, small_tiles):
    auto, plain = (
        built("multi_head", implementation=i, dtype="float64") for i in ("auto", "plain")
    )
    spec = tf.TensorSpec((None, None, WIDTH), "float64")
    run = in_mode(mode, lambda x: second_derivative(auto, x), [spec])
    for length in (5, 40):
        x = normal(1, length, WIDTH, dtype="float64")
        assert_close(run(x), second_derivative(plain, x), 1e-8)
    assert small_tiles


def test_an_exported_model_keeps_its_linear_memory_and_its_gradient(tmp_path):
    x = keras.Input((None, 4))
    model = keras.Model(
        x, ka.MultiHeadAttention(1, 4, sliding_window=9)(x, x, use_causal_mask=True)
    )
    model.export(tmp_path / "model", verbose=False)
    long = normal(1, 200_000, 4)  # its matrix would take 160 GB
    output, gradient = with_gradients(model, [long[:, :50]])
    loaded = tf.saved_model.load(tmp_path / "model")
    found = with_gradients(lambda x: loaded.serve(x)[:, :50], [long])
    assert_close([x[:, :50] for x in found], [output, gradient], 1e-4)
