"""The input spec of a task on two sequences."""

import dataclasses
import re
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.tasks.numbers import is_sequence
from posjax.tasks.pairs.reading import Alphabet, SequencePairs, read_sequence_pairs
from posjax.tasks.specs import InputFlag, InputSpec, Query
from posjax.types import Array


@dataclasses.dataclass(frozen=True)
class SequencePairSpec(InputSpec):
    """The spec of inputs that are two sequences, with one number as the target.

    The size of an input is the length of its longer sequence.
    """

    n: int
    num_symbols: int | None = None

    variable_length = per_example = may_be_infinite = True
    flags = (
        InputFlag("a", str, "the first sequence of a pair: text, or numbers like 3,1,2"),
        InputFlag("b", str, "the second sequence of a pair"),
    )

    def example(self) -> SequencePairs:
        sides = np.random.default_rng(0).integers(self.num_symbols or 4, size=(2, 1, self.n))
        return SequencePairs.unpadded(*sides.astype(np.int32 if self.num_symbols else np.float32))

    def size_of(self, inputs: SequencePairs) -> int:
        return max(inputs.a.shape[1], inputs.b.shape[1])

    def read(self, given: Array, lengths: Array = None) -> Query:
        return read_sequence_pairs(*unpacked_pair(given, lengths), Alphabet(self.num_symbols))

    def parse(self, *given: Any) -> tuple[Any, ...]:
        """Converts the text of the flags `--a` and `--b` to a pair of sequences.

        For a task on numbers, each text must be a list like "3,1,2". For a task on symbols, the
        texts are read as symbol ids if they are such lists, or if each is either empty or a single
        valid id. Otherwise they are kept as text, in which each character is a symbol.
        """
        sides = [_numbers_in(text) for text in given]
        if not self.num_symbols:
            for text, numbers in zip(given, sides, strict=True):
                if numbers is None:
                    raise InputError(f"cannot read {text!r}; give numbers with commas, like 3,1,2")
            return tuple(sides)
        are_listed = None not in sides and any(re.search(r"[,\[]", text) for text in given)
        known = {"", *map(str, range(self.num_symbols))}
        return tuple(sides) if are_listed or known.issuperset(given) else given


def unpacked_pair(given: Any, lengths: Any) -> tuple[Any, Any, Any]:
    """Returns a, b and their lengths, from `predictor((a, b), lengths)` or `predictor(a, b)`."""
    is_a_pair = isinstance(given, tuple) and len(given) == 2
    if is_a_pair and all(isinstance(side, str | bytes) or is_sequence(side) for side in given):
        return given[0], given[1], lengths
    if lengths is None:
        raise InputError("this model takes two sequences, as in predictor(a, b)")
    return given, lengths, None


def _numbers_in(text: str) -> list[float] | None:
    inner = text.replace("\N{MINUS SIGN}", "-").strip().strip("[]()").strip().removesuffix(",")
    try:
        return [float(item) for item in inner.split("," if "," in inner else None)]
    except ValueError:
        return None
