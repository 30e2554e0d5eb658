"""`rollout` and `head_effects`."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from keras_attention.inspection import attention_maps, head_effects, rollout
from tests.helpers import assert_close, normal, randomize


def test_rollout_is_the_sum_over_all_paths_through_the_layers():
    maps = [np.exp(normal(2, 3, 4, 4, seed=i, dtype="float64")) for i in range(3)]
    maps = [x / x.sum(-1, keepdims=True) for x in maps]
    edges, expected = [(x.mean(axis=1) + np.eye(4)) / 2 for x in maps], np.zeros((2, 4, 4))
    for path in itertools.product(range(4), repeat=4):  # from the input upwards
        steps = [edges[layer][:, path[layer + 1], path[layer]] for layer in range(3)]
        expected[:, path[-1], path[0]] += np.prod(steps, axis=0)
    assert_close(
        rollout({"a": maps[0], "b": maps[1].mean(axis=1), "c": maps[2], "pool": np.ones((2, 4))}),
        expected,
    )
    with pytest.raises(ValueError, match="one length"):
        rollout([maps[0], maps[0][..., :3, :3]])


def test_rollout_of_a_padded_example_is_that_of_the_example_alone():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(ids)
    for _ in range(2):
        x = layers.Add()([x, ka.MultiHeadAttention(2, 3)(x, x)])
    model = randomize(keras.Model(ids, x))
    padded, alone = (rollout(attention_maps(model, np.array([row]))) for row in ([3, 4, 0], [3, 4]))
    assert_close(padded, np.pad(alone, ((0, 0), (0, 1), (0, 1))))


def measure(outputs):
    return np.sin(outputs).sum()


def test_a_head_s_effect_is_that_of_zeroing_its_output_kernel():
    attention = {
        "ours": ka.MultiHeadAttention(2, 3, num_key_value_heads=1, name="ours"),
        "stock": layers.MultiHeadAttention(3, 2, name="stock"),
        "grouped": layers.GroupQueryAttention(2, 2, 1, name="grouped"),
    }
    x = start = keras.Input((None, 5))
    for layer in attention.values():
        x += layer(x, x)
    attention["rnn"] = ka.MultiHeadAttention(2, 3)
    x = ka.AttentionRNN(layers.GRUCell(4), attention["rnn"], name="rnn")(x, x)
    model, inputs = randomize(keras.Model(start, ka.AttentionPooling()(x))), normal(2, 3, 5)
    whole, effects = measure(model(inputs)), head_effects(model, inputs, measure)
    assert list(effects) == list(attention)
    for key, layer in attention.items():
        kernel = layer._output_dense.kernel
        original, expected = kernel.numpy(), []
        for head in range(len(original)):
            kernel.assign(original * (np.arange(len(original)) != head)[:, None, None])
            expected.append(measure(model(inputs)) - whole)
        kernel.assign(original)
        assert_close(effects[key], np.array(expected))
        assert np.abs(expected).min() > 1e-3


@pytest.mark.parametrize("kind", [ka.MultiHeadAttention, layers.MultiHeadAttention])
def test_each_call_of_a_shared_layer_has_its_own_effects(kind):
    def chain(first, second):
        x = keras.Input((None, 5))
        return keras.Model(x, second(first(x, x), x))

    shared, first, second = (kind(2, 3, name=name) for name in ("shared", "first", "second"))
    once, twice, inputs = randomize(chain(shared, shared)), chain(first, second), normal(2, 3, 5)
    twice.set_weights(2 * once.get_weights())
    expected = head_effects(twice, inputs, measure)
    assert_close([*head_effects(once, inputs, measure).values()], [*expected.values()])
    picked = head_effects(once, inputs, measure, layers="shared:1")
    assert_close(picked["shared:1"], expected["second"])


def test_a_model_without_heads_is_refused():
    model = keras.Sequential([keras.Input((None, 5)), ka.AttentionPooling()])
    with pytest.raises(ValueError, match="multi-head"):
        head_effects(model, normal(2, 3, 5), measure)


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (lambda a, b, x, y: b(a(x, x), y), "'b' is cross-attention"),
        (lambda a, b, x, y: a(x, x) + b(y, y), "does not continue the sequence"),  # two towers
        (lambda a, b, x, y: a(x, x) + b(x, x) + y, "does not continue the sequence"),  # branches
        (
            lambda a, b, x, y: b(z := y + ka.LuongAttention()(y, a(x, x)), z),
            "'b' does not continue the sequence of 'a'",  # an encoder and a decoder
        ),
    ],
)
def test_rollout_refuses_maps_that_are_not_one_stack(join, message):
    inputs, stack = [keras.Input((3, 4)), keras.Input((3, 4))], ["a", "b"]
    outputs = join(*(ka.LuongAttention(name=name) for name in stack), *inputs)
    maps = attention_maps(keras.Model(inputs, outputs), [*normal(2, 2, 3, 4)], layers=stack)
    with pytest.raises(ValueError, match=message):
        rollout(maps)
    assert rollout([x.copy() for x in maps.values()]).shape == (2, 3, 3)
