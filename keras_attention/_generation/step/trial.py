"""Finds each call's strategy by running the model on random tokens."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_attention._backend import compiling
from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.tensors import is_floating
from keras_attention._generation.step import causes, sites
from keras_attention._generation.step.first_call import first_call, takes_keras_mask
from keras_attention._generation.step.model import Model, unrounded, without_warning
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.proof import Cuts, Proof, in_one_line
from keras_attention._generation.step.roles import Flat, Lengths, Role, values
from keras_attention._generation.step.sites import Record, Site
from keras_attention._generation.strategies.attention import (
    CrossAttention,
    KerasSelfAttention,
    SelfAttention,
)
from keras_attention._generation.strategies.convolution import Convolution
from keras_attention._generation.strategies.declared import DeclaredStep, declares_a_step
from keras_attention._generation.strategies.general import ComputeOnce, Recompute
from keras_attention._generation.strategies.hub import Positions
from keras_attention._generation.strategies.recurrent import (
    Decoder,
    Recurrence,
    StatefulCrossAttention,
)
from keras_attention._hooks.tap import Call
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._layers.recurrent.stateful_attention import StatefulAttention

SHORT = 6  # the length of the second trial


class Findings(NamedTuple):
    plan: Plan
    fixed_length: int | None  # if the model takes no other
    remarks: list[str]  # for the summary
    output: np.ndarray  # the first of the chosen ones, for the trial's random tokens
    masks_zero: bool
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


def derive(model: Model, pad_id: int | None, with_masks: bool = False) -> Findings:
    """`with_masks` says that the steps will be given masks, which may hide any position."""
    causes.refuse_stateful(model)
    with compiling.right_now():
        stand_ins, tolerance = random_for_zeros(model.layer.trainable_variables), model.rounding()

    @contextlib.contextmanager
    def trial_scope() -> Iterator[None]:
        with (
            compiling.right_now(),
            left_as_found(model.layer),
            keras.StatelessScope(stand_ins),
            sites.tapping_every_call(),
            unrounded(),
            without_warning("You are using a softmax over axis"),  # of a single position
        ):
            yield

    with trial_scope():
        others, first, masks_zero = first_call(model, 1 + (pad_id == 1), tolerance)
        ids = model.usable_tokens(first.result)
        ids = ids[ids != pad_id] if np.any(ids != pad_id) else np.zeros(1, "int32")
        tokens, remarks = random_tokens(ids, model.trial_length), list[str]()
        if with_masks:
            outputs = model.chosen(model.on(others, tokens)())
            model.needs_positive_numbers = any(np.isnan(values(x)).any() for x in outputs)
            model.takes_keras_mask = takes_keras_mask(model, others, tokens, tolerance)
        plan, is_fixed = first_plan(model, others, tokens, tolerance, remarks, with_masks)
        Proof(model, plan, others, tokens, tolerance).mend(Cuts.after_prompts(model.trial_length))
        return Findings(
            plan=plan,
            fixed_length=model.trial_length if is_fixed else None,
            remarks=remarks,
            output=values(model.chosen(plan.root.example)[0]),
            masks_zero=masks_zero,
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


def first_plan(
    model: Model,
    others: list[Any],
    tokens: np.ndarray,
    tolerance: float,
    remarks: list[str],
    with_masks: bool,
) -> tuple[Plan, bool]:
    """A plan that has yet to be proven, and whether the model takes only one length."""
    long, length = model.record(others, tokens), tokens.shape[1]
    chosen = model.chosen(long.result)

    def compared_at(short: int) -> Site:
        lengths = Lengths(length, short, (short + 1) // 2)
        start = tokens[:1, :short]
        other_ending = np.where(np.arange(short) < lengths.alike, start, tokens[1:, :short])
        records = [long, *(model.record(others, x) for x in (start, other_ending))]
        return sites_of(records, lengths, tolerance, masks_among(model, long) if with_masks else [])

    def outputs_of(root: Site) -> list[tuple[Any, Role]]:
        """The chosen ones that the tokens reach, or all of them if they reach none."""
        pairs = [
            x for x in zip(long.made, root.made, strict=True) if any(x[0] is y for y in chosen)
        ]
        return [(x, role) for x, role in pairs if role.varies] or pairs

    try:
        root = compared_at(min(SHORT, max(length - 1, 1)))
    except Exception as error:  # of any kind, as it is the user's code
        remarks.append(f"It runs on {length} positions, as fewer raised {in_one_line(error)}")
        root = None
    is_fixed = root is None or not all(role.causal and role.time for _, role in outputs_of(root))
    if root is None or (is_fixed and model.length):
        root = compared_at(length)
    for output, role in outputs_of(root):
        if role.varies and output.shape[1:2] != (length,):
            causes.refuse_other_rate(root, long, length, tuple(output.shape))
        if not role.causal:
            causes.refuse_unstable(model, root, others, tokens, tolerance)
    return Plan(sites.Keys().next(long.call), root), is_fixed


def masks_among(model: Model, call: Record) -> list[Any]:
    """The masks that the model was given. They hide nothing in a trial, and so seem constant."""
    shape = (2, model.trial_length)
    inputs = [x for x in call.given[::2] if model.masks and x is not None and x.shape == shape]
    return [*call.given[1::2], *(x for x in inputs if np.all(values(x) == 1))]


def sites_of(trials: list[Record], lengths: Lengths, tolerance: float, masks: list[Any]) -> Site:
    """The tree of calls that the three trials share, each with a first guess at its strategy."""
    reached = {id(x) for x in masks if x is not None}  # the tensors that depend on the tokens
    numbers = itertools.count()

    def roles(flats: list[Flat]) -> list[Any]:
        return [
            Role.of(list(tensors), lengths, tolerance, id(tensors[0]) in reached)
            for tensors in zip(*flats, strict=False)
        ]

    def site_of(records: list[Record], parent: Site | None) -> Site:
        own, given = records[0], roles([x.given for x in records])
        site = Site(
            number=next(numbers),
            method=own.call.name,
            layer=own.call.layer,
            parent=parent,
            given=given,
            erased=own.erased,
            lengths_at=lengths_among(own.call, records[1].call, lengths),
            example=own.result,
        )
        # Calls that the trials do not share, as in a loop over positions, are the parent's.
        counts = [Counter(name for name, _ in x.children) for x in records]
        for key in own.children:
            if len({count[key[0]] for count in counts}) == 1:
                site.children[key] = site_of([x.children[key] for x in records], site)
        if not own.children and any(role and role.varies for role in given):
            made = own.made if masks else own.made[::2]
            reached.update(
                id(x) for x in made if x is not None and not any(x is y for y in own.given)
            )
        site.made = roles([x.made for x in records])
        site.strategy = first_guess(site, own, lengths.long)
        return site

    return site_of(trials, None)


def lengths_among(long: Call, short: Call, lengths: Lengths) -> tuple[int, ...] | None:
    """`Site.lengths_at`, from one call in two trials."""
    pairs = enumerate(
        zip(tree.flatten(long.arguments), tree.flatten(short.arguments), strict=False)
    )
    changed = {i: (a, b) for i, (a, b) in pairs if isinstance(a, int | float) and a != b}
    return tuple(changed) if all(x == lengths[:2] for x in changed.values()) else None


def first_guess(site: Site, own: Record, length: int) -> Any:
    if site.parent and ComputeOnce.fits(site):
        return ComputeOnce()
    if site.method == sites.LAYER_CALL:
        if declares_a_step(site.layer):
            return DeclaredStep()
        return Positions() if Positions.fits(own.call) else Convolution.of(own, length)
    given = own.call.arguments
    roles = {id(x): role for x, role in zip(own.given, site.given, strict=False) if role}
    memory = [roles.get(id(given.get(name))) for name in ("value", "key", "memory")]
    reads_tokens = any(role and role.varies for role in memory)
    if site.method == sites.KERAS_ATTENTION:
        return KerasSelfAttention() if reads_tokens else None
    if site.method == sites.RECURRENCE:
        return Recurrence()
    if not isinstance(site.layer, StatefulAttention | AttentionRNN):
        return SelfAttention(own.call) if reads_tokens else CrossAttention()
    if not reads_tokens:
        return Decoder() if isinstance(site.layer, AttentionRNN) else StatefulCrossAttention()
    if not Recompute.fits(site):
        return None
    site.remark = "it has a state, and its memory grows with the tokens"
    return Recompute()
