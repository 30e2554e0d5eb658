"""A model as a function of its tokens and of its other inputs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import check_batch
from keras_attention._backend.devices import device_rounding
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.tensors import Nest, Tensor, dtype_of, is_floating
from keras_attention._base.layer import required_arguments
from keras_attention._generation.step import sites

# How far two ways to compute one thing may differ, relative to its size.
FLOAT32_ROUNDING = 2e-4
COARSE_ROUNDING = {"float16": 2e-2, "bfloat16": 6e-2, "quantized": 2e-2}


class Model:
    def __init__(
        self, layer: Any, target: str | int | None, structure: Nest, example: Nest = None
    ) -> None:
        """`structure` has a `KerasTensor` for each input."""
        # To try for axes of unknown size, until the model takes one.
        seen = [x.shape[1] for x in tree.flatten(example) if len(getattr(x, "shape", ())) > 1]
        self.sizes = [*dict.fromkeys([5, *filter(None, seen), 64, 512])]
        self.layer, self.structure, self.specs = layer, structure, tree.flatten(structure)
        self.names = [x.name for x in self.specs]
        # Flattening sorts a dict by its keys, and the default is the last that the user listed.
        listed = [*structure.values()] if isinstance(structure, dict) else self.specs
        names = [x.name for x in tree.flatten(listed)]
        if isinstance(target, str) and target in names:
            name = target
        elif target is None or (isinstance(target, int) and -len(names) <= target < len(names)):
            name = names[-1 if target is None else target]
        else:
            checks.refuse("target", f"be one of the inputs {names}, or its index", target)
        self.target, self.target_name = self.names.index(name), repr(name)
        if len(shape := self.specs[self.target].shape) != 2:
            rule = f"name the input of the tokens, (batch, length), and {name!r} is {shape}"
            checks.refuse("target", rule, target)
        self.other_specs = [x for i, x in enumerate(self.specs) if i != self.target]
        self.length: int | None = shape[1]
        self.built_lengths = [x[1] for x in built_shapes(layer) if len(x) == 2 and x[1]]

    @classmethod
    def of(cls, layer: Any, target: Any, example: Nest = None) -> "Model":
        """A subclassed model declares no inputs. They are an `example`'s, or those of its build."""
        if getattr(layer, "inputs", None):
            declared = layer.inputs if isinstance(layer, keras.Sequential) else layer.input
            is_single = isinstance(layer, keras.Sequential) and len(declared) == 1
            return cls(layer, target, declared[0] if is_single else declared)
        if example is None:
            shapes = built_shapes(layer)
            if not shapes:
                checks.refuse("model", "be built from inputs: call the generator once first", layer)
            example = layer.get_build_config().get("input_shape") or shapes
            example = tree.map_shape_structure(
                lambda x: keras.KerasTensor(x, "int32" if len(x) == 2 else "float32"), example
            )

        def spec(path: tuple[Any, ...], x: Tensor) -> Any:
            shape = (None, None, *x.shape[2:]) if len(x.shape) in (2, 3) else (None, *x.shape[1:])
            if is_floating(x) and len(x.shape) == 2:
                shape = (None, x.shape[1])
            name = (
                "_".join(map(str, path))
                if isinstance(example, dict)
                else "_".join(map(str, ("inputs", *path)))
            )
            return keras.KerasTensor(shape, dtype_of(x), name=name)

        specs = [spec(*pair) for pair in tree.flatten_with_path(example)]
        return cls(layer, target, tree.pack_sequence_as(example, specs), example)

    def read(self, inputs: Nest) -> list[Tensor]:
        """The caller's inputs, in the order of `specs`."""
        inputs = as_arrays(inputs)
        keys, own_keys = keys_of(inputs), keys_of(self.structure)
        if keys and keys != own_keys:
            if keys != {(name,) for name in self.names}:
                right = {tuple(sorted(self.names)), tuple(sorted(map(spelled, own_keys)))} - {()}
                rule = "have the keys " + " or ".join(str(list(x)) for x in sorted(right))
                checks.refuse("inputs", rule, sorted(map(spelled, keys)))
            inputs = [inputs[name] for name in self.names]
        if len(found := tree.flatten(inputs)) != len(self.specs):
            checks.refuse(
                "inputs", f"be the model's, {self.names}", [tuple(x.shape) for x in found]
            )
        for x, spec in zip(found, self.specs, strict=True):
            if len(x.shape) != len(spec.shape):
                checks.refuse_shape(spec.name, f"have the shape {spec.shape}", x.shape)
        prompt = found[self.target]
        for x, name in zip(found, self.names, strict=True):
            check_batch(name, tuple(x.shape), self.names[self.target], tuple(prompt.shape))
        found = [convert(x, spec.dtype) for x, spec in zip(found, self.specs, strict=True)]
        found[self.target] = ops.cast(prompt, "int32")
        return found

    def __call__(self, others: list[Any], tokens: Tensor) -> Any:
        flat = list(others)
        flat.insert(self.target, ops.cast(tokens, self.specs[self.target].dtype))
        inputs = tree.pack_sequence_as(self.structure, flat)
        if len(required_arguments(self.layer)) > 1:
            return self.layer(*inputs, training=False)
        return self.layer(inputs, training=False)

    def logits_of(self, result: Nest) -> Tensor:
        outputs = tree.flatten(result)
        if len(outputs) != 1 or len(outputs[0].shape) != 3:
            rule = (
                "have one output, (batch, length, vocabulary), for the next token at each position"
            )
            checks.refuse("model", rule, [tuple(x.shape) for x in outputs])
        return outputs[0]

    def random_inputs(self, size: int) -> list[Any]:
        """One row of each input but the tokens. Integers are 0 or 1, which any table has."""
        random = np.random.default_rng(0)

        def one(spec: Any) -> Tensor:
            shape = (1, *(n or size for n in spec.shape[1:]))
            if spec.dtype == "string":
                return convert(np.full(shape, "a b"), "string")
            if is_floating(spec) and len(shape) > 2:
                return convert(random.normal(size=shape), spec.dtype)
            return convert(np.arange(np.prod(shape)).reshape(shape) % 5 < 4, spec.dtype)

        return list(map(one, self.other_specs))

    def on(self, others: list[Any], tokens: np.ndarray) -> Callable[[], Any]:
        """A call that has yet to run, with the one row of `others` for each row of `tokens`."""
        rows = [ops.take(x, np.zeros(len(tokens), "int32"), axis=0) for x in others]
        return lambda: self(rows, ops.convert_to_tensor(tokens))

    def record(self, others: list[Any], tokens: np.ndarray) -> sites.Record:
        return sites.record(self.on(others, tokens))

    def rounding(self) -> float:
        parts = all_layers(self.layer)
        kinds = {"quantized" if x.quantization_mode else x.compute_dtype for x in parts}
        of_dtypes = (COARSE_ROUNDING.get(kind, FLOAT32_ROUNDING) for kind in kinds)
        return max(device_rounding(), *of_dtypes)


