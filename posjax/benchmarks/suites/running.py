"""Learns, extracts and proves each task of the suites.

Each outcome is stored in a folder, so an interrupted command can resume.
"""

import contextlib
import csv
import functools
import io
import json
import statistics
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

import numpy as np

from posjax import theory
from posjax.algorithms.judging.judge import wrong_examples
from posjax.benchmarks.suites import autolifter, loops, mips
from posjax.benchmarks.suites.modules import BOTH_FORMS, ONE_FORM, check_modules
from posjax.benchmarks.suites.problems import SuiteTask
from posjax.errors import InputError, named
from posjax.predictor import Predictor
from posjax.storage.store import Store
from posjax.tasks.examples import Examples
from posjax.tasks.functions import FunctionTask
from posjax.training.fit import fit

SUITES = {"MIPS": mips, "AutoLifter": autolifter, "Loops": loops}
TABLE = "suites.csv"
_CHECKED_LISTS = 64


class Outcome(NamedTuple):
    """One task's result.

    Attributes:
        family: the kind of network that did best in the search.
        learned: whether the model is exact on the run's tests. If the task has a `checked_length`,
            it must also be right on fresh lists of that length.
        read_back: whether an algorithm was extracted from the weights.
        proved: whether that algorithm was proved correct for every length.
        module: the verdict of `check_modules` on a proved algorithm's JAX code, or "" if that code
            has not been checked.
    """

    suite: str
    task: str
    family: str
    learned: bool
    read_back: bool
    proved: bool
    seconds: float  # The time taken to train, extract the algorithm and attempt its proof.
    module: str = ""


def run_suites(folder: Store, seed: int, only: Collection[str] = ()) -> Iterator[Outcome]:
    """Runs each task that has no stored outcome yet, and yields every task's outcome.

    If `only` is not empty, it names the suites or tasks to include.
    """
    problems = _all_problems()
    if strays := set(only).difference(*problems):
        raise InputError(
            f"{named('only')}: {min(strays)} is neither {', '.join(SUITES)} nor a task of theirs"
        )
    for (suite, task), problem in problems.items():
        if only and {suite, task}.isdisjoint(only):
            continue
        if (outcome := _stored(folder, seed, suite, task)) is None:
            stem = _stem(seed, suite, task)
            facts, texts = _attempt(problem, str(folder.path / stem), seed)
            outcome = Outcome(suite, task, *facts)
            for suffix, text in texts.items():
                folder.write(f"{stem}.{suffix}", text.encode())
            _store(folder, seed, outcome)
        yield outcome


def check_proved_modules(folder: Store, seed: int) -> str:
    """Checks the generated JAX module of each proved algorithm, unless it was checked before.

    It returns a one-line summary of the verdicts, including the earlier ones.
    """
    problems = _all_problems()
    proved = [o for key in problems if (o := _stored(folder, seed, *key)) and o.proved]
    names = {o: f"{_stem(seed, o.suite, o.task)}.py" for o in proved if not o.module}
    if unchecked := [outcome for outcome, name in names.items() if folder.has(name)]:
        sources = [folder.read(names[outcome]).decode() for outcome in unchecked]
        tasks = [cast(FunctionTask, problems[o.suite, o.task].task) for o in unchecked]
        for outcome, verdict in zip(unchecked, check_modules(sources, tasks), strict=True):
            proved[proved.index(outcome)] = checked = outcome._replace(module=verdict)
            _store(folder, seed, checked)
    verdicts = [outcome.module for outcome in proved]
    return (
        f"Of {len(proved)} proved algorithms, the module runs without posjax in both forms for "
        f"{verdicts.count(BOTH_FORMS)}, and in its only form for {verdicts.count(ONE_FORM)}."
    )


def write_table(folder: Store, seed: int) -> list[str]:
    """Writes this seed's stored outcomes as one table, and returns a summary line per suite."""
    keys = _all_problems()
    outcomes = [outcome for key in keys if (outcome := _stored(folder, seed, *key))]
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows([Outcome._fields, *outcomes])
    folder.write(f"seed_{seed}/{TABLE}", table.getvalue().encode())
    lines = []
    for name, suite in SUITES.items():
        if done := [outcome for outcome in outcomes if outcome.suite == name]:
            median = statistics.median(outcome.seconds for outcome in done)
            if keys[name, done[0].task].checked_length:
                score = (
                    f"{sum(o.learned for o in done)} of {len(done)} exact and right on long lists"
                )
            else:
                score = f"{sum(o.proved for o in done)} of {len(done)} proved for every length"
            lines.append(
                f"{name}: {score}, in a median of "
                f"{median:.0f} s. Of all {sum(key[0] == name for key in keys)}, {suite.PUBLISHED}."
            )
    return lines


def _attempt(
    problem: SuiteTask, workdir: str, seed: int
) -> tuple[tuple[str, bool, bool, bool, float], dict[str, str]]:
    """Trains a model on one task, extracts its algorithm, and tries to prove it.

    It returns the fields of `Outcome` from `family` to `seconds`, and the texts to store, keyed by
    file extension.
    """
    started = time.monotonic()
    predictor = fit(problem.task, model="looped", seed=seed, workdir=workdir, progress=False)
    assert predictor.results is not None
    # For a resumed run, `wall_seconds` also includes the time before this call.
    training = max(time.monotonic() - started, predictor.results["wall_seconds"])
    started, verdict = time.monotonic(), None
    try:
        algorithm = theory.extract(predictor)
    except InputError as refusal:
        texts = {"txt": f"{refusal}\n"}
    else:
        verdict = theory.prove(algorithm, problem.task, between=problem.between)
        texts = {"txt": f"{algorithm}\n\n{verdict}\n", "py": algorithm.source()}
    seconds = round(training + time.monotonic() - started, 1)
    proved = verdict is not None and verdict.every_length
    learned = predictor.results["exact"] and _is_right_on_fresh_lists(predictor, problem, seed)
    family = predictor.results["families"][str(seed)]
    return (family, learned, verdict is not None, proved, seconds), texts


def _is_right_on_fresh_lists(predictor: Predictor, problem: SuiteTask, seed: int) -> bool:
    task, n = problem.task, problem.checked_length
    if n is None:
        return True
    assert isinstance(task, FunctionTask)
    lists = task.draw(np.random.default_rng([seed, n]), _CHECKED_LISTS, n)
    try:
        outputs = np.asarray(predictor(lists), float)
    except InputError:
        return False
    return not wrong_examples(outputs, Examples(lists, task.targets(lists)), task.spec).any()


def _store(folder: Store, seed: int, outcome: Outcome) -> None:
    name = f"{_stem(seed, outcome.suite, outcome.task)}.json"
    folder.write(name, json.dumps(outcome._asdict()).encode())


def _stored(folder: Store, seed: int, suite: str, task: str) -> Outcome | None:
    """Returns a stored outcome, or None if it is missing or unreadable and must be recomputed."""
    name = f"{_stem(seed, suite, task)}.json"
    with contextlib.suppress(ValueError, TypeError):
        return Outcome(**json.loads(folder.read(name))) if folder.has(name) else None
    return None


def _stem(seed: int, suite: str, task: str) -> str:
    return f"seed_{seed}/{suite}/{task}"


@functools.cache
def _all_problems() -> dict[tuple[str, str], SuiteTask]:
    return {
        (name, task): each
        for name, suite in SUITES.items()
        for task, each in suite.problems().items()
    }
