"""Tests whether attention weights explain the output of a small translator.

    python examples/weights.py

It trains the toy translator of translate.py twice: with a bidirectional
("two-way") encoder, and with a left-to-right ("one-way") one. It reports:

    alignment    how often the largest weight is on the right English word
    the_man      where the model looks when it writes the l' of "l'homme"
    exact_match  accuracy as trained, and when only the top position is read
    removal      how well weights predict the effect of deleting a word

docs/why-attention.md explains the results.
"""

import dataclasses
from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np

from ka_examples.data import grammar, translation
from ka_examples.data.grammar import Aligned
from ka_examples.experiments import words
from ka_examples.experiments.command import Experiment
from ka_examples.serving import alignment
from ka_examples.serving.saved_model import decoder_of
from ka_examples.training import translator
from ka_examples.training.loop import train
from ka_examples.training.settings import for_grammar

Scored = list[tuple[Aligned, words.WordScores]]
SHOWN = "the man does not like the red car"
SHARP = 1e9  # a scale at which the softmax gives everything to the top score


def against_the_grammar(scored: Scored) -> dict[str, float]:
    """How often a French word's top weight is on the English word that it translates."""
    rows = [
        {
            "attention": weights.argmax() == source,
            "diagonal": int((i + 0.5) * len(weights) / len(sentence.french)) == source,
            "chance": 1 / len(weights),
            "weight_on_known": weights[source],
        }
        for sentence, scores in scored
        for i, (source, weights) in enumerate(zip(sentence.sources, scores.weights, strict=True))
    ]
    return means(rows)


def elided_article(scored: Scored) -> dict[str, float]:
    """Where the weight for l' goes, when "the man" becomes "l'homme"."""
    rows = [
        {
            "article": weights[the],
            "noun": weights[the + 1],
            "rest": 1 - weights[the : the + 2].sum(),
        }
        for sentence, scores in scored
        for i, (the, weights) in enumerate(zip(sentence.sources, scores.weights, strict=True))
        if is_the_man(sentence, i)
    ]
    return means(rows)


def is_the_man(sentence: Aligned, i: int) -> bool:
    the = sentence.sources[i]
    return sentence.french[i] == "l'" and sentence.english[the : the + 2] == ["the", "man"]


def more_of_the_man(splits: translation.Splits, seed: int) -> list[Aligned]:
    """New sentences, since the test set has only a handful with "the man"."""
    seen = {english for english, _ in splits.train + splits.valid}
    return [
        sentence
        for sentence in grammar.make_sentences(30_000, f"the man {seed}")
        if sentence.pair[0] not in seen
        and any(is_the_man(sentence, i) for i in range(len(sentence.french)))
    ]


def against_removal(scored: Scored) -> dict[str, float]:
    """How well a French word's weights rank the English words by the effect of removing each."""
    rows = [
        {
            "rank_correlation": words.rank_correlation(weights, effects),
            "same_top": weights.argmax() == effects.argmax(),
            "top_effect_is_known": effects.argmax() == source,
            "weight_on_top_effect": weights[effects.argmax()],
        }
        for sentence, scores in scored
        for source, weights, effects in zip(sentence.sources, *scores, strict=True)
    ]
    return means(rows)


def means(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {"count": len(rows), **{key: np.mean([row[key] for row in rows]) for key in rows[0]}}


def exact_match(model: keras.Model, tokenizer: Any, test: list[Aligned]) -> float:
    sources, references = zip(*(sentence.pair for sentence in test), strict=True)
    result = decoder_of(model, tokenizer, 1)(tokenizer(sources))
    answers = [answer.decode() for answer in tokenizer.detokenize(result.ids).numpy()]
    return float(np.mean(np.array(answers) == references))


def main() -> None:
    settings = for_grammar(minutes=np.inf)
    run = Experiment("weights", __doc__, settings.budget.steps, ("two-way.png", "one-way.png"))
    process.require("tensorflow_text", "sentencepiece")
    splits, test = translation.from_grammar(run.seed)
    men = more_of_the_man(splits, run.seed)
    tokenizer = translation.learn_tokenizer(splits.train, settings.vocabulary_size)
    budget = dataclasses.replace(settings.budget, steps=run.steps)

    def score(model: keras.Model, sentences: list[Aligned]) -> Scored:
        return list(zip(sentences, words.score_words(model, tokenizer, sentences), strict=True))

    # The toy translator's encoder reads both ways, so its state at "the" knows of "man" already.
    # With one that reads left to right, only attention can bring the two together.
    encoders = {}
    for name, both_ways in (("two-way", True), ("one-way", False)):
        print(f"\nWith a {name} encoder")
        keras.utils.set_random_seed(run.seed)
        model, top_only = (
            translator.build("bahdanau", tokenizer.vocabulary_size, settings, scale, both_ways)
            for scale in (True, SHARP)
        )
        trained = train(model, *translator.batches(splits, tokenizer, settings, run.seed), budget)
        top_only.set_weights(model.get_weights())
        scored = score(model, test)
        # One model at a time, since `decoder_of` keeps only the last decoder that it has traced.
        top, the_man_top = (exact_match(top_only, tokenizer, x) for x in (test, men))
        results = {
            "alignment": against_the_grammar(scored),
            "the_man": elided_article(score(model, men)),
            "exact_match": {
                "average": exact_match(model, tokenizer, test),
                "top": top,
                "the_man_average": exact_match(model, tokenizer, men),
                "the_man_top": the_man_top,
            },
            "removal": against_removal(scored),
        }
        for measure, values in results.items():
            print(f"{measure}:", ", ".join(f"{key} {round(x, 3)}" for key, x in values.items()))
        encoders[name] = {**trained, **results}
        alignment.draw(run.out / f"{name}.png", model, tokenizer, tokenizer(SHOWN).numpy(), 1)

    run.finish(encoders=encoders)


if __name__ == "__main__":
    process.run(main)
