"""What is particular to attention with a state. The other files test it as a query-key layer."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests import reference
from tests.helpers import (
    KEYS,
    QUERIES,
    STATEFUL_LAYERS,
    WIDTH,
    assert_close,
    built,
    in_mode,
    normal,
    padding,
    randomize,
    run_python,
    sequences,
    with_gradients,
)

every_layer = pytest.mark.parametrize("name", STATEFUL_LAYERS)
REAL_STEPS = padding([5, 2, 4], QUERIES) & (np.arange(QUERIES) != 1)
REAL_KEYS = padding([7, 6, 4], KEYS) & ~padding([0, 2, 1], KEYS)


def walked(logits, stepwise, **options):
    """The weights of a monotonic layer whose scores are these (queries, keys) logits."""
    layer = ka.MonotonicAttention(1, stepwise=stepwise, kernel_initializer="zeros", **options)
    inputs = (np.zeros((1, n, 1)) for n in logits.shape)
    return layer(*inputs, attention_bias=logits[None], return_attention_scores=True)[1][0]


@pytest.mark.parametrize("stepwise", [False, True])
def test_the_monotonic_expectation_is_the_sum_over_all_paths(stepwise):
    steps, keys = 4, 5
    logits = normal(steps, keys, dtype="float64")
    stop, expected = 1 / (1 + np.exp(-logits)), np.zeros((steps, keys))
    for length in range(1, steps + 1):
        for path in itertools.combinations_with_replacement(range(keys), length):
            chance = 1.0
            for i, (old, new) in enumerate(itertools.pairwise((0, *path))):
                if stepwise:
                    chance *= {old: stop[i, old], old + 1: 1 - stop[i, old]}.get(new, 0)
                else:
                    chance *= np.prod(1 - stop[i, old:new]) * stop[i, new]
            expected[length - 1, path[-1]] += chance
    assert_close(walked(logits, stepwise, hard=False, dtype="float64"), expected, 1e-12)


def test_the_monotonic_expectation_and_its_gradient_hold_at_2000_keys():
    # It passes 500 keys a step. The running product of all that it has passed underflows.
    ahead = np.arange(2000) - 500 * np.arange(1, 5)[:, None] + 20
    logits = (np.where((ahead < 0) & (ahead > -520), -12, 0) + normal(4, 2000)).astype("float32")

    def formula(logits):
        stops = 1 / (1 + np.exp(-logits.astype("float64")))
        rows = [np.eye(2000)[0]]
        for stop in stops:
            rows.append(reference.monotonic(rows[-1], stop, None, stepwise=False))
        return np.array(rows[1:])

    weights, gradient = with_gradients(lambda x: walked(x, False, hard=False), [logits])
    expected = formula(logits)
    assert expected[-1, 1980:].sum() > 0.9
    np.testing.assert_allclose(weights, expected, rtol=1e-4, atol=1e-9)
    direction = normal(4, 2000, seed=1, dtype="float64")
    (slope,) = reference.directional_derivatives(
        lambda xs: np.sin(formula(xs[0]) + 1).sum(), [logits.astype("float64")], [direction]
    )
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(("stepwise", "path"), [(False, [2, 2, 39]), (True, [1, 2, 3, 4])])
def test_a_hard_walk_stops_where_the_sigmoid_is_above_a_half(stepwise, path):
    logits = np.zeros((4, 40), "float32")
    logits[0, [2, 5]] = logits[1, [0, 2]] = logits[2, [1, 39]] = 1e-3
    expected = np.zeros((4, 40))
    expected[range(len(path)), path] = 1  # past the last key, it reads nothing
    assert_close(walked(logits, stepwise), expected, 0)


def test_training_adds_gaussian_noise_anew_at_each_step():
    layer = ka.MonotonicAttention(1, noise=2.0, kernel_initializer="zeros")
    call = tf.function(lambda x: layer(x, x[:, :1], training=True, return_attention_scores=True))
    weights = call(tf.zeros((4000, 2, 1)))[1][..., 0].numpy().astype("float64")
    stops = np.array([weights[:, 0], weights[:, 1] / weights[:, 0]])
    noise = np.log(stops / (1 - stops))
    assert_close(np.cov(noise) / 4, np.eye(2), 0.06)
    assert_close(
        np.mean(noise < [[[-2]], [[0]], [[4]]], axis=(1, 2)), np.array([0.159, 0.5, 0.977]), 0.02
    )


@pytest.mark.parametrize(
    "options", [{"cumulative": False}, {"kernel_size": 4}, {"kernel_size": 31}]
)
def test_the_location_layer_s_options(options):
    layer, inputs = built("location", dtype="float64", **options), sequences("float64")
    assert_close(
        layer(*inputs, return_attention_scores=True), reference.attention(layer, *inputs), 1e-10
    )


@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("in_rnn", [False, True])
def test_the_coverage_loss_is_a_mean_over_real_steps(mode, in_rnn):
    layer, (query, value) = built("coverage"), sequences()
    outer = ka.AttentionRNN(layers.GRUCell(WIDTH), layer) if in_rnn else layer
    masks = {"inputs_mask" if in_rnn else "query_mask": REAL_STEPS}
    outer(query, value)

    def run(value):
        weights = outer(query, value, **masks, return_attention_scores=True)[1]
        repeated = tf.minimum(weights, tf.cumsum(weights, axis=1, exclusive=True))
        return sum(outer.losses), 0.5 * tf.reduce_sum(repeated) / REAL_STEPS.sum()

    found, expected = in_mode(
        mode, lambda: [with_gradients(lambda x, i=i: run(x)[i], [value]) for i in (0, 1)]
    )()
    assert_close(found, expected)
    assert found[0] > 0.1


@every_layer
def test_steps_and_parts_go_on_from_a_state(name):
    layer, (query, value) = built(name), sequences()
    prepared = layer.prepare(value, mask=REAL_KEYS)
    expected = layer(query, value, query_mask=REAL_STEPS, value_mask=REAL_KEYS)
    state = layer.get_initial_state(prepared)
    first, state = layer.attend(query[:, :3], prepared, state=state, query_mask=REAL_STEPS[:, :3])
    fourth, _, _ = layer.attend_step(query[:, 3], prepared, state, query_mask=REAL_STEPS[:, 3])
    assert_close((first, fourth), (expected[:, :3], expected[:, 3]))
    with pytest.raises(ValueError, match="`state` must hold tensors of the shapes"):
        layer.attend_step(query[:, 0], prepared, [x[:, 1:] for x in state])


@pytest.mark.parametrize(
    ("name", "implementation", "input_feeding"),
    [("location", "plain", True), ("monotonic", "plain", False), ("stepwise", "auto", True)],
)
@pytest.mark.sweep
def test_a_decoder_trains_under_xla_with_unknown_shapes(name, implementation, input_feeding):
    attention = STATEFUL_LAYERS[name](implementation=implementation, seed=1)
    rnn = ka.AttentionRNN(
        layers.GRUCell(4), attention, input_feeding=input_feeding, return_state=True
    )
    symbols = [keras.Input((None, WIDTH)) for _ in range(2)]
    model = randomize(keras.Model(symbols, rnn(*symbols)))
    assert model.outputs[-1].shape == (None, None)

    def results(*inputs):
        return with_gradients(lambda *xs: model(xs, training=True)[0], inputs, model.weights)

    expected = results(*sequences())
    attention.seed_generator.state.assign([1, 0])
    compiled = in_mode("xla", results, [tf.TensorSpec((None, None, WIDTH))] * 2)
    assert_close(compiled(*sequences()), expected, 1e-4)


def test_a_subclass_may_hold_layers_and_is_told_what_it_got_wrong():
    class Projected(ka.StatefulAttention):
        def __init__(self, units):
            super().__init__(units)
            self.dense = layers.Dense(units, use_bias=False)

        def build(self, query_shape, value_shape, key_shape=None):
            super().build(query_shape, value_shape, key_shape)
            self.dense.build((None, None, 1))

        def first_state(self, mask):
            return (0 * mask,)

        def state_terms(self, state):
            return self.dense(state[0][..., None])

        def weigh(self, step):
            return step.softmax(), (step.state[0] + step.softmax(),)

    layer, coverage = Projected(13), built("coverage")
    layer(*sequences())
    layer.set_weights([*coverage.get_weights()[:4], coverage.get_weights()[4][None]])
    found, expected = (with_gradients(x, sequences(), x.weights) for x in (layer, coverage))
    assert_close([*found[:-1], found[-1][0]], expected)
    for result in (lambda step: step.scores, lambda step: (step.scores, step.scores)):
        layer.weigh = result
        with pytest.raises(ValueError, match=r"`weigh\(step\).*` must"):
            layer(*sequences())


@pytest.mark.parametrize("name", ["location", "stepwise", "coverage", "bahdanau"])
@pytest.mark.sweep
def test_a_plain_tf_function_takes_its_steps_without_a_warning_from_autograph(name, caplog):
    layer = built(name)

    def steps(query, value):
        prepared = layer.prepare(value)
        step, _, _ = layer.attend_step(query[:, 0], prepared, layer.get_initial_state(prepared))
        return step[:, None] + layer.attend(query, prepared)

    def results(*inputs):
        return with_gradients(steps, inputs)

    traced = tf.function(results, [tf.TensorSpec((None, None, WIDTH))] * 2)
    assert_close(traced(*sequences()), results(*sequences()), 1e-4)
    assert "AutoGraph" not in caplog.text


def test_the_first_state_is_made_once_and_not_at_every_step():
    class Counting(ka.CoverageAttention):
        def first_state(self, mask):
            calls.append(1)
            return super().first_state(mask)

    calls, (x, memory) = [], sequences()
    rnn = ka.AttentionRNN(keras.layers.GRUCell(4), Counting(3))
    rnn(x, memory)
    prepared = rnn.attention.prepare(memory)
    calls.clear()
    rnn(x, memory)
    states = rnn.get_initial_state(len(x), prepared)
    for t in range(3):
        _, states = rnn.step(x[:, t], states, prepared)
    assert len(calls) == 2


@pytest.mark.processes
def test_the_coverage_loss_is_the_true_mean_across_replicas():
    code = """
import keras, numpy as np, tensorflow as tf, keras_attention as ka
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
x = np.random.default_rng(0).normal(size=(2, 6, 3)).astype("float32")
x[1, 2:] = 0  # one replica has six real steps, and the other two
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    query = keras.layers.Masking()(inputs := keras.Input((6, 3)))
    model = keras.Model(inputs, ka.CoverageAttention(4, loss_weight=1.0)(query, inputs))
    model.compile(keras.optimizers.SGD(1.0), lambda y, output: 0 * keras.ops.sum(output, -1))
with tf.GradientTape() as tape:
    model(x)
    loss = sum(model.losses)
gradients = tape.gradient(loss, model.trainable_weights)
expected = [w.numpy() - g.numpy() for w, g in zip(model.trainable_weights, gradients)]
assert max(abs(g.numpy()).max() for g in gradients) > 1e-3
model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
for found, wanted in zip(model.get_weights(), expected, strict=True):
    np.testing.assert_allclose(found, wanted, atol=1e-5)
"""
    run_python(code=code)
