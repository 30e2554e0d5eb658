"""A model as a function of the inputs that grow, and of its other inputs.

Trials know only tokens. For an input of numbers, each token stands for one random vector.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import StatelessScope, ops, quantizers, tree

from keras_attention._arguments import checks
from keras_attention._backend import compiling
from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.devices import device_rounding
from keras_attention._backend.keras_private import all_layers, set_keras_mask
from keras_attention._backend.portable import places
from keras_attention._backend.tensors import Nest, Tensor, is_floating
from keras_attention._hooks.patching import intercepting
from keras_attention._stepping import sites
from keras_attention._stepping.ids import Condition, as_integers
from keras_attention._stepping.inputs import Inputs, built_shapes
from keras_attention._stepping.roles import values

# How far two ways to compute one thing may differ, relative to its size.
FLOAT32_ROUNDING = 2e-4
COARSE_ROUNDING = {"float16": 2e-2, "bfloat16": 6e-2, "quantized": 2e-2}
VECTORS = 64  # that an input of numbers takes in a trial
SMALL_SIZE = 5  # of an axis whose size the model leaves open
# A trial takes one of these lengths, so that the positions' axis is known by its size. The last
# ones are for a model with a short table of positions.
PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 7, 3)


class SequenceModel:
    """The `targets` grow. In a trial, the token 0 is padding: zeros, which any mask hides."""

    def __init__(self, inputs: Inputs, targets: list[int]) -> None:
        self.inputs, self.layer, self.specs = inputs, inputs.layer, inputs.specs
        self.targets = targets
        self.target_names = ", ".join(repr(inputs.names[i]) for i in targets)
        for spec in (self.specs[i] for i in targets):
            if len(spec.shape) < 2 or spec.dtype == "string":
                rule = f"name an input of shape (batch, length, ...), and {spec.name!r} is"
                checks.refuse("target", f"{rule} {spec.dtype} {spec.shape}", spec.name)
        self.length: int | None = self.specs[targets[0]].shape[1]

        # What to try, for the targets' length and for others' open axes, until the model runs.
        self.sizes_to_try = [*dict.fromkeys([SMALL_SIZE, *inputs.seen_sizes, 64, 512, 4096])]
        built = [x[1] for x in built_shapes(self.layer) if len(x) == 2 and x[1]]
        self.lengths_to_try = [self.length] if self.length else [*self.primes([]), *built, 3]

        # What the first call finds out.
        self.trial_length = 0
        self.trial_others: list[Any] = []  # one row of each other input, which the model takes
        self.trial_tokens = np.zeros((2, 0), "int32")
        self.masks: list[int] = []  # the inputs that mark the targets' real positions
        self.counters: list[int] = []  # the inputs that number those positions
        self.embeddings: dict[int, list[Any]] | None = None  # that read each input as it is
        self.masks_zero = False  # whether a layer makes a mask of a target, as `mask_zero` does
        self.takes_keras_mask = False
        self.needs_positive_numbers = False
        self.fixed_length: int | None = None  # if the model takes no other
        self.remarks: list[str] = []  # for the summary

        with compiling.right_now():
            self.tolerance = self._rounding()
            self._trial_weights = random_for_zeros(self.layer.trainable_variables)

    @property
    def others(self) -> list[int]:
        growing = *self.targets, *self.masks, *self.counters
        return [i for i in range(len(self.specs)) if i not in growing]

    @property
    def other_specs(self) -> list[Any]:
        return [self.specs[i] for i in self.others]

    def id_count(self, i: int) -> int:
        """How many ids an input may hold, or 0 if no embedding says so."""
        return int(min((x.input_dim for x in (self.embeddings or {}).get(i, ())), default=0))

    def primes(self, others: list[Any]) -> list[int]:
        """A long and a short one that divide no size in the weights or the inputs."""
        shapes = [x.shape for x in (*self.layer.weights, *others)]
        sizes = {n for shape in (*shapes, *(x.shape[2:] for x in self.specs)) for n in shape if n}
        unique = [n for n in PRIMES if all(size % n for size in sizes)]
        return [*unique[:1], *(n for n in unique[1:] if n < unique[0])]

    @contextlib.contextmanager
    def trial_scope(self) -> Iterator[None]:
        with (
            compiling.right_now(),
            left_as_found(self.layer),
            StatelessScope(self._trial_weights),
            sites.tapping_every_call(),
            unrounded(),
            without_warning("You are using a softmax over axis"),  # of a single position
        ):
            yield

    def __call__(
        self, others: list[Any], targets: list[Tensor], mask: Tensor = None, at: Tensor = None
    ) -> Any:
        return self.call(self.in_order(others, targets, mask, at))

    def call(self, flat: list[Any]) -> Any:
        if not self.takes_keras_mask:
            return self.inputs.call(flat)
        # The targets then always carry a mask, of which each convolution would warn.
        with without_warning("Layer .* was passed an input with a mask"):
            return self.inputs.call(flat)

    def in_order(
        self, others: list[Any], targets: list[Tensor], mask: Tensor = None, at: Tensor = None
    ) -> list[Any]:
        """All its inputs. `mask` and the positions `at` go wherever the model takes them."""
        given, shape = dict(zip(self.others, others, strict=True)), ops.shape(targets[0])[:2]
        if mask is None and (self.masks or self.takes_keras_mask):
            mask = ops.ones(shape, "bool")
        if at is None and self.counters:
            at = ops.broadcast_to(places(shape[1]), shape)
        given |= {i: self.inputs.converted(i, mask) for i in self.masks}
        given |= {i: self.inputs.converted(i, at) for i in self.counters}
        for i, x in zip(self.targets, targets, strict=True):
            given[i] = self.inputs.converted(i, x)
            if self.takes_keras_mask:  # on a copy, as a mask sticks to its tensor
                given[i] = ops.copy(given[i])
                set_keras_mask(given[i], mask)
        return [given[i] for i in range(len(given))]

    def checked(self, i: int, x: Any) -> tuple[Tensor, list[Condition]]:
        """A caller's input in the model's dtype, and what must hold if it is of ids."""
        spec, count, conditions = self.specs[i], self.id_count(i), list[Condition]()
        if count or "int" in spec.dtype:
            x, conditions = as_integers(spec.name, x, "int32" if count else spec.dtype)
        if count:  # Keras counts a negative id from the table's end
            message = f"{spec.name!r} has an id outside its vocabulary, 0 to {count - 1:,}."
            conditions.append(Condition.by_row(ops.logical_and(x >= -count, x < count), message))
        return self.inputs.converted(i, x), conditions

    def chosen(self, result: Nest) -> list[Tensor]:
        """The outputs that must follow the targets position by position."""
        return [x for x in tree.flatten(result) if ops.is_tensor(x)]

    def usable_tokens(self, result: Nest) -> np.ndarray:
        counts = [self.id_count(i) for i in self.targets]
        return np.arange(1, max(VECTORS, *counts), dtype="int32")

    def encode(self, tokens: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        """The targets that a trial's tokens stand for, and their mask."""

        def one(i: int) -> np.ndarray:
            spec, count = self.specs[i], self.id_count(i)
            features = [n or SMALL_SIZE for n in spec.shape[2:]]
            # Keras's inputs are floats by default, also those of ids.
            may_be_ids = count or (self.embeddings is None and not features)
            if is_floating(spec) and not may_be_ids:
                table = np.random.default_rng(i).normal(size=(VECTORS, *features))
                table = np.abs(table) if self.needs_positive_numbers else table
                return (table[tokens % VECTORS].T * (tokens > 0).T).T
            count = count or (2 if spec.dtype == "bool" else 3)
            ids = (1 + (tokens - 1) % (count - 1)) * (tokens > 0) if count > 2 else tokens % count
            return np.broadcast_to(ids.T, (*tokens.shape, *features)[::-1]).T

        targets = [self.inputs.converted(i, one(i)) for i in self.targets]
        return targets, ops.convert_to_tensor(tokens > 0)

    def random_others(self, size: int) -> list[Any]:
        """One row of each. Every fifth id is 0, and the others are 1 until the trial knows more."""
        random = np.random.default_rng(0)

        def one(i: int) -> np.ndarray:
            shape = (1, *(n or size for n in self.specs[i].shape[1:]))
            if self.specs[i].dtype == "string":
                return np.full(shape, "a b")
            if is_floating(self.specs[i]) and len(shape) > 2:
                return random.normal(size=shape)
            ids = random.integers(1, max(self.id_count(i), 2), shape)
            return ids * (np.arange(ids.size).reshape(shape) % 5 < 4)

        return [self.inputs.converted(i, one(i)) for i in self.others]

    def inputs_for(self, tokens: np.ndarray, at: np.ndarray | None = None) -> list[Any]:
        """A trial's inputs, with the one row of each other input for each row of `tokens`."""
        rows = [ops.take(x, np.zeros(len(tokens), "int32"), axis=0) for x in self.trial_others]
        return self.in_order(rows, *self.encode(tokens), at)

    def on(self, tokens: np.ndarray, at: np.ndarray | None = None) -> Callable[[], Any]:
        """A trial's call, which has yet to run."""
        return functools.partial(self.call, self.inputs_for(tokens, at))

    def record(self, tokens: np.ndarray) -> sites.Record:
        return sites.record(self.on(tokens))

    def _rounding(self) -> float:
        parts = all_layers(self.layer)
        kinds = {"quantized" if x.quantization_mode else x.compute_dtype for x in parts}
        of_dtypes = (COARSE_ROUNDING.get(kind, FLOAT32_ROUNDING) for kind in kinds)
        return max(device_rounding(), *of_dtypes)


def random_for_zeros(weights: list[Any]) -> list[tuple[Any, Any]]:
    """Other values for weights that are near zero, which would hide what they multiply."""
    random = np.random.default_rng(0)

    def is_near_zero(x: Tensor) -> bool:
        parts = ops.ravel(x)[:64], x  # most weights show it at once, and need not be copied
        return all(np.abs(values(part)).max(initial=0) < 0.01 for part in parts)

    return [
        (w, random.normal(0, 0.5 * max(np.prod(w.shape[:-1]), 1) ** -0.5, w.shape))
        for w in weights
        if is_floating(w) and is_near_zero(w.value)
    ]


def unrounded() -> contextlib.AbstractContextManager[None]:
    """Quantized layers then scale their inputs as usual, but do not round them.

    If one number rounds the other way, so do many in the next layer. In SmolLM2 that moves later
    outputs by 15%, which a trial would take for a fault.
    """

    def scale(call: Any, quantizer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        _, factor = call(quantizer, x, *args, **kwargs)
        return ops.multiply(x, factor), factor

    return intercepting(quantizers.AbsMaxQuantizer, "__call__", scale)


@contextlib.contextmanager
def without_warning(start: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", start)
        yield
