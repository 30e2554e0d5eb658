"""A heads axis, a grid to pool, and one query for a whole batch."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    QUERY_KEY_LAYERS,
    WIDTH,
    assert_close,
    built,
    normal,
    padding,
    randomize,
    sequences,
    with_gradients,
)

REAL_QUERIES, REAL_KEYS = padding([5, 2, 4], QUERIES), padding([7, 3, 5], KEYS)


@pytest.mark.parametrize("shared", [4, 2])
def test_a_heads_axis_equals_each_head_alone(shared, small_tiles):
    query, value = normal(BATCH, 4, QUERIES, WIDTH), normal(BATCH, shared, KEYS, WIDTH)
    value = np.where(REAL_KEYS[:, None, :, None], value, np.nan)
    alibi, mask = ka.ALiBi(4), normal(BATCH, 4, QUERIES, KEYS) > -1
    layer = ka.ScaledDotProductAttention(position_bias=alibi, implementation="tiled")
    common = {"query_mask": REAL_QUERIES, "use_causal_mask": True}
    given = {"attention_mask": mask, **common}
    output, weights = layer(
        query, value, value_mask=REAL_KEYS, return_attention_scores=True, **given
    )
    assert_close(layer.attend(query, layer.prepare(value, mask=REAL_KEYS), **given), output)
    assert small_tiles
    distance = np.abs(np.arange(QUERIES)[:, None] - np.arange(KEYS))[None]
    for h in range(4):
        alone = built("dot")(
            query[:, h],
            value[:, h * shared // 4],
            value_mask=REAL_KEYS,
            attention_mask=mask[:, h],
            attention_bias=-alibi.slopes[h] * distance,
            return_attention_scores=True,
            **common,
        )
        assert_close((output[:, h], weights[:, h]), alone)
    symbols = layer(
        *(keras.KerasTensor(x.shape) for x in (query, value)), return_attention_scores=True
    )
    assert [x.shape for x in symbols] == [output.shape, weights.shape]


def test_heads_that_do_not_match_are_refused():
    layer, query = ka.ScaledDotProductAttention(), normal(BATCH, 4, QUERIES, WIDTH)
    layer(query, query)
    for call in (
        lambda: layer(query, query[:, :3]),
        lambda: layer.attend(query[:, 0], layer.prepare(query)),
    ):
        with pytest.raises(ValueError, match="divides `query`'s"):
            call()


def test_pooling_a_grid_equals_pooling_its_cells():
    x, mask = normal(BATCH, 4, 5, WIDTH), normal(BATCH, 4, 5) > 0
    inputs = keras.Input((None, None, WIDTH)), keras.Input((None, None), dtype="bool")
    layer = ka.AttentionPooling()
    model = randomize(
        keras.Model(inputs, layer(inputs[0], mask=inputs[1], return_attention_scores=True))
    )
    assert model.outputs[1].shape == (None, None, None)
    cells = x.reshape(BATCH, 20, WIDTH)
    pooled, weights = layer(cells, mask=mask.reshape(BATCH, 20), return_attention_scores=True)
    assert_close(model.predict((x, mask), verbose=0), (pooled, np.reshape(weights, mask.shape)))


@pytest.mark.parametrize("name", QUERY_KEY_LAYERS)
def test_a_query_of_batch_1_serves_every_example(name, small_tiles):
    layer, (query, value) = built(name), sequences()

    def results(repeats):
        def call(query, value):
            mask = np.repeat(REAL_QUERIES[1:2], repeats, 0)
            return layer(
                keras.ops.repeat(query, repeats, 0), value, query_mask=mask, value_mask=REAL_KEYS
            )

        return with_gradients(call, [query[:1], value], layer.weights)

    assert_close(results(1), results(BATCH))
    symbols = layer(
        keras.KerasTensor((1, QUERIES, WIDTH)),
        keras.Input((KEYS, WIDTH)),
        return_attention_scores=True,
    )
    assert [x.shape[0] for x in symbols] == [None, None]
