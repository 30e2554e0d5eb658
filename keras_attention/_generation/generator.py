"""`Generator`: text from the model that was trained, with nothing written twice."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend import compiling
from keras_attention._backend.files import save_served
from keras_attention._backend.modes import is_abstract, is_traced, on_tensorflow
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.layer import check_model
from keras_attention._base.seeds import next_seed
from keras_attention._core.dropout import fold_in
from keras_attention._generation.options import ZERO_UNLESS_GIVEN, LeftOut, Options
from keras_attention._generation.passes import CallInputs, Passes
from keras_attention._generation.prompts import Prompts, warn_of_dropped_zeros
from keras_attention._generation.runner import Runner
from keras_attention._generation.step.limits import Limits
from keras_attention._generation.step.model import Model, as_arrays
from keras_attention._generation.step.trial import Findings, derive
from keras_attention._search.common import SearchResult, check_ids
from keras_attention._search.exporting import announce, exporting
from keras_attention._search.sampling import fresh_seed


class Generator:
    """Generates from a Keras model, with a cache that is derived from the model itself.

    The result is that of running the whole model again for every token, on that row alone. Only the
    time differs. A model that reads later positions is refused.

    Each argument is also an attribute, and a new value applies from the next call on.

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
    ) -> None:
        self.model, self.target, self.pad_id, self.seed = model, target, pad_id, seed
        self.end_id, self.suppress_ids = (
            tuple(x) if isinstance(x, Iterator) else x for x in (end_id, suppress_ids)
        )
        self.beam_size, self.length_penalty = beam_size, length_penalty
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.repetition_penalty, self.min_new_tokens = repetition_penalty, min_new_tokens
        self.no_repeat_ngram_size = no_repeat_ngram_size
        self._derived_for: Any = None
        self._seeded_with: Any = None
        self._latest: Runner | None = None
        check_model(model)
        self._seeds(Options.of(self))
        if getattr(model, "inputs", None):
            self._runner()

    @compiling.without_autograph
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
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        runner = self._runner(as_arrays(inputs))
        passes, model, options = runner.passes, runner.passes.model, runner.passes.options
        others = model.read(inputs)
        given = others.pop(model.target)
        prompts = Prompts.read(given, options.pad_id, passes.vocabulary, passes.filler)
        if isinstance(self.pad_id, LeftOut) and not passes.findings.masks_zero:
            warn_of_dropped_zeros(given)
        for x, spec, size in zip(others, model.other_specs, passes.findings.other_ids, strict=True):
            prompts = prompts if size is None else prompts.requiring_ids(x, spec.name, size)

        seeds = self._seeds(options)
        announce(options.ends, options.beams.size, seeds)
        seed = ops.zeros((), "int32") if seeds is None else next_seed(seeds)
        if seeds is not None and options.seed is None and is_traced():
            seed = fold_in(seed, fresh_seed())  # or each load of a saved graph would start alike
        call = CallInputs(others, prompts, limit, limit, seed)
        return runner.in_a_trace(call) if is_abstract(call) else runner.from_python(call)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints how each layer is computed and, if it is recomputed at every step, why."""
        runner = self._runner()
        rows = runner.passes.findings.plan.describe()
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {how}" for name, how in rows]
        lines += filter(
            None, [*runner.passes.findings.remarks, runner.limits.error, *runner.remarks]
        )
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
            keras.KerasTensor(
                (None, None) if i == model.target else (None, *x.shape[1:]), x.dtype, name=x.name
            )
            for i, x in enumerate(model.specs)
        ]

        def serve(*inputs: Tensor) -> dict[str, Tensor]:
            return self(keras.tree.pack_sequence_as(model.structure, inputs), limit)._asdict()

        with exporting(takes_strings=False):
            save_served(path, serve, signature, [self.model], [self._seeds(Options.of(self))])

    def _seeds(self, options: Options) -> Any:
        """The `SeedGenerator`, or None unless it samples. A new `seed` starts it again."""
        if not options.sampling.temperature:
            return None
        if self._seeded_with != [options.seed]:
            with compiling.right_now():
                self._seed_generator = keras.random.SeedGenerator(options.seed)
            self._seeded_with = [options.seed]
        return self._seed_generator

    def _runner(self, example: Nest = None) -> Runner:
        """Made again if an attribute has changed, or the model's variables have, as by LoRA."""
        options, latest = Options.of(self), self._latest
        subject = (id(self.model), self.target, options.pad_id, *map(id, self.model.variables))
        if latest is not None and subject == self._derived_for:
            if options == latest.passes.options:
                return latest
            limits = latest.limits
        else:
            check_model(self.model)
            is_same = latest is not None and subject[:2] == self._derived_for[:2]
            model = (
                latest.passes.model
                if latest and is_same
                else Model.of(self.model, self.target, example)
            )
            limits = Limits(model, derive(model, options.pad_id))
        check_options(options, limits.findings)
        self._latest = Runner(Passes(limits.model, limits.findings, options), limits)
        self._derived_for = subject
        return self._latest


def check_options(options: Options, findings: Findings) -> None:
    check_ids("end_id", options.ends, findings.output_ids)
    check_ids("suppress_ids", options.rules.suppress_ids, findings.output_ids)
    lacks_logits = findings.gives_probabilities or findings.gives_log_probabilities
    # Beam search penalizes log-probabilities in any case.
    if lacks_logits and options.rules.repetition_penalty != 1 and options.beams.size == 1:
        warnings.warn(
            "The model ends in a softmax, so `repetition_penalty` applies to log-probabilities. "
            "That gives another text than it does on logits. To penalize the logits, give "
            "`Generator` a model that ends before the softmax.",
            stacklevel=4,
        )
