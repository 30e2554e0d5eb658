"""A LoRA training step of a small Llama from keras-hub, before and after `convert`.

keras-hub needs Colab's versions, so `make bench` runs this in `.venv-colab`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import measure, processor
from benchmarks.modes import Modes
from benchmarks.sides import SIDES

CASE = Case(1, 4096, 256, causal=True)
BLOCKS, VOCABULARY, RANK = 4, 4000, 8


def training_step(case: Case, converted: bool, xla: bool) -> Callable[[], list[Any]]:
    """The step returns its loss, and how far each trained weight has moved."""
    import keras
    import keras_hub

    import keras_attention as ka

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=VOCABULARY,
        num_layers=BLOCKS,
        num_query_heads=case.heads,
        num_key_value_heads=case.heads // 2,
        hidden_dim=case.width,
        intermediate_dim=case.width * 8 // 3,
    )
    backbone.enable_lora(RANK)
    model = keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)
    model = ka.convert(model) if converted else model
    model.compile(keras.optimizers.SGD(1.0), jit_compile=xla)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(case.batch, case.length + 1))
    batch = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, :-1])}
    start = [weight.numpy() for weight in model.trainable_weights]

    def step() -> list[Any]:
        loss = model.train_on_batch(batch, ids[:, 1:], return_dict=True)["loss"]
        moves = (now.numpy() - x for now, x in zip(model.trainable_weights, start, strict=True))
        return [loss, *moves]

    return step


def llama(case: Case, converted: bool) -> Modes:
    return {mode: training_step(case, converted, mode == "XLA") for mode in ("graph", "XLA")}


# Each side's process imports this module, and so knows these too.
SIDES["Llama"] = functools.partial(llama, converted=False)
SIDES["converted Llama"] = functools.partial(llama, converted=True)


def main() -> None:
    results = measure(["Llama", "converted Llama"], CASE, seconds=40)
    print(f"{CASE.size}, {BLOCKS} blocks, on {processor()}\n")
    print(header("mode", "MB", "MB, converted", "ratio", "seconds", "seconds, converted", "ratio"))
    for mode in ("graph", "XLA"):
        before, after = results["Llama", mode], results["converted Llama", mode]
        memory = (f"{x.memory_mb:,.0f}" for x in (before, after))
        seconds = (f"{x.ms / 1e3:.1f}" for x in (before, after))
        ratios = [f"{x:.2f}" for x in (after.memory_mb / before.memory_mb, after.ms / before.ms)]
        print(row(mode, *memory, ratios[0], *seconds, ratios[1]))


if __name__ == "__main__":
    main()
