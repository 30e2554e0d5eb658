"""Llama (Touvron et al., 2023) and its kin on this package's layers, from Hugging Face's layout."""

from typing import Any

import keras
import numpy as np
from keras import layers

import keras_attention as ka

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2")


def windows_of(config: Any) -> list[int | None]:
    """Each block's sliding window, or None where it reads the whole text."""
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if unknown := sorted({*kinds} - {*known}):
        raise ValueError(f"its layer_types has {unknown}, and its other settings allow {[*known]}")
    return [known[kind] for kind in kinds]


def build(config: Any) -> keras.Model:
    """Ids to the logits of each next token. `config` is transformers' for the model's type."""
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"its hidden_act is {config.hidden_act}, and not silu")
    if config.rope_parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("it sets partial_rotary_factor, which these types of model do not have")
    # Only Llama has settings for biases. Qwen2 has them in its attention, and Mistral has none.
    is_llama = config.model_type == "llama"
    attention_bias = config.attention_bias if is_llama else config.model_type == "qwen2"
    mlp_bias = is_llama and config.mlp_bias
    width, ids = config.hidden_size, keras.Input((None,), dtype="int32", name="ids")

    def norm(x: Any, name: str) -> Any:
        return layers.RMSNormalization(epsilon=config.rms_norm_eps, name=name)(x)

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        return layers.Dense(units, activation, mlp_bias, name=name)(x)

    tied = config.tie_word_embeddings
    words = layers.ReversibleEmbedding(config.vocab_size, width, tied, name="embed_tokens")
    x = words(ids)
    for i, window in enumerate(windows_of(config)):
        block = f"layers.{i}"
        attention = ka.MultiHeadAttention(
            config.num_attention_heads,
            getattr(config, "head_dim", None) or width // config.num_attention_heads,
            use_bias=attention_bias,
            num_key_value_heads=config.num_key_value_heads,
            rotary=ka.Rotary(scaling=config.rope_parameters),
            sliding_window=window,
            name=f"{block}.self_attn",
        )
        normed = norm(x, f"{block}.input_layernorm")
        x = x + attention(normed, normed, use_causal_mask=True)
        normed = norm(x, f"{block}.post_attention_layernorm")
        gate = dense(normed, config.intermediate_size, f"{block}.mlp.gate_proj", "silu")
        hidden = gate * dense(normed, config.intermediate_size, f"{block}.mlp.up_proj")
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
