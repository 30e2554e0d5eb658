"""What `Generator`'s short trial cannot see, and how it finds out all the same."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from keras_attention._generation import decoder, engine
from tests.generation import models
from tests.generation.models import (
    AGAIN,
    CACHE,
    PROMPTS,
    SOURCE,
    VOCABULARY,
    WIDTH,
    assert_same,
    by_definition,
    sharp,
    summary,
)
from tests.helpers import assert_close, in_mode


def test_a_window_beyond_the_trial_never_reaches_the_text():
    model, inputs = sharp(models.far_window(19)), [SOURCE[:2], PROMPTS[:2]]
    expected = by_definition(model, inputs, 1, 24)
    for mode in ("eager", "xla"):
        generator = ka.Generator(model, None, pad_id=0)
        assert summary(generator)[0]["own"] == CACHE
        assert_same(in_mode(mode, lambda *x, own=generator: own(x, 24))(*inputs), expected)
        assert summary(generator)[0]["own"] == AGAIN


@pytest.mark.filterwarnings("ignore:.*quantiz:UserWarning")
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "int8"])
@pytest.mark.usefixtures("uncompiled")
def test_coarse_rounding_does_not_hide_a_window(dtype, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_dtype_policy("float32" if dtype == "int8" else dtype)
    model, inputs = sharp(models.far_window(19)), [SOURCE[:1], PROMPTS[:1]]
    if dtype == "int8":
        model.get_layer("head").quantize("int8")
    generator = ka.Generator(model, None, pad_id=0)
    assert summary(generator)[0]["own"] == CACHE
    ids, _, scores = generator(inputs, 17)
    assert summary(generator)[0]["own"] == AGAIN
    text = np.concatenate([PROMPTS[:1], ids], axis=1)
    log_probs = ops.log_softmax(ops.cast(model([SOURCE[:1], text]), "float32")).numpy()
    assert_close(scores[0], log_probs[0, np.arange(3, 20), text[0, 4:]].sum(), 2e-2)


class Noisy(layers.Layer):
    """Its last digits depend on the input's shape, as those of a matrix product do."""

    def call(self, x):
        sign = ops.cast(ops.shape(x)[1] % 2 * 2 - 1, "float32")
        return x * (1 + 1e-6 * sign * ops.cast(ops.arange(WIDTH) > 0, "float32"))


@pytest.mark.usefixtures("uncompiled")
def test_a_quantized_layer_that_rounds_the_other_way_is_no_fault():
    embedding, head = layers.Embedding(VOCABULARY, WIDTH), layers.Dense(VOCABULARY)
    model = keras.Model(tokens := models.ids(), head(Noisy()(embedding(tokens))))
    random = np.random.default_rng(0)
    table = 0.5 + random.integers(0, 3, (VOCABULARY, WIDTH))  # each halfway between two integers
    table[:, 0] = 127
    embedding.set_weights([table])
    head.kernel.assign(random.normal(0, 0.1, (WIDTH, VOCABULARY)) * (np.arange(WIDTH) > 0)[:, None])
    head.quantize("int8")
    assert np.abs(model(PROMPTS[:1])[:, :3] - model(PROMPTS[:1, :3])).max() > 0.2

    generator = ka.Generator(model, None, pad_id=-1)
    assert generator(PROMPTS[:1], 12).ids.shape == (1, 12)
    ways, has_failed = summary(generator)
    assert AGAIN not in ways.values()
    assert not has_failed


@pytest.mark.fallback
@pytest.mark.usefixtures("uncompiled")
def test_padding_that_is_generated_is_treated_as_keras_s_layer_treats_it():
    x = models.embed(tokens := models.ids(), mask_zero=True)
    for name in ("first", "second"):
        x = layers.MultiHeadAttention(2, 3, name=name)(x, x, use_causal_mask=True)
    model = sharp(models.finish(tokens, x))
    head = model.layers[-1]
    head.bias.assign((model(PROMPTS[:1])[0, -1].numpy().max() + 1) * np.eye(VOCABULARY)[0])
    head.kernel.assign(head.kernel * (np.arange(VOCABULARY) > 0))
    expected = by_definition(model, PROMPTS, None, 4)
    assert any(0 in text[:-1] for text, _ in expected)
    generator = ka.Generator(model, None)
    with pytest.warns(UserWarning, match="'first' gives a padded position.*`suppress_ids`"):
        assert_same(generator(PROMPTS, 4), expected)
    assert summary(generator)[1]
    with pytest.raises(ValueError, match="`suppress_ids`"):
        list(generator.stream(PROMPTS, 4))
    tf.config.run_functions_eagerly(False)
    assert_same(in_mode("graph", lambda x: generator(x, 4))(PROMPTS), expected)
    _, lengths, scores = in_mode("xla", lambda x: generator(x, 4))(PROMPTS)
    writes_padding = [0 in text[:-1] for text, _ in expected]
    assert np.isnan(scores).tolist() == (lengths.numpy() == 0).tolist() == writes_padding


