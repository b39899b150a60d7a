"""Finds a task's alphabet, the few values that its items take, and restates the task on symbols.

A symbol is the index of an item in the alphabet.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.tasks.examples import TRAIN, Examples
from posjax.tasks.lists.task import ListTask
from posjax.tasks.numbers import real_nodes

MOST_VALUES = 100
UNKNOWN = -1
_FIRST_LISTS, _LISTS, _STRETCH = 32, 1024, 4
# An alphabet is rejected if some value is drawn fewer times than this, because the sampler then
# probably has even rarer values that were not drawn at all.
_LEAST_OFTEN = 8
_MOST_SHOWN = 12


@dataclasses.dataclass(frozen=True, eq=False)
class ItemAlphabet:
    """The distinct values that a task's items take.

    Symbol i stands for `items[i]`, which is a number or a vector. Items are compared in float32.
    """

    items: np.ndarray

    def __len__(self) -> int:
        return len(self.items)

    @property
    def in_features(self) -> int | None:
        return self.items.shape[1] if self.items.ndim > 1 else None

    def as_json(self) -> list[Any]:
        """Returns the items as JSON, with the fewest digits that identify each float32."""
        if not (self.items % 1).any():
            return self.items.astype(np.int64).tolist()
        return self.items.astype(np.float32).astype(str).astype(float).tolist()

    def symbols(self, lists: np.ndarray) -> np.ndarray:
        """Returns each item's symbol, or `UNKNOWN`."""
        with np.errstate(over="ignore"):
            items = lists.astype(np.float32)
        symbols = np.full(items.shape[:-1] if self.in_features else items.shape, UNKNOWN, np.int32)
        for symbol, item in enumerate(self.items.astype(np.float32)):
            symbols[(items == item).all(axis=-1) if self.in_features else items == item] = symbol
        return symbols

    def known_symbols(self, lists: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        """Returns each item's symbol, or raises InputError if an item is not in the alphabet.

        Padding gets the symbol 0.
        """
        symbols = self.symbols(lists)
        if lengths is not None:
            symbols = np.where(real_nodes(lengths, symbols), symbols, 0)
        if (is_unknown := symbols == UNKNOWN).any():
            raise InputError(
                f"got the item {np.float64(lists[is_unknown][0]).tolist()}, but this model knows "
                f"only {self}, as its sampler drew; train it with a sampler that covers your values"
            )
        return symbols

    def coded(self, examples: Examples) -> Examples:
        """Converts examples to symbols, dropping the lists that have an unknown item."""
        symbols = self.symbols(examples.inputs)
        if examples.lengths is not None:
            symbols = np.where(real_nodes(examples.lengths, symbols), symbols, 0)
        return examples._replace(inputs=symbols).rows((symbols != UNKNOWN).all(axis=1))

    def __str__(self) -> str:
        texts = list(map(str, self.as_json()))
        if len(texts) > _MOST_SHOWN:
            texts[_MOST_SHOWN // 2 : -2] = ["..."]
        return f"the {len(self)} items {', '.join(texts)}"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CodedTask(ListTask):
    """The task `original`, restated so that its inputs are the symbols of `alphabet`."""

    original: ListTask
    alphabet: ItemAlphabet

    @classmethod
    def of(cls, task: ListTask, alphabet: ItemAlphabet) -> "CodedTask":
        settings = dataclasses.replace(task.settings, num_symbols=len(alphabet), in_features=None)
        return cls(
            name=task.name,
            function=functools.partial(_evaluated, task, alphabet),
            settings=settings,
            original=task,
            alphabet=alphabet,
        )

    @property
    def has_papers_lists(self) -> bool:
        return False

    def draw(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        """Draws symbols. An item that was too rare to be in the alphabet becomes symbol 0."""
        return self.alphabet.symbols(self.original.draw(rng, count, n)).clip(0)

    def targets(self, lists: np.ndarray) -> np.ndarray:
        return self.original.targets(self.alphabet.items[lists.astype(int)])


def find_alphabet(task: ListTask) -> ItemAlphabet | None:
    """Returns the distinct items that the task's sampler draws, as an alphabet, or None.

    Returns None if there are more than `MOST_VALUES` distinct items, if any of them is rare, or if
    longer lists hold a different set of items.
    """
    rng, n = task.split_plan(0).rng(TRAIN, 1, "alphabet"), task.settings.n
    found: list[np.ndarray] = []
    for count, length in (_FIRST_LISTS, n), (_LISTS, n), (_LISTS // _STRETCH, _STRETCH * n):
        items, counts = np.unique(
            np.concatenate(task.draw(rng, count, length)), axis=0, return_counts=True
        )
        if len(items) > MOST_VALUES:
            return None
        found.append(items)
    return (
        ItemAlphabet(items)
        if np.array_equal(found[1], items) and counts.min() >= _LEAST_OFTEN
        else None
    )


def _evaluated(task: ListTask, alphabet: ItemAlphabet, strings: Sequence[Any]) -> np.ndarray:
    return task.evaluate(alphabet.items[np.asarray(strings).astype(int)])
