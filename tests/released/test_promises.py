"""Programs keep working, and saved files keep opening. Never edit a release's folder to pass."""

import json
import shutil
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from ka_examples.training import loop, translator
from tests.helpers import ROOT, assert_close, run_page
from tests.released import exports, models, runs, signatures

every_release = pytest.mark.parametrize("release", models.RELEASES, ids=lambda path: path.name)
LAYER_FILES = [path for release in models.RELEASES for path in sorted(release.glob("*.weights.h5"))]

# Each break of a signature, with the words by which CHANGELOG.md names it.
BREAKS = {
    **{
        (f"examples/{script}.py", f"{flag} has another default"): "default to the model's own"
        for script in ("chat", "generate")
        for flag in ("--temperature", "--repetition-penalty")
    },
    ("keras_attention.Generator", "end_id has another default"): "`Generator` requires `end_id`",
    ("keras_attention.AttentionRNN", "seed is gone"): "`AttentionRNN` takes no `seed`",
}
# The last release's pages that have code, and what the changelog's steps change in them.
LAST_RELEASE = "2f96a63"
MANUAL = """README extending generation index inspection layers masks migration modern positions
performance recipes runtimes saving stateful streaming""".split()  # noqa: SIM905
UPGRADES = {"extending": {"end_id=None)": "end_id=None, pad_id=None)"}}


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
    loaded, ids = keras.saving.load_model(out / "model.keras"), tokenizer(runs.SENTENCES[:2])
    assert_close(runs.scores(loaded, tokenizer), models.expected(release)[f"translate-{name}"])
    assert_close(model((ids, ids))[ids != 0], loaded((ids, ids))[ids != 0])


@every_release
def test_the_reference_s_signatures_and_flags_break_only_as_the_changelog_says(release):
    now, then = signatures.interface(), json.loads((release / "signatures.json").read_text())
    then = {x: then[x] for x in then if not x.endswith(".compute_output_spec")}  # Keras calls it
    assert then.keys() - now.keys() == set()
    found = {(x, why) for x in then for why in signatures.breaks(then[x], now[x])}
    assert found - {*BREAKS} == set()
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert all(BREAKS[x] in changelog for x in found)


@pytest.mark.further
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MANUAL)
def test_the_last_release_s_manual_runs_after_the_changelog_s_steps(name, tmp_path, monkeypatch):
    path = "README.md" if name == "README" else f"docs/{name}.md"
    command = ["git", "-C", ROOT, "show", f"{LAST_RELEASE}:{path}"]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    for old, new in UPGRADES.get(name, {}).items():
        assert old in text
        text = text.replace(old, new)
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(text, "utf-8")
    assert "ka" in run_page(page)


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
