"""What each optimization buys: the same work with it and without it, in turns.

Give some rows' numbers to measure only those. Try more than one machine before you delete an
optimization: transposed copies and late weight gradients gain 1.5× on some, and nothing on others.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import WEIGHING, in_process, processor, reset_peak, resident_mb, seconds_of
from benchmarks.sides import ours

WIDTH, VOCABULARY, DEPTH = 512, 4000, 2
ROUNDS = 3
Work = Callable[[], Any]


@functools.cache
def language_model(kind: str) -> Any:
    import keras
    from keras import layers

    import keras_attention as ka

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(kind if "mixed" in kind else "float32")
    ids = keras.Input((None,), dtype="int32")
    words = layers.ReversibleEmbedding(VOCABULARY, WIDTH)
    x = words(ids)
    for _ in range(DEPTH):
        x += ka.MultiHeadAttention(WIDTH // 64, 64)(x, x, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x))
    model = keras.Model(ids, words(x, reverse=True))
    keras.config.set_dtype_policy("float32")
    for dense in (layer for layer in model.layers if isinstance(layer, layers.Dense)):
        if kind == "LoRA":
            dense.enable_lora(8)
        elif kind.startswith("int"):
            dense.quantize(kind)
    return model


def generating(batch: int, tokens: int, kind: str = "float32", room: int = 0) -> Work:
    import keras_attention as ka

    generator = ka.Generator(language_model(kind), None, pad_id=None)
    prompts = np.arange(1, batch + 1)[:, None]
    if room:
        return lambda: [*generator.stream(prompts, tokens, ka.PromptCache(room))]
    return lambda: np.asarray(generator(prompts, tokens).ids)


def generating_in_a_graph(tokens: int, kind: str) -> Work:
    """Without XLA, as a translator and an export run."""
    import tensorflow as tf

    import keras_attention as ka

    generator = ka.Generator(language_model(kind), None, pad_id=None)
    search = tf.function(lambda prompts: generator(prompts, tokens).ids, autograph=False)
    return lambda: search(tf.constant([[1]])).numpy()


def multiplying(batch: int, kind: str) -> Work:
    """Eight steps through the large matrices of a model of distilgpt2's size."""
    import tensorflow as tf
    from keras import ops

    from keras_attention._backend.few_rows import products_of_few_rows
    from keras_attention._hooks.patching import intercepting

    shapes = [(50257, 768)] if kind == "tied" else [(768, 3072), (3072, 768)] * 9
    dtype = tf.int8 if kind == "int8" else tf.float32
    matrices = [tf.Variable(tf.ones(shape, dtype)) for shape in shapes]

    def step(x: Any) -> list[Any]:
        with products_of_few_rows(intercepting):
            for matrix in matrices:
                matrix = ops.transpose(matrix) if kind == "tied" else matrix
                x = tf.tanh(tf.cast(ops.matmul(tf.cast(x, dtype), matrix), tf.float32))
        return [x[:, :768] * tf.reduce_max(x)]

    @tf.function(jit_compile=True, autograph=False)
    def steps(x: Any) -> Any:
        return tf.while_loop(lambda _: True, step, [x], maximum_iterations=8)[0]

    return lambda: steps(tf.ones((batch, 768))).numpy()


def attending(case: Case) -> Work:
    return [*ours(case).values()][-1]  # under XLA, where the backend has it


def choosing_beams(batch: int, beams: int, vocabulary: int, tokens: int) -> Work:
    import tensorflow as tf

    import keras_attention as ka

    table = tf.random.stateless_normal((64, vocabulary), (0, 0))

    def step(ids: Any, state: None, _: None) -> tuple[Any, None]:
        return tf.gather(table, ids % 64), state

    @tf.function(jit_compile=True, autograph=False)
    def search(start: Any) -> Any:
        return ka.beam_search(step, None, start, None, tokens, beam_size=beams).ids

    return lambda: search(tf.range(batch)).numpy()


def best_of_all_pairs(log_probs: Any, next_log_probs: Any) -> tuple[Any, Any, Any]:
    from keras import ops

    (batch, beams), count = log_probs.shape, next_log_probs.shape[1]
    totals = ops.reshape(next_log_probs, (batch, beams, count)) + log_probs[..., None]
    best, indices = ops.top_k(ops.reshape(totals, (batch, -1)), beams)
    return best, indices // count, indices % count


def without_kernel(name: str) -> Any:
    from keras_attention._core import kernels

    return mock.patch.object(kernels, "KERNELS", [x for x in kernels.KERNELS if x.name != name])


