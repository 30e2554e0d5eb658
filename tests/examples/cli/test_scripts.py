"""The scripts, as a user runs them, on budgets that are just long enough to learn something."""

import contextlib
import gzip
import io
import json
import os
import re
import signal

import keras
import pytest
import tensorflow as tf
import tensorflow_text  # noqa: F401  (registers the tokenizer's operations)

from ka_examples.data import batching
from ka_examples.serving import saved_model
from ka_examples.training import loop
from ka_examples.training.checkpoint import Checkpoint
from tests.examples.tiny import PAIRS, TESTS_ON_PATH, corpus_flags
from tests.helpers import ROOT, assert_close, run_python, script

TRANSLATE = ROOT / "examples/translate.py"
SAVED = {"alignment.png", "metrics.json", "model.keras", "run.json", "saved_model"}
KILLED_WHILE_SAVING = """
import os, pathlib, signal
import tests.conftest, tensorflow as tf
from ka_examples.cli import planning
from ka_examples.training import loop
from tests.examples.tiny import narrow_settings
from tests.helpers import script

planning.for_corpus = narrow_settings(width=48)
loop.SECONDS_BETWEEN_CHECKPOINTS = 0
tf.config.run_functions_eagerly(True)  # Two steps are not worth compiling.
write, saves = pathlib.Path.write_bytes, []

def write_half(path, data):
    if path.name != "checkpoint.npz":
        return write(path, data)
    saves.append(path)
    write(path, data[: len(data) // len(saves)])
    if len(saves) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = write_half
script("translate").main()
"""


def main(monkeypatch, *arguments, name="translate"):
    monkeypatch.setattr("sys.argv", [f"{name}.py", *map(str, arguments)])
    script(name).main()


@pytest.mark.further
@pytest.mark.processes
def test_copy_task_learns_and_saves(tmp_path, monkeypatch, capsys):
    def save(step, state, path):
        checkpoints.add(path)

    checkpoints = set()
    monkeypatch.setattr(loop, "save", save)
    monkeypatch.setattr(batching, "bucket_limits", lambda lengths, _: [lengths.max()])  # one shape
    flags = ["--model=stepwise", "--length=5", "--test-length=30", "--steps=160", "--out", tmp_path]
    main(monkeypatch, *flags, name="copy_task")
    assert checkpoints == {tmp_path / "checkpoint.npz"}
    said = capsys.readouterr().out
    assert "gives the same copies" in said
    assert {path.name for path in tmp_path.iterdir()} == SAVED
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["steps"] == 160
    assert min(metrics["exact_match"], metrics["exact_match_at_test_length"]) > 0.9


