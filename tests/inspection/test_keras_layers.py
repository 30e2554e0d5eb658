"""`attention_maps` on Keras's own layers, and on models with several arguments."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from keras_attention.inspection import AttentionMonitor, attention_maps
from tests import stock
from tests.helpers import assert_close, normal, randomize
from tests.stock import IDS, WIDTH, classifier, trained


class Doubled(layers.MultiHeadAttention):
    def _compute_attention(self, query, *args, **kwargs):
        return super()._compute_attention(2 * query, *args, **kwargs)


class Listed(layers.Layer):
    """Calls `Attention` as the multi-head layers are called."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.supports_masking = inner, True

    def call(self, query, value, use_causal_mask=False, return_attention_scores=False):
        asked = {"return_attention_scores": return_attention_scores}
        return self.inner([query, value], use_causal_mask=use_causal_mask, **asked)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.MultiHeadAttention(2, 3),
        lambda: layers.MultiHeadAttention(2, 3, dropout=0.5),
        lambda: Doubled(2, 3),
        lambda: layers.GroupQueryAttention(3, 4, 2),
        lambda: Listed(layers.Attention(use_scale=True)),
        lambda: Listed(layers.AdditiveAttention()),
    ],
)
def test_a_map_is_what_the_layer_would_return(make):
    layer = make()
    model = trained(lambda: classifier(lambda: layer, use_causal_mask=True))
    (weights,) = attention_maps(model, IDS).values()
    x = model.layers[1](IDS)
    assert_close(weights, layer(x, x, use_causal_mask=True, return_attention_scores=True)[1])
    attention_maps(model, IDS, max_bytes=weights.nbytes)
    with pytest.raises(ValueError, match=f"would take {weights.nbytes:,} bytes"):
        attention_maps(model, IDS, max_bytes=weights.nbytes - 1)


def test_reading_changes_nothing_that_the_model_computes_converted_or_not():
    seen, methods = [], dict(vars(layers.MultiHeadAttention))

    class Watched(stock.Subclassed):
        def call(self, ids):
            seen.append(super().call(ids))
            return seen[-1]

    original = trained(Watched)
    maps = [attention_maps(model, IDS) for model in (original, ka.convert(original))]
    assert_close(seen[-2:], [original(IDS)] * 2)
    assert [*maps[0]] == ["first/grouped", "first/self", "second/grouped", "second/self"]
    assert_close(*maps)
    assert [*attention_maps(original, IDS, layers="second/self")] == ["second/self"]
    assert dict(vars(layers.MultiHeadAttention)) == methods


def test_the_monitor_leaves_out_padded_queries_that_keras_gives_weights():
    ids = [keras.Input((None,), dtype="int32") for _ in range(2)]
    x, y = map(layers.Embedding(9, 4, mask_zero=True), ids)
    y = layers.Attention(name="cross")([layers.Attention(name="self")([y, y]), x])
    model, logs = randomize(keras.Model(ids, y)), [{}, {}]
    for found, target in zip(logs, ([[5, 6]], [[5, 6, 0, 0]]), strict=True):
        batch = [np.array([[3, 4, 7]]), np.array(target)]
        (monitor := AttentionMonitor(batch)).set_model(model)
        monitor.on_epoch_end(0, found)
    assert all(x[0, -1].any() for x in attention_maps(model, batch).values())
    assert len(logs[0]) == 4
    assert logs[1] == pytest.approx(logs[0], rel=1e-5)


def test_a_method_that_keras_has_renamed_is_an_error(monkeypatch):
    model = classifier(lambda: Doubled(2, 3))
    monkeypatch.delattr(layers.MultiHeadAttention, "_compute_attention")
    with pytest.raises(RuntimeError, match=r"needs `Doubled\._compute_attention`"):
        attention_maps(model, IDS)


@pytest.mark.parametrize("kind", [layers.MultiHeadAttention, ka.MultiHeadAttention])
def test_a_call_with_several_arguments_and_a_grid(kind):
    class Reader(keras.Model):
        def __init__(self):
            super().__init__()
            self.cross = kind(2, 3, attention_axes=2, name="cross")

        def call(self, target, source, training=False):
            return self.cross(target, source)

    target, source, model = normal(2, 3, 5, WIDTH), normal(2, 3, 7, WIDTH), Reader()
    model(target, source)
    _, expected = randomize(model).cross(target, source, return_attention_scores=True)
    for inputs in ((target, source), {"source": source, "target": target}):
        assert_close(
            attention_maps(model, inputs, max_bytes=expected.numpy().nbytes)["cross"], expected
        )
    with pytest.raises(ValueError, match="tuple or a dict of"):
        attention_maps(model, target)
