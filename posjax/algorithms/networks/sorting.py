"""Proves that a comparator network sorts.

By the 0-1 principle, a comparator network sorts every list if it sorts every list of 0s and 1s.
Each comparator puts the smaller value first, so comparisons within a sorted half of a block leave
that half unchanged. It is therefore enough to show that each level merges two sorted halves.

A node past the end of the list acts like a node that holds a 1, the largest value. So a proof for a
length that is a power of two covers all shorter lengths too.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import z3

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.verdicts import Finding
from posjax.algorithms.symbolic.expressions import Extreme
from posjax.algorithms.wiring import communicate, steps_of
from posjax.layers.looped.wiring import MIRROR, SAME

_COMPARATOR = Extreme("min", STATE, PARTNER), Extreme("max", STATE, PARTNER)

_Bits = Callable[[z3.ArithRef], z3.BoolRef]  # Gives the bit at each index of one half of a block.


def only_compares(algorithm: PartnerAlgorithm) -> bool:
    """Returns whether the algorithm is a comparator network.

    In such a network, the nodes form pairs at each step, and each pair sorts its two values.
    """
    is_paired = set(algorithm.wiring) <= {SAME, MIRROR}
    return is_paired and (algorithm.start, algorithm.steps) == (X, _COMPARATOR)


def by_bitonic_induction(solver: Solver, algorithm: PartnerAlgorithm) -> Iterator[Finding]:
    """Proves sorting for every length, from two lemmas that Z3 checks for halves of any size.

    A list of bits is bitonic if it changes value at most twice. Say that a step *splits* a block if
    it leaves both halves bitonic, with no bit of the lower half greater than any bit of the upper
    half. The first lemma says that the outer loop's step splits a block whose halves are sorted.
    The second says that the inner loop's step splits a bitonic block.

    By induction on the block size, the inner loop then sorts any bitonic block. So each level
    merges two sorted halves.
    """
    size, a, b = z3.Ints("size a b", solver.context)
    flipped = z3.Bool("flipped", solver.context)

    def bitonic(place: z3.ArithRef) -> z3.BoolRef:
        return z3.Xor(z3.And(a <= place, place < b), flipped)

    halves: list[tuple[_Bits, _Bits]] = [
        (lambda place: place >= a, lambda place: place >= b),
        (bitonic, lambda place: bitonic(size + place)),
    ]
    if len(algorithm.wiring) == len(halves):
        lemmas = [
            _splits(*pair, wiring, size)
            for pair, wiring in zip(halves, algorithm.wiring, strict=True)
        ]
        if solver.find_counterexample(lemmas) is None:
            method = (
                "by induction on lists of 0s and 1s, as each step splits a bitonic block in two"
            )
            yield Finding(method, math.inf)


def _splits(lower: _Bits, upper: _Bits, wiring: tuple[int, int], size: z3.ArithRef) -> z3.BoolRef:
    def partner(place: z3.ArithRef) -> z3.ArithRef:
        return size - 1 - place if wiring == MIRROR else place

    places = z3.Ints("i j k l", size.ctx)
    smaller = [z3.And(lower(place), upper(partner(place))) for place in places]
    larger = [z3.Or(upper(place), lower(partner(place))) for place in places]
    ascend = z3.And(*(i < j for i, j in itertools.pairwise(places)))
    change_thrice = (z3.And(*map(z3.Xor, bits, bits[1:])) for bits in (smaller, larger))
    claim = z3.And(z3.Implies(smaller[0], larger[1]), z3.Not(z3.And(ascend, z3.Or(*change_thrice))))
    return z3.Implies(z3.And(*(z3.And(place >= 0, place < size) for place in places)), claim)


def level_by_level(solver: Solver, algorithm: PartnerAlgorithm) -> Iterator[Finding]:
    method = "by the 0-1 principle, as each level's comparisons merge two sorted halves"
    compare, n = functools.partial(algorithm.next, domain=solver.bits), 1
    while n < solver.budget.longest:
        earlier, n = len(steps_of(algorithm.wiring, n)), 2 * n
        # `z3.BoolVector` ignores the Z3 context that it is given, so make the bits one by one.
        bits = np.array([z3.Bool(f"x{at}", solver.context) for at in range(n)], object)
        level = steps_of(algorithm.wiring, n)[earlier:]
        merged = communicate(algorithm.wiring, bits, compare, level)
        given = z3.And(*map(_ascends, np.split(bits, 2)))
        if (model := solver.find_counterexample([z3.Implies(given, _ascends(merged))])) is not None:
            failing = [z3.is_true(model.eval(bit, model_completion=True)) for bit in bits]
            yield Finding(method, failing=np.array(failing, float))
            return
        yield Finding(method, n)


def _ascends(bits: np.ndarray) -> z3.BoolRef:
    return z3.And(*map(z3.Implies, bits[:-1], bits[1:]), bits[0].ctx)