def test_a_model_that_copies_words_reads_back_ids_beyond_its_embedding():
    table, tokens = layers.Embedding(4, 6), models.ids()
    copying = keras.Model(tokens, table(ops.where(tokens < 4, tokens, 0)))
    table.set_weights([9 * np.eye(6)[[2, 5, 3, 1]]])
    result = ka.Generator(copying, None, pad_id=None)([[1]], 4)
    assert result.ids.numpy().tolist() == [[5, 2, 3, 1]]
    plain = ka.Generator(keras.Model(tokens, table(tokens)), None, pad_id=None)
    with pytest.raises(ValueError, match="can write 6 ids, but its embedding has only 4 rows"):
        plain([[1]], 4)
    assert plain([[2]], 3).ids.numpy().tolist() == [[3, 1, 5]]  # the last is never read


class Stretched(layers.Layer):
    """Positions that all move once the input is long, as with Phi-3's rotary scaling."""

    def call(self, x):
        length = ops.shape(x)[1]
        angles = ops.arange(length, dtype="float32") * ops.where(length > 20, 0.5, 1.0)
        return x + ops.sin(angles)[:, None] * ops.arange(x.shape[-1], dtype="float32")


@pytest.mark.fallback
def test_a_model_that_changes_with_its_length_gives_the_text_of_the_real_length():
    x = Stretched(name="stretched")(models.embed(tokens := models.ids()))
    model = sharp(models.finish(tokens, x))
    generator = ka.Generator(model, None, pad_id=0)
    assert_same(generator(PROMPTS, 17), by_definition(model, PROMPTS, None, 17))
    assert not summary(generator)[1]
    expected, cause = by_definition(model, PROMPTS, None, 19), "'stretched' changes .* over 20"
    with pytest.warns(UserWarning, match=cause):
        assert_same(generator(PROMPTS, 19), expected)
    assert_same(in_mode("graph", generator)(PROMPTS, 19), expected)
    for call in (in_mode("xla", generator), generator.stream):
        with pytest.raises(ValueError, match=cause):
            call(PROMPTS, 19)


@pytest.mark.fallback
def test_a_graph_for_any_length_is_right_past_the_length_that_was_tried(monkeypatch):
    monkeypatch.setattr(engine, "FARTHEST_TRIAL", 10)
    model, prompts = sharp(models.far_window(19)), np.tile(PROMPTS[:1], 6)
    generator, specs = ka.Generator(model, None, pad_id=0), [tf.TensorSpec((1, None), "int32")] * 2
    search = in_mode("graph", lambda *x: generator(x, 4), specs)
    for inputs in ([SOURCE[:1], prompts[:, :n]] for n in (3, 12, 24)):
        assert_same(search(*inputs), by_definition(model, inputs, 1, 4))
    assert summary(generator)[0]["own"] == CACHE  # so the window was never seen


@pytest.mark.usefixtures("uncompiled")
def test_a_table_of_positions_ends_even_where_a_lookup_past_it_gives_zeros(monkeypatch):
    def as_on_a_gpu(layer, ids):
        return ops.matmul(ops.one_hot(ids, layer.input_dim), layer.embeddings)

    monkeypatch.setattr(layers.Embedding, "call", as_on_a_gpu)
    with pytest.raises(ValueError, match="has 24 positions"):
        ka.Generator(models.subclassed(), None, pad_id=0)(PROMPTS, 22)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("eager", {"temperature": 1.0}), ("eager", {"beam_size": 2}), ("graph", {"beam_size": 2})],
)
def test_the_cache_follows_the_text_and_not_max_new_tokens(mode, options, monkeypatch):
    source, target = models.ids("source"), models.ids("target")
    state = layers.GlobalAveragePooling1D()(models.embed(source))
    x = layers.SimpleRNN(8, return_sequences=True)(models.embed(target), initial_state=state)
    model, inputs = sharp(models.finish([source, target], x)), [SOURCE, PROMPTS]
    options |= {"end_id": range(2, 11), "pad_id": 0, "min_new_tokens": 7, "seed": 0}
    monkeypatch.setattr(engine, "FIRST_BUDGET", 1000)
    expected = ka.Generator(model, **options)(inputs, 1000)
    assert 7 < expected.lengths.numpy().max() < 20

    def derived(self, job, room, original=decoder.Decoder.with_cache):
        tf.numpy_function(capacities.append, [room.capacity], [])
        return original(self, job, room)

    capacities, generator = [], ka.Generator(model, **options)
    monkeypatch.setattr(decoder.Decoder, "with_cache", derived)
    monkeypatch.setattr(engine, "FIRST_BUDGET", 2)
    assert_close(in_mode(mode, lambda *x: generator(x, 1000))(*inputs), expected)
    assert capacities[:2] == ([5, 11] if mode == "graph" else [32])
    assert max(capacities) <= 131


def test_under_xla_a_text_that_outgrows_its_cache_is_finished_in_a_larger_one(monkeypatch):
    model, widths = sharp(models.convolutional()), []
    model.layers[-1].bias.assign(50 * np.eye(VOCABULARY)[9])

    def decode(self, given, cache, sizes, original=decoder.Decoder.decode):
        widths.append(sizes.capacity)
        return original(self, given, cache, sizes)

    monkeypatch.setattr(decoder.Decoder, "decode", decode)
    monkeypatch.setattr(engine, "FIRST_BUDGET", 2)
    ids, lengths, _ = ka.Generator(model, 9, pad_id=0, min_new_tokens=40)(PROMPTS, 10**5)
    assert widths == [32, 128]
    assert lengths.numpy().tolist() == [41] * 3
    assert_close(ids == 9, np.tile(np.arange(10**5) >= 40, (3, 1)))
