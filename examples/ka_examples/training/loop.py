"""Trains a sequence-to-sequence model within a budget of steps and of time, and can resume."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from ka_examples.data.files import atomic_write, exit_if_unreadable
from ka_examples.training import devices
from ka_examples.training.checkpoint import Checkpoint, Progress
from ka_examples.training.train_step import TrainStepRunner

VALIDATIONS = 10
SECONDS_BETWEEN_CHECKPOINTS = 30


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first, and the learning rate reaches 0 just then."""

    steps: int
    minutes: float
    learning_rate: float
    warmup_steps: int
    weight_decay: float = 0.0
    label_smoothing: float = 0.1
    optimizer: str = "adam"  # or "muon", which leaves all but the hidden matrices to Adam
    xla: bool = True

    def fraction_used(self, now: Progress) -> float:
        # The last step and the last validation have to fit in the time too.
        time_used = (now.seconds + 2 * now.validation_seconds) / (60 * self.minutes)
        return min(1.0, max(now.steps / self.steps, time_used))

    def rate(self, now: Progress) -> float:
        warmup = min(1.0, (now.steps + 1) / self.warmup_steps)
        return self.learning_rate * warmup * (1 - now.fraction)


def train(
    model: keras.Model,
    batches: tf.data.Dataset,
    validation: tf.data.Dataset,
    budget: Budget,
    checkpoint: Path | None = None,
) -> dict[str, float]:
    """Leaves `model` with the weights that did best on `validation`, and returns the figures.

    With a `checkpoint`, it goes on from that file if it exists, and keeps it up to date. Of
    several workers, only the chief gives one.
    """
    runner = runner_for(model, budget)
    state = restore(runner, checkpoint)
    now, losses = state.progress, []
    began, saved_at = time.monotonic() - now.seconds, now.seconds
    stream = batches.skip(now.steps).as_numpy_iterator()

    if now.fraction < 1:
        print("Training. The first steps are slow, as they are compiled.", flush=True)
    look = {"bar_format": "{percentage:3.0f}% {bar} {remaining} to go", "leave": False}
    bar = tqdm(total=1, initial=now.fraction, disable=None, **look)  # only on a terminal
    with deferred_signals() as signals, bar:
        while now.fraction < 1:
            # Workers pool their clocks and signals, so that all take the same steps.
            pooled = (time.monotonic() - began, now.validation_seconds, len(signals))
            loss, pooled = runner.step(next(stream), budget.rate(now), pooled)
            now.seconds, now.validation_seconds, stopping = pooled
            now.steps += 1
            now.fraction = max(now.fraction, budget.fraction_used(now))
            losses.append(loss)
            bar.update(now.fraction - bar.n)

            report = ""
            if int(now.fraction * VALIDATIONS) > now.validations:
                validation_loss = validate(runner, validation, state)
                report = (
                    f"{now.fraction:4.0%}  step {now.steps:6d}  {now.seconds:5.0f} s  training "
                    f"loss {np.mean(losses):.3f}  validation loss {validation_loss:.3f}"
                )
                losses.clear()
            now.seconds = time.monotonic() - began
            due = report or stopping or now.seconds > saved_at + SECONDS_BETWEEN_CHECKPOINTS
            if checkpoint and due:
                save(runner, state, checkpoint)
                saved_at = now.seconds
            if report:
                bar.write(report)
                sys.stdout.flush()
            if stopping:
                advice = " Run the same command to resume." if checkpoint else ""
                bar.write(f"Stopped after step {now.steps}.{advice}", file=sys.stderr)
                sys.exit(128 + (signals[0] if signals else signal.SIGINT))

    if not state.best_weights:
        sys.exit("Training diverged: the validation loss was never finite. Try another --seed.")
    model.set_weights(state.best_weights)
    return {
        "parameters": model.count_params(),
        "steps": now.steps,
        "training_seconds": round(now.seconds, 1),
        "validation_loss": round(now.best_loss, 4),
    }


def runner_for(model: keras.Model, budget: Budget) -> TrainStepRunner:
    return TrainStepRunner(
        model, budget.weight_decay, budget.label_smoothing, budget.optimizer, budget.xla
    )


def validate(runner: TrainStepRunner, validation: tf.data.Dataset, state: Checkpoint) -> float:
    now, began = state.progress, time.monotonic()
    loss = runner.mean_loss(validation)
    if loss < now.best_loss:
        now.best_loss, state.best_weights = loss, runner.model.get_weights()
    now.validations = int(now.fraction * VALIDATIONS)
    now.validation_seconds = time.monotonic() - began
    return loss


def save(runner: TrainStepRunner, state: Checkpoint, path: Path) -> None:
    state.variables = [variable.numpy() for variable in runner.variables]
    with atomic_write(path) as partial:
        partial.write_bytes(state.to_bytes())


def restore(runner: TrainStepRunner, path: Path | None) -> Checkpoint:
    data = None
    if path and path.exists():
        with exit_if_unreadable(path):
            data = path.read_bytes()
    data = devices.from_chief(runner.strategy, data)
    if data is None:
        return Checkpoint()
    try:
        state = Checkpoint.from_bytes(data)
        if [x.shape for x in state.variables] != [x.shape for x in runner.variables]:
            raise ValueError("it belongs to another model")
        validated = state.progress.best_loss < np.inf
        if len(state.best_weights) != validated * len(runner.model.weights):
            raise ValueError("it is cut off or damaged")
    except ValueError as error:
        name = path or "the chief's checkpoint"
        sys.exit(f"Cannot resume from {name}: {error}. To start again, choose another --out.")
    for variable, value in zip(runner.variables, state.variables, strict=True):
        variable.assign(value)
    now = state.progress
    print(f"Resuming from step {now.steps}, after {now.seconds:.0f} s of training.", flush=True)
    return state


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lists a Ctrl-C or a `kill`, so that training stops between steps. A second acts at once."""
    received: list[int] = []

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: Any) -> None:
        received.append(number)
        restore_handlers()
        os.write(2, b"Stopping after this step. A second Ctrl-C stops at once.\n")

    handlers = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore_handlers()
