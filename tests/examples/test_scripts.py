"""The scripts, as a user runs them, on budgets that are just long enough to learn something."""

import gzip
import json

import keras
import pytest

from data import grammar
from tests.helpers import ROOT, run_python

TRANSLATE = ROOT / "examples/translate.py"
SAVED = {"alignment.png", "metrics.json", "model.keras", "saved_model"}


def test_copy_task(tmp_path):
    script = ROOT / "examples/copy_task.py"
    result = run_python(script, "--model=dot", "--length=5", "--steps=300", "--out", tmp_path)
    assert "gives the same copies" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == SAVED
    assert json.loads((tmp_path / "metrics.json").read_text())["exact_match"] > 0.9


def test_training_on_a_corpus_then_serving_and_translating(tmp_path):
    pairs = [pair for pair in grammar.make_pairs(500, seed=0) if len(pair[0]) < 22][:20]
    corpus, out = tmp_path / "pairs.tsv.gz", tmp_path / "run"
    corpus.write_bytes(gzip.compress("".join(f"{a}\t{b}\n" for a, b in pairs).encode()))
    # So small a corpus ends by its limit of epochs, so the machine's speed does not matter.
    sets = [part for name in ("--train", "--valid", "--test") for part in (name, corpus)]
    run_python(TRANSLATE, *sets, "--out", out, "--minutes=60")
    assert {path.name for path in out.iterdir()} == SAVED | {"tokenizer.model"}
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["exact_match"] >= 0.9
    assert metrics["bleu"] > 90
    assert keras.saving.load_model(out / "model.keras").count_params() == metrics["parameters"]

    first, second = pairs[0][0], pairs[1][0]
    code = f"""
import tensorflow as tf, tensorflow_text
model = tf.saved_model.load("saved_model")
serve = model.signatures["serving_default"]
alone = serve(text=tf.constant({[first, second]}))
mixed = serve(text=tf.constant({["", first, "日本語", "🙂", (first + " ") * 30, second]}))
assert mixed["text"].numpy()[[1, 5]].tolist() == alone["text"].numpy().tolist()
assert abs(mixed["score"].numpy()[[1, 5]] - alone["score"].numpy()).max() < 1e-4
assert mixed["text"][0] == b"" and tf.reduce_all(tf.math.is_finite(mixed["score"]))
print(*(text.decode() for text in alone["text"].numpy()), sep="\\n")
"""
    answers = run_python(code=code, blocked=["keras_attention"], cwd=out).stdout.splitlines()
    lines = f"{second}\r\n\n{'🙂 ' * 1000}\n{first}"
    result = run_python(TRANSLATE, "--load", out, input=lines, check=False)
    assert result.stdout.splitlines() == [answers[1], "", "", answers[0]]
    assert result.returncode == 1
    assert "Line 3 is over 1024 tokens" in result.stderr
    result = run_python(TRANSLATE, "--load", out, "--beam-size=1", first, second)
    assert result.stdout.splitlines() == answers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "missing.tsv"], "missing.tsv: No such file"),
        (["--load", "."], "holds no SavedModel"),
        (["--load", ".", "--minutes", "2"], "--minutes is for training"),
        (["--load", ".", "--beam-size", "2"], "lacks model.keras"),
        (["a sentence"], "--load DIR"),
        (["--minutes", "0"], "must be above 0"),
        (["--valid", "a.tsv"], "go with --train"),
    ],
)
def test_refusals(arguments, message, tmp_path, monkeypatch, capsys):
    import translate

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["translate.py", *arguments])
    with pytest.raises(SystemExit) as stopped:
        translate.main()
    assert message in f"{stopped.value} {capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())
