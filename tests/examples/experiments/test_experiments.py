"""The experiments' measures, on cases with known answers, and each script from end to end."""

import json

import numpy as np
import pytest
import tensorflow as tf
from matplotlib.image import imread

import keras_attention as ka
from ka_examples.data import grammar
from ka_examples.data.batching import pad
from ka_examples.data.copying import END_ID
from ka_examples.experiments import length, words
from ka_examples.models import recurrent
from ka_examples.serving import saved_model
from tests.helpers import assert_close, script

bottleneck, combine, scaling, weights = map(script, ["bottleneck", "combine", "scaling", "weights"])
recall = script("recall")

SENTENCE = grammar.Aligned(
    ["the", "man", "likes", "red", "cars"],
    ["l'", "homme", "aime", "voitures", "rouges"],
    [0, 1, 2, 4, 3],
)


def test_softmax_statistics_follow_the_theory_and_the_jacobian_s_formula():
    for scale, variance in ((True, 1), (False, 64)):
        measured = scaling.softmax_statistics(64, scale, np.random.default_rng(0))
        assert measured["variance"] == pytest.approx(variance, rel=0.05)
    random = np.random.default_rng(0)
    query, key = random.standard_normal((1000, 64, 1)), random.standard_normal((1000, 16, 64))
    w = np.exp(key @ query)
    w /= w.sum(axis=1, keepdims=True)
    norms = np.linalg.norm(w * np.eye(16) - w * w.swapaxes(1, 2), axis=(1, 2))
    assert measured["gradient"] == pytest.approx(np.median(norms))


def test_a_copy_is_exact_only_if_it_also_ends(monkeypatch):
    rows = np.full((4, 30), 5, "int32")
    answers = np.pad(rows, ((0, 0), (0, 9)), constant_values=END_ID)
    answers[0, 30], answers[1, 0] = 5, 6
    result = ka.SearchResult(tf.constant(answers), None, None)
    monkeypatch.setattr(bottleneck, "Decoder", lambda *_: lambda rows: result)
    measured = bottleneck.copy_accuracy(None, {30: rows})
    assert measured == {"exact": [0.5], "symbols": [119 / 120], "by_position": [0.75] + [1] * 29}


def test_a_wrong_translation_is_judged_by_its_length():
    outputs = np.array([[5, 6, 2, 0], [5, 2, 0, 0], [5, 5, 6, 6], [6, 5, 2, 0], [5, 6, 6, 2]])
    expected = {"exact": 0.2, "short": 0.2, "long": 0.4, "other": 0.2}
    assert length.judge(outputs, [(5, 6)] * 5) == expected


@pytest.mark.further
@pytest.mark.processes
def test_the_length_test_leaves_a_figure_and_each_mechanism_s_shares(tmp_path, monkeypatch):
    """The copier is really trained. The translator is a stand-in that only remembers."""

    def remembering(examples):
        known, other = {tuple(x): y for x, y in examples}, examples[-1][1]
        return lambda rows, most: pad([[*known.get(tuple(x), other), END_ID] for x in rows])

    def trained(name, examples, two_way, *rest):
        return remembering(examples) if two_way else really_trained(name, examples, two_way, *rest)

    def sentence(_, clauses):
        return grammar.Aligned(*(clauses * x for x in SENTENCE))

    really_trained = length.trained
    small = {"LONGEST": 2, "LENGTHS": [2, 12], "CLAUSES": [2, 3], "TESTS": 4, "trained": trained}
    for name, value in {**small, "COMPARED": {"bahdanau": ka.BahdanauAttention}}.items():
        monkeypatch.setattr(length, name, value)
    monkeypatch.setattr(grammar, "sentence", sentence)
    monkeypatch.setattr(grammar, "make_sentences", lambda *_: [sentence(_, n) for n in (2, 3)])
    monkeypatch.setattr("sys.argv", ["script", "--length-test", "--steps=150", f"--out={tmp_path}"])
    bottleneck.main()

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["copying"]["bahdanau"]["exact"] == [1, 0]  # as long as in training, and longer
    assert 0 < metrics["copying"]["bahdanau"]["letters_before_a_mistake"] < 12
    # The test sentence of two clauses was kept out of training, so it gets the answer of three.
    shares = {"exact": [0, 1], "short": [0, 0], "long": [1, 0], "other": [0, 0]}
    assert metrics["translating"]["bahdanau"] == shares
    assert imread(tmp_path / "length-test.png").std() > 0.05


def test_baselines_have_about_as_many_weights():
    sizes = [bottleneck.build(name).count_params() for name in ("attention", bottleneck.PROBED)]
    assert 1 <= sizes[1] / sizes[0] < 1.05
    sizes = [scaling.probes.lookup(score, 64, 256).count_params() for score in scaling.SCORES]
    assert max(sizes) / min(sizes) < 1.01


def test_a_question_asks_for_a_pair_so_far_and_any_is_as_likely():
    (keys, values, questions), answers = recall.draw(np.random.default_rng(0), 3000)
    is_asked = questions[:, :, None] == keys[:, None]
    assert (is_asked.sum(axis=-1) == 1).all()
    assert_close(np.einsum("bqk,bk->bq", is_asked, values), answers, 0)
    evenly = np.tri(recall.PAIRS) / np.arange(1, recall.PAIRS + 1)[:, None]
    assert_close(is_asked.mean(axis=0), evenly, 0.03)
    assert not np.triu(is_asked, 1).any()


