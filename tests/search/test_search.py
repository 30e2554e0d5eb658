"""Both searches, on a small recurrent decoder that NumPy can also search exhaustively."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._backend.shared_seeds import thread_safe_next
from tests.helpers import assert_close, normal

VOCABULARY, END, LIMIT, ROWS = 4, 2, 4, 6
EMBED, RECUR, READ = normal(VOCABULARY, 5), normal(5, 5), normal(5, VOCABULARY, seed=3)
START, SOURCES = np.array([0, 1, 3, 0, 1, 3]), normal(ROWS, 5, seed=1)


def step(ids, state, constants):
    """Its state depends on every earlier token, so it differs between beams."""
    h = tf.tanh(state["h"] @ RECUR + tf.gather(EMBED, ids) + constants[0])
    return h @ READ, {"h": h, "unused": None}


def search(kind, start=START, sources=SOURCES, limit=LIMIT, **kwargs):
    state = {"h": tf.zeros_like(sources), "unused": None}
    return kind(step, state, start, END, limit, constants=[sources], **kwargs)


@functools.cache
def next_log_probs(row, prefix):
    h = np.zeros(5)
    for token in (START[row], *prefix):
        h = np.tanh(h @ RECUR + EMBED[token] + SOURCES[row])
    return h @ READ - np.log(np.exp(h @ READ).sum())


def score(row, tokens, penalty):
    total = sum(next_log_probs(row, tuple(tokens[:i]))[token] for i, token in enumerate(tokens))
    return total / ((5 + len(tokens)) / 6) ** penalty


def padded(tokens):
    return [*tokens, *[END] * (LIMIT - len(tokens))]


EVERY_SEQUENCE = [
    tokens
    for n in range(1, LIMIT + 1)
    for tokens in itertools.product(range(VOCABULARY), repeat=n)
    if END not in tokens[:-1] and (tokens[-1] == END or n == LIMIT)
]


def test_greedy_search_against_numpy():
    ids, lengths, scores = search(ka.greedy_search)
    assert len(set(lengths.numpy())) > 1
    for row in range(ROWS):
        tokens = []
        while len(tokens) < LIMIT and END not in tokens:
            tokens.append(next_log_probs(row, tuple(tokens)).argmax())
        expected = np.array(padded(tokens)), len(tokens), score(row, tokens, 0)
        assert_close((ids[row], lengths[row], scores[row]), expected)


@pytest.mark.parametrize("penalty", [0.0, 0.6, 2.0, -0.5])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    count = len(EVERY_SEQUENCE)
    ids, lengths, scores = search(ka.beam_search, beam_size=count + 2, length_penalty=penalty)
    assert np.any(ids[:, 0] != search(ka.greedy_search).ids)
    for row in range(ROWS):
        ranked = sorted(EVERY_SEQUENCE, key=lambda tokens: -score(row, tokens, penalty))
        assert_close(scores[row, :count], np.array([score(row, x, penalty) for x in ranked]), 1e-4)
        assert ids[row, :10].numpy().tolist() == [padded(x) for x in ranked[:10]]
        assert lengths[row, :10].numpy().tolist() == [len(x) for x in ranked[:10]]
    assert np.isneginf(scores[:, count:]).all()
    assert not np.any(lengths[:, count:])


@pytest.mark.parametrize("penalty", [0.0, 2.0, -0.5])
def test_stopping_early_changes_nothing(penalty):
    limit, size = 12, 3
    result = search(ka.beam_search, limit=limit, beam_size=size, length_penalty=penalty)
    for row in range(ROWS):
        going, ended = [()], []
        for _ in range(limit):
            grown = [(*tokens, token) for tokens in going for token in range(VOCABULARY)]
            kept = sorted(grown, key=lambda tokens: -score(row, tokens, 0))[:size]
            going = [tokens for tokens in kept if tokens[-1] != END]
            ended += [tokens for tokens in kept if tokens[-1] == END]
        expected = sorted((score(row, tokens, penalty) for tokens in ended + going), reverse=True)
        assert_close(result.scores[row], np.array(expected[:size]), 1e-4)


def test_a_beam_of_one_is_greedy_search():
    beam, greedy = search(ka.beam_search, limit=9, beam_size=1), search(ka.greedy_search, limit=9)
    assert_close((beam.ids[:, 0], beam.lengths[:, 0]), (greedy.ids, greedy.lengths), 0)


@pytest.mark.parametrize("kind", [ka.greedy_search, ka.beam_search])
class TestBothSearches:
    def test_each_row_equals_that_row_searched_alone(self, kind):
        together = search(kind, limit=7)
        for row in range(ROWS):
            alone = search(kind, START[row : row + 1], SOURCES[row : row + 1], 7)
            assert_close([x[row : row + 1] for x in together], list(alone))

    def test_in_a_graph_under_xla_and_in_a_saved_model(self, kind, tmp_path):
        def run(start, sources):
            return list(search(kind, start, sources, limit=tf.shape(sources)[0] + 1))

        signature = [tf.TensorSpec((None,), tf.int64), tf.TensorSpec((None, 5))]
        root = tf.Module()
        root.run = tf.function(run, signature)
        tf.saved_model.save(root, str(tmp_path))
        loaded = tf.saved_model.load(str(tmp_path))
        for compiled in (root.run, tf.function(run, signature, jit_compile=True), loaded.run):
            assert_close(compiled(START, SOURCES), run(START, SOURCES), 1e-4)

    def test_it_stops_when_the_result_cannot_change(self, kind):
        calls = []

        def eager_to_end(ids, state, constants):
            calls.append(ids)
            return 9 * tf.one_hot(tf.fill(tf.shape(ids), END), VOCABULARY), state

        assert kind(eager_to_end, (), START, END, 20).ids.shape[-1] == 20
        assert len(calls) <= (1 if kind is ka.greedy_search else 4)

    def test_refusals(self, kind):
        def growing(ids, state, constants):
            return tf.one_hot(ids, VOCABULARY), tf.concat([state, state], 1)

        for arguments, message in [
            ((START, END, 3), "preallocate"),
            ((START, VOCABULARY, 3), "`end_id` must be below"),
            ((START[:, None], END, 3), "`start_ids` must"),
            (([2**32 + 1], END, 3), "`start_ids` must fit int32"),
            ((START, END, 0), "`max_new_tokens` must"),
        ]:
            with pytest.raises(ValueError, match=message):
                kind(growing, SOURCES, *arguments)


MODES = {
    "eager": lambda f: f,
    "graph": lambda f: tf.function(f, [tf.TensorSpec((None,), tf.int32)]),
    "xla": lambda f: tf.function(f, [tf.TensorSpec((None,), tf.int32)], jit_compile=True),
}
every_mode = pytest.mark.parametrize("mode", MODES)


def by_table(table):
    """A decoder whose next logits are the last token's row."""
    return lambda ids, state, _: (tf.gather(tf.constant(table, tf.float32), ids), state)


