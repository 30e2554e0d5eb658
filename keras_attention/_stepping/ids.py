"""Token ids from a caller, which are never rounded or wrapped to fit an integer type."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from keras_attention._backend.modes import is_abstract, require
from keras_attention._backend.tensors import Tensor, dtype_of, to_numpy


class Condition(NamedTuple):
    """What a graph can check only as it runs."""

    holds: Tensor  # (batch,)
    message: str

    @classmethod
    def by_row(cls, holds: Tensor, message: str) -> "Condition":
        return cls(ops.all(holds, axis=tuple(range(1, len(holds.shape)))), message)


def as_integers(name: str, ids: Any, dtype: str = "int32") -> tuple[Tensor, list[Condition]]:
    """Ids that are known are refused at once, and the others leave a condition."""
    rule = f"hold whole numbers that fit {dtype}"
    if not (is_abstract(ids) and any(map(ops.is_tensor, tree.flatten(ids)))):
        given = to_numpy(ids)
        with np.errstate(invalid="ignore"):  # of NaN
            whole = given.astype(dtype)
        wrong = given[whole != given]
        if wrong.size:
            raise ValueError(f"`{name}` must {rule}. Received: the id {wrong[0]!s}")
        return ops.convert_to_tensor(whole), []
    ids = ops.convert_to_tensor(ids)
    if dtype_of(ids) == dtype:
        return ids, []
    whole = ops.cast(ids, dtype)
    is_same = ops.equal(ops.cast(whole, dtype_of(ids)), ids)
    return whole, [Condition.by_row(is_same, f"`{name}` must {rule}.")]


def requiring(conditions: list[Condition], x: Tensor) -> Tensor:
    for holds, message in conditions:
        x = require(ops.all(holds), message, then=x)
    return x
