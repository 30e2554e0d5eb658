"""Programs keep working, and saved files keep opening. Never edit a release's folder to pass."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from ka_examples.training import loop, translator
from tests.helpers import assert_close
from tests.released import exports, models, runs, signatures

every_release = pytest.mark.parametrize("release", models.RELEASES, ids=lambda path: path.name)
LAYER_FILES = [path for release in models.RELEASES for path in sorted(release.glob("*.weights.h5"))]


def test_this_version_is_recorded():
    assert models.HERE / ka.__version__ in models.RELEASES, "Run `make record`."


@pytest.mark.parametrize("path", LAYER_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_layer_s_files(path):
    name = path.name.removesuffix(".weights.h5")
    rebuilt = models.MODELS[name]()
    rebuilt.load_weights(path)
    for model in (rebuilt, keras.saving.load_model(path.with_name(f"{name}.keras"))):
        assert_close(model(models.inputs()), np.array(models.expected(path.parent)[name]))


@pytest.mark.parametrize("path", sorted(models.HERE.glob("*/stepper")), ids=lambda x: x.parent.name)
def test_a_stepper_s_export_runs_and_a_new_one_has_its_signatures(path, tmp_path):
    exports.export(keras.saving.load_model(path.with_suffix(".keras")), tmp_path)
    assert exports.signatures(tmp_path) == exports.signatures(path)
    for saved in (path, tmp_path):
        assert_close(exports.outputs(saved), np.array(models.expected(path.parent)["stepper"]))


@every_release
def test_the_tokenizer(release):
    expected = models.expected(release)["tokenizer"]
    tokenizer = ka.text.Tokenizer.load(release / "tokenizer.model")
    for loaded in (tokenizer, keras.saving.load_model(release / "tokenizer.keras")):
        assert loaded(tf.constant(runs.SENTENCES)).numpy().tolist() == expected
    assert [x.decode() for x in tokenizer.detokenize(expected).numpy()] == runs.SENTENCES


@every_release
@pytest.mark.parametrize("name", runs.MODELS)
def test_an_unfinished_run(release, name, tmp_path):
    out = shutil.copytree(release / f"translate-{name}", tmp_path / "run")
    run, settings, tokenizer = runs.begin(name, out)
    model = translator.build(name, tokenizer.vocabulary_size, settings, scale=True)
    runner = loop.runner_for(model, settings.budget)
    state = loop.restore(runner, run.checkpoint)
    run.release()
    assert {state.progress.steps, *(int(x.iterations) for x in runner.optimizers)} == {3}
    model.set_weights(state.best_weights)
    for version in (model, keras.saving.load_model(out / "model.keras")):
        assert_close(runs.scores(version, tokenizer), models.expected(release)[f"translate-{name}"])


@every_release
def test_no_public_signature_or_flag_is_broken(release):
    now, then = signatures.interface(), json.loads((release / "signatures.json").read_text())
    assert then.keys() - now.keys() == set()
    assert [(x, why) for x in then for why in signatures.breaks(then[x], now[x])] == []


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (lambda a, b=1, more=0, *, c=2, d=3: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda b=1, a=0, *, c=2: None, "a has moved"),
        (lambda a, more=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, *, b=1, c=2: None, "b is passed in another way"),
        (lambda a, b=5, *, c=2: None, "b has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_what_counts_as_a_break(new, why):
    old = signatures.parameters(lambda a, b=1, *, c=2: None)
    assert next(signatures.breaks(old, signatures.parameters(new)), None) == why
