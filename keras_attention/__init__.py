"""Attention layers for Keras, with tools to generate text and to inspect attention weights."""

# Importing `text` registers its layer for loading. It imports tensorflow_text only when used.
from keras_attention import inspection, plotting, text
from keras_attention import ops as ops  # not in `__all__`, where it would hide Keras's
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.cache import KeyValueCache
from keras_attention._base.memory import PreparedMemory
from keras_attention._base.position_bias import PositionBias
from keras_attention._convert.convert import convert
from keras_attention._generation.generator import Generator
from keras_attention._generation.prompt_cache import PromptCache
from keras_attention._layers.absolute_positions import LearnedPositions, SinusoidalPositions
from keras_attention._layers.alibi import ALiBi
from keras_attention._layers.bahdanau import BahdanauAttention
from keras_attention._layers.block import TransformerBlock
from keras_attention._layers.dot_product import ScaledDotProductAttention
from keras_attention._layers.hashed_dropout import HashedDropout
from keras_attention._layers.latent import LatentAttention
from keras_attention._layers.linear.layer import LinearAttention
from keras_attention._layers.luong import LuongAttention
from keras_attention._layers.multi_head.layer import MultiHeadAttention
from keras_attention._layers.pooling import AttentionPooling
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN
from keras_attention._layers.recurrent.coverage import CoverageAttention
from keras_attention._layers.recurrent.location import LocationSensitiveAttention
from keras_attention._layers.recurrent.monotonic import MonotonicAttention
from keras_attention._layers.recurrent.stateful_attention import AttentionStep, StatefulAttention
from keras_attention._layers.relative_bias import RelativeBias
from keras_attention._layers.rotary import Rotary
from keras_attention._search.beam import beam_search
from keras_attention._search.common import SearchResult
from keras_attention._search.greedy import greedy_search, sample_search
from keras_attention._stepping.stepper import Stepper

__version__ = "0.4.0"

__all__ = [
    "ALiBi",
    "AttentionBase",
    "AttentionPooling",
    "AttentionRNN",
    "AttentionStep",
    "BahdanauAttention",
    "CoverageAttention",
    "Generator",
    "HashedDropout",
    "KeyValueCache",
    "LatentAttention",
    "LearnedPositions",
    "LinearAttention",
    "LocationSensitiveAttention",
    "LuongAttention",
    "MonotonicAttention",
    "MultiHeadAttention",
    "PositionBias",
    "PreparedMemory",
    "PromptCache",
    "RelativeBias",
    "Rotary",
    "ScaledDotProductAttention",
    "SearchResult",
    "SinusoidalPositions",
    "StatefulAttention",
    "Stepper",
    "TransformerBlock",
    "beam_search",
    "convert",
    "greedy_search",
    "inspection",
    "plotting",
    "sample_search",
    "text",
]
