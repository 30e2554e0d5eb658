"""Maps of keras-hub's families, and what is made of them. `make colab` runs these."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_attention as ka
from keras_attention.inspection import AttentionMonitor, attention_maps, head_effects, rollout
from tests.helpers import assert_close, shown_in
from tests.installs.families import EVERY_FAMILY, FAMILIES, SOURCE, TOKENS, padded_batch

# keras-hub's T5 causes this warning by itself.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .*T5MultiHeadAttention.* was passed an input")

WITH_A_SOURCE = ("BART", "Whisper", "T5")
HEADS, TEXT, SOURCE_LENGTH = 4, TOKENS.shape[1], SOURCE.shape[1]


@functools.cache
def built(name):
    return EVERY_FAMILY[name]()


def attention_layers(model):
    return {x.path: x for x in model._flatten_layers() if "Attention" in type(x).__name__}


def part(layer, *names):
    return next(x for x in layer._flatten_layers() if x.name in names)


def value_projection(layer):
    return part(layer, "value", "value_projector")


def output_projection(layer):
    return part(layer, "attention_output", "output_projector")


def layer_at(model, key):
    for name in key.split("/"):
        model = next(x for x in model._flatten_layers(False, False) if x.name == name)
    return model


def recorded_run(model, batch, monkeypatch):
    """The model's outputs, and each layer's first input and its output."""
    seen, call = {}, layers.Layer.__call__

    def record(layer, *args, **kwargs):
        seen[layer] = args[:1], call(layer, *args, **kwargs)
        return seen[layer][1]

    with monkeypatch.context() as patch:
        patch.setattr(layers.Layer, "__call__", record)
        return model(batch), seen


@pytest.mark.parametrize("name", [*FAMILIES, "GPT-OSS"])
def test_the_maps_are_the_weights_that_mix_each_layer_s_values(name, monkeypatch):
    model = built(name)
    batch = padded_batch(model)
    maps = attention_maps(model, batch)
    shapes = [(TEXT, TEXT)] * 2
    if name in WITH_A_SOURCE:
        shapes = [(SOURCE_LENGTH, SOURCE_LENGTH)] * 2 + [(TEXT, TEXT), (TEXT, SOURCE_LENGTH)] * 2
    assert [x.shape for x in maps.values()] == [(3, HEADS, *shape) for shape in shapes]
    _, seen = recorded_run(model, batch, monkeypatch)
    for key, weights in maps.items():
        layer = layer_at(model, key)
        assert "Attention" in type(layer).__name__
        values, (mix,) = seen[value_projection(layer)][1], seen[output_projection(layer)][0]
        mix = np.reshape(mix, (3, weights.shape[2], HEADS, -1))
        values = np.reshape(values, (3, weights.shape[3], -1, mix.shape[-1]))
        values = np.repeat(values, HEADS // values.shape[2], axis=2)
        assert_close(np.einsum("bhqk,bkhd->bqhd", weights, values), mix)


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Gemma", "T5", "GPT-OSS"])
def test_head_effects_equal_those_of_a_zeroed_projection_and_no_output_changes(name):
    def measure(outputs):
        runs.append(outputs)
        return np.sin(sum(np.sum(x) for x in keras.tree.flatten(outputs)) / 10)

    model, runs = built(name), []
    batch = padded_batch(model)
    key = [*attention_maps(model, batch)][-1]
    (effects,) = head_effects(model, batch, measure, layers=key).values()
    assert_close(runs[0], model(batch), 0)
    kernel, expected = output_projection(layer_at(model, key)).kernel, []
    original = kernel.numpy()
    for head in range(HEADS):
        kept = np.arange(HEADS)[:, None] != head
        kernel.assign((original.reshape(HEADS, -1) * kept).reshape(original.shape))
        expected.append(measure(model(batch)) - measure(runs[0]))
    kernel.assign(original)
    assert np.abs(expected).max() > 1e-3
    assert_close(effects, np.array(expected))


@pytest.mark.parametrize("name", ["Gemma", *WITH_A_SOURCE])
def test_the_page_and_the_rollout(name):
    model = built(name)
    maps = attention_maps(model, padded_batch(model))
    text, source = [*"abcdef"], [*"ABCDEFG"]
    sides = (source, text) if name in WITH_A_SOURCE else (text,)
    page = ka.plotting.view(maps, *sides, example=1 if name == "Whisper" else 0)
    shown = shown_in(page)
    assert [x["name"] for x in shown] == [*maps]
    for x, weights in zip(shown, maps.values(), strict=True):
        first_labels = [{TEXT: "a", SOURCE_LENGTH: "A"}[n] for n in weights.shape[2:]]
        assert [x["queries"][0], x["keys"][0]] == first_labels
    through = rollout([x for x in maps.values() if x.shape[2:] == (TEXT, TEXT)])
    assert_close(through[0].sum(axis=-1), np.ones(TEXT))
    assert not np.triu(through, 1).any()


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Gemma"])
def test_a_converted_model_has_the_same_maps_and_effects(name):
    original = built(name)
    models, batch = (original, ka.convert(original, "tiled")), padded_batch(original)
    maps = [attention_maps(model, batch) for model in models]
    assert [*maps[0]] == [*maps[1]]
    assert_close(*maps)
    assert_close(*(head_effects(x, batch, ops.mean, layers=min(maps[0])) for x in models))


@pytest.mark.parametrize("name", ["Llama", "Gemma"])
@pytest.mark.parametrize("length", [2, HEADS])
def test_as_many_heads_as_tokens(name, length):
    """In a causal model, the maps of a text's start are the corners of the whole text's."""
    model = built(name)
    batch = {key: x[:1] for key, x in padded_batch(model).items()}
    start = attention_maps(model, {key: x[:, :length] for key, x in batch.items()})
    whole = attention_maps(model, batch)
    assert_close(start, {key: x[..., :length, :length] for key, x in whole.items()})


def test_the_monitor_follows_a_task_through_training():
    model = FAMILIES["Llama"]()
    batch = padded_batch(model)
    model.compile("sgd", run_eagerly=True)
    monitor = AttentionMonitor(batch)
    history = model.fit(batch, TOKENS, callbacks=[monitor], verbose=0, shuffle=False).history
    assert (
        0
        < history[f"{model.backbone.name}/transformer_layer_1/self_attention/entropy"][0]
        < np.log(TEXT)
    )
