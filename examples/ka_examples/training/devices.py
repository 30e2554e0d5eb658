"""The devices that train together: one, several in a machine, or several machines."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf


def is_chief() -> bool:
    """Whether this process is the one that reads and writes a distributed run's folder."""
    cluster, task = read_tf_config()
    return not cluster or task == ("chief" if "chief" in cluster else "worker", 0)


def read_tf_config() -> tuple[dict[str, list[str]], tuple[str, int]]:
    """The cluster, and this process's place in it. The cluster is empty without `TF_CONFIG`."""
    given = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(given)
        if config == {}:
            return {}, ("worker", 0)
        cluster, kind, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        if set(cluster) <= {"chief", "worker"} and 0 <= int(index) < len(cluster[kind]):
            return cluster, (kind, int(index))
    except (ValueError, TypeError, KeyError):
        pass
    sys.exit(
        'TF_CONFIG must list the workers and name this one, as in {"cluster": {"worker": '
        '["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}. '
        f"It is now set to {given}"
    )


def make_strategy() -> tf.distribute.Strategy:
    """The workers of `TF_CONFIG` if it is set, else this machine's GPUs, else its logical CPUs."""
    cluster, _ = read_tf_config()
    if cluster:
        print(f"Waiting for all {sum(map(len, cluster.values()))} workers.", flush=True)
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        strategy = tf.distribute.MirroredStrategy(found)
    print(f"Devices used for training: {strategy.num_replicas_in_sync}.", flush=True)
    return strategy


def from_chief(strategy: tf.distribute.Strategy, data: bytes | None) -> bytes | None:
    """The chief's `data`, on every worker, so that they need share no disk."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return data

    def broadcast(array: np.ndarray) -> Any:
        # The chief holds replica 0, and the other replicas add zeros.
        each = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(array * (context.replica_id_in_sync_group == 0))
        )
        return strategy.reduce("SUM", each, axis=None).numpy()

    size = int(broadcast(np.array([-1 if data is None else len(data)], np.int64))[0])
    if size < 0:
        return None
    words = np.frombuffer((data or b"")[:size].ljust(size + 8 - size % 8, b"\0"), np.int64)
    return bytes(broadcast(words).tobytes()[:size])


@contextlib.contextmanager
def stopping_together(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """If the chief exits in this block, so do the other workers, who would else wait for ever."""
    try:
        yield
    except SystemExit as stop:
        from_chief(strategy, json.dumps(stop.code).encode())
        raise
    if code := from_chief(strategy, None):
        sys.exit(json.loads(code))
