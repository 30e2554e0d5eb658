"""A model as a function of the inputs that grow, and of its other inputs.

Trials know only tokens. For an input of numbers, each token stands for one random vector.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops, quantizers, tree

from keras_attention._arguments import checks
from keras_attention._backend.devices import device_rounding
from keras_attention._backend.keras_private import all_layers, set_keras_mask
from keras_attention._backend.tensors import Nest, Tensor, is_floating
from keras_attention._generation.step import sites
from keras_attention._generation.step.ids import Condition, as_integers
from keras_attention._generation.step.inputs import Inputs, built_shapes
from keras_attention._hooks.patching import intercepting

# How far two ways to compute one thing may differ, relative to its size.
FLOAT32_ROUNDING = 2e-4
COARSE_ROUNDING = {"float16": 2e-2, "bfloat16": 6e-2, "quantized": 2e-2}
VECTORS = 64  # that an input of numbers takes in a trial
SMALL_SIZE = 5  # of an axis whose size the model leaves open
TRIAL_LENGTH = 9


class Model:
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
        built = [x[1] for x in built_shapes(self.layer) if len(x) == 2 and x[1]]
        self.lengths_to_try = [self.length] if self.length else [TRIAL_LENGTH, *built, 3]
        self.sizes_to_try = [*dict.fromkeys([SMALL_SIZE, *inputs.seen_sizes, 64, 512])]

        # What the trial finds out.
        self.trial_length = TRIAL_LENGTH
        self.masks: list[int] = []  # the inputs that mark the targets' real positions
        self.id_counts: dict[int, int] | None = None  # for each input that an embedding reads
        self.takes_keras_mask = False
        self.needs_positive_numbers = False

    @property
    def others(self) -> list[int]:
        return [i for i in range(len(self.specs)) if i not in (*self.targets, *self.masks)]

    @property
    def other_specs(self) -> list[Any]:
        return [self.specs[i] for i in self.others]

    def __call__(self, others: list[Any], targets: list[Tensor], mask: Tensor = None) -> Any:
        flat = self.in_order(others, targets, mask)
        if not self.takes_keras_mask:
            return self.inputs.call(flat)
        # The targets then always carry a mask, of which each convolution would warn.
        with without_warning("Layer .* was passed an input with a mask"):
            return self.inputs.call(flat)

    def in_order(self, others: list[Any], targets: list[Tensor], mask: Tensor = None) -> list[Any]:
        """All its inputs. `mask`, (batch, length), goes wherever the model takes one."""
        given = dict(zip(self.others, others, strict=True))
        if mask is None and (self.masks or self.takes_keras_mask):
            mask = ops.ones(ops.shape(targets[0])[:2], "bool")
        given |= {i: self.inputs.converted(i, mask) for i in self.masks}
        for i, x in zip(self.targets, targets, strict=True):
            given[i] = self.inputs.converted(i, x)
            if self.takes_keras_mask:  # on a copy, as a mask sticks to its tensor
                given[i] = ops.copy(given[i])
                set_keras_mask(given[i], mask)
        return [given[i] for i in range(len(given))]

    def checked(self, i: int, x: Any) -> tuple[Tensor, list[Condition]]:
        """A caller's input in the model's dtype, and what must hold if it is of ids."""
        spec, count, conditions = self.specs[i], (self.id_counts or {}).get(i), list[Condition]()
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
        counts = [(self.id_counts or {}).get(i, 0) for i in self.targets]
        return np.arange(1, max(VECTORS, *counts), dtype="int32")

    def encode(self, tokens: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        """The targets that a trial's tokens stand for, and their mask."""

        def one(i: int) -> np.ndarray:
            spec, count = self.specs[i], (self.id_counts or {}).get(i)
            features = [n or SMALL_SIZE for n in spec.shape[2:]]
            # Keras's inputs are floats by default, also those of ids.
            may_be_ids = count or (self.id_counts is None and not features)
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
            ids = random.integers(1, max((self.id_counts or {}).get(i, 2), 2), shape)
            return ids * (np.arange(ids.size).reshape(shape) % 5 < 4)

        return [self.inputs.converted(i, one(i)) for i in self.others]

    def on(self, others: list[Any], tokens: np.ndarray) -> Callable[[], Any]:
        """A call that has yet to run, with the one row of `others` for each row of `tokens`."""
        rows = [ops.take(x, np.zeros(len(tokens), "int32"), axis=0) for x in others]
        return lambda: self(rows, *self.encode(tokens))

    def record(self, others: list[Any], tokens: np.ndarray) -> sites.Record:
        return sites.record(self.on(others, tokens))

    def rounding(self) -> float:
        parts = all_layers(self.layer)
        kinds = {"quantized" if x.quantization_mode else x.compute_dtype for x in parts}
        of_dtypes = (COARSE_ROUNDING.get(kind, FLOAT32_ROUNDING) for kind in kinds)
        return max(device_rounding(), *of_dtypes)

    @property
    def is_quantized(self) -> bool:
        return any(x.quantization_mode for x in all_layers(self.layer))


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
