"""A model's inputs: their names and shapes, and the forms in which users give them."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import check_batch
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.tensors import Nest, Tensor, dtype_of, is_floating
from keras_attention._base.layer import is_declared, names_arguments, required_arguments

Path = tuple[Any, ...]
MASK_ENDINGS = ("padding_mask", "attention_mask")
NO_CALL = """'{name}' has no `call`, so it does not say how its parts give logits. Join them in a
model of their own, as its `train_step` does. For an `encoder` and a `decoder`:

    source = keras.Input((None,), dtype="int32")
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model([source, tokens], model.decoder(tokens, model.encoder(source)))
"""


class Inputs:
    """`structure` has a `KerasTensor` for each input. They are numbered as `tree.flatten` does."""

    def __init__(self, layer: Any, structure: Nest, by_name: bool = False) -> None:
        self.layer, self.structure, self.by_name = layer, structure, by_name
        self.paths, self.specs = map(list, zip(*tree.flatten_with_path(structure), strict=True))
        self.names = [x.name for x in self.specs]
        self.seen_sizes: list[int] = []  # of axis 1, in an example of a subclassed model's inputs
        self.arguments = required_arguments(layer)
        # Flattening sorts a dict by its keys, but users count in the order that they wrote.
        listed = tree.flatten([*structure.values()] if isinstance(structure, dict) else structure)
        self.listed = [self.names.index(x.name) for x in listed]

    @classmethod
    def of(cls, layer: Any, example: Nest = None, by_name: bool = False) -> "Inputs":
        """A subclassed model declares no inputs. They are an `example`'s, or those of its build.

        With `by_name`, the inputs of a build are named after the arguments of `call`.
        """
        if is_declared(layer):
            declared = layer.inputs if isinstance(layer, keras.Sequential) else layer.input
            is_single = isinstance(layer, keras.Sequential) and len(declared) == 1
            return cls(layer, declared[0] if is_single else declared)
        if example is None:
            example = built_inputs(layer, by_name)
        if by_name := names_arguments(layer, example):
            parameters = inspect.signature(layer.call).parameters
            example = {name: example[name] for name in parameters if name in example}

        def spec(path: Path, x: Tensor) -> Any:
            is_vector = is_floating(x) and len(x.shape) == 2
            lengths = 1 if is_vector or len(x.shape) not in (2, 3) else 2
            name = "_".join(map(str, path if isinstance(example, dict) else ("inputs", *path)))
            return keras.KerasTensor(
                (None,) * lengths + tuple(x.shape[lengths:]), dtype_of(x), name=name
            )

        specs = [spec(*pair) for pair in tree.flatten_with_path(example)]
        structure = tree.pack_sequence_as(example, specs)
        if isinstance(example, dict):
            structure = {name: structure[name] for name in example}
        inputs = cls(layer, structure, by_name)
        shapes = [x.shape for x in tree.flatten(example)]
        inputs.seen_sizes = [shape[1] for shape in shapes if len(shape) > 1 and shape[1]]
        return inputs

    def can_take(self, example: Nest) -> bool:
        """False if it names other arguments of a subclassed model's `call` than these are."""
        if is_declared(self.layer) or not names_arguments(self.layer, example):
            return True
        return example.keys() == {*(self.names if self.by_name else self.arguments)}

    def may_be_mask(self, i: int) -> bool:
        named = self.names[i], spelled(self.paths[i])
        return len(self.specs[i].shape) == 2 and any(x.endswith(MASK_ENDINGS) for x in named)

    def may_count_positions(self, i: int) -> bool:
        return len(self.specs[i].shape) == 2 and self.names[i].endswith("position_ids")

    def number_of(self, target: Any) -> int:
        """From a name or an index. None is the last input that holds no mask and no positions."""
        if target is None:
            own = [
                i for i in self.listed if not (self.may_be_mask(i) or self.may_count_positions(i))
            ]
            return (own or self.listed)[-1]
        if isinstance(target, int) and -len(self.listed) <= target < len(self.listed):
            return self.listed[target]
        for labels in self._namings():
            if isinstance(target, str) and (target,) in labels:
                return labels.index((target,))
        names = [self.names[i] for i in self.listed]
        checks.refuse("target", f"be one of the inputs {names}, or its index", target)

    def read(
        self, name: str, given: Nest, wanted: Sequence[int], optional: Sequence[int] = ()
    ) -> dict[int, Tensor]:
        """The caller's argument `name`, which holds the `wanted` inputs, by their numbers."""
        given, needed = as_arrays(given), [i for i in wanted if i not in optional]
        found = {path: x for path, x in tree.flatten_with_path(given) if x is not None}
        if any(map(has_key, found)):
            numbered = self._by_keys(name, found, wanted, needed)
        else:
            numbers = wanted if len(found) == len(wanted) else needed
            numbers = sorted(numbers, key=self.listed.index if self.by_name else None)
            if len(found) != len(numbers):
                rule = f"be the model's {[self.names[i] for i in wanted]}"
                checks.refuse(name, rule, [tuple(x.shape) for x in found.values()])
            numbered = dict(zip(numbers, found.values(), strict=True))
        for i, x in numbered.items():
            if len(x.shape) != len(self.specs[i].shape):
                checks.refuse_shape(self.names[i], f"have the shape {self.specs[i].shape}", x.shape)
        last = needed[-1]
        for i, x in numbered.items():
            check_batch(self.names[i], tuple(x.shape), self.names[last], numbered[last].shape)
        return numbered

    def converted(self, i: int, x: Any) -> Tensor:
        dtype = self.specs[i].dtype
        return ops.convert_to_tensor(x, dtype) if dtype == "string" else ops.cast(x, dtype)

    def call(self, flat: list[Tensor]) -> Any:
        inputs = tree.pack_sequence_as(self.structure, flat)
        if self.by_name:
            return self.layer(**inputs, training=False)
        if len(self.arguments) > 1:
            return self.layer(*inputs, training=False)
        return self.layer(inputs, training=False)

    def _namings(self) -> list[list[Path]]:
        """The keys of the model's own dict, the inputs' names, and the arguments of its `call`."""
        namings = [self.paths, [(name,) for name in self.names]]
        if (
            len(self.arguments) == len(self.specs)
            and not self.by_name
            and not is_declared(self.layer)
        ):
            namings.append([(name,) for name in self.arguments])
        return [labels for labels in namings if all(map(has_key, labels))]

    def _by_keys(
        self, name: str, found: dict[Path, Any], wanted: Sequence[int], needed: list[int]
    ) -> dict[int, Tensor]:
        for labels in self._namings():
            if {labels[i] for i in needed} <= found.keys() <= {labels[i] for i in wanted}:
                return {i: found[labels[i]] for i in wanted if labels[i] in found}
        right = {tuple(sorted(spelled(x[i]) for i in wanted)) for x in self._namings()}
        rule = "have the keys " + " or ".join(str(list(keys)) for keys in sorted(right))
        checks.refuse(name, rule, sorted(map(spelled, found)))


