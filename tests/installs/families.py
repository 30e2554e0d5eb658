"""Tiny random models of keras-hub's families, and a padded batch for each."""

import keras_hub
import numpy as np

from tests.helpers import ROOT, normal, randomize

VOCABULARY, MELS = 11, 5
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24}
HEADS = {"num_heads": 4}
GROUPED_HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
# Padded on the right with 0. No two rows are equally long, and the two arrays' widths differ.
TOKENS = np.array([[1, 5, 3, 8, 2, 9], [1, 7, 4, 0, 0, 0], [1, 10, 6, 6, 3, 0]], "int32")
SOURCE = np.array([[4, 9, 2, 7, 0, 0, 0], [3, 3, 8, 5, 10, 1, 6], [6, 2, 0, 0, 0, 0, 0]], "int32")


def family(backbone, task=None, **defaults):
    """A function that builds the model. Its keyword arguments go to the backbone."""

    def build(**options):
        model = randomize(backbone(**{**SIZES, "dropout": 0.0, **defaults, **options}))
        return model if task is None else task(model, preprocessor=None)

    return build


hub = keras_hub.models
FAMILIES = {
    "GPT-2": family(hub.GPT2Backbone, hub.GPT2CausalLM, **HEADS, max_sequence_length=32),
    "BART": family(hub.BartBackbone, hub.BartSeq2SeqLM, **HEADS, max_sequence_length=32),
    "Whisper": family(
        hub.WhisperBackbone,
        **HEADS,
        num_mels=MELS,
        max_encoder_sequence_length=14,
        max_decoder_sequence_length=32,
    ),
    "Llama": family(hub.LlamaBackbone, hub.LlamaCausalLM, **GROUPED_HEADS),
    "Mistral": family(hub.MistralBackbone, hub.MistralCausalLM, **GROUPED_HEADS, sliding_window=4),
    "Qwen": family(hub.QwenBackbone, hub.QwenCausalLM, **GROUPED_HEADS),
    # With Gemma 2's options: capped scores, and a window in every other block.
    "Gemma": family(
        hub.GemmaBackbone,
        hub.GemmaCausalLM,
        **GROUPED_HEADS,
        head_dim=6,
        attention_logit_soft_cap=2.0,
        use_sliding_window_attention=True,
        sliding_window_size=4,
    ),
    "T5": family(hub.T5Backbone, **HEADS),
}


def padded_batch(model):
    """Three examples, as the dict that `model` takes. A source has 7 positions and a text has 6."""
    arrays = {"encoder_features": normal(3, 14, MELS)}
    for prefix, ids in (("", TOKENS), ("decoder_", TOKENS), ("encoder_", SOURCE)):
        arrays |= {f"{prefix}token_ids": ids, f"{prefix}padding_mask": (ids > 0).astype("int32")}
    return {name: arrays[name] for name in model.input}


def the_manual_s_table():
    """For each family, what it says of `Generator`, `convert` and `attention_maps`."""
    lines = (ROOT / "docs/keras-hub.md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]
    return {name: cells for name, *cells in rows}
