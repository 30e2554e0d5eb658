"""In a functional model, padding changes no real position's output, or the model is refused."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import QUERY_KEY_LAYERS, assert_close, randomize
from tests.padding import grammar
from tests.padding.grammar import TEXT, WIDTH, recurrent
from tests.released import lost_masks, models

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
PADDED = np.pad(TEXT, ((0, 0), (0, 3)))


def embedded(length=None):
    ids = keras.Input((length,), dtype="int32")
    return ids, layers.Embedding(9, WIDTH, mask_zero=True)(ids)


def classifier(ids, x, **options):
    return randomize(keras.Model(ids, ka.AttentionPooling()(x, **options)))


@pytest.mark.parametrize("name", grammar.STEPS)
def test_each_step_after_a_lost_mask(name):
    assert grammar.check(["rms", name]) == (name in grammar.SERVED)


@pytest.mark.parametrize("name", ["gru", "lambda", "minus_mean", "state", "keras_attention"])
@pytest.mark.parametrize("before", ["backwards", "joined", "normalized_in_time"])
def test_a_step_after_one_that_leaves_a_wrong_mask_on_its_output(before, name):
    assert grammar.check([before, name]) == (before in grammar.SERVED)


def test_a_finished_model_that_gives_a_layer_a_wrong_mask_is_refused():
    assert not grammar.check(["backwards", "gru"], slice(0, 3))


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(n, marks=pytest.mark.further) for n in range(16, 200))]
)
def test_a_random_model(seed):
    grammar.check_a_random_model(seed)


@pytest.mark.parametrize("nest", [slice(0, 2), slice(0, 3), slice(1, 3), slice(3, 5)], ids=str)
def test_a_nested_model_gets_the_mask_and_hands_it_on(nest):
    names = ["rms", "attention", "both_ways", "attention"]
    assert grammar.check(names, nest)


@pytest.mark.parametrize(
    ("name", "nest"),
    [
        *((name, None) for name in sorted(grammar.BY_DISTANCE)),
        *(("attention", nest) for nest in (slice(1, 2), slice(1, 4), slice(3, 4))),
    ],
    ids=str,
)
def test_a_gap_between_joined_texts_is_refused_where_it_would_count_as_distance(name, nest):
    assert not grammar.check(["joined", "rms", name], nest)
    assert grammar.check([name, "rms", "joined"], nest, paddings=[(2, 1)])


def test_only_a_batch_with_a_gap_is_refused_also_after_saving_and_under_xla(tmp_path):
    (first, x), (second, y) = embedded(), embedded()
    x, layer = layers.Concatenate(1, name="join")([x, y]), ka.MultiHeadAttention(1, rotary_base=9.0)
    model = classifier([first, second], layer(x))
    model.save(tmp_path / "model.keras")
    on_the_left = np.flip(np.pad(np.flip(TEXT), ((0, 0), (0, 3))))
    for version in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert_close(version([on_the_left, PADDED]), model([TEXT, TEXT]))
        with pytest.raises(ValueError, match=f"'join' has left padding .* '{layer.name}' counts"):
            version([PADDED, TEXT])
    both = [np.vstack([on_the_left, PADDED]), np.vstack([PADDED] * 2)]
    assert np.isnan(tf.function(model, jit_compile=True)(both)).all(1).tolist() == [False, True]
    meant = keras.Model([first, second], layer(x, mask=x._keras_mask))
    assert np.isfinite(meant(both)).all()


def test_weights_from_before_the_check_for_gaps_keep_their_predictions():
    inputs, release = [keras.Input((None, WIDTH)) for _ in range(2)], models.HERE / "0.3.0"
    joined = layers.Concatenate(axis=1)([layers.Masking()(x) for x in inputs])
    model = keras.Model(inputs, models.LAYERS["linear"]()(joined))
    with pytest.raises(ValueError, match="between real positions"):
        model(models.inputs())
    model.load_weights(release / "linear.weights.h5")
    assert_close(model(models.inputs()), np.array(models.expected(release)["linear"]))


def test_a_block_may_read_joined_memories_if_only_its_self_attention_has_positions():
    ids, x = embedded()
    own, cross = ka.MultiHeadAttention(1, rotary_base=9.0), ka.MultiHeadAttention(1)
    y = ka.TransformerBlock(own, cross_attention=cross)(x, layers.Concatenate(1)([x, 2 * x]))
    model = classifier(ids, y)
    assert_close(model(PADDED), model(TEXT))


def test_the_last_attention_may_be_inside_a_nested_model():
    features = keras.Input((None, WIDTH))
    steps = [grammar.STEPS[name]() for name in ("both_ways", "attention", "gate")]
    head = keras.Model(features, ka.AttentionPooling()(grammar.chain(steps, features)))
    ids, x = embedded()
    model = randomize(keras.Model(ids, head(x)))
    assert_close(model(PADDED), model(TEXT))
    assert np.isfinite(head(np.ones((1, 3, WIDTH)))).all()  # and it still runs with no mask


def test_a_nested_model_that_cannot_use_a_mask_refuses_only_when_it_gets_one():
    steps = [keras.Input((None, WIDTH)), layers.MaxPooling1D(name="halves"), ka.AttentionPooling()]
    head, (ids, x) = keras.Sequential(steps), embedded()
    assert head(np.ones((1, 4, WIDTH))).shape == (1, WIDTH)
    with pytest.raises(ValueError, match="'halves'"):
        keras.Model(ids, head(x))(PADDED)


@pytest.mark.parametrize("name", [*QUERY_KEY_LAYERS, "rnn"])
def test_each_input_of_each_layer_finds_its_own_mask(name):
    rnn = ka.AttentionRNN(layers.GRUCell(3), ka.LuongAttention())
    layer = rnn if name == "rnn" else QUERY_KEY_LAYERS[name]()
    (target, query), (source, value) = embedded(), embedded()
    key = {} if name == "latent" else {"key": ops.sin(value)}
    model = randomize(keras.Model([target, source], layer(2 * query, 2 * value, **key)))
    output = model([PADDED, np.array([[2, 6, 0, 0]])])
    assert_close(output[:, :5], model([TEXT, np.array([[2, 6]])]))
    assert_close(output._keras_mask, PADDED != 0)


def test_the_mask_is_saved_cloned_and_exported(tmp_path):
    model = grammar.build(
        ["both_ways", "block", "convolution", "reversed", "attention"], slice(1, 2)
    )
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    served, loaded = (
        tf.saved_model.load(tmp_path / "export"),
        keras.saving.load_model(tmp_path / "model.keras"),
    )
    clone = keras.models.clone_model(model, clone_function=lambda layer: layer)
    with pytest.warns(UserWarning, match="converted nothing"):
        copy = ka.convert(model)
    assert len(loaded.operations) == len(clone.operations) == len(model.operations)
    for run in (served.serve, loaded, clone, copy.predict_on_batch):
        assert_close(run(PADDED), model(TEXT))


def test_a_sequential_model_finds_its_mask_again_when_it_is_loaded(tmp_path):
    model = grammar.build(["both_ways", "both_ways"])
    model.save(tmp_path / "model.keras")
    assert isinstance(model, keras.Sequential)
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(PADDED), model(TEXT))


def test_a_model_that_is_built_by_fit():
    steps = [layers.Embedding(9, WIDTH, mask_zero=True), grammar.Gate(), ka.AttentionPooling()]
    model = keras.Sequential(steps)
    model.compile("sgd", "mse")
    model.fit(PADDED, np.ones((1, WIDTH)), verbose=0)
    assert_close(randomize(model)(PADDED), model(TEXT))


@pytest.mark.skipif(keras.version() < "3.16", reason="Keras cannot open a newer one's files.")
@pytest.mark.parametrize("path", sorted(lost_masks.FOLDER.glob("*.keras")), ids=lambda x: x.stem)
def test_a_model_that_was_trained_on_a_lost_mask_keeps_its_predictions(path, tmp_path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    padded, alone = (np.array(expected[name]) for name in ("padded", "alone"))
    assert np.abs(padded - alone).max() > 1e-2
    keras.saving.load_model(path).save(tmp_path / "again.keras")
    for saved in (path, tmp_path / "again.keras"):
        assert_close(keras.saving.load_model(saved)(lost_masks.PADDED), padded)


def test_patches_never_get_a_text_s_mask():
    (ids, text), patches = embedded(), keras.Input((4, WIDTH))
    x = patches + ka.MultiHeadAttention(2, 2)(patches, 2 * text)
    model = classifier([patches, ids], x)
    image = np.linspace(-1, 1, 4 * WIDTH).reshape(1, 4, WIDTH)
    assert_close(model([image, PADDED]), model([image, TEXT]))
    assert np.all(ka.inspection.attention_maps(model, [image, PADDED])[model.layers[-1].name] > 0)


def test_a_mask_that_is_passed_to_an_earlier_layer_is_found():
    x, mask = keras.Input((None, WIDTH)), keras.Input((None,), dtype="bool")
    model, numbers = (
        classifier([x, mask], recurrent(layers.GRU)(x, mask=mask) * 2),
        np.ones((1, 8, WIDTH)),
    )
    assert_close(model([numbers, PADDED != 0]), model([numbers[:, :5], TEXT != 0]))


def test_the_mask_of_an_embedding_inside_a_user_s_layer_is_found():
    class Encoder(layers.Layer):
        def build(self, shape):
            self.embedding, self.rnn = layers.Embedding(9, 3, mask_zero=True), recurrent(layers.GRU)

        def call(self, ids):
            return 2 * self.rnn(self.embedding(ids))

    ids = keras.Input((None,), dtype="int32")
    model = classifier(ids, Encoder()(ids))
    assert_close(model(PADDED), model(TEXT))


def test_a_layer_s_own_rule_for_its_mask_is_applied_to_a_lost_one():
    class WithStart(layers.Layer):
        def call(self, x):
            return ops.concatenate([ops.ones_like(x[:, :1]), x], axis=1)

        def compute_mask(self, x, mask=None):
            return None if mask is None else ops.concatenate([mask[:, :1] | True, mask], axis=1)

    ids, x = embedded()
    model = classifier(ids, WithStart()(ops.sin(x)))
    assert_close(model(PADDED), model(TEXT))


def test_a_subclass_whose_call_names_no_mask_gets_one():
    class Doubled(ka.LuongAttention):
        def call(self, query, value, key=None):
            return 2 * super().call(query, value)

    for lose in (lambda x: x, lambda x: 2 * x):
        ids, x = embedded()
        model = randomize(keras.Model(ids, Doubled()(x := lose(x), x)))
        assert_close(model(PADDED)[:, :5], model(TEXT))


def test_a_finished_model_is_not_changed():
    ids, x = embedded()
    x = layers.Bidirectional(recurrent(layers.GRU), name="second")(2 * x)
    base = randomize(keras.Model(ids, x))
    before = base(PADDED)
    with pytest.raises(ValueError, match=r"'second' mixes padding .* finished model"):
        ka.AttentionPooling()(x)
    assert_close(base(PADDED), before, 0)


@pytest.mark.parametrize("how", ["true", "find_masks", "keras_masks"])
def test_ways_to_end_the_search(how):
    ids, x = embedded()
    x = layers.MaxPooling1D(1)(x) if how != "true" else x
    options = {"find_masks": {"find_masks": False}, "keras_masks": {"keras_masks": True}}
    masks = {"query_mask": True, "value_mask": True} if how == "true" else {}
    layer = ka.MultiHeadAttention(2, 2, **options.get(how, {}))
    model = keras.Model(ids, layer(x, x, return_attention_scores=True, **masks))
    output, weights = keras.Model.from_config(model.get_config())(PADDED)
    assert np.all(weights > 0)
    assert getattr(output, "_keras_mask", None) is None


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_found_mask_adds_no_operation_so_older_checkpoints_fit(has_mask):
    def operations(find_masks):
        given = keras.Input((None, WIDTH))
        x = layers.Dense(WIDTH)(layers.Masking()(given) if has_mask else given)
        x = recurrent(layers.GRU)(x)
        for _ in range(2):
            x = x + ka.MultiHeadAttention(2, 2, find_masks=find_masks)(x, x)
        model = keras.Model(given, ka.AttentionPooling(find_masks=find_masks)(x))
        return [type(x) for x in model.operations]

    assert operations(True) == operations(False)


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="A newer Keras has it.")
def test_a_mask_that_is_set_only_when_the_model_runs_is_found():
    ids = keras.Input((None,), dtype="int32")
    x = layers.ReversibleEmbedding(9, WIDTH, mask_zero=True)(ids)
    model = classifier(
        ids, 2 * layers.Concatenate(axis=1)([layers.Embedding(9, WIDTH, mask_zero=True)(ids), x])
    )
    assert_close(model(PADDED), model(TEXT))


def test_a_mask_for_the_keys_alone_leaves_the_queries_their_own():
    (ids, x), keys = embedded(), keras.Input((None,), dtype="bool")
    model = classifier([ids, keys], ka.LuongAttention()(x := 2 * x, x, value_mask=keys))
    assert_close(model([PADDED, PADDED % 2 == 1]), model([TEXT, TEXT % 2 == 1]))


def test_self_attention_that_is_given_a_mask_is_not_refused():
    ids, x = embedded(8)
    x, mask = layers.MaxPooling1D(2)(x), ops.not_equal(ids, 0)[:, ::2]
    model = keras.Model(
        ids, ka.LuongAttention()(x, x, value_mask=mask, return_attention_scores=True)
    )
    assert_close(np.any(model(PADDED)[1], axis=1), np.array([[1, 1, 1, 0]]))


def test_a_mask_that_keras_s_attention_has_erased_is_found():
    ids, x = embedded()
    x = layers.MultiHeadAttention(2, 2)(x, x) + layers.Dense(WIDTH)(x)
    y = layers.MultiHeadAttention(2, 2)(x, x)
    model = classifier(ids, layers.Dense(WIDTH)(y))
    assert_close(model(PADDED), model(TEXT))


def test_layers_with_unusual_signatures_and_attributes():
    class Variadic(layers.Layer):
        strides = 1

        def call(self, *inputs):
            return inputs[0] + inputs[1]

    class Renamed(ka.AttentionPooling):
        def call(self, x, **options):
            return super().call(x, **options)

    ids, x = embedded()
    model = randomize(keras.Model(ids, Renamed()(Variadic()(x, x))))
    assert_close(model(PADDED), model(TEXT))
    signal = keras.Input((4, WIDTH))
    assert Renamed()(ops.max_pool(Variadic()(signal, signal), 2)).shape == (None, WIDTH)
