"""`MultiHeadAttention` against Keras's own, side by side."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    assert_close,
    in_mode,
    needs,
    normal,
    padding,
    randomize,
    with_gradients,
)

INPUTS = [normal(BATCH, QUERIES, 11), normal(BATCH, KEYS, 13), normal(BATCH, KEYS, 17)]
KINDS = layers.MultiHeadAttention, ka.MultiHeadAttention


def model_of(kind, options):
    inputs = [keras.Input(x.shape[1:]) for x in INPUTS]
    mask = keras.ops.convert_to_tensor(padding([7, 5, 6], KEYS)[:, None])
    outputs = kind(2, 19, **options)(
        *inputs, attention_mask=mask, use_causal_mask=True, return_attention_scores=True
    )
    return keras.Model(inputs, outputs)


def side_by_side(shapes, more=(), **options):
    """Keras's layer, and ours from its config and its weights."""
    theirs = layers.MultiHeadAttention(2, 3, **options)
    theirs.build(*shapes)
    ours = ka.MultiHeadAttention.from_config({**theirs.get_config(), **dict(more)})
    ours.build(*shapes)
    ours.set_weights(randomize(theirs).get_weights())
    return theirs, ours


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"value_dim": 23, "use_bias": False},
        {"output_shape": (2, 29)},
        {"output_shape": 4, "sliding_window": 2},
        {"use_gate": True, "value_dim": 5},
    ],
)
def test_weights_go_both_ways_and_give_the_same_numbers(options, tmp_path):
    needs(layers.MultiHeadAttention, options)
    for giver, taker in (KINDS, KINDS[::-1]):
        source = randomize(model_of(giver, options))
        by_list, by_file = (model_of(taker, options) for _ in range(2))
        by_list.set_weights(source.get_weights())
        source.save_weights(tmp_path / "model.weights.h5")
        by_file.load_weights(tmp_path / "model.weights.h5")
        for model in (by_list, by_file):
            assert_close(model(INPUTS), source(INPUTS), 1e-4)
            assert model.outputs[0].shape == source.outputs[0].shape


GRIDS = [  # the query's axes, the value's, those of a mask after the batch, `attention_axes`
    ((3, 4), (3, 5), (4, 5), 2),
    ((3, 4), (3, 5), (3, 4, 5), (2,)),
    ((4, 3), (5, 3), (3, 2, 4, 5), (1,)),
    ((3, 4), (2, 5), (3, 4, 2, 5), None),
    ((3, 4), (2, 5), (1, 1, 1, 5), (1, 2)),
    ((3, 2, 4), (5, 2, 3), (4, 3, 3, 5), (3, 1)),
]


@pytest.mark.parametrize(
    ("grid", "mode"),
    [*((x, "eager") for x in GRIDS), (GRIDS[2], "xla"), (GRIDS[5], "graph")],
    ids=str,
)
def test_grids_outputs_weights_and_gradients(grid, mode, small_tiles):
    *sizes, mask, axes = grid
    inputs = [normal(BATCH, *x, 6) for x in sizes]
    mask = normal(BATCH, *mask) > -0.5
    theirs, ours = side_by_side(
        [x.shape for x in inputs],
        {"implementation": "tiled"},
        attention_axes=axes,
        output_shape=(2, 5),
    )

    def results(layer, mode):
        def call(*inputs, **kwargs):
            return layer(*inputs, attention_mask=mask, **kwargs)

        def run(*inputs):
            return with_gradients(call, inputs, layer.weights), call(
                *inputs, return_attention_scores=True
            )

        unknown = [tf.TensorSpec((None,) * (x.ndim - 1) + (6,)) for x in inputs]
        return in_mode(mode, run, unknown)(*inputs)

    found = results(ours, mode)
    assert small_tiles
    assert_close(found, results(theirs, "eager"), 1e-4)
    symbols = ours(*(keras.KerasTensor(x.shape) for x in inputs), return_attention_scores=True)
    assert [x.shape for x in symbols] == [x.shape for x in found[1]]


