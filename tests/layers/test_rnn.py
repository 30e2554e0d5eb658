import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from keras_attention._base import layer as base_module
from tests import reference
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    QUERY_KEY_LAYERS,
    STATEFUL_LAYERS,
    WIDTH,
    NoisyCell,
    assert_close,
    assert_gradients_match_differences,
    in_mode,
    normal,
    padding,
    randomize,
    sequences,
    with_gradients,
)

both_orders = pytest.mark.parametrize("input_feeding", [False, True])
REAL_STEPS, REAL_KEYS = padding([5, 2, 4], QUERIES), padding([3, 7, 5], KEYS)


def built_rnn(cell, attention, **kwargs):
    rnn = ka.AttentionRNN(cell, attention, return_state=True, **kwargs)
    rnn.build((None, None, WIDTH), (None, None, WIDTH))
    return randomize(rnn)


@both_orders
def test_against_the_papers_in_numpy(input_feeding):
    wide = {"dtype": "float64"}
    rnn = built_rnn(
        layers.GRUCell(4, **wide),
        ka.BahdanauAttention(6, **wide),
        input_feeding=input_feeding,
        **wide,
    )
    real_steps = REAL_STEPS & (np.arange(QUERIES) != 1)  # padding in the middle, too

    def formula(arrays):
        x, memory, h, *weights = arrays
        context, outputs, shares = np.zeros((BATCH, WIDTH)), [], []

        def read(query):
            mix, share = reference.attention(
                rnn.attention,
                query[:, None],
                memory,
                weights=weights[3:],
                allowed=REAL_KEYS[:, None, None],
            )
            return mix[:, 0], share[:, 0]

        for t in range(QUERIES):
            if input_feeding:
                new_h = reference.gru(weights[:3], np.hstack([x[:, t], context]), h)
                new_context, share = read(new_h)
            else:
                new_context, share = read(h)
                new_h = reference.gru(weights[:3], np.hstack([x[:, t], new_context]), h)
            real = real_steps[:, t, None]
            h, context = np.where(real, new_h, h), np.where(real, new_context, context)
            outputs.append(np.hstack([h, context]) * real)
            shares.append(share * real)
        return np.stack(outputs, 1), h, *[context] * input_feeding, np.stack(shares, 1)

    def call(x, memory, h):
        return rnn(x, memory, [h], real_steps, REAL_KEYS, return_attention_scores=True)

    inputs = [*sequences("float64"), normal(BATCH, 4, **wide)]
    arrays = [*inputs, *(w.numpy() for w in rnn.trainable_weights)]
    assert_close(call(*inputs), formula(arrays), 1e-10)
    _, *gradients = with_gradients(lambda *xs: call(*xs)[0], inputs, rnn.trainable_weights)
    assert_gradients_match_differences(gradients, lambda xs: formula(xs)[0], arrays)


def test_the_context_is_inside_the_recurrence():
    rnn, (x, memory) = built_rnn(layers.GRUCell(4), ka.BahdanauAttention(6)), sequences()
    assert not np.allclose(rnn(x, memory)[1], rnn(x, memory + 1)[1], atol=1e-2)


def test_the_query_is_the_top_cell_s_h():
    rnn = built_rnn([layers.LSTMCell(3), layers.LSTMCell(4)], ka.LuongAttention())
    x, memory = sequences()
    states = [[normal(BATCH, n, seed=i) for i in (0, 1)] for n in (3, 4)]
    output, *last = rnn(x, memory, states)
    assert_close(output[:, 0, 4:], rnn.attention(states[1][0], memory))
    stock = layers.RNN([layers.LSTMCell(3), layers.LSTMCell(4)]).get_initial_state(BATCH)
    assert keras.tree.map_structure(np.shape, last) == keras.tree.map_structure(np.shape, stock)


@both_orders
@pytest.mark.parametrize("attention", QUERY_KEY_LAYERS)
def test_steps_equal_the_whole_sequence(attention, input_feeding, small_tiles):
    cell = (
        [layers.SimpleRNNCell(3), layers.LSTMCell(WIDTH)]
        if input_feeding
        else layers.GRUCell(WIDTH)
    )
    rnn = built_rnn(cell, QUERY_KEY_LAYERS[attention](), input_feeding=input_feeding)
    x, memory = sequences()
    output, *last, weights = rnn(
        x, memory, None, REAL_STEPS, REAL_KEYS, return_attention_scores=True
    )
    prepared = rnn.attention.prepare(memory, mask=REAL_KEYS)
    states = rnn.get_initial_state(BATCH, *[prepared] * (attention in STATEFUL_LAYERS))
    for t in range(QUERIES):
        step_input = layers.Masking()(x[:, t] * REAL_STEPS[:, t, None])
        step_output, states, step_weights = rnn.step(
            step_input, states, prepared, query_offset=t, return_attention_scores=True
        )
        assert_close((step_output, step_weights), (output[:, t], weights[..., t, :]))
    assert_close(states, last)

    # A step has one query, which is never tiled. All of the decoder's queries at once can be.
    h = np.asarray(output[..., :WIDTH])
    queries = h if input_feeding else np.concatenate([0 * h[:, :1], h[:, :-1]], axis=1)
    contexts = rnn.attention(queries, memory, query_mask=REAL_STEPS, value_mask=REAL_KEYS)
    assert bool(small_tiles) == attention.endswith("_tiled")
    assert_close(contexts * REAL_STEPS[..., None], output[..., WIDTH:])