def check_has_call(model: Any) -> None:
    if isinstance(model, keras.Model) and type(model).call is keras.Model.call:
        raise ValueError(NO_CALL.format(name=model.name))


def has_key(path: Path) -> bool:
    return any(isinstance(key, str) for key in path)


def spelled(path: Path) -> str:
    return "/".join(map(str, path))


def as_arrays(inputs: Nest) -> Nest:
    """Nested lists of numbers become arrays, and the nest around them stays."""
    if isinstance(inputs, dict):
        return {name: as_arrays(x) for name, x in inputs.items()}
    if not isinstance(inputs, list | tuple):
        return inputs if inputs is None or ops.is_tensor(inputs) else np.asarray(inputs)
    if inputs and all(isinstance(x, str) for x in inputs):
        return np.asarray(inputs)
    if all(isinstance(x, list) and not any(map(tree.is_nested, x)) for x in inputs):
        if len({len(x) for x in inputs}) > 1:
            checks.refuse("inputs", "have rows of one length: pad prompts with `pad_id`", inputs)
        return np.asarray(inputs)
    members = [as_arrays(x) for x in inputs]
    return members if isinstance(inputs, list) else tuple(members)


def built_shapes(layer: Any) -> list[Any]:
    config = layer.get_build_config() or {}
    found: list[Any] = []
    if shapes := config.get("input_shape") or config.get("shapes_dict"):
        tree.map_shape_structure(found.append, shapes)
    return found


def built_inputs(layer: Any, by_name: bool) -> Nest:
    """Keras keeps only their shapes, and none of a mask. So the dtypes are a guess."""
    flat_shapes = built_shapes(layer)
    if not flat_shapes:
        rule = "have been called on its inputs once, so that their shapes are known"
        checks.refuse("model", rule, layer)
    config, arguments = layer.get_build_config(), required_arguments(layer)
    shapes = config.get("input_shape") or flat_shapes
    if len(arguments) > 1:
        named = config.get("shapes_dict", {}).items()
        known = {key.rpartition("_")[0]: x for key, x in named} or {arguments[0]: shapes}
        shapes = {name: known.get(name, (None, None)) for name in arguments}
        has_mask = any(name.endswith(MASK_ENDINGS) for name in arguments)
        shapes = shapes if by_name or has_mask else [*shapes.values()]
    reads_ids = not by_name or any(isinstance(x, keras.layers.Embedding) for x in all_layers(layer))
    return tree.map_shape_structure(
        lambda x: keras.KerasTensor(x, "int32" if len(x) == 2 and reads_ids else "float32"), shapes
    )
