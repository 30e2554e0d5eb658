"""Streams and `PromptCache` against plain calls, which the other tests hold to the definition."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from keras_attention._generation import compiled, engine
from tests.generation import models
from tests.generation.models import PROMPTS, SOURCE, assert_same, by_definition, sharp
from tests.helpers import assert_close, in_mode


def language_model(mix):
    x = models.embed(tokens := models.ids())
    return sharp(models.finish(tokens, x + mix(x)))


def attention(**options):
    return lambda x: ka.MultiHeadAttention(2, 4, rotary_base=9.0, **options)(
        x, x, use_causal_mask=True
    )


@pytest.fixture(scope="module")
def generator():
    return ka.Generator(language_model(attention()), end_id=9, pad_id=0)


def streamed(stream):
    return np.stack(list(stream), axis=1)


def test_a_stream_gives_the_call_s_text_and_new_numbers_compile_nothing(generator, monkeypatch):
    def both(count, **options):
        ids, lengths, _ = generator(PROMPTS, count, **options)
        found = streamed(generator.stream(PROMPTS, count, **options))
        assert_close(found, ids[:, : max(lengths)])
        return found.tolist()

    texts = [both(12)]
    monkeypatch.setattr(generator.model.layers[-1], "call", None)  # which any new trace would call
    texts.append(both(20, temperature=3.0, seed=1))
    texts.append(both(20, temperature=3.0, seed=2))
    texts.append(both(20, temperature=2.0, seed=2, top_p=0.6, min_p=0.1))
    texts.append(both(12, repetition_penalty=9.0, min_new_tokens=12))
    assert len({str(x) for x in texts}) == 5
    assert len({row.index(9) if 9 in row else None for row in texts[1]}) > 1  # rows end apart


def test_a_stream_moves_to_a_larger_cache(generator, monkeypatch):
    monkeypatch.setattr(engine, "FIRST_BUDGET", 10)
    options = {"temperature": 2.0, "seed": 0, "min_new_tokens": 40}
    found = streamed(generator.stream(PROMPTS, 40, **options))
    assert_close(found, generator(PROMPTS, 40, **options).ids)


def edits(random, batch):
    """A conversation that is extended, edited and shortened. Send it each answer."""
    rows = [random.integers(1, 11, 5 + 3 * i).tolist() for i in range(batch)]
    for change in ("extend", "same", "edit", "extend far", "shorten", "edit the start", "extend"):
        answers = yield change, keras.utils.pad_sequences(rows)
        for i, row in enumerate(rows):
            if change.startswith("extend"):
                row += (
                    answers[i] + random.integers(1, 11, 35 if "far" in change else 2 + i).tolist()
                )
            elif change.startswith("edit"):
                at = 0 if "start" in change else 6
                row[at] = row[at] % 10 + 1
            elif change == "shorten":
                del row[12 + i :]
    yield "last", keras.utils.pad_sequences(rows)


@pytest.mark.parametrize(
    ("mix", "batch", "rewinds"),
    [
        (attention(), 2, True),
        (lambda x: layers.GRU(8, return_sequences=True)(attention(sliding_window=3)(x)), 1, False),
    ],
    ids=["attention", "a window and a GRU"],
)
def test_a_conversation_equals_fresh_calls_and_reuses_what_it_can(mix, batch, rewinds):
    generator = ka.Generator(language_model(mix), None, pad_id=0, suppress_ids=[0])
    kept, reused, turns = ka.PromptCache(64), [], edits(np.random.default_rng(0), batch)
    _, prompts = next(turns)
    for _ in range(8):
        result = generator(prompts, 3, prompt_cache=kept)
        padded = np.pad(prompts, ((0, 0), (40, 0)))  # which changes nothing
        assert_close(result, generator(padded, 3), 1e-4)
        reused.append(kept.reused)
        _, prompts = turns.send(result.ids.numpy().tolist()) if len(reused) < 8 else (None, None)
    assert reused == ([0, 7, 9, 6, 12, 11, 0, 14] if rewinds else [0, 7, 0, 0, 12, 0, 0, 14])


def test_leaving_a_stream_keeps_its_prompt_cache_and_an_interruption_empties_it(
    generator, monkeypatch
):
    kept, prompt = ka.PromptCache(32), [1, 5, 3, 7]
    options = {"prompt_cache": kept, "min_new_tokens": 9}
    stream = generator.stream([prompt], 9, **options)
    prompt += [int(next(stream)[0]), int(next(stream)[0]), 4]
    expected = generator([prompt], 5, min_new_tokens=9)
    assert_close(generator([prompt], 5, **options), expected, 1e-4)
    assert kept.reused == 5
    with pytest.raises(RuntimeError, match="a later call has used its `PromptCache`"):
        next(stream)

    def interrupted(*args, original=compiled.CompiledDecoder.extend):
        original(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(compiled.CompiledDecoder, "extend", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generator([prompt], 5, **options)
    assert_close(generator([prompt], 5, **options), expected, 1e-4)
    assert kept.reused == 0

    beams = {"beam_size": 2, "num_results": 2}
    assert_close(
        generator([prompt], 5, prompt_cache=kept, **beams), generator([prompt], 5, **beams), 1e-4
    )
    assert kept.reused == 6


@pytest.mark.usefixtures("uncompiled")
def test_other_inputs_other_weights_or_another_model_start_again(generator):
    model, kept = sharp(models.keras_io()), ka.PromptCache(16)
    translator, prompt = ka.Generator(model, None, pad_id=0), PROMPTS[:1]

    def reused(source):
        found = translator([source, prompt], 3, prompt_cache=kept)
        assert_same(found, by_definition(model, [source, prompt], 1, 3))
        return kept.reused

    assert [reused(SOURCE[:1]), reused(SOURCE[:1]), reused(SOURCE[1:2])] == [0, 3, 0]
    table = model.get_layer("positions").words.embeddings
    table.assign(table.numpy()[::-1])  # the same numbers, in another order
    assert [reused(SOURCE[1:2]), reused(SOURCE[1:2])] == [0, 3]
    kept.max_length = 32
    generator(prompt, 3, prompt_cache=kept)
    assert kept.reused == 0


@pytest.mark.usefixtures("uncompiled")
def test_a_window_that_only_the_long_trial_shows_never_reaches_a_stream():
    model, inputs = sharp(models.far_window(14)), [SOURCE[:1], PROMPTS[:1]]
    found = streamed(ka.Generator(model, None, pad_id=0).stream(inputs, 14))
    assert found.tolist() == [text for text, _ in by_definition(model, inputs, 1, 14)]


def test_what_a_stream_or_a_prompt_cache_cannot_do_is_refused_at_once(generator):
    for call, message in (
        (lambda: generator.stream(PROMPTS, 3, beam_size=2), "must be 1 in a stream"),
        (lambda: generator.stream(PROMPTS, 6, ka.PromptCache(8)), "has room for 8 tokens"),
        (lambda: generator(PROMPTS, 3, prompt_cache=64), "must be a `PromptCache`"),
        (lambda: in_mode("graph", lambda x: generator.stream(x, 3))(PROMPTS), "runs from Python"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
