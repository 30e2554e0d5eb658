"""What is measured, and the inputs and weights that every side gets."""

from typing import NamedTuple

import numpy as np

HEAD_WIDTH = 64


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

    @property
    def layer(self) -> str:
        name = "additive" if self.additive else "multi-head"
        features = {
            "causal": self.causal,
            f"window {self.window}": self.window,
            f"`{self.bias}`": self.bias,
            f"{self.documents} documents": self.documents > 1,
            f"{self.batch - 1} rows padded from {self.padded_from}": self.padded_from,
        }
        return ", ".join([name, *(text for text, present in features.items() if present)])

    @property
    def size(self) -> str:
        return f"{self.batch} × {self.length} × {self.width}"

    @property
    def heads(self) -> int:
        return self.width // HEAD_WIDTH

    def arrays(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The input, and the weights in the order of `get_weights`."""
        random, width, heads = np.random.default_rng(0), self.width, (self.heads, HEAD_WIDTH)
        shapes: list[tuple[int, ...]] = [(width, *heads), heads] * 3 + [(*heads, width), (width,)]
        if self.additive:
            shapes = [(width, width), (width, width), (width,), (width,)]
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
]
LENGTHS = (1024, 2048, 4096, 16384)
LONGEST_FOR_KERAS = 4096  # it needs four times the memory for each doubling
WINDOW = 256
