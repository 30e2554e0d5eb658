"""Users' layers, drawn from a grammar of operations. Some mix positions rarely, or far back."""

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from tests.helpers import normal, randomize

WIDTH, LENGTH, FAR = 8, 60, 41
KERNEL = normal(WIDTH, WIDTH, seed=1) / 3
EXPERTS = normal(WIDTH, WIDTH, WIDTH, seed=2) / 3


def steps(x):
    return ops.arange(ops.shape(x)[1], dtype="float32")


def earlier(x, lag):
    return ops.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, : ops.shape(x)[1]]


def experts(x):
    gates, chosen = ops.top_k(ops.softmax(ops.matmul(x, KERNEL)), 2)
    outputs = ops.einsum("btd,edf->btef", x, EXPERTS)
    picked = ops.take_along_axis(outputs, ops.expand_dims(chosen, -1), axis=2)
    return ops.sum(picked * gates[..., None], axis=2)


def flat_experts(x):
    rows = ops.reshape(x, (-1, WIDTH))
    gates = ops.one_hot(ops.argmax(rows, -1), WIDTH)
    parts = [gates[:, i : i + 1] * ops.matmul(rows, EXPERTS[i]) for i in range(2)]
    return x + ops.reshape(sum(parts), ops.shape(x))


def time_major(x):
    y = ops.transpose(x, (1, 0, 2))
    return ops.transpose(y / ops.sqrt(1 + ops.mean(y * y, -1, keepdims=True)), (1, 0, 2))


def gated(x):
    a, b = ops.split(ops.matmul(x, KERNEL), 2, axis=-1)
    return ops.concatenate([ops.silu(a) * b, ops.gelu(b)], -1)


def turned(x):
    angles = steps(x)[:, None] * ops.linspace(0.1, 1.0, WIDTH)
    return x * ops.cos(angles) + ops.flip(x, -1) * ops.sin(angles)


HARMLESS = {
    "experts": experts,
    "flat experts": flat_experts,
    "time-major": time_major,
    "gated": gated,
    "along the features": lambda x: ops.roll(ops.cumsum(ops.sort(x, -1), -1), 1, -1) / 4,
    "clipped": lambda x: ops.where(x > 0, ops.clip(x, 0, 1), ops.zeros_like(x) + x / 2),
    "sinusoids": lambda x: x + ops.sin(steps(x)[None, :, None] * ops.linspace(0.1, 1.0, WIDTH)),
    "late": lambda x: ops.multiply(x, 1 + ops.cast(steps(x) > FAR, "float32")[:, None]),
    "turned": turned,
}


def is_rare(signal):
    """True where the signal is far outside the range of any trial's numbers."""
    return signal[..., :1] > 50


def after_a_separator(x, signal):
    return x + ops.cumsum(ops.cast(is_rare(signal), "float32"), axis=1)


def first_at_a_separator(x, signal):
    at = ops.where(is_rare(signal), 0, ops.cast(steps(x), "int32")[:, None])
    return ops.take_along_axis(x, at, axis=1)


def faint_attention(x, signal):
    """Its scores, and what it adds, vanish unless the signal is large."""
    mix = ka.ops.dot_product_attention(*[signal[:, :, None] / 99] * 3, is_causal=True)[:, :, 0]
    return x + mix**5


MIXING = {
    "a far lag": lambda x, _: x - earlier(x, FAR),
    "a far lag by slices": lambda x, _: ops.concatenate([x[:, :FAR], x[:, FAR:] - x[:, :-FAR]], 1),
    "a far lag by indices": lambda x, _: ops.take(
        x, ops.cast(ops.mod(steps(x), FAR), "int32"), axis=1
    ),
    "a late feature": lambda x, _: ops.concatenate(
        [x[..., 1:], ops.ones_like(x[..., :1]) * ops.cast(steps(x) > FAR, "float32")[:, None]], -1
    ),
    "a far convolution": lambda x, _: ops.conv(
        ops.pad(x, ((0, 0), (FAR, 0), (0, 0))), EXPERTS[:2], dilation_rate=FAR
    ),
    "a rare lag": lambda x, signal: ops.where(is_rare(signal), earlier(x, 1), x),
    "after a separator": after_a_separator,
    "the first, at a separator": first_at_a_separator,
    "faint attention": faint_attention,
}


class Drawn(layers.Layer):
    def __init__(self, parts, **kwargs):
        super().__init__(**kwargs)
        self.parts = tuple(map(str, parts))

    def call(self, x, signal):
        for name in self.parts:
            x = MIXING[name](x, signal) if name in MIXING else HARMLESS[name](x)
        return x

    def compute_output_shape(self, x_shape, signal_shape):
        return x_shape


def check(seed):
    """One layer that mixes, between two that do not. Each seed takes the next rule of each kind."""
    random, mixing = np.random.default_rng(seed), [*MIXING][seed % len(MIXING)]
    first, *others = [*HARMLESS][seed % len(HARMLESS)], *random.choice([*HARMLESS], 2)
    signal = keras.Input((None, WIDTH))
    x = Drawn([first, others[0]], name="before")(layers.Dense(WIDTH, "tanh")(signal), signal)
    x = Drawn(random.permutation([mixing, "gated"]), name="mixes")(x, signal)
    model = randomize(keras.Model(signal, Drawn(others[1:], name="after")(x, signal)))

    data = normal(2, LENGTH, WIDTH, seed=seed)
    data[[0, 0, 1], random.integers(1, LENGTH, 3), 0] = 200
    stepper, outputs = ka.Stepper(model), []
    cache = stepper.init_cache(2, LENGTH)
    for chunk in np.split(data, np.sort(random.integers(0, LENGTH, 3)), axis=1):
        output, cache = stepper.step(chunk, cache)
        outputs.append(ops.convert_to_numpy(output))
    expected = ops.convert_to_numpy(model(data))
    np.testing.assert_allclose(np.hstack(outputs), expected, atol=1e-4, rtol=1e-4, err_msg=mixing)
    stepper.summary(print_fn=(text := []).append)
    recomputed = [line.split()[0] for line in text[0].splitlines() if "recomputed" in line]
    assert recomputed == ["mixes"], f"{first}, {others}, {mixing}\n{text[0]}"
