"""One pass at a text's real length, for what no operation of a short pass shows.

Python code can decide by the length, a table of positions ends, a mask that is built by hand may
hold a window, and a layer's own cache may go wrong far from the start. Only the calls that could do
so are run. The others give their results from the short trial, drawn out to the length.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers, ops

from keras_attention._backend.modes import is_abstract
from keras_attention._backend.operation_kinds import COPIES, SPREADS
from keras_attention._backend.operations import EagerOp, watching
from keras_attention._backend.tensors import Tensor, as_int32, is_floating
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.plan import Plan
from keras_attention._stepping.roles import Flat, agree_at, close, flatten, picked, refill, values
from keras_attention._stepping.sites import ARITHMETIC, LAYER_CALL, Site, is_stock
from keras_attention._stepping.strategies.declared import DeclaredStep
from keras_attention._stepping.strategies.general import ComputeOnce
from keras_attention._stepping.trial import DIFFERS, Faults, in_one_line
from keras_attention._stepping.wiring import kind_of


def sites_that_see_the_length(model: SequenceModel, plan: Plan) -> set[Site]:
    """With every call that holds one."""
    of_inputs = [x for own in (model.embeddings or {}).values() for x in own]

    def sees(site: Site) -> bool:
        if isinstance(site.layer, layers.Embedding) and site.record.given[0] is not None:
            # One that is given floats is called in reverse, to make logits.
            return site.layer not in of_inputs and not is_floating(site.record.given[0])
        has_table = any(x and x.time and (len(x.time) > 1 or not x.varies) for x in site.given)
        has_own_code = not is_stock(site.layer) and site.method == LAYER_CALL
        takes_a_mask = has_table and any(x.method != LAYER_CALL for x in site.children.values())
        return has_own_code or takes_a_mask or isinstance(site.strategy, DeclaredStep)

    def below(site: Site) -> set[Site]:
        has_time = any(x and x.time for x in (*site.given, *site.made))
        if isinstance(site.strategy, ComputeOnce) and not has_time and site.lengths_at == ():
            return set()
        found = set[Site]().union(*map(below, site.children.values()))
        return found | {site} if found or sees(site) else found

    return below(plan.root)


class LongTrial:
    """The pass over one row of `length` tokens. `steps` are the sizes of the last steps to try."""

    def __init__(self, model: SequenceModel, plan: Plan, length: int, steps: list[int]) -> None:
        self.model, self.length, self.steps = model, length, steps
        self.error, self.faults = "", Faults()
        # Of each argument and result, in the order of the pass, with the site that answers for it.
        self.beginnings: list[tuple[Site, list[np.ndarray]]] = []
        self.operations: dict[Site, Counter[str]] = defaultdict(Counter)
        self._running: Site | None = None
        self._seeing = sites_that_see_the_length(model, plan)
        # After the trial's own positions, each lasts a while, so far keys differ from near ones.
        at, short = np.arange(length), model.trial_length
        self._origins = np.where(at < short, at, at * short // length)
        last = max((x for x in plan.root.in_use() if x in self._seeing), key=lambda x: x.number)
        while last.parent and not all(is_stock(x.layer) for x in last.ancestors()):
            last = last.parent
        with watching(self._see, intercepting), intercepting(layers.Embedding, "call", look_up):
            try:
                plan.whole(model.on(model.trial_tokens[:1, self._origins]), self._watch, last)
            except Exception as error:  # of any kind, as it is the user's code
                self.error = f"On {length:,} positions it raised {in_one_line(error)}"

    def first_change(self, short: "LongTrial") -> Site | None:
        """The call whose first positions are not as in a shorter pass."""
        for (site, ours), (_, theirs) in zip(self.beginnings, short.beginnings, strict=False):
            pairs = zip(ours, theirs, strict=False)
            if not all(close(x, y, self.model.tolerance) for x, y in pairs):
                return site
        return None

    def faults_beside(self, short: "LongTrial") -> Faults:
        other = [x for x, own in self.operations.items() if own != short.operations[x]]
        return dict.fromkeys(other, "runs other operations on a longer input") | self.faults

    def _see(self, op: EagerOp) -> None:
        # A backend copies, broadcasts and counts only where it must, and JAX traces each new shape.
        is_work = op.inputs and any(len(x.shape) > 1 and not is_abstract(x) for x in op.outputs)
        if self._running and is_work and kind_of(op) not in COPIES | SPREADS:
            self.operations[self._running][op.name] += 1

    def _watch(self, site: Site, call: Call, run: Callable[[], Any]) -> Any:
        outer, self._running = self._running, None
        strategy = site.strategy if site.is_in_use else None
        self._note(site.parent or site, site.given, flatten(call.arguments))
        if reason := strategy and strategy.unsupported_argument(call):
            self.faults[site] = reason
        is_known = all(x.causal and len(x.time) <= x.varies for x in site.made if x)
        if strategy and strategy.needs_long_trial(site):
            result = self._with_last_steps(site, call)
        elif is_known and site not in self._seeing and site.method != ARITHMETIC:
            result = refill(site.example, [*map(self._drawn_out, site.record.made, site.made)])
        else:
            is_own_code = site.is_in_use and not strategy and not is_stock(site.layer)
            self._running = site if is_own_code else None
            result, self._running = run(), None
        self._note(site, site.made, flatten(result))
        self._running = outer
        return result

    def _note(self, site: Site, roles: list[Any], flat: Flat) -> None:
        pairs = zip(flat, roles, strict=False)
        found = [(values(x), y) for x, y in pairs if x is not None and y and y.causal and y.time]
        if site in self._seeing and any(np.isnan(x).any() for x, _ in found):
            raise ValueError(f"'{site.layer.name}' gives NaN.")  # as JAX does past a table's end
        short = self.model.trial_length
        self.beginnings.append((site, [role.start(x, short).copy() for x, role in found]))

    def _drawn_out(self, x: Tensor, role: Any) -> Tensor:
        if x is None or role is None:
            return x
        x = x[:1] if role.batched else x
        return functools.reduce(lambda y, axis: ops.take(y, self._origins, axis=axis), role.time, x)

    def _with_last_steps(self, site: Site, call: Call) -> Any:
        """The call's result. Its strategy then steps through the last positions."""
        given, start = flatten(call.arguments), max(self.length - sum(self.steps), 0)
        whole = flatten(result := call.run())
        # What an earlier block hands on from its cache has all the keys, on its last such axis.
        pairs = zip(site.given, site.strategy.reads(site), strict=True)
        roles = [x if is_read or not x else x._replace(time=x.time[:-1]) for x, is_read in pairs]
        try:
            refill(call.arguments, given)  # which puts back any masks that the call has erased
            _, cache = site.strategy.prefill(site, call, as_int32(np.array([start])), self.length)
            for steps in self.steps if start else ():
                at, start = start + np.arange(steps)[None], start + steps
                chunk = refill(call.arguments, picked(roles, given, as_int32(at)))
                found, state = site.strategy.step(
                    site, call._replace(arguments=chunk), cache, as_int32(at)
                )
                cache = cache._replace(state=state)
                if not agree_at(
                    flatten(found), whole, site.strategy.gives(site), at, self.model.tolerance
                ):
                    self.faults[site] = f"{DIFFERS}, at position {start:,}"
        except Exception as error:  # of any kind, as it is the user's code
            self.faults[site] = f"raised {in_one_line(error)}"
        return result


def look_up(call: Any, embedding: Any, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Past its table, a lookup on a GPU gives zeros in TensorFlow, and ruins PyTorch's process."""
    if not is_abstract(ids) and values(ids).max(initial=0) >= embedding.input_dim:
        raise IndexError(f"'{embedding.name}' has {embedding.input_dim} rows.")
    return call(embedding, ids, *args, **kwargs)
