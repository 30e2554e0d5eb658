"""The package reads as its folders say, and its layers use nothing that a user's cannot."""

import ast
import inspect
import re

import keras
import numpy as np

import keras_attention as ka
from keras_attention._hooks import patching
from tests.helpers import ROOT, sequences

PACKAGE = ROOT / "keras_attention"
FOLDERS = """_backend _core _hooks _arguments _base _layers _search _text _convert _inspection
_plotting _stepping _generation""".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{x.name}".split(".") for x in node.names)


def test_imports_run_one_way_and_only_the_backend_imports_a_framework():
    assert sorted(FOLDERS) == sorted(x.parent.name for x in PACKAGE.glob("*/__init__.py"))
    used = {
        folder: {
            x[x[0] == "keras_attention"]
            for path in (PACKAGE / folder).rglob("*.py")
            for x in imports(path)
        }
        for folder in FOLDERS
    }
    frameworks = {"tensorflow", "jax", "torch"}
    assert "_core" in used["_base"]
    assert {"jax", "torch"} <= used["_backend"]
    for i, folder in enumerate(FOLDERS):
        assert not used[folder] & {*FOLDERS[i + 1 :], *(frameworks if i else ())}, folder


def test_autograph_can_convert_the_code_of_a_call():
    """It warns of a `:=` in a comparison, but only the first time in a process."""
    for folder in ("_core", "_arguments", "_base", "_layers", "_search"):
        for path in (PACKAGE / folder).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            inside = (y for x in nodes if isinstance(x, ast.Compare) for y in ast.walk(x))
            assert not any(isinstance(x, ast.NamedExpr) for x in inside), path


def test_built_in_layers_neither_override_nor_use_a_private_name_of_their_base():
    ours = [x for x in ka.AttentionBase.__mro__ if x.__module__.startswith("keras_attention.")]
    names = {*vars(ka.AttentionBase()), *(name for kind in ours for name in vars(kind))}
    private = {x for x in names - {*dir(keras.layers.Layer())} if re.fullmatch(r"_[a-z]\w*", x)}
    assert "_attend" in private
    for path in (PACKAGE / "_layers").rglob("*.py"):
        assert not private & {*re.findall(r"\w+", path.read_text(encoding="utf-8"))}, path


def test_nothing_of_keras_s_is_patched_during_a_call_or_fit():
    class Watching(keras.layers.GRUCell):
        def call(self, inputs, states, training=False):
            seen.append((+patching.USERS, inspect.getattr_static(keras.layers.Layer, "add_loss")))
            return super().call(inputs, states, training=training)

    seen, batch = [], list(sequences())
    inputs = [keras.Input(x.shape[1:]) for x in batch]
    rnn = ka.AttentionRNN(Watching(3), ka.CoverageAttention(3, loss_weight=1.0))
    model = keras.Model(inputs, rnn(*inputs))
    output = model(batch)
    model.compile("sgd", "mse")
    assert model.fit(batch, np.asarray(output), verbose=0).history["loss"][0] > 0.1  # coverage's
    assert len(seen) > len(batch[0][0])
    assert all(x == ({}, keras.layers.Layer.add_loss) for x in seen)
