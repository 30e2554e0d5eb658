"""One engine in a process of its own: `python -m benchmarks.engines.sides ENGINE MODEL`.

For each line of input, which holds prompts as JSON, it generates and prints a line of JSON. It
imports only what its engine needs, as the engines do not share an environment.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

NEW_TOKENS = 96
CORES = len(os.sched_getaffinity(0))

Generate = Callable[[list[list[int]]], Any]  # from prompts of one length to the new ids


def ours(name: str, int8: bool = False) -> Callable[[], Generate]:
    """As every engine's function does, it loads the weights and leaves the rest to be timed."""
    import keras_attention as ka
    from ka_examples.cli import pretrained

    model = pretrained.load(name).model
    if int8:
        model.quantize("int8")

    def start() -> Generate:
        generator = ka.Generator(model, None, pad_id=-1)
        return lambda prompts: generator(prompts, NEW_TOKENS).ids.numpy().tolist()

    return start


def keras_hub(name: str) -> Callable[[], Generate]:
    import numpy as np
    from keras_hub import models

    backbone = models.Backbone.from_preset(f"hf://{name}", dtype="float32")
    is_gpt2 = isinstance(backbone, models.GPT2Backbone)
    task = (models.GPT2CausalLM if is_gpt2 else models.Llama3CausalLM)(backbone)

    def generate(prompts: list[list[int]]) -> Any:
        ids = np.pad(np.array(prompts, "int32"), ((0, 0), (0, NEW_TOKENS)))
        found = task.generate({"token_ids": ids, "padding_mask": ids > 0}, stop_token_ids=None)
        return found["token_ids"][:, -NEW_TOKENS:].tolist()

    def start() -> Generate:
        task.compile(sampler="greedy", jit_compile=True)
        return generate

    return start


def transformers(name: str) -> Callable[[], Generate]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]]) -> Any:
        ids = torch.tensor(prompts)
        found = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        return found[:, -NEW_TOKENS:].tolist()

    return lambda: generate


def ctranslate2(name: str, compute_type: str = "float32") -> Callable[[], Generate]:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        engine = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=CORES)
        with open(f"{folder}/vocabulary.json", encoding="utf-8") as file:
            vocabulary = json.load(file)

    def generate(prompts: list[list[int]]) -> Any:
        tokens = [[vocabulary[i] for i in prompt] for prompt in prompts]
        options = {"include_prompt_in_result": False, "end_token": [], "max_length": NEW_TOKENS}
        return [x.sequences_ids[0] for x in engine.generate_batch(tokens, **options)]

    return lambda: generate


ENGINES: dict[str, Callable[[str], Callable[[], Generate]]] = {
    "ours": ours,
    "keras-hub": keras_hub,
    "transformers": transformers,
    "CTranslate2": ctranslate2,
    "ours, int8": lambda name: ours(name, int8=True),
    "CTranslate2, int8": lambda name: ctranslate2(name, "int8"),
}


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # what an engine prints is no answer
    start, generate = ENGINES[sys.argv[1]](sys.argv[2]), None
    for line in sys.stdin:
        began = time.perf_counter()
        generate = generate or start()
        started = time.perf_counter()
        ids = generate(json.loads(line))
        seconds = {"start": started - began, "call": time.perf_counter() - started}
        print(json.dumps({"ids": ids, **seconds}), file=answers, flush=True)


if __name__ == "__main__":
    main()
