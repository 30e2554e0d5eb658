import itertools
import sys

import pytest

import keras_attention as ka
from tests.helpers import run_python
from tests.sampling import covering


@pytest.mark.processes
def test_the_layers_need_no_extra():
    """Keras imports matplotlib where there is one, so only blocking it shows who needs it."""
    code = "import keras_attention as ka; ka.BahdanauAttention(2).build((1, 3), (1, 4, 3))"
    run_python(code=code, blocked=["tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu"])


@pytest.mark.processes
def test_importing_brings_in_no_extra_that_keras_does_not():
    code = """
import keras
for name in [name for name in sys.modules if name.startswith("matplotlib")]:
    del sys.modules[name]
import keras_attention
new = sys.modules.keys() & {"tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu"}
assert not new, new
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


def test_a_sweep_s_sample_is_small_and_has_every_pair_of_options():
    cases = list(itertools.product("abc", "de", "fg", "hi"))
    sample = [cases[i] for i in covering(cases)]
    pairs = [
        {x for case in some for x in itertools.combinations(case, 2)} for some in (sample, cases)
    ]
    assert pairs[0] == pairs[1]
    assert len(sample) <= 8
