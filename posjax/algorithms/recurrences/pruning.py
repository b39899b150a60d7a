"""Simplifies the trained weights of a (max, +) or (max, x) recurrence, and makes them exact.

There are three steps. First, Gauss-Newton iterations turn the approximate fit into an exact one.
They converge quickly because the state is a smooth function of the weights, as long as the same
term wins each maximum.

Second, each unneeded term is pruned, by setting its weight to -inf. Training cannot do this,
because on short lists a large negative weight behaves just like -inf.

Last, the remaining weights are snapped: rounded to simple numbers that keep the fit exact.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np

from posjax.algorithms.scans.model import constant_weights
from posjax.algorithms.snapping import NOISE_FLOOR, Fit, refitted, root_mean_square, snapped
from posjax.layers.looped.scans import FRESH_TERMS
from posjax.tasks.lists.prefixes import Prefixes
from posjax.types import Params

# The margin by which the correct class's logit must exceed the others. If the items are not all
# integers, an item can lie arbitrarily close to a class boundary, so the second, tiny margin is
# used.
_MARGIN, _MARGIN_ON_REALS = 0.02, 1e-5


@dataclasses.dataclass(frozen=True)
class Sample:
    """The examples against which weights are pruned and snapped.

    `features` [count, n, features] encodes the items. A symbol is encoded as a one-hot vector. A
    numeric item is encoded as its numbers followed by a constant 1. `prefixes` holds the targets.
    """

    features: np.ndarray
    prefixes: Prefixes
    are_symbols: bool
    are_classes: bool
    multiplies: bool = False  # True if a weight multiplies its register; False if it is added.

    @functools.cached_property
    def margin(self) -> float:
        return _MARGIN if (self.features % 1 == 0).all() else _MARGIN_ON_REALS

    def error(self, params: Params) -> float:
        """Returns the relative RMSE, or for classes the root mean squared hinge loss."""
        return _Terms.of(params, self).error


def exact_weights(params: Params, sample: Sample) -> Params | None:
    """Returns pruned and snapped `SemiringScan` weights that fit the sample exactly.

    Returns None if there are no such weights near `params`.
    """
    recurrence = _Terms.of(params, sample).without_idle_terms().refitted()
    if recurrence is None:
        return None
    for removal in recurrence.removals():
        if recurrence.alive[removal].any():
            recurrence = _either(recurrence.without(removal), recurrence)
    for register in range(len(recurrence.terms)):
        if recurrence.alive[register].any() and not sample.multiplies:
            recurrence = _either(recurrence.with_constant_for(register), recurrence)
    if sample.are_classes:
        recurrence = recurrence.in_simple_basis()
    if not sample.multiplies:
        recurrence = recurrence.in_simple_units()
    weights = snapped(
        recurrence.linearized, recurrence.weights, recurrence.free, recurrence.adding_up
    )
    if weights is None:
        return None
    recurrence = recurrence.with_weights(weights).without_idle_terms()
    if sample.multiplies:
        factors = (recurrence.terms * recurrence.alive)[:, : len(recurrence.terms)]
        return recurrence.params if (factors >= 0).all() else None
    starts = (each for each in recurrence.with_a_start() if each.error <= NOISE_FLOOR)
    return next(starts, recurrence).params


def _either(simpler: "_Terms", as_it_is: "_Terms") -> "_Terms":
    refitted = simpler.refitted()
    return refitted.without_idle_terms() if refitted else as_it_is


@dataclasses.dataclass(frozen=True)
class _Terms:
    """A recurrence that is being pruned.

    Attributes:
        terms: [registers, columns, features], the weights. Row i holds the terms of register i. Its
            columns are a term for each register, then the step's fresh terms (which read no
            register), then the fresh terms for the first item.
        alive: a mask of the same shape, which marks the weights that are not yet pruned. If the
            items are numbers, all of a term's features are pruned together.
        readout: [registers + 1, outputs].
    """

    terms: np.ndarray
    alive: np.ndarray
    readout: np.ndarray
    sample: Sample

    @classmethod
    def of(cls, params: Params, sample: Sample) -> Self:
        terms = np.concatenate([params["step"], params["first"]], axis=1, dtype=float)
        readout = np.asarray(params["readout"], float)
        if sample.are_classes:
            readout = readout - readout[:, :1]
        return cls(np.nan_to_num(terms, neginf=0), terms > -np.inf, readout, sample)

    @property
    def params(self) -> Params:
        """The weights in the layout of a `SemiringScan`, without the pruned registers."""
        used = np.flatnonzero(self.alive.any(axis=(1, 2)))
        used = used if used.size else np.arange(1)
        k, dead = len(self.terms), np.full(self.terms.shape[-1], -np.inf)
        if not self.sample.are_symbols:
            dead[:-1] = 0
        terms = np.where(self.alive, self.terms, dead)[used]
        return {
            "first": terms[:, k + FRESH_TERMS :],
            "step": terms[:, [*used, *range(k, k + FRESH_TERMS)]],
            "readout": self.readout[[*used, k]],
        }

    @property
    def weights(self) -> np.ndarray:
        return np.r_[self.terms[self.alive], self.readout.ravel()]

    @property
    def free(self) -> np.ndarray:
        """A mask of the entries of `weights` that fitting may change.

        The largest readout weight is held fixed, as are the readout weights of pruned registers. If
        the targets are classes, the readout weights that give class 0's logit are held fixed too.
        """
        free = np.ones(self.readout.shape, bool)
        free[:-1][~self.alive.any(axis=(1, 2))] = False
        free.flat[np.abs(self.readout[:-1]).argmax()] = False
        free[:, 0] &= not self.sample.are_classes
        return np.r_[np.ones(self.alive.sum(), bool), free.ravel()]

    @property
    def adding_up(self) -> np.ndarray:
        """A mask of the weights whose errors accumulate along the list.

        These weights must be exact, so they are snapped first.
        """
        rows, columns, features = np.indices(self.terms.shape)
        is_slope = (features < features.max()) & (not self.sample.are_symbols)
        is_slope |= self.sample.multiplies & (columns < len(self.terms))
        of_readout = np.indices(self.readout.shape)[0] < len(self.terms)
        return np.r_[(is_slope | (rows == columns))[self.alive], of_readout.ravel()]

    @property
    def error(self) -> float:
        return Fit(self.weights, *self.linearized(self.weights)).error

    def with_weights(self, weights: np.ndarray) -> Self:
        terms = self.terms.copy()
        terms[self.alive], readout = np.split(weights, [self.alive.sum()])
        return dataclasses.replace(self, terms=terms, readout=readout.reshape(self.readout.shape))

    def refitted(self) -> Self | None:
        fit = refitted(self.linearized, self.weights, self.free)
        return self.with_weights(fit.weights) if fit.error <= NOISE_FLOOR else None

    def removals(self) -> list[np.ndarray]:
        """Lists masks of weights to try pruning, from the coarsest to the finest.

        Whole registers come first, then whole terms, and then a term's weight for a single symbol.
        """
        rows, columns, features = np.indices(self.terms.shape)
        least_read = np.argsort(np.abs(self.readout[:-1]).sum(axis=1))
        masks = [(rows == register) | (columns == register) for register in least_read]
        if self.sample.are_symbols:
            masks += [(rows == i) & (columns == j) for i, j in np.argwhere(self.alive.any(axis=2))]
        entries = np.argwhere(self.alive & (self.sample.are_symbols | (features == features.max())))
        for i, j, feature in sorted(entries, key=lambda entry: self.terms[*entry]):
            its_features = (features == feature) | (not self.sample.are_symbols)
            masks.append((rows == i) & (columns == j) & its_features)
        return masks

    def without(self, removal: np.ndarray) -> Self:
        alive, readout = self.alive & ~removal, self.readout.copy()
        readout[:-1][~alive.any(axis=(1, 2))] = 0
        return dataclasses.replace(self, alive=alive, readout=readout)

    def with_constant_for(self, register: int) -> Self:
        """Removes a register, and makes the terms that read it use its mean value instead."""
        k, terms, alive = len(self.terms), self.terms.copy(), self.alive.copy()
        values, _ = self._outputs(np.eye(k + 1)[:, [register]])
        mean = np.nan_to_num(values).mean()
        for row in np.flatnonzero(self.alive[:, register].any(axis=-1)):
            spare = k + alive[row, k : k + FRESH_TERMS].sum(axis=-1).argmin()
            its = self.alive[row, register]
            terms[row, spare, its] = (
                terms[row, register] + mean * constant_weights(self.sample.features)
            )[its]
            alive[row, spare] |= its
        rows, columns, _ = np.indices(terms.shape)
        moved = dataclasses.replace(self, terms=terms, alive=alive)
        return moved.without((rows == register) | (columns == register))

    def with_a_start(self) -> Iterator[Self]:
        """Yields variants of the recurrence that need no special rule for the first item.

        There is one variant for each symbol. It guesses a start state from the registers' values
        after a list that holds only that symbol. It then replaces the weights for the first item by
        the result of one ordinary step from that start state. If the items are numbers, nothing is
        yielded.
        """
        k, terms = len(self.terms), np.where(self.alive, self.terms, -np.inf)
        first, own = terms[:, -FRESH_TERMS:].max(axis=1), terms[range(k), range(k)]
        for symbol in range(terms.shape[-1]) if self.sample.are_symbols else ():
            start = first[:, symbol] - np.nan_to_num(own[:, symbol], neginf=0)
            sums = terms[:, :-FRESH_TERMS] + np.r_[start, np.zeros(FRESH_TERMS)][:, None]
            tied = np.concatenate([terms[:, :-1], np.full_like(terms[:, -1:], -np.inf)], axis=1)
            tied[:, -FRESH_TERMS] = sums.max(axis=1)
            yield dataclasses.replace(
                self, terms=np.nan_to_num(tied, neginf=0), alive=np.isfinite(tied)
            )

    def without_idle_terms(self) -> Self:
        """Prunes the terms that affect no output on the examples."""
        _, derivatives = self._outputs(np.abs(self.readout))
        is_used = np.zeros(self.alive.shape, bool)
        is_used[self.alive] = np.abs(derivatives).sum(axis=(0, 1, 2))[: self.alive.sum()] > 0
        return self.without(~(is_used if self.sample.are_symbols else is_used[..., -1:]))

    def in_simple_basis(self) -> Self:
        """Snaps the weights to simple ones that give exactly the same logits.

        A class label only says that one logit must exceed the others, which does not determine the
        weights. So this treats the current logits as the targets of a regression, and snaps the
        weights against those targets.
        """
        logits, _ = self._outputs(self.readout)
        prefixes = self.sample.prefixes._replace(targets=logits)
        sample = dataclasses.replace(self.sample, prefixes=prefixes, are_classes=False)
        regression = dataclasses.replace(self, sample=sample)
        weights = snapped(regression.linearized, self.weights, self.free, self.adding_up)
        return self if weights is None else self.with_weights(weights)

    def in_simple_units(self) -> Self:
        """Rescales the registers so that the largest readout weight has magnitude 1.

        If the targets are classes, the logits can be rescaled too, since that does not change the
        predicted class. Their scale is chosen so that the largest coefficient of an item has
        magnitude 1. If the items are symbols, it is instead chosen so that the largest amount by
        which a step increments or decrements a register is 1.
        """
        largest = np.abs(self.readout[:-1]).max() or 1
        terms, readout = self.terms * largest, self.readout / largest
        readout[-1] = self.readout[-1]
        if self.sample.are_classes:
            k, live = len(terms), np.abs(terms) * self.alive
            unit = live[range(k), range(k)] if self.sample.are_symbols else live[..., :-1]
            terms, readout[-1] = (part / (unit.max() or 1) for part in (terms, readout[-1]))
        return dataclasses.replace(self, terms=terms, readout=readout)

    def linearized(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved, (_, targets, scored) = self.with_weights(weights), self.sample.prefixes
        outputs, derivatives = (array[scored] for array in moved._outputs(moved.readout))
        targets, rows = targets[scored], np.arange(scored.sum())
        if not self.sample.are_classes:
            targets = targets.ravel().astype(float)
            sizes = np.full_like(targets, root_mean_square(targets) or 1)
            sizes = 1 + np.abs(targets) if self.sample.multiplies else sizes
            slopes = derivatives.reshape(len(targets), -1) / sizes[:, None]
            return (outputs.ravel() - targets) / sizes, slopes
        is_right = np.arange(outputs.shape[1]) == targets[:, None]
        second = np.where(is_right, -np.inf, outputs).argmax(axis=1)
        shortfall = self.sample.margin + outputs[rows, second] - outputs[rows, targets]
        is_short = shortfall > NOISE_FLOOR / 10
        slopes = derivatives[rows, second] - derivatives[rows, targets]
        return shortfall * is_short, slopes * is_short[:, None]

    def _outputs(self, readout: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the outputs [count, n, outputs], and their Jacobian with respect to the weights.

        An output that reads a register at -inf is NaN.
        """
        states, slopes = self._states()
        states = np.concatenate([states, np.ones_like(states[..., :1])], axis=-1)
        is_finite = states > -np.inf
        states = np.where(is_finite, states, 0)
        outputs = np.where(~is_finite @ (readout != 0), np.nan, states @ readout)
        # Zero the gradient for registers that are sometimes -inf, so that the readout never starts
        # to use them.
        readable = states * is_finite.all(axis=(0, 1))
        of_readout = np.einsum("bnk,op->bnokp", readable, np.eye(readout.shape[1]))
        derivatives = readout[:-1].T @ slopes, of_readout.reshape(*outputs.shape, -1)
        return outputs, np.concatenate(derivatives, axis=-1)

    def _states(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the registers [count, n, k], and their Jacobian.

        The Jacobian is taken with respect to the weights of the terms that are not yet pruned.
        """
        features, multiplies = self.sample.features, self.sample.multiplies
        (count, n, _), k, size = features.shape, len(self.terms), self.alive.sum()
        weights = np.einsum("bnf,ijf->nbij", features, self.terms, optimize=True)
        is_dead = np.einsum("bnf,ijf->nbij", np.abs(features), ~self.alive, optimize=True) > 0
        is_dead[0, ..., :-FRESH_TERMS] = is_dead[1:, ..., -FRESH_TERMS:] = True
        # Pruned terms all map to one extra column of the Jacobian, which is discarded.
        places = np.where(self.alive, self.alive.cumsum().reshape(self.alive.shape) - 1, size)

        lists, rows = np.arange(count)[:, None], np.arange(k)
        sources = np.full((count, self.terms.shape[1]), float(multiplies))
        is_finite, slopes = np.ones(sources.shape, bool), np.zeros((*sources.shape, size + 1))
        states, all_slopes = np.empty((count, n, k)), np.empty((count, n, k, size))
        for at in range(n):
            terms = (np.multiply if multiplies else np.add)(weights[at], sources[:, None])
            terms[is_dead[at] | ~is_finite[:, None]] = -np.inf
            winners, states[:, at] = terms.argmax(axis=-1), terms.max(axis=-1)
            carried, direct = slopes[lists, winners], features[:, at, None]
            if multiplies:
                carried *= weights[at][lists, rows, winners, None]
                direct = direct * sources[lists, winners, None]
            carried[lists[..., None], rows[:, None], places[rows, winners]] += direct
            is_finite[:, :k] = states[:, at] > -np.inf
            sources[:, :k] = np.where(is_finite[:, :k], states[:, at], 0)
            slopes[:, :k], all_slopes[:, at] = carried, carried[..., :-1]
        return states, all_slopes
