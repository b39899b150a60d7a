"""A task's symmetries under scaling and shifting its input, and the settings that enforce them."""

import dataclasses
from typing import NamedTuple

from posjax.config.fields import Settings, setting

EQUIVARIANT, INVARIANT = "equivariant", "invariant"


class Symmetries(NamedTuple):
    """How a function's output responds when its input is scaled, and when it is shifted.

    Each field is "equivariant", "invariant", or None if neither holds. Invariance means that the
    output does not change. Scale equivariance means that f(c x) = c f(x) for every c > 0, and shift
    equivariance means that f(x + b) = f(x) + b. For example, sorting is equivariant to both scaling
    and shifting, and argmax is invariant to both.
    """

    scale_symmetry: str | None = None
    shift_symmetry: str | None = None

    def shared_with(self, other: "Symmetries") -> "Symmetries":
        return Symmetries(*(a if a == b else None for a, b in zip(self, other, strict=True)))

    def __str__(self) -> str:
        scale = {EQUIVARIANT: "f(c x) = c f(x)", INVARIANT: "f(c x) = f(x)"}
        shift = {EQUIVARIANT: "f(x + b) = f(x) + b", INVARIANT: "f(x + b) = f(x)"}
        laws = (laws[kind] for laws, kind in zip((scale, shift), self, strict=True) if kind)
        return " and ".join(laws)


class Standardization(NamedTuple):
    """Whether a task's sampled inputs and targets must be standardised before training.

    Attributes:
        symmetries: the symmetries that still hold after this standardisation.
        inputs: whether the inputs need to be standardised.
        targets: whether the targets need to be standardised.
        inputs_may_be_ids: whether a user's module might use the inputs as embedding indices.
    """

    symmetries: Symmetries
    inputs: bool = False
    targets: bool = False
    inputs_may_be_ids: bool = False

    @property
    def settings(self) -> dict[str, bool]:
        return {"standardize_inputs": self.inputs, "standardize_targets": self.targets}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SymmetrySettings(Settings):
    symmetries: bool = setting(
        "detect the task's scale and shift symmetries, and enforce them", False
    )
    scale_symmetry: str | None = setting(None, None, choices=(EQUIVARIANT, INVARIANT))
    shift_symmetry: str | None = setting(None, None, choices=(EQUIVARIANT, INVARIANT))

    @property
    def built_in(self) -> Symmetries:
        return Symmetries(self.scale_symmetry, self.shift_symmetry)
