"""`Generator` steps a layer by its own `init_cache` and `step`, and says why if it cannot."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from keras_attention._stepping import plan
from tests.base.mechanisms import RunningMean, language_model
from tests.generation import models
from tests.generation.models import (
    AGAIN,
    CACHE,
    PROMPTS,
    assert_same,
    by_definition,
    sharp,
    summary,
)
from tests.helpers import in_mode

LONG = np.random.default_rng(0).integers(1, 11, (3, 40), "int32") * (
    np.arange(40) < [[40], [7], [1]]
)


def text_of(generator):
    generator.summary(print_fn=(text := []).append)
    return text[0]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_declared_step_and_a_mechanism_of_one_s_own_are_cached(mode):
    model = sharp(language_model())
    generator = ka.Generator(model, None, suppress_ids=[0])
    run = in_mode(mode, lambda x: generator(x, 4), [tf.TensorSpec((None, None), "int32")])
    never_zero = np.where(np.arange(11), 0, -np.inf)
    assert_same(run(LONG), by_definition(model, LONG, None, 4, change=lambda x, _: x + never_zero))
    ways, ran_again = summary(generator)
    assert (ways["mean"], ways["mine"], ran_again) == ("by its own step", CACHE, False)


class Forgetful(RunningMean):
    def call(self, x, mask=None):
        return super().step(x, self.init_cache(ops.shape(x)[0], None), mask)[0]

    def step(self, x, cache, mask=None):
        return super().step(x, cache, mask)[0], cache


class Unfinished(Forgetful):
    def step(self, x, cache, mask=None):
        raise KeyError("not written yet")


@pytest.mark.parametrize(
    ("mean", "why"),
    [(Forgetful, "gives other numbers"), (Unfinished, "raised KeyError: 'not written")],
)
@pytest.mark.usefixtures("uncompiled")
def test_a_declared_step_that_is_wrong_is_not_used_and_the_summary_says_why(mean, why):
    model = sharp(language_model(mean))
    generator = ka.Generator(model, None)
    assert_same(generator(PROMPTS, 4), by_definition(model, PROMPTS, None, 4))
    assert f"{AGAIN}: its own `step` is not used, as it {why}" in text_of(generator)


def test_the_summary_has_the_exception_that_made_a_layer_be_recomputed():
    class Picky(layers.Layer):
        def call(self, x):
            if x.shape[1] == 1:
                raise ValueError("needs two positions")
            return x

    model = models.finish(tokens := models.ids(), Picky(name="picky")(models.embed(tokens)))
    assert f"{AGAIN}: it raised ValueError: needs two positions\n" in text_of(
        ka.Generator(model, None)
    )


@pytest.mark.parametrize("kind", [ka.MultiHeadAttention, ka.ScaledDotProductAttention])
def test_with_a_window_the_cache_stops_growing(kind, monkeypatch):
    def prefill(*args, original=plan.Plan.prefill):
        caches = original(*args)
        shapes.append(
            {x.shape[2] for x in tf.nest.flatten(caches) if len(getattr(x, "shape", ())) == 4}
        )
        return caches

    x = models.embed(tokens := models.ids(), mask_zero=True)
    layer = kind(*(2, 4) * (kind is ka.MultiHeadAttention), sliding_window=3, name="own")
    model, shapes = sharp(models.finish(tokens, layer(x, x, use_causal_mask=True))), []
    generator = ka.Generator(model, None)
    monkeypatch.setattr(plan.Plan, "prefill", prefill)
    assert_same(generator(LONG, 8), by_definition(model, LONG, None, 8))
    assert shapes == [{3}]
    assert summary(generator)[0]["own"] == CACHE


def test_segments_and_separate_keys_keep_the_cache():
    x = models.embed(tokens := models.ids())
    documents = ops.cumsum(ops.cast(ops.greater(tokens, 7), "int32"), axis=1)
    attention = ka.MultiHeadAttention(2, 4, sliding_window=5, name="own")
    x = attention(
        x, layers.Dense(3)(x), layers.Dense(2)(x), use_causal_mask=True, segment_ids=documents
    )
    model = sharp(models.finish(tokens, x))
    generator = ka.Generator(model, None, pad_id=0)
    prompts = np.array([[1, 2, 3, 9, 4, 6], [8, 3, 9, 0, 0, 0]], "int32")
    assert_same(generator(prompts, 7), by_definition(model, prompts, None, 7))
    assert summary(generator)[0]["own"] == CACHE


def test_positions_that_count_from_zero_in_each_document_keep_the_cache():
    x = models.embed(tokens := models.ids())
    documents = ops.cumsum(ops.cast(ops.greater(tokens, 7), "int32"), axis=1)

    class Places(layers.Layer):
        def call(self, documents):
            same = ops.cast(ops.equal(documents[:, :, None], documents[:, None]), "int32")
            return ops.sum(ops.tril(same), axis=2) - 1

    places = Places()(documents)
    attention = ka.MultiHeadAttention(2, 4, rotary_base=3.0, use_sinks=True, name="own")
    model = sharp(models.finish(tokens, attention(x, x, use_causal_mask=True, positions=places)))
    generator = ka.Generator(model, None, pad_id=0)
    prompts = np.array([[1, 2, 3, 9, 4, 6], [8, 3, 9, 0, 0, 0]], "int32")
    assert_same(generator(prompts, 5), by_definition(model, prompts, None, 5))
    assert summary(generator)[0]["own"] == CACHE
