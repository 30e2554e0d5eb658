"""`Generator`: text from the model that was trained, with nothing written twice."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend import compiling
from keras_attention._backend.files import check_can_export, save_served
from keras_attention._backend.modes import is_abstract, is_traced
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.layer import check_model, is_declared
from keras_attention._core.dropout import fold_in
from keras_attention._generation.engine import Engine
from keras_attention._generation.export import Export
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.maps import maps_of
from keras_attention._generation.options import NO_SEED, ZERO_UNLESS_GIVEN, LeftOut, Options
from keras_attention._generation.prompt_cache import PromptCache
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs
from keras_attention._generation.streaming import Stream
from keras_attention._generation.text import NO_TOKENIZER, TextModel, Tokenizers, strings_in
from keras_attention._search.common import SearchResult, Texts
from keras_attention._search.exporting import tell_export
from keras_attention._search.sampling import sampling_seed
from keras_attention._stepping.ids import as_integers
from keras_attention._stepping.inputs import Inputs, as_arrays, check_has_call

# Threads must not each make an engine, or a seed generator that starts the series again.
LOCK = threading.RLock()


class Generator:
    """Generates text from the Keras model that you trained, with a cache that it derives itself.

    Each row gets the text that you would get by running the whole model again for every token, on
    that row alone. A model in which an output depends on later tokens is refused.

    With a `tokenizer`, the generator also takes strings, and then returns strings. For a model with
    two inputs of tokens, a string is the source to translate. For a model with one, it is a prompt,
    and prompt + result reads right, with any space between them.

    Each argument is also an attribute, and a new value applies from the next call on. You can also
    pass `end_id`, and any argument after it, to a single call.

    Args:
        model: A model that takes the tokens so far, and perhaps other inputs. It must return the
            logits or probabilities of each next token, (batch, length, vocabulary). A task or a
            backbone of keras-hub works too. The weights may change between calls.
        tokenizer: The `ka.text.Tokenizer` or `keras.layers.TextVectorization` that the model was
            trained with. `start_id`, `end_id` and `suppress_ids` may then be words.
        target_tokenizer: A translator's tokenizer for its output, if that has its own vocabulary.
        start_id: The token that is put before a prompt, or that begins a translation, when you pass
            strings. None puts nothing there. The default is that of a `Tokenizer`. With a
            `TextVectorization`, you must give it.
        target: The name or the index of the input that holds the tokens. The default is the last
            input that is not a mask.
        output: The name or the index of the output that holds the logits. The default is the first.
        pad_id: The id that pads prompts, on the left or the right. Use None if there is no padding.
            If you give the model a `padding_mask` input, that mask is used instead. You can leave
            it out if there is a tokenizer, if the model masks id 0, or if the prompts are one
            column of start tokens.
        end_id: The token that ends a text, a list of such tokens, or None. You must give it, unless
            a `Tokenizer` does.
        stop_sequences: Lists of ids. A text ends as soon as it has produced one of these lists,
            unless it is still shorter than `min_new_tokens`.
        beam_size: A value above 1 turns on beam search, with this many beams.
        length_penalty: In beam search, a higher value favours longer texts. See `beam_search`.
        temperature: A value above 0 turns on sampling. The logits are divided by it.
        top_k: Sampling draws only from this many of the likeliest tokens.
        top_p: Sampling draws only from the likeliest tokens whose probabilities add up to this.
        min_p: Sampling draws only tokens whose probability is at least this share of the highest.
        repetition_penalty: A value above 1 makes a token less likely once it has occurred, in the
            prompt or in the new text.
        no_repeat_ngram_size: No run of this many tokens may occur twice, counting the prompt.
        min_new_tokens: A text cannot end before it has this many new tokens.
        suppress_ids: Tokens that are never generated.
        logits_fn: A rule of your own. `logits_fn(logits, ids, lengths)` returns changed logits, and
            runs before the other rules. `ids` is the new text so far, which is valid up to
            `lengths`. The function is compiled, so write it with `keras.ops`. It does not change
            the returned scores.
        seed: Two generators with the same seed sample the same series of texts. Each call still
            gives a new text.

    Examples:
        >>> ids = keras.Input((None,), dtype="int32")
        >>> x = keras.layers.Embedding(9, 8, mask_zero=True)(ids)
        >>> x = ka.MultiHeadAttention(2, 4, name="self")(x, x, use_causal_mask=True)
        >>> generator = ka.Generator(keras.Model(ids, keras.layers.Dense(9)(x)), end_id=None)
        >>> generator([[1, 5, 3], [1, 4, 0]], max_new_tokens=7).lengths.numpy().tolist()
        [7, 7]
    """

    def __init__(
        self,
        model: Any,
        end_id: Any = ...,
        *,
        tokenizer: Any = None,
        target_tokenizer: Any = None,
        start_id: Any = ...,
        target: str | int | None = None,
        pad_id: int | None = ZERO_UNLESS_GIVEN,
        beam_size: int = 1,
        length_penalty: float = 0.6,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        no_repeat_ngram_size: int | None = None,
        min_new_tokens: int = 0,
        suppress_ids: Any = (),
        seed: int | None = None,
        output: str | int | None = None,
        min_p: float | None = None,
        stop_sequences: Iterable[Iterable[int]] = (),
        logits_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.model, self.target, self.pad_id, self.seed = model, target, pad_id, seed
        self.end_id, self.suppress_ids, self.stop_sequences = (
            tuple(x) if isinstance(x, Iterator) else x
            for x in (end_id, suppress_ids, stop_sequences)
        )
        self.beam_size, self.length_penalty = beam_size, length_penalty
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.repetition_penalty, self.min_new_tokens = repetition_penalty, min_new_tokens
        self.no_repeat_ngram_size = no_repeat_ngram_size
        self.output, self.logits_fn = output, logits_fn
        self.tokenizer, self.target_tokenizer, self.start_id = tokenizer, target_tokenizer, start_id

        self._known_tokenizers: Tokenizers | None = None
        self._derived_for: Any = None
        self._seeded_with: Any = None
        self._latest: Engine | None = None
        check_has_call(model)
        check_model(model)
        if tokenizers := self._tokenizers():
            self.start_id = tokenizers.ids_for("start_id", start_id)
            self.end_id = tokenizers.ids_for("end_id", self.end_id)
        elif start_id is not ...:
            checks.refuse("start_id", "come with a `tokenizer`. Ids are used as given", start_id)
        options = self._options({})
        self._seeds(options)
        if is_declared(model):
            self._engine(options)

    @compiling.without_autograph
    def __call__(
        self,
        inputs: Nest,
        max_new_tokens: Any,
        *,
        num_results: int | None = None,
        prompt_cache: PromptCache | None = None,
        return_token_scores: bool = False,
        return_attention_scores: bool = False,
        **options: Any,
    ) -> Any:
        """Continues the prompt in each row.

        Args:
            inputs: The model's inputs, with the prompts in the `target` input. For a translator,
                the prompts are a column of start tokens. With a `tokenizer`, you can pass a string
                or a list of strings instead.
            max_new_tokens: The largest number of tokens to generate for a row.
            num_results: Returns this many texts for each row, on a new axis after the batch axis.
                They are the best beams in order, or independent samples.
            prompt_cache: A `PromptCache`, so that a conversation is not computed again each turn.
            return_token_scores: Whether to return the pair `(result, token_scores)`. The token
                scores have the shape of `ids`. Each is a token's log-probability under the model,
                or 0 after the end of the text.
            return_attention_scores: Whether to return the pair `(result, maps)`, or to add the maps
                after the token scores. They are the `attention_maps` of the texts that were chosen,
                with one example for each text. The maps of strings carry their tokens: a row has
                the token that was written there, and a decoder's key the token that was read.
            **options: Search options for this call alone, such as `temperature=0.7`. If you pass a
                `seed` here, the call always gives the same text.

        Returns:
            A `SearchResult`, `(ids, lengths, scores)`, with each row's new text. A string gives a
                string instead, and a list of strings gives a list.
        """
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        chosen, text = self._options(options, num_results), None
        if (strings := strings_in(inputs)) is not None:
            inputs = (text := self._text_model(chosen)).encode(strings)
        engine, given = self._read(inputs, limit, chosen, "seed" in options)
        if return_attention_scores:
            check_from_python("return_attention_scores", given)
        texts = nested = generate(engine, chosen, given, prompt_cache)

        results = () if num_results is None else (num_results,)
        if results:
            leading = ops.shape(texts.ids)[0] // num_results, num_results
            nested = Texts(*(ops.reshape(x, (*leading, *ops.shape(x)[1:])) for x in texts))
        found: list[Any] = [nested.result]
        if text and strings is not None:
            written = text.decode(texts, strings, chosen.ends)
            found = [np.reshape(written, strings.shape + results).tolist()]
        if return_token_scores:
            found.append(nested.token_scores)
        if return_attention_scores:
            found.append(maps_of(engine.model, chosen, given, texts, text))
        return tuple(found) if len(found) > 1 else found[0]

    def stream(
        self,
        inputs: Nest,
        max_new_tokens: Any,
        prompt_cache: PromptCache | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Generates the same text as a call, but yields each token as soon as it is chosen.

        You may stop reading the stream at any time. Beam search cannot be streamed.

        Args:
            inputs: The model's inputs, with the prompts in the `target` input. With a `tokenizer`,
                you can pass one string instead.
            max_new_tokens: The largest number of tokens to generate for a row.
            prompt_cache: A `PromptCache`, so that a conversation is not computed again each turn.
            **options: Search options for this stream alone, such as `temperature=0.7`.

        Returns:
            An iterator over the next token of every row, (batch,). It stops when all rows have
                ended. A row that ends early yields the first `end_id`, or `pad_id` if that is None.
                A string gives pieces of text instead, in whole characters.

        Examples:
            >>> ids = keras.Input((None,), dtype="int32")
            >>> model = keras.Model(ids, keras.layers.Embedding(9, 9)(ids))
            >>> generator = ka.Generator(model, end_id=None, pad_id=None)
            >>> [tuple(x.shape) for x in generator.stream([[1, 5], [1, 4]], 3)]
            [(2,), (2,), (2,)]
        """
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        chosen = self._options(options)
        if chosen.beam_size > 1:
            rule = "be 1 in a stream, as beams change their earlier tokens"
            checks.refuse("beam_size", rule, chosen.beam_size)
        if (string := strings_in(inputs)) is not None:
            text = self._text_model(chosen)
            if string.ndim:
                checks.refuse("inputs", "be one string in a stream, and not a list", inputs)
            ids = self.stream(text.encode(string), limit, prompt_cache, **options)
            return text.stream(ids, string.item(), chosen.ends)
        engine, given = self._read(inputs, limit, chosen, "seed" in options)
        check_prompt_cache("stream", prompt_cache, given)
        if not (len(given.prompts.lengths) and int(limit)):
            return iter(())
        stream = Stream(engine, *for_compiling(chosen, given), prompt_cache)
        stream.check_steady()
        return stream.ids()

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints how each layer is computed and, if it is recomputed at every step, why.

        Args:
            print_fn: The function that is given the text.
        """
        engine = self._engine(self._options({}))
        lines = [*engine.planner.describe(), *engine.compiler.remarks]
        if engine.reruns:
            lines.append(f"Calls that had to run without a cache: {engine.reruns}")
        print_fn("\n".join(lines))

    def export(
        self, path: str | os.PathLike[str], max_new_tokens: int, options: Iterable[str] = ()
    ) -> None:
        """Saves the model and the search as a SavedModel, which needs only TensorFlow to run.

        Its `serving_default` signature takes the model's inputs by name, with any batch size and
        lengths. It returns `ids`, `lengths` and `scores`.

        With a `tokenizer`, it takes `text`, a batch of strings, and returns `text` and `score`, as
        that of `ka.text.export_generator` does. If that is a `Tokenizer`, you must `import
        tensorflow_text` before you load the SavedModel.

        Args:
            path: The folder to write.
            max_new_tokens: The largest number of tokens to generate for a row.
            options: The names of numeric options that callers can set, such as `("temperature",
                "seed")`. Each becomes an input, whose default is the generator's own value. With
                `"max_new_tokens"`, callers can ask for fewer tokens than the limit given here.
        """
        check_can_export()
        most, own = checks.integer("max_new_tokens", max_new_tokens), self._options({})
        export = Export(self._engine(own), own, most, options)
        seeds = self._seeds(own._replace(temperature=1.0) if "temperature" in export.names else own)

        def search(inputs: Nest, limit: Any, chosen: Options) -> SearchResult:
            engine, given = self._read(inputs, limit, chosen, False)
            return generate(engine, chosen, given, None).result

        if self.tokenizer is None:
            signature, layers = export.of_ids(search), []
        else:
            text = self._text_model(own)
            signature = export.of_strings(search, text)
            layers = [text.reader.layer, text.writer.layer]
        save_served(path, {"serving_default": signature}, [self.model, *layers], [seeds])

    def _options(self, changes: dict[str, Any], num_results: int | None = None) -> Options:
        if tokenizers := self._tokenizers():
            given = {x: changes.get(x, getattr(self, x)) for x in ("end_id", "suppress_ids")}
            changes = changes | {name: tokenizers.ids_for(name, x) for name, x in given.items()}
        elif self.end_id is ...:
            raise TypeError(
                "`Generator` needs `end_id`, the token that ends a text, or None if there is none. "
                "It can also take that from a `tokenizer`."
            )
        return Options.of(self, changes, num_results)

    def _tokenizers(self) -> Tokenizers | None:
        layers, known = (self.tokenizer, self.target_tokenizer), self._known_tokenizers
        if layers == (None, None):
            return None
        if self.pad_id != 0:
            checks.refuse("pad_id", "be left out, as a tokenizer pads with 0", self.pad_id)
        if known is None or known.layers != layers:
            self._known_tokenizers = Tokenizers(*layers)
        return self._known_tokenizers

    def _text_model(self, options: Options) -> TextModel:
        if (tokenizers := self._tokenizers()) is None:
            raise ValueError(NO_TOKENIZER)
        with LOCK:
            return TextModel(self._engine(options).model, tokenizers, self.start_id)

    def _read(
        self, inputs: Nest, limit: Any, options: Options, has_own_seed: bool
    ) -> tuple[Engine, CallInputs]:
        with LOCK:
            engine = self._engine(options, as_arrays(inputs))
        model, vocabulary = engine.model, engine.vocabulary
        others, tokens, mask, counters = model.read(inputs)
        says_what_pads = mask is not None or model.masks_zero or self.tokenizer is not None
        if isinstance(self.pad_id, LeftOut) and not says_what_pads and tokens.shape[1] != 1:
            raise ValueError(
                "`Generator` needs a `pad_id`: the model does not mask id 0 and was given no "
                "padding mask, so 0 may be a token. Give `pad_id=0` if 0 pads the prompts, "
                "another id if that does, or `pad_id=None` if they have no padding."
            )
        tokens, conditions = as_integers(model.specs[model.target].name, tokens)
        prompts = Prompts.read(
            tokens, mask, counters, options.pad_id, vocabulary.inputs, vocabulary.filler
        )
        checked = [model.checked(i, x) for i, x in zip(model.others, others, strict=True)]
        others = [x for x, _ in checked]
        for condition in conditions + [condition for _, own in checked for condition in own]:
            prompts = prompts.requiring(*condition)
        with LOCK:
            seed = self._seed_of_call(options, has_own_seed)
        return engine, CallInputs(others, prompts, limit, limit, seed, {})

    def _seed_of_call(self, options: Options, is_own: bool) -> Tensor:
        """A call's own seed gives what a new generator's first call would give."""
        seeds = None if is_own else self._seeds(options)
        tell_export(options.ends, options.beam_size, seeds)
        if not options.may_sample:
            return ops.zeros((), "int32")
        if is_own:
            return fold_in(sampling_seed(options.seed), 0)
        seed = sampling_seed(seeds)
        if self.seed is None and is_traced():  # or each load of a saved graph would start alike
            seed = fold_in(seed, sampling_seed(None))
        if ops.is_tensor(options.seed):  # an export's input
            return ops.where(options.seed == NO_SEED, seed, fold_in(options.seed, 0))
        return seed

    def _seeds(self, options: Options) -> Any:
        """The `SeedGenerator`, or None unless it samples. A new `seed` starts it again."""
        if not options.may_sample:
            return None
        if self._seeded_with != [self.seed]:
            with compiling.right_now():
                self._seed_generator = keras.random.SeedGenerator(self.seed)
            self._seeded_with = [self.seed]
        return self._seed_generator

    def _engine(self, options: Options, example: Nest = None) -> Engine:
        """Made again if the model has changed, or its variables have, as by LoRA."""
        engine = self._latest
        inputs = engine.model.inputs if engine and engine.model.layer is self.model else None
        if inputs is None or not inputs.can_take(example):
            check_has_call(self.model)
            check_model(self.model)
            inputs = Inputs.of(self.model, example)
        subject = (inputs, self.target, self.output, options.pad_id, *map(id, self.model.variables))
        if engine is None or subject != self._derived_for:
            engine = Engine(LanguageModel(inputs, self.target, self.output), options.pad_id)
            self._latest, self._derived_for = engine, subject
        engine.check(options)
        return engine


def generate(engine: Engine, options: Options, given: CallInputs, prompt_cache: Any) -> Texts:
    if prompt_cache is not None:
        check_prompt_cache("prompt_cache", prompt_cache, given)
    if is_abstract(given):
        return engine.in_a_trace(options, given)
    rows, limit = len(given.prompts.lengths) * options.num_results, int(given.limit)
    if not (rows and limit):
        return Texts.empty((rows,), limit, 0)
    options, given = for_compiling(options, given)
    if (
        prompt_cache is not None
        and (stream := Stream(engine, options, given, prompt_cache)).is_steady
    ):
        return stream.texts()
    return engine.from_python(options, given)


def for_compiling(options: Options, given: CallInputs) -> tuple[Options, CallInputs]:
    """Numbers become tensors, so that new values compile nothing."""
    fixed, numbers = options.split()
    limit = ops.convert_to_tensor(int(given.limit), "int32")
    return fixed, given._replace(limit=limit, budget=limit, numbers=numbers)


def check_prompt_cache(user: str, prompt_cache: Any, given: CallInputs) -> None:
    if not isinstance(prompt_cache, PromptCache | None):
        checks.refuse("prompt_cache", "be a `PromptCache`", type(prompt_cache))
    check_from_python(user, given)


def check_from_python(user: str, given: CallInputs) -> None:
    if is_abstract(given):
        raise ValueError(
            f"`{user}` runs from Python. Use it outside `tf.function` and `jax.jit`. "
            "Inside them, make a plain call, or use a `Stepper`."
        )
