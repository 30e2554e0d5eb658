"""One attention computation, in the form that the plain and the tiled path both take."""

from collections.abc import Iterable
from typing import NamedTuple

from keras_attention._core.dropout import Dropout
from keras_attention._core.masks import Band, Masks
from keras_attention._core.scores import pair_scores
from keras_attention._core.tensors import Tensor
from keras_attention._core.weights import weigh_and_mix


class Problem(NamedTuple):
    query: Tensor  # (batch, heads, queries, width), scaled if the score is a dot product
    key: Tensor  # (batch, key heads, keys, width)
    value: Tensor  # (batch, key heads, keys, value width)
    vector: Tensor | None  # (width,), scaled: makes the score additive
    masks: Masks
    band: Band
    soft_cap: float | None
    dropout: Dropout | None

    def sources(self) -> dict[str, Tensor]:
        """The tensors that have a gradient."""
        names = ("query", "key", "value", "vector")
        tensors = {name: getattr(self, name) for name in names} | {"bias": self.masks.bias}
        return {name: x for name, x in tensors.items() if x is not None}

    def with_sources(self, tensors: Iterable[Tensor]) -> "Problem":
        given = dict(zip(self.sources(), tensors, strict=True))
        return self._replace(masks=self.masks._replace(bias=given.pop("bias", None)), **given)

    def solve_plainly(self) -> tuple[Tensor, Tensor]:
        """The mix and the weights, from the whole matrix of scores."""
        scores = pair_scores(self.query, self.key, self.vector)
        return weigh_and_mix(scores, self.value, self.masks, self.band, self.soft_cap, self.dropout)
