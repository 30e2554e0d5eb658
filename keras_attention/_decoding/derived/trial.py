"""Finds each call's strategy by running the model on random tokens, whole and step by step."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import layers, ops

from keras_attention._core.tensors import Tensor, is_floating, to_numpy
from keras_attention._decoding.derived import sites
from keras_attention._decoding.derived.caches import (
    CrossAttention,
    KerasSelfAttention,
    SelfAttention,
)
from keras_attention._decoding.derived.model import Model
from keras_attention._decoding.derived.plan import Plan
from keras_attention._decoding.derived.roles import (
    Flat,
    Lengths,
    Role,
    at,
    close,
    flatten,
    refill,
    values,
)
from keras_attention._decoding.derived.sites import Record, Site, listening, record
from keras_attention._decoding.derived.states import Decoder, Recurrence, StatefulCrossAttention
from keras_attention._decoding.derived.strategies import Again, Once
from keras_attention._layers.stateful import StatefulAttention
from keras_attention._layers.tap import Call

LONG, SHORT = 9, 6


class Findings(NamedTuple):
    plan: Plan
    fixed_length: int | None  # if it takes no other
    input_ids: int | None  # how many its embedding has
    output_ids: int
    gives_probabilities: bool
    other_inputs: list[Any]  # one row that it takes


def derive(model: Model, pad_id: int | None) -> Findings:
    with keras.StatelessScope(awakened(model.layer.trainable_variables)):
        return Trial(model, pad_id).findings()


def awakened(weights: list[Any]) -> list[tuple[Any, Any]]:
    """Other values for weights that are near zero, which would hide what they multiply."""
    random = np.random.default_rng(0)
    return [
        (w, random.normal(0, 0.5 * max(np.prod(w.shape[:-1]), 1) ** -0.5, w.shape))
        for w in weights
        if is_floating(w) and np.abs(values(w.value)).max(initial=0) < 0.01
    ]


class Trial:
    def __init__(self, model: Model, pad_id: int | None) -> None:
        self.model, self.tolerance = model, model.rounding
        self.others, self.length, first = self._first_call(pad_id)
        self.output_ids = model.logits_of(first.result).shape[-1]
        self.input_ids = embedded_ids(first, np.full((1, self.length), 1 + (pad_id == 1)))
        ids = [x for x in range(1, min(self.output_ids, self.input_ids or 2**31)) if x != pad_id]
        random = np.random.default_rng(0)
        choices = random.integers(len(ids := ids or [0]), size=self.length)
        self.tokens = np.array(ids, "int32")[np.stack([choices, (choices + 1) % len(ids)])]
        self.expected: dict[int, Record] = {}  # by each site's number

    def _first_call(self, pad_id: int | None) -> tuple[list[Any], int, Record]:
        """On the smallest inputs that the model takes."""
        errors = []
        lengths = [self.model.length] if self.model.length else [LONG, *self.model.built_lengths, 3]
        for size, length in itertools.product(self.model.sizes, lengths):
            others = self.model.random_inputs(size)
            try:
                first = self._record(others, np.full((1, length), 1 + (pad_id == 1), "int32"))
            except Exception as error:  # of any kind, as it is the user's code
                errors.append(error)
                continue
            return others, length, first
        raise ValueError(
            f"'{self.model.layer.name}' failed on random inputs. `Generator` needs the input "
            f"{self.model.target_name} to hold the tokens, and no other input to share their "
            f"length; name another with `target`. The error was: {errors[0]}"
        ) from errors[0]

    def _call(self, others: list[Any], tokens: np.ndarray) -> Callable[[], Any]:
        rows = [self.model.repeated(x, len(tokens)) for x in others]
        return lambda: self.model(rows, ops.convert_to_tensor(tokens))

    def _record(self, others: list[Any], tokens: np.ndarray) -> Record:
        with listening():
            return record(self._call(others, tokens))

    def findings(self) -> Findings:
        long = self._record(self.others, self.tokens)
        try:
            root = self._sites(long, min(SHORT, max(self.length - 1, 1)))
        except Exception:
            root = None
        is_fixed = root is None or not root.made[0].causal or not root.made[0].time
        if is_fixed and (root is None or self.model.length):
            root = self._sites(long, self.length)
        assert root is not None
        if not root.made[0].causal:
            refuse_later_positions(root)
        plan = Plan({sites.Keys().next(long.point, long.call): root})
        while faults := self._faults(plan):
            for site in faults:
                while site.parent and (isinstance(site.strategy, Again) or not Again.fits(site)):
                    site = site.parent
                site.strategy = Again()
        output = values(long.made[0])
        sums_to_one = (output >= 0).all() and np.allclose(
            output.sum(-1), 1, atol=10 * self.tolerance
        )
        fixed = self.length if is_fixed else None
        return Findings(
            plan, fixed, self.input_ids, self.output_ids, bool(sums_to_one), self.others
        )

    def _sites(self, long: Record, length: int) -> Site:
        """Compares `long` with two more trials."""
        lengths = Lengths(self.length, length, (length + 1) // 2)
        short = self.tokens[:1, :length]
        other = np.where(np.arange(length) < lengths.alike, short, self.tokens[1:, :length])
        reached: set[int] = set()
        self.expected = {}

        def roles(flats: list[Flat]) -> list[Any]:
            return [
                Role.of(list(trials), lengths, self.tolerance, id(trials[0]) in reached)
                for trials in zip(*flats, strict=False)
            ]

        def site_of(records: list[Record], parent: Site | None) -> Site:
            own, number = records[0], len(self.expected)
            self.expected[number] = own
            given, knows_length = (
                roles([x.given for x in records]),
                own.settings != records[1].settings,
            )
            site = Site(number, own.point, own.call.layer, parent, given, own.erased, knows_length)
            # Calls that the trials do not share, as in a loop over positions, are the parent's.
            counts = [Counter(name for name, _ in x.children) for x in records]
            for key in own.children:
                if len({count[key[0]] for count in counts}) == 1:
                    site.children[key] = site_of([x.children[key] for x in records], site)
            if not own.children and any(role and role.varies for role in given):
                reached.update(id(x) for x in own.made[::2] if not any(x is y for y in own.given))
            site.made = roles([x.made for x in records])
            site.strategy = first_guess(site, own) if parent else None
            return site

        return site_of([long, *(self._record(self.others, x) for x in (short, other))], None)

    def _faults(self, plan: Plan) -> list[Site]:
        """The sites whose steps differ from the whole pass, when all before them are put right."""
        if plan.root.strategy is not None:
            return []
        faults: list[Site] = []
        # The rows start at different places, and what follows their prompts is of no use.
        read = np.maximum([self.length - 2, min(2, self.length - 2)], 0).astype("int32")
        prompts = np.where(np.arange(self.length) <= read[:, None], self.tokens, self.tokens[::-1])

        def watch_start(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            try:
                return serve()
            except Exception:
                faults.append(site)
                return self.expected[site.number].result

        def watch_step(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            own = self.expected[site.number]
            used = (
                Again.buffered(site) if isinstance(site.strategy, Again) else itertools.repeat(True)
            )
            given = [
                role if wanted else None for role, wanted in zip(site.given, used, strict=False)
            ]
            is_used = not isinstance(site.strategy, Once)
            if is_used and not self._agrees(flatten(call.arguments), own.given, given, position):
                faults.append(site.parent or site)
            else:
                try:
                    if self._agrees(flatten(result := serve()), own.made, site.made, position):
                        return result
                except Exception:
                    pass
                faults.append(site)
            return refill(own.result, at(site.made, own.made, position))

        position = ops.convert_to_tensor(read)
        kept = plan.start(self._call(self.others, prompts), position, self.length, watch_start)
        for t in range(0 if faults else min(2, self.length)):
            tokens = np.take_along_axis(self.tokens, read[:, None] + t, axis=1)
            position = ops.convert_to_tensor(read + t)
            _, states = plan.step(self._call(self.others, tokens), kept, position, watch_step)
            kept = {number: x._replace(state=states[number]) for number, x in kept.items()}
            if faults:
                break
        return list(dict.fromkeys(faults))

    def _agrees(self, found: Flat, whole: Flat, roles: list[Any], position: Tensor) -> bool:
        return all(
            close(values(x), role.values_at(values(expected), to_numpy(position)), self.tolerance)
            for x, expected, role in zip(found, whole, roles, strict=False)
            if x is not None and role is not None and role.causal
        )


def first_guess(site: Site, own: Record) -> Any:
    if Once.fits(site):
        return Once()
    if site.point in sites.CALLS:
        return None
    given = own.call.arguments
    roles = {id(x): role for x, role in zip(own.given, site.given, strict=False) if role}
    memory = [roles.get(id(given.get(name))) for name in ("value", "key", "memory")]
    reads_tokens = any(role and role.varies for role in memory)
    if site.point in sites.KERAS_ATTENTION:
        return KerasSelfAttention() if reads_tokens else None
    if site.point == sites.ATTENTION and given.get("segment_ids") is None:
        if not isinstance(site.layer, StatefulAttention):
            return SelfAttention() if reads_tokens else CrossAttention()
        if not reads_tokens:
            return StatefulCrossAttention()
    if site.point == sites.DECODER and not reads_tokens:
        return Decoder()
    if site.point in sites.RECURRENCE:
        return Recurrence()
    return Again() if Again.fits(site) else None


def embedded_ids(own: Record, tokens: np.ndarray) -> int | None:
    """The size of the first embedding that was given these tokens."""
    if isinstance(own.call.layer, layers.Embedding) and own.given[0] is not None:
        return own.call.layer.input_dim if np.array_equal(values(own.given[0]), tokens) else None
    return next(filter(None, (embedded_ids(x, tokens) for x in own.children.values())), None)


def refuse_later_positions(root: Site) -> NoReturn:
    def culprit(site: Site) -> Site | None:
        first = next(filter(None, site.made), None)
        if first is None or first.causal or not all(x.causal for x in site.given if x):
            return None
        return next(filter(None, map(culprit, site.children.values())), site)

    site = culprit(root) or root
    raise ValueError(
        f"'{getattr(site.layer, 'path', None) or site.layer.name}' reads later positions, or their "
        "number, so the model has learned from tokens that do not exist yet while generating. Give "
        'attention `use_causal_mask=True` and convolutions `padding="causal"`. If the tokens are '
        "another input, name it with `target`."
    )
