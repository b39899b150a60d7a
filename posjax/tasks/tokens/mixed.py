"""The mixed-type task, whose inputs are prompts that combine names and numbers.

A prompt lists eight items, each a name with a value, such as "CatA 1.5". It also lists two decoys,
which are names without a value, such as "Cat+K". It then asks for the minimum, maximum or sum of
four of the items. The last letter of a name ("A" or "K" here) is called its symbol, and a decoy's
extra character ("+") is called its mark.
"""

import itertools
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from posjax.config.tasks import check_scale
from posjax.tasks.examples import (
    TEST,
    TRAIN,
    VALIDATION,
    Examples,
    SplitPlan,
    Splits,
    scale_label,
)
from posjax.tasks.metrics import error_metrics
from posjax.tasks.tokens.codes import shuffled_codes
from posjax.types import Array

ITEMS, DECOYS, QUERIED = 8, 2, 4
ENTRIES = ITEMS + DECOYS
# Training uses only the first half of the symbols and of the marks. The rest are for testing.
SYMBOLS = "ABCDEFGHIJKLMNOPQRSTabcdefghijklmnopqrst"
MARKS = "+-*_"
OPERATIONS = ("min", "max", "sum")

_TRAINING_BOUND = 5.0


class Prompts(TypedDict):
    """A batch of prompts. Items are sorted by name, with the decoys anywhere among them."""

    symbols: Array  # [count, ENTRIES] int32 indices into SYMBOLS.
    marks: Array  # [count, ENTRIES] int32: 0 for an item; 1 + an index into MARKS for a decoy.
    values: Array  # [count, ENTRIES] float32; 0 for a decoy.
    query: Array  # [count, QUERIED] int32 indices into SYMBOLS, sorted.
    operation: Array  # [count] int32 indices into OPERATIONS.


def answers(prompts: Prompts) -> np.ndarray:
    """Returns the exact targets, [count, 1]."""
    named = (prompts["symbols"][:, :, None] == prompts["query"][:, None, :]).any(axis=-1)
    asked = prompts["values"][named & (prompts["marks"] == 0)].reshape(-1, 1, QUERIED)
    return _operate(asked, prompts["operation"]).astype(np.float32)


def query_blind_answers(prompts: Prompts) -> np.ndarray:
    """Returns the best prediction, in MSE, that can be made without knowing the queried names.

    All 70 ways to query four of the eight items are equally likely, so that prediction is the mean
    of their answers.
    """
    values = prompts["values"][prompts["marks"] == 0].reshape(-1, ITEMS)
    queries = list(itertools.combinations(range(ITEMS), QUERIED))
    total = sum(_operate(values[:, None, query], prompts["operation"]) for query in queries)
    return np.asarray(total) / len(queries)


def coded(prompts: Prompts, key: Array = None) -> Prompts:
    """Renames each prompt's symbols and marks at random, as `codes.py` describes.

    The new names use only the first ten `SYMBOLS` and the first two `MARKS`. They depend on which
    names a prompt contains, but not on the order in which it lists them.
    """
    keys = (None, None) if key is None else jax.random.split(key)
    symbols = shuffled_codes(jax.nn.one_hot(prompts["symbols"], len(SYMBOLS)).any(axis=1), keys[0])
    marks = shuffled_codes(jax.nn.one_hot(prompts["marks"] - 1, len(MARKS)).any(axis=1), keys[1])
    return prompts | {
        "symbols": jnp.take_along_axis(symbols, prompts["symbols"], axis=1),
        "query": jnp.take_along_axis(symbols, prompts["query"], axis=1),
        "marks": jnp.take_along_axis(
            jnp.pad(1 + marks, ((0, 0), (1, 0))), prompts["marks"], axis=1
        ),
    }


