"""`Stepper`: a model that was written for whole sequences, run a chunk at a time."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_unless
from keras_attention._backend import compiling, files
from keras_attention._backend.modes import is_abstract, require
from keras_attention._backend.tensors import (
    Nest,
    Tensor,
    constant,
    dtype_of,
    is_floating,
    same_shape,
)
from keras_attention._base.cache import CACHE_IS_FULL
from keras_attention._base.layer import check_model, is_declared
from keras_attention._core.masks import all_of
from keras_attention._core.positions import LAST_POSITION
from keras_attention._stepping.flat_cache import CacheLayout
from keras_attention._stepping.for_devices import exporting_for_devices
from keras_attention._stepping.ids import Condition, requiring
from keras_attention._stepping.inputs import Inputs, check_has_call
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.padded_queries import why_padding_fails
from keras_attention._stepping.planner import FARTHEST_TRIAL, Planner
from keras_attention._stepping.serving import Setting, signature_of
from keras_attention._stepping.step import FAILED, failed_unless

ROOM = "cache_room"  # how many positions each row can take in all
LONG_ENOUGH_TO_POOL = 1000  # lets a layer with a wide stride run, so that an error can name it


class Stepper:
    """Runs a causal Keras model on one chunk of a sequence at a time, with a cache of the past.

    Use it for a stream, such as live audio or a forecast. The model needs no changes, and its
    inputs may be tokens or numbers. However you split the sequence into chunks, the outputs equal
    those of one call on the whole sequence.

    The model must give one output for each input position, and no output may depend on a later
    position. Any other model is refused with a `ValueError`.

    Args:
        model: A built Keras model or layer. You may change its weights after creating the stepper.
        target: The name or the index of the input that you feed in chunks. Its shape is
            (batch, length, ...). Pass a list if several inputs advance together. The default is the
            last input that is not a mask.

    Examples:
        >>> x = keras.Input((None, 3))
        >>> y = keras.layers.GRU(4, return_sequences=True)(x)
        >>> stepper = ka.Stepper(keras.Model(x, y))
        >>> cache = stepper.init_cache(batch_size=1, max_length=16)
        >>> outputs, cache = stepper.step(np.ones((1, 5, 3)), cache)
        >>> tuple(outputs.shape)
        (1, 5, 4)
    """

    def __init__(self, model: Any, target: str | int | Sequence[str | int] | None = None) -> None:
        check_has_call(model)
        check_model(model)
        found = Inputs.of(model, by_name=True)
        named = target if isinstance(target, list | tuple) and target else [target]
        targets = [*dict.fromkeys(map(found.number_of, named))]
        self._model = SequenceModel(
            found, [i for i in targets if not found.may_be_mask(i)] or targets
        )
        self._model.lengths_to_try.append(LONG_ENOUGH_TO_POOL)
        self._planner = Planner(self._model, None, with_masks=True)
        self._planner.allow_chunks()
        self._layouts: dict[frozenset[str], CacheLayout] = {}
        self._plan_numbers: dict[tuple[tuple[int, type], ...], int] = {}
        if any(len(role.time) > 1 for role in self._planner.plan.root.made if role):
            raise ValueError(
                f"An output of '{model.name}' has two axes that grow with the sequence, as "
                "attention weights do, so it cannot be computed in chunks. Remove that output from "
                "the model. To read attention weights, use `inspection.attention_maps`."
            )

    @compiling.without_autograph
    def init_cache(
        self, batch_size: Tensor, max_length: Tensor, others: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Creates an empty cache for `step`.

        Args:
            batch_size: The number of sequences.
            max_length: The greatest total length of a sequence. There is no such limit if every
                layer looks back a bounded distance or has a state of fixed size, and `max_length`
                covers any sliding window. `summary` tells you which case applies.
            others: A dict of the model's other inputs by name, such as a translator's source.

        Returns:
            The cache, a dict of tensors. Each has the batch as its first axis, and keeps its shape
                from step to step.
        """
        batch = checks.integer_or_tensor("batch_size", batch_size)
        room = checks.integer_or_tensor("max_length", max_length)
        room = room if is_abstract(room) else int(room)
        room = self._fitted(room)
        derived, checked = self._planner.step, self._read_others(others, batch)
        fixed = [requiring(conditions, x) for x, conditions in checked]
        cache = derived.empty(fixed, batch, self._model.fixed_length or room)
        conditions = [x for _, own in checked for x in own]
        cache = cache._replace(position=checked_position(conditions, cache.position))
        strategies = tuple((x.number, type(x.strategy)) for x in derived.plan.served)
        number = self._plan_numbers.setdefault(strategies, len(self._plan_numbers))
        layout = CacheLayout.of(derived, cache, number)
        if (reach := derived.plan.reach) is not None:
            room = ops.where(
                room >= min(reach, LAST_POSITION), self._planner.clip(LAST_POSITION), room
            )
        flat = {**layout.flattened(cache), ROOM: ops.zeros_like(cache.position) + room}
        self._layouts[frozenset(flat)] = layout
        return flat

    @compiling.without_autograph
    def step(
        self, chunk: Nest, cache: Mapping[str, Tensor], mask: Tensor | None = None
    ) -> tuple[Nest, dict[str, Tensor]]:
        """Runs the model on the next chunk of the sequence.

        Stepping past the end of a cache that can fill raises an error, and so does a bad id. Code
        compiled with XLA cannot raise, so that row's outputs are NaN from then on, or -1.

        Args:
            chunk: The next positions of the target input, (batch, steps, ...). With several
                targets, pass a dict of their chunks by name.
            cache: The cache from `init_cache`, or from the previous `step`. It is not modified.
            mask: (batch, steps), False at padding. The model receives it in the form that it uses:
                as its `padding_mask` input, as a Keras mask, or as the id 0 if its embedding has
                `mask_zero=True`.

        Returns:
            The pair `(outputs, cache)`, with the model's outputs for this chunk and the updated
                cache.
        """
        layout = self._layouts.get(frozenset(cache)) if isinstance(cache, Mapping) else None
        if layout is None:
            rule = "be the result of this stepper's `init_cache` or `step`"
            checks.refuse("cache", rule, [*cache] if isinstance(cache, Mapping) else type(cache))
        before, room = layout.nested(dict(cache)), ops.convert_to_tensor(cache[ROOM])
        targets, mask, conditions = self._read_chunk(chunk, mask, before.position)
        derived, steps = layout.derived, ops.shape(targets[0])[1]
        if targets[0].shape[1] == 0:
            one = [ops.zeros((ops.shape(x)[0], 1, *x.shape[2:]), x.dtype) for x in targets]
            outputs, _ = derived.step(one, before)
            return self._of_positions(layout, outputs, lambda x: x[:, :0]), dict(cache)
        if derived.plan.reach != 0 or self._planner.clip(LAST_POSITION) < LAST_POSITION:
            conditions.append(Condition(before.position <= room - steps, CACHE_IS_FULL))
        position = checked_position(conditions, before.position)
        targets = [requiring(conditions, x) for x in targets]
        outputs, after = derived.step(targets, before._replace(position=position), mask)
        if derived.risks:
            message = (
                f"{why_padding_fails(derived.risks)} A later layer reads that position. Use "
                "`ka.MultiHeadAttention` in its place, or step only inputs that have no padding."
            )
            position = require(ops.all(after.position != FAILED), message, after.position)
            after = after._replace(position=position)
        if is_abstract(after.position):  # which may yet be compiled, and then cannot raise
            blank = functools.partial(no_answer_unless, after.position != FAILED)
            outputs = self._of_positions(layout, outputs, blank)
        return outputs, {**layout.flattened(after), ROOM: room}

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints how each layer is computed in a step, and whether the cache can fill.

        Args:
            print_fn: The function that receives the text, as one string.
        """
        reach = self._planner.plan.reach
        last = "A cache fills at its `max_length`."
        if reach is not None:
            last = f"A cache never fills, if its `max_length` is at least {max(reach, 1):,}."
        print_fn("\n".join([*self._planner.describe(), last]))

    def export(
        self,
        path: str | os.PathLike[str],
        max_length: int,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        with_mask: bool = False,
    ) -> None:
        """Saves the stepper as a SavedModel, which runs without this package.

        The SavedModel converts to LiteRT and ONNX. Exporting needs the TensorFlow backend. There
        are two signatures:

        - `init_cache` takes `batch_size` and the model's other inputs. It returns the cache's
          tensors by name.
        - `step` takes the cache's tensors and a chunk of each target, all by name. It returns the
          model's outputs and the new cache, whose names start with `next_`. The outputs have the
          keys of the model's output dict, or else the names `output_0`, `output_1` and so on.

        Args:
            path: The folder to write.
            max_length: The greatest total length of a sequence, as for the method `init_cache`.
            batch_size: A fixed batch size. The `init_cache` signature then has no `batch_size`
                input. By default, any batch size works.
            steps: A fixed number of positions for every chunk. By default, any number works.
            with_mask: Whether the `step` signature also takes a boolean `mask`, (batch, steps).
        """
        files.check_can_export()
        max_length, model = checks.integer("max_length", max_length), self._model
        batch = checks.optional_integer("batch_size", batch_size)
        steps, spec = checks.optional_integer("steps", steps), keras.KerasTensor
        others = [spec((batch, *x.shape[1:]), x.dtype, name=x.name) for x in model.other_specs]

        def init_cache(given: dict[str, Tensor]) -> dict[str, Tensor]:
            empty.update(self.init_cache(batch or given.pop("batch_size"), max_length, given))
            return dict(empty)

        def step(given: dict[str, Tensor]) -> dict[str, Tensor]:
            chunk, old = {x.name: given[x.name] for x in targets}, {x: given[x] for x in empty}
            outputs, new = self.step(chunk, old, given["mask"] if with_mask else None)
            if not isinstance(outputs, dict) or outputs.keys() & given.keys():
                outputs = {f"output_{i}": x for i, x in enumerate(tree.flatten(outputs))}
            return {**outputs, **{f"next_{name}": x for name, x in new.items()}}

        empty: dict[str, Tensor] = {}
        targets = [model.specs[i] for i in model.targets]
        with exporting_for_devices(has_a_loop=False):
            start = signature_of(
                init_cache, others, [] if batch else [Setting("batch_size", "int32")]
            )
            specs = [spec((batch, steps, *x.shape[2:]), x.dtype, name=x.name) for x in targets]
            specs += [spec((batch, steps), "bool", name="mask")] * with_mask
            specs += [spec((batch, *x.shape[1:]), x.dtype, name=name) for name, x in empty.items()]
            signatures = {"init_cache": start, "step": signature_of(step, specs)}
            files.save_served(path, signatures, [model.layer], [])

    def _fitted(self, length: Tensor) -> Tensor:
        """Makes the plan right for this `max_length`, or refuses it if the model cannot take it."""
        planner, is_known = self._planner, isinstance(length, int)
        planner.explore(length if is_known else FARTHEST_TRIAL)
        if planner.plan.reach is not None:  # the cache may never fill
            planner.explore(FARTHEST_TRIAL)
        most = planner.trusted_length or planner.positions
        if most is None or (not is_known and planner.plan.reach is not None):
            return length
        cause = planner.why_unsteady or "For more, give `max_length` as a Python integer."
        if most == planner.positions:
            cause = f"The model has {most:,} positions. {planner.error}"
        message = f"`max_length` must be at most {most:,}. {cause}"
        if is_known and length > most:
            raise ValueError(message)
        return length if is_known else require(length <= most, message, length)

    def _read_others(self, others: Any, batch: Tensor) -> list[tuple[Tensor, list[Condition]]]:
        model = self._model
        if not model.others and not others:
            return []
        if not isinstance(others, Mapping) or not others or not model.others:
            names = [x.name for x in model.other_specs]
            rule = f"be a dict of the model's other inputs, {names}"
            checks.refuse(
                "others", rule, [*others] if isinstance(others, Mapping) else type(others)
            )
        found = model.inputs.read("others", dict(others), model.others)
        for i, x in found.items():
            if isinstance(batch, int):
                inputs.check_batch(model.specs[i].name, tuple(x.shape), "batch_size", (batch,))
        return [self._checked(i, found[i]) for i in model.others]

    def _read_chunk(
        self, chunk: Nest, mask: Any, position: Tensor
    ) -> tuple[list[Tensor], Tensor, list[Condition]]:
        model = self._model
        if len(model.targets) > 1 and not isinstance(chunk, Mapping):
            checks.refuse("chunk", f"be a dict of the targets, {model.target_names}", type(chunk))
        if isinstance(chunk, list) and len(model.targets) == 1:
            chunk = np.asarray(chunk)
        inputs.check_concrete("step", chunk, mask)
        found = model.inputs.read("chunk", chunk, [*model.masks, *model.targets], model.masks)
        leading = tuple(found[model.targets[0]].shape[:2])
        for i in model.targets:
            name, expected = model.specs[i].name, (*leading, *model.specs[i].shape[2:])
            inputs.check_batch(name, tuple(found[i].shape), "cache", tuple(position.shape))
            if not same_shape(tuple(found[i].shape), expected):
                checks.refuse_shape(name, f"have the shape {expected}", found[i].shape)
        inputs.check_padding_mask("mask", mask, (*leading, None))
        masks = [ops.not_equal(ops.cast(found[i], "int32"), 0) for i in model.masks if i in found]
        mask = inputs.mask_of(found[model.targets[0]], mask)
        mask = all_of(*masks, None if mask is None else inputs.read_mask(mask))
        checked = {i: self._checked(i, found[i]) for i in model.targets}
        targets = {i: x for i, (x, _) in checked.items()}
        if mask is not None and model.masks_zero:
            ids = [i for i, x in targets.items() if model.id_count(i) and len(x.shape) == 2]
            targets |= {i: ops.where(mask, targets[i], constant(0, targets[i])) for i in ids}
        elif mask is not None and not (model.masks or model.takes_keras_mask):
            rule = "be left out, as the model has no mask input and cannot use a Keras mask"
            checks.refuse("mask", rule, tuple(mask.shape))
        return [*targets.values()], mask, [x for _, own in checked.values() for x in own]

    def _checked(self, i: int, x: Any) -> tuple[Tensor, list[Condition]]:
        model, name = self._model, self._model.specs[i].name
        if not is_declared(model.layer) and is_floating(x) and not is_floating(model.specs[i]):
            raise ValueError(
                f"{name!r} holds floats, but it was taken for ids, because a subclassed model "
                "does not declare its inputs' dtypes. Pass integers, or declare the dtype by "
                "wrapping the model: `keras.Model(x, model(x))`, where `x` is a `keras.Input`."
            )
        return model.checked(i, x)

    @staticmethod
    def _of_positions(layout: CacheLayout, outputs: Nest, change: Callable[..., Tensor]) -> Nest:
        """`change` applied to the outputs that run along the positions."""
        pairs = zip(tree.flatten(outputs), layout.derived.plan.root.made[::2], strict=True)
        changed = [change(x) if role and role.time else x for x, role in pairs]
        return tree.pack_sequence_as(outputs, changed)


def checked_position(conditions: list[Condition], position: Tensor) -> Tensor:
    return failed_unless(all_of(*(x.holds for x in conditions)), position)


def no_answer_unless(is_sound: Tensor, x: Tensor) -> Tensor:
    """NaN or -1 in the other rows. Booleans and unsigned integers have no such value."""
    if not dtype_of(x).startswith("int"):
        return nan_unless(is_sound, x)
    return ops.where(ops.reshape(is_sound, (-1, *(1 for _ in x.shape[1:]))), x, constant(-1, x))