def keys_of(nest: Nest) -> set[tuple[Any, ...]]:
    """The paths to its members that lead through a dict."""
    paths = (path for path, _ in tree.flatten_with_path(nest))
    return {path for path in paths if any(isinstance(key, str) for key in path)}


def spelled(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def as_arrays(inputs: Nest) -> Nest:
    """Nested lists of numbers become arrays, and the nest around them stays."""
    if isinstance(inputs, dict):
        return {name: as_arrays(x) for name, x in inputs.items()}
    if not isinstance(inputs, list | tuple):
        return inputs if ops.is_tensor(inputs) else np.asarray(inputs)
    if all(isinstance(x, list) and not any(map(tree.is_nested, x)) for x in inputs):
        if len({len(x) for x in inputs}) > 1:
            checks.refuse("inputs", "have rows of one length: pad prompts with `pad_id`", inputs)
        return np.asarray(inputs)
    return (
        [as_arrays(x) for x in inputs] if isinstance(inputs, list) else (*map(as_arrays, inputs),)
    )


def convert(x: Any, dtype: str) -> Tensor:
    return ops.convert_to_tensor(x, dtype) if dtype == "string" else ops.cast(x, dtype)


def built_shapes(layer: Any) -> list[Any]:
    config = layer.get_build_config() or {}
    found: list[Any] = []
    if shapes := config.get("input_shape") or config.get("shapes_dict"):
        tree.map_shape_structure(found.append, shapes)
    return found
