"""Trains a sequence-to-sequence model within a budget of steps and of time."""

import time
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

VALIDATIONS = 10


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first, and the learning rate reaches 0 just then."""

    steps: int
    minutes: float
    learning_rate: float
    warmup_steps: int
    weight_decay: float = 0.0
    label_smoothing: float = 0.1


class TokenLoss(keras.losses.Loss):
    """Cross-entropy with label smoothing, averaged over the tokens that are not padding."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing

    def call(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        size = logits.shape[-1]
        ids = tf.reshape(tf.cast(labels, tf.int32), (-1,))
        floor = self.smoothing / size
        targets = tf.one_hot(ids, size, 1 - self.smoothing + floor, floor)
        losses = tf.nn.softmax_cross_entropy_with_logits(targets, tf.reshape(logits, (-1, size)))
        real = tf.cast(ids != 0, losses.dtype)
        return tf.reduce_sum(losses * real) / tf.reduce_sum(real)


class Schedule(keras.callbacks.Callback):
    """Sets the learning rate, reports progress, stops in time and keeps the best weights."""

    def __init__(self, budget: Budget, validation: tf.data.Dataset, loss: TokenLoss) -> None:
        super().__init__()
        self.budget, self.validation = budget, validation

        # Not compiled by XLA: for so few batches, compiling would take longer than running.
        @tf.function(input_signature=validation.element_spec)
        def loss_and_tokens(inputs: Any, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return loss(labels, self.model(inputs)), tf.math.count_nonzero(labels)

        self.loss_and_tokens = loss_and_tokens
        self.steps, self.validations, self.validation_seconds = 0, 0, 0.0
        self.best_loss, self.best_weights = float("inf"), None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    @property
    def progress(self) -> float:
        # The last step and the last validation have to fit in the time too.
        time_used = (self.seconds + 2 * self.validation_seconds) / (60 * self.budget.minutes)
        return max(self.steps / self.budget.steps, time_used)

    def on_train_begin(self, logs: Any = None) -> None:
        self.start = time.monotonic()
        print("Training. The first steps are slow, as XLA compiles each batch shape.", flush=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        warmup = min(1.0, (self.steps + 1) / self.budget.warmup_steps)
        decay = max(0.0, 1 - self.progress)
        self.model.optimizer.learning_rate = self.budget.learning_rate * warmup * decay

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps += 1
        progress = min(self.progress, 1.0)
        if int(progress * VALIDATIONS) > self.validations:
            self.validations = int(progress * VALIDATIONS)
            print(
                f"{progress:4.0%}  step {self.steps:6d}  {self.seconds:5.0f} s  "
                f"training loss {logs['loss']:.3f}  validation loss {self.validate():.3f}",
                flush=True,
            )
            self.model.reset_metrics()
        self.model.stop_training = progress == 1

    def validate(self) -> float:
        began = self.seconds
        batches = [tuple(map(float, self.loss_and_tokens(*batch))) for batch in self.validation]
        loss = sum(loss * n for loss, n in batches) / sum(n for _, n in batches)
        if loss < self.best_loss:
            self.best_loss, self.best_weights = loss, self.model.get_weights()
        self.validation_seconds = self.seconds - began
        return loss

    def on_train_end(self, logs: Any = None) -> None:
        if self.best_weights is None:
            raise FloatingPointError("Training diverged: the validation loss was never finite.")
        self.model.set_weights(self.best_weights)


def train(
    model: keras.Model, batches: tf.data.Dataset, validation: tf.data.Dataset, budget: Budget
) -> dict[str, float]:
    """Leaves `model` with the weights that did best on `validation`, and returns the figures."""
    optimizer = keras.optimizers.Adam(
        beta_2=0.98, epsilon=1e-9, global_clipnorm=1.0, weight_decay=budget.weight_decay or None
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
    loss = TokenLoss(budget.label_smoothing)
    # A second model on the same layers, so that the one we save needs no loss of ours to load.
    trainer = keras.Model(tuple(model.inputs), model.output)
    trainer.compile(optimizer, loss, jit_compile=True)
    schedule = Schedule(budget, validation, loss)
    trainer.fit(batches, shuffle=False, verbose=0, callbacks=[schedule])
    return {
        "parameters": model.count_params(),
        "steps": schedule.steps,
        "training_seconds": round(schedule.seconds, 1),
        "validation_loss": round(schedule.best_loss, 4),
    }
