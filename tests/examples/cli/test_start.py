"""Every script starts beside packages that have its neighbours' names."""

import os
import re

import pytest

from tests.helpers import ROOT, run_python
from tests.released.signatures import SCRIPTS

EXAMPLES = ROOT / "examples"
# As pandas does while Keras is imported, this asks for packages by name once the script has begun.
# It then ends the process, which spares it the import of TensorFlow.
ASKS_FOR_OTHERS = f"""
import importlib, os, sys
import data, experiments, models, support

class Probe:
    def find_spec(self, name, *_):
        if name == "tensorflow":
            print([importlib.import_module(x).OWNER for x in {SCRIPTS}], flush=True)
            os._exit(0)

sys.meta_path.insert(0, Probe())
"""
RUNS_EVERY_SCRIPT = """
import contextlib, os, runpy
import data, experiments, models, support

paths = sys.argv[1:]
sys.path.insert(0, os.path.dirname(paths[0]))
for path in paths:
    sys.argv = [path, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(path, run_name="__main__")
"""


@pytest.fixture
def beside_others(tmp_path):
    """An environment whose path has other people's packages."""
    for other in (*SCRIPTS, "data", "experiments", "models", "support"):
        (tmp_path / f"{other}.py").write_text("OWNER = 'theirs'")
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "PYTHONPATH": paths}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.processes
def test_a_script_hides_no_package(name, beside_others, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ASKS_FOR_OTHERS)
    said = run_python(EXAMPLES / f"{name}.py", "--help", env=beside_others).stdout
    assert said == f"{['theirs'] * len(SCRIPTS)}\n"


@pytest.mark.processes
def test_every_script_starts_and_is_hidden_by_no_package(beside_others):
    paths = [EXAMPLES / f"{name}.py" for name in SCRIPTS]
    said = run_python(*paths, code=RUNS_EVERY_SCRIPT, env=beside_others).stdout
    assert re.findall(r"usage: (\w+)\.py", said) == SCRIPTS


def test_the_list_of_scripts_is_whole():
    assert sorted(path.stem for path in EXAMPLES.glob("*.py")) == SCRIPTS


@pytest.mark.processes
def test_pandas_finds_no_bottleneck_in_the_scripts_folder():
    said = run_python(code="import bottleneck", cwd=EXAMPLES, check=False).stderr
    assert "ImportError: examples/bottleneck.py is a script" in said
