"""What the short trial cannot show: how a model behaves on longer texts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers, ops

from keras_attention._backend.modes import is_abstract
from keras_attention._backend.tensors import Tensor
from keras_attention._generation.step.causes import first_difference
from keras_attention._generation.step.model import FLOAT32_ROUNDING, Model
from keras_attention._generation.step.proof import Proof, in_one_line
from keras_attention._generation.step.roles import close, values
from keras_attention._generation.step.trial import Findings
from keras_attention._generation.strategies.declared import DeclaredStep
from keras_attention._hooks.patching import intercepting

LONGEST_PROOF = 512  # a proof holds every layer's output at once
LONGEST_PROMPT = 32  # of a trial that needs only one step


class Limits:
    """Tries each length once, when a call first needs it."""

    def __init__(self, model: Model, findings: Findings) -> None:
        self.model, self.findings = model, findings
        self.positions = model.length or findings.fixed_length  # the most, if that is known
        # Past this length the earlier outputs change, as with Phi-3's rotary scaling.
        self.steady: int | None = None
        self.unsteady_layer: Any = None
        self.error = ""  # which showed where the positions end
        self._tried = self._proven = findings.trial_length

    def clip(self, length: int) -> int:
        """The nearest length at which a cache gives the whole model's result."""
        return min(length, self.positions or length, self.steady or length)

    def explore(self, length: int) -> bool:
        """Tries the model up to `length` tokens. Returns whether that changed its plan."""
        if self.findings.fixed_length:
            return False
        self._try_up_to(length)
        # Coarse rounding hides a wrong step from the check of a text's score, but not from this.
        longest = self.clip(min(length, LONGEST_PROOF))
        if self.findings.tolerance <= FLOAT32_ROUNDING or longest <= self._proven:
            return False
        found, self._proven = self.findings, longest
        with found.trial_scope():
            tokens = found.random_tokens(longest)
            changed = Proof(self.model, found.plan, found.others, tokens, found.tolerance).mend()
        self._try_up_to(length)
        return changed

    def _try_up_to(self, length: int) -> None:
        if self.positions or length <= self._tried or not self.findings.plan.sees_whole_length:
            return
        with self.findings.trial_scope(), intercepting(layers.Embedding, "call", look_up):
            start = self._tried
            beginning = functools.cache(lambda length: self._output(length, first=start))

            def runs(length: int) -> bool:
                return beginning(length) is not None

            def is_steady(length: int) -> bool:
                found, expected = beginning(length), beginning(start)
                if found is None or expected is None:
                    return False
                return close(found, expected, self.findings.tolerance)

            longest = last_where(runs, start, length)
            self._tried, self.positions = longest, longest if longest < length else self.positions
            if self.steady is None and (steady := last_where(is_steady, start, longest)) < longest:
                self.steady, self.unsteady_layer = steady, self._changing_layer(steady)

    def _output(self, length: int, first: int) -> np.ndarray | None:
        """None past the end of a table of positions. Under XLA a lookup there would be silent."""
        try:
            output = values(self.model.logits_of(self._run(length, first)))[0]
        except Exception as error:  # of any kind, as it is the user's code
            self.error = f"On {length:,} positions it raised {in_one_line(error)}"
            return None
        return None if np.isnan(output).any() else output[:first].copy()

    def _run(self, length: int, first: int) -> Any:
        """The model's result, for one row, in a text that is `length` long."""
        plan, others = self.findings.plan, self.findings.others
        tokens = self.findings.random_tokens(length)[:1]
        if plan.needs_whole_length or any(
            isinstance(x.strategy, DeclaredStep) for x in plan.served
        ):
            return self.model.on(others, tokens)()
        # Only the recomputed calls see the length, and a single step runs those on all of it.
        read = min(first, LONGEST_PROMPT) - 1
        position = ops.convert_to_tensor([read], "int32")
        caches = plan.prefill(self.model.on(others, tokens[:, : read + 1]), position, length)
        return plan.step(self.model.on(others, tokens[:, read : read + 1]), caches, position)[0]

    def _changing_layer(self, length: int) -> Any:
        found = self.findings
        passes = (
            self.model.record(found.others, found.random_tokens(n)[:1])
            for n in (length, length + 1)
        )
        root = found.plan.root
        return (first_difference(root, next(passes), next(passes), found.tolerance) or root).layer


def last_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The largest number up to `high` for which `holds`, by bisection. It holds for `low`."""
    if low == high or holds(high):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def look_up(call: Any, embedding: Any, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Past its table, a lookup on a GPU gives zeros in TensorFlow, and ruins PyTorch's process."""
    if not is_abstract(ids) and values(ids).max(initial=0) >= embedding.input_dim:
        raise IndexError(f"'{embedding.name}' has {embedding.input_dim} rows.")
    return call(embedding, ids, *args, **kwargs)
