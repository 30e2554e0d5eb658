"""The tree of calls that a model makes, and a listener that stands in for them one by one."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import layers, ops

from keras_attention._backend.keras_private import (
    CHECK_OF_INPUTS,
    WEIGHING_METHODS,
)
from keras_attention._backend.modes import is_traced
from keras_attention._backend.operations import arithmetic_functions, watching
from keras_attention._backend.tensors import Nest, Tensor, is_floating
from keras_attention._base.attention_base import AttentionBase
from keras_attention._hooks.keras_tap import MULTI_HEAD
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import LISTENER, Call, Listener, hear, listening, tapping
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._stepping.dataflow import POSITIONS, Dataflow, Label
from keras_attention._stepping.rnn_loop import portable
from keras_attention._stepping.roles import Flat, flatten

# The names of the methods whose calls are sites.
LAYER_CALL, OWN_CALL, RECURRENCE, ARITHMETIC = "__call__", "call", "inner_loop", "arithmetic"
KERAS_ATTENTION = WEIGHING_METHODS[0]


@contextlib.contextmanager
def tapping_every_call() -> Iterator[None]:
    """Inside, a listener can hear each layer and operation, and models take any length."""

    def hear_operation(method: Any, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, layers.Layer):  # which has been heard already
            return method(operation, *args, **kwargs)
        return hear(method, operation, *args, **kwargs)

    def hear_loop(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hear(portable(method), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        attention = [(kind, KERAS_ATTENTION) for kind in MULTI_HEAD]
        stack.enter_context(tapping([(layers.Layer, LAYER_CALL), *attention]))
        stack.enter_context(intercepting(keras.Operation, LAYER_CALL, hear_operation))
        for kind in (layers.RNN, layers.GRU, layers.LSTM):
            stack.enter_context(intercepting(kind, RECURRENCE, hear_loop))
        for function in arithmetic_functions():
            stack.enter_context(intercepting(*function, hear_arithmetic))
        stack.enter_context(intercepting(*CHECK_OF_INPUTS, lambda *_: None))
        stack.enter_context(listening(None))
        yield


def hear_arithmetic(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A sum or a product of two tensors, by which a layer may join its data with a table.

    The calling code stands for the layer. Other code may then differ between eager and graph mode.
    """
    arrays = (
        ops.is_tensor(x) and (getattr(x, "ndim", 0) or 0) > 1 and is_floating(x) for x in args
    )
    if LISTENER.get() is None or kwargs or not all(arrays):
        return function(*args, **kwargs)
    return hear(arithmetic, sys._getframe(2).f_code, function, *args)


def arithmetic(code: Any, function: Any, *operands: Tensor) -> Tensor:
    return function(*operands)


def is_a_site(layer: Any, method: str, with_arithmetic: bool) -> bool:
    """Any layer's call is, and so is each place where positions are mixed in a known way."""
    if method == OWN_CALL:
        return isinstance(layer, AttentionBase | AttentionRNN)
    if method == ARITHMETIC:
        return with_arithmetic
    return method in (LAYER_CALL, KERAS_ATTENTION, RECURRENCE)


def is_stock(layer: Any) -> bool:
    """Whether its code is Keras's or this package's, which decides nothing by the length."""
    code = type(layer).call if isinstance(layer, keras.Model) else type(layer)
    package = code.__module__.partition(".")[0]
    return package in ("keras", "keras_attention") and not isinstance(layer, layers.Lambda)


def is_position_wise(layer: Any, label: Label | None) -> bool:
    """For the layers of Keras's whose operations do not show it, on an input with this label."""
    if not (is_stock(layer) and label and label.axis):
        return False
    if isinstance(layer, layers.TimeDistributed):
        return label.axis.number < 2
    window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if not isinstance(window, tuple) or getattr(layer, "data_format", "") != "channels_last":
        return False
    return (1, *window, 0)[label.axis.number] == 1 and not isinstance(layer, layers.RNN)


