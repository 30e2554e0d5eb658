"""All use of Keras's private names. `tests/backend/test_keras_private.py` fails if one moves."""

import contextlib
import inspect
import json
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.models.functional import Functional
from keras.src.saving import serialization_lib
from keras.src.saving.keras_saveable import KerasSaveable

from keras_attention._backend.modes import on_jax, on_tensorflow, tf

__all__ = ["get_keras_mask", "in_stateless_scope", "set_keras_mask"]

Kind = TypeVar("Kind", bound=type)


def sublayers(layer: Any) -> list[Any]:
    """The layers that `layer` holds itself, not those further down."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def put_last(layer: Any, parts: list[Any]) -> None:
    """Moves these sublayers, and so their weights, behind the others."""
    layer._layers.sort(key=lambda part: part in parts)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def handles_of(weights: list[Any]) -> list[Any]:
    """The tensors through which TensorFlow reads them. Replicated weights are left out."""
    variables = (x._value for x in weights)
    return [x.handle for x in variables if not hasattr(x, "distribute_strategy")]


def weights_read_once(layer: Any) -> Any:
    """For a graph's loop, whose gradient would keep a copy of every weight for every step."""
    # A scope would put off making the weights of a part that is not built.
    if not on_tensorflow() or not all(part.built for part in all_layers(layer)):
        return contextlib.nullcontext()
    return WritingThrough(
        [(x, tf.convert_to_tensor(x)) for x in layer.trainable_variables], collect_losses=True
    )


@contextlib.contextmanager
def taking_losses(layers: list[Any]) -> Iterator[list[Any]]:
    """The losses that these layers add inside are taken from them, and put in the list."""
    scope = get_stateless_scope()
    stores = [layer._losses for layer in layers] if scope is None else [scope.losses]
    earlier = {id(x): x for store in stores for x in store}
    taken: list[Any] = []
    yield taken
    for store in stores:
        if new := [x for x in store if id(x) not in earlier]:
            store[:] = [x for x in store if id(x) in earlier]
            taken += new
    for layer in layers if taken else ():  # or a later loss could be given one of their ids
        layer._loss_ids.difference_update(map(id, taken))


class WritingThrough(keras.StatelessScope):
    """Other variables are read, and all are assigned, as they are outside it."""

    def get_current_value(self, variable: Any) -> Any:
        value, outer = super().get_current_value(variable), self.original_scope
        return outer.get_current_value(variable) if value is None and outer else value

    def add_update(self, update: Any) -> None:
        self.__exit__()
        update[0].assign(update[1])
        self.__enter__()


def take_inputs_unconverted(layer: Any) -> None:
    """As Keras's text layers do: strings are no tensors of other backends."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def serialize_part(layer: Any) -> Any:
    """A sublayer's config, by which it loads as one layer however many others hold it."""
    # While saving, Keras marks a config as shared from the second time that it sees the layer.
    # It also marks the first, but by then the holder's config has a copy of that one.
    keras.saving.serialize_keras_object(layer)
    return keras.saving.serialize_keras_object(layer)


def deserialize_part(config: dict[str, Any]) -> Any:
    """The inverse of `serialize_part`. In files of 0.1.0 the first holder has no mark."""
    content = re.sub(r', "shared_object_id": \d+', "", json.dumps(config, default=str))
    if "shared_object_id" in config and (first := serialization_lib.get_shared_object(content)):
        return first
    layer = keras.saving.deserialize_keras_object(config)
    if "shared_object_id" not in config:
        serialization_lib.record_object_after_deserialization(layer, content)
    return layer


class SavedPart(KerasSaveable):
    """As an attribute of a layer, it has a group of its own in weight files. It is no layer."""

    def _obj_type(self) -> str:
        return "Layer"


def set_quantization_config(dense: Any, config: Any) -> None:
    """On a layer that is int8 or int4 already, where it only decides how inputs are rounded."""
    dense.quantization_config, dense.inputs_quantizer = config, config.activation_quantizer


# Keras's attention layers.

# Of the multi-head layers: from projections to the mix, and from scores to weights. Of `Attention`.
WEIGHING_METHODS = ("_compute_attention", "_masked_softmax", "_apply_scores")


def dot_product_attention_of_backend() -> tuple[Any, str]:
    """The module and the name of the function that `keras.ops.dot_product_attention` calls."""
    return getattr(backend, "ops", backend).nn, "dot_product_attention"  # 3.16 has added `ops`


def is_a_graph(layer: Any) -> bool:
    """Whether it only hands tensors from layer to layer, and has no code of its own."""
    return isinstance(layer, Functional | keras.Sequential)


def with_private_names_of_keras(kind: Kind) -> Kind:
    """Code that is written for Keras's layer reads its projections by these names."""
    for name in ("query_dense", "key_dense", "value_dense", "output_dense"):
        setattr(kind, f"_{name}", property(operator.attrgetter(name)))
    return kind


def set_gate(layer: Any, gate: Any) -> None:
    layer._gate_dense = gate  # its name in weight files


def projections(layer: Any) -> dict[str, Any]:
    """Those that one of Keras's multi-head layers, or ours, has so far."""
    roles = ("query", "key", "gate", "value", "output")
    found = {role: getattr(layer, f"_{role}_dense", None) for role in roles}
    return {role: dense for role, dense in found.items() if dense is not None}


