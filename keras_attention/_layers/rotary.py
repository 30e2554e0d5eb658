"""The settings of rotary positions, and the frequencies that they give."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor
from keras_attention._base.layer import attributes_of, register
from keras_attention._base.own_arguments import SavesOwnArguments
from keras_attention._core.positions import rotate

DEFAULT_BASE = 10000.0
TRAINED_LENGTH = "original_max_position_embeddings"
# For each `rope_type`, the keys that it needs and those that it may have.
SCALINGS = {
    "default": ((), ()),
    "linear": (("factor",), (TRAINED_LENGTH,)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", TRAINED_LENGTH), ()),
    "yarn": (
        ("factor", TRAINED_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
IN_ANY_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section")


@register
class Rotary(SavesOwnArguments):
    """Rotary position embedding (RoPE), which rotates queries and keys by their positions.

        angle of pair i = position / base^(2i / width)

    It is from Su et al. (2021). The features of each head are grouped in pairs, and each pair is
    rotated by its angle. A score then depends on how far apart the query and the key are.

    Pass an instance as the `rotary` argument of `MultiHeadAttention` or `LatentAttention`. It is
    not a layer, and has no weights.

    Args:
        base: The base in the equation. A larger base makes the later pairs rotate more slowly.
        width: How many features of each head are rotated, starting from the first. It must be even.
            By default, all are rotated.
        interleaved: How features are paired. `True` pairs feature 2i with 2i + 1, as GPT-J does.
            `False` pairs feature i with i + `width`/2.
        scaling: A dict that rescales the frequencies for longer sequences, in the format of Hugging
            Face's `rope_parameters`. Its `rope_type` may be `"default"`, `"linear"`, `"llama3"` or
            `"yarn"`. Its keys `rope_theta`, `partial_rotary_factor` and `mrope_section` set `base`,
            `width` and `sections`.
        sections: For positions with several axes, such as row and column: the number of pairs that
            each axis rotates. The first axis gets the fastest pairs, as in Qwen2-VL. The numbers
            must add up to `width`/2.

    Examples:
        >>> rotary = ka.Rotary(width=4, scaling={"rope_type": "linear", "factor": 2.0})
        >>> rotary.frequencies(key_dim=16).tolist()
        [0.5, 0.005]
        >>> layer = ka.MultiHeadAttention(2, 16, rotary=rotary)
    """

    def __init__(
        self,
        base: float = DEFAULT_BASE,
        *,
        width: int | None = None,
        interleaved: bool = False,
        scaling: Mapping[str, Any] | None = None,
        sections: Sequence[int] | None = None,
    ) -> None:
        self.base = checks.positive("base", base)
        self.width = checks.optional_integer("width", width)
        self.interleaved = checks.flag("interleaved", interleaved)
        self._kind, self._settings = read_scaling(scaling)
        self.scaling = None if scaling is None else dict(scaling)
        if theta := self._settings.get("rope_theta"):
            if self.base not in (theta, DEFAULT_BASE):
                checks.refuse(
                    "base", f"be left out, as `scaling` sets `rope_theta` to {theta}", base
                )
            self.base = float(theta)
        self.sections = read_sections(sections, self._settings.get("mrope_section"))

    def frequencies(self, key_dim: int) -> np.ndarray:
        """Computes the frequency of each pair of features, with any `scaling` applied.

        Args:
            key_dim: The width of a head.

        Returns:
            A NumPy array with one frequency for each rotated pair, in radians per position.
        """
        width, settings = self._width_in(key_dim), self._settings
        pairs = np.arange(width // 2)
        plain = self.base ** (-2 * pairs / width)
        slowed: Any = 1.0  # for each pair, 1 divides its frequency by `factor` and 0 keeps it
        if self._kind == "llama3":
            turns = settings[TRAINED_LENGTH] * plain / (2 * np.pi)
            slowed = 1 - ramp(turns, settings["low_freq_factor"], settings["high_freq_factor"])
        if self._kind == "yarn":  # Peng et al., 2023
            turns = np.array([settings.get("beta_fast", 32), settings.get("beta_slow", 1)])
            low, high = np.log(settings[TRAINED_LENGTH] / (2 * np.pi * turns)) * width / 2
            low, high = low / math.log(self.base), high / math.log(self.base)
            if settings.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            slowed = ramp(pairs, max(low, 0), min(high, width - 1))
        return plain * (1 - slowed + slowed / settings.get("factor", 1))

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotates queries or keys by their positions.

        Args:
            x: The queries or the keys, (batch, heads, length, width).
            positions: int32, of shape (batch or 1, 1, length, axes). The last axis has size 1, or
                one entry for each of the `sections`.

        Returns:
            The rotated tensor, with the shape and the dtype of `x`.
        """
        axes = positions.shape[-1]
        if axes not in (1, None):  # a single axis serves every section
            if axes != len(self.sections or ()):
                rule = f"have one entry for each of the {axes} axes of `positions`"
                checks.refuse("sections", rule, self.sections)
            axis_of_pair = np.repeat(np.arange(axes, dtype="int32"), self.sections or 1)
            positions = ops.take(positions, axis_of_pair, axis=3)
        return rotate(x, positions, self.frequencies(x.shape[-1]), self.interleaved, self._gain())

    def _gain(self) -> float:
        """The factor by which YaRN multiplies the rotated features, to keep attention sharp."""
        settings = self._settings
        if self._kind != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(settings["factor"], 1))
        above, below = 1, 0
        if settings.get("mscale") and settings.get("mscale_all_dim"):
            above, below = settings["mscale"], settings["mscale_all_dim"]
        return float(settings.get("attention_factor", (1 + above * growth) / (1 + below * growth)))

    def _width_in(self, key_dim: int) -> int:
        share = self._settings.get("partial_rotary_factor")
        width = int(key_dim * share) if share else self.width or key_dim
        if self.width not in (None, width):
            rule = f"be left out, as `partial_rotary_factor` gives {width}"
            checks.refuse("width", rule, self.width)
        if width % 2 or not 0 < width <= key_dim:
            name = "key_dim" if width == key_dim else "width"
            rule = "be even, because rotary embedding rotates pairs of features"
            checks.refuse(name, rule + f", and at most {key_dim}" * (name == "width"), width)
        if self.sections and sum(self.sections) != width // 2:
            checks.refuse(
                "sections", f"add up to the {width // 2} pairs that are rotated", self.sections
            )
        return width

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments as a dict, which the attention layer saves."""
        return attributes_of(self, "base", "width", "interleaved", "scaling", "sections")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Rotary":
        """Creates a `Rotary` from the dict that `get_config` returned."""
        return cls(**config)


def read_rotary(rotary: Any, base: float | None, key_dim: int | None) -> Rotary | None:
    """Turns a layer's `rotary` and `rotary_base` arguments into one `Rotary`, or None."""
    if rotary is None and base is None:
        return None
    if rotary is not None and base is not None:
        checks.refuse(
            "rotary_base", "be left out if you pass `rotary`, which has its own base", base
        )
    if isinstance(rotary, dict) and "class_name" in rotary:
        rotary = keras.saving.deserialize_keras_object(rotary)
    rotary = rotary if base is None else Rotary(base)
    if not isinstance(rotary, Rotary):
        checks.refuse("rotary", "be a `Rotary`, such as `Rotary(10_000.0)`", rotary)
    if key_dim is not None:
        rotary.frequencies(key_dim)  # which checks the width
    return rotary


