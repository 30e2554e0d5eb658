"""What is measured, and the inputs and weights that every side gets."""

from typing import NamedTuple

import numpy as np

HEAD_WIDTH = 64
BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}


class Case(NamedTuple):
    """One self-attention layer, projections included."""

    batch: int
    length: int
    width: int
    causal: bool = False
    additive: bool = False
    window: int | None = None
    bias: str | None = None  # the name of a `PositionBias`
    documents: int = 1  # packed into each row
    padded_from: int | None = None  # the real length of every row but the first
    pads_queries: bool = True  # Keras's layer gives those other outputs, so beside it they are real
    decoder: bool = False  # the additive layer inside an `AttentionRNN`
    training: bool = True  # or else the forward pass alone
    dtype: str = "float32"
    unknown_lengths: bool = False
    eager: bool = False
    backend: str = "tensorflow"

    @property
    def layer(self) -> str:
        name = "additive" if self.additive else "multi-head"
        features = {
            "causal": self.causal,
            f"window {self.window}": self.window,
            f"`{self.bias}`": self.bias,
            f"{self.documents} documents": self.documents > 1,
            f"{self.batch - 1} rows padded from {self.padded_from}": self.padded_from,
            "in a decoder": self.decoder,
            "forward only": not self.training,
            f"`{self.dtype}`": self.dtype != "float32",
            "unknown lengths": self.unknown_lengths,
            "eager": self.eager,
            f"on {BACKENDS[self.backend]}": self.backend != "tensorflow",
        }
        return ", ".join([name, *(text for text, present in features.items() if present)])

    @property
    def size(self) -> str:
        return f"{self.batch} × {self.length} × {self.width}"

    @property
    def heads(self) -> int:
        return self.width // HEAD_WIDTH

    @property
    def operations(self) -> float:
        """The useful multiplications and additions of its products: none recomputed or masked."""
        n, projections = self.length, 2 if self.additive else 4
        pairs = n * (n + 1) / 2 if self.causal else n * n
        forward = 2 * self.batch * self.width * (projections * n * self.width + 2 * pairs)
        return forward * (3 if self.training else 1)

    def arrays(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The input, and the weights in the order of `get_weights`."""
        random, width, heads = np.random.default_rng(0), self.width, (self.heads, HEAD_WIDTH)
        shapes: list[tuple[int, ...]] = [(width, *heads), heads] * 3 + [(*heads, width), (width,)]
        if self.additive:
            shapes = [(width, width), (width, width), (width,), (width,)]
        if self.decoder:
            shapes += [(2 * width, 3 * width), (width, 3 * width), (2, 3 * width)]
        if self.bias == "RelativeBias":
            shapes.append((32, self.heads))
        x = random.standard_normal((self.batch, self.length, width), np.float32)
        return x, [random.standard_normal(shape, np.float32) * width**-0.5 for shape in shapes]


TABLE = [
    Case(64, 32, 256, causal=True),
    Case(8, 512, 512),
    Case(8, 512, 512, causal=True),
    Case(1, 4096, 512, causal=True),
    Case(64, 50, 256, additive=True),
    Case(16, 200, 256, additive=True),
    Case(8, 512, 512, training=False),
    Case(8, 512, 512, training=False, padded_from=384, pads_queries=False),
    Case(8, 512, 512, dtype="mixed_bfloat16"),
    *(Case(4096 // n, n, 512, unknown_lengths=True) for n in (32, 128, 512)),
    Case(1, 16, 64, training=False, eager=True),
    *(
        Case(*size, causal=causal, backend=backend)
        for backend in ("jax", "torch")
        for size, causal in (((64, 32, 256), True), ((8, 512, 512), False), ((1, 4096, 512), True))
    ),
]
LENGTHS = (1024, 2048, 4096, 16384)
LONGEST_FOR_KERAS = 4096  # it needs four times the memory for each doubling
WINDOW = 256
