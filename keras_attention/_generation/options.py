"""`Generator`'s options, once they are checked."""

from typing import Any, NamedTuple

from keras_attention._arguments import checks
from keras_attention._search.beam import BeamOptions
from keras_attention._search.common import read_ids
from keras_attention._search.rules import TextRules
from keras_attention._search.sampling import Sampling


class LeftOut(int):
    """A default, which can be told from the same number given on purpose."""


ZERO_UNLESS_GIVEN = LeftOut(0)


class Options(NamedTuple):
    ends: tuple[int, ...]
    pad_id: int | None
    beams: BeamOptions
    rules: TextRules
    sampling: Sampling
    seed: int | None

    @classmethod
    def of(cls, given: Any) -> "Options":
        """From the attributes of a `Generator`."""
        beams = BeamOptions.read(given.beam_size, given.length_penalty)
        sampling = Sampling.read(given.temperature, given.top_k, given.top_p)
        if sampling.temperature and beams.size > 1:
            checks.refuse("beam_size", "be 1, as a `temperature` above 0 samples", beams.size)
        return cls(
            read_ids("end_id", given.end_id),
            None if given.pad_id is None else checks.integer("pad_id", given.pad_id, -(2**31)),
            beams,
            TextRules.read(
                given.repetition_penalty,
                given.no_repeat_ngram_size,
                given.min_new_tokens,
                given.suppress_ids,
            ),
            sampling,
            None if given.seed is None else checks.integer("seed", given.seed, minimum=0),
        )
