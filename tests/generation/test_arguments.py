"""What users give `Generator`: nothing is ignored or taken for something else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.generation import models
from tests.generation.models import PROMPTS, SOURCE, VOCABULARY, assert_same, by_definition, sharp
from tests.helpers import assert_close, in_mode


def bigram(activation=None, **options):
    x = models.embed(tokens := models.ids(), **options)
    return sharp(models.finish(tokens, x, activation))


def translator(wrap=list, length=None):
    source, target = models.ids("source", length), models.ids("target")
    memory = layers.GlobalAveragePooling1D(keepdims=True)(layers.Embedding(14, 8)(source))
    x = layers.Add()([models.embed(target, mask_zero=True), memory])
    return sharp(models.finish(wrap([source, target]), x))


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict:UserWarning")
@pytest.mark.usefixtures("uncompiled")
def test_a_dict_has_the_inputs_names_or_the_model_s_own_keys():
    model = translator(lambda x: dict(zip(("z_from", "a_to"), x, strict=True)))
    own = {"z_from": SOURCE, "a_to": PROMPTS}
    generator, expected = ka.Generator(model, None), by_definition(model, own, "a_to", 3)
    assert_same(generator(own, 3), expected)
    assert_same(generator({"source": SOURCE, "target": PROMPTS}, 3), expected)
    for wrong in ({"usource": SOURCE, "target": PROMPTS}, {"z_from": SOURCE, "target": PROMPTS}):
        with pytest.raises(ValueError, match=r"\['a_to', 'z_from'\] or \['source', 'target'\]"):
            generator(wrong, 3)
        with pytest.raises(ValueError, match=r"have the keys \['source', 'target'\]\."):
            ka.Generator(translator(), None)(wrong, 3)


@pytest.mark.usefixtures("uncompiled")
def test_pad_id_is_needed_wherever_zero_may_be_a_token(tmp_path):
    unsure = ka.Generator(model := bigram(), None)
    for use in (unsure, unsure.stream, lambda _, count: unsure.export(tmp_path, count)):
        with pytest.raises(ValueError, match=r"needs a `pad_id`.*`pad_id=None`"):
            use([[0, 5, 0]], 2)
    after_five = unsure([[5]], 2)  # a column has no room for padding
    assert_close(ka.Generator(model, None, pad_id=0)([[0, 5, 0]], 2), after_five)
    assert_close(ka.Generator(bigram(mask_zero=True), None)([[0, 5, 0]], 2), after_five)
    kept = ka.Generator(model, None, pad_id=None)([[0, 5, 0]], 1)
    assert kept.ids[0, 0] == np.argmax(model(np.array([[0]]))) != after_five.ids[0, 0]
    with pytest.raises(TypeError, match="end_id"):
        ka.Generator(model)


def test_an_id_is_neither_rounded_nor_wrapped():
    model = translator(length=5)
    generator, stepper = ka.Generator(model, None), ka.Stepper(model, "target")
    cache = stepper.init_cache(3, 9, {"source": SOURCE})
    for error, shown in ((0.25, "[14].25"), (2**32, "429496"), (np.nan, "nan")):
        source, prompts = (x + np.array([[error], [0], [0]]) for x in (SOURCE, PROMPTS))
        for use in (
            lambda: generator([SOURCE, prompts], 2),  # noqa: B023
            lambda: generator.stream([source, PROMPTS], 2),  # noqa: B023
            lambda: stepper.step(prompts, cache),  # noqa: B023
        ):
            with pytest.raises(ValueError, match=f"whole numbers.*{shown}"):
                use()
    source, prompts = (
        SOURCE + np.float32([[0.5], [0], [0]]),
        PROMPTS + np.float32([[0], [0], [0.5]]),
    )
    result = in_mode("xla", lambda *x: generator(x, 2))(source, prompts)
    assert np.isnan(result.scores).tolist() == [True, False, True]


def test_an_option_that_is_set_later_is_obeyed():
    model = bigram(mask_zero=True)
    generator = ka.Generator(model, None)
    greedy = generator(PROMPTS, 9)
    generator.temperature, generator.seed, generator.suppress_ids = 9.0, 4, [3]
    expected = ka.Generator(model, None, temperature=9.0, seed=4, suppress_ids=[3])(PROMPTS, 9)
    assert_close(generator(PROMPTS, 9), expected, 0)
    assert np.any(expected.ids != greedy.ids)
    generator.beam_size = 2
    with pytest.raises(ValueError, match="`beam_size` must be 1"):
        generator(PROMPTS, 9)


@pytest.mark.parametrize("seed", [None, 3])
def test_an_exported_sampler_repeats_itself_at_each_load_only_if_it_has_a_seed(seed, tmp_path):
    generator = ka.Generator(bigram(mask_zero=True), None, temperature=9.0, seed=seed)
    tf.compat.v1.set_random_seed(1)  # as `keras.utils.set_random_seed` leaves it
    generator.export(tmp_path, max_new_tokens=9)
    first, second = (x.serve(PROMPTS)["ids"] for x in map(tf.saved_model.load, [tmp_path] * 2))
    assert np.array_equal(first, second) == (seed is not None)


def test_a_source_id_outside_its_vocabulary_is_refused():
    generator, source = ka.Generator(translator(length=5), None), SOURCE.copy()
    source[0, 0], source[1, 0] = 13, 14
    with pytest.raises(ValueError, match="'source' has an id outside its vocabulary, 0 to 13"):
        generator([source, PROMPTS], 2)
    result = in_mode("xla", lambda *x: generator(x, 2))(source, PROMPTS)
    assert np.isnan(result.scores).tolist() == [False, True, False]


@pytest.mark.parametrize("activation", ["softmax", "log_softmax"])
def test_a_penalty_that_cannot_reach_the_logits_is_told(activation):
    with pytest.warns(UserWarning, match="ends before the softmax"):
        ka.Generator(bigram(activation), 2, repetition_penalty=1.3)
    ka.Generator(bigram(activation), 2, repetition_penalty=1.3, beam_size=2)


def test_no_new_tokens_give_lengths_of_zero():
    def step(ids, state, constants):
        return tf.one_hot(ids, 5), state

    zero, generator = tf.constant(0), ka.Generator(bigram(mask_zero=True), 2, beam_size=2)
    searches = ka.greedy_search, ka.sample_search, ka.beam_search
    results = [search(step, None, [1], 2, zero) for search in searches]
    for ids, lengths, _ in (*results, generator(PROMPTS, zero)):
        assert ids.shape[-1] == 0
        assert not lengths.numpy().any()


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda x: ka.MultiHeadAttention(2, 3, name="it")(x, x), "reads later positions"),
        (lambda x: layers.Conv1D(3, 3, padding="same", name="it")(x), "reads later positions"),
        (lambda x: x + layers.GlobalMaxPooling1D(keepdims=True, name="it")(x), "reads later"),
        (
            lambda x: layers.Bidirectional(layers.GRU(3, return_sequences=True), name="it")(x),
            "reads later positions",
        ),
        (
            lambda x: layers.GRU(3, return_sequences=True, stateful=True, name="it")(x),
            "has `stateful=True`",
        ),
        (lambda x: Always(layers.Dropout(0.5, name="it"))(x), "gives other results each time"),
        (lambda x: Always(layers.BatchNormalization(name="it"))(x), "mixes the examples"),
    ],
)
def test_a_model_that_cannot_generate_is_refused_with_its_layer_and_the_true_cause(mix, cause):
    tokens = keras.Input(batch_shape=(1 if "stateful" in cause else None, None), dtype="int32")
    model = models.finish(tokens, layers.Dense(3)(mix(models.embed(tokens))))
    with pytest.raises(ValueError, match=f"it[^ ]*' {cause}"):
        ka.Generator(model, None)


class Always(layers.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x, training=True)


def test_it_leaves_nothing_on_layers_that_keep_their_weights_for_plotting():
    class Keeping(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention, self.all_weights, self.by_name = ka.MultiHeadAttention(2, 3), [], {}

        def call(self, x):
            x, weights = self.attention(x, x, use_causal_mask=True, return_attention_scores=True)
            self.last_weights = self.by_name["self"] = weights
            self.all_weights.append(weights)
            return x

    x = (keeping := Keeping())(models.embed(tokens := models.ids()))
    model = models.finish(tokens, x)
    model(PROMPTS)
    weights, count = keeping.last_weights, len(keeping.all_weights)
    assert ka.Generator(model, None, pad_id=0)(PROMPTS, 3).ids.numpy().max() < VOCABULARY
    assert keeping.last_weights is keeping.by_name["self"] is keeping.all_weights[-1] is weights
    assert len(keeping.all_weights) == count
