"""What `make colab` checks in its own environment, beside the layers' tests."""

import re
from importlib.metadata import version

from tests.helpers import ROOT, run_python


def test_installing_this_package_changed_no_version():
    pins = re.findall(r"(\S+)==([\d.]+)", (ROOT / "tests/installs/colab.txt").read_text())
    assert len(pins) == 5
    assert [name for name, pin in pins if not version(name).startswith(pin)] == []


def test_it_imports_beside_keras_hub_pandas_and_scikit_learn():
    run_python(code="import keras_attention, keras_hub, pandas, sklearn")
