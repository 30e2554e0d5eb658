"""GPT-2 (Radford et al., 2019) on this package's layers, with weights in Hugging Face's layout."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka

ACTIVATIONS = {
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], lambda x: ops.gelu(x, approximate=True)
    ),
    **{name: keras.activations.get(name) for name in ("gelu", "relu", "silu", "swish", "tanh")},
}


def build(config: Any) -> keras.Model:
    """Ids to the logits of each next token. `config` is a `GPT2Config` of transformers."""
    if (name := config.activation_function) not in ACTIVATIONS:
        raise ValueError(f"its activation_function is {name}, and not one of {[*ACTIVATIONS]}")
    width, heads = config.n_embd, config.n_head
    ids = keras.Input((None,), dtype="int32", name="ids")

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=config.layer_norm_epsilon, name=name)(x)

    words = layers.ReversibleEmbedding(
        config.vocab_size, width, tie_weights=config.tie_word_embeddings, name="wte"
    )
    positions = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = words(ids) + layers.Embedding(config.n_positions, width, name="wpe")(positions)
    for i in range(config.n_layer):
        normed = norm(x, f"h.{i}.ln_1")
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= i + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = ka.MultiHeadAttention(heads, width // heads, scale=scale, name=f"h.{i}.attn")
        x = x + attention(normed, normed, use_causal_mask=True)
        activation = ACTIVATIONS[config.activation_function]
        expand = layers.Dense(config.n_inner or 4 * width, activation, name=f"h.{i}.mlp.c_fc")
        hidden = expand(norm(x, f"h.{i}.ln_2"))
        x = x + layers.Dense(width, name=f"h.{i}.mlp.c_proj")(hidden)
    return keras.Model(ids, words(norm(x, "ln_f"), reverse=True), name="gpt2")


def attention_weights(tensors: dict[str, np.ndarray], name: str) -> list[np.ndarray]:
    """The fused query, key and value projection split in three, and then the output's."""
    kernels, biases = (np.split(tensors[f"{name}.c_attn.{x}"], 3, -1) for x in ("weight", "bias"))
    pairs = [x for pair in zip(kernels, biases, strict=True) for x in pair]
    return [*pairs, tensors[f"{name}.c_proj.weight"], tensors[f"{name}.c_proj.bias"]]


def load_weights(model: keras.Model, tensors: dict[str, np.ndarray]) -> None:
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    for layer in model.layers:
        if isinstance(layer, ka.MultiHeadAttention):
            values = attention_weights(tensors, layer.name)
        elif layer.name == "wte" and not layer.tie_weights:
            values = [tensors["wte.weight"], tensors["lm_head.weight"].T]
        else:
            values = [
                tensors[f"{layer.name}.{x}"] for x in ("weight", "bias")[: len(layer.weights)]
            ]
        layer.set_weights([x.reshape(w.shape) for x, w in zip(values, layer.weights, strict=True)])
