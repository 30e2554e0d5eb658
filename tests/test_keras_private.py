"""Each private name of Keras that the package relies on still does its job."""

import ast

import keras
import numpy as np

from keras_attention._layers import keras_private
from tests.helpers import ROOT

MOVED = "Keras has changed a private name: mend keras_attention/_layers/keras_private.py"


def test_masks():
    x = keras.layers.Masking()(np.array([[[1.0], [0.0]]]))
    assert np.array_equal(keras_private.get_keras_mask(x), [[True, False]]), MOVED
    keras_private.set_keras_mask(x, keras.ops.array([[False, True]]))
    assert keras.layers.GlobalAveragePooling1D()(x) == 0, MOVED


def test_sublayers():
    outer = keras.Sequential([inner := keras.Sequential([keras.layers.Dense(1)])])
    assert keras_private.sublayers(outer) == [inner], MOVED


def test_unconverted_inputs():
    class Echo(keras.layers.Layer):
        def call(self, x, array):
            return x, type(array)

    keras_private.take_inputs_unconverted(layer := Echo())
    assert layer("text", np.ones(1)) == ("text", np.ndarray), MOVED


def test_shared_objects():
    with keras_private.serialization_lib.ObjectSharingScope():
        config = keras_private.serialize_part(keras.layers.Dense(1))
        first = {name: x for name, x in config.items() if name != "shared_object_id"}
        assert keras_private.deserialize_part(first) is keras_private.deserialize_part(config), (
            MOVED
        )


def test_the_names_that_conversion_maps_and_generation_read():
    attention, x = keras.layers.MultiHeadAttention(1, 1), keras.Input((2, 3))
    model = keras.Model(x, attention(x, x))
    assert [*keras_private.projections(attention)] == ["query", "key", "value", "output"], MOVED
    assert keras_private.all_layers(model)[0] is model, MOVED
    owners = attention, attention, keras.layers.Attention()
    for owner, name in (
        *zip(owners, keras_private.WEIGHING_METHODS, strict=True),
        keras_private.CHECK_OF_INPUTS,
        *((model, name) for name in ("_run_through_graph", "_post_build", "_lock_state")),
        *((model._tracker, name) for name in ("config", "stored_ids", "locked")),
        (attention, "_dropout"),
    ):
        assert hasattr(owner, name), f"{MOVED}: {name}"


def test_no_other_file_uses_one():
    public = keras.layers.MultiHeadAttention(1, 1), keras.Sequential(), keras.layers.GRUCell(1)
    private = {x for layer in public for x in dir(layer) if x[0] == "_" and x[-1] != "_"}
    for path in [*ROOT.glob("keras_attention/**/*.py"), *ROOT.glob("examples/**/*.py")]:
        source = path.read_text(encoding="utf-8")
        used = {x.attr for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Attribute)}
        if path.name != "keras_private.py" and "import keras\n" in source:
            assert not used & private, path
        assert path.name == "keras_private.py" or "keras.src" not in source, path
