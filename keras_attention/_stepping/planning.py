"""Records a model on random tokens, and gives each of its calls a first strategy."""

import contextlib
import itertools
from collections import Counter
from typing import Any

import numpy as np
from keras import tree

from keras_attention._hooks.tap import Call
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._layers.recurrent.stateful_attention import StatefulAttention
from keras_attention._stepping import refusals, sites
from keras_attention._stepping.dataflow import Cause, Dataflow, Label
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.plan import Plan
from keras_attention._stepping.roles import Flat, Lengths, Role, flatten
from keras_attention._stepping.sites import Record, Site
from keras_attention._stepping.strategies.attention import (
    CrossAttention,
    KerasCrossAttention,
    KerasSelfAttention,
    SelfAttention,
)
from keras_attention._stepping.strategies.convolution import Convolution
from keras_attention._stepping.strategies.declared import DeclaredStep, declares_a_step
from keras_attention._stepping.strategies.general import ComputeOnce, WithTable
from keras_attention._stepping.strategies.hub import Positions
from keras_attention._stepping.strategies.recurrent import (
    AttentionRecurrence,
    Recurrence,
    StatefulCrossAttention,
)
from keras_attention._stepping.trial import in_one_line
from keras_attention._stepping.wiring import Axis

SHORT = 6  # the length of the second pass


