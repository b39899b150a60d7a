"""The k-hop induction heads task (Sanford, Hsu and Telgarsky 2024).

An input is a hop count k followed by letters. A hop goes from a letter to the position just after
that letter's most recent earlier occurrence. For example, in "a b c a", one hop from the last "a"
reaches "b".

The target of each letter is the letter that k hops reach from it, or `UNDEFINED` if a hop fails.
The first position, which holds k, has the target `BLANK`.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config.tasks import KHopSettings
from posjax.errors import InputError, named, warn
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.metrics import class_metrics
from posjax.tasks.numbers import finite_lists, is_traced
from posjax.tasks.specs import InputSpec, Query, as_rows, position_name
from posjax.tasks.tokens.codes import ranks, shuffled_codes
from posjax.types import Array, Json

MAX_HOPS = 3  # Ids 0 to 3 are the hop counts.
TRAINED_LETTERS = range(4, 9)
UNSEEN_LETTERS = range(9, 14)
UNDEFINED, BLANK, VOCABULARY = 14, 15, 16
_LETTERS = np.array([*TRAINED_LETTERS, *UNSEEN_LETTERS], np.int32)
_IMPOSSIBLE = -1e4  # The logit of a letter that cannot be the answer.

# The out-of-distribution tests, each given as its letters and their relative frequencies. Only the
# first test is from the paper, and a model needs random codes (see `codes.py`) to pass it.
_OOD_TESTS = {
    "unseen_letters": (UNSEEN_LETTERS, (1, 1, 1, 1, 1)),
    "three_letters": (TRAINED_LETTERS[:3], (1, 1, 1)),
    "skewed_letters": (TRAINED_LETTERS, (16, 8, 4, 2, 1)),
}


def hop_targets(inputs: np.ndarray) -> np.ndarray:
    """Returns the target ids [count, n] of the input ids [count, n].

    >>> hop_targets(np.array([[1, 4, 5, 6, 4, 6]])).tolist()
    [[15, 14, 14, 14, 5, 4]]
    """
    hops, letters = inputs[:, :1], inputs[:, 1:]
    count, length = letters.shape
    rows = np.arange(count)
    # Position `length` stands for a failed hop, and leads to itself.
    find = np.full((count, length + 1), length)
    after_latest = np.full((count, VOCABULARY), length)
    for position in range(1, length):
        after_latest[rows, letters[:, position - 1]] = position
        find[:, position] = after_latest[rows, letters[:, position]]
    reached = np.broadcast_to(np.arange(length), letters.shape)
    for hop in range(MAX_HOPS):
        reached = np.where(hop < hops, np.take_along_axis(find, reached, axis=1), reached)
    padded = np.pad(letters, ((0, 0), (0, 1)), constant_values=UNDEFINED)
    found = np.take_along_axis(padded, reached, axis=1)
    return np.pad(found, ((0, 0), (1, 0)), constant_values=BLANK)


def through_codes(
    network: Callable[[jax.Array], jax.Array], ids: jax.Array, key: Array = None
) -> jax.Array:
    """Runs a network on random codes in place of the letters. Returns logits [..., n, 16].

    Letters are given codes in order of first appearance, so a letter's code does not depend on
    later tokens, and the model stays causal. The network's logits for the codes are mapped back to
    the letters, and a letter that has not appeared yet is masked out.
    """
    appeared = jax.nn.one_hot(ids - _LETTERS[0], len(_LETTERS)).cumsum(axis=-2) > 0
    turns = ranks((~appeared).sum(axis=-2))
    trained = jnp.broadcast_to(UNSEEN_LETTERS[0] > _LETTERS, turns.shape)
    codes = _LETTERS[0] + jnp.take_along_axis(shuffled_codes(trained, key), turns, axis=-1)
    itself = jnp.broadcast_to(jnp.arange(VOCABULARY), (*ids.shape[:-1], VOCABULARY))
    table = itself.at[..., _LETTERS].set(codes)
    logits = network(jnp.take_along_axis(table, ids, axis=-1, fill_value=VOCABULARY))
    logits = jnp.take_along_axis(logits, table[..., None, :], axis=-1)
    possible = jnp.ones(logits.shape, bool).at[..., _LETTERS].set(appeared)
    return jnp.where(possible, logits, _IMPOSSIBLE)


def sample_examples(
    rng: np.random.Generator,
    count: int,
    n: int,
    letters: Sequence[int] = TRAINED_LETTERS,
    weights: Sequence[float] | None = None,
) -> Examples:
    """Draws inputs of n tokens: a uniformly random hop count, followed by random letters.

    No letter occurs twice in a row.
    """
    inputs = np.empty((count, n), np.int32)
    inputs[:, 0] = rng.integers(MAX_HOPS + 1, size=count)
    log_weights = np.log(np.ones(len(letters)) if weights is None else weights)
    choices = np.array(letters)
    for position in range(1, n):
        scores = log_weights + rng.gumbel(size=(count, len(choices)))
        scores[choices == inputs[:, position - 1, None]] = -np.inf
        inputs[:, position] = choices[scores.argmax(axis=1)]
    return Examples(inputs, hop_targets(inputs))


def sample_splits(plan: SplitPlan) -> Splits:
    return Splits(
        train=sample_examples(plan.rng(TRAIN), plan.train_samples, plan.n),
        validation=sample_examples(plan.rng(VALIDATION), plan.eval_samples, plan.n),
        tests={},
        others={
            "test": sample_examples(plan.rng(TEST), plan.eval_samples, plan.n),
            **{
                f"ood/{name}": sample_examples(
                    plan.rng(TEST, 1, name), plan.eval_samples, plan.n, *distribution
                )
                for name, distribution in _OOD_TESTS.items()
            },
        },
    )


def khop_metrics(logits: np.ndarray, examples: Examples) -> Json:
    """Scores logits [count, n, VOCABULARY].

    Accuracy excludes the first position, whose target is always blank. A hop count that occurs in
    no example has an accuracy of NaN.
    """
    correct = (logits.argmax(axis=-1) == examples.targets)[:, 1:]
    by_hops = {str(k): correct[examples.inputs[:, 0] == k] for k in range(MAX_HOPS + 1)}
    return {
        "cross_entropy": class_metrics(logits, examples.targets)["cross_entropy"],
        "accuracy": float(correct.mean()),
        "accuracy_by_hops": {
            k: float(hits.mean()) if hits.size else np.nan for k, hits in by_hops.items()
        },
    }


@dataclasses.dataclass(frozen=True)
class TokenSpec(InputSpec):
    """An input is up to n token ids. The output at each position is logits over the same ids."""

    n: int
    random_codes: bool = False
    num_classes = VOCABULARY

    def example(self) -> np.ndarray:
        return sample_examples(np.random.default_rng(0), 1, self.n).inputs

    def read(self, given: Array, lengths: Array = None) -> Query:
        numbers = finite_lists(given)
        query = as_rows(numbers, numbers.ndim - 1)
        ids, first = query.inputs, np.arange(numbers.shape[-1])[None] == 0
        low = np.where(first, 0, TRAINED_LETTERS[0])
        high = np.where(first, MAX_HOPS, UNSEEN_LETTERS[-1])
        valid = (ids >= low) & (ids <= high) & (ids % 1 == 0)
        letters = (ids[..., None] == _LETTERS[None, None]).any(axis=1).sum(axis=1, keepdims=True)
        has_codes = letters <= (len(TRAINED_LETTERS) if self.random_codes else len(_LETTERS))
        # A compiled program cannot raise an error. So replace an invalid token with an out-of-range
        # id, whose embedding is NaN.
        if is_traced(ids):
            valid &= has_codes
            return query._replace(inputs=jnp.where(valid, ids, VOCABULARY).astype(np.int32))
        if not valid.all():
            row, at = np.argwhere(~valid)[0]
            raise InputError(
                f"{position_name(row, at, len(ids))} must be a "
                f"{'letter' if at else 'hop count'}, a whole number from {low[0, at]} to "
                f"{high[0, at]}, got {ids[row, at]:g}"
            )
        if not has_codes.all():
            raise InputError(
                f"an input has {letters.max()} different letters, but the model was trained with "
                f"codes for only {len(TRAINED_LETTERS)}"
            )
        if not self.random_codes and (unseen := ids[ids >= UNSEEN_LETTERS[0]]).size:
            warn(
                f"letter {unseen[0]:g} never occurs in training, so the model cannot know it; "
                f"one trained with {named('random_codes', True)} can"
            )
        return query._replace(inputs=ids.astype(np.int32))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KHopTask(BaseTask):
    Settings, SpecType = KHopSettings, TokenSpec
    criterion = "cross_entropy"
    # Logits for the whole training set would need more memory than training does.
    scores_all_training = False

    settings: KHopSettings = dataclasses.field(repr=False)

    @property
    def spec(self) -> TokenSpec:
        return TokenSpec(self.settings.n, self.settings.random_codes)

    def sample(self, plan: SplitPlan) -> Splits:
        return sample_splits(plan)

    def loss(self, outputs: jax.Array, batch: Examples) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch.targets).mean()

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        return khop_metrics(outputs, examples)


KHOP = KHopTask(name="khop", settings=KHopSettings(n=32))
