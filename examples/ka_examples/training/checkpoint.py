"""The state of an unfinished training, as the bytes of one `.npz` file."""

import io
import json
import math
import zipfile
from dataclasses import asdict, dataclass, field

import numpy as np

FORMAT = 1


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    fraction: float = 0.0  # of the budget
    validations: int = 0
    validation_seconds: float = 0.0  # what the last one took
    best_loss: float = math.inf


@dataclass
class Checkpoint:
    progress: Progress = field(default_factory=Progress)
    variables: list[np.ndarray] = field(default_factory=list)  # the model's and the optimizer's
    best_weights: list[np.ndarray] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "variables": len(self.variables), **asdict(self.progress)}
        file = io.BytesIO()
        np.savez(file, *self.variables, *self.best_weights, header=json.dumps(header))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        try:
            # NumPy stops reading where a damaged shape tells it to, before zip's checksum.
            if zipfile.ZipFile(io.BytesIO(data)).testzip():
                raise zipfile.BadZipFile
            with np.load(io.BytesIO(data)) as file:
                header = json.loads(str(file["header"]))
                arrays = [file[f"arr_{i}"] for i in range(len(file.files) - 1)]
        except Exception:  # zip's own records have no checksum, and damage there has many errors
            raise ValueError("it is cut off or damaged") from None
        if header.pop("format") != FORMAT:
            raise ValueError("a later version of keras_attention wrote it")
        count = header.pop("variables")
        return cls(Progress(**header), arrays[:count], arrays[count:])