@every_mode
def test_a_dead_end(mode):
    # From 0, token 1 is the likelier and leads nowhere. Token 3 leads to the end.
    no = -np.inf
    step = by_table([[no, np.log(0.75), no, np.log(0.25)], [no] * 4, [0] * 4, [no, no, 0, no]])
    start = tf.constant([0, 3])
    beams = MODES[mode](lambda x: ka.beam_search(step, None, x, END, 3, beam_size=2))(start)
    assert beams.ids[0, 0].numpy().tolist() == [3, END, END]
    assert_close(beams.scores[0], np.array([np.log(0.25) / (7 / 6) ** 0.6, no]))
    greedy = MODES[mode](lambda x: ka.greedy_search(step, None, x, END, 3))(start)
    assert greedy.scores.numpy().tolist() == [no, 0]
    assert greedy.lengths.numpy().tolist() == [0, 1]


@pytest.mark.sweep
@every_mode
@pytest.mark.parametrize("kind", [ka.greedy_search, ka.beam_search])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_break_spoil_their_own_row_alone(kind, mode, poison):
    def run(start, broken_row):
        def failing(ids, state, constants):
            logits, inner = step(ids, state["inner"], constants)
            here = tf.logical_and(state["time"] == 2, constants[1] == broken_row)
            logits -= tf.one_hot(END, VOCABULARY) * 9  # so that every row gets that far
            logits = tf.where(here[:, None] & (tf.range(VOCABULARY) == 1), poison, logits)
            return logits, {"inner": inner, "time": state["time"] + 1}

        state = {"inner": {"h": 0 * SOURCES, "unused": None}, "time": 0 * start}
        return kind(failing, state, start, END, 5, constants=[SOURCES, np.arange(ROWS)])

    start = tf.constant(START, tf.int32)
    result, clean = MODES[mode](lambda x: run(x, 0))(start), run(start, -1)
    assert np.isnan(result.scores[0]).all()
    assert not np.any(result.lengths[0])
    assert_close([x[1:] for x in result], [x[1:] for x in clean], 1e-4)


