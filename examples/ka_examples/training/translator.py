"""A translator's model and batches, for `translate.py` and `weights.py`."""

import keras
import tensorflow as tf

from ka_examples.data import translation
from ka_examples.data.batching import Batcher
from ka_examples.models import recurrent, transformer
from ka_examples.models.mechanisms import MECHANISMS
from ka_examples.training.settings import Settings
from keras_attention import text


def build(
    name: str,
    vocabulary_size: int,
    settings: Settings,
    scale: bool | float,
    bidirectional: bool = True,
) -> keras.Model:
    width, dropout = settings.width, settings.dropout
    if name == "transformer":
        return transformer.build(
            vocabulary_size,
            width=width,
            depth=settings.depth,
            heads=4,
            dropout=dropout,
            scale=scale,
            quick=settings.quick,
        )
    return recurrent.build(
        vocabulary_size,
        MECHANISMS[name](width, scale=scale),
        width=width,
        units=2 * width,
        dropout=dropout,
        bidirectional=bidirectional,
    )


def batches(
    splits: translation.Splits, tokenizer: text.Tokenizer, settings: Settings, seed: int
) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """For training and for validation."""
    _, sources, targets = translation.encode("training", splits.train, tokenizer)
    _, valid_sources, valid_targets = translation.encode("validation", splits.valid, tokenizer)
    print(f"{len(sources)} training pairs, {tokenizer.vocabulary_size} subwords.")
    ids = tokenizer.start_id, tokenizer.end_id
    batcher = Batcher(*ids, settings.tokens_per_batch, settings.buckets)
    return batcher.endless(sources, targets, seed), batcher.once(valid_sources, valid_targets)
