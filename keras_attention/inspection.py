"""Read the attention weights of a built model without changing the model, and analyze them."""

from keras_attention._inspection.effects import head_effects
from keras_attention._inspection.maps import attention_maps
from keras_attention._inspection.rollout import rollout
from keras_attention._inspection.statistics import AttentionMonitor, entropy
from keras_attention._inspection.words import by_word

__all__ = ["AttentionMonitor", "attention_maps", "by_word", "entropy", "head_effects", "rollout"]
