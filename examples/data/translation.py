"""The translator's three sets of pairs, from the grammar or from files, and their ids."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from data import grammar
from data.corpus import CorpusError, Pair, read_corpus
from keras_attention import text

MAX_TRAINING_TOKENS = 256
MAX_SERVING_TOKENS = 1024


class Splits(NamedTuple):
    train: list[Pair]
    valid: list[Pair]
    test: list[Pair]


def from_grammar(seed: int) -> Splits:
    pairs = grammar.make_pairs(41_500, seed)
    return Splits(train=pairs[1500:], valid=pairs[:500], test=pairs[500:1500])


def from_files(
    train: Sequence[Path], valid: Sequence[Path] | None, test: Sequence[Path] | None, seed: int
) -> Splits:
    """A set that has no files is held out of the training pairs."""
    pairs, held_out = read_corpus(train), []
    size = min(1000, max(1, len(pairs) // 20))
    for name, paths in (("valid", valid), ("test", test)):
        if paths:
            held_out.append(read_corpus(paths))
            continue
        # By source sentence, since a corpus may translate one several times.
        sources = list(dict.fromkeys(source for source, _ in pairs))
        if len(sources) <= size:
            raise CorpusError(
                f"{train[0]}: there are too few different sentences to hold any out. Give more, "
                "or give --valid and --test."
            )
        chosen = set(random.Random(seed).sample(sources, size))
        held_out.append([pair for pair in pairs if pair[0] in chosen])
        pairs = [pair for pair in pairs if pair[0] not in chosen]
        print(f"No --{name} was given: held out {len(held_out[-1])} training pairs for it.")
    return Splits(pairs, *held_out)


def encode(
    name: str, pairs: list[Pair], tokenizer: text.Tokenizer, limit: int = MAX_TRAINING_TOKENS
) -> tuple[list[Pair], list[list[int]], list[list[int]]]:
    """The pairs that are within `limit` tokens, their sources' ids and their targets' ids."""
    sources, targets = (tokenizer.tokenize(side).to_list() for side in zip(*pairs, strict=True))
    kept = [i for i in range(len(pairs)) if max(len(sources[i]), len(targets[i])) <= limit]
    if not kept:
        raise CorpusError(f"Every {name} pair is over {limit} tokens. Give one sentence a line.")
    if len(kept) < len(pairs):
        print(f"Left out {len(pairs) - len(kept)} {name} pairs of more than {limit} tokens.")
    return [pairs[i] for i in kept], [sources[i] for i in kept], [targets[i] for i in kept]