def test_rank_correlation():
    x = np.array([1.0, 2, 3, 4, 5])
    assert words.rank_correlation(x, x**3) == pytest.approx(1)
    assert words.rank_correlation(x, np.array([2, 1, 4, 3, 5])) == pytest.approx(1 - 6 * 4 / 120)
    tied = np.corrcoef(x, [1.5, 1.5, 5, 3, 4])[0, 1]
    assert words.rank_correlation(x, np.array([0, 0, 9, 1, 2])) == pytest.approx(tied)


def test_weights_and_effects_word_by_word():
    # So small a vocabulary that words are split, and some spaces are tokens of their own.
    tokenizer = ka.text.Tokenizer.learn(SENTENCE.pair, 284)
    model = recurrent.build(284, ka.BahdanauAttention(4), width=4, units=4, dropout=0)
    longer = grammar.Aligned(*(2 * x for x in SENTENCE))
    scores, _ = words.score_words(model, tokenizer, [SENTENCE, longer])
    assert_close(scores.weights.sum(axis=1), np.ones(5))

    target = tokenizer(SENTENCE.pair[1]).numpy()
    previous, last = np.array([[tokenizer.start_id, *target[:-1]]]), len(tokenizer("rouges"))

    def log_probability_of_rouges(english):
        logs = tf.nn.log_softmax(model((tokenizer([english]).numpy(), previous)))[0].numpy()
        return logs[range(len(target)), target][-last:].sum()

    whole, without = map(log_probability_of_rouges, (SENTENCE.pair[0], "the man likes cars"))
    assert last > 1
    assert scores.effects[4, 3] == pytest.approx(whole - without, abs=1e-4)


def test_the_measures_of_weights_that_follow_the_diagonal():
    scores = words.WordScores(0.5 * np.eye(5) + 0.1, effects=np.eye(5)[SENTENCE.sources])
    scored = [(SENTENCE, scores)]
    found = weights.against_the_grammar(scored)
    assert_close([found[x] for x in ("attention", "diagonal", "chance")], [0.6, 0.6, 0.2])
    expected = {"count": 1, "article": 0.6, "noun": 0.1, "rest": 0.3}
    assert weights.elided_article(scored) == pytest.approx(expected)
    removal = weights.against_removal(scored)
    assert_close([removal["same_top"], removal["rank_correlation"]], [0.6, (3 - 2 / 4) / 5])


SMALL = {
    bottleneck: {
        "LONGEST": 3,
        "LENGTHS": [2, 5],
        "PROBED_LENGTH": 5,
        "TEST_SEQUENCES": 4,
        "MODELS": {"attention": 4, "fixed 68": 4},
    },
    recall: {"PAIRS": 4, "REPORTED": [2, 4], "TEST_SEQUENCES": 4, "HEAD_WIDTHS": [2, 3]},
    scaling: {"WIDTHS": [4, 8], "TRAINED_WIDTHS": [4, 8]},
    weights: {},
}


def made_once(make):
    made = []

    def first(*arguments):
        if not made:
            made.append(make(*arguments))
        return made[0]

    return first


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("script", SMALL, ids=lambda script: script.__name__)
@pytest.mark.filterwarnings("ignore:Even though the `tf.config.experimental_run_functions")
@pytest.mark.processes
def test_a_script_leaves_metrics_and_figures_that_combine(script, tmp_path, monkeypatch, capsys):
    for name, value in SMALL[script].items():
        monkeypatch.setattr(script, name, value)
    short = [x for x in grammar.make_sentences(5000, 0) if len(x.english) == 3]
    # Training and validation get sentences without "the man", so those with it are new.
    men, others = ([x for x in short if ("man" in x.english) == has] for has in (True, False))
    splits = weights.translation.Splits(*[[x.pair for x in others[:50]]] * 3)
    monkeypatch.setattr(weights.translation, "from_grammar", lambda seed: (splits, others[:3]))
    monkeypatch.setattr(grammar, "make_sentences", lambda *_: men[:3])
    # A model of one step writes nothing of use, so the first one's decoder serves for all four.
    monkeypatch.setattr(saved_model, "Decoder", made_once(saved_model.Decoder))

    run, both = tmp_path / "run", tmp_path / "both"
    monkeypatch.setattr("sys.argv", ["script", "--steps=1", "--seed=7", f"--out={run}"])
    tf.config.run_functions_eagerly(True)  # compiling would take most of the time
    try:
        script.main()
    finally:
        tf.config.run_functions_eagerly(False)
    assert json.loads((run / "metrics.json").read_text())["seed"] == 7
    monkeypatch.setattr("sys.argv", ["combine", str(run), str(run), f"--out={both}"])
    combine.main()
    assert "\nseed: 7\n" in capsys.readouterr().out
    assert set() < {x.name for x in both.iterdir()} < {x.name for x in run.iterdir()}


def test_a_summary_gives_mean_and_range():
    runs = [{"a": {"b": [1, x]}, "name": "text"} for x in (1, 2, 6)]
    assert list(combine.summary(runs)) == ["a/b: 1, 3 (1 to 6)"]