def sample_examples(
    rng: np.random.Generator,
    count: int,
    operations: Sequence[str],
    scale: float = 1,
    unseen: bool = False,
) -> Examples:
    """Samples prompts and their answers. A decoy may share its symbol with any item."""
    alphabet, mark_kinds = len(SYMBOLS) // 2, len(MARKS) // 2
    names = _subsets(rng, count, alphabet, ITEMS)
    query = np.take_along_axis(names, _subsets(rng, count, ITEMS, QUERIED), axis=1)
    is_item = np.ones((count, ENTRIES), bool)
    np.put_along_axis(is_item, _subsets(rng, count, ENTRIES, DECOYS), False, axis=1)

    symbols = rng.integers(alphabet, size=is_item.shape)
    symbols[is_item] = names.ravel()
    marks = 1 + unseen * mark_kinds + rng.integers(mark_kinds, size=is_item.shape)
    values = np.zeros(is_item.shape, np.float32)
    operation = rng.choice([OPERATIONS.index(name) for name in operations], count)
    values[is_item] = _sample_values(rng, count, scale).ravel()
    prompts = Prompts(
        symbols=(symbols + unseen * alphabet).astype(np.int32),
        marks=np.where(is_item, 0, marks).astype(np.int32),
        values=values,
        query=(query + unseen * alphabet).astype(np.int32),
        operation=operation.astype(np.int32),
    )
    return Examples(prompts, answers(prompts))


def sample_splits(operations: Sequence[str], plan: SplitPlan) -> Splits:
    """Samples the splits.

    Each scale has two tests. They are the same, except that one uses the names seen in training and
    the other uses unseen names.
    """

    def draw(split: int, count: int, scale: float = 1, unseen: bool = False) -> Examples:
        return sample_examples(plan.rng(split, scale), count, operations, scale, unseen)

    def test(scale: float, unseen: bool) -> Examples:
        return draw(TEST, plan.eval_samples, scale, unseen)

    other = "seen_names" if plan.unseen_names else "unseen_names"
    return Splits(
        train=draw(TRAIN, plan.train_samples),
        validation=draw(VALIDATION, plan.eval_samples),
        tests={scale: test(scale, plan.unseen_names and scale > 1) for scale in plan.scales},
        others={
            f"{other}/{scale_label(scale)}": test(scale, not plan.unseen_names)
            for scale in plan.scales
        },
    )


def mixed_metrics(outputs: np.ndarray, examples: Examples) -> dict[str, float]:
    """Returns the `error_metrics` of outputs [count, 1], and `floor_mse`.

    `floor_mse` is the MSE of `query_blind_answers`, which a model can beat only by using the query.
    A NaN output means that the model gave no answer, and is excluded from the model's metrics.
    """
    given = ~np.isnan(outputs[:, 0])
    floor = np.mean((query_blind_answers(examples.inputs) - examples.targets) ** 2)
    scores = dict.fromkeys(("mse", "mape", "relative_error"), np.nan)
    if given.any():
        scores = error_metrics(outputs[given], examples.targets[given])
    return {**scores, "floor_mse": float(floor)}


def _operate(values: np.ndarray, operation: np.ndarray) -> np.ndarray:
    """Applies each prompt's operation to its values, [count, 1, QUERIED] to [count, 1]."""
    results = [getattr(values.astype(np.float64), name)(axis=-1) for name in OPERATIONS]
    return np.choose(operation[:, None], results)


def _subsets(rng: np.random.Generator, count: int, population: int, size: int) -> np.ndarray:
    """Samples sorted subsets of range(population), as [count, size]."""
    return np.sort(rng.random((count, population)).argsort(axis=1)[:, :size])


def _sample_values(rng: np.random.Generator, count: int, scale: float) -> np.ndarray:
    """Samples values as the paper does.

    At the scale c, it draws an interval within [0, 5c]. For c > 1, the interval must extend past 5,
    the end of the training range. It then draws a sub-interval of that interval, and draws the
    values uniformly from the sub-interval.
    """
    check_scale(scale)
    ends = np.empty((0, 2))
    while len(ends) < count:
        drawn = rng.uniform(0, _TRAINING_BOUND * scale, (count, 2))
        ends = np.vstack([ends, drawn[(scale == 1) | (drawn.max(axis=1) > _TRAINING_BOUND)]])
    ends = ends[:count]
    for size in (2, ITEMS):
        ends = ends[:, :1] + rng.random((count, size)) * (ends[:, 1:] - ends[:, :1])
    return ends