def test_padding_positions_and_segments_on_a_grid_are_those_of_each_column():
    x, real = normal(BATCH, 5, 4, 6), normal(BATCH, 5, 4) > -1
    ids, offset = (normal(BATCH, 5, 4, seed=1) > 0).astype(int), np.array([0, 2, 1])
    layer = ka.MultiHeadAttention(2, 4, attention_axes=-3, position_bias=ka.ALiBi(2))
    common = {"use_causal_mask": True, "query_offset": offset}
    grid = np.where(real[..., None], x, np.nan)
    output = layer(grid, grid, query_mask=real, value_mask=real, segment_ids=ids, **common)
    assert_close(output._keras_mask, real)
    line = ka.MultiHeadAttention(2, 4, position_bias=ka.ALiBi(2))
    line.build(x[:, 0].shape, x[:, 0].shape)
    line.set_weights(layer.get_weights())
    for j in range(4):
        given = {"query_mask": real[..., j], "value_mask": real[..., j], "segment_ids": ids[..., j]}
        assert_close(output[:, :, j], line(x[:, :, j], x[:, :, j], **given, **common))


@pytest.mark.parametrize(
    ("axes", "shapes", "given", "message"),
    [
        (3, [(2, 3, 4, 6)] * 2, {}, "`attention_axes` must"),
        ((1, -3), [(2, 3, 4, 6)] * 2, {}, "different axes"),
        (2, [(2, 3, 6)] * 2, {}, "`attention_axes` must"),
        (2, [(2, 3, 4, 6), (2, 5, 4, 6)], {}, "every axis but"),
        (None, [(2, 3, 4, 6), (2, 3, 4, 6), (2, 4, 3, 6)], {}, "must be equal"),
        (1, [(2, 3, 4, 6)] * 2, {"value_mask": np.ones((2, 4, 3), bool)}, "`value_mask` must"),
        (1, [(2, 3, 4, 6)] * 2, {"attention_mask": np.ones((2, 4, 4), bool)}, "weights' shape"),
        (1, [(2, 3, 4, 6)] * 2, {"attention_mask": np.ones((2, 3, 3))}, "boolean or integer"),
        (1, [(2, 3, 4, 6)] * 2, {"attention_bias": np.ones((2, 3, 3))}, "weights' shape"),
    ],
)
def test_wrong_grids_are_refused(axes, shapes, given, message):
    layer = ka.MultiHeadAttention(2, 3, attention_axes=axes)
    with pytest.raises(ValueError, match=message):
        layer(*(normal(*shape) for shape in shapes), **given)
    if not given:
        with pytest.raises(ValueError, match=message):
            layer.compute_output_shape(*shapes)


@pytest.mark.parametrize(("shape", "axes"), [((BATCH, 5, 6), None), ((BATCH, 5, 4, 6), 1)])
def test_the_activity_regularizer_is_keras_s(shape, axes):
    losses = []
    for layer in side_by_side([shape] * 2, attention_axes=axes, activity_regularizer="l2"):
        layer(normal(*shape), normal(*shape, seed=1))
        losses.append(layer.losses)
    assert len(losses[0]) == 4
    assert_close(*losses)


def test_flash_attention_is_the_tiled_path():
    paths = [
        ka.MultiHeadAttention(2, 3, flash_attention=x).implementation for x in (True, False, None)
    ]
    assert paths == ["tiled", "plain", "auto"]
    with pytest.raises(ValueError, match="`flash_attention` must be left out"):
        ka.MultiHeadAttention(2, 3, flash_attention=True, implementation="plain")


def test_every_initializer_that_keras_s_layer_takes():
    kinds = {x for _, x in inspect.getmembers(keras.initializers, inspect.isclass)}
    kinds -= {keras.initializers.Initializer, keras.initializers.Identity, keras.initializers.STFT}
    assert len(kinds) > 12
    for kind in kinds:
        kernels = []
        for layer in (x(4, 16, kernel_initializer=kind()) for x in KINDS):
            layer.build((None, None, 64), (None, None, 64))
            kernels.append(layer.get_weights()[0])
        if not issubclass(kind, keras.initializers.VarianceScaling):  # older Keras has other fans
            assert kernels[1].std() == pytest.approx(kernels[0].std(), rel=0.1), kind
        assert kernels[1].mean() == pytest.approx(kernels[0].mean(), abs=0.02), kind


def test_projections_start_unlike_each_other_at_glorot_s_size():
    layer = ka.MultiHeadAttention(8, 32)
    layer.build((None, None, 256), (None, None, 256))
    kernels = layer.get_weights()[::2]
    assert (kernels[0] != kernels[1]).any()
    assert [kernel.std() for kernel in kernels] == pytest.approx([256**-0.5] * 4, rel=0.02)