def read_sections(given: Any, in_scaling: Any) -> tuple[int, ...] | None:
    sections = in_scaling if given is None else given
    if sections is None:
        return None
    if not isinstance(sections, Sequence) or not sections:
        checks.refuse(
            "sections", "give a number of pairs for each axis, such as (16, 24, 24)", sections
        )
    if in_scaling is not None and list(in_scaling) != list(sections):
        checks.refuse("sections", f"be left out, as `mrope_section` is {in_scaling}", given)
    return tuple(checks.integer("sections", pairs) for pairs in sections)


def ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """0 up to `low`, and 1 from `high` on."""
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def read_scaling(scaling: Any) -> tuple[str, dict[str, Any]]:
    if scaling is None:
        return "default", {}
    if not isinstance(scaling, Mapping):
        checks.refuse(
            "scaling", 'be a dict, such as {"rope_type": "linear", "factor": 2.0}', scaling
        )
    settings = {name: x for name, x in scaling.items() if x is not None}
    kind = settings.pop("rope_type", settings.pop("type", None))  # `type` is its older name
    needed, optional = SCALINGS[checks.choice("rope_type", kind, tuple(SCALINGS))]
    if not {*needed} <= settings.keys() <= {*needed, *optional, *IN_ANY_SCALING}:
        rule = f"have the keys {needed} for {kind!r}, and beyond them only"
        checks.refuse("scaling", f"{rule} {(*optional, *IN_ANY_SCALING)}", scaling)
    for name, value in settings.items():
        if name == "truncate":
            checks.flag(name, value)
        elif name != "mrope_section" and (value != 0 or not name.startswith("mscale")):
            checks.positive(name, value)
    return kind, settings
