"""`ka.ops.linear_attention`, in chunks and in its naive form, against float64 NumPy."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._core.linear import attention, chunked, recurrence
from tests import reference
from tests.helpers import (
    assert_close,
    assert_gradients_match_differences,
    in_mode,
    normal,
    with_gradients,
)

NAMES = ("query", "key", "value", "log_decay", "beta", "state")
every_decay = pytest.mark.parametrize("decay", [None, "head", "channel"])
both_rules = pytest.mark.parametrize("delta_rule", [False, True])


@pytest.fixture(autouse=True)
def longest_chunks(monkeypatch):
    """They round the most, and these narrow keys would get short ones."""
    monkeypatch.setattr(chunked, "SHORTEST_CHUNK", chunked.LONGEST_CHUNK)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def terms(length, decay="head", dtype="float32"):
    """Four value heads share two key heads. The decay is slow, so that chunks depend on others."""
    fades = (3, length, 4, 5) if decay == "channel" else (3, length, 4)
    arrays = [
        normal(3, length, 2, 5),
        unit(normal(3, length, 2, 5, seed=1)),
        normal(3, length, 4, 7),
        -0.03 * np.abs(normal(*fades)) - 1e-3,
        1 / (1 + np.exp(-normal(3, length, 4, seed=1))),
        normal(3, 4, 5, 7, seed=2),
    ]
    named = {name: x.astype(dtype) for name, x in zip(NAMES, arrays, strict=True)}
    return {name: x for name, x in named.items() if decay or name != "log_decay"}


def assert_exact(given, delta_rule, tolerance=2e-5):
    found = ka.ops.linear_attention(**given, delta_rule=delta_rule)
    for a, b in zip(found, reference.linear_attention(**given, delta_rule=delta_rule), strict=True):
        size = np.abs(b).max()
        assert_close(a / size, b / size, tolerance)


@pytest.mark.sweep
@every_decay
@both_rules
@pytest.mark.parametrize("length", [1, 2, 7, chunked.LONGEST_CHUNK, 2 * chunked.LONGEST_CHUNK + 3])
def test_lengths_that_fill_no_chunk_or_several(length, decay, delta_rule, monkeypatch):
    seen, one_chunk = [], chunked.one_chunk
    monkeypatch.setattr(chunked, "one_chunk", lambda *x: seen.append(1) or one_chunk(*x))
    assert_exact(terms(length, decay, "float64"), delta_rule, 1e-12)
    assert len(seen) == (0 if length == 1 else -(-length // chunked.LONGEST_CHUNK))


@every_decay
@both_rules
def test_the_naive_form(decay, delta_rule, monkeypatch):
    monkeypatch.setattr(attention, "chunked", recurrence.naive)
    assert_exact(terms(9, decay, "float64"), delta_rule, 1e-12)


@pytest.mark.sweep
@every_decay
@pytest.mark.parametrize("spread", [0.0, 1e-3, 0.1])
@pytest.mark.parametrize("beta", [1.0, 1.9])
def test_keys_that_are_nearly_alike_in_float32(spread, beta, decay):
    given = terms(150, decay)
    given["key"], given["beta"][:] = unit(given["key"][:, :1] + spread * given["key"]), beta
    assert_exact(given, delta_rule=True)


@pytest.mark.sweep
@both_rules
@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("sizes", [(1e-7, 0), (30, 30), (1e-3, 5e3), (1e-3, np.inf)])
def test_decay_near_one_near_zero_and_both_in_one_chunk(sizes, decay, delta_rule):
    given = terms(150, decay)
    is_rare = normal(*given["log_decay"].shape, seed=5) > 1.8
    given["log_decay"] = -np.where(is_rare, sizes[1], sizes[0]).astype("float32")
    assert_exact(given, delta_rule)

    def run(*x):
        named = dict(zip(NAMES, x, strict=True))
        return ka.ops.linear_attention(**named, delta_rule=delta_rule)[0]

    assert all(np.isfinite(x).all() for x in with_gradients(run, given.values()))


@pytest.mark.sweep(every=2)
@every_decay
@both_rules
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_every_gradient_with_unknown_shapes(mode, decay, delta_rule, small_chunks):
    given = terms(11, decay, "float64")

    def run(function, arrays):
        output, state = function(**dict(zip(given, arrays, strict=True)), delta_rule=delta_rule)
        return tf.concat([tf.reshape(output, [-1]), tf.reshape(state, [-1])], 0)

    def formula(arrays):
        return run(reference.linear_attention, arrays).numpy()

    def ours(*arrays):
        return with_gradients(lambda *x: run(ka.ops.linear_attention, x), arrays)

    signature = [
        tf.TensorSpec([None if n in (3, 11) else n for n in x.shape], "float64")
        for x in given.values()
    ]
    output, *gradients = in_mode(mode, ours, signature)(*given.values())
    assert_close(output, formula(given.values()), 1e-10)
    assert_gradients_match_differences(gradients, formula, given.values())


def test_no_turn_of_xla_s_loops_copies_all_the_chunks(small_chunks):
    def run(*x):
        return ka.ops.linear_attention(*x)[0]

    arrays = [normal(1, 4 * 37, 2, 5, seed=i) for i in range(3)]
    compiled = in_mode("xla", lambda *x: with_gradients(run, x))
    program = compiled.experimental_get_compiler_ir(*arrays)("optimized_hlo")
    bodies = [x for x in program.split("\n\n") if re.match(r"\S*while_body", x.strip())]
    assert len(bodies) == 2  # forward and backward
    assert all("f32[37," in x and not re.search(r"= f32\[37,\S* copy\(", x) for x in bodies)


@every_decay
@pytest.mark.parametrize("seed", range(3))
def test_padding_is_skipped_and_each_document_starts_afresh(seed, decay, small_chunks):
    random, given = np.random.default_rng(seed), terms(19, decay)
    real = random.random((3, 19)) < [[0.7], [0.9], [0.0]]
    documents = np.cumsum(random.random((3, 19)) < 0.2, axis=1)
    expected, last = np.zeros(given["value"].shape), given["state"].astype("float64")
    for b in range(2):
        for i, document in enumerate(np.unique(documents[b, real[b]])):
            at = real[b] & (documents[b] == document)
            part = {name: x[b : b + 1, at] for name, x in given.items() if name != "state"}
            first = None if i else given["state"][b : b + 1]
            output, state = reference.linear_attention(**part, state=first, delta_rule=True)
            expected[b, at], last[b] = output[0], state[0]
    for name in given.keys() - {"state"}:
        given[name][~real] = np.nan
    # Padding has ids of its own, which must neither end a document nor join two.
    ids = np.where(real, documents, random.integers(3, size=real.shape)) + 2**40

    def run(*arrays):
        named = dict(zip(given, arrays, strict=True))
        return ka.ops.linear_attention(**named, delta_rule=True, mask=real, segment_ids=ids)

    assert_close(run(*given.values()), (expected, last))
    gradients = with_gradients(lambda *x: run(*x)[0], given.values())
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_state_stays_in_float32(dtype):
    ones = tf.ones((1, 3000, 1, 1), dtype)  # neither dtype can count so far in steps of 1
    output, state = ka.ops.linear_attention(ones, ones, ones, scale=2.0)
    assert (output.dtype.name, state.dtype.name) == (dtype, "float32")
    assert (float(output[0, 3, 0, 0]), state.numpy().item()) == (8, 3000)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_no_positions_leave_the_state_as_it_is(mode):
    given = terms(0)
    signature = [tf.TensorSpec([n or None for n in x.shape]) for x in given.values()]

    def run(*x):
        return ka.ops.linear_attention(**dict(zip(NAMES, x, strict=True)), delta_rule=True)

    assert_close(in_mode(mode, run, signature)(*given.values()), [given["value"], given["state"]])


def test_it_is_a_node_of_a_functional_model_that_saves(tmp_path):
    given = terms(9)
    symbols = {name: keras.Input(x.shape[1:], name=name) for name, x in given.items()}
    model = keras.Model(symbols, ka.ops.linear_attention(**symbols, delta_rule=True))
    assert [x.shape for x in model.outputs] == [(None, 9, 4, 7), (None, 4, 5, 7)]
    model.save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras")(given)
    assert_close(found, reference.linear_attention(**given, delta_rule=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": normal(3, 9, 5)}, r"`query` must have shape \(batch, length, heads, width\)"),
        ({"key": normal(3, 8, 2, 5)}, "`key` must have the shape of `query`"),
        ({"value": normal(3, 9, 3, 7)}, "a multiple of its heads"),
        ({"log_decay": -np.ones((3, 9, 4, 7))}, r"or \(batch, length, heads, key width\)"),
        ({"log_decay": np.full((3, 9, 4), 0.9)}, "`log_decay` must be at most 0"),
        ({"beta": np.ones((3, 9))}, r"`beta` must have shape \(batch, length, heads\)"),
        ({"state": normal(3, 4, 7, 5)}, r"here \(3, 4, 5, 7\)"),
        ({"mask": np.ones((3, 9))}, "`mask` must be boolean"),
        ({"mask": np.ones((3, 9, 9), bool)}, "one entry for each position"),
        ({"segment_ids": (np.ones((3, 9), int),) * 2}, "no pair"),
        ({"delta_rule": "yes"}, "True or False"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        ka.ops.linear_attention(**terms(9) | change)
