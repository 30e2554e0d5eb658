"""The translator's settings. For a corpus they follow from its size and the work that fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ka_examples.data.corpus import Pair
from ka_examples.training.loop import Budget
from ka_examples.training.speed import Speed

# Training on one word, at a width of 128, takes as long as so many operations of bare products.
OPERATIONS_PER_WORD = 4e7
WORDS_PER_COMPILATION = 175_000  # as many could be trained on meanwhile
MOST_EPOCHS = 100
EPOCHS_REMEMBERED = 3  # by a weight, under Muon's decay, which costs less learning than dropout
GRAMMAR_MINUTES = 3.5
BATCH_TOKENS = (256, 32_768)  # the least holds the longest sentence


@dataclass(frozen=True)
class Settings:
    vocabulary_size: int
    width: int  # of embeddings and of the Transformer; a GRU has twice as many units
    depth: int  # the Transformer's blocks on each side
    dropout: float
    tokens_per_batch: int
    buckets: int
    budget: Budget
    # A new field's default is what runs had without it, so that theirs go on unchanged.
    quick: bool = False  # see `transformer.build`

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Settings":
        return cls(**{**saved, "budget": Budget(**saved["budget"])})


def for_grammar(minutes: float, tokens_per_batch: int | None = None) -> Settings:
    budget = Budget(steps=2000, minutes=minutes, learning_rate=6e-3, warmup_steps=100)
    tokens = tokens_per_batch or 800
    return Settings(
        1000, 64, depth=2, dropout=0.0, tokens_per_batch=tokens, buckets=2, budget=budget
    )


def for_corpus(
    pairs: list[Pair], model: str, minutes: float, speed: Speed, tokens_per_batch: int | None = None
) -> Settings:
    # Bytes measure text evenly across scripts, with spaces or without. A word has about six.
    words = sum(len(source.encode()) + len(target.encode()) for source, target in pairs) / 12
    affordable = 60 * minutes * speed.operations / OPERATIONS_PER_WORD
    # A wider model pays only with both long training and millions of words.
    width = 256 if affordable >= 8e7 and words >= 2e6 else 128
    affordable *= (128 / width) ** 2
    epochs = min(affordable / words, MOST_EPOCHS)
    seen, quick = epochs * words, model == "transformer"
    # Muon's update takes longer than Adam's, and makes good use of a larger batch.
    usual_batch = (1.3 if quick else 0.75) * np.sqrt(seen)
    tokens_per_batch = tokens_per_batch or int(np.clip(usual_batch, 256, 8192))
    steps_per_epoch = max(1.0, 1.5 * words / tokens_per_batch)
    rate = (2.5e-2 if quick else 4e-3) * 128 / width
    decay = np.clip(1 / (rate * EPOCHS_REMEMBERED * steps_per_epoch), 0.03, 0.4) if quick else 0.05
    # On a CPU, XLA gains a Transformer less than its padding and compiling cost.
    xla = speed.on_gpu or not quick
    return Settings(
        vocabulary_size=int(np.clip(7 * np.sqrt(min(words, affordable)), 500, 16_000)),
        width=width,
        depth=3,
        # The more often the model sees each sentence, the more it must be kept from memorizing.
        dropout=round(float(np.interp(epochs, [1, 10, MOST_EPOCHS], [0.0, 0.1, 0.3])), 2),
        tokens_per_batch=tokens_per_batch,
        # More buckets waste less on padding, but under XLA each costs a compilation.
        buckets=int(np.clip(np.sqrt(seen / WORDS_PER_COMPILATION), 1, 8)) if xla else 16,
        budget=Budget(
            steps=int(MOST_EPOCHS * steps_per_epoch),
            minutes=minutes,
            learning_rate=rate,
            warmup_steps=int(np.clip(0.05 * epochs * steps_per_epoch, 10, 2000)),
            weight_decay=round(float(decay), 3),
            optimizer="muon" if quick else "adam",
            xla=xla,
        ),
        quick=quick,
    )
