"""One step of a decoder with an additive score, whose tanh the backward pass computes again.

Otherwise training would keep, for every step, a whole vector for each key.
"""

from keras_attention._core.attention import Attended, attention
from keras_attention._core.problem import Problem
from keras_attention._core.recomputation import recomputed

FEW_KEYS = 32  # for which keeping the tanh is a little quicker


def supports(problem: Problem, implementation: str) -> bool:
    keys, width = problem.key.shape[2:]
    if problem.query.shape[2] != 1 or problem.score.numbers_per_pair(width) == 1:
        return False
    return not isinstance(keys, int) or keys > FEW_KEYS


def run(problem: Problem, implementation: str) -> Attended:
    scoring = Problem(problem.query, problem.key, None, problem.score)
    return attention(problem, *recomputed(lambda x: [x.score(x.query, x.key)], scoring))
