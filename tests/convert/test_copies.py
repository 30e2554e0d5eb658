"""The copy that `convert` makes stands alone, however a block holds its layers, or is refused."""

import collections
import dataclasses
import functools
import logging
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import assert_close, normal, randomize, with_gradients

X = tf.constant(normal(2, 3, 8))


class Block(keras.Model):
    """It calls its attention through whatever `wrap(block)` gives."""

    def __init__(self, wrap, shape=X.shape):
        super().__init__(name="block")
        self.attention = layers.MultiHeadAttention(2, 3, name="self")
        self.attention.build(shape, shape)
        self.attend, self.built = wrap(self), True
        randomize(self)

    def call(self, x):
        return self.attend(x, x)

    def method(self, query, value):
        return self.attention(query, value)

    @tf.function(autograph=False)
    def compiled_method(self, query, value):
        return self.attention(query, value)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inner: object

    def __call__(self, *args):
        return self.inner(*args)


def through(holder, take):
    return lambda query, value: take(holder)(query, value)


def with_an_empty_cell(block):
    def attend(query, value):
        return block.attention(query, value) if query is not None else unset

    if block is None:
        unset = None
    return attend


def in_a_cycle(block):
    (members := [block.attention]).append(members)
    return through(members, lambda x: x[1][0])


WRAPPERS = {
    "partial": lambda b: functools.partial(b.attention, use_causal_mask=True),
    "partial's argument": lambda b: functools.partial(Block.method, b),
    "remat": lambda b: keras.remat(b.attention),
    "remat of a method": lambda b: keras.remat(b.method),
    "tf.function": lambda b: tf.function(b.attention, autograph=False),
    "tf.function of a partial": lambda b: tf.function(functools.partial(b.method)),
    "compiled method": lambda b: b.compiled_method,
    "method": lambda b: b.attention.__call__,
    "default": lambda b: lambda query, value, layer=b.attention: layer(query, value),
    "keyword default": lambda b: lambda *args, layer=b.attention: layer(*args),
    "closure in a closure": lambda b: through(through(b, lambda x: x.attention), lambda f: f),
    "empty cell": with_an_empty_cell,
    "slots": lambda b: Slotted(Slotted(b.attention)),
    "namespace": lambda b: through(types.SimpleNamespace(x=b.attention), lambda x: x.x),
    "deque": lambda b: through(collections.deque([b.attention]), lambda x: x[0]),
    "frozenset": lambda b: through(frozenset([b.attention]), lambda x: next(iter(x))),
    "key": lambda b: through({b.attention: 1}, lambda x: next(iter(x))),
    "defaultdict": lambda b: through(collections.defaultdict(lambda: b.attention), lambda x: x[0]),
    "cycle": in_a_cycle,
    "weak reference": lambda b: through(weakref.ref(b), lambda x: x().attention),
    "weak proxy": lambda b: through(weakref.proxy(b), lambda x: x.attention),
}


def assert_same_and_apart(model, original, x=X):
    expected = with_gradients(original, [x], original.trainable_weights)
    assert_close(with_gradients(model, [x], model.trainable_weights), expected, 1e-4)
    for weight in original.weights:
        weight.assign(weight * 0)
    assert np.abs(original(x) - expected[0]).max() > 1e-2
    assert_close(model(x), expected[0])


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_layer(name):
    original = Block(WRAPPERS[name])
    original(X)  # so that whatever is compiled has a trace of the original
    model = ka.convert(original)
    assert isinstance(model.attention, ka.MultiHeadAttention)
    assert_same_and_apart(model, original)


def test_a_compiled_function_keeps_its_options():
    original, signature = Block(lambda b: b.method), (tf.TensorSpec((None, None, 8)),)
    original.generate_function = tf.function(original.call, signature, jit_compile=True)
    function = ka.convert(original).generate_function
    assert function.input_signature == signature
    assert function.get_concrete_function().function_def.attr["_XlaMustCompile"].b


GLOBAL, MODULE = None, types.ModuleType("parts")


def by_a_global_name(block):
    global GLOBAL
    GLOBAL = block.attention
    return lambda query, value: GLOBAL(query, value)


def through_a_module(block):
    MODULE.layer = block.attention
    return lambda query, value: MODULE.layer(query, value)


@pytest.mark.parametrize(
    "wrap",
    [
        by_a_global_name,
        through_a_module,
        lambda b: tf.function(b.method, autograph=False).get_concrete_function(X, X),
        lambda b: functools.lru_cache(0)(b.attention.__call__),
        lambda b: type("Own", (), {"__call__": lambda self, *args: b.attention(*args)})(),
    ],
)
def test_what_cannot_be_copied_is_refused(wrap):
    with pytest.raises(ValueError, match=r"cannot copy 'block', which reaches '(self|block)"):
        ka.convert(Block(wrap))


