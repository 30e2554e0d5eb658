"""Moves work that depends on weights alone out of a loop, while the loop is traced.

Such work is a cast for mixed precision, the unpacking of int4, or the merging of LoRA. It stands in
the layers' own code, and neither XLA on a CPU nor TensorFlow's optimizer moves it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from keras import tree

from keras_attention._backend.modes import is_abstract, is_traced, on_jax, tf
from keras_attention._backend.operations import Intercepting
from keras_attention._backend.tensors import Nest


def hoisting(weights: list[Any], intercepting: Intercepting) -> Any:
    """A context for loops that do not change `weights`."""
    if on_jax():
        import jax

        return intercepting(jax.lax, "while_loop", hoisting_loop_of_jax)
    if not is_traced():
        return contextlib.nullcontext()
    from tensorflow.python.framework import op_def_library

    return intercepting(op_def_library, "_apply_op_helper", Hoister(weights))


class Hoister:
    """Sees each operation that TensorFlow makes, and makes some of them in the outer graph."""

    def __init__(self, weights: list[Any]) -> None:
        self.outer = tf.compat.v1.get_default_graph()
        variables = (getattr(x, "_value", None) for x in weights)
        # By their ids, which stay valid since the tensors are kept. Replicas have several handles.
        self.from_weights = {
            id(x.handle): x.handle for x in variables if type(x).__name__ == "ResourceVariable"
        }

    def __call__(self, make: Any, kind: str, name: str | None = None, **arguments: Any) -> Any:
        inside = getattr(tf.compat.v1.get_default_graph(), "outer_graph", None) is self.outer
        tensors = [x for x in tree.flatten(arguments) if tf.is_tensor(x)] if inside else []
        others = [x for x in tensors if id(x) not in self.from_weights]
        if len(others) == len(tensors) or any(tf.get_static_value(x) is None for x in others):
            return make(kind, name, **arguments)

        def outside(x: Any) -> Any:
            is_constant = any(x is other for other in others)
            return tf.constant(tf.get_static_value(x), x.dtype) if is_constant else x

        with self.outer.as_default():
            *_, outputs = made = make(kind, name, **tree.map_structure(outside, arguments))
        self.from_weights |= {id(x): x for x in outputs}
        return made


def hoisting_loop_of_jax(loop: Any, go_on: Any, body: Callable[[Nest], Nest], start: Nest) -> Nest:
    if not is_abstract(start):
        return loop(go_on, body, start)
    import jax
    from jax.extend.core import Literal

    closed, result = jax.make_jaxpr(body, return_shape=True)(start)
    whole, before, inside = closed.jaxpr, [], []
    known = dict.fromkeys(whole.constvars)
    for step in whole.eqns:
        if not step.effects and all(isinstance(x, Literal) or x in known for x in step.invars):
            before.append(step)
            known |= dict.fromkeys(step.outvars)
        else:
            inside.append(step)
    used = [x for step in inside for x in step.invars] + whole.outvars
    used = [*dict.fromkeys(x for x in used if not isinstance(x, Literal) and x in known)]
    values = jax.core.eval_jaxpr(whole.replace(invars=[], eqns=before, outvars=used), closed.consts)
    rest = whole.replace(constvars=used, eqns=inside)

    def lighter_body(state: Nest) -> Nest:
        flat = jax.core.eval_jaxpr(rest, values, *jax.tree.leaves(state))
        return jax.tree.unflatten(jax.tree.structure(result), flat)

    return loop(go_on, lighter_body, start)
