"""Nests of tensors, in which None stands for a tensor that is absent."""

from collections.abc import Callable, Iterable

from keras import tree

from keras_attention._backend.tensors import Nest, Tensor


def map_tensors(function: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    return tree.map_structure(lambda x: None if x is None else function(x), nest)


def tensors_of(nest: Nest) -> tuple[Tensor, ...]:
    return tuple(x for x in tree.flatten(nest) if x is not None)


def with_tensors(nest: Nest, tensors: Iterable[Tensor]) -> Nest:
    """The inverse of `tensors_of`."""
    remaining = iter(tensors)
    flat = [None if x is None else next(remaining) for x in tree.flatten(nest)]
    return tree.pack_sequence_as(nest, flat)
