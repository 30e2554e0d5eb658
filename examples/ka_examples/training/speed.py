"""How fast this machine is at the work that a small model gives it."""

import timeit
from typing import NamedTuple

import tensorflow as tf

ROWS, WIDTH, CHAINS, PRODUCTS = 1024, 256, 2, 8


class Speed(NamedTuple):
    operations: float  # in a second, on all replicas together
    on_gpu: bool = False


def measure(replicas: int = 1) -> Speed:
    """Times a few products of a layer's size, on the default device. It takes about a second."""

    @tf.function(autograph=False)
    def run(chains: list[tf.Tensor], kernel: tf.Tensor) -> tf.Tensor:
        for _ in range(PRODUCTS):
            chains = [x @ kernel for x in chains]
        return sum(x[0, 0] for x in chains)

    chains, kernel = [tf.fill((ROWS, WIDTH), i + 1.0) for i in range(CHAINS)], tf.eye(WIDTH)
    seconds = min(timeit.repeat(lambda: float(run(chains, kernel)), number=1, repeat=20))
    on_gpu = bool(tf.config.list_logical_devices("GPU"))
    operations = CHAINS * PRODUCTS * 2 * ROWS * WIDTH**2 / seconds
    return Speed(operations * (replicas if on_gpu else 1), on_gpu)  # logical CPUs share their cores
