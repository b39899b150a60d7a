"""Counterexample-guided learning.

A stage of the search proposes networks. Each network is tested, and the inputs that it gets wrong
are handed back to the stage, which can then propose a better network.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from posjax.algorithms.family import Candidate, Evidence, Stage
from posjax.algorithms.judging.judge import Judgement
from posjax.algorithms.judging.refuting import Refuter
from posjax.algorithms.registry import model_for
from posjax.storage.state import Weights
from posjax.tasks.examples import Examples
from posjax.trees import checksum
from posjax.types import Params

_MOST_ROUNDS = 6  # The most rounds of counterexamples for one stage.

_logger = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """A network that a stage proposed, together with the result of testing it.

    `weights` are in the format in which a run stores them, and `counterexamples` are inputs that
    the network gets wrong.
    """

    weights: Weights
    judgement: Judgement
    counterexamples: tuple[Examples, ...] = ()


class Learner:
    """The search for one seed. It accumulates counterexamples from stage to stage."""

    def __init__(self, evidence: Evidence) -> None:
        self.seed, self._evidence = evidence.seed, evidence
        self._judge, self._refuter = evidence.judge, Refuter(evidence)

    def attempts(self, stage: Stage, restarts: Sequence[Params]) -> Iterator[Attempt]:
        """Yields the stage's networks, each with its judgement, over several rounds.

        Each round's counterexamples are fed back to the stage. This stops when a network is exact,
        or when the counterexamples lead to no new network.

        A network can be exact on the item values that the task samples, yet have counterexamples
        outside that range. The stage then gets one more round, in which it may find a network that
        is also correct outside the range.
        """
        # Forget the counterexamples at a stage that uses gradient descent. A run can resume in such
        # a stage, and checkpoints do not store counterexamples. If they were kept, a resumed run
        # would differ from an uninterrupted one.
        if stage.descent and self._evidence.counterexamples:
            self._evidence = dataclasses.replace(self._evidence, counterexamples=())
        seen, had_an_exact_one = set(), False
        for _ in range(_MOST_ROUNDS):
            found: tuple[Examples, ...] = ()
            is_exact = False
            for candidate in stage.candidates(self._evidence, restarts):
                if (identity := (str(candidate.sizes), checksum(candidate.params))) in seen:
                    continue
                seen.add(identity)
                attempt = self.examined(candidate, stage.uses_counterexamples)
                _logger.info("seed %d: %s %s", self.seed, stage.description, _outcome(attempt))
                yield attempt
                found += attempt.counterexamples
                if is_exact := attempt.judgement.exact:
                    break
            if had_an_exact_one or not (found and stage.uses_counterexamples):
                return
            had_an_exact_one = is_exact
            known = self._evidence.counterexamples + found
            self._evidence = dataclasses.replace(self._evidence, counterexamples=known)

    def examined(self, candidate: Candidate, wants_near_misses: bool = False) -> Attempt:
        """Judges a network on the validation sets and, if it passes, tries to refute it.

        If `wants_near_misses` is set and the network fails validation on only a few inputs, the
        shortest of those inputs are returned as counterexamples (see `Judge.near_misses`).
        """
        architecture, evidence = candidate.architecture, self._evidence
        model = model_for(architecture, evidence.task.spec)
        judgement = self._judge(model, candidate.params)
        if not judgement.exact:
            misses = self._judge.near_misses(model, candidate.params) if wants_near_misses else ()
            return Attempt(Weights.of(candidate.params, architecture), judgement, misses)
        refutation, counterexamples, limits = self._refuter(candidate, evidence.counterexamples)
        if limits:
            architecture |= {"limits": limits.as_json()}
        judgement = Judgement(judgement.error, refutation is None, refutation)
        return Attempt(Weights.of(candidate.params, architecture), judgement, counterexamples)


def _outcome(attempt: Attempt) -> str:
    error, exact, refutation = attempt.judgement
    if exact:
        return "is exact within the sampler's range" if attempt.counterexamples else "is exact"
    return refutation or f"has an error of {error:.1e}"
