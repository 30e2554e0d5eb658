"""What a stream, a `PromptCache` and a `Stepper` cost. It downloads distilgpt2."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.attention import header, row
from benchmarks.measure import in_process, processor, resident_mb, seconds_of

ROUNDS = 5
PROMPT, NEW_TOKENS = 16, 96
BEHIND, TURN = 1500, 16
WIDTH, WINDOW, KERNEL = 256, 128, 4
EARLY, LATE, TIMED_STEPS = 100, 20_000, 200


def best_of_turns(sides: dict[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, float]:
    times = [{name: seconds_of(run) for name, run in sides.items()} for _ in range(rounds + 1)]
    return {name: min(turn[name] for turn in times[1:]) for name in sides}  # the first compiles


def random_ids(count: int, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(1000, 20_000, count).tolist())


def stream_beside_call() -> dict[str, float]:
    import keras_attention as ka
    from ka_examples.cli import pretrained

    generator = ka.Generator(pretrained.load("distilbert/distilgpt2").model, None, pad_id=-1)
    prompt, texts = [random_ids(PROMPT)], set()
    seconds = best_of_turns(
        {
            "one call": lambda: texts.add(tuple(generator(prompt, NEW_TOKENS).ids.numpy()[0])),
            "a stream": lambda: texts.add(
                tuple(int(x[0]) for x in generator.stream(prompt, NEW_TOKENS))
            ),
        }
    )
    if len(texts) > 1:
        raise AssertionError("The stream's text is not the call's.")
    return seconds


def first_token_of_a_turn() -> dict[str, float]:
    """distilgpt2's shapes, with room for more positions than its 1,024, and so random weights."""
    from transformers import GPT2Config

    import keras_attention as ka
    from ka_examples.models import gpt2

    model = gpt2.build(GPT2Config(n_layer=6, n_positions=1536))
    generator, kept = ka.Generator(model, None, pad_id=-1), ka.PromptCache(1536)
    turns = {side: iter(range(1, 99)) for side in (None, kept)}

    def first_token(prompt_cache: Any) -> int:
        prompt = random_ids(BEHIND) + random_ids(TURN, seed=next(turns[prompt_cache]))
        return int(next(generator.stream([prompt], 1, prompt_cache))[0])

    sides = {"without": lambda: first_token(None), "with": lambda: first_token(kept)}
    seconds = best_of_turns(sides, rounds=3)
    if kept.reused != BEHIND:
        raise AssertionError(f"The cache served {kept.reused} tokens.")
    return seconds


def signal_steps() -> dict[str, tuple[Callable[..., Any], Any]]:
    """The derived and the hand-written step of one model, each with its first cache."""
    import keras
    import tensorflow as tf
    from keras import layers, ops

    import keras_attention as ka

    convolution = layers.Conv1D(WIDTH, KERNEL, padding="causal")
    attention = ka.MultiHeadAttention(4, WIDTH // 4, sliding_window=WINDOW, rotary_base=1e4)
    gru, signal = layers.GRU(WIDTH, return_sequences=True), keras.Input((None, WIDTH))
    x = convolution(signal)
    stepper = ka.Stepper(keras.Model(signal, gru(x + attention(x, x, use_causal_mask=True))))

    def by_hand(chunk: Any, state: Any) -> tuple[Any, Any]:
        recent, cache, hidden = state
        recent = ops.concatenate([recent, chunk], axis=1)
        x = ops.conv(recent, convolution.kernel) + convolution.bias
        mixed, cache = attention.step(x, cache)
        hidden, _ = gru.cell((x + mixed)[:, 0], [hidden])
        return hidden[:, None], (recent[:, 1:], cache, hidden)

    compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
    empty = (
        ops.zeros((1, KERNEL - 1, WIDTH)),
        attention.init_cache(1, WINDOW),
        ops.zeros((1, WIDTH)),
    )
    return {
        "`Stepper`": (compiled(stepper.step), stepper.init_cache(1, WINDOW)),
        "by hand": (compiled(by_hand), empty),
    }


def steps_early_and_late() -> tuple[dict[str, float], list[float]]:
    """Seconds for one step from each of four saved caches, and the memory at both positions."""
    import tensorflow as tf

    chunks = tf.unstack(tf.random.normal((TIMED_STEPS, 1, 1, WIDTH)))

    def run(step: Callable[..., Any], cache: Any, count: int) -> tuple[Any, Any]:
        for i in range(count):
            output, cache = step(chunks[i % TIMED_STEPS], cache)
        return output.numpy(), cache

    sides: dict[str, Callable[[], Any]] = {}
    memory, outputs = [], []
    for name, (step, cache) in signal_steps().items():
        for position, count in ((EARLY, EARLY), (LATE, LATE - EARLY)):
            output, cache = run(step, cache, count)
            memory.append(resident_mb("VmRSS"))
            sides[f"{name}, from step {position:,}"] = functools.partial(
                run, step, cache, TIMED_STEPS
            )
        outputs.append(output)
    np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-4)
    return {name: x / TIMED_STEPS for name, x in best_of_turns(sides, 15).items()}, memory


def main() -> None:
    print(processor())
    seconds = in_process("stream", stream_beside_call)
    print(header("distilgpt2 by", "tokens a second"))
    print(
        *(row(name, f"{NEW_TOKENS / x:.1f}") for name, x in seconds.items()), sep="\n", flush=True
    )

    seconds = in_process("turn", first_token_of_a_turn)
    print(header("a `PromptCache`", "ms to the first token"))
    print(*(row(name, f"{1e3 * x:,.0f}") for name, x in seconds.items()), sep="\n", flush=True)

    seconds, memory = in_process("signal", steps_early_and_late)
    print(header("a step", "ms", "the process's MB"))
    for (name, x), megabytes in zip(seconds.items(), memory, strict=True):
        print(row(name, f"{1e3 * x:.3f}", f"{megabytes:,.0f}"))


if __name__ == "__main__":
    main()
