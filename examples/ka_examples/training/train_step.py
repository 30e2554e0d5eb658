"""One training step and the validation loss, on one device or on many."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ka_examples.data.batching import MATRIX
from ka_examples.training import muon


def token_loss(labels: tf.Tensor, logits: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Cross-entropy with label smoothing, summed over the tokens that are not padding."""
    size = logits.shape[-1]
    ids = tf.reshape(labels, (-1,))
    floor = smoothing / size
    targets = tf.one_hot(ids, size, 1 - smoothing + floor, floor)
    losses = tf.nn.softmax_cross_entropy_with_logits(targets, tf.reshape(logits, (-1, size)))
    return tf.reduce_sum(losses * tf.cast(ids != 0, losses.dtype))


def optimizers_for(weights: list[Any], weight_decay: float, name: str) -> dict[Any, list[int]]:
    """Each optimizer, built, with the indices of the weights that it updates."""
    decay = weight_decay or None
    adam = keras.optimizers.Adam(beta_2=0.98, epsilon=1e-9, weight_decay=decay)
    adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
    of_matrices = {"adam": adam, "muon": muon.KernelMuon(0.0, weight_decay=decay)}[name]
    shares: dict[Any, list[int]] = {adam: []}
    for i, weight in enumerate(weights):
        shares.setdefault(of_matrices if muon.suits(weight) else adam, []).append(i)
    for optimizer, indices in shares.items():
        optimizer.build([weights[i] for i in indices])
    return shares


def supports_xla(model: keras.Model) -> bool:
    """Whether Keras would compile `model` by XLA. It would not where a GRU uses a GPU's cuDNN."""
    # `model.supports_jit` ignores the layers inside. Setting `jit_compile` asks each of them.
    holder = keras.Model()
    holder.model = model
    with warnings.catch_warnings(action="ignore"):
        holder.jit_compile = True
    return bool(holder.jit_compile)


class TrainStepRunner:
    """Trains a model of (source, target) on the devices of the strategy that it was built under.

    This is a loop of our own, because `fit` fails under `MultiWorkerMirroredStrategy`.
    With `xla`, each shape of batch is compiled, if the model supports that. Otherwise one graph
    takes every shape.
    """

    def __init__(
        self,
        model: keras.Model,
        weight_decay: float,
        smoothing: float,
        optimizer: str = "adam",
        xla: bool = True,
    ) -> None:
        self.model, self.smoothing = model, smoothing
        self.strategy = model.distribute_strategy
        with self.strategy.scope():
            self.optimizers = optimizers_for(model.trainable_weights, weight_decay, optimizer)
        graph = functools.partial(tf.function, autograph=False)
        can_compile = supports_xla(model)
        xla = xla and can_compile
        if xla:
            self._gradients = graph(self._gradients_of, jit_compile=True)
        else:
            # Replicas run side by side already, and cuDNN must not get the empty half of one row.
            by_halves = can_compile and self.strategy.num_replicas_in_sync == 1
            gradients = self._gradients_by_halves if by_halves else self._gradients_of
            self._gradients = graph(gradients, [[MATRIX] * 3, tf.TensorSpec(())])
        if self.strategy is tf.distribute.get_strategy():
            # Compiled apart, so that no new shape of batch compiles the update again.
            self._update = graph(self._apply, jit_compile=can_compile)
            self._run = self._run_replicas
        else:  # XLA cannot compile what replicas exchange
            self._update = self._apply
            self._run = graph(self._run_replicas, reduce_retracing=not xla)
        # Not by XLA: for so few batches, compiling would take longer than running.
        self._loss = graph(self._loss_of, [MATRIX] * 3)

    @property
    def variables(self) -> list[Any]:
        """All that a step changes: weights, dropout's generators and the optimizers."""
        return [x for owner in (self.model, *self.optimizers) for x in owner.variables]

    def step(self, batch: Any, learning_rate: float, pooled: Sequence[float]) -> tuple[float, Any]:
        """Updates the model from a global batch, which every worker must give alike.

        Returns the mean loss, and the replicas' mean of `pooled`: workers that must act
        together decide by that, and never by their own clocks or signals.
        """
        matrices, replicas = tf.nest.flatten(batch), self.strategy.num_replicas_in_sync

        def share(context: Any) -> Any:
            # Rows of padding, which count for nothing, make the shares equal.
            extra = ((0, -len(matrices[0]) % replicas), (0, 0))
            rows = slice(context.replica_id_in_sync_group, None, replicas)
            return [tf.constant(np.pad(matrix, extra)[rows]) for matrix in matrices]

        for optimizer in self.optimizers:
            optimizer.learning_rate = learning_rate
        shares = self.strategy.experimental_distribute_values_from_function(share)
        tokens = tf.constant(np.count_nonzero(matrices[-1]), tf.float32)
        loss, *pooled = self._run(shares, tokens, tf.constant(pooled, tf.float32)).numpy().tolist()
        return loss, pooled

    def mean_loss(self, batches: tf.data.Dataset) -> float:
        total, tokens = 0.0, 0
        for inputs, labels in batches:
            total += float(self._loss(*inputs, labels))
            tokens += int(np.count_nonzero(labels))
        return total / tokens

    def _loss_of(self, source: Any, target: Any, labels: Any, training: bool = False) -> tf.Tensor:
        logits = self.model((source, target), training=training)
        return token_loss(labels, logits, self.smoothing)

    def _gradients_of(self, share: Any, tokens: tf.Tensor, parts: int = 1) -> list[tf.Tensor]:
        """The loss, and then its gradient for each weight."""
        source, target, labels = share
        with tf.GradientTape() as tape:
            # Over the global batch's tokens: a mean of the replicas' means would be another loss.
            loss = self._loss_of(source, target, labels, training=True) / tokens
            loss += tf.nn.scale_regularization_loss(sum(self.model.losses, 0.0)) / parts
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, self.model.trainable_weights))]

    def _gradients_by_halves(self, share: Any, tokens: tf.Tensor) -> list[tf.Tensor]:
        """A small model's operations are too short to share out, but two halves run abreast."""
        halves = [self._gradients_of([x[i::2] for x in share], tokens, parts=2) for i in (0, 1)]
        return tf.nest.map_structure(tf.add, *halves)

    def _apply(self, gradients: list[tf.Tensor]) -> None:
        # Keras would clip each replica's gradient before summing, which is not one device's
        # update. It sums again below, so each replica hands it a part.
        gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
        for optimizer, indices in self.optimizers.items():
            optimizer.apply([gradients[i] / self.strategy.num_replicas_in_sync for i in indices])

    def _run_replicas(self, shares: Any, tokens: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        def run(share: Any) -> tf.Tensor:
            loss, *gradients = self._gradients(share, tokens)
            figures = tf.concat([[loss], pooled / self.strategy.num_replicas_in_sync], axis=0)
            context = tf.distribute.get_replica_context()
            figures, *gradients = context.all_reduce("SUM", [figures, *gradients])
            self._update(gradients)
            return figures

        return self.strategy.experimental_local_results(self.strategy.run(run, (shares,)))[0]
