"""The `positions` argument, and rotary positions along several axes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests import reference
from tests.helpers import BATCH, KEYS, WIDTH, assert_close, built, normal, randomize

X = normal(BATCH, KEYS, WIDTH)
AT = np.random.default_rng(0).integers(-9, 30, (BATCH, KEYS, 2))
CAUSAL = {"use_causal_mask": True}


def on_two_axes(**options):
    layer = ka.MultiHeadAttention(2, 8, rotary=ka.Rotary(9.0, width=6, sections=(1, 2)), **options)
    layer.build(X.shape, X.shape)
    return randomize(layer)


LAYERS = {
    "window and bias": lambda: on_two_axes(sliding_window=3, position_bias=ka.ALiBi(2)),
    "keras_masks": lambda: on_two_axes(keras_masks=True, sliding_window=3),
    "latent": lambda: built("latent", rotary=ka.Rotary(9.0, interleaved=True, sections=(1, 1))),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("at", [AT, AT[..., 0], AT[:1]], ids=["two axes", "one", "for all rows"])
def test_they_turn_queries_and_keys_and_leave_masks_and_biases_to_the_count(name, at):
    layer, for_each = LAYERS[name](), np.broadcast_to(at, (BATCH, *at.shape[1:]))
    expected, _ = reference.attention(layer, X, X, causal=True, positions=for_each)
    assert_close(layer(X, X, positions=at, **CAUSAL), expected, 1e-4)
    prepared = layer.prepare(X, positions=at)
    assert_close(layer.attend(X, prepared, positions=at, **CAUSAL), expected, 1e-4)
    cache = layer.init_cache(BATCH, layer.sliding_window or KEYS)
    for part in (slice(0, 4), 4, slice(5, 7)):
        output, cache = layer.step(X[:, part], cache, positions=at[:, part])
        assert_close(output, expected[:, part], 1e-4)


def test_packed_documents_that_each_count_from_zero():
    class Absolute(ka.MultiHeadAttention):
        """Rotation alone goes by distances, and would pass with any start."""

        def project_query(self, query, positions):
            return super().project_query(query, 2 * positions)

    layer, ids = Absolute(2, 4, rotary_base=9.0), np.array([[0, 0, 0, 1, 1, 1, 1]])
    alone = np.concatenate([layer(x, x, **CAUSAL) for x in (X[:, :3], X[:, 3:])], axis=1)
    at = np.array([[0, 1, 2, 0, 1, 2, 3]])
    assert_close(layer(X, X, segment_ids=ids, positions=at, **CAUSAL), alone)
    assert np.abs(layer(X, X, segment_ids=ids, **CAUSAL) - alone).max() > 0.01


@pytest.mark.parametrize("axes", [None, (3, 1)])
def test_on_a_grid_they_are_its_coordinates_also_under_xla_and_after_saving(axes, tmp_path):
    grid = normal(2, 3, 5, WIDTH) if axes is None else normal(2, 5, 2, 3, WIDTH)
    order = (0, 1, 2, 3) if axes is None else (0, 2, 3, 1, 4)
    layer, rows = on_two_axes(), grid.transpose(order).reshape(-1, 15, WIDTH)
    coordinates = np.tile(np.indices((3, 5)).reshape(2, 15).T, (len(rows), 1, 1))
    expected, _ = reference.attention(layer, rows, rows, positions=coordinates)
    expected = expected.reshape(grid.transpose(order).shape).transpose(np.argsort(order))

    x = keras.Input((*[None] * (grid.ndim - 2), WIDTH))
    twin = ka.MultiHeadAttention.from_config({**layer.get_config(), "attention_axes": axes})
    model = keras.Model(x, twin(x, x))
    model.set_weights(layer.get_weights())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(tf.function(loaded, [tf.TensorSpec(x.shape)], jit_compile=True)(grid), expected)
    by_hand = np.stack([np.indices(grid.shape[:-1])[axis] for axis in axes or (1, 2)], axis=-1)
    assert_close(twin(grid, grid, positions=by_hand), expected)
    assert np.abs(twin(grid, grid, positions=2 * by_hand) - expected).max() > 0.01


def test_they_can_be_an_input_of_a_model():
    x, at, layer = keras.Input((None, WIDTH)), keras.Input((None, 2), dtype="int64"), on_two_axes()
    found = keras.Model([x, at], layer(x, x, positions=at)).predict_on_batch([X, AT])
    assert_close(found, reference.attention(layer, X, X, positions=AT)[0], 1e-4)


GRID = normal(1, 2, 3, WIDTH)
QWEN = {"rope_type": "default", "mrope_section": [1, 2]}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: built("multi_head")(X, X, positions=AT[..., 0]), "has no rotary positions"),
        (lambda: built("coverage")(X, X, positions=AT[..., 0]), "has no rotary positions"),
        (lambda: built("latent")(X, X, positions=AT), "one entry for each of the 2 axes"),
        (lambda: on_two_axes()(X, X, positions=AT * 0.5), "must be integers"),
        (lambda: on_two_axes()(X, X, positions=AT[:, 1:]), r"\(batch, length, axes\)"),
        (lambda: on_two_axes()(X, X, positions=AT[0, :, 0]), r"\(batch, length, axes\)"),
        (lambda: on_two_axes()(X, X[:, 1:], positions=AT), "For cross-attention"),
        (lambda: on_two_axes()(GRID, GRID.swapaxes(1, 2)), "have the grid of `query`"),
        (lambda: on_two_axes()(GRID, GRID, positions=AT), "without its width"),
        (lambda: on_two_axes()(GRID[None], GRID[None]), "each of the attention axes"),
        (lambda: ka.Rotary(sections=(1, 2)).frequencies(8), "add up to the 4 pairs"),
        (lambda: ka.Rotary(sections=3), "a number of pairs for each axis"),
        (lambda: ka.Rotary(sections=(2, 1), scaling=QWEN), "as `mrope_section` is"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ValueError, match=message):
        use()
