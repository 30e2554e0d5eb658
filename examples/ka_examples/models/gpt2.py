"""GPT-2 (Radford et al., 2019) on this package's layers, with weights in Hugging Face's layout."""

from collections.abc import Container
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka

# What a `config.json` may leave out. Its other settings concern training or other heads.
DEFAULTS: dict[str, Any] = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "eos_token_id": 50256,
}
ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
UNSUPPORTED = ("auto_map", "pruned_heads", "quantization_config")
ACTIVATIONS = {
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], lambda x: ops.gelu(x, approximate=True)
    ),
    **{name: keras.activations.get(name) for name in ("gelu", "relu", "silu", "swish", "tanh")},
}


def read_config(saved: dict[str, Any], tensors: Container[str] = ()) -> dict[str, Any]:
    """A model's `config.json`, completed. A setting that cannot be obeyed is a `ValueError`."""
    config = DEFAULTS | saved | {name: saved[x] for x, name in ALIASES.items() if x in saved}
    if config.get("model_type") != "gpt2":
        raise ValueError(f"it is of type {config.get('model_type')}, and this script reads gpt2")
    for name in filter(config.get, UNSUPPORTED):
        raise ValueError(f"its config.json sets {name}, which this script cannot obey")
    if (name := config["activation_function"]) not in ACTIVATIONS:
        raise ValueError(f"its activation_function is {name}, and not one of {[*ACTIVATIONS]}")
    ends = np.ravel(config["eos_token_id"]).tolist()
    if len(ends) != 1 or not isinstance(ends[0], int):
        raise ValueError(f"its eos_token_id is {config['eos_token_id']}, and must be one id")
    # As in transformers, an output matrix that was saved is used, whatever the setting says.
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in tensors
    return config | {"eos_token_id": ends[0], "tie_word_embeddings": tied}


def build(config: dict[str, Any]) -> keras.Model:
    """Ids to the logits of each next token. `config` is from `read_config`."""
    width, heads = config["n_embd"], config["n_head"]
    ids = keras.Input((None,), dtype="int32", name="ids")

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=config["layer_norm_epsilon"], name=name)(x)

    words = layers.ReversibleEmbedding(
        config["vocab_size"], width, tie_weights=config["tie_word_embeddings"], name="wte"
    )
    positions = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = words(ids) + layers.Embedding(config["n_positions"], width, name="wpe")(positions)
    for i in range(config["n_layer"]):
        normed = norm(x, f"h.{i}.ln_1")
        scale = (width // heads) ** -0.5 if config["scale_attn_weights"] else 1.0
        scale /= i + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
        attention = ka.MultiHeadAttention(heads, width // heads, scale=scale, name=f"h.{i}.attn")
        x = x + attention(normed, normed, use_causal_mask=True)
        activation = ACTIVATIONS[config["activation_function"]]
        expand = layers.Dense(config["n_inner"] or 4 * width, activation, name=f"h.{i}.mlp.c_fc")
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
