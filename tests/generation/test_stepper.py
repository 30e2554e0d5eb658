"""`Stepper` against one call of the model on the whole sequence."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.base.mechanisms import RunningMean
from tests.generation import models
from tests.generation.models import AGAIN, CACHE, RECENT, STATE, signal_model, summary
from tests.helpers import assert_close, in_mode, normal, randomize, run_python

LENGTH = 14


def self_attention(layer):
    return lambda x, name, **options: x + layer(name, **options)(x, x, use_causal_mask=True)


def chain(*makers):
    def apply(x, name):
        for i, make in enumerate(makers):
            x = make(name if i == len(makers) - 1 else None)(x)
        return x

    return apply


# For each kind of layer: what applies it, and how it must be stepped.
PARTS = {
    "rotary": (
        self_attention(lambda n, **kw: ka.MultiHeadAttention(2, 4, rotary_base=9.0, name=n, **kw)),
        CACHE,
    ),
    "window": (
        self_attention(lambda n, **kw: ka.MultiHeadAttention(2, 3, sliding_window=3, name=n, **kw)),
        CACHE,
    ),
    "keras": (self_attention(lambda n: layers.MultiHeadAttention(2, 3, name=n)), CACHE),
    "gru": (chain(lambda n: layers.GRU(8, return_sequences=True, name=n)), STATE),
    "lstm": (chain(lambda n: layers.LSTM(8, return_sequences=True, name=n)), STATE),
    "declared": (chain(lambda n: RunningMean(name=n)), "by its own step"),
    "dilated": (
        chain(lambda n: layers.Conv1D(8, 3, dilation_rate=2, padding="causal", name=n)),
        RECENT,
    ),
    "padded": (
        chain(lambda n: layers.ZeroPadding1D((3, 0)), lambda n: layers.DepthwiseConv1D(4, name=n)),
        RECENT,
    ),
    "sums": (chain(lambda n: layers.Lambda(lambda x: ops.cumsum(x, 1) / 4, name=n)), AGAIN),
}


def in_chunks(stepper, x, cuts, mask=None, others=None, step=None, max_length=None):
    batch, length = keras.tree.flatten(x)[0].shape[:2]
    cache, outputs = stepper.init_cache(batch, max_length or length, others), []
    for start, stop in itertools.pairwise([0, *cuts, length]):
        chunk, part = keras.tree.map_structure(
            lambda x, part=slice(start, stop): None if x is None else x[:, part], (x, mask)
        )
        output, cache = (step or stepper.step)(chunk, cache, part)
        outputs.append(output)
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts, axis=1), *outputs)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_random_models_cut_at_random_equal_their_whole_call(seed):
    """Together the seeds use each kind of layer twice, on tokens and on numbers."""
    random, on_tokens = np.random.default_rng(seed), seed % 2
    # Keras's attention lets a padded query read the future, so nothing may mix its outputs.
    names = sorted(random.permutation([*PARTS][seed // 2 :: 3]), key=lambda name: name == "keras")
    given = models.ids() if on_tokens else keras.Input((None, 3))
    x = models.embed(given, mask_zero=True) if on_tokens else layers.Dense(8)(given)
    for i, name in enumerate(names):
        # Our attention would refuse a mask that an earlier part cannot use.
        can_search = not {"padded", "sums"} & {*names[:i]} if on_tokens else i == 0
        options = {"find_masks": can_search} if name in ("rotary", "window") else {}
        x = PARTS[name][0](x, str(name), **options)
    model = randomize(models.finish(given, x))
    mask = (random.random((3, LENGTH)) < 0.8) & (np.arange(LENGTH) >= [[0], [3], [1]])
    data = random.integers(1, 11, mask.shape) * mask if on_tokens else normal(3, LENGTH, 3)
    expected = model(ops.convert_to_tensor(data), mask=ops.convert_to_tensor(mask)).numpy()

    stepper = ka.Stepper(model)
    cuts = np.sort(random.integers(0, LENGTH, 5))  # some chunks may be empty
    assert_close(in_chunks(stepper, data, cuts, mask)[mask], expected[mask], 1e-4)
    ways, _ = summary(stepper)
    assert {name: ways[name] for name in names} == {name: PARTS[name][1] for name in names}


@pytest.mark.parametrize("reader", ["sums", "dilated"])
def test_padding_that_would_carry_the_future_to_real_positions_is_refused(reader):
    x = layers.Masking(-2.0)(given := keras.Input((None, 3)))
    x = layers.MultiHeadAttention(2, 3, name="it")(x, x, use_causal_mask=True)
    x = PARTS[reader][0](ops.copy(x), None)
    stepper, data = ka.Stepper(randomize(model := keras.Model(given, x))), normal(2, 5, 3)
    assert_close(in_chunks(stepper, data, [2]), expected := model(data), 1e-4)
    data[1, 1] = -2
    with pytest.raises(ValueError, match=r"'it' gives a padded position .* later layer reads"):
        in_chunks(stepper, data, [2])
    found = in_chunks(stepper, data, [2], step=in_mode("xla", stepper.step))
    assert_close(found[0], expected[0], 1e-4)
    assert np.isnan(found[1]).all()


@pytest.fixture(scope="module")
def bounded():
    return (model := signal_model()), ka.Stepper(model)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_cache_of_bounded_layers_never_fills(bounded, mode):
    (model, stepper), x = bounded, normal(2, 40, 3)
    step = in_mode(mode, stepper.step)
    assert_close(in_chunks(stepper, x, range(5, 40, 5), step=step, max_length=4), model(x), 1e-4)
    small, large = (stepper.init_cache(2, n) for n in (4, 4000))
    assert [x.shape for x in small.values()] == [x.shape for x in large.values()]
    assert summary(stepper)[0]["convolution"] == RECENT


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_model_that_was_built_for_one_length_steps_past_it(dtype):
    parts = [
        layers.Conv1D(4, 2, padding="causal", dtype=dtype),
        ka.LinearAttention(2, 4, dtype=dtype),
        layers.TimeDistributed(layers.Dense(2, dtype=dtype), dtype=dtype),
    ]
    stepper, x = ka.Stepper(keras.Sequential([keras.Input((10, 3)), *parts])), normal(2, 25, 3)
    expected = functools.reduce(lambda x, layer: layer(x), parts, x)
    assert_close(in_chunks(stepper, x, [1, 12]), expected, 1e-4 if dtype == "float32" else 5e-2)
    assert AGAIN not in summary(stepper)[0].values()


def test_a_full_cache_raises_and_gives_nan_under_xla(bounded):
    (model, stepper), x = bounded, normal(2, 4, 3)
    first, cache = stepper.step(x[:, :2], stepper.init_cache(2, 3))  # less than the window
    with pytest.raises(ValueError, match="cache is full"):
        stepper.step(x[:, 2:], cache)
    assert np.isnan(in_mode("xla", stepper.step)(x[:, 2:], cache)[0]).all()
    assert_close(np.hstack([first, stepper.step(x[:, 2:3], cache)[0]]), model(x)[:, :3])


def test_under_xla_a_row_that_has_failed_gives_no_answer_from_then_on():
    x = models.embed(tokens := models.ids())
    x = ka.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    stepper = ka.Stepper(model := randomize(keras.Model(tokens, [x, ops.argmax(x, -1)])))
    ids, step = np.array([[1, 2, 3, 4], [1, 99, 3, 4]], "int32"), in_mode("xla", stepper.step)
    vectors, best = in_chunks(stepper, ids, [1, 2, 3], step=step, max_length=3)
    assert_close(vectors[0, :3], model(ids[:1])[0][0, :3])
    has_failed = np.array([[0, 0, 0, 1], [0, 1, 1, 1]], bool)  # a full cache, and a bad id
    assert np.isnan(vectors).all(-1).tolist() == (best == -1).tolist() == has_failed.tolist()


@pytest.mark.parametrize("name", ["keras_io", "stateful"])
def test_a_translator_takes_its_source_as_another_input(name):
    model, target = (
        randomize(getattr(models, name)()),
        np.tile([[1, 5, 3], [2, 4, 9], [7, 7, 1]], 3),
    )
    stepper = ka.Stepper(model)
    found = in_chunks(stepper, target, [4, 5], others={"source": models.SOURCE})
    assert_close(found, model([models.SOURCE, target]), 1e-4)
    assert AGAIN not in summary(stepper)[0].values()
    for others, message in ((None, r"other inputs, \['source'\]"), ({"sauce": target}, "the keys")):
        with pytest.raises(ValueError, match=message):
            stepper.init_cache(3, 9, others)


def test_several_targets_a_mask_input_and_several_outputs():
    given = {"level": keras.Input((None,), name="level"), "day": models.ids("day")}
    given["padding_mask"] = keras.Input((None,), dtype="bool", name="padding_mask")
    x = layers.Embedding(7, 4)(given["day"]) * ops.log(1 + ops.expand_dims(given["level"], -1) * 9)
    x = ka.MultiHeadAttention(2, 3)(x, x, value_mask=given["padding_mask"], use_causal_mask=True)
    model = randomize(keras.Model(given, {"mean": layers.Dense(1)(x), "spread": ops.exp(x)}))
    data = {"level": abs(normal(2, 9)), "day": np.arange(18).reshape(2, 9) % 7}
    mask = normal(2, 9, seed=1) > -0.5
    stepper, expected = ka.Stepper(model, ["level", "day"]), model({**data, "padding_mask": mask})
    assert_close(in_chunks(stepper, data, [2, 3], mask), expected, 1e-4)
    assert_close(in_chunks(stepper, {**data, "padding_mask": mask}, [6]), expected, 1e-4)
    assert AGAIN not in summary(stepper)[0].values()
    with pytest.raises(ValueError, match=r"needs \['level'\] to be as long as 'day'"):
        ka.Stepper(model, "day")


def earlier(x, lag):
    return ops.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, : ops.shape(x)[1]]


def test_a_branch_on_the_length_is_found_before_it_matters():
    x = keras.Input((None, 2))
    y = layers.Lambda(lambda x: x + earlier(x, 20) if x.shape[1] > 20 else x, (None, 2), name="lag")
    model = keras.Model(x, ops.cumsum(y(x), axis=1))
    stepper, data = ka.Stepper(model), normal(1, 30, 2)
    early = stepper.init_cache(1, 15)
    assert summary(stepper)[0]["lag"] == "at each step"
    assert_close(in_chunks(stepper, data, [7, 8, 20]), model(data))
    assert summary(stepper)[0]["lag"] == AGAIN
    assert_close(stepper.step(data[:, :15], early)[0], model(data)[:, :15])
    with pytest.raises(ValueError, match="cache is full"):
        stepper.step(data, early)


def test_an_early_cache_still_steps_after_its_layer_s_own_step_is_found_wrong():
    class Forgetful(layers.Layer):
        def call(self, x):
            return x + earlier(x, 20)

        def init_cache(self, batch_size, max_length):
            return [ops.zeros((batch_size, max_length))] * 2

        def step(self, x, cache, mask=None):
            return x, cache

    x, data = keras.Input((None, 2)), normal(1, 30, 2)
    y = Forgetful(name="it")(x)
    model = keras.Model(x, ka.MultiHeadAttention(1, 2)(y, y, use_causal_mask=True))
    stepper = ka.Stepper(model)
    early = stepper.init_cache(1, 10)
    assert summary(stepper)[0]["it"] == "by its own step"
    late = stepper.init_cache(1, 30)
    assert summary(stepper)[0]["it"] == AGAIN
    assert len(early) == len(late)  # so only the names can tell them apart
    for cache, length in ((early, 10), (late, 30)):
        assert_close(stepper.step(data[:, :length], cache)[0], model(data)[:, :length])


def test_a_cache_s_tensors_are_named_by_their_layers_and_inputs():
    x, others = keras.Input((None, 2)), [keras.Input((1, 2), name=name) for name in ("源", "訳")]
    twice = layers.GRU(2, return_sequences=True, name="My-GRU")
    y = twice(twice(x)) + others[0] - others[1]
    stepper, given = ka.Stepper(model := keras.Model([*others, x], y)), normal(2, 1, 1, 2)
    cache = stepper.init_cache(1, 4, {"源": given[0], "訳": given[1]})
    of_the_inputs, of_the_layer = {"cache___0", "cache___1"}, {"cache_my_gru_0", "cache_my_gru_1"}
    assert cache.keys() == {"cache_position", "cache_room", *of_the_inputs, *of_the_layer}
    assert_close(stepper.step(data := normal(1, 4, 2), cache)[0], model([*given, data]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Conv1D(2, 3, strides=2, padding="causal", name="it"),
        lambda: layers.MaxPooling1D(2, name="it"),
        lambda: layers.Conv1D(2, 400, strides=160, name="it"),
        lambda: layers.UpSampling1D(2, name="it"),
        lambda: layers.GRU(2, name="it"),
    ],
)
def test_another_rate_is_refused_by_the_layer_s_name(layer):
    model = keras.Sequential([keras.Input((None, 3)), layers.Dense(4), layer(), layers.Dense(2)])
    with pytest.raises(ValueError, match="it' changes the number of positions"):
        ka.Stepper(model)


def test_bad_arguments_are_refused_with_their_cause(bounded):
    stepper, x = bounded[1], normal(2, 4, 3)
    cache, tokens = stepper.init_cache(2, 8), ka.Stepper(models.subclassed())
    for call, message in (
        (lambda: stepper.step(x[:, 0], cache), "must have the shape"),
        (lambda: stepper.step(x[..., :2], cache), r"must have the shape \(2, 4, 3\)"),
        (lambda: stepper.step(x[:1], cache), "batch size of `cache`"),
        (lambda: stepper.step(x, cache, np.ones((2, 3), bool)), "one entry for each position"),
        (lambda: stepper.step(x, tokens.init_cache(2, 8)), "this stepper's `init_cache`"),
        (lambda: stepper.init_cache(2, 0), "`max_length` must"),
        (lambda: tokens.init_cache(2, 25), "has 24 positions"),
        (lambda: tokens.step([[11]], tokens.init_cache(1, 8)), "outside its vocabulary"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.processes
def test_the_export_steps_without_this_package(bounded, tmp_path):
    (model, stepper), x = bounded, normal(2, 11, 3)
    stepper.export(tmp_path / "saved", max_length=4)
    np.savez(tmp_path / "data.npz", x, model(x))
    code = """
