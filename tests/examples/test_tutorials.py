"""Each tutorial as a notebook, in a real kernel, with one epoch of training."""

import base64
import io
import re

import jupytext
import nbclient
import pytest
from matplotlib.image import imread

from tests.helpers import ROOT

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/tutorials/*.py")), ids=lambda x: x.stem)
def test_it_runs_shows_its_picture_and_reloads_its_saved_model(path, tmp_path):
    source, changes = re.subn(r"EPOCHS = \d+", "EPOCHS = 1", path.read_text(encoding="utf-8"))
    assert changes == 1
    notebook = jupytext.reads(source, "py:percent")
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (shown,) = [x.data for x in outputs if x.output_type == "execute_result" and len(x.data) > 1]
    if "image/png" in shown:
        assert imread(io.BytesIO(base64.b64decode(shown["image/png"]))).std() > 0.05
    else:
        assert shown["text/html"].startswith("<iframe")
    printed = "".join(x.get("text", "") for x in outputs)
    assert re.search(r"SavedModel gives the same \w+: True|\d+% of new sentences", printed)
    assert len(list(tmp_path.glob("*/saved_model.pb"))) == 1
