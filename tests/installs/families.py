"""Tiny random models of keras-hub's families, and their inputs. Any keras-hub since 0.26 serves."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import keras_hub
import numpy as np

from tests.helpers import normal
from tests.installs import manual_table

hub = keras_hub.models

VOCABULARY, MELS, IMAGE, AUDIO, WINDOW = 11, 5, 8, 4000, 4
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24}
HEADS = {"num_heads": 4}
GROUPED_HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
# Padded on the right with 0. No two rows are equally long, and the two arrays' widths differ.
TOKENS = np.array([[1, 5, 3, 8, 2, 9], [1, 7, 4, 0, 0, 0], [1, 10, 6, 6, 3, 0]], "int32")
SOURCE = np.array([[4, 9, 2, 7, 0, 0, 0], [3, 3, 8, 5, 10, 1, 6], [6, 2, 0, 0, 0, 0, 0]], "int32")

# The families name the same sizes differently. A class gets each of these that it has a name for.
LAYER_TYPES = ["sliding_attention", "full_attention"]
SETTINGS = {
    **dict.fromkeys(["vocabulary_size", "vocab_size", "text_vocab_size"], VOCABULARY),
    **dict.fromkeys(["num_layers", "num_hidden_layers", "num_layers_enc", "num_layers_dec"], 2),
    **dict.fromkeys(["hidden_dim", "hidden_size", "text_hidden_size", "vision_dim"], 16),
    **dict.fromkeys(["intermediate_dim", "mlp_dim", "moe_intermediate_dim"], 24),
    **dict.fromkeys(["shared_expert_intermediate_dim", "shared_expert_intermediate_size"], 8),
    **dict.fromkeys(["num_heads", "num_query_heads", "num_attention_heads"], 4),
    **dict.fromkeys(["max_sequence_length", "max_position_embeddings", "max_label_length"], 32),
    **dict.fromkeys(["dropout", "dropout_rate", "attention_dropout"], 0.0),
    **dict.fromkeys(["sliding_window", "sliding_window_size"], WINDOW),
    **{"num_key_value_heads": 2, "num_experts": 3, "top_k": 2, "num_query_tokens": 3},
    **{"image_size": IMAGE, "patch_size": 4, "qformer_hidden_dim": 16},
}


def tiny(kind, **options):
    names = {*inspect.signature(kind.__init__).parameters}
    return kind(**{name: x for name, x in SETTINGS.items() if name in names} | options)


def lively(model):
    """Weights with which each token depends on the whole text. Gains stay near 1 for that."""
    for seed, weight in enumerate(model.trainable_weights):
        noise = normal(*weight.shape, seed=seed + 1)
        is_vector = len(weight.shape) < 2 or weight.name == "bias"
        weight.assign(weight + 0.1 * noise if is_vector else 0.35 * noise)
    return model


class Family(NamedTuple):
    """Call it to build the model. Keyword arguments go to the backbone."""

    task: str | None  # its name in `keras_hub.models`. With None, the model is the backbone.
    backbone: str
    options: dict
    parts: Callable[[], dict] = dict  # makes the backbone's arguments that are models themselves

    @property
    def is_installed(self):
        return hasattr(hub, self.task or self.backbone)

    def __call__(self, **options):
        model = tiny(getattr(hub, self.backbone), **self.parts() | self.options | options)
        if self.task:
            model = getattr(hub, self.task)(backbone=model, preprocessor=None, compile=False)
        return lively(model)


def causal(prefix, parts=dict, **options):
    return Family(f"{prefix}CausalLM", f"{prefix}Backbone", options, parts)


def seq2seq(prefix, parts=dict, **options):
    return Family(f"{prefix}Seq2SeqLM", f"{prefix}Backbone", options, parts)


def on_both_sides(**options):
    return {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in options.items()}


def parts_of_blip(language_model):
    eyes = {"use_patch_bias": True, "use_class_token": True, "initializer_range": 0.02}
    eyes |= {"use_mha_bias": True, "use_mlp_bias": True, "layer_norm_epsilon": 1e-6}
    return lambda: {
        "vision_encoder": tiny(hub.BLIP2VisionEncoder, **eyes),
        "qformer": tiny(hub.BLIP2QFormer, cross_attention_frequency=1, layer_norm_epsilon=1e-6),
        "language_model": tiny(getattr(hub, language_model)),
    }


def parts_of_parseq():
    vit = tiny(hub.ViTBackbone, image_shape=(IMAGE, IMAGE, 3), use_class_token=False)
    return {"image_encoder": vit}


GEMMA = {"head_dim": 6, "use_sliding_window_attention": True}
T5_GEMMA = {
    **on_both_sides(hidden_dim=16, intermediate_dim=24, num_layers=2, layer_types=LAYER_TYPES),
    **on_both_sides(num_attention_heads=4, num_key_value_heads=2, head_dim=6),
    "cross_attention_hidden_size": 16,
}
QWEN_3_5 = {
    **{"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 4},
}
EVERY_FAMILY = {
    "BART": seq2seq("Bart"),
    "BLIP-2 with Flan-T5": seq2seq("BLIP2", parts_of_blip("BLIP2FlanT5")),
    "BLIP-2 with OPT": causal("BLIP2", parts_of_blip("BLIP2CustomOPT")),
    "BLOOM": causal("Bloom"),
    "EdRec": seq2seq("EdRec"),
    "Falcon": causal("Falcon"),
    # With Gemma 2's options: capped scores, and a window in every other block.
    "Gemma": causal("Gemma", **GEMMA, attention_logit_soft_cap=2.0),
    "Gemma 3": causal("Gemma3", **GEMMA),
    # As in the released models, the last blocks of these two read an earlier block's keys.
    "Gemma 3n": causal(
        "Gemma3n",
        num_hidden_layers=4,
        layer_types=LAYER_TYPES * 2,
        num_kv_shared_layers=2,
        intermediate_size=[24] * 4,
        head_dim=6,
        pad_token_id=0,
        hidden_activation="gelu_approximate",
        rope_theta=1e4,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=4,
        altup_num_inputs=2,
        laurel_rank=2,
    ),
    "Gemma 4": causal("Gemma4", **GEMMA, layer_types=LAYER_TYPES, global_head_dim=8),
    "Gemma 4 with shared keys": causal(
        "Gemma4",
        **GEMMA,
        num_layers=4,
        layer_types=LAYER_TYPES * 2,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=4,
    ),
    "GPT-2": causal("GPT2"),
    "GPT-NeoX": causal("GPTNeoX", rotary_percentage=0.5),
    "GPT-OSS": causal("GptOss"),
    "Llama": causal("Llama"),
    "Llama 3": causal("Llama3"),
    "Mistral": causal("Mistral"),
    "Mixtral": causal("Mixtral"),
    "Moonshine": Family(
        "MoonshineAudioToText",
        "MoonshineBackbone",
        {"hidden_dim": 32, "filter_dim": 32, **on_both_sides(num_layers=2, num_heads=4)},
    ),
    "OPT": causal("OPT"),
    "PaliGemma": causal(
        "PaliGemma",
        head_dim=6,
        vit_patch_size=4,
        vit_num_heads=2,
        vit_hidden_dim=8,
        vit_num_layers=1,
        vit_intermediate_dim=8,
    ),
    "PARSeq": causal(
        "PARSeq",
        parts_of_parseq,
        decoder_hidden_dim=16,
        num_decoder_layers=1,
        num_decoder_heads=4,
        decoder_mlp_dim=24,
    ),
    "Phi-3": causal("Phi3"),
    "Qwen": causal("Qwen"),
    "Qwen MoE": causal("QwenMoe"),
    "Qwen3": causal("Qwen3", head_dim=6),
    "Qwen3 MoE": causal("Qwen3Moe", head_dim=6),
    "Qwen3.5": causal("Qwen3_5", **QWEN_3_5),
    "Qwen3.5 MoE": causal("Qwen3_5Moe", **QWEN_3_5),
    "RWKV-7": causal("RWKV7", head_size=4, gate_lora=4, mv_lora=4, aaa_lora=4, decay_lora=4),
    "SmolLM3": causal(
        "SmolLM3",
        rope_layer_enabled_list=[True, False],
        layer_types=["attention"] * 2,
        attention_bias=False,
        mlp_bias=False,
        layer_norm_epsilon=1e-5,
        rope_theta=1e4,
        partial_rotary_factor=1.0,
    ),
    "T5": Family("T5Seq2SeqLM" if hasattr(hub, "T5Seq2SeqLM") else None, "T5Backbone", {}),
    "T5Gemma": seq2seq("T5Gemma", **T5_GEMMA),
    "T5Gemma 2": seq2seq("T5Gemma2", **T5_GEMMA),
    "Whisper": Family(
        None,
        "WhisperBackbone",
        {"num_mels": MELS, "max_encoder_sequence_length": 14, "max_decoder_sequence_length": 32},
    ),
}
# Those that `make colab` tests in depth.
FAMILIES = {
    name: EVERY_FAMILY[name]
    for name in ("GPT-2", "BART", "Whisper", "Llama", "Mistral", "Qwen", "Gemma", "T5")
}


def family(backbone, task=None, **options):
    return Family(task and task.__name__, backbone.__name__, options)


def side_of(model):
    """What the names of the inputs that grow begin with."""
    return "decoder_" if "decoder_token_ids" in model.input else ""


def padded_batch(model):
    """Three examples, as the dict that `model` takes. A source has 7 positions and a text has 6."""
    arrays = {
        "encoder_features": normal(3, 14, MELS),
        "encoder_input_values": normal(3, AUDIO, 1),
        "images": normal(3, IMAGE, IMAGE, 3),
        "position_ids": np.indices(TOKENS.shape, "int32")[1],
        "response_mask": np.zeros_like(TOKENS),
    }
    for prefix, ids in (("", TOKENS), ("decoder_", TOKENS), ("encoder_", SOURCE)):
        arrays |= {f"{prefix}token_ids": ids, f"{prefix}padding_mask": (ids > 0).astype("int32")}
    if "encoder_input_values" in model.input:
        arrays["encoder_padding_mask"] = np.ones((3, AUDIO), "int32")
    return {name: arrays[name].astype(x.dtype) for name, x in model.input.items()}


def logits_of(model, batch):
    """Of a task or a backbone, as (batch, length, vocabulary)."""
    output = model(batch)
    if isinstance(model, hub.Backbone):
        hidden = output["decoder_sequence_output"] if isinstance(output, dict) else output
        hidden *= hidden.shape[-1] ** -0.5 if isinstance(model, hub.T5Backbone) else 1
        output = model.token_embedding(hidden, reverse=True)
    return np.array(output)


def with_text(model, example, ids):
    """One example of a batch, with `ids` in place of its prompt. They begin with that prompt."""
    side, places = side_of(model), np.arange(len(ids))
    text = {
        f"{side}token_ids": ids,
        f"{side}padding_mask": np.ones_like(ids),
        "position_ids": places,
        "response_mask": places >= example[f"{side}padding_mask"].sum(),
    }
    return {name: np.asarray(text.get(name, x), x.dtype)[None] for name, x in example.items()}


def greedy_by_the_whole_model(model, batch, count):
    """For each example alone and unpadded: its `count` new ids, and the logits that chose them."""
    side, found = side_of(model), []
    for row in range(len(batch[f"{side}token_ids"])):
        example = {name: x[row] for name, x in batch.items()}
        ids = example[f"{side}token_ids"][example[f"{side}padding_mask"] > 0].tolist()
        logits = []
        for _ in range(count):
            logits.append(logits_of(model, with_text(model, example, ids))[0, -1])
            ids.append(int(logits[-1].argmax()))
        found.append((ids[-count:], np.array(logits)))
    return found


def the_manual_s_table():
    """For each of `FAMILIES`: `Generator` on the installed version, `convert` and the maps."""
    _, rows, _ = manual_table.read()
    columns = ("Colab" if manual_table.IS_COLAB else "Generator", "convert", "maps")
    return {name: [rows[name][x] for x in columns] for name in FAMILIES}
