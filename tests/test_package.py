import sys

import pytest

import keras_attention as ka
from tests.helpers import run_python


def test_importing_brings_in_no_extra_that_keras_does_not():
    code = """
import keras
before = set(sys.modules)
import keras_attention
new = {name.split(".")[0] for name in set(sys.modules) - before}
assert not new & {"tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu"}, new
"""
    run_python(code=code)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("tensorflow_text", "text", lambda: ka.text.Tokenizer.learn(["a b"], 300)),
        ("sentencepiece", "text", lambda: ka.text.Tokenizer.learn(["a b"], 300)),
        ("matplotlib.figure", "plot", lambda: ka.plotting.plot_alignment([1.0], ["a"])),
    ],
)
def test_a_missing_extra_gets_the_command_that_installs_it(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        use()