import numpy as np, tensorflow as tf
x, expected = np.load("data.npz").values()
saved, outputs = tf.saved_model.load("saved"), []
cache = saved.signatures["init_cache"](batch_size=2)
in_rows = saved.signatures["init_cache"](batch_size=tf.constant([2]))
assert all(np.array_equal(x, in_rows[name]) for name, x in cache.items())
for chunk in np.split(x, [1, 7], axis=1):
    result = saved.signatures["step"](signal=chunk, **cache)
    cache = {name: result["next_" + name] for name in cache}
    outputs.append(result["output_0"])
np.testing.assert_allclose(np.hstack(outputs), expected, atol=1e-4)
"""
    run_python(code=code, blocked=["keras_attention"], cwd=tmp_path)


def test_an_export_of_half_precision_takes_and_gives_float32(tmp_path):
    x, policy = keras.Input((None, 4), dtype="float16", name="x"), "mixed_float16"
    model = keras.Model(x, ka.MultiHeadAttention(2, dtype=policy)(x, use_causal_mask=True))
    ka.Stepper(model).export(tmp_path, max_length=4)
    saved, data = tf.saved_model.load(tmp_path), normal(1, 3, 4)
    cache = saved.signatures["init_cache"](batch_size=1)
    result = saved.signatures["step"](x=data, **cache)
    assert {x.dtype.name for x in (*cache.values(), *result.values())} == {
        "float32",
        "int32",
        "bool",
    }
    assert_close(result["output_0"], model(data), 1e-2)
