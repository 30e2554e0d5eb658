"""`Generator`: text from the model that was trained, with nothing written twice."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend import compiling
from keras_attention._backend.files import check_can_export, save_served, traced
from keras_attention._backend.modes import is_abstract, is_traced, require
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.layer import check_model
from keras_attention._base.seeds import next_seed, read_seed
from keras_attention._core.dropout import fold_in
from keras_attention._generation.for_devices import exporting_for_devices
from keras_attention._generation.language_model import LanguageModel, check_has_call
from keras_attention._generation.options import (
    INPUTS_OF_EXPORTS,
    ZERO_UNLESS_GIVEN,
    LeftOut,
    Options,
    checked_input,
    read_names,
)
from keras_attention._generation.prompt_cache import PromptCache
from keras_attention._generation.prompts import Prompts, warn_of_dropped_zeros
from keras_attention._generation.runner import Runner
from keras_attention._generation.searching import CallInputs
from keras_attention._generation.step.inputs import Inputs, as_arrays, is_declared
from keras_attention._generation.streaming import Stream
from keras_attention._search.common import Texts
from keras_attention._search.exporting import announce
from keras_attention._search.sampling import fresh_seed


class Generator:
    """Generates from a Keras model, with a cache that is derived from the model itself.

    The result is that of running the whole model again for every token, on that row alone. Only the
    time differs. A model that reads later positions is refused.

    Each argument is also an attribute, and a new value applies from the next call on. A call can
    also take any of the search options, from `end_id` on, for that call alone.

    Args:
        model: From its inputs, one of which holds the tokens so far, to (batch, length,
            vocabulary) logits or probabilities of each next token. Its weights may change later.
            A task or a backbone of keras-hub is taken as it is.
        target: The name or the index of the input that holds the tokens. By default it is the last
            that is no mask.
        output: The name or the index of the output that holds the logits; the first by default.
        pad_id: What prompts are padded with, on either side. None if nothing pads. If the model
            has a `padding_mask` input and you give it, that is used instead.
        end_id: The token that ends a text, several of them, or None.
        stop_sequences: Lists of ids. A text ends as soon as it has produced one of them.
        beam_size: Above 1, beam search.
        length_penalty: As in `beam_search`.
        temperature: Above 0, sampling.
        top_k: As in `sample_search`.
        top_p: As in `sample_search`.
        min_p: Samples only tokens that are at least this share as likely as the likeliest.
        repetition_penalty: Above 1, makes tokens of the prompt and of the text less likely.
        no_repeat_ngram_size: No run of this many tokens occurs twice, counting the prompt.
        min_new_tokens: No end token comes before this many others.
        suppress_ids: Tokens that never come.
        logits_fn: `logits_fn(logits, ids, lengths)` returns new logits, before any other rule.
            `ids` is the new text, of a fixed width and valid up to `lengths`. It is compiled, so
            write it with `keras.ops`. Scores ignore it.
        seed: Two generators of one seed give the same texts. Successive calls differ.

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
        end_id: Any = 2,
        *,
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

        self._derived_for: Any = None
        self._seeded_with: Any = None
        self._latest: Runner | None = None
        check_has_call(model)
        check_model(model)
        options = Options.of(self, {})
        self._seeds(options)
        if is_declared(model):
            self._runner(options)

    @compiling.without_autograph
    def __call__(
        self,
        inputs: Nest,
        max_new_tokens: Any,
        *,
        num_results: int | None = None,
        prompt_cache: PromptCache | None = None,
        return_token_scores: bool = False,
        **options: Any,
    ) -> Any:
        """Continues each row's prompt.

        Args:
            inputs: The model's, where the `target` holds the prompts: for a translator, a column of
                start tokens.
            max_new_tokens: The most tokens that a row gets.
            num_results: Returns this many beams, best first, or this many samples. They are along
                a new axis after the batch.
            prompt_cache: A `PromptCache`, which spares reading a conversation again.
            return_token_scores: Whether to return `(result, token_scores)`. Those have the shape
                of `ids`: each token's log-probability under the model, and 0 past the end.
            **options: Search options for this call alone, such as `temperature=0.7`. With a `seed`
                among them, the call always gives the same text.

        Returns:
            A `SearchResult`, `(ids, lengths, scores)`, of each row's best text without its prompt.
        """
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        chosen = Options.of(self, options, num_results)
        texts = self._generate(inputs, limit, chosen, "seed" in options, prompt_cache)
        if num_results is not None:
            batch = ops.shape(texts.ids)[0] // num_results
            texts = Texts(*(ops.reshape(x, (batch, num_results, *ops.shape(x)[1:])) for x in texts))
        return (texts.result, texts.token_scores) if return_token_scores else texts.result

    def stream(
        self,
        inputs: Nest,
        max_new_tokens: Any,
        prompt_cache: PromptCache | None = None,
        **options: Any,
    ) -> Iterator[Tensor]:
        """Yields each row's next token, (batch,), as soon as it is chosen.

        It takes the arguments of a call, and gives the same text. It ends when every row has
        ended. Until then, a row that has ended yields the first `end_id`, or else `pad_id`. You
        may leave it at any time.

        Examples:
            >>> ids = keras.Input((None,), dtype="int32")
            >>> model = keras.Model(ids, keras.layers.Embedding(9, 9)(ids))
            >>> [tuple(x.shape) for x in ka.Generator(model, None).stream([[1, 5], [1, 4]], 3)]
            [(2,), (2,), (2,)]
        """
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        chosen = Options.of(self, options)
        if chosen.beam_size > 1:
            rule = "be 1 in a stream, as beams change their earlier tokens"
            checks.refuse("beam_size", rule, chosen.beam_size)
        runner, given = self._read(inputs, limit, chosen, "seed" in options)
        check_prompt_cache("stream", prompt_cache, given)
        if not (len(given.prompts.lengths) and int(limit)):
            return iter(())
        stream = Stream(runner, *for_compiling(chosen, given), prompt_cache)
        stream.check_steady()
        return stream.ids()

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints how each layer is computed and, if it is recomputed at every step, why."""
        runner = self._runner(Options.of(self, {}))
        lines = [*runner.limits.describe(), *runner.compiler.remarks]
        if runner.reruns:
            lines.append(f"Calls that failed their check, and ran without a cache: {runner.reruns}")
        print_fn("\n".join(lines))

    def export(
        self, path: str | os.PathLike[str], max_new_tokens: int, options: Iterable[str] = ()
    ) -> None:
        """Saves a SavedModel that needs TensorFlow alone, and takes any batch and lengths.

        Its `serving_default` takes the model's inputs by name, and returns `ids`, `lengths` and
        `scores`.

        Args:
            path: The folder to write.
            max_new_tokens: The most tokens that a row gets.
            options: The names of numeric options, such as `("temperature", "seed")`, which become
                further scalar inputs. `"max_new_tokens"` takes a number up to the one given here.
        """
        check_can_export()
        most, own = checks.integer("max_new_tokens", max_new_tokens), Options.of(self, {})
        model = self._runner(own).model
        names = read_names(options, own, model.inputs.names)
        growing = (model.target, *model.masks)
        signature = [
            keras.KerasTensor(
                (None, None) if i in growing else (None, *x.shape[1:]), x.dtype, name=x.name
            )
            for i, x in enumerate(model.specs)
        ]
        signature += [keras.KerasTensor((), INPUTS_OF_EXPORTS[x].dtype, name=x) for x in names]

        def serve(*given: Tensor) -> dict[str, Tensor]:
            inputs = keras.tree.pack_sequence_as(model.inputs.structure, given[: len(model.specs)])
            numbers = dict(zip(names, given[len(model.specs) :], strict=True))
            numbers = {name: checked_input(name, x) for name, x in numbers.items()}
            limit = numbers.pop("max_new_tokens", most)
            if "max_new_tokens" in names:
                limit = require(limit <= most, f"`max_new_tokens` must be at most {most}.", limit)
            texts = self._generate(inputs, limit, own._replace(**numbers), "seed" in names, None)
            return texts.result._asdict()

        seeds = self._seeds(own._replace(temperature=1.0) if "temperature" in names else own)
        with exporting_for_devices(has_a_loop=True):
            save_served(path, {"serving_default": traced(serve, signature)}, [self.model], [seeds])

    def _generate(
        self, inputs: Nest, limit: Any, options: Options, has_own_seed: bool, prompt_cache: Any
    ) -> Texts:
        runner, given = self._read(inputs, limit, options, has_own_seed)
        if prompt_cache is not None:
            check_prompt_cache("prompt_cache", prompt_cache, given)
        if is_abstract(given):
            return runner.in_a_trace(options, given)
        if not (rows := len(given.prompts.lengths) * options.num_results) or not int(limit):
            return Texts.empty((rows,), int(limit), 0)
        options, given = for_compiling(options, given)
        if (
            prompt_cache is not None
            and (stream := Stream(runner, options, given, prompt_cache)).is_steady
        ):
            return stream.texts()
        return runner.from_python(options, given)

    def _read(
        self, inputs: Nest, limit: Any, options: Options, has_own_seed: bool
    ) -> tuple[Runner, CallInputs]:
        runner = self._runner(options, as_arrays(inputs))
        model, vocabulary = runner.model, runner.vocabulary
        others, tokens, mask = model.read(inputs)
        prompts = Prompts.read(tokens, mask, options.pad_id, vocabulary.inputs, vocabulary.filler)
        if (
            mask is None
            and isinstance(self.pad_id, LeftOut)
            and not runner.limits.findings.masks_zero
        ):
            warn_of_dropped_zeros(tokens)
        for x, i in zip(others, model.others, strict=True):
            if size := (model.id_counts or {}).get(i):
                prompts = prompts.requiring_ids(x, model.specs[i].name, size)
        seed = self._seed_of_call(options, has_own_seed)
        return runner, CallInputs(others, prompts, limit, limit, seed, {})

    def _seed_of_call(self, options: Options, is_own: bool) -> Tensor:
        """A call's own seed gives what a new generator's first call would give."""
        seeds = None if is_own else self._seeds(options)
        announce(options.ends, options.beam_size, seeds)
        if not options.may_sample:
            return ops.zeros((), "int32")
        if is_own:
            return fresh_seed() if options.seed is None else fold_in(read_seed(options.seed), 0)
        if options.seed is None and is_traced():  # or each load of a saved graph would start alike
            return fold_in(next_seed(seeds), fresh_seed())
        return next_seed(seeds)

    def _seeds(self, options: Options) -> Any:
        """The `SeedGenerator`, or None unless it samples. A new `seed` starts it again."""
        if not options.may_sample:
            return None
        if self._seeded_with != [self.seed]:
            with compiling.right_now():
                self._seed_generator = keras.random.SeedGenerator(self.seed)
            self._seeded_with = [self.seed]
        return self._seed_generator

    def _runner(self, options: Options, example: Nest = None) -> Runner:
        """Made again if the model has changed, or its variables have, as by LoRA."""
        runner = self._latest
        inputs = runner.model.inputs if runner and runner.model.layer is self.model else None
        if inputs is None or not inputs.can_take(example):
            check_has_call(self.model)
            check_model(self.model)
            inputs = Inputs.of(self.model, example)
        subject = (inputs, self.target, self.output, options.pad_id, *map(id, self.model.variables))
        if runner is None or subject != self._derived_for:
            runner = Runner(LanguageModel(inputs, self.target, self.output), options.pad_id)
            self._latest, self._derived_for = runner, subject
        runner.check(options)
        return runner


def for_compiling(options: Options, given: CallInputs) -> tuple[Options, CallInputs]:
    """Numbers become tensors, so that new values compile nothing."""
    fixed, numbers = options.split()
    limit = ops.convert_to_tensor(int(given.limit), "int32")
    return fixed, given._replace(limit=limit, budget=limit, numbers=numbers)


def check_prompt_cache(user: str, prompt_cache: Any, given: CallInputs) -> None:
    if not isinstance(prompt_cache, PromptCache | None):
        checks.refuse("prompt_cache", "be a `PromptCache`", type(prompt_cache))
    if is_abstract(given):
        raise ValueError(
            f"`{user}` runs from Python, and compiles its own steps. Use it outside `tf.function` "
            "and `jax.jit`. Inside them, make a plain call, or use a `Stepper`."
        )
