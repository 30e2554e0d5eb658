"""The translator's three sets of pairs, from the grammar or from files, and their ids."""

import hashlib
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ka_examples.data import grammar
from ka_examples.data.corpus import Corpus, Pair, read_corpus
from ka_examples.data.lines import CorpusError
from keras_attention import text

MAX_TRAINING_TOKENS = 256
MAX_SERVING_TOKENS = 1024
LONGEST_TOKEN = 16  # in characters: SentencePiece makes none longer


class Splits(NamedTuple):
    train: list[Pair]
    valid: list[Pair]
    test: list[Pair]

    def fingerprint(self) -> str:
        """Tells one corpus from another, whatever its files are called and however saved."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


def from_grammar(seed: int) -> tuple[Splits, list[grammar.Aligned]]:
    """The three sets, and the test sentences with their alignments."""
    sentences = grammar.make_sentences(41_500, seed)
    pairs, test = [sentence.pair for sentence in sentences], slice(500, 1500)
    return Splits(train=pairs[1500:], valid=pairs[:500], test=pairs[test]), sentences[test]


def from_files(
    train: Sequence[Path],
    valid: Sequence[Path] | None,
    test: Sequence[Path] | None,
    seed: int,
    **form: Any,
) -> Splits:
    """A set that has no files is held out of the training pairs. `form` is `read_corpus`'s."""
    corpus = read_corpus(train, **form)
    pairs, held_out = list(corpus), list[list[Pair]]()
    size = min(1000, max(1, len(pairs) // 20))
    for name, paths in (("valid", valid), ("test", test)):
        if paths:
            held_out.append(read_alike(paths, corpus, **form))
            continue
        # By source sentence, since a corpus may translate one several times.
        sources = list(dict.fromkeys(source for source, _ in pairs))
        if len(sources) <= size:
            raise CorpusError(
                f"{train[0]}: there are too few different sentences to hold some out for "
                "validation and testing. Add more pairs, or give --valid and --test."
            )
        chosen = set(random.Random(seed).sample(sources, size))
        held_out.append([pair for pair in pairs if pair[0] in chosen])
        pairs = [pair for pair in pairs if pair[0] not in chosen]
        print(f"No --{name} was given: held out {len(held_out[-1])} training pairs for it.")
    return Splits(pairs, *held_out)


def read_alike(paths: Sequence[Path], training: Corpus, **form: Any) -> Corpus:
    """A corpus in the direction of `training`, where the headers or the suffixes tell it."""
    corpus = read_corpus(paths, sides=training.sides, **form)
    crossed = any(a and a == b for a, b in zip(corpus.sides, training.sides[::-1], strict=False))
    if crossed and corpus.sides != training.sides:
        raise CorpusError(
            f"{paths[0]} has the source and target {corpus.sides}, but the training corpus has "
            f"{training.sides}. Name the columns alike in both, or choose others with --columns."
        )
    return corpus


def learn_tokenizer(pairs: list[Pair], vocabulary_size: int) -> text.Tokenizer:
    # A text that is all on one line would take long, and is left out of training anyway.
    most = LONGEST_TOKEN * MAX_TRAINING_TOKENS
    return text.Tokenizer.learn((x[:most] for pair in pairs for x in pair), vocabulary_size)


def encode(
    name: str, pairs: list[Pair], tokenizer: text.Tokenizer, limit: int = MAX_TRAINING_TOKENS
) -> tuple[list[Pair], list[list[int]], list[list[int]]]:
    """The pairs that are within `limit` tokens, their sources' ids and their targets' ids."""
    enough = LONGEST_TOKEN * (limit + 1)  # to be over the limit
    sources, targets = (
        tokenizer.tokenize([sentence[:enough] for sentence in side]).to_list()
        for side in zip(*pairs, strict=True)
    )
    kept = [i for i in range(len(pairs)) if max(len(sources[i]), len(targets[i])) <= limit]
    if not kept:
        raise CorpusError(
            f"Every {name} pair is over {limit} tokens. Put each sentence on its own line."
        )
    if len(kept) < len(pairs):
        print(f"Left out {len(pairs) - len(kept)} {name} pairs of more than {limit} tokens.")
    return [pairs[i] for i in kept], [sources[i] for i in kept], [targets[i] for i in kept]
