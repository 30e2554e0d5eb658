"""Every script starts beside packages that have its neighbours' names."""

import os

import pytest

from tests.helpers import ROOT, run_python
from tests.released.signatures import SCRIPTS

EXAMPLES = ROOT / "examples"
# As pandas does while Keras is imported, this asks for packages by name once the script has begun.
OTHERS = f"""
import importlib, sys
import data, experiments, models, support

class Probe:
    def find_spec(self, name, *_):
        if name == "tensorflow":
            assert all(importlib.import_module(x).IS_THEIRS for x in {SCRIPTS})

sys.meta_path.insert(0, Probe())
"""


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.processes
def test_a_script_hides_no_package_and_is_hidden_by_none(name, tmp_path):
    for other in (*SCRIPTS, "data", "experiments", "models", "support"):
        (tmp_path / f"{other}.py").write_text("IS_THEIRS = True")
    (tmp_path / "sitecustomize.py").write_text(OTHERS)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths}
    assert "usage:" in run_python(EXAMPLES / f"{name}.py", "--help", env=environment).stdout


def test_the_list_of_scripts_is_whole():
    assert sorted(path.stem for path in EXAMPLES.glob("*.py")) == SCRIPTS


@pytest.mark.processes
def test_pandas_finds_no_bottleneck_in_the_scripts_folder():
    said = run_python(code="import bottleneck", cwd=EXAMPLES, check=False).stderr
    assert "ImportError: examples/bottleneck.py is a script" in said
