"""The papers' formulas in float64 NumPy, one query at a time. It shares no code with the layers."""

import math
from fractions import Fraction

import numpy as np

import keras_attention as ka


def rotate(x, position, rotary):
    """Without scaling, which `make parity` checks."""
    half = (rotary.width or len(x)) // 2
    pairs = np.arange(2 * half).reshape(half, 2).T if rotary.interleaved else np.arange(2 * half)
    first, second = pairs.reshape(2, half)
    if np.ndim(position):  # one for each axis
        position = np.repeat(position, rotary.sections)
    angles = position * rotary.base ** (-np.arange(half) / half)
    x, turned = x.copy(), (x[first] + 1j * x[second]) * np.exp(1j * angles)
    x[first], x[second] = turned.real, turned.imag
    return x


def slopes(heads):
    whole = 2 ** int(np.log2(heads))
    series = [2 ** (-8 * (i + 1) / whole) for i in range(whole)]
    return series if whole == heads else series + slopes(2 * whole)[::2][: heads - whole]


def bucket(offset, bias):
    """In whole numbers, so that nothing is rounded."""
    count = bias.num_buckets // 2 if bias.bidirectional else bias.num_buckets
    distance, exact = abs(int(offset)) if bias.bidirectional else max(-int(offset), 0), count // 2
    ratio, most = Fraction(distance, exact), Fraction(bias.max_distance, exact)
    passed = sum(ratio ** (count - exact) >= most**k for k in range(1, count - exact))
    return min(distance, exact) + passed + count * (bias.bidirectional and offset > 0)


def has_sinks(layer):
    return layer.get_config().get("use_sinks", False)


def rms_norm(x, gain, epsilon=1e-6):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon) * gain


def latent(layer, weights):
    """As `mechanism`, with every key and value expanded."""
    narrow = weights[:2] if layer.query_latent_dim else []
    wq, wl, gain, wk, wv, wo = weights[len(narrow) :][:6]
    plain, size = layer.key_dim, layer.latent_dim

    def score(q, k, h, i, j):
        q, k = (rms_norm(q @ narrow[0], narrow[1]) if narrow else q) @ wq[:, h], k @ wl
        turned = rotate(q[plain:], i, layer.rotary) @ rotate(k[size:], j, layer.rotary)
        return q[:plain] @ (rms_norm(k[:size], gain) @ wk[:, h]) + turned

    return (
        *wq.shape[1:],
        score,
        lambda v, h: rms_norm(v @ wl[:, :size], gain) @ wv[:, h],
        lambda mixes: np.tensordot(np.array(mixes), wo, 2),
    )


def position_bias(layer, weights, head, i, j):
    given, total = layer.position_bias, 0.0
    for bias in given if isinstance(given, list) else [] if given is None else [given]:
        if isinstance(bias, ka.ALiBi):
            total -= slopes(bias.num_heads)[head] * abs(i - j)
        else:
            total += weights[-1 - (layer.scale == "learned") - has_sinks(layer)][
                bucket(j - i, bias), head
            ]
    return total


