"""`Generator`: text from the model that was trained, with nothing written twice."""

import os
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention._core import checks
from keras_attention._core.tensorflow_ops import is_abstract, on_tensorflow, tf
from keras_attention._core.tensors import Nest, Tensor
from keras_attention._decoding import compiled
from keras_attention._decoding.beam import Width
from keras_attention._decoding.common import Goal, SearchResult, check_ids, read_ids
from keras_attention._decoding.derived.model import Model, as_arrays
from keras_attention._decoding.derived.trial import derive
from keras_attention._decoding.passes import Job, Passes
from keras_attention._decoding.prompts import Prompts
from keras_attention._decoding.rules import TextRules
from keras_attention._decoding.runner import Runner
from keras_attention._decoding.sampling import Sampling
from keras_attention._files import save_served
from keras_attention._layers.layer import check_model
from keras_attention._layers.seeds import next_seed


class Generator:
    """Generates from a Keras model, with a cache that is derived from the model itself.

    The result is that of running the whole model again for every token, on that row alone. Only the
    time differs. A model that reads later positions is refused.

    Args:
        model: From its inputs, one of which holds the tokens so far, to (batch, length,
            vocabulary) logits or probabilities of each next token. Its weights may change later.
        end_id: The token that ends a text, several of them, or None.
        target: The name or the index of the input that holds the tokens; the last by default.
        pad_id: What prompts are padded with, on either side. None if nothing pads.
        beam_size: Above 1, beam search.
        length_penalty: As in `beam_search`.
        temperature: Above 0, sampling.
        top_k: As in `sample_search`.
        top_p: As in `sample_search`.
        repetition_penalty: Above 1, makes tokens of the prompt and of the text less likely.
        no_repeat_ngram_size: No run of this many tokens occurs twice, counting the prompt.
        min_new_tokens: No end token comes before this many others.
        suppress_ids: Tokens that never come.
        seed: Two generators of one seed give the same texts. Successive calls differ.

    Examples:
        >>> ids = keras.Input((None,), dtype="int32")
        >>> x = keras.layers.Embedding(9, 8)(ids)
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
        pad_id: int | None = 0,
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
    ) -> None:
        check_model(model)
        self.model, self._target, self._ends = model, target, read_ids("end_id", end_id)
        self._pad_id = None if pad_id is None else checks.integer("pad_id", pad_id, -(2**31))
        self._width = Width.read(beam_size, length_penalty)
        self._sampling = Sampling.read(temperature, top_k, top_p)
        self._rules = TextRules.read(
            repetition_penalty, no_repeat_ngram_size, min_new_tokens, suppress_ids
        )
        if temperature and beam_size > 1:
            checks.refuse("beam_size", "be 1, as a `temperature` above 0 samples", beam_size)
        seed = None if seed is None else checks.integer("seed", seed, minimum=0)
        self._seeds, self._runners = None, dict[Any, Runner]()
        with compiled.right_now():
            if temperature:
                self._seeds = keras.random.SeedGenerator(seed)
        if getattr(model, "inputs", None):
            self._runner()

    @compiled.without_autograph
    def __call__(self, inputs: Nest, max_new_tokens: Any) -> SearchResult:
        """Continues each row's prompt.

        Args:
            inputs: The model's, where the `target` holds the prompts: for a translator, a column of
                start tokens.
            max_new_tokens: The most tokens that a row gets.

        Returns:
            `(ids, lengths, scores)` of each row's best text, without its prompt, as from
            `greedy_search` or `beam_search`.
        """
        goal = Goal.read(self._ends, max_new_tokens)
        goal.announce(self._width.beams, self._seeds)
        runner = self._runner(as_arrays(inputs))
        passes, model = runner.passes, runner.passes.model
        others = model.read(inputs)
        prompt = others.pop(model.target)
        prompts = Prompts.read(prompt, self._pad_id, passes.vocabulary, passes.filler)
        seed = ops.zeros((), "int32") if self._seeds is None else next_seed(self._seeds)
        job = Job(others, prompts, goal.limit, seed)
        return runner.in_a_trace(job) if is_abstract(job) else runner.from_python(job)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints how each layer is computed: once, at each step, from a cache, or all again."""
        runner = self._runner()
        rows = runner.passes.findings.plan.describe()
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {how}" for name, how in rows]
        if runner.reruns:
            lines.append(f"Calls that failed their check, and ran without a cache: {runner.reruns}")
        print_fn("\n".join(lines))

    def export(self, path: str | os.PathLike[str], max_new_tokens: int) -> None:
        """Saves a SavedModel that needs TensorFlow alone, and takes any batch and lengths.

        Its `serving_default` takes the model's inputs by name, and returns `ids`, `lengths` and
        `scores`.
        """
        if not on_tensorflow():
            raise ValueError("`export` needs the TensorFlow backend. Load the `.keras` file there.")
        limit, model = checks.integer("max_new_tokens", max_new_tokens), self._runner().passes.model
        signature = [
            tf.TensorSpec(
                (None, None) if i == model.target else (None, *x.shape[1:]), x.dtype, x.name
            )
            for i, x in enumerate(model.specs)
        ]

        def serve(*inputs: Tensor) -> dict[str, Tensor]:
            return self(dict(zip(model.names, inputs, strict=True)), limit)._asdict()

        save_served(path, serve, signature, [self.model], [self._seeds])

    def _runner(self, example: Nest = None) -> Runner:
        """Derived again if the model has got other variables, as from LoRA or `quantize`."""
        key = tuple(map(id, self.model.variables))
        if key not in self._runners:
            earlier = [runner.passes.model for runner in self._runners.values()]
            model = earlier[0] if earlier else Model.of(self.model, self._target, example)
            with compiled.right_now():
                findings = derive(model, self._pad_id)
            check_ids("end_id", self._ends, findings.output_ids)
            check_ids("suppress_ids", self._rules.suppress_ids, findings.output_ids)
            options = self._ends, self._pad_id, self._width, self._rules, self._sampling
            self._runners = {key: Runner(Passes(model, findings, *options))}
        return self._runners[key]
