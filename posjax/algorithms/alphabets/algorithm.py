"""A scan on symbols, with the table that turns an item into its symbol."""

import dataclasses
import functools

import numpy as np

from posjax.algorithms.algorithm import X
from posjax.algorithms.alphabets.alphabet import ItemAlphabet
from posjax.algorithms.scans.base import Scan
from posjax.algorithms.scans.printing import PrintedLoop
from posjax.algorithms.scans.protocols import WordMaps
from posjax.algorithms.scans.source import Definitions, Layout
from posjax.algorithms.symbolic.fold import Fold
from posjax.algorithms.symbolic.writing import wrapped
from posjax.errors import InputError
from posjax.types import Array

_SYMBOLS_OF = '''
def symbols_of(x):
    """Returns each item's place in ALPHABET, or -1. Items are compared in float32."""
    alphabet = jnp.array(ALPHABET, jnp.float32)
    x = jnp.expand_dims(x.astype(jnp.float32), -alphabet.ndim)
    matches = x == jnp.broadcast_to(alphabet, (*x.shape[: -alphabet.ndim], *alphabet.shape))
    matches = matches.all(-1) if alphabet.ndim > 1 else matches
    return jnp.where(matches.any(-1), matches.argmax(-1), -1)
'''


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AlphabetScan(Scan):
    """A scan that converts each item to a symbol, and then runs the scan `on_symbols`.

    It accepts only the items that are in its `alphabet`.
    """

    alphabet: ItemAlphabet
    on_symbols: Scan

    @property
    def in_features(self) -> int | None:
        return self.alphabet.in_features

    @property
    def num_outputs(self) -> int:
        return self._inner.num_outputs

    @property
    def fold(self) -> Fold:
        """The inner scan's loop, which reads symbols rather than the original items."""
        return self._inner.fold

    def checked(self, values: Array, lengths: Array, shortest: int = 1) -> tuple[Array, Array]:
        x, lengths = super().checked(values, lengths, shortest)
        if isinstance(x, np.ndarray) and isinstance(lengths, np.ndarray | None):
            self.alphabet.known_symbols(x, lengths)
        return x, lengths

    def _on_host(self, x: np.ndarray) -> np.ndarray:
        symbols = self.alphabet.known_symbols(x)
        return self._inner.exactly(symbols) if x.dtype == object else self._inner(symbols)

    @functools.cached_property
    def _inner(self) -> Scan:
        """A copy of `on_symbols` with this wrapper's `per_example` and `gives_classes`.

        The copy is needed because a model may replace those two fields on this wrapper without
        updating `on_symbols`.
        """
        return dataclasses.replace(
            self.on_symbols, per_example=self.per_example, gives_classes=self.gives_classes
        )

    @property
    def _layout(self) -> Layout:
        return self._inner._layout

    @property
    def _kind_of_map(self) -> str:
        return self._inner._kind_of_map

    def _printed(self) -> PrintedLoop:
        before, body, output = self._inner._printed()
        lookup = wrapped(f"{X} = ", f"{self.alphabet.as_json()}.index({X})")
        return PrintedLoop(before, [*lookup, *body], output)

    def _loop_definitions(self) -> Definitions:
        definitions = self._inner._loop_definitions()
        table = "\n".join(wrapped("ALPHABET = ", str(self.alphabet.as_json())))
        return definitions._replace(loop=[table, _SYMBOLS_OF, *definitions.loop], has_alphabet=True)

    def _with_maps(self, definitions: Definitions) -> Definitions:
        return self._inner._with_maps(definitions)

    def _word_maps(self) -> WordMaps:
        raise InputError("an algorithm that knows only a few values has no protocol")