every_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


@pytest.fixture
def many_keys(monkeypatch):
    monkeypatch.setattr("keras_attention._core.kernels.one_query.FEW_KEYS", KEYS - 1)


def kept_for_each_step(rnn):
    """The shapes that a graph's loop stores for its backward pass."""
    step = tf.function(lambda *xs: with_gradients(lambda *xs: rnn(*xs)[0], xs, rnn.weights))
    graph = step.get_concrete_function(*map(tf.constant, sequences())).graph
    functions = graph.as_graph_def(add_shapes=True).library.function
    nodes = [node for f in functions for node in f.node_def if node.op == "TensorListPopBack"]
    return [[d.size for d in node.attr["_output_shapes"].list.shape[1].dim] for node in nodes]


@pytest.mark.parametrize("name", ["bahdanau", "location"])
def test_the_backward_pass_keeps_no_tanh_and_no_copies_of_weights(name, many_keys):
    kept, plain = (
        kept_for_each_step(built_rnn(layers.GRUCell(4), QUERY_KEY_LAYERS[name](implementation=x)))
        for x in ("auto", "plain")
    )
    assert max(map(np.prod, kept)) < BATCH * KEYS * 13 <= max(map(np.prod, plain))
    assert [2 * WIDTH, 12] not in kept  # the cell's kernel


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("name", ["bahdanau", "coverage"])
@pytest.mark.sweep
def test_second_derivatives_are_the_plain_path_s(name, mode, many_keys):
    def penalized(implementation):
        rnn = built_rnn(layers.GRUCell(4), QUERY_KEY_LAYERS[name](implementation=implementation))
        x, memory = (x[:, :2] for x in sequences())

        def slope(memory):
            return with_gradients(lambda memory: rnn(x, memory)[0], [memory])[1]

        return in_mode(mode, lambda: with_gradients(slope, [memory], rnn.weights))()

    assert_close(penalized("auto"), penalized("plain"), 1e-4)


@pytest.mark.parametrize("name", ["bahdanau", "monotonic"])
def test_a_loaded_saved_model_has_the_same_gradients(name, tmp_path):
    rnn, inputs = built_rnn(layers.GRUCell(4), QUERY_KEY_LAYERS[name]()), sequences()
    symbols = [keras.Input((None, WIDTH)) for _ in inputs]
    keras.Model(symbols, rnn(*symbols)[0]).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    expected = with_gradients(lambda *xs: rnn(*xs)[0], inputs)
    assert_close(with_gradients(lambda *xs: loaded.serve(list(xs)), inputs), expected)


def test_a_cell_that_draws_for_itself_draws_anew_in_a_graph():
    rnn = ka.AttentionRNN(NoisyCell(), ka.LuongAttention())
    call = tf.function(lambda: rnn(*sequences(), training=True)[..., :64])
    draws = np.concatenate([call()[0], call()[0]])
    assert len(np.unique(draws, axis=0)) == 2 * QUERIES


@every_mode
def test_an_overridden_attend_and_its_losses_take_effect(mode):
    class Doubled(ka.LuongAttention):
        def attend(self, query, prepared, **options):
            self.add_loss(keras.ops.sum(query**2))
            return 2 * super().attend(query, prepared, **options)

    rnn, (x, memory) = built_rnn(layers.GRUCell(4), Doubled(), input_feeding=True), sequences()
    output, loss = in_mode(mode, lambda: (rnn(x, memory)[0], sum(rnn.losses)))()
    output = output.numpy()
    assert_close(
        output[..., 4:], 2 * reference.attention(rnn.attention, output[..., :4], memory)[0]
    )
    assert_close(loss, np.sum(output[..., :4] ** 2))


@every_mode
def test_the_attention_s_activity_is_regularized(mode):
    attention, (x, memory) = ka.BahdanauAttention(6, activity_regularizer="l2"), sequences()
    rnn = built_rnn(layers.GRUCell(4), attention, input_feeding=True)
    output, loss = in_mode(mode, lambda: (rnn(x, memory)[0], sum(rnn.losses)))()
    attention(output[..., :4], memory)
    assert_close([loss], attention.losses)
    assert loss > 0


