"""What `make colab` checks in its own environment, beside the tests that `colab_tests.py` names."""

import re
from importlib.metadata import version

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.generation import models as decoding
from tests.helpers import ROOT, assert_close, normal, randomize, run_python
from tests.stock import IDS


def test_installing_this_package_changed_no_version():
    pins = re.findall(r"(\S+)==([\d.]+)", (ROOT / "tests/installs/colab.txt").read_text())
    assert len(pins) == 5
    assert [name for name, pin in pins if not version(name).startswith(pin)] == []


def test_it_imports_beside_keras_hub_pandas_and_scikit_learn():
    run_python(code="import keras_attention, keras_hub, pandas, sklearn")


def test_keras_hub_s_bert_converts_saves_and_shows_its_maps(tmp_path):
    original = randomize(keras_hub.models.BertBackbone(20, 2, 2, 8, 16, dropout=0.0))
    ids = IDS.astype("int32")
    batch = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": (ids > 0).astype("int32")}
    model = ka.convert(original)
    assert type(model) is type(original)
    assert isinstance(model.transformer_layers[0]._self_attention_layer, ka.MultiHeadAttention)
    assert_close(model(batch), original(batch))
    maps = [ka.inspection.attention_maps(x, batch) for x in (original, model)]
    assert [x.shape for x in maps[0].values()] == [(4, 2, 6, 6)] * 2
    assert_close(*maps)

    task = keras_hub.models.BertTextClassifier(model, num_classes=2)
    task.fit(batch, np.array([0, 1, 1, 0]), verbose=0)
    assert np.abs(model(batch)["pooled_output"] - original(batch)["pooled_output"]).max() > 1e-5
    assert_close(ka.convert(task)(batch), task(batch))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(batch), model(batch))
    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_close(saved.serve(batch), model(batch))


def test_maps_of_keras_hub_s_cached_attention():
    decoder, x, memory = (
        keras_hub.layers.TransformerDecoder(16, 2),
        normal(2, 5, 8),
        normal(2, 7, 8),
    )
    decoder(x, memory)
    given = {"decoder_sequence": x, "encoder_sequence": memory}
    own, cross = ka.inspection.attention_maps(decoder, given).values()
    assert (own.shape, cross.shape) == ((2, 2, 5, 5), (2, 2, 5, 7))
    assert not np.triu(own, 1).any()


def test_generation_from_keras_hub_s_decoder_is_cached():
    source, target = decoding.ids("source"), decoding.ids("target")
    embed = keras_hub.layers.TokenAndPositionEmbedding(decoding.VOCABULARY, 12, 8, mask_zero=True)
    memory = keras_hub.layers.TransformerEncoder(16, 2)(embed(source))
    x = keras_hub.layers.TransformerDecoder(16, 2)(embed(target), memory)
    model, inputs = decoding.sharp(decoding.finish([source, target], x)), [IDS[:2], IDS[:2, :4]]
    generator = ka.Generator(model, None, pad_id=0, suppress_ids=[0])
    expected = decoding.by_definition(
        model, inputs, 1, 6, change=lambda x, _: np.where(np.arange(len(x)), x, -np.inf)
    )
    decoding.assert_same(generator(inputs, 6), expected)
    generator.summary(print_fn=(lines := []).append)
    assert re.search(r"self_attention +from a cache", lines[0])
    assert "failed" not in lines[0]
    with pytest.raises(ValueError, match="has 12 positions"):
        generator(inputs, 10)


@pytest.fixture
def phi3():
    """Its rotary frequencies all change once the input has more than 24 tokens."""
    backbone = keras_hub.models.Phi3Backbone(
        vocabulary_size=decoding.VOCABULARY,
        num_layers=1,
        hidden_dim=8,
        intermediate_dim=16,
        num_query_heads=2,
        num_key_value_heads=1,
        max_sequence_length=96,
        pretraining_sequence_length=24,
        rope_scaling_type="su",
        rope_scaling_short_factor=[1.0, 1.0],
        rope_scaling_long_factor=[4.0, 4.0],
    )
    tokens = decoding.ids()
    x = backbone({"token_ids": tokens, "padding_mask": keras.ops.ones_like(tokens)})
    return decoding.sharp(keras.Model(tokens, backbone.token_embedding(x, reverse=True)))


def test_phi3_within_its_pretraining_length_needs_no_fallback(phi3):
    prompts, generator = decoding.PROMPTS[:1], ka.Generator(phi3, None, pad_id=-1)
    decoding.assert_same(generator(prompts, 20), decoding.by_definition(phi3, prompts, None, 20))
    assert not decoding.summary(generator)[1]


@pytest.mark.fallback
def test_phi3_past_its_pretraining_length_gives_the_right_text_and_warns(phi3):
    prompts, generator = decoding.PROMPTS[:1], ka.Generator(phi3, None, pad_id=-1)
    with pytest.warns(UserWarning, match="changes its earlier outputs .* over 24 tokens"):
        result = generator(prompts, 24)
    decoding.assert_same(result, decoding.by_definition(phi3, prompts, None, 24))


def test_pooling_finds_the_padding_mask_of_a_backbone():
    backbone = keras_hub.models.BertBackbone(20, 1, 2, 8, 16, dropout=0.0)
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in backbone.input}
    model = randomize(
        keras.Model(inputs, ka.AttentionPooling()(backbone(inputs)["sequence_output"]))
    )

    def pooled(*ids):
        ids = np.array([ids], "int32")
        return model({"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.sign(ids)})

    assert_close(pooled(3, 4, 5, 0, 0), pooled(3, 4, 5))
