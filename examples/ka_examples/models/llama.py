"""Llama (Touvron et al., 2023) and its kin on this package's layers, from Hugging Face's layout."""

from collections.abc import Container
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_attention as ka

MODEL_TYPES = ("llama", "mistral", "qwen2")
REQUIRED = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# What a `config.json` may leave out. Its other settings concern training.
DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "eos_token_id": 2,
}


def read_config(saved: dict[str, Any], tensors: Container[str] = ()) -> dict[str, Any]:
    """A model's `config.json`, completed. A setting that cannot be obeyed is a `ValueError`."""
    config = DEFAULTS | {name: x for name, x in saved.items() if x is not None}
    if missing := [name for name in REQUIRED if name not in config]:
        raise ValueError(f"its config.json lacks {', '.join(missing)}")
    for name in filter(config.get, ("auto_map", "quantization_config", "use_sliding_window")):
        raise ValueError(f"its config.json sets {name}, which this script cannot obey")
    if config["hidden_act"] not in ("silu", "swish"):
        raise ValueError(f"its hidden_act is {config['hidden_act']}, and not silu")
    heads, kind = config["num_attention_heads"], config["model_type"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {"rope_type": "default"}
    return {
        "head_dim": config["hidden_size"] // heads,
        "num_key_value_heads": heads,
        **config,
        "rope_parameters": {"rope_theta": config["rope_theta"], **rope},
        "sliding_window": saved.get("sliding_window", 4096) if kind == "mistral" else None,
        "attention_bias": config["attention_bias"] or kind == "qwen2",
        "tie_word_embeddings": config["tie_word_embeddings"] and "lm_head.weight" not in tensors,
    }


def build(config: dict[str, Any]) -> keras.Model:
    """Ids to the logits of each next token. `config` is from `read_config`."""
    width, ids = config["hidden_size"], keras.Input((None,), dtype="int32", name="ids")

    def norm(x: Any, name: str) -> Any:
        return layers.RMSNormalization(epsilon=config["rms_norm_eps"], name=name)(x)

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        return layers.Dense(units, activation, config["mlp_bias"], name=name)(x)

    tied = config["tie_word_embeddings"]
    words = layers.ReversibleEmbedding(config["vocab_size"], width, tied, name="embed_tokens")
    x = words(ids)
    for block in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        attention = ka.MultiHeadAttention(
            config["num_attention_heads"],
            config["head_dim"],
            use_bias=config["attention_bias"],
            num_key_value_heads=config["num_key_value_heads"],
            rotary=ka.Rotary(scaling=config["rope_parameters"]),
            sliding_window=config["sliding_window"],
            name=f"{block}.self_attn",
        )
        normed = norm(x, f"{block}.input_layernorm")
        x = x + attention(normed, normed, use_causal_mask=True)
        normed = norm(x, f"{block}.post_attention_layernorm")
        gate = dense(normed, config["intermediate_size"], f"{block}.mlp.gate_proj", "silu")
        hidden = gate * dense(normed, config["intermediate_size"], f"{block}.mlp.up_proj")
        x = x + dense(hidden, width, f"{block}.mlp.down_proj")
    return keras.Model(ids, words(norm(x, "norm"), reverse=True), name="llama")


def load_weights(model: keras.Model, tensors: dict[str, np.ndarray]) -> None:
    tensors = {name.removeprefix("model."): x for name, x in tensors.items()}

    def linear(name: str, has_bias: bool) -> list[np.ndarray]:
        """PyTorch keeps a kernel as (outputs, inputs). Qwen's last projection has no bias."""
        kernel = tensors[f"{name}.weight"].T
        return [kernel, tensors.get(f"{name}.bias", 0 * kernel[0])] if has_bias else [kernel]

    for layer in filter(lambda x: x.weights, model.layers):
        if isinstance(layer, ka.MultiHeadAttention):
            values = [x for p in "qkvo" for x in linear(f"{layer.name}.{p}_proj", layer.use_bias)]
        elif isinstance(layer, layers.Dense):
            values = linear(layer.name, layer.use_bias)
        else:
            values = [tensors[f"{layer.name}.weight"]]
            values += linear("lm_head", False) if len(layer.weights) > 1 else []
        pairs = zip(values, layer.weights, strict=True)
        layer.set_weights([x.astype("float32").reshape(w.shape) for x, w in pairs])