def window_of(layer: Any) -> int | None:
    """Of one of Keras's multi-head layers, which older versions give no window, or of ours."""
    names = {
        keras.layers.MultiHeadAttention: "_sliding_window",
        keras.layers.GroupQueryAttention: "sliding_window",
    }
    kind = next((kind for kind in names if isinstance(layer, kind)), None)
    if kind and "sliding_window" not in inspect.signature(kind.__init__).parameters:
        return None
    window: int | None = getattr(layer, names.get(kind, "sliding_window"))
    return window


def with_attributes(layer: Any, **changes: Any) -> Any:
    """The layer, with its own weights, but with some other attributes."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), **changes)
    return twin


def unfused(layer: Any) -> Any:
    """The layer, but computing weights, as a layer with dropout does. It drops none."""
    return with_attributes(layer, _dropout=1.0, dropout=1.0)


CHECK_OF_INPUTS = (keras.layers.Layer, "_assert_input_compatibility")

# Copying a layer without its config, which many a user's layer lacks.

Copy = Callable[[Any], Any]
# Bound to one object, or left by `compile` and `fit`.
NOT_COPIED = {
    *("build", "quantize", "_tracker", "_tracked", "_torch_params", "_compile_config"),
    *("optimizer", "history", "train_function", "test_function", "predict_function"),
    *("_compiled_trainable_state", "_eval_epoch_iterator"),
}


def copy_remat_mode(twin: Any, layer: Any) -> None:
    """What `keras.RematScope` left on `layer` when it was made."""
    twin._remat_mode = layer._remat_mode


def tf_function_options(function: Any) -> dict[str, Any]:
    """The arguments that `tf.function` was given."""
    private = ("autograph", "jit_compile", "reduce_retracing", "experimental_autograph_options")
    options = {name: getattr(function, f"_{name}") for name in private}
    return {**options, "input_signature": function.input_signature}


def retrack(owner: Any) -> None:
    """After the lists in which a layer or a metric tracks its parts have been rewritten."""
    for name, (_, store) in owner._tracker.config.items():
        owner._tracker.stored_ids[name] = set(map(id, store))


def replace_sublayer(layer: Any, old: Any, new: Any) -> None:
    """In a built `layer`. The weights of `new` take the place of those of `old` in its order."""
    members = dict.fromkeys(new if x is old else x for x in layer._layers)
    layer._tracker.unlock()
    for name, value in attributes(layer).items():
        if value is old:
            setattr(layer, name, new)
    layer._layers[:] = members
    retrack(layer)
    layer._post_build()
    layer._lock_state()


def attributes(layer: Any) -> dict[str, Any]:
    return {**vars(layer), **vars(layer).get("_modules", {})}  # PyTorch keeps sublayers apart


def copy_operation(twin: Any, operation: Any) -> None:
    """Makes a `twin` from `__new__` the same operation, outside any graph."""
    own = {name: x for name, x in vars(operation).items() if not name.startswith("_self_")}
    vars(twin).update(own, _inbound_nodes=[], _outbound_nodes=[])


def copy_layer(twin: Any, layer: Any, copy: Copy) -> None:
    """Gives a `twin` from `__new__` fresh book-keeping, and a `copy` of all else in `layer`."""
    if isinstance(layer, Functional):
        inputs = keras.tree.map_structure(lambda x: copy(x._keras_history[0]).output, layer.input)
        outputs = layer._run_through_graph(
            inputs, copy, lambda operation, *args, **kw: operation(*copy(args), **copy(kw))
        )
        Functional.__init__(twin, inputs, outputs, name=layer.name)
    else:
        base = keras.Model if isinstance(layer, keras.Model) else keras.layers.Layer
        base.__init__(twin, name=layer.name)

    of_any_layer, stores = vars(keras.layers.Layer(name="any")), layer._tracker.config
    fresh = NOT_COPIED | {
        name
        for name in vars(twin)
        if name not in of_any_layer
        or name.startswith("_self_")  # TensorFlow's
        or (of_any_layer[name] in ([], {}, set()) and name != "_layers")
    }
    twin._tracker.unlock()
    for name, value in attributes(layer).items():
        is_store = any(value is store for _, store in stores.values())
        if name not in fresh and not is_store:
            setattr(twin, name, copy(value))
    for name, (_, store) in stores.items():  # which hold the order of the weights
        twin._tracker.config[name][1][:] = copy(store)
    retrack(twin)
    if on_jax() and hasattr(layer, "make_generate_function"):
        twin.generate_function = None  # `jax.jit` cannot be copied, and keras-hub makes it anew
    if layer.built:
        twin._post_build()
    if layer._tracker.locked:
        twin._lock_state()


class TracksListedParts:
    """Shows `tf.train.Checkpoint` and `tf.saved_model.save` the parts that Keras hides from them.

    Those are the layers in a list, such as stacked cells, and the state of a seed generator.
    """

    def _trackable_children(self: Any, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        seen = {id(x) for x in children.values()}
        listed = [x for x in sublayers(self) if id(x) not in seen]
        for stack in all_layers(self):
            listed += stack.cells if isinstance(stack, keras.layers.StackedRNNCells) else []
        children |= {f"listed_{i}": x for i, x in enumerate(listed)}
        if save_type == "savedmodel":  # checkpoints have never held these, and must still load
            seeds = [seed for layer in all_layers(self) for seed in layer._seed_generators]
            children |= {f"seed_{i}": x.state.value for i, x in enumerate(seeds)}
        return children
