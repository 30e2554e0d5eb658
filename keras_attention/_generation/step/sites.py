"""The tree of calls that a model makes, and a listener that stands in for them one by one."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import layers, tree

from keras_attention._backend.keras_private import CHECK_OF_INPUTS, WEIGHING_METHODS, view
from keras_attention._backend.modes import is_traced
from keras_attention._backend.tensors import Nest
from keras_attention._base.attention_base import AttentionBase
from keras_attention._generation.step.roles import Flat, flatten
from keras_attention._hooks.keras_tap import MULTI_HEAD
from keras_attention._hooks.patching import Method, functions_as_python, holding, intercepting
from keras_attention._hooks.tap import Call
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._search.exporting import EXPORT

Visit = Callable[[Method, Call], Any]
VISIT: ContextVar[Visit | None] = ContextVar("visit", default=None)
CALLS = [(layers.Layer, "__call__"), (keras.Operation, "__call__")]
# Where, inside a layer, positions are mixed in a way that is known.
ATTENTION, DECODER = (AttentionBase, "call"), (AttentionRNN, "call")
KERAS_ATTENTION = [(kind, WEIGHING_METHODS[0]) for kind in MULTI_HEAD]
RECURRENCE = [(kind, "inner_loop") for kind in (layers.RNN, layers.GRU, layers.LSTM)]


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Inside, calls go to the thread's listener, and models take any length."""

    def stand_in_for(point: Method) -> Callable[..., Any]:
        def stand_in(method: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if point in RECURRENCE:
                method = with_cudnn_where_safe(method)
            is_heard_already = point[0] is keras.Operation and isinstance(layer, layers.Layer)
            if (visit := VISIT.get()) is None or is_heard_already:
                return method(layer, *args, **kwargs)
            with holding(VISIT, None):
                return visit(point, Call.of(method, layer, args, kwargs))

        return stand_in

    with contextlib.ExitStack() as stack:
        for point in (*CALLS, ATTENTION, DECODER, *KERAS_ATTENTION, *RECURRENCE):
            stack.enter_context(intercepting(*point, stand_in_for(point)))
        stack.enter_context(intercepting(*CHECK_OF_INPUTS, lambda *_: None))
        stack.enter_context(functions_as_python())
        yield


def with_cudnn_where_safe(inner_loop: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN fails on a mask with an empty row, as a one-token prompt gives, or with a gap.

    An export that holds its operation would not run on a CPU.
    """

    @functools.wraps(inner_loop)
    def run(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        layer = layer if mask is None and not EXPORT.get() else view(layer, use_cudnn=False)
        return inner_loop(layer, sequences, initial_state, mask, training)

    return run


class Keys:
    """Names the calls that one call makes: by their layer, and by how often it has been called."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()

    def next(self, point: Method, call: Call) -> Any:
        self.counts[name := (id(call.layer), point)] += 1
        return name, self.counts[name]


@dataclass
class Record:
    """One call in one trial."""

    point: Method
    call: Call
    given: Flat
    result: Nest = None
    made: Flat = field(default_factory=list)
    erased: list[bool] = field(default_factory=list)  # which of the given leaves lost their masks
    children: dict[Any, "Record"] = field(default_factory=dict)

    @property
    def settings(self) -> list[Any]:
        """The numbers among its arguments, of which one may be the length."""
        return [x for x in tree.flatten(self.call.arguments) if isinstance(x, int | float)]


def record(run: Callable[[], Any]) -> Record:
    def into(found: dict[Any, Record]) -> Visit:
        keys = Keys()

        def visit(point: Method, call: Call) -> Any:
            if is_traced():  # in a loop or a branch of the model's own, tensors have no values
                return call.run()
            found[keys.next(point, call)] = new = Record(point, call, flatten(call.arguments))
            with holding(VISIT, into(new.children) if point in CALLS else None):
                new.result = call.run()
            new.made = flatten(new.result)
            masks = zip(new.given[1::2], flatten(call.arguments)[1::2], strict=True)
            new.erased = [before is not None and after is None for before, after in masks]
            return new.result

        return visit

    roots: dict[Any, Record] = {}
    with holding(VISIT, into(roots)):
        run()
    return next(iter(roots.values()))


@dataclass(eq=False)
class Site:
    """One call, as all the trials show it."""

    number: int
    point: Method
    layer: Any
    parent: "Site | None"
    given: list[Any]  # a `Role`, or None, for each entry of the flattened arguments
    erased: list[bool]
    knows_length: bool  # by an argument that is no tensor
    made: list[Any] = field(default_factory=list)
    children: dict[Any, "Site"] = field(default_factory=dict)
    strategy: Any = None  # None to run its own code on the one position

    def in_use(self) -> Iterable["Site"]:
        """Itself, and those below it that are still called."""
        yield self
        for child in self.children.values() if self.strategy is None else ():
            yield from child.in_use()


def visiting(sites: dict[Any, Site], handle: Callable[[Site, Call], Any]) -> Any:
    """Inside, `handle` stands in for the calls that are these `sites`."""
    keys = Keys()

    def visit(point: Method, call: Call) -> Any:
        site = sites.get(keys.next(point, call))
        return call.run() if site is None else handle(site, call)

    return holding(VISIT, visit)
