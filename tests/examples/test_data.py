import gzip
import itertools
import re

import numpy as np
import pytest

from data import grammar, translation
from data.batching import Batcher, bucket_limits
from data.corpus import CorpusError, read_corpus

PAIRS = [('He said "yes"', "Il a dit « oui »"), ("a\u2028b", "été")]
CLEAN = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def files(folder, *contents):
    paths = [folder / f"{i}.txt" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


@pytest.mark.parametrize(
    "contents",
    [
        [CLEAN],
        [gzip.compress(CLEAN.encode())],
        [CLEAN.encode("utf-8-sig")],
        [CLEAN.encode("utf-16")],
        [CLEAN.replace("\n", "\r\n")],
        [CLEAN.replace("\n", "\n\n").rstrip()],
        [CLEAN.replace("\n", "\tCC-BY 2.0\n")],
        [CLEAN.replace("é", "e\u0301")],
        ["\n".join(side) for side in zip(*PAIRS, strict=True)],
    ],
)
def test_forms_of_one_corpus(contents, tmp_path):
    assert read_corpus(files(tmp_path, *contents)) == PAIRS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["a\nb\n", "x\n"], "0.txt has 2 lines but .*1.txt has 1"),
        (["a\tx\nb y\n"], "0.txt, line 2: there is no tab"),
        (["a\tx\nb\té\n".encode("latin-1")], "line 2: this is not UTF-8"),
        (["a\tx\n".encode("utf-16-le")], "line 1: this is not UTF-8"),
        ([gzip.compress(CLEAN.encode())[:-9]], "cut off"),
        ([""], "no pair"),
    ],
)
def test_broken_corpora(contents, message, tmp_path):
    with pytest.raises(CorpusError, match=message):
        read_corpus(files(tmp_path, *contents))


def test_one_sided_pairs_are_counted_aloud(tmp_path, capsys):
    assert read_corpus(files(tmp_path, "a\n\nc\nd\n", "x\ny\nz\n\n")) == [("a", "x"), ("c", "z")]
    assert "left out 2 pairs" in capsys.readouterr().out


def test_held_out_sentences_are_never_trained_on(tmp_path):
    corpus = files(tmp_path, "".join(f"source {i % 50}\ttarget {i}\n" for i in range(200)))
    for splits in (translation.from_grammar(0), translation.from_files(corpus, None, None, 0)):
        for a, b in itertools.combinations(splits, 2):
            assert b
            assert not dict(a).keys() & dict(b).keys()


@pytest.fixture(scope="module")
def french_of():
    return dict(grammar.make_pairs(60_000, seed=0))


@pytest.mark.parametrize(
    ("english", "french"),
    [
        ("the man sleeps", "l'homme dort"),
        (r"this actor does not \w+", r"cet acteur n(e |')\w+ pas"),
        (r"the old (man|bird) .*", r"le vieil (homme|oiseau) .*"),
        (r"(the|these) white cows .*", r"(les|ces) vaches blanches .*"),
        (r"some small dogs .*", r"de petits chiens .*"),
        (
            r"s?he does not (see|buy) an? (apple|car)",
            r"(il|elle) n(e voit|'achète) pas de (pomme|voiture)",
        ),
        ("she does not like him", "elle ne l'aime pas"),
        (r"the \w+ \w+ because he .*", r".* parce qu'il .*"),
        (r"the (girls|women) are happy", r"les (filles|femmes) sont heureuses"),
    ],
)
def test_the_grammar_s_french(french_of, english, french):
    found = [french_of[sentence] for sentence in french_of if re.fullmatch(english, sentence)]
    assert found
    assert all(re.fullmatch(french, sentence) for sentence in found), found


def test_the_grammar_never_misses_an_elision(french_of):
    assert not re.search(r"\b(le|la|de|ne|que|ce) [aeiouéh]", "\n".join(french_of.values()))


def test_bucket_limits_leave_the_least_padding():
    lengths = np.random.default_rng(0).integers(1, 15, 200)

    def cost(limits):
        return np.array(limits)[np.searchsorted(limits, lengths)].sum()

    best = min(cost([*inner, 14]) for inner in itertools.combinations(range(1, 14), 2))
    assert cost(bucket_limits(lengths, 3)) == best


def test_batches_hold_every_pair_in_a_few_shapes():
    sources = [[10 + i] * (1 + i % 9) for i in range(100)]
    targets = [[*row, 5] for row in sources]
    batcher = Batcher(start_id=1, end_id=2, tokens_per_batch=40, buckets=3)
    seen = [
        tuple(x[x != 0].tolist() for x in row)
        for (source, target), labels in batcher.once(sources, targets).as_numpy_iterator()
        for row in zip(source, target, labels, strict=True)
    ]
    assert sorted(seen) == [(s, [1, *t], [*t, 2]) for s, t in zip(sources, targets, strict=True)]
    batches = [s for (s, _), _ in batcher.endless(sources, targets, 0).take(60).as_numpy_iterator()]
    assert len({batch.shape for batch in batches}) == 3
    assert len({row[0] for batch in batches for row in batch}) == 100
