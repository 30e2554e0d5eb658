"""Each private name of Keras that the package relies on still does its job."""

import ast

import keras
import numpy as np
import pytest

from keras_attention._backend import keras_private
from tests.helpers import ROOT

MOVED = "Keras has changed a private name: mend keras_attention/_backend/keras_private.py"

# The package has attributes of its own by these names.
HOMONYMS = {"_lock"}
# Keras's guide to writing an optimizer uses this one, and examples cannot use `keras_private`.
FOR_OPTIMIZERS = {"_get_variable_index"}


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
        *((attention, name) for name in ("_dropout", "_remat_mode", "_layers")),
        (keras.metrics.Mean(), "_tracker"),
        (keras.optimizers.SGD(), *FOR_OPTIMIZERS),
    ):
        assert hasattr(owner, name), f"{MOVED}: {name}"


@pytest.mark.parametrize(
    "kind", [keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention]
)
def test_a_window_is_found_or_missed_aloud(kind):
    sizes = (1, 1) if kind is keras.layers.MultiHeadAttention else (1, 1, 1)
    assert keras_private.window_of(kind(*sizes)) is None
    if "sliding_window" in kind(*sizes).get_config():
        layer = kind(*sizes, sliding_window=3)
        assert keras_private.window_of(layer) == 3, MOVED
        delattr(layer, next(name for name in vars(layer) if name.endswith("sliding_window")))
        with pytest.raises(AttributeError, match="sliding_window"):
            keras_private.window_of(layer)


def test_handles():
    (handle,) = keras_private.handles_of([weight := keras.Variable([1.0])])
    assert handle is weight.value.handle, MOVED


def private_names():
    """Those of Keras's objects, built and called, that the package could get hold of."""
    layers, x = keras.layers, keras.Input((2, 3))
    attention = [layers.MultiHeadAttention(1, 1), layers.GroupQueryAttention(1, 1, 1)]
    others = [layers.Masking(), layers.GRU(1), layers.Dense(1), layers.Dropout(0.1)]
    outputs = [*(layer(x, x) for layer in attention), *(layer(x) for layer in others)]
    model = keras.Model(x, [*outputs, layers.Attention()([x, x])])
    objects = [model, keras.Sequential(), keras.optimizers.Adam(), keras.metrics.Mean()]
    objects += [*keras_private.all_layers(model), *outputs, *model.variables]
    return {name for x in objects for name in dir(x) if name[0] == "_" and name[-1] != "_"}


def private_uses(source, private):
    """Attributes, strings that name one for `getattr`, and imports from `keras.src`."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            found |= {node.attr} & private | {ast.unparse(node)} & {"keras.src"}
        elif isinstance(node, ast.Constant):
            found |= {node.value} & private
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names]
            found |= {"keras.src" for name in names if name.startswith("keras.src")}
    return found


@pytest.mark.parametrize(
    "source",
    [
        "layer._flatten_layers()",
        "getattr(x, '_keras_mask', None)",
        "from keras.src.utils import tracking",
        "from keras import src",
        "import keras.src",
        "keras.src.backend",
    ],
)
def test_a_use_is_noticed(source):
    assert private_uses(source, {"_flatten_layers", "_keras_mask"})


def test_no_other_file_uses_one():
    private, found = private_names() - HOMONYMS - FOR_OPTIMIZERS, {}
    assert {"_flatten_layers", "_keras_mask", "_keras_history", "_query_dense"} <= private
    paths = [*ROOT.glob("keras_attention/**/*.py"), *ROOT.glob("examples/**/*.py")]
    for path in paths:
        if uses := private_uses(path.read_text(encoding="utf-8"), private):
            found[path.relative_to(ROOT).as_posix()] = uses
    assert "keras.src" in found.pop("keras_attention/_backend/keras_private.py")
    assert "keras.src" in found.pop("keras_attention/_backend/keras_graph.py")
    # keras-hub's layers have private names of Keras's, which that file may use.
    assert "keras.src" not in found.pop("keras_attention/_backend/keras_hub_private.py")
    assert not found, found
