"""What each process of test_distribute.py runs: checks under its strategy, then translate.py.

The arguments are translate.py's.
"""

import os

from ka_examples.training import devices  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

if "TF_CONFIG" not in os.environ:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras_attention as ka
import tests.conftest  # noqa: F401  (makes tracing faster)
from ka_examples.cli import planning
from ka_examples.models import recurrent
from ka_examples.training.train_step import TrainStepRunner, token_loss
from tests.examples.tiny import BATCH, narrow_settings, tiny_model
from tests.helpers import assert_close, script

strategy = devices.make_strategy()
assert strategy.num_replicas_in_sync == 2

# The update is the one that Keras's own loss, clipping and optimizer make on one device.
with strategy.scope():
    model = tiny_model()
runner, alone = TrainStepRunner(model, weight_decay=0.1, smoothing=0.0), tiny_model()
optimizer = keras.optimizers.Adam(0.01, 0.9, 0.98, 1e-9, global_clipnorm=1.0, weight_decay=0.1)
optimizer.exclude_from_weight_decay(var_names=["bias"])
for _ in range(3):
    with tf.GradientTape() as tape:
        each = keras.losses.sparse_categorical_crossentropy(BATCH[1], alone(BATCH[0]), True)
        expected = tf.reduce_mean(each[BATCH[1] != 0])
    gradients = list(map(tf.convert_to_tensor, tape.gradient(expected, alone.trainable_weights)))
    assert tf.linalg.global_norm(gradients) > 1  # so that clipping matters
    optimizer.apply(gradients, alone.trainable_weights)
    loss, pooled = runner.step(BATCH, 0.01, [float(devices.is_chief())])
    assert_close(loss, expected)
    assert pooled == [0.5 if "TF_CONFIG" in os.environ else 1]
assert_close(
    *([v.numpy() for v in x] for x in (runner.variables, alone.weights + optimizer.variables))
)

if "TF_CONFIG" not in os.environ:  # An attending decoder's loop runs on replicas too.
    with strategy.scope():
        model = recurrent.build(13, ka.BahdanauAttention(3), width=4, units=4, dropout=0)
    expected = token_loss(BATCH[1], model(BATCH[0]), 0.0) / np.count_nonzero(BATCH[1])
    runner = TrainStepRunner(model, weight_decay=0.0, smoothing=0.0)
    assert_close(runner.step(BATCH, 0.01, [])[0], expected)
    assert runner.step(BATCH, 0.01, [])[0] < expected

# Dropout differs between replicas, also inside a function that XLA compiles.
with strategy.scope():
    hashed = ka.HashedDropout(0.5, seed=1)
    attention = ka.ScaledDotProductAttention(dropout=0.5, seed=1)


def draw():
    x = tf.eye(16)[None]
    return tf.stack([hashed(x + 1, training=True), attention(x, x, training=True)], axis=1)


compiled = tf.function(draw, jit_compile=True)
for function in (draw, lambda: compiled()):
    first, second = strategy.gather(tf.function(strategy.run)(function), axis=0).numpy() == 0
    assert np.all(np.abs(np.mean(first != second, axis=(1, 2)) - 0.5) < 0.15)

for data in (None, b"", b"\xff" * 13):
    assert devices.from_chief(strategy, data if devices.is_chief() else b"mine") == data

planning.for_corpus = narrow_settings(width=8)
devices.make_strategy = lambda: strategy  # a process joins a cluster once
script("translate").main()