@every_mode
@pytest.mark.parametrize("steps", [1, QUERIES])
def test_separate_keys_a_mask_and_a_bias(mode, steps):
    (x, memory), key = sequences(), normal(BATCH, KEYS, 13)
    rnn = ka.AttentionRNN(layers.GRUCell(4), ka.MultiHeadAttention(2, 3), input_feeding=True)
    given = {"key_mask": REAL_KEYS, "attention_mask": normal(BATCH, steps, KEYS) > -0.5}
    bias = normal(1, 2, steps, KEYS)

    def run(key, bias):
        return rnn(x, memory, key=key, attention_bias=bias, **given)

    expected = with_gradients(run, [key, bias])
    assert_close(in_mode(mode, lambda *xs: with_gradients(run, xs))(key, bias), expected)
    output = expected[0]
    contexts = rnn.attention(output[..., :4], memory, key, attention_bias=bias, **given)
    assert_close(output[..., 4:], contexts)
    first, _ = rnn.step(
        x[:, 0],
        rnn.get_initial_state(BATCH),
        rnn.attention.prepare(memory, key, mask=REAL_KEYS),
        attention_mask=given["attention_mask"][:, :1],
        attention_bias=bias[:, :, :1],
    )
    assert_close(first, output[:, 0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cell_s_dropout_is_drawn_anew_for_each_call(compiled):
    cells = [layers.GRUCell(4, dropout=0.5), layers.LSTMCell(4, recurrent_dropout=0.5)]
    rnn, inputs = built_rnn(cells, ka.BahdanauAttention(6)), sequences()
    call = tf.function(rnn) if compiled else rnn
    assert not np.allclose(call(*inputs, training=True)[0], call(*inputs, training=True)[0])
    assert_close(call(*inputs), call(*inputs), 0)


def test_attention_dropout_differs_from_step_to_step():
    rnn = ka.AttentionRNN(layers.GRUCell(64), ka.ScaledDotProductAttention(dropout=0.5))
    kept = rnn(np.zeros((1, 2, 1)), np.eye(64)[None], training=True)[0, :, 64:] > 0
    assert 16 < np.sum(kept[0] != kept[1]) < 48


def test_an_encoder_s_states_start_a_functional_decoder():
    x, memory = keras.Input((None, WIDTH)), keras.Input((None, WIDTH))
    _, *states = layers.LSTM(4, return_state=True)(memory)
    rnn = ka.AttentionRNN(
        layers.LSTMCell(4), ka.LuongAttention(), input_feeding=True, return_state=True
    )
    model = keras.Model([x, memory], rnn(x, memory, initial_state=states))
    assert [y.shape for y in model.outputs] == [(None, None, 15), (None, 4), (None, 4), (None, 11)]
    assert [y.shape[-1] for y in model(list(sequences()))] == [15, 4, 4, 11]


def two_decoders(nested=False, **kwargs):
    x, attention = keras.Input((None, WIDTH)), ka.BahdanauAttention(6)
    rnns = [ka.AttentionRNN(layers.GRUCell(4), attention, **kwargs) for _ in range(2)]
    outputs = [keras.Model(x, rnn(x, x))(x) if nested else rnn(x, x) for rnn in rnns]
    return randomize(keras.Model(x, layers.Add()(outputs)))


@pytest.mark.parametrize("how", ["flat", "nested", "as 0.1.0 saved it"])
def test_a_shared_attention_loads_as_one_layer(how, tmp_path, monkeypatch):
    if "0.1.0" in how:
        monkeypatch.setattr(base_module, "serialize_part", keras.saving.serialize_keras_object)
    model, (x, _) = two_decoders(nested=how == "nested"), sequences()
    model.save(tmp_path / "model.keras")
    if how != "nested":
        config = json.loads(zipfile.ZipFile(tmp_path / "model.keras").read("config.json"))
        first_holder = config["config"]["layers"][1]["config"]
        assert ("shared_object_id" in first_holder["attention"]) == (how == "flat")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == len(model.weights) == 10
    assert_close(loaded(x), model(x), 0)


def test_twins_of_one_name_load_as_two_and_a_thawed_part_stays_thawed(tmp_path):
    x = keras.Input((None, WIDTH))
    parts = [(layers.GRUCell(4, name="a"), ka.LuongAttention(name="b")) for _ in range(2)]
    rnns = [ka.AttentionRNN(*pair, trainable=False) for pair in parts]
    model = keras.Model(x, [rnn(x, x) for rnn in rnns])
    rnns[1].attention.trainable = True
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.trainable for w in loaded.weights] == [False] * 7 + [True]
