"""`Generator` with a tokenizer, against the whole model run again for each token of each string."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.generation.models import by_definition, ids, sharp
from tests.helpers import assert_close

SENTENCES = ["the cat sleeps", "a dog", "cats eat the fish"]


@pytest.fixture(scope="module")
def tokenizer():
    return ka.text.Tokenizer.learn([*SENTENCES, "un chien mange"], 300)


def vectorizer(texts, **options):
    layer = layers.TextVectorization(standardize=None, **options)
    layer.adapt(texts)
    return layer


def embedding(size):
    return keras.Sequential([layers.Embedding(size, 8, mask_zero=True), ka.SinusoidalPositions()])


def finished(inputs, x, size, never=(0,)):
    """A random model that writes none of the ids `never`."""
    model = sharp(keras.Model(inputs, (head := layers.Dense(size))(x)))
    head.bias.assign(np.where(np.isin(np.arange(size), never), -1e4, 0))
    return model


def transformer(size, length=None):
    inputs, embed = [ids("source", length), ids("target", length)], embedding(size)
    memory = ka.TransformerBlock(ka.MultiHeadAttention(2), name="encoder")(embed(inputs[0]))
    cross = ka.MultiHeadAttention(2)
    decoder = ka.TransformerBlock(ka.MultiHeadAttention(2), cross_attention=cross, name="decoder")
    return finished(inputs, decoder(embed(inputs[1]), memory), size, (0, 1, 2, *range(4, 260)))


def bahdanau(source_size, size):
    """Its inputs are a dict, whose sorted keys put the target first."""
    inputs = {"source": ids("source"), "answer": ids("answer")}
    decoder = ka.AttentionRNN(layers.GRUCell(8), ka.BahdanauAttention(4), name="decoder")
    x = decoder(embedding(size)(inputs["answer"]), embedding(source_size)(inputs["source"]))
    return finished(inputs, x, size)


def language_model(size):
    block = ka.TransformerBlock(ka.MultiHeadAttention(2), causal=True, name="block")
    return finished(tokens := ids(), block(embedding(size)(tokens)), size)


def reciter(size, series):
    """After each id of the series it writes the next, whatever came before. It masks nothing."""
    table = layers.Embedding(size, size)
    weights = np.zeros((size, size))
    weights[series[:-1], series[1:]] = 9
    model = keras.Sequential([ids(), table])
    table.set_weights([weights])
    return model


def serve(folder, strings, **options):
    signature = tf.saved_model.load(folder).signatures["serving_default"]
    found = signature(text=tf.constant(strings), **{k: tf.constant(x) for k, x in options.items()})
    return [x.decode() for x in found["text"].numpy()], found["score"]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("length", [None, 12])
def test_a_transformer_translates_strings_and_labels_the_maps_of_its_best_beam(tokenizer, length):
    model = transformer(tokenizer.vocabulary_size, length)
    generator = ka.Generator(model, tokenizer=tokenizer, beam_size=3)
    assert (generator.start_id, generator.end_id) == (tokenizer.start_id, tokenizer.end_id)

    def padded(x):
        return keras.utils.pad_sequences(x, length, padding="post")

    inputs = [padded(tokenizer(SENTENCES).numpy()), np.full((3, 1), tokenizer.start_id)]
    greedy = [
        tokenizer.detokenize(x).numpy().decode() for x, _ in by_definition(model, inputs, 1, 5, 3)
    ]
    assert generator(SENTENCES, 5, beam_size=1) == greedy
    assert "".join(generator.stream(SENTENCES[1], 5, beam_size=1)) == greedy[1]

    # One text is made to end early, so that the rows differ in length.
    ends = [tokenizer.end_id, int(generator(inputs, 5).ids[1, 1])]
    beams = generator(inputs, 5, end_id=ends)
    texts, maps = generator(SENTENCES, 5, end_id=ends, return_attention_scores=True)
    assert len({*beams.lengths.numpy()}) > 1
    assert texts != greedy
    for i, count in enumerate(beams.lengths.numpy()):
        written, source = beams.ids[i, :count].numpy(), tokenizer(SENTENCES[i]).numpy()
        text = [x for x in written if x not in ends]
        assert texts[i] == tokenizer.detokenize(np.array(text, int)).numpy().decode()
        read = [tokenizer.start_id, *written[:-1]]
        alone = ka.inspection.attention_maps(model, [padded([source]), padded([read])])
        keys = {"encoder/self": source, "decoder/self": read, "decoder/cross": source}
        assert [*maps] == [*keys]
        for name, columns in keys.items():
            rows, found = source if name == "encoder/self" else written, maps[name][i]
            part = np.s_[:, : len(rows), : len(columns)]
            assert_close(found[part], alone[name][0][part], 1e-4)
            assert_close(found.sum(), 2 * len(rows), 1e-4)  # so the padding has no weight
            for labels, own in ((found.key_tokens, columns), (found.query_tokens, rows)):
                spelled = [x.lstrip("▁") or "␣" for x in tokenizer.tokens(own)]
                assert labels[: len(own)] == spelled
    words = ka.inspection.by_word(maps)["decoder/cross"][2].key_tokens
    assert words[:4] == SENTENCES[2].split()


def test_a_bahdanau_translator_with_two_vocabularies_and_its_export(tmp_path):
    read = vectorizer(SENTENCES, output_sequence_length=5)
    write = vectorizer(["[start] un chien mange le poisson [end]"])
    words = write.get_vocabulary()
    model, start = bahdanau(read.vocabulary_size(), len(words)), words.index("[start]")
    generator = ka.Generator(
        model, "[end]", tokenizer=read, target_tokenizer=write, start_id="[start]"
    )
    inputs = {"source": read(SENTENCES).numpy(), "answer": np.full((3, 1), start)}
    found = by_definition(model, inputs, "answer", 4, words.index("[end]"))
    expected = [" ".join(words[x] for x in row if words[x] != "[end]") for row, _ in found]
    assert len({*expected}) > 1
    texts, maps = generator(SENTENCES, 4, return_attention_scores=True)
    assert texts == expected
    assert maps["decoder"][1].key_tokens == ["a", "dog", "", "", ""]
    assert maps["decoder"][1].query_tokens[: len(found[1][0])] == [words[x] for x in found[1][0]]
    first = expected[0].split()[0]
    assert first not in generator(SENTENCES[0], 4, suppress_ids=[first]).split()

    generator.export(tmp_path, 4)
    served, scores = serve(tmp_path, SENTENCES)
    assert served == expected
    assert_close(scores, np.array([score for _, score in found]), 1e-3)


def test_a_character_model_continues_a_whole_prompt_and_exports_its_options(tmp_path):
    letters = vectorizer(SENTENCES, split="character", output_sequence_length=4)
    alphabet = letters.get_vocabulary()
    model, prompts = language_model(len(alphabet)), ["the cat ", "a d"]
    generator = ka.Generator(model, None, tokenizer=letters, start_id=None)
    rows = keras.utils.pad_sequences([[*map(alphabet.index, x)] for x in prompts], padding="post")
    found = [row for row, _ in by_definition(model, rows, None, 6)]
    expected = ["".join(alphabet[x] for x in row) for row in found]
    texts, maps = generator(prompts, 6, return_attention_scores=True)
    assert texts == expected
    assert [*generator.stream(prompts[0], 6)] == [alphabet[x] for x in found[0]]
    assert generator(rows, 6).ids.numpy().tolist() == found  # ids still give ids
    assert maps["block/self"][1].key_tokens[:3] == ["a", "␣", "d"]
    assert maps["block/self"][1].query_tokens[:2] == ["␣", "d"]

    generator.export(tmp_path, 6, ["temperature", "seed"])
    assert serve(tmp_path, [*prompts, ""], temperature=0.0, seed=1)[0] == [*expected, ""]
    sampled = generator(prompts, 6, temperature=9.0, seed=1)
    assert serve(tmp_path, prompts, temperature=9.0, seed=1)[0] == sampled != expected


def test_prompt_and_text_read_right_in_a_call_a_stream_and_an_export(tokenizer, tmp_path):
    whole = "the cat 犬"  # whose last character is three tokens
    series = [tokenizer.start_id, *tokenizer(whole).numpy(), tokenizer.end_id]
    assert len({*series}) == len(series)
    generator = ka.Generator(reciter(tokenizer.vocabulary_size, series), tokenizer=tokenizer)
    prompts, rests = ["the", "", "the cat "], [" cat 犬", whole, "犬"]
    assert generator(prompts, 12) == rests
    cache = ka.PromptCache(32)
    assert [*generator.stream("the cat", 12, cache)] == [" ", "犬"]
    assert generator("the cat", 12, prompt_cache=cache) == " 犬"
    assert cache.reused
    generator.export(tmp_path, 12)
    assert serve(tmp_path, prompts)[0] == rests


@pytest.mark.usefixtures("uncompiled")
def test_results_have_the_form_of_the_strings(tokenizer):
    generator = ka.Generator(transformer(tokenizer.vocabulary_size), tokenizer=tokenizer)
    texts = generator(SENTENCES, 2)
    for form in (tuple, np.array, tf.constant):
        assert generator(form(SENTENCES), 2) == texts
    assert generator(SENTENCES[2], 2) == generator(tf.constant(SENTENCES[2]), 2) == texts[2]
    assert generator([], 2) == []

    generator.beam_size = 2
    wanted = {"num_results": 2, "return_token_scores": True, "return_attention_scores": True}
    beams, scores, maps = generator(SENTENCES, 2, **wanted)
    assert [x[0] for x in beams] == generator(SENTENCES, 2)
    assert beams[1] == generator(SENTENCES[1], 2, num_results=2)
    assert scores.shape == (3, 2, 2)
    assert [x.key_tokens[0] for x in maps["decoder/cross"][2:4]] == ["a", "a"]
    assert "".join(maps["decoder/cross"][3].query_tokens) == beams[1][1].replace(" ", "")


@pytest.mark.usefixtures("uncompiled")
def test_ids_get_the_maps_of_their_texts_too():
    model, prompts = language_model(9), np.array([[0, 0, 3], [4, 5, 6]])
    result, maps = ka.Generator(model, None)(prompts, 2, return_attention_scores=True)
    first, second = result.ids[:, 0].numpy()
    whole = np.array([[3, first, 0, 0], [4, 5, 6, second]])
    assert_close(maps, ka.inspection.attention_maps(model, whole))


@pytest.mark.usefixtures("uncompiled")
def test_a_subclassed_model_gets_the_masks_that_it_takes(tokenizer):
    class Masked(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.head = (
                layers.Embedding(300, 8),
                layers.Dense(tokenizer.vocabulary_size),
            )
            self.attention = ka.MultiHeadAttention(2, name="cross")

        def call(self, source, source_padding_mask, target):
            mask = keras.ops.cast(source_padding_mask, "bool")
            x = self.embed(target)
            return self.head(x + self.attention(x, self.embed(source), value_mask=mask))

    (model := Masked())(*[tf.ones((2, 3), "int32")] * 3)
    generator = ka.Generator(sharp(model), tokenizer=tokenizer)
    texts, maps = generator(SENTENCES, 3, return_attention_scores=True)
    assert texts[1] == generator(SENTENCES[1], 3)
    assert maps["cross"][1].key_tokens[0] == "a"
    assert not maps["cross"][1, ..., len(tokenizer(SENTENCES[1])) :].any()


@pytest.mark.usefixtures("uncompiled")
def test_refusals(tokenizer):
    size, words = tokenizer.vocabulary_size, vectorizer(SENTENCES)
    model, translator = reciter(size, [4, 5]), transformer(size, 5)
    image = keras.Input((3, 8))
    x = ka.ScaledDotProductAttention()(embedding(size)(tokens := ids()), image)
    captioner = finished([image, tokens], x, size)

    def made(model=model, **arguments):
        return ka.Generator(model, **{"tokenizer": tokenizer, **arguments})

    for use, message in (
        (lambda: made(tokenizer=None, end_id=3)("a cat", 2), "has no tokenizer"),
        (lambda: made(tokenizer=None, end_id=3).stream(["a cat"], 2), "has no tokenizer"),
        (lambda: made(tokenizer=None, end_id=3, start_id=2), "`start_id` must come with"),
        (lambda: made(tokenizer=None, target_tokenizer=words), "`tokenizer` must be a"),
        (lambda: made(tokenizer=words, end_id=None), "needs `start_id`"),
        (lambda: made(tokenizer=words, start_id=None), "needs `end_id`"),
        (lambda: made(tokenizer=words, start_id=None, end_id="[end]"), "one token of the vocab"),
        (lambda: made(pad_id=None), "`pad_id` must be left out"),
        (lambda: made(start_id=0)("a", 2), "`start_id` must be an integer of at least 1"),
        (lambda: made(start_id=None)("", 2), "A prompt is empty"),
        (lambda: made(tokenizer=words, target_tokenizer=tokenizer)("a", 2), "has one input"),
        (lambda: made()(["a", None], 2), "nothing but strings"),
        (lambda: made()(np.array([["a"]]), 2), "nothing but strings"),
        (lambda: made().stream(SENTENCES, 2), "one string in a stream"),
        (lambda: made(translator, start_id=None)("a", 2), "begins a translation"),
        (lambda: made(translator)("a " * 6, 2), "at most 5 tokens"),
        (lambda: made(captioner)("a", 2), "must take only ids"),
    ):
        with pytest.raises(TypeError if "needs" in message else ValueError, match=message):
            use()

    generator = made()
    model.set_weights([np.full((size, size), np.nan)])
    with pytest.raises(FloatingPointError, match="NaN for 'a dog'"):
        generator("a dog", 2)


def test_a_trace_refuses_strings_and_maps(tokenizer):
    generator = ka.Generator(reciter(tokenizer.vocabulary_size, [4, 5]), tokenizer=tokenizer)
    traced = tf.function(generator.__call__, autograph=False)
    with pytest.raises(ValueError, match="give `Generator` ids"):
        traced(tf.constant(["a"]), 2)
    with pytest.raises(ValueError, match="`return_attention_scores` runs from Python"):
        traced(tf.constant([[4]]), 2, return_attention_scores=True)
