"""Keras's private names for the graph of a functional model, and for a call that is under way."""

import gc
import graphlib
from collections.abc import Callable
from typing import Any

import keras
from keras import tree
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.models.functional import Functional
from keras.src.ops.symbolic_arguments import SymbolicArguments

from keras_attention._backend.tensors import Tensor


def node_of(x: Any) -> Any:
    """The call that made a symbolic tensor, or None."""
    operation, index, _ = getattr(x, "_keras_history", (None, 0, 0))
    return None if operation is None else operation._inbound_nodes[index]


def readers_of(x: Tensor) -> list[Any]:
    nodes = node_of(x).operation._outbound_nodes
    return [node for node in nodes if any(x is given for given in node.input_tensors)]


def nodes_before(tensors: list[Tensor], stop: Callable[[Tensor], bool]) -> list[Any]:
    """The nodes that lead to `tensors`, each after its inputs', back to where `stop` holds."""

    def makers(tensors: list[Tensor]) -> list[Any]:
        return [node_of(x) for x in tensors if node_of(x) and not stop(x)]

    parents, waiting = {}, makers(tensors)
    while waiting:
        if (node := waiting.pop()) not in parents:
            parents[node] = makers(node.input_tensors)
            waiting += parents[node]
    return [*graphlib.TopologicalSorter(parents).static_order()]


def is_same_expression(x: Any, y: Any) -> bool:
    """Whether the same `keras.ops` compute both from the same tensors and constants.

    `is` would not do, because a copied or loaded graph computes each mask twice.
    """
    if x is y:
        return True
    one, other = node_of(x), node_of(y)
    if one is None or other is None:  # a constant
        return one is other and repr(x) == repr(y)
    kind = type(one.operation)
    if issubclass(kind, keras.Layer) or kind is not type(other.operation):
        return False
    given = [tree.flatten([n.arguments.args, n.arguments.kwargs]) for n in (one, other)]
    return len(given[0]) == len(given[1]) and all(map(is_same_expression, *given))


def set_arguments(node: Any, args: Any, kwargs: Any) -> None:
    node.arguments = SymbolicArguments(*args, **kwargs)


def is_finished(node: Any) -> bool:
    """Whether a model has been made of the node. Keras keeps no link from a node to its models."""
    if hasattr(node, "is_a_copy"):
        return True
    kinds = [keras.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    graphs = (x for x in gc.get_referrers(*kinds) if type(x) in kinds)  # each refers to its class
    levels = (level for x in graphs for level in vars(x).get("_nodes_by_depth", {}).values())
    return any(node in level for level in levels)


def copy_graph(model: Any, inputs: Callable[[], Any]) -> Any:
    """The outputs of a copy of a functional or Sequential model's graph. None for other layers."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if not isinstance(graph, Functional):
        return None

    def copy(operation: Any, *args: Any, **kwargs: Any) -> Any:
        count, outputs = len(operation._inbound_nodes), operation(*args, **kwargs)
        for node in operation._inbound_nodes[count:]:
            node.is_a_copy = True
        return outputs

    given = inputs()
    if isinstance(given, dict) and not isinstance(graph.input, dict):
        given = [given[x.name] for x in graph.inputs]
    return tree.flatten(graph._run_through_graph(given, lambda x: x, copy))


def outermost_call() -> Any:
    """An object that lasts as long as the outermost layer's call. None while shapes are inferred.

    JAX's training step enters a model by `stateless_call`, which only has a scope.
    """
    if in_symbolic_scope():
        return None
    return global_state.get_global_attribute("current_call_ctx") or get_stateless_scope()


def is_a_node_of(call: Any, layer: Any) -> bool:
    """Whether the `outermost_call` is of a model in whose own graph `layer` stands."""
    model = getattr(call, "entry_layer", None)
    return bool(layer._inbound_nodes) and (model is None or layer in getattr(model, "layers", ()))
