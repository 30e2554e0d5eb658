import collections
import itertools
import re

import numpy as np
import pytest

from ka_examples.data import grammar, translation
from ka_examples.data.batching import Batcher, bucket_limits


def test_held_out_sentences_are_never_trained_on(tmp_path):
    corpus = [tmp_path / "pairs.tsv"]
    corpus[0].write_text("".join(f"from {i % 50}\tto {i}\n" for i in range(200)))
    for splits in (translation.from_grammar(0)[0], translation.from_files(corpus, None, None, 0)):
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


def test_the_grammar_s_alignment_links_each_french_word_to_its_translation():
    english_of = collections.defaultdict(set)
    for sentence in grammar.make_sentences(5000, seed=0):
        for french, source in zip(sentence.french, sentence.sources, strict=True):
            english_of[french].add(sentence.english[source])
        # No English word is left over, so each "the" has its own article.
        left = {word for i, word in enumerate(sentence.english) if i not in sentence.sources}
        assert left <= {"do", "does"}
    assert english_of["l'"] == {"the", "him", "her"}
    assert english_of["n'"] == english_of["pas"] == {"not"}
    assert english_of["rouges"] == {"red"}
    assert english_of["qu'"] == english_of["parce"] == {"because"}


def test_pairs_too_long_are_counted_aloud_and_a_book_on_one_line_is_no_trouble(capsys):
    pairs = [("a cat", "un chat"), ("x" * 100_000, "y"), ("a", "ab cd " * 100_000)]
    tokenizer = translation.learn_tokenizer(pairs, 300)
    assert translation.encode("training", pairs, tokenizer)[0] == pairs[:1]
    assert "Left out 2 training pairs of more than 256 tokens" in capsys.readouterr().out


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
