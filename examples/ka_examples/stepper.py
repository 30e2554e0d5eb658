"""One training step and the validation loss, on one device or on many."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ka_examples.data.batching import MATRIX


def token_loss(labels: tf.Tensor, logits: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Cross-entropy with label smoothing, summed over the tokens that are not padding."""
    size = logits.shape[-1]
    ids = tf.reshape(labels, (-1,))
    floor = smoothing / size
    targets = tf.one_hot(ids, size, 1 - smoothing + floor, floor)
    losses = tf.nn.softmax_cross_entropy_with_logits(targets, tf.reshape(logits, (-1, size)))
    return tf.reduce_sum(losses * tf.cast(ids != 0, losses.dtype))


class Stepper:
    """Trains a model of (source, target) on the devices of the strategy that it was built under.

    This is a loop of our own, because `fit` fails under `MultiWorkerMirroredStrategy`.
    """

    def __init__(self, model: keras.Model, weight_decay: float, smoothing: float) -> None:
        self.model, self.smoothing = model, smoothing
        self.strategy = model.distribute_strategy
        with self.strategy.scope():
            self.optimizer = keras.optimizers.Adam(
                beta_2=0.98, epsilon=1e-9, weight_decay=weight_decay or None
            )
            self.optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
            self.optimizer.build(model.trainable_weights)
        # XLA compiles all of a lone device's step, but cannot compile what replicas exchange.
        alone = self.strategy is tf.distribute.get_strategy()
        self._gradients = tf.function(self._gradients_of, jit_compile=not alone, autograph=False)
        self._run = tf.function(self._run_replicas, jit_compile=alone, autograph=False)
        # Not by XLA: for so few batches, compiling would take longer than running.
        self._loss = tf.function(self._loss_of, input_signature=[MATRIX] * 3, autograph=False)

    @property
    def variables(self) -> list[Any]:
        """All that a step changes: weights, dropout's generators and the optimizer."""
        return [*self.model.variables, *self.optimizer.variables]

    def step(self, batch: Any, learning_rate: float, votes: Sequence[float]) -> tuple[float, Any]:
        """Updates the model from a global batch, which every worker must give alike.

        Returns the mean loss, and the mean of the replicas' `votes`: workers that must act
        together decide by that, and never by their own clocks or signals.
        """
        matrices, replicas = tf.nest.flatten(batch), self.strategy.num_replicas_in_sync

        def share(context: Any) -> Any:
            # Rows of padding, which count for nothing, make the shares equal.
            extra = ((0, -len(matrices[0]) % replicas), (0, 0))
            rows = slice(context.replica_id_in_sync_group, None, replicas)
            return tuple(tf.constant(np.pad(matrix, extra)[rows]) for matrix in matrices)

        self.optimizer.learning_rate = learning_rate
        shares = self.strategy.experimental_distribute_values_from_function(share)
        tokens = tf.constant(np.count_nonzero(matrices[-1]), tf.float32)
        loss, *votes = self._run(shares, tokens, tf.constant(votes, tf.float32)).numpy().tolist()
        return loss, votes

    def mean_loss(self, batches: tf.data.Dataset) -> float:
        total, tokens = 0.0, 0
        for inputs, labels in batches:
            total += float(self._loss(*inputs, labels))
            tokens += int(np.count_nonzero(labels))
        return total / tokens

    def _loss_of(self, source: Any, target: Any, labels: Any, training: bool = False) -> tf.Tensor:
        logits = self.model((source, target), training=training)
        return token_loss(labels, logits, self.smoothing)

    def _gradients_of(self, share: Any, tokens: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        source, target, labels = share
        with tf.GradientTape() as tape:
            # Over the global batch's tokens: a mean of the replicas' means would be another loss.
            loss = self._loss_of(source, target, labels, training=True) / tokens
            loss += tf.nn.scale_regularization_loss(sum(self.model.losses, 0.0))
        gradients = tape.gradient(loss, self.model.trainable_weights)
        return loss, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def _run_replicas(self, shares: Any, tokens: tf.Tensor, votes: tf.Tensor) -> tf.Tensor:
        replicas = self.strategy.num_replicas_in_sync

        def update(share: Any) -> tf.Tensor:
            loss, gradients = self._gradients(share, tokens)
            figures = tf.concat([[loss], votes / replicas], axis=0)
            context = tf.distribute.get_replica_context()
            figures, *gradients = context.all_reduce("SUM", [figures, *gradients])
            # Keras would clip each replica's gradient before summing, which is not one device's
            # update. It sums again below, so each replica hands it a part.
            gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
            self.optimizer.apply([x / replicas for x in gradients], self.model.trainable_weights)
            return figures

        return self.strategy.experimental_local_results(self.strategy.run(update, (shares,)))[0]