def replacing(name: str, new: Any) -> Callable[[], Any]:
    return lambda: mock.patch(f"keras_attention.{name}", new)


class Row(NamedTuple):
    optimization: str
    work: str
    make: Callable[[], Work]
    switch_off: Callable[[], Any]  # gives a context
    backend: str = "tensorflow"
    saves_memory: bool = False


ROWS = [
    Row(
        "reading only the filled part of a cache",
        "500 tokens, batch 8",
        lambda: generating(8, 500),
        lambda: without_kernel("filled"),
    ),
    Row(
        "reading only the filled part of a cache",
        "a stream of 32 tokens, cache of 4,096",
        lambda: generating(1, 32, room=4096),
        lambda: without_kernel("filled"),
    ),
    *(
        Row(
            "work on the weights alone, done once",
            f"32 tokens in graph mode, {kind}",
            functools.partial(generating_in_a_graph, 32, kind),
            replacing("_generation.decoder.hoisting", mock.MagicMock()),
        )
        for kind in ("LoRA", "int4")
    ),
    *(
        Row(
            "products of a few rows",
            f"{kind}, batch {batch}",
            functools.partial(multiplying, batch, kind),
            replacing("_backend.few_rows.MOST_ROWS", 0),
        )
        for batch, kind in ((1, "float32"), (1, "int8"), (1, "tied"), (8, "tied"))
    ),
    Row(
        "transposed copies of the kernels",
        "128 tokens, batch 8",
        lambda: generating(8, 128),
        replacing("_backend.few_rows.MOST_COPIED_WEIGHTS", 0),
    ),
    Row(
        "changing a cache in place",
        "a stream of 32 tokens, batch 8, cache of 1,024",
        lambda: generating(8, 32, room=1024),
        replacing("_backend.compiling.is_large", lambda x: False),
    ),
    Row(
        "ranking tokens before beams",
        "64 rows of 4 beams, 20 tokens of 8,000, no model",
        lambda: choosing_beams(64, 4, 8000, 20),
        replacing("_search.beam.best_continuations", best_of_all_pairs),
    ),
    Row(
        "a mask that XLA can fuse",
        "padded, forward only, 8 × 512 × 512",
        lambda: attending(Case(8, 512, 512, training=False, padded_from=384, pads_queries=False)),
        lambda: without_kernel("capped"),
        saves_memory=True,
    ),
    Row(
        "a decoder's weight gradients after its loop",
        "training under XLA, 16 × 150 × 256",
        lambda: attending(Case(16, 150, 256, additive=True, decoder=True)),
        replacing("_backend.after_the_loop.LEAST_WEIGHTS", sys.maxsize),
    ),
    Row(
        "an online softmax on JAX",
        "causal, training, 1 × 2048 × 512",
        lambda: attending(Case(1, 2048, 512, causal=True, backend="jax")),
        replacing("_core.kernels.online.supports", lambda problem: False),
        "jax",
    ),
    Row(
        "PyTorch's fused kernel",
        "causal, training, 1 × 2048 × 512",
        lambda: attending(Case(1, 2048, 512, causal=True, backend="torch")),
        lambda: without_kernel("fused"),
        "torch",
    ),
]


def seconds_with_and_without(number: int) -> Any:
    chosen = ROWS[number]
    optimized, plain, times = chosen.make(), None, []
    for _ in range(ROUNDS + 1):  # the first round compiles
        seconds = seconds_of(optimized)
        with chosen.switch_off():
            plain = plain or chosen.make()
            times.append((seconds, seconds_of(plain)))
    return np.min(times[1:], axis=0)


def megabytes_with_and_without(number: int) -> str:
    def megabytes() -> float:
        (work := ROWS[number].make())()
        before = reset_peak()
        work()
        return resident_mb("VmHWM") - before

    optimized = megabytes()
    with ROWS[number].switch_off():
        return f", and {optimized:.0f} MB against {megabytes():.0f}"


def main() -> None:
    print(processor())
    print(header("optimization", "work", "ms", "without it, ms", "faster by"))
    for number in map(int, sys.argv[1:] or range(len(ROWS))):
        name, work, _, _, backend, saves_memory = ROWS[number]
        if importlib.util.find_spec(backend):
            times = in_process("both", seconds_with_and_without, number, backend=backend)
            gain = f"{times[1] / times[0]:.2f}×"
            if saves_memory:
                gain += in_process(WEIGHING, megabytes_with_and_without, number)
            print(row(name, work, *(f"{1e3 * x:,.0f}" for x in times), gain), flush=True)


if __name__ == "__main__":
    main()