def first_plan(model: SequenceModel, with_masks: bool) -> Plan:
    """A plan that has yet to be confirmed. It also finds out the model's `fixed_length`."""
    tokens, length = model.trial_tokens, model.trial_length
    followed, causes = follow(model, with_masks)
    is_same_pass = any(x is not None and x.shape[:2] == (2, length) for x in followed.made)
    long = followed if is_same_pass else model.record(tokens)
    chosen = model.chosen(long.result)

    def compared_at(short: int) -> Site:
        lengths = Lengths(length, short, (short + 1) // 2)
        start = tokens[:1, :short]
        other_ending = np.where(np.arange(short) < lengths.alike, start, tokens[1:, :short])
        records = [long, model.record(start), model.record(other_ending), followed]
        return sites_of(records, lengths, model.tolerance, causes)

    def outputs_of(root: Site) -> list[tuple[Any, Role]]:
        """The chosen ones that the tokens reach, or all of them if they reach none."""
        pairs = [
            x for x in zip(long.made, root.made, strict=True) if any(x[0] is y for y in chosen)
        ]
        return [(x, role) for x, role in pairs if role.varies] or pairs

    try:
        root = compared_at(min(SHORT, max(length - 1, 1)))
    except Exception as error:  # of any kind, as it is the user's code
        model.remarks.append(f"It runs on {length} positions, as fewer raised {in_one_line(error)}")
        root = None
    is_fixed = root is None or not all(role.causal and role.time for _, role in outputs_of(root))
    if root is None or (is_fixed and model.length):
        root = compared_at(length)
    for output, role in outputs_of(root):
        if role.varies and output.shape[1:2] != (length,):
            refusals.refuse_other_rate(root, long, length, tuple(output.shape))
        if not role.causal:
            refusals.refuse_unstable(model, root)
    model.fixed_length = length if is_fixed else None
    return Plan(sites.Keys().next(long.call), root)


def follow(model: SequenceModel, with_masks: bool) -> tuple[Record, set[Cause]]:
    """A pass whose operations are followed, and those that may mix positions in its outputs."""

    def on(length: int, is_unique: bool) -> tuple[Record, set[Cause]]:
        tokens = model.trial_tokens[:, np.arange(length) % model.trial_length]
        flat, flow = model.inputs_for(tokens), Dataflow(length, is_unique)
        for x in flatten([flat[i] for i in (*model.targets, *model.counters)]):
            flow[x] = None if x is None else Label(Axis(1))
        for i in model.masks:  # which hide nothing, unless the steps are given masks
            flow[flat[i]] = Label(Axis(1)) if with_masks else None
        flow.call = model
        record = sites.record(lambda: model.call(flat), flow)
        labels = [*filter(None, map(flow.__getitem__, model.chosen(record.result)))]
        lost = (Cause(record, x.lost_by) for x in labels if not x.axis and not x.causes)
        return record, flow.escapes.union(lost, *(x.causes for x in labels))

    for length in model.primes(model.trial_others):
        with contextlib.suppress(Exception):  # which is how a model refuses a length
            return on(length, is_unique=True)
    return on(model.trial_length, is_unique=False)


def sites_of(passes: list[Record], lengths: Lengths, tolerance: float, causes: set[Cause]) -> Site:
    """The tree of calls that three trials and the followed pass share."""
    numbers = itertools.count()

    def roles(flats: list[Flat], labels: list[Label | None]) -> list[Any]:
        return [
            Role.of(tensors, lengths, tolerance, bool(label and label.is_data))
            for *tensors, label in zip(*flats[:3], labels, strict=False)
        ]

    def site_of(records: list[Record], parent: Site | None) -> Site:
        own, followed = records[0], records[3]
        site = Site(
            number=next(numbers),
            method=own.call.name,
            layer=parent.layer if parent and own.call.name == sites.ARITHMETIC else own.call.layer,
            parent=parent,
            given=roles([x.given for x in records], followed.labels),
            made=roles([x.made for x in records], followed.made_labels),
            lengths_at=lengths_among(own.call, records[1].call, lengths),
            record=own,
            flow=followed,
        )
        # Calls that the passes do not share, as in a loop over positions, are the parent's.
        counts, own_code = [Counter(name for name, _ in x.children) for x in records], {followed}
        for key, child in followed.children.items():
            is_a_site = child.call.name != sites.ARITHMETIC or WithTable.fits(child)
            if is_a_site and len({count[key[0]] for count in counts}) == 1:
                site.children[key] = site_of([x.children[key] for x in records], site)
            else:
                own_code.update(child.walk())
        site.mixes = min((x.reason for x in causes if x.call in own_code), default="")
        site.strategy = site.first_strategy = first_strategy(site, lengths.long)
        return site

    return site_of(passes, None)


def lengths_among(long: Call, short: Call, lengths: Lengths) -> tuple[int, ...] | None:
    """`Site.lengths_at`, from one call in two trials."""
    pairs = enumerate(
        zip(tree.flatten(long.arguments), tree.flatten(short.arguments), strict=False)
    )
    changed = {i: (a, b) for i, (a, b) in pairs if isinstance(a, int | float) and a != b}
    return tuple(changed) if all(x == lengths[:2] for x in changed.values()) else None


def first_strategy(site: Site, length: int) -> Any:
    own, is_reached = site.record, any(role and role.varies for role in site.given)
    if site.method == sites.ARITHMETIC:
        return WithTable(site.flow)
    if site.method == sites.LAYER_CALL and is_reached:
        if declares_a_step(site.layer):
            return DeclaredStep()
        if Positions.fits(own.call):
            return Positions()
    if site.parent and ComputeOnce.fits(site):
        return ComputeOnce()
    if site.method == sites.LAYER_CALL:
        return Convolution.of(own, length)
    given = own.call.arguments
    roles = {id(x): role for x, role in zip(own.given, site.given, strict=False) if role}
    memory = [roles.get(id(given.get(name))) for name in ("value", "key", "memory")]
    reads_tokens = any(role and role.varies for role in memory)
    if site.method == sites.KERAS_ATTENTION:
        return KerasSelfAttention() if reads_tokens else KerasCrossAttention()
    if site.method == sites.RECURRENCE:
        return Recurrence()
    if not isinstance(site.layer, StatefulAttention | AttentionRNN):
        return SelfAttention(own.call) if reads_tokens else CrossAttention()
    if not reads_tokens:
        is_a_decoder = isinstance(site.layer, AttentionRNN)
        return AttentionRecurrence() if is_a_decoder else StatefulCrossAttention()
    site.mixes = "has a state, and its memory grows with the tokens"
    return None