def test_a_layer_whose_projections_are_not_all_found_stays():
    original = Block(lambda b: b.method)
    vars(original.attention)["_renamed"] = vars(original.attention).pop("_key_dense")
    with pytest.warns(UserWarning, match="left 'self' as it is. It has weights outside"):
        assert type(ka.convert(original).attention) is layers.MultiHeadAttention


def test_a_logger_and_a_traced_tensor_are_shared_without_a_word():
    original = Block(lambda b: b.method)
    original.log = logging.Logger("block")
    original.log.addFilter(lambda record: original.trainable)
    traced = tf.function(original.call, autograph=False).get_concrete_function(X)
    original.last_output = traced.outputs[0]
    model = ka.convert(original)
    assert model.log is original.log
    assert_same_and_apart(model, original)


class Counted(keras.metrics.Metric):
    """It has no config."""

    def __init__(self, step):
        super().__init__(name="counted")
        self.step, self.total = step, self.add_variable((), "zeros")

    def update_state(self, *args, **kwargs):
        self.total.assign_add(self.step)

    def result(self):
        return self.total


def test_a_compiled_model_s_own_metric_and_optimizer():
    original = Block(lambda b: b.method)
    original.counted, original.second_optimizer = Counted(2.0), keras.optimizers.SGD(0.5)
    original.second_optimizer.build(original.trainable_weights)
    original.compile("sgd", "mse", metrics=[Counted(3.0)], run_eagerly=True)
    original.fit(X, X, verbose=0)
    model = ka.convert(original)
    assert model.metrics == [model.counted]
    model.counted.update_state()
    assert [float(x.counted.variables[0]) for x in (model, original)] == [2, 0]
    before = model.get_weights()
    model.second_optimizer.apply([*map(ops.ones_like, before)], model.trainable_weights)
    assert_close(model.get_weights(), [x - 0.5 for x in before])


def holding_a_projection(block):
    block.projection = block.attention.query_dense
    return lambda x, _: block.attention(x, x) * ops.sum(block.projection(x))


def holding_a_kernel(block):
    kernel = block.attention.value_dense.kernel.value
    return lambda x, _: block.attention(x, x) * ops.sum(kernel)


@pytest.mark.parametrize("wrap", [holding_a_projection, holding_a_kernel])
def test_a_projection_that_the_block_also_holds_stays_tied(wrap, tmp_path):
    original = Block(wrap)
    model = ka.convert(original)
    assert isinstance(model.attention, ka.MultiHeadAttention)
    assert [w.path for w in model.weights] == [w.path for w in original.weights]
    original.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert_same_and_apart(model, original)


def test_a_projection_that_two_layers_share_stays_one():
    def wrap(block):
        block.other = layers.MultiHeadAttention(2, 3)
        block.other.build(X.shape, X.shape)
        block.other._tracker.unlock()
        block.other._layers.remove(block.other.key_dense)
        block.other._key_dense = block.attention.key_dense
        return lambda x, _: block.other(block.attention(x, x), x)

    original = Block(wrap)
    model = ka.convert(original)
    assert isinstance(model.other, ka.MultiHeadAttention)
    assert model.other.key_dense is model.attention.key_dense
    assert_same_and_apart(model, original)


def test_a_grid_s_layer_whose_projection_the_block_holds_stays_keras_s():
    grid = tf.constant(normal(2, 2, 3, 8))
    original = Block(holding_a_projection, grid.shape)
    with pytest.warns(UserWarning, match="left 'self' as it is. It attends over a grid"):
        model = ka.convert(original)
    assert model.projection is model.attention.query_dense
    assert_same_and_apart(model, original, grid)


def test_a_layer_of_a_remat_scope_is_still_recomputed(monkeypatch):
    with keras.RematScope("full"):
        original = layers.MultiHeadAttention(2, 3)
        original.build(X.shape, X.shape)
    layer, wrapped, recompute = ka.convert(randomize(original)), [], tf.recompute_grad
    monkeypatch.setattr(tf, "recompute_grad", lambda f: wrapped.append(f.__self__) or recompute(f))
    found = with_gradients(lambda x: layer(x, x), [X], layer.weights)
    assert {layer, layer.query_dense, layer.output_dense} <= {*wrapped}
    assert_close(found, with_gradients(lambda x: original(x, x), [X], original.weights), 1e-4)