@pytest.mark.processes
def test_training_through_a_kill_then_serving(tmp_path, monkeypatch, capfd):
    out, env = tmp_path / "run", {**os.environ, **TESTS_ON_PATH}
    # So small a corpus ends by its limit of epochs, so the machine's speed does not matter.
    flags = [*corpus_flags(tmp_path), "--out", out, "--minutes=60"]
    killed = run_python(*flags, code=KILLED_WHILE_SAVING, check=False, env=env)
    assert killed.returncode == -signal.SIGKILL
    assert Checkpoint.from_bytes((out / "checkpoint.npz").read_bytes()).progress.steps == 1

    main(monkeypatch, *flags)  # It takes the narrow settings from run.json.
    said = capfd.readouterr()
    assert "Resuming from step 1," in said.out
    assert said.err == ""  # of TensorFlow's own lines, too
    with pytest.raises(SystemExit, match=r"holds another run \(model bahdanau, not fixed\)"):
        main(monkeypatch, *flags, "--model=fixed")
    assert {path.name for path in out.iterdir()} == SAVED | {"tokenizer.model"}
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["exact_match"] >= 0.9
    assert metrics["bleu"] > 90
    assert "tok:13a" in metrics["bleu_signature"]
    assert keras.saving.load_model(out / "model.keras").count_params() == metrics["parameters"]

    first, second = PAIRS[0][0], PAIRS[1][0]
    loaded = tf.saved_model.load(out / "saved_model")
    serve = loaded.signatures["serving_default"]
    alone = serve(text=tf.constant([first, second]))
    mixed = serve(text=tf.constant(["", first, "日本語", "🙂", (first + " ") * 30, second]))
    assert mixed["text"].numpy()[[1, 5]].tolist() == alone["text"].numpy().tolist()
    assert_close(mixed["score"].numpy()[[1, 5]], alone["score"], 1e-4)
    assert mixed["text"][0] == b""
    assert tf.reduce_all(tf.math.is_finite(mixed["score"]))
    answers = [text.decode() for text in alone["text"].numpy()]

    lines = f"{second}\r\n\n{'🙂 ' * 1000}\n{first}"
    result = run_python(TRANSLATE, "--load", out, input=lines, check=False)
    assert result.stdout.splitlines() == [answers[1], "", "", answers[0]]
    assert result.returncode == 1
    assert result.stderr == "Line 3 is over 1024 tokens: split it into sentences.\n"
    capfd.readouterr()
    main(monkeypatch, "--load", out, "--beam-size=1", first, second)
    assert capfd.readouterr().out.splitlines() == answers
    main(monkeypatch, "--load", out, "--plot", tmp_path / "new/picture.svg", second)
    assert capfd.readouterr().out.splitlines() == answers[1:]
    assert "<svg" in (tmp_path / "new/picture.svg").read_text()

    for name in ("tokenizer.model", "model.keras", "saved_model/saved_model.pb"):
        (out / name).write_bytes((out / name).read_bytes()[:-9])
        with pytest.raises(SystemExit, match=f"Cannot read .*{name.split('/')[0]}, .* cut off"):
            main(monkeypatch, "--load", out, first, *["--beam-size=1"] * ("/" not in name))


@pytest.mark.parametrize(
    ("data", "flags", "answers"),
    [
        (b"a\rb\r", [], ["A", "B"]),
        (b"a\rb\r\n", [], ["A", "B"]),
        (b"a\rb\nc\n", [], ["A B", "C"]),
        ("a\r\n\r\né".encode("utf-16"), [], ["A", "", "É"]),
        (gzip.compress(b"a\nb\n", mtime=0), [], ["A", "B"]),
        ("a\né\nb\n".encode("latin-1"), ["--encoding=latin-1"], ["A", "É", "B"]),
        ("a\né\nb\n".encode("latin-1"), [], ["A", None, "B"]),
        (b"", ["a", "\udce9", "b"], ["A", None, "B"]),
        (b"", [], []),
    ],
)
def test_standard_input_is_read_as_files_are(data, flags, answers, monkeypatch, capsys):
    monkeypatch.setattr(saved_model, "load", lambda *_: lambda lines: [x.upper() for x in lines])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
    with pytest.raises(SystemExit, match=r"^1$") if None in answers else contextlib.nullcontext():
        main(monkeypatch, "--load=run", *flags)
    said = capsys.readouterr()
    assert said.out.splitlines() == [x or "" for x in answers]
    assert bool(re.search("line 2: .*--encoding", said.err)) == (None in answers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "missing.tsv"], "missing.tsv: No such file"),
        (["--load", "."], "holds no SavedModel"),
        (["--load", ".", "--minutes", "2"], "--minutes is for training"),
        (["--load", ".", "--beam-size", "2"], "lacks model.keras"),
        (["a sentence"], "--load DIR"),
        (["--minutes", "0"], "must be above 0"),
        (["--batch-tokens", "1000000"], "from 256 to 32768"),
        (["--out", f"{__file__}/run"], "cannot be written"),
        (["--load", ".", "--plot", "a.png"], "draws one sentence"),
        (["--load", ".", "--plot", "a.txt", "hello"], "a picture's file name"),
        (["--valid", "a.tsv"], "go with --train"),
        (["--train", "a.tsv", "--columns", "1"], "expected 2 arguments"),
        (["--train", "a", "b", "--columns", "1", "2"], "one file of pairs"),
        (["--train", "a.tsv", "--delimiter", "||"], "one character"),
        (["--train", "a.tsv", "--encoding", "base64"], "is unknown"),
    ],
)
def test_refusals(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(monkeypatch, *arguments)
    assert message in f"{stopped.value} {capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())
