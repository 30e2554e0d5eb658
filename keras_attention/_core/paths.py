from keras_attention._core.problem import Problem
from keras_attention._core.scores import pair_scores
from keras_attention._core.weights import weigh_and_mix
IMPLEMENTATIONS = ("auto", "plain", "tiled")
def attend(p, implementation):
    return weigh_and_mix(pair_scores(p.query, p.key, p.vector), p.value, p.masks, p.band, p.soft_cap, p.dropout)