class Keys:
    """Names the calls that one call makes: by their layer, and by how often it has been called."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()

    def next(self, call: Call) -> Any:
        self.counts[name := (id(call.layer), call.name)] += 1
        return name, self.counts[name]


@dataclass(eq=False)
class Record:
    """One call in one pass."""

    call: Call
    given: Flat
    result: Nest = None
    made: Flat = field(default_factory=list)
    erased: list[bool] = field(default_factory=list)  # which of the given leaves lost their masks
    children: dict[Any, "Record"] = field(default_factory=dict)
    labels: list[Label | None] = field(default_factory=list)  # of `given`
    made_labels: list[Label | None] = field(default_factory=list)

    def walk(self) -> Iterator["Record"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def record(run: Callable[[], Any], flow: Dataflow | None = None) -> Record:
    """With a `flow` whose inputs have their labels, the records get the labels of their tensors."""

    def into(found: dict[Any, Record], with_arithmetic: bool) -> Listener:
        keys = Keys()

        def visit(call: Call) -> Any:
            if is_traced():  # in a loop or a branch of the model's own, tensors have no values
                return call.run()
            found[keys.next(call)] = new = Record(call, flatten(call.arguments))
            inside = into(new.children, not is_stock(call.layer))
            with following(flow, new), listening(inside if call.name == LAYER_CALL else None):
                new.result = call.run()
                new.made = flatten(new.result)
            masks = zip(new.given[1::2], flatten(call.arguments)[1::2], strict=True)
            new.erased = [before is not None and after is None for before, after in masks]
            return new.result

        return Listener(functools.partial(is_a_site, with_arithmetic=with_arithmetic), visit)

    roots: dict[Any, Record] = {}
    watch = contextlib.nullcontext() if flow is None else watching(flow.see, intercepting)
    with watch, listening(into(roots, False)):
        run()
    return next(iter(roots.values()))


@contextlib.contextmanager
def following(flow: Dataflow | None, new: Record) -> Iterator[None]:
    """Inside, operations count as those of this call, unless its way with positions is known."""
    if flow is None:
        yield
        return
    new.labels, outer = [flow[x] for x in new.given], flow.call
    is_known = new.call.name not in (LAYER_CALL, ARITHMETIC) or (
        is_position_wise(new.call.layer, next(filter(None, new.labels), None))
    )
    flow.call = None if outer is None or is_known else new
    try:
        yield
    finally:
        flow.call = outer
    if outer is not None and (new.call.name != ARITHMETIC or joins_a_table(new)):
        flow.leave(new.given, new.made, is_followed=not is_known)
    new.made_labels = [flow[x] for x in new.made]


def joins_a_table(call: Record) -> bool:
    return POSITIONS in call.labels and any(x and x.axis for x in call.labels)


@dataclass(eq=False)
class Site:
    """One call, as all the trials show it."""

    number: int
    method: str  # its name
    layer: Any
    parent: "Site | None"
    given: list[Any]  # a `Role`, or None, for each entry of the flattened arguments
    # Which leaves of its arguments are the length, as a number. None if others depend on it too.
    lengths_at: tuple[int, ...] | None
    record: Record  # in the trial's whole pass
    flow: Record  # in the pass whose operations were followed
    made: list[Any] = field(default_factory=list)
    mixes: str = ""  # how its own code may mix positions, on the way to the outputs
    children: dict[Any, "Site"] = field(default_factory=dict)
    first_strategy: Any = None  # which tells what kind of call it is
    strategy: Any = None  # None to run its own code on the one position
    remark: str = ""  # why it is recomputed, or why its own `step` is not used
    has_tried_own_cache: bool = False

    def copy(self, parent: "Site | None" = None) -> "Site":
        twin = replace(self, parent=parent)
        twin.children = {key: child.copy(twin) for key, child in self.children.items()}
        return twin

    @property
    def example(self) -> Nest:
        return self.record.result

    def label_of(self, argument: str) -> Label | None:
        x = self.flow.call.arguments.get(argument)
        found = (y for z, y in zip(self.flow.given, self.flow.labels, strict=True) if z is x)
        return next(found, None)

    def walk(self) -> Iterator["Site"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def ancestors(self) -> Iterator["Site"]:
        if self.parent:
            yield from (self.parent, *self.parent.ancestors())

    @property
    def is_in_use(self) -> bool:
        return all(x.strategy is None for x in self.ancestors())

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

    with_arithmetic = any(x.method == ARITHMETIC for x in sites.values())
    return listening(Listener(functools.partial(is_a_site, with_arithmetic=with_arithmetic), visit))
