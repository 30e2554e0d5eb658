"""Each tutorial as a notebook, in a real kernel, with one epoch of training."""

import base64
import io
import os
import re

import jupytext
import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from matplotlib.image import imread

from tests.examples.tiny import TESTS_ON_PATH
from tests.helpers import ROOT

pytestmark = pytest.mark.processes
# What each must print. A model that has learned nothing gets 0% of its answers right.
PRINTS = {
    "1_copying": [
        r"With one vector, \d% of the copies are exact",
        r"With attention, ([5-9]\d|100)% of the copies are exact",
        "SavedModel gives the same copies: True",
    ],
    "2_translating": [r"(9\d|100)% of new sentences are exactly right", "self +from a cache"],
    "3_your_own_model": [
        r"differ by at most (0e\+00|\de-(0[5-9]|[1-9]\d))\.",
        r"(9\d|100)% of the endings are exact",
        "SavedModel gives the same endings: True",
    ],
}


@pytest.fixture(scope="module")
def kernel():
    """One for all, so that TensorFlow starts once."""
    manager = AsyncKernelManager(kernel_name="python3")
    run_sync(manager.start_kernel)(env={**os.environ, **TESTS_ON_PATH})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/tutorials/*.py")), ids=lambda x: x.stem)
def test_it_learns_shows_its_picture_and_reloads_its_saved_model(path, tmp_path, kernel):
    source, changes = re.subn(r"EPOCHS = \d+", "EPOCHS = 1", path.read_text(encoding="utf-8"))
    assert changes == 1
    notebook = jupytext.reads(source, "py:percent")
    setup = f"%reset -f\n%cd -q {tmp_path}\n__import__('tests.conftest');"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    nbclient.execute(notebook, km=kernel, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (shown,) = [x.data for x in outputs if x.output_type == "execute_result" and len(x.data) > 1]
    if "image/png" in shown:
        assert imread(io.BytesIO(base64.b64decode(shown["image/png"]))).std() > 0.05
    else:
        assert shown["text/html"].startswith("<iframe")
    printed = "".join(x.get("text", "") for x in outputs)
    for expected in PRINTS[path.stem]:
        assert re.search(expected, printed), printed
    assert len(list(tmp_path.glob("*/saved_model.pb"))) == 1
