"""Finds each call's strategy by running the model on random tokens."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attention._backend import compiling
from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.tensors import is_floating
from keras_attention._generation.step import causes, embeddings, sites
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.proof import Proof, in_one_line
from keras_attention._generation.step.roles import Flat, Lengths, Role, values
from keras_attention._generation.step.sites import Record, Site
from keras_attention._generation.strategies.attention import (
    CrossAttention,
    KerasSelfAttention,
    SelfAttention,
)
from keras_attention._generation.strategies.declared import DeclaredStep, declares_a_step
from keras_attention._generation.strategies.general import ComputeOnce, Recompute
from keras_attention._generation.strategies.recurrent import (
    Decoder,
    Recurrence,
    StatefulCrossAttention,
)
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._layers.recurrent.stateful_attention import StatefulAttention

LONG, SHORT = 9, 6


class Findings(NamedTuple):
    plan: Plan
    trial_length: int
    fixed_length: int | None  # if it takes no other
    remarks: list[str]  # for the summary
    input_ids: int | None  # how many its embedding has
    output_ids: int
    other_ids: list[int | None]  # for each other input, the size of the embedding that reads it
    masks_zero: bool
    gives_probabilities: bool
    gives_log_probabilities: bool
    tolerance: float
    others: list[Any]  # one row of each other input, which the model takes
    usable_ids: np.ndarray  # tokens that the model takes, and that are no padding
    trial_scope: Any  # makes the context in which trials run

    def random_tokens(self, length: int) -> np.ndarray:
        return random_tokens(self.usable_ids, length)


def random_tokens(ids: np.ndarray, length: int) -> np.ndarray:
    """Two rows that differ at every position. Longer rows begin as shorter ones do."""
    choices = (np.random.default_rng(0).random(length) * len(ids)).astype(int)
    return ids[np.stack([choices, (choices + 1) % len(ids)])]


def derive(model: Model, pad_id: int | None) -> Findings:
    causes.refuse_stateful(model)
    with compiling.right_now():
        stand_ins, tolerance = random_for_zeros(model.layer.trainable_variables), model.rounding()

    @contextlib.contextmanager
    def trial_scope() -> Iterator[None]:
        with compiling.right_now(), left_as_found(model.layer):  # noqa: SIM117
            with keras.StatelessScope(stand_ins), sites.tapping_every_call():
                yield

    with trial_scope():
        token = 1 + (pad_id == 1)
        others, length, first = first_call(model, token)
        output_ids = model.logits_of(first.result).shape[-1]
        given = np.full((1, length), token)
        input_ids = embeddings.size_for(first, given)
        ids = np.arange(1, min(output_ids, input_ids or output_ids), dtype="int32")
        ids = ids[ids != pad_id] if np.any(ids != pad_id) else np.zeros(1, "int32")
        tokens = random_tokens(ids, length)
        remarks: list[str] = []
        plan, is_fixed = first_plan(model, others, tokens, tolerance, remarks)
        Proof(model, plan, others, tokens, tolerance).mend()
        output = values(first.made[0])
        return Findings(
            plan=plan,
            trial_length=length,
            fixed_length=length if is_fixed else None,
            remarks=remarks,
            input_ids=input_ids,
            output_ids=output_ids,
            other_ids=embeddings.sizes_for_others(model, others, given, first),
            masks_zero=embeddings.is_masked(first, given),
            gives_probabilities=are_probabilities(output, tolerance),
            gives_log_probabilities=are_probabilities(np.exp(np.minimum(output, 1)), tolerance),
            tolerance=tolerance,
            others=others,
            usable_ids=ids,
            trial_scope=trial_scope,
        )


def random_for_zeros(weights: list[Any]) -> list[tuple[Any, Any]]:
    """Other values for weights that are near zero, which would hide what they multiply."""
    random = np.random.default_rng(0)
    return [
        (w, random.normal(0, 0.5 * max(np.prod(w.shape[:-1]), 1) ** -0.5, w.shape))
        for w in weights
        if is_floating(w) and np.abs(values(w.value)).max(initial=0) < 0.01
    ]


def are_probabilities(x: np.ndarray, tolerance: float) -> bool:
    return bool((x >= 0).all() and np.allclose(x.sum(-1), 1, atol=min(10 * tolerance, 0.1)))


def first_call(model: Model, token: int) -> tuple[list[Any], int, Record]:
    """The smallest other inputs and length that the model takes, and its call on those."""
    errors = []
    lengths = [model.length] if model.length else [LONG, *model.built_lengths, 3]
    for size, length in itertools.product(model.sizes, lengths):
        others = model.random_inputs(size)
        try:
            return others, length, model.record(others, np.full((1, length), token, "int32"))
        except Exception as error:  # of any kind, as it is the user's code
            errors.append(error)
    raise ValueError(
        f"'{model.layer.name}' failed on random inputs. `Generator` needs the input "
        f"{model.target_name} to hold the tokens, and no other input to share their "
        f"length; name another with `target`. The error was: {errors[0]}"
    ) from errors[0]


def first_plan(
    model: Model, others: list[Any], tokens: np.ndarray, tolerance: float, remarks: list[str]
) -> tuple[Plan, bool]:
    """A plan that has yet to be proven, and whether the model takes only one length."""
    long, length = model.record(others, tokens), tokens.shape[1]

    def compared_at(short: int) -> Site:
        lengths = Lengths(length, short, (short + 1) // 2)
        start = tokens[:1, :short]
        other_ending = np.where(np.arange(short) < lengths.alike, start, tokens[1:, :short])
        records = [long, *(model.record(others, x) for x in (start, other_ending))]
        return sites_of(records, lengths, tolerance)

    try:
        root = compared_at(min(SHORT, max(length - 1, 1)))
    except Exception as error:  # of any kind, as it is the user's code
        remarks.append(f"It runs on {length} positions, as fewer raised {in_one_line(error)}")
        root = None
    is_fixed = root is None or not root.made[0].causal or not root.made[0].time
    if root is None or (is_fixed and model.length):
        root = compared_at(length)
    if not root.made[0].causal:
        causes.refuse_unstable(model, root, others, tokens, tolerance)
    return Plan({sites.Keys().next(long.call): root}), is_fixed


def sites_of(trials: list[Record], lengths: Lengths, tolerance: float) -> Site:
    """The tree of calls that the three trials share, each with a first guess at its strategy."""
    reached: set[int] = set()  # the tensors that were computed from the tokens
    numbers = itertools.count()

    def roles(flats: list[Flat]) -> list[Any]:
        return [
            Role.of(list(tensors), lengths, tolerance, id(tensors[0]) in reached)
            for tensors in zip(*flats, strict=False)
        ]

    def site_of(records: list[Record], parent: Site | None) -> Site:
        own, given = records[0], roles([x.given for x in records])
        knows_length = own.settings != records[1].settings
        site = Site(
            next(numbers), own.call.name, own.call.layer, parent, given, own.erased, knows_length
        )
        # Calls that the trials do not share, as in a loop over positions, are the parent's.
        counts = [Counter(name for name, _ in x.children) for x in records]
        for key in own.children:
            if len({count[key[0]] for count in counts}) == 1:
                site.children[key] = site_of([x.children[key] for x in records], site)
        if not own.children and any(role and role.varies for role in given):
            reached.update(id(x) for x in own.made[::2] if not any(x is y for y in own.given))
        site.made = roles([x.made for x in records])
        site.strategy = first_guess(site, own)
        return site

    return site_of(trials, None)


def first_guess(site: Site, own: Record) -> Any:
    if site.parent and ComputeOnce.fits(site):
        return ComputeOnce()
    if site.method == sites.LAYER_CALL:
        return DeclaredStep() if declares_a_step(site.layer) else None
    given = own.call.arguments
    roles = {id(x): role for x, role in zip(own.given, site.given, strict=False) if role}
    memory = [roles.get(id(given.get(name))) for name in ("value", "key", "memory")]
    reads_tokens = any(role and role.varies for role in memory)
    if site.method == sites.KERAS_ATTENTION:
        return KerasSelfAttention() if reads_tokens else None
    if site.method == sites.RECURRENCE:
        return Recurrence()
    if not isinstance(site.layer, StatefulAttention | AttentionRNN):
        return SelfAttention() if reads_tokens else CrossAttention()
    if not reads_tokens:
        return Decoder() if isinstance(site.layer, AttentionRNN) else StatefulCrossAttention()
    if not Recompute.fits(site):
        return None
    site.remark = "it has a state, and its memory grows with the tokens"
    return Recompute()
