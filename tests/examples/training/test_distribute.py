import contextlib
import json
import os
import socket
import subprocess
import sys

import keras
import pytest

from ka_examples.training import devices
from tests.examples.tiny import TESTS_ON_PATH, corpus_flags
from tests.helpers import ROOT


def run_processes(tmp_path, model, configs):
    """Each in an empty folder of its own. Returns the names that each wrote."""
    command = [sys.executable, ROOT / "tests/examples/training/replica.py", *corpus_flags(tmp_path)]
    command += [f"--model={model}", "--out=run", "--distribute", "--minutes=0.01", "--beam-size=1"]
    folders, processes = [tmp_path / str(i) for i in range(len(configs))], []
    try:
        for folder, config in zip(folders, configs, strict=True):
            folder.mkdir()
            with folder.with_suffix(".log").open("w") as log:
                options = {"cwd": folder, "env": {**os.environ, **TESTS_ON_PATH, **config}}
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, **options))
        for folder, process in zip(folders, processes, strict=True):
            assert process.wait(600) == 0, folder.with_suffix(".log").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    assert "gives the same translations" in (tmp_path / "0.log").read_text()
    keras.saving.load_model(tmp_path / "0/run/model.keras")
    return [sorted(x.name for x in folder.iterdir()) for folder in folders]


@pytest.mark.processes
def test_two_logical_cpus(tmp_path):
    assert run_processes(tmp_path, "fixed", [{}]) == [["run"]]  # with XLA and Adam


@pytest.mark.further
@pytest.mark.processes
def test_two_workers_of_which_only_the_chief_writes(tmp_path):
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in free]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    configs = [{"TF_CONFIG": json.dumps(x)} for x in tasks]
    assert run_processes(tmp_path, "transformer", configs) == [["run"], []]  # with Muon, no XLA


@pytest.mark.parametrize(("kind", "chief"), [("chief", True), ("worker", False)])
def test_a_named_chief_is_the_chief(kind, chief, monkeypatch):
    config = {"cluster": {"chief": ["a"], "worker": ["b"]}, "task": {"type": kind, "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert devices.is_chief() == chief


@pytest.mark.parametrize(
    "config", ["{", "[]", '{"cluster": {"worker": ["a"]}, "task": {"type": "worker", "index": 1}}']
)
def test_a_broken_tf_config_gets_an_example(config, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(SystemExit, match="TF_CONFIG must list the workers"):
        devices.is_chief()
