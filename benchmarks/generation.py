"""Greedy generation with the cache, against the same model on Keras's layer. Both use XLA."""

from typing import Any

import numpy as np

from benchmarks.measure import in_process, seconds_of

TOKENS, VOCABULARY, WIDTH, HEADS, DEPTH = 256, 4000, 256, 4, 4
SECONDS = 8  # for each side: long enough to outlast a slow spell of the machine


def generate(cached: bool, batch: int) -> tuple[float, np.ndarray]:
    """The seconds that it takes, and the ids."""
    import keras
    import tensorflow as tf
    from keras import layers

    import keras_attention as ka

    attention = ka.MultiHeadAttention if cached else layers.MultiHeadAttention
    words, places = layers.Embedding(VOCABULARY, WIDTH), layers.Embedding(TOKENS, WIDTH)
    head = keras.Sequential([layers.RMSNormalization(), layers.Dense(VOCABULARY)])
    blocks = [
        (
            layers.RMSNormalization(),
            attention(HEADS, WIDTH // HEADS),
            keras.Sequential(
                [layers.RMSNormalization(), layers.Dense(4 * WIDTH, "relu"), layers.Dense(WIDTH)]
            ),
        )
        for _ in range(DEPTH)
    ]

    def whole_prefix(ids: Any) -> Any:
        x = words(ids) + places(tf.range(ids.shape[1]))
        for norm, attend, feed in blocks:
            normed = norm(x)
            x += attend(normed, normed, use_causal_mask=True)
            x += feed(x)
        return x

    def recomputing_step(ids: Any, state: Any, _: Any) -> tuple[Any, Any]:
        """XLA needs one shape, so the prefix is padded. Only one position's logits are computed."""
        prefix, index = state
        prefix = tf.where(tf.range(TOKENS) == index[:, None], ids[:, None], prefix)
        return head(whole_prefix(prefix)[:, index[0], None])[:, 0], (prefix, index + 1)

    def cached_step(ids: Any, caches: Any, _: Any) -> tuple[Any, Any]:
        x, new_caches = (words(ids) + places(caches[0].index))[:, None], []
        for (norm, attend, feed), cache in zip(blocks, caches, strict=True):
            update, cache = attend.step(norm(x), cache)
            x += update
            x += feed(x)
            new_caches.append(cache)
        return head(x)[:, 0], new_caches

    head(whole_prefix(tf.zeros((1, 2), tf.int32)))
    random = np.random.default_rng(0)
    for layer in (words, places, head, *(layer for block in blocks for layer in block)):
        for weight in layer.trainable_weights:
            if len(weight.shape) > 1:
                weight.assign(random.normal(0, WIDTH**-0.5, weight.shape))
    head.layers[-1].bias.assign(np.where(np.arange(VOCABULARY) == 0, -1e4, 0))  # never ends early

    @tf.function(jit_compile=True, autograph=False)
    def search(start: Any) -> Any:
        state: Any = (tf.zeros((batch, TOKENS), tf.int32), tf.zeros((batch,), tf.int32))
        if cached:
            state = [attend.init_cache(batch, TOKENS) for _, attend, _ in blocks]
        step = cached_step if cached else recomputing_step
        return ka.greedy_search(step, state, start, 0, TOKENS).ids

    start = tf.range(1, batch + 1)
    ids = search(start).numpy()
    times: list[float] = []
    while sum(times) < SECONDS:
        times.append(seconds_of(lambda: search(start)))
    return min(times), ids


def main() -> None:
    ours, our_ids = in_process("ours", generate, True, 1)
    keras, keras_ids = in_process("Keras", generate, False, 1)
    if not np.array_equal(our_ids, keras_ids):
        raise AssertionError("The cache and the recomputed prefix generated different tokens.")
    print(f"{TOKENS} tokens: {ours:.2f} s with the cache, {keras:.2f} s on Keras's layer", end="")
    print(f" ({keras / ours:.1f}×).")


if __name__ == "__main__":
    main()
