"""`Generator`'s search options, once they are checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.modes import is_abstract, require
from keras_attention._backend.tensors import Tensor
from keras_attention._search.beam import BeamOptions
from keras_attention._search.common import Stopping, read_ids
from keras_attention._search.rules import TextRules
from keras_attention._search.sampling import Sampling

NAMES = (
    *("end_id", "stop_sequences", "beam_size", "length_penalty", "logits_fn", "seed"),
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "suppress_ids"),
)


class Number(NamedTuple):
    """An option that may be a tensor."""

    dtype: str
    rule: str
    holds: Callable[[Tensor], Tensor]


NUMBERS = {
    "temperature": Number("float32", "at least 0", lambda x: x >= 0),
    "top_p": Number("float32", "above 0 and up to 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": Number("float32", "from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "repetition_penalty": Number("float32", "above 0", lambda x: x > 0),
    "length_penalty": Number("float32", "finite", ops.isfinite),
    "min_new_tokens": Number("int32", "at least 0", lambda x: x >= 0),
}
NO_SEED = -1  # an export's default, with which each call draws a new text
# A call from Python passes those as tensors, so that a new value compiles nothing. `top_k` is
# quicker as a number, and is a tensor only where an export takes it as an input.
INPUTS_OF_EXPORTS = {
    **NUMBERS,
    "top_k": Number("int32", "at least 1", lambda x: x >= 1),
    "seed": Number("int32", "at least 0", lambda x: x >= NO_SEED),
    "max_new_tokens": Number("int32", "at least 1", lambda x: x >= 1),
}


class LeftOut(int):
    """A default, which can be told from the same number given on purpose."""


ZERO_UNLESS_GIVEN = LeftOut(0)


class Options(NamedTuple):
    ends: tuple[int, ...]
    stop_sequences: tuple[tuple[int, ...], ...]
    pad_id: int | None
    logits_fn: Any
    num_results: int
    beam_size: int
    length_penalty: Tensor
    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    no_repeat_ngram_size: int | None
    min_new_tokens: Tensor
    suppress_ids: tuple[int, ...]
    seed: Tensor | None

    @classmethod
    def of(cls, generator: Any, changes: Mapping[str, Any], num_results: Any = None) -> "Options":
        """From the attributes of a `Generator`, and the `changes` of one call."""
        if unknown := [name for name in changes if name not in NAMES]:
            raise TypeError(f"{unknown} are not options of a call. Those are {sorted(NAMES)}.")
        given = {name: getattr(generator, name) for name in NAMES}
        if checks.is_number(changes.get("temperature")) and not changes["temperature"]:
            given |= dict.fromkeys(("top_k", "top_p", "min_p"))  # this call does not sample
        given |= changes

        beams = BeamOptions.read(given["beam_size"], given["length_penalty"])
        sampling = Sampling.read(*(given[name] for name in Sampling._fields))
        rules = TextRules.read(*(given[name] for name in TextRules._fields))
        if sampling.temperature and beams.size > 1:
            checks.refuse("beam_size", "be 1, as a `temperature` above 0 samples", beams.size)
        count = checks.optional_integer("num_results", num_results) or 1
        if count > beams.size and not sampling.temperature:
            rule = f"be at most `beam_size`, {beams.size}, unless a `temperature` above 0 samples"
            checks.refuse("num_results", rule, num_results)
        if not (given["logits_fn"] is None or callable(given["logits_fn"])):
            rule = "be a function of `(logits, ids, lengths)`, or None"
            checks.refuse("logits_fn", rule, given["logits_fn"])
        pad_id, seed = generator.pad_id, given["seed"]
        return cls(
            ends=plain(read_ids("end_id", given["end_id"])),
            stop_sequences=read_sequences(given["stop_sequences"]),
            pad_id=None if pad_id is None else checks.integer("pad_id", pad_id, -(2**31)),
            logits_fn=given["logits_fn"],
            num_results=count,
            beam_size=beams.size,
            length_penalty=beams.length_penalty,
            seed=None if seed is None else checks.integer("seed", seed, minimum=0),
            **sampling._asdict(),
            **rules._replace(suppress_ids=plain(rules.suppress_ids))._asdict(),
        )

    @property
    def beams(self) -> BeamOptions:
        return BeamOptions(self.beam_size, self.length_penalty, self.num_results)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def rules(self) -> TextRules:
        return TextRules(*(getattr(self, name) for name in TextRules._fields))

    @property
    def may_sample(self) -> bool:
        return bool(ops.is_tensor(self.temperature) or self.temperature)

    @property
    def filler(self) -> int:
        """The id that follows a text's end."""
        return self.ends[0] if self.ends else self.pad_id or 0

    def stopping(self, limit: Tensor, width: Tensor, budget: Tensor) -> Stopping:
        sequences, shortest = self.stop_sequences, self.min_new_tokens
        return Stopping(self.ends, self.filler, limit, width, budget, sequences, shortest)

    def split(self) -> tuple["Options", dict[str, Tensor]]:
        """What compiled code depends on, and the rest as tensors."""
        tensors = {n: ops.convert_to_tensor(getattr(self, n), x.dtype) for n, x in NUMBERS.items()}
        return self._replace(**dict.fromkeys([*NUMBERS, "seed"])), tensors  # type: ignore[arg-type]


def plain(ids: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x if is_abstract(x) else int(x) for x in ids)


def read_sequences(given: Any) -> tuple[tuple[int, ...], ...]:
    def is_list(x: Any) -> bool:
        return isinstance(x, Iterable) and not isinstance(x, str) and getattr(x, "ndim", 1) > 0

    given = () if given is None else given
    if not is_list(given) or not all(is_list(x) and len(x) for x in given):
        checks.refuse("stop_sequences", "be lists of token ids, such as [[13, 198]]", given)
    return tuple(plain(read_ids("stop_sequences", x)) for x in given)


def read_names(given: Any, options: Options, taken: list[str]) -> list[str]:
    """The options that an export takes as inputs. The model's own inputs have `taken` names."""
    names = [*dict.fromkeys([given] if isinstance(given, str) else given)]
    if not all(name in INPUTS_OF_EXPORTS and name not in taken for name in names):
        rule = f"be among {[name for name in INPUTS_OF_EXPORTS if name not in taken]}"
        checks.refuse("options", rule, given)
    samples = options.beam_size == 1 and (options.may_sample or "temperature" in names)
    if idle := [x for x in names if x in (*Sampling._fields, "seed") and not samples]:
        rule = f"leave out {idle}, which need sampling: a `temperature`, and a `beam_size` of 1"
        checks.refuse("options", rule, given)
    if "length_penalty" in names and options.beam_size == 1:
        checks.refuse("options", "leave out 'length_penalty', which needs beams", given)
    return names


def checked_input(name: str, x: Tensor) -> Tensor:
    """An export's input for an option."""
    number = INPUTS_OF_EXPORTS[name]
    return require(number.holds(x), f"`{name}` must be {number.rule}.", then=x)