def mechanism(layer, weights, key_width):
    """heads, terms, score(q, k, head, i, j), value(v, head) and output(mixes)."""
    single = (lambda v, h: v, lambda mixes: mixes[0])
    if isinstance(layer, ka.ScaledDotProductAttention):
        return 1, key_width, lambda q, k, *_: q @ k, *single
    if isinstance(layer, ka.LuongAttention):
        return 1, key_width, lambda q, k, *_: q @ weights[0] @ k, *single
    if isinstance(layer, ka.BahdanauAttention):
        w, u, b, v = weights[:4]
        return 1, len(v), lambda q, k, *_: v @ np.tanh(q @ w + k @ u + b), *single
    if isinstance(layer, ka.LatentAttention):
        return latent(layer, weights)
    if not isinstance(layer, ka.MultiHeadAttention):
        return 1, key_width, lambda q, k, *_: -np.sum(((q - k) * weights[0]) ** 2), *single

    wq, bq, wk, bk, wv, bv, wo, bo = weights[:8]
    group = wq.shape[1] // wk.shape[1]

    def score(q, k, h, i, j):
        q, k = q @ wq[:, h] + bq[h], k @ wk[:, h // group] + bk[h // group]
        if layer.qk_norm:
            q = rms_norm(q, weights[8], layer.qk_norm_epsilon)
            k = rms_norm(k, weights[9], layer.qk_norm_epsilon)
        if layer.rotary:
            q, k = rotate(q, i, layer.rotary), rotate(k, j, layer.rotary)
        return q @ k

    return (
        *wq.shape[1:],
        score,
        lambda v, h: v @ wv[:, h // group] + bv[h // group],
        lambda mixes: np.tensordot(np.array(mixes), wo, 2) + bo,
    )


def capped(layer, score):
    return layer.soft_cap * np.tanh(score / layer.soft_cap) if layer.soft_cap else score


def attention(
    layer,
    query,
    value,
    key=None,
    *,
    weights=None,
    allowed=True,
    bias=0.0,
    causal=False,
    offset=0,
    real=True,
    positions=None,
):
    """The output and the weights. `allowed` and `bias` have a heads axis.

    `real` is the mask of the memory, on whose first key a stateful layer starts.
    """
    weights = [np.asarray(w, "float64") for w in weights or layer.trainable_weights]
    key = value if key is None else key
    heads, terms, score, project_value, project_output = mechanism(layer, weights, key.shape[-1])
    if layer.scale == "learned":
        factor = np.exp(weights[-1])
    else:
        factor = terms**-0.5 if layer.scale is True else layer.scale or 1.0
    shares = np.zeros((len(query), heads, query.shape[1], key.shape[1]))
    allowed, bias = (np.broadcast_to(x, shares.shape) for x in (allowed, bias))
    offset = np.broadcast_to(offset, len(query))
    if isinstance(layer, ka.StatefulAttention):
        reach = offset[:, None, None] + np.arange(query.shape[1])[:, None]
        ahead, window = np.arange(key.shape[1]) - reach, layer.sliding_window or np.inf
        allowed = allowed[:, 0] & ((not causal) | (ahead <= 0)) & (abs(ahead) < window)
        given = zip(query, key, allowed & (bias[:, 0] > -np.inf), bias[:, 0], strict=True)
        real = np.broadcast_to(real, key.shape[:2])
        shares = np.array(
            [in_order(layer, weights, factor, *x, m) for x, m in zip(given, real, strict=True)]
        )
        return shares @ value, shares
    for b, h, i, j in np.ndindex(shares.shape):
        position = i + offset[b]
        too_far = layer.sliding_window and abs(position - j) >= layer.sliding_window
        if allowed[b, h, i, j] and not too_far and not (causal and j > position):
            turns = (position, j) if positions is None else positions[b, [i, j]]
            s = capped(layer, factor * score(query[b, i], key[b, j], h, *turns))
            shares[b, h, i, j] = np.exp(
                s + bias[b, h, i, j] + position_bias(layer, weights, h, position, j)
            )
    totals = shares.sum(-1, keepdims=True)
    if has_sinks(layer):
        totals = totals + np.exp(weights[-1 - (layer.scale == "learned")])[:, None, None]
    shares /= np.where(totals > 0, totals, 1)
    output = [
        [
            project_output([shares[b, h, i] @ project_value(value[b], h) for h in range(heads)])
            for i in range(query.shape[1])
        ]
        for b in range(len(query))
    ]
    has_heads = isinstance(layer, ka.MultiHeadAttention | ka.LatentAttention)
    return np.array(output), shares if has_heads else shares[:, 0]


def linear_recurrence(query, key, value, log_decay=None, beta=None, state=None, *, delta_rule):
    """One head of one example, without the scale: its outputs, and its last state."""
    state = np.zeros((key.shape[1], value.shape[1])) if state is None else state
    outputs = np.zeros(value.shape)
    for t, (q, k, v) in enumerate(zip(query, key, value, strict=True)):
        if log_decay is not None:
            state = np.diag(np.exp(log_decay[t]) * np.ones(len(k))) @ state
        strength = 1.0 if beta is None else beta[t]
        if delta_rule:
            state = (np.eye(len(k)) - strength * np.outer(k, k)) @ state
        state = state + strength * np.outer(k, v)
        outputs[t] = state.T @ q
    return outputs, state


def linear_attention(query, key, value, log_decay=None, beta=None, state=None, *, delta_rule):
    """With the layout, and the default scale, of the function."""
    batch, _, heads, width = value.shape
    outputs, states = np.zeros(value.shape), np.zeros((batch, heads, key.shape[3], width))
    for b, h in np.ndindex(batch, heads):
        terms = [
            None if x is None else np.asarray(x, "float64")[b, :, h * x.shape[2] // heads]
            for x in (query, key, value, log_decay, beta)
        ]
        first = None if state is None else np.asarray(state, "float64")[b, h]
        outputs[b, :, h], states[b, h] = linear_recurrence(*terms, first, delta_rule=delta_rule)
    return outputs / np.sqrt(key.shape[3]), states


def linear_layer(layer, x, weights=None):
    """The output of a `LinearAttention`, then its heads' mixes and the values that they mix."""
    given = iter(np.asarray(w, "float64") for w in weights or layer.get_weights())
    x = np.asarray(x, "float64")

    def silu(x):
        return x / (1 + np.exp(-x))

    def projected():
        return np.tensordot(x, next(given), 1)

    kernels = [next(given) for _ in range(3 if layer.conv_size else 0)]
    log_rate, decay_bias = (next(given) if layer.decay else None for _ in range(2))
    heads = [projected() for _ in range(3)]
    for i, kernel in enumerate(kernels):
        wide = np.pad(heads[i], ((0, 0), (len(kernel) - 1, 0), (0, 0), (0, 0)))
        windows = [wide[:, t : t + len(kernel)] for t in range(x.shape[1])]
        heads[i] = np.stack([(window * kernel).sum(axis=1) for window in windows], axis=1)
    query, key, value = map(silu, heads)
    query, key = (y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6) for y in (query, key))
    if layer.scale is not True:
        query = query * (layer.scale or 1.0) * np.sqrt(layer.key_dim)
    log_decay = None
    if layer.decay:
        log_decay = -np.exp(log_rate)[:, None] * np.logaddexp(0, projected() + decay_bias)
    beta = 1 / (1 + np.exp(-projected())) if layer.delta_rule else None
    mixes, _ = linear_attention(query, key, value, log_decay, beta, delta_rule=layer.delta_rule)
    gate = silu(projected()) if layer.use_gate else 1.0
    return np.tensordot(rms_norm(mixes, next(given)) * gate, next(given), 2), mixes, value


def in_order(layer, weights, factor, queries, keys, allowed, bias, real):
    """The weights of a stateful layer on one example: (queries, keys)."""
    w, u, b, v, *own = weights
    last, total, shares = np.zeros(len(keys)), np.zeros(len(keys)), np.zeros(allowed.shape)
    last[np.flatnonzero(real)[:1]] = 1
    for i in np.flatnonzero(allowed.any(axis=1)):
        inside = queries[i] @ w + keys @ u + b
        if isinstance(layer, ka.CoverageAttention):
            inside += np.outer(total, own[0])
        if isinstance(layer, ka.LocationSensitiveAttention):
            size, channels, _ = own[0].shape
            wide = np.pad(np.c_[last, total][:, :channels], (((size - 1) // 2, size), (0, 0)))
            inside += [
                np.tensordot(wide[j : j + size], own[0], 2) @ own[1] for j in range(len(keys))
            ]
        e = capped(layer, factor * np.tanh(inside) @ v) + bias[i]
        if isinstance(layer, ka.MonotonicAttention):
            stop = allowed[i] * (e + own[0] > 0 if layer.hard else 1 / (1 + np.exp(-e - own[0])))
            last = monotonic(last, stop, allowed[i], layer.stepwise)
        else:
            last = np.where(allowed[i], np.exp(e), 0)
            last /= last.sum()
        shares[i], total = last, total + last
    return shares


def monotonic(last, stop, allowed, stepwise):
    """One key at a time."""
    weights, walking = np.zeros(len(last)), 0.0
    for j in range(len(last)):
        if stepwise:
            weights[j] = last[j] * stop[j] + walking * allowed[j]
            walking = last[j] * (1 - stop[j]) + walking * (not allowed[j])
        else:
            weights[j], walking = (walking + last[j]) * np.array([stop[j], 1 - stop[j]])
    return weights


def gru(weights, x, h):
    kernel, recurrent, bias = (np.asarray(w, "float64") for w in weights)
    xz, xr, xh = np.split(x @ kernel + bias[0], 3, axis=-1)
    hz, hr, hh = np.split(h @ recurrent + bias[1], 3, axis=-1)
    z, r = 1 / (1 + np.exp(-xz - hz)), 1 / (1 + np.exp(-xr - hr))
    return z * h + (1 - z) * np.tanh(xh + r * hh)


def numbered(real, ids=None):
    """Each position's distance from the first real position of its document."""
    ids, numbers = np.zeros(real.shape) if ids is None else ids, np.zeros(real.shape, int)
    for b, t in zip(*np.nonzero(real), strict=True):
        numbers[b, t] = t - np.flatnonzero(real[b] & (ids[b] == ids[b, t]))[0]
    return numbers


def sinusoids(x, real, ids=None, base=10_000.0):
    feature = np.arange(x.shape[-1])
    angles = numbered(real, ids)[..., None] / base ** (feature // 2 * 2 / len(feature))
    waves = np.where(feature % 2, np.cos(angles), np.sin(angles))
    return np.where(real[..., None], x * np.sqrt(len(feature)) + waves, 0)


def block(layer, x, real, memory=None, memory_real=None):
    """A `TransformerBlock`, whose own weights are taken in the order that the manual gives."""
    parts = [x for x in (layer.attention, layer.cross_attention) if x is not None]
    own = [w.astype("float64") for w in layer.get_weights()][sum(len(x.weights) for x in parts) :]

    def take(has_bias):
        return own.pop(0), own.pop(0) if has_bias else 0

    norms = [take(layer.use_bias and layer.norm == "layer") for _ in range(len(parts) + 1)]
    *inner, last = (take(layer.use_bias) for _ in range(2 + layer.gated))
    assert not own

    def norm(y, gain, bias):
        y = y - y.mean(axis=-1, keepdims=True) if layer.norm == "layer" else y
        return rms_norm(y, gain, layer.epsilon) + bias

    def attending(part, keys, value=None, causal=False):
        given = {"weights": part.get_weights(), "allowed": keys[:, None, None], "causal": causal}
        return lambda y: attention(part, y, y if value is None else value, **given)[0]

    def feed_forward(y):
        first, *gated = (y @ kernel + bias for kernel, bias in inner)
        open_share = {
            "gelu": (1 + np.vectorize(math.erf)(first / np.sqrt(2))) / 2,
            "silu": 1 / (1 + np.exp(-first)),
            "relu": first > 0,
        }[layer.get_config()["activation"]]
        return math.prod([first, open_share, *gated]) @ last[0] + last[1]

    crossing = [attending(part, memory_real, memory) for part in parts[1:]]
    branches = [attending(parts[0], real, causal=layer.causal), *crossing, feed_forward]
    for branch, weights in zip(branches, norms, strict=True):
        x = x + branch(norm(x, *weights)) if layer.norm_first else norm(x + branch(x), *weights)
    return x


def directional_derivatives(function, arrays, directions, step=1e-6):
    """The slope of `function(arrays)` along each direction, by central differences."""
    slopes = []
    for i, direction in enumerate(directions):
        ends = [
            function([*arrays[:i], arrays[i] + sign * step * direction, *arrays[i + 1 :]])
            for sign in (1, -1)
        ]
        slopes.append((ends[0] - ends[1]) / (2 * step))
    return slopes
