"""The tree of calls that a model makes, and a listener that stands in for them one by one."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import layers

from keras_attention._backend.keras_private import (
    CHECK_OF_INPUTS,
    WEIGHING_METHODS,
    with_attributes,
)
from keras_attention._backend.modes import is_traced
from keras_attention._backend.tensors import Nest
from keras_attention._base.attention_base import AttentionBase
from keras_attention._generation.step.roles import Flat, flatten
from keras_attention._hooks.keras_tap import MULTI_HEAD
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call, Listener, hear, listening, tapping
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._search.exporting import EXPORT

LAYER_CALL, OWN_CALL, KERAS_ATTENTION, RECURRENCE = (
    "__call__",
    "call",
    WEIGHING_METHODS[0],
    "inner_loop",
)


@contextlib.contextmanager
def tapping_every_call() -> Iterator[None]:
    """Inside, a listener can hear each layer and operation, and models take any length."""

    def hear_operation(method: Any, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, layers.Layer):  # which has been heard already
            return method(operation, *args, **kwargs)
        return hear(method, operation, *args, **kwargs)

    def hear_loop(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hear(with_cudnn_where_safe(method), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        attention = [(kind, KERAS_ATTENTION) for kind in MULTI_HEAD]
        stack.enter_context(tapping([(layers.Layer, LAYER_CALL), *attention]))
        stack.enter_context(intercepting(keras.Operation, LAYER_CALL, hear_operation))
        for kind in (layers.RNN, layers.GRU, layers.LSTM):
            stack.enter_context(intercepting(kind, RECURRENCE, hear_loop))
        stack.enter_context(intercepting(*CHECK_OF_INPUTS, lambda *_: None))
        stack.enter_context(listening(None))
        yield


def is_a_site(layer: Any, method: str) -> bool:
    """Any layer's call is, and so is each place where positions are mixed in a known way."""
    if method == OWN_CALL:
        return isinstance(layer, AttentionBase | AttentionRNN)
    return method in (LAYER_CALL, KERAS_ATTENTION, RECURRENCE)


def with_cudnn_where_safe(inner_loop: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN fails on a mask with an empty row, as a one-token prompt gives, or with a gap.

    An export that holds its operation would not run on a CPU.
    """

    @functools.wraps(inner_loop)
    def run(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        layer = (
            layer if mask is None and not EXPORT.get() else with_attributes(layer, use_cudnn=False)
        )
        return inner_loop(layer, sequences, initial_state, mask, training)

    return run


class Keys:
    """Names the calls that one call makes: by their layer, and by how often it has been called."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()

    def next(self, call: Call) -> Any:
        self.counts[name := (id(call.layer), call.name)] += 1
        return name, self.counts[name]


@dataclass
class Record:
    """One call in one trial."""

    call: Call
    given: Flat
    result: Nest = None
    made: Flat = field(default_factory=list)
    erased: list[bool] = field(default_factory=list)  # which of the given leaves lost their masks
    children: dict[Any, "Record"] = field(default_factory=dict)


def record(run: Callable[[], Any]) -> Record:
    def into(found: dict[Any, Record]) -> Listener:
        keys = Keys()

        def visit(call: Call) -> Any:
            if is_traced():  # in a loop or a branch of the model's own, tensors have no values
                return call.run()
            found[keys.next(call)] = new = Record(call, flatten(call.arguments))
            with listening(into(new.children) if call.name == LAYER_CALL else None):
                new.result = call.run()
            new.made = flatten(new.result)
            masks = zip(new.given[1::2], flatten(call.arguments)[1::2], strict=True)
            new.erased = [before is not None and after is None for before, after in masks]
            return new.result

        return Listener(is_a_site, visit)

    roots: dict[Any, Record] = {}
    with listening(into(roots)):
        run()
    return next(iter(roots.values()))


@dataclass(eq=False)
class Site:
    """One call, as all the trials show it."""

    number: int
    method: str  # its name
    layer: Any
    parent: "Site | None"
    given: list[Any]  # a `Role`, or None, for each entry of the flattened arguments
    erased: list[bool]
    # Which leaves of its arguments are the length, as a number. None if others depend on it too.
    lengths_at: tuple[int, ...] | None
    example: Nest  # its result in the trial
    made: list[Any] = field(default_factory=list)
    children: dict[Any, "Site"] = field(default_factory=dict)
    strategy: Any = None  # None to run its own code on the one position
    remark: str = ""  # why it is recomputed, or why its own `step` is not used
    has_tried_own_cache: bool = False

    def copy(self, parent: "Site | None" = None) -> "Site":
        twin = replace(self, parent=parent)
        twin.children = {key: child.copy(twin) for key, child in self.children.items()}
        return twin

    def in_use(self) -> Iterable["Site"]:
        """Itself, and those below it that are still called."""
        yield self
        for child in self.children.values() if self.strategy is None else ():
            yield from child.in_use()


def visiting(sites: dict[Any, Site], handle: Callable[[Site, Call], Any]) -> Any:
    """Inside, `handle` stands in for the calls that are these `sites`."""
    keys = Keys()

    def visit(call: Call) -> Any:
        site = sites.get(keys.next(call))
        return call.run() if site is None else handle(site, call)

    return listening(Listener(is_a_site, visit))
