"""The base of the layers whose score is a dot product or additive, and so can be tiled."""

from typing import Any

from keras import ops

from keras_attention._core import checks
from keras_attention._core.dropout import Dropout
from keras_attention._core.masks import Band, Masks
from keras_attention._core.paths import IMPLEMENTATIONS, Problem, attend
from keras_attention._core.scores import pair_scores
from keras_attention._core.tensors import Tensor, widen
from keras_attention._layers.base import AttentionBase, PreparedMemory


class BuiltInAttention(AttentionBase):
    def __init__(self, *, implementation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
        if type(self).score is not BuiltInAttention.score:
            raise TypeError(
                f"{type(self).__name__} overrides `score`, which a built-in layer never calls. "
                "Subclass `AttentionBase` for a score of your own."
            )

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, queries, keys), with heads after batch if any."""
        self._require_built("score", query, key)
        query, key = (ops.convert_to_tensor(x, self.compute_dtype) for x in (query, key))
        query, key = widen(self._project_query(query, None)), widen(self._project_key(key, None))
        scores = pair_scores(query, key, self._score_vector())
        return scores if self._heads else ops.squeeze(scores, 1)

    def _score_vector(self) -> Tensor | None:
        """The v of an additive score, or None for a dot product."""
        return None

    def _mix(
        self,
        query: Tensor,
        memory: PreparedMemory,
        masks: Masks,
        band: Band,
        dropout: Dropout | None,
        with_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, vector = widen(query), widen(memory.key), self._score_vector()
        # Both scores are linear in one small factor, which is cheaper to scale than they are.
        if vector is None:
            query = self._scaled(query, key.shape[-1])
        else:
            vector = self._scaled(vector, key.shape[-1])
        problem = Problem(query, key, memory.value, vector, masks, band, self.soft_cap, dropout)
        return attend(problem, "plain" if with_weights else self.implementation)