def test_a_settled_row_is_not_spoiled_by_steps_that_other_rows_need():
    # Row 0 has two good endings after two steps. Its hopeless rest would meet NaN at token 4.
    no, nan = -np.inf, np.nan
    rows = [[no, 0, 1, no, no, no], [no, no, 0, no, -9, no], [0] * 6, [no, no, -9, 0, no, 0]]
    step = by_table([*rows, [nan] * 6, rows[3]])
    result = ka.beam_search(step, None, [0, 3], END, 5, beam_size=2)
    assert result.lengths.numpy().tolist() == [[1, 2], [5, 5]]


@pytest.mark.parametrize("kind", [ka.greedy_search, ka.beam_search])
def test_a_cache_that_fills_under_xla_gives_nan_for_that_row(kind):
    layer, table = ka.MultiHeadAttention(1, 4), tf.constant(normal(VOCABULARY, VOCABULARY))
    layer.build(*[(None, None, VOCABULARY)] * 2)

    @tf.function(jit_compile=True, autograph=False)
    def run(index):
        def cached(ids, cache, _):
            logits, cache = layer.step(tf.gather(table, ids), cache)
            return logits - tf.one_hot(END, VOCABULARY) * 99, cache

        return kind(cached, layer.init_cache(2, 5)._replace(index=index), [0, 1], END, 4)

    result, roomy = run(tf.constant([3, 0])), run(tf.constant([0, 0]))
    assert np.isnan(result.scores[0]).all()
    assert_close([x[1] for x in result], [x[1] for x in roomy])


@every_mode
@pytest.mark.parametrize(("kind", "beams"), [(ka.greedy_search, ()), (ka.beam_search, (4,))])
def test_an_empty_batch(kind, beams, mode):
    def run(start):
        return search(kind, start, tf.gather(SOURCES, start))

    result = MODES[mode](run)(tf.zeros((0,), tf.int32))
    assert [x.shape for x in result] == [(0, *beams, LIMIT), (0, *beams), (0, *beams)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.1, 0.3, 0.2, 0]),
        ({"temperature": 0.5}, [16 / 30, 1 / 30, 9 / 30, 4 / 30, 0]),
        ({"top_k": 2}, [4 / 7, 0, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [4 / 9, 0, 3 / 9, 2 / 9, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 0, 3 / 7, 0, 0]),
    ],
)
def test_sampled_frequencies_follow_the_distribution(options, expected):
    log_probs = tf.math.log([0.4, 0.1, 0.3, 0.2, 0.0])

    def step(ids, state, constants):
        return log_probs + tf.zeros((len(ids), 1)), state

    ids, _, scores = ka.sample_search(step, None, [0] * 5000, None, 4, seed=0, **options)
    np.testing.assert_allclose(scores, tf.reduce_sum(tf.gather(log_probs, ids), 1), rtol=1e-5)
    ids, expected = ids.numpy(), np.outer(expected, expected).ravel()
    for pairs in (5 * ids[:, :-1] + ids[:, 1:], 5 * ids[:-1] + ids[1:]):  # of steps, and of rows
        found = np.bincount(pairs.ravel(), minlength=25) / pairs.size
        assert np.all(np.abs(found - expected) <= 4.5 * np.sqrt(expected / pairs.size))


def test_sampling_repeats_for_an_integer_seed_alone_also_under_xla():
    def draw(seed):
        return ka.sample_search(
            lambda ids, *_: (tf.zeros((1, 9)), None), None, [0], None, 9, seed=seed
        ).ids

    assert np.all(draw(3) == tf.function(draw, jit_compile=True, autograph=False)(3))
    for seed in (None, keras.random.SeedGenerator(3)):
        assert np.any(draw(seed) != draw(seed))


def test_thread_safe_seeds_are_keras_s_own_series_while_no_calls_overlap():
    ours, theirs = keras.random.SeedGenerator(3), keras.random.SeedGenerator(3)
    for draw in (thread_safe_next, tf.function(thread_safe_next)) * 2:
        assert draw(ours).numpy().tolist() == theirs.next().numpy().tolist()
