"""Greedy generation by `Generator`, by a hand-written step, and by running the model again."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.attention import header, row
from benchmarks.measure import in_process, seconds_of

TOKENS, VOCABULARY, WIDTH, HEADS, DEPTH = 256, 4000, 256, 4, 4
ROUNDS = 7


def language_model(stock: bool) -> tuple[Any, Any]:
    """The model, with the same weights on either attention layer, and its parts."""
    import keras
    from keras import layers, ops

    import keras_attention as ka

    attention = layers.MultiHeadAttention if stock else ka.MultiHeadAttention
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
    ids = keras.Input((None,), dtype="int32")
    x = words(ids) + places(ops.cumsum(ops.ones_like(ids), axis=1) - 1)
    for norm, attend, feed in blocks:
        normed = norm(x)
        x += attend(normed, normed, use_causal_mask=True)
        x += feed(x)
    model, random = keras.Model(ids, head(x)), np.random.default_rng(0)
    for weight in model.trainable_weights:
        if len(weight.shape) > 1:
            weight.assign(random.normal(0, WIDTH**-0.5, weight.shape))
    return model, (words, places, blocks, head, keras.Model(ids, x))


def under_xla(step: Any, first_state: Callable[[], Any]) -> Callable[[], Any]:
    import tensorflow as tf

    import keras_attention as ka

    @tf.function(jit_compile=True, autograph=False)
    def search(start: Any) -> Any:
        return ka.greedy_search(step, first_state(), start, None, TOKENS).ids

    return lambda: search(tf.constant([1])).numpy()


def by_hand() -> Callable[[], Any]:
    _, (words, places, blocks, head, _) = language_model(stock=False)

    def step(ids: Any, caches: Any, _: Any) -> tuple[Any, Any]:
        x, new_caches = (words(ids) + places(caches[0].index))[:, None], []
        for (norm, attend, feed), cache in zip(blocks, caches, strict=True):
            update, cache = attend.step(norm(x), cache)
            x += update
            x += feed(x)
            new_caches.append(cache)
        return head(x)[:, 0], new_caches

    return under_xla(step, lambda: [attend.init_cache(1, TOKENS) for _, attend, _ in blocks])


def again() -> Callable[[], Any]:
    """XLA needs one shape, so the prefix is padded. Only one position's logits are computed."""
    import tensorflow as tf

    _, (*_, head, body) = language_model(stock=True)

    def step(ids: Any, state: Any, _: Any) -> tuple[Any, Any]:
        prefix, index = state
        prefix = tf.where(tf.range(TOKENS) == index[:, None], ids[:, None], prefix)
        return head(body(prefix)[:, index[0], None])[:, 0], (prefix, index + 1)

    return under_xla(step, lambda: (tf.zeros((1, TOKENS), tf.int32), tf.zeros((1,), tf.int32)))


def derived(stock: bool) -> Callable[[], Any]:
    import keras_attention as ka

    generator = ka.Generator(language_model(stock)[0], end_id=None)
    return lambda: generator([[1]], TOKENS).ids.numpy()


SIDES: dict[str, Callable[[], Callable[[], Any]]] = {
    "a hand-written step with the cache": by_hand,
    "`Generator`": lambda: derived(stock=False),
    "`Generator`, on Keras's attention": lambda: derived(stock=True),
    "the model again for each token": again,
}


@functools.cache
def ready(side: str) -> tuple[Callable[[], Any], np.ndarray]:
    return (search := SIDES[side]()), search()


def turn(side: str) -> tuple[float, np.ndarray]:
    search, ids = ready(side)
    return seconds_of(search), ids


def seconds_to_derive() -> float:
    import keras_attention as ka
    from ka_examples.training import settings, speed, translator

    pairs = [("x" * 65, "x" * 70)] * 29_000
    like_multi30k = settings.for_corpus(pairs, "transformer", 30, speed.Speed(1e11))
    model = translator.build("transformer", like_multi30k.vocabulary_size, like_multi30k, True)
    return seconds_of(lambda: ka.Generator(model, None))


def main() -> None:
    rounds = [{side: in_process(side, turn, side) for side in SIDES} for _ in range(ROUNDS)]
    if len({ids.tobytes() for _, ids in rounds[0].values()}) > 1:
        raise AssertionError("The sides generated different tokens.")
    best = {side: min(turns[side][0] for turns in rounds) for side in SIDES}
    first, *_, last = best.values()
    print(header(f"{TOKENS} tokens by", "seconds", "beside the first", "faster than the last"))
    for side, seconds in best.items():
        print(row(side, f"{seconds:.2f}", f"{seconds / first:.2f}×", f"{last / seconds:.1f}×"))
    print(f"Deriving the example Transformer's step: {in_process('new', seconds_to_derive):.1f} s.")


if __name__ == "__main__":
    main()
