"""What the short trial cannot show: how a model behaves on longer texts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from keras_attention._backend.modes import is_abstract
from keras_attention._backend.tensors import Tensor
from keras_attention._generation.step.causes import first_difference, name_of
from keras_attention._generation.step.model import FLOAT32_ROUNDING, Model
from keras_attention._generation.step.proof import Cuts, Proof, in_one_line
from keras_attention._generation.step.roles import close, flatten, values
from keras_attention._generation.step.sites import Site
from keras_attention._generation.step.trial import Findings
from keras_attention._generation.strategies.declared import DeclaredStep
from keras_attention._generation.strategies.general import Recompute
from keras_attention._hooks.patching import intercepting

# A proof holds every layer's output at once. It takes as many positions as fit in these bytes.
PROOF_BYTES, PROOF_LENGTHS = 2**29, (128, 256, 512, 1024)
SHORT_TEXT = 256  # up to which one whole pass is quicker than a prefill and a step
LONGEST_PROMPT = 32  # of a trial that needs only one step
FARTHEST_TRIAL = 2048  # for the end of a model's positions, where the length is not known


class Limits:
    """Tries each length once, when a call first needs it. That may give `findings` a new plan."""

    def __init__(self, model: Model, findings: Findings, padding: int | None) -> None:
        """`padding` is the token that a proof takes for padding."""
        self.model, self.findings, self.padding = model, findings, padding
        self.positions = model.length or findings.fixed_length  # the most, if that is known
        # Past this length the earlier outputs change, as with Phi-3's rotary scaling.
        self.steady: int | None = None
        self.unsteady_layer: Any = None
        self.error = ""  # which showed where the positions end
        self.proven = 0  # the length of the longest proof
        self.inexact_layer: Any = None  # whose steps differ at padded positions, and only there
        self.padding_leaks = False  # whether a later layer carries that to real positions
        self._tried = model.trial_length

    def clip(self, length: int) -> int:
        """The nearest length at which a cache gives the whole model's result."""
        return min(length, self.positions or length, self.steady or length)

    def why_unsteady(self) -> str:
        layer = name_of(self.unsteady_layer)
        return f"{layer} changes its earlier outputs once the input has over {self.steady:,} tokens"

    def describe(self) -> list[str]:
        """The lines of a summary."""
        rows = self.findings.plan.describe()
        width = max(len(name) for name, _ in rows)
        lines = [*(f"{name:{width}}  {how}" for name, how in rows), *self.findings.remarks]
        if self.proven:
            lines.append(f"The step was tested on {self.proven:,} random positions.")
        if self.inexact_layer:
            layer = name_of(self.inexact_layer)
            lines.append(f"At padded positions, {layer} gives other outputs than in a whole call.")
        return [*lines, self.error] if self.error else lines

    def explore(self, length: int) -> None:
        """For a text of this length, which will be checked."""
        self._try_up_to(length)
        # Coarse rounding hides a wrong step from the check of a text's score, but not from this.
        if self.findings.tolerance > FLOAT32_ROUNDING and length > self.model.trial_length:
            self.prove(length)

    def prove(self, length: int, special_ids: Sequence[int] = ()) -> None:
        """For steps that will not be checked: all through a random text, with some padding."""
        self._try_up_to(length)
        found = self.findings
        longest = found.fixed_length or self.clip(min(length, self._longest_proof))
        if (longest := max(longest, self.model.trial_length)) <= self.proven:
            return
        tokens, plan = found.random_tokens(longest), found.plan.copy()
        # A model may treat one id apart, such as the end of a document.
        special = [*special_ids, *found.usable_ids[:3], found.usable_ids[-1]]
        special = [x for x in special if x in found.usable_ids][: max(longest - 8, 0)]
        tokens[0, 4 : 4 + len(special)] = special
        if self.padding is not None and longest > 8:
            tokens[0, 2], tokens[1, :2], tokens[0, -4], tokens[1, -2] = [self.padding] * 4
        with found.trial_scope():
            proof = Proof(self.model, plan, found.others, tokens, found.tolerance, self.padding)
            if proof.mend(cuts := Cuts.from_the_start(longest)):
                self.findings = found._replace(plan=plan)
            self.proven, self.inexact_layer = longest, next((x.layer for x in proof.inexact), None)
            self.padding_leaks = bool(proof.inexact and proof.faults(cuts, corrects_padding=False))
        self._try_up_to(length)

    @functools.cached_property
    def _longest_proof(self) -> int:
        def size(site: Site, length: int) -> float:
            made = zip(flatten(site.example), site.made, strict=False)
            growth = length / self.model.trial_length
            own = (
                4 * math.prod(x.shape) * growth ** len(y.time)
                for x, y in made
                if x is not None and y
            )
            return sum(size(x, length) for x in site.children.values()) or sum(own)

        fitting = [n for n in PROOF_LENGTHS if size(self.findings.plan.root, n) <= PROOF_BYTES]
        return max(fitting, default=PROOF_LENGTHS[0])

    def _try_up_to(self, length: int) -> None:
        plan = self.findings.plan
        seeing = [x.strategy for x in plan.served if x.strategy.sees_length]
        if not plan.needs_whole_length and all(isinstance(x, DeclaredStep) for x in seeing):
            length = min(length, FARTHEST_TRIAL) if seeing else 0  # these are told their size
        if self.positions or length <= self._tried:
            return
        with self.findings.trial_scope(), intercepting(layers.Embedding, "call", look_up):
            start, by_a_step = self._tried, length > SHORT_TEXT
            beginning = functools.cache(lambda length: self._output(length, start, by_a_step))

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

    def _output(self, length: int, first: int, by_a_step: bool) -> np.ndarray | None:
        """None past the end of a table of positions. Under XLA a lookup there would be silent."""
        try:
            output = values(self._reached(self._run(length, first, by_a_step)))[0]
        except Exception as error:  # of any kind, as it is the user's code
            self.error = f"On {length:,} positions it raised {in_one_line(error)}"
            return None
        return None if np.isnan(output).any() else output[:first].copy()

    def _run(self, length: int, first: int, by_a_step: bool) -> Any:
        """The model's result, for one row, in a text that is `length` long."""
        plan, others = self.findings.plan, self.findings.others
        tokens = self.findings.random_tokens(length)[:1]
        seeing = [x.strategy for x in plan.served if x.strategy.sees_length]
        by_a_step &= not plan.needs_whole_length and all(isinstance(x, Recompute) for x in seeing)
        if not by_a_step:
            is_tried = length == self.model.trial_length
            return plan.root.example if is_tried else self.model.on(others, tokens)()
        # Only the recomputed calls see the length, and a single step runs those on all of it.
        read = min(first, LONGEST_PROMPT) - 1
        at = ops.convert_to_tensor([[read]], "int32")
        caches = plan.prefill(self.model.on(others, tokens[:, : read + 1]), at[0], length)
        return plan.step(self.model.on(others, tokens[:, read : read + 1]), caches, at)[0]

    def _reached(self, result: Any) -> Tensor:
        """The first chosen output that runs along the tokens."""
        chosen = self.model.chosen(result)
        roles = {
            id(x): role
            for x, role in zip(flatten(result), self.findings.plan.root.made, strict=True)
        }
        return next((x for x in chosen if roles[id(x)].time), chosen[0])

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
