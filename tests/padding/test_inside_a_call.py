"""Inside a user's `call`, a mask that is surely lost is refused, and nothing else is."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from tests.helpers import assert_close, randomize
from tests.padding.grammar import TEXT, WIDTH, Block

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
PADDED = np.pad(TEXT, ((0, 0), (0, 3)))


class Subclassed(keras.Model):
    def __init__(self, rest):
        super().__init__()
        self.embedding, self.rest = layers.Embedding(9, WIDTH, mask_zero=True), rest
        self.first, self.second = ka.MultiHeadAttention(2, 2), ka.MultiHeadAttention(2, 2)
        self.pool = ka.AttentionPooling()

    def call(self, ids):
        x = self.embedding(ids)
        return self.rest(self, x, self.first(x, x))


@pytest.mark.parametrize(
    ("rest", "fix"),
    [
        (lambda self, x, y: self.second(z := x + y, z), "value_mask=True"),
        (lambda self, x, y: self.pool(x + y), "`mask=True"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*build")
def test_a_lost_mask_is_refused(rest, fix):
    model = Subclassed(rest)
    for run in (model, model.predict_on_batch):
        with pytest.raises(ValueError, match=fix):
            run(PADDED)


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, x, y: self.second(z := layers.add([x, y]), z),
        lambda self, x, y: self.second(z := x + y, z, value_mask=x._keras_mask),
        lambda self, x, y: self.second(z := x + y, z, use_causal_mask=True),
        lambda self, x, y: self.second(y, keras.ops.ones_like(y)),  # a memory with no padding
        lambda self, x, y: self.second(z := keras.ops.ones_like(y), z, value_mask=True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*build")
def test_what_reads_no_padding_keeps_working(rest):
    model = Subclassed(rest)
    model(TEXT)
    assert_close(randomize(model)(PADDED)[:, :5], model(TEXT))


def test_a_mask_that_is_lost_between_two_blocks_is_refused_also_after_saving(tmp_path):
    steps = [keras.Input((None,), dtype="int32"), layers.Embedding(9, WIDTH, mask_zero=True)]
    model = keras.Sequential([*steps, Block(), Block()])
    model.save(tmp_path / "model.keras")
    for version in (model, keras.saving.load_model(tmp_path / "model.keras")):
        with pytest.raises(ValueError, match="has got no padding mask"):
            version(PADDED)
