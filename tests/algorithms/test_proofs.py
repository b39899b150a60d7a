"""The prover gives a proof, a counterexample or no verdict, and each only when it should."""

import dataclasses
import functools
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import z3
from built_by_hand import MAX, MIN, RIGHT, SUM, arithmetic, automaton

import posjax
from posjax import Task
from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.proving import lists as methods
from posjax.algorithms.proving.specifications import BUILT_IN
from posjax.algorithms.proving.verdicts import Finding
from posjax.algorithms.symbolic import purity
from posjax.algorithms.symbolic.expressions import Extreme, linear
from posjax.algorithms.wiring import LAST, MIRROR, PLACES, SAME
from posjax.protocols.domains import FLOATS
from posjax.tasks.registry import TASKS
from posjax.theory import Fold, maximum, minimum, prove

UNHURRIED = {"seconds": 600, "longest": 16}


def assert_refuted(algorithm, task):
    verdict = prove(algorithm, task, **UNHURRIED)
    task = TASKS.get(task, task)
    x, function = verdict.counterexample, task if isinstance(task, Fold) else task.function
    assert (bool(verdict), verdict.proved, verdict.every_length) == (False, False, False)
    assert str(verdict).startswith("Refuted")
    try:
        assert np.any(algorithm(x) != algorithm.answer(function(x[None])[0]))
    except ValueError:
        assert "cannot run" in verdict.text
    return x


def strings(symbols, n):
    return np.array(list(itertools.product(range(symbols), repeat=n)))


@pytest.mark.parametrize("task", RIGHT)
def test_the_right_algorithm_is_proved(task):
    verdict = prove(RIGHT[task], task, **UNHURRIED)
    assert verdict.proved
    assert verdict.counterexample is None
    assert (verdict.every_length, verdict.longest) == (True, np.inf)
    assert verdict.text.startswith("Proved for every length:")
    assert "not of the float network" in verdict.text


@pytest.mark.parametrize("algorithm", RIGHT)
def test_the_right_algorithm_is_refuted_on_every_other_task(algorithm):
    for task in {*RIGHT, "cummedian"} - {algorithm}:
        assert_refuted(RIGHT[algorithm], task)


def with_one_coefficient_changed(expression):
    if isinstance(expression, Extreme):
        for name in ("first", "second"):
            for changed in with_one_coefficient_changed(getattr(expression, name)):
                yield dataclasses.replace(expression, **{name: changed})
        return
    terms = [(1, expression)] if isinstance(expression, str) else expression.terms
    yield linear(*terms, constant=Fraction(1, 1000))
    for _, variable in terms:
        yield linear(*terms, (Fraction(1, 1000), variable))


@pytest.mark.parametrize("task", ["cummin", "cumsum", "sort"])
def test_any_changed_coefficient_is_refuted(task):
    right = RIGHT[task]
    parts = [right.start, *right.steps]
    for index, part in enumerate(parts):
        for changed in with_one_coefficient_changed(part):
            start, *steps = [*parts[:index], changed, *parts[index + 1 :]]
            assert_refuted(arithmetic(right.wiring, *steps, start), task)


def test_only_one_wiring_sorts():
    for wiring in set(itertools.product(PLACES, repeat=2)) - {(MIRROR, SAME)} | {(MIRROR,)}:
        assert_refuted(arithmetic(wiring, MIN, MAX), "sort")


@pytest.mark.parametrize("over", ["prefix", "suffix", "all"])
@pytest.mark.parametrize("per_example", [False, True])
def test_a_scan_is_proved_just_if_it_is_right(over, per_example):
    """Compares the verdict with running the scan, for every wiring and every choice of halves."""
    fold, proved = Fold(lambda total, x: total + x, over=over), 0
    lists = [3.0 ** np.arange(n) for n in range(1, 10)]
    for place, *steps in itertools.product(PLACES, (STATE, SUM), (STATE, SUM)):
        algorithm = arithmetic([place], *steps, per_example=per_example)
        if all(np.array_equal(algorithm(x), algorithm.answer(fold(x))) for x in lists):
            verdict, proved = prove(algorithm, fold, **UNHURRIED), proved + 1
            assert verdict.every_length or (over, per_example) == ("suffix", True)
        else:
            assert_refuted(algorithm, fold)
    assert proved


def test_a_merge_that_agrees_with_the_step_but_is_not_associative_is_refuted():
    half = Fraction(1, 2)
    algorithm = arithmetic([LAST], STATE, linear((half, STATE), (half, PARTNER)))
    assert len(assert_refuted(algorithm, Fold(lambda mean, x: (mean + x) / 2))) == 4


def test_a_fold_means_the_fractions_that_were_written():
    fold = Fold(
        lambda state, x: (state[0] + x, state[1] + 0.1),
        start=lambda x: (x, 0.1),
        output=lambda state: state[0] / 3 + state[1],
    )
    start = linear((Fraction(1, 3), X), constant=Fraction(1, 10))
    assert prove(arithmetic([LAST], STATE, SUM, start), fold).every_length


@pytest.mark.parametrize("c", [2.54, 0.07, 1 / 3, 1e-30, 123456.789, Fraction(1, 10**9 + 7)])
def test_a_constant_cancels_exactly(c):
    assert prove(RIGHT["cummin"], Fold(lambda s, x: minimum(s, x / c * c))).every_length


def test_constants_add_exactly():
    fold = Fold(lambda s, x: minimum(s, x + (0 * x + 0.1 + 0.2) - 0.3))
    assert prove(RIGHT["cummin"], fold).every_length


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x: minimum(s + x, 1e30),
        lambda s, x: minimum(s + x, 2**53 + 1),
        lambda s, x: s + x + 1e-40 * maximum(x - 1000, 0),
        lambda s, x: s + x + maximum(x * 1e-200 * 1e-200 - 1, 0),
    ],
)
def test_a_failure_that_floats_would_hide_is_shown_in_fractions(step):
    assert_refuted(RIGHT["cumsum"], Fold(step))


def test_a_counterexample_is_of_floats_if_they_show_the_failure():
    assert assert_refuted(RIGHT["cumsum"], "cummin").dtype == np.float64


def test_a_wrapper_is_run_and_not_taken_for_what_it_wraps():
    fold, algorithm = Fold(maximum), arithmetic([LAST], STATE, MAX)
    for inner in (fold, posjax.scale_equivariant(fold)):
        of_magnitudes = functools.wraps(inner)(lambda x: fold(np.abs(x)))
        assert_refuted(algorithm, Task.from_function(of_magnitudes))
        rarely_other = functools.wraps(inner)(lambda x: fold(np.minimum(x, 1e6)))
        assert prove(algorithm, rarely_other).text.startswith("Undecided")

    capped = posjax.scale_equivariant(lambda x: fold(np.minimum(x, 1e6)))
    assert prove(algorithm, functools.wraps(fold)(capped)).text.startswith("Undecided")

    class Capped(Fold):
        def __call__(self, values):
            return super().__call__(np.minimum(values, 1e6))

    assert prove(algorithm, Capped(maximum)).text.startswith("Undecided")


def test_a_method_that_wrongly_claims_a_proof_is_caught_by_running_the_task(monkeypatch):
    monkeypatch.setattr(methods, "_findings", lambda *_: [Finding("by mistake", np.inf)])
    assert_refuted(RIGHT["cumsum"], "cummin")
    assert_refuted(RIGHT["parity"], dataclasses.replace(TASKS["parity"], function=np.ones_like))


def test_a_step_is_as_large_as_it_was_written():
    """Expanded as a tree, this step's expression would have 2^40 leaves."""
    fold = Fold(lambda s, x: s + functools.reduce(lambda v, _: abs(v) - 1, range(40), x))
    assert fold([0, 50]).tolist() == [0, 10]
    assert not prove(RIGHT["cumsum"], fold, seconds=0.2)


@pytest.fixture
def endless_question(monkeypatch):
    """Gives Z3 a pigeonhole problem that it cannot finish. The event is set when Z3 starts."""
    began, check = threading.Event(), z3.Solver.check

    def endless(solver):
        rows = [[z3.Bool(f"{i} in {j}", solver.ctx) for j in range(29)] for i in range(30)]
        solver.reset()
        solver.add(*map(z3.Or, rows), *(z3.AtMost(*hole, 1) for hole in zip(*rows, strict=True)))
        began.set()
        return check(solver)

    monkeypatch.setattr(z3.Solver, "check", endless)
    return began


def test_the_deadline_stops_the_solver(endless_question):
    assert prove(RIGHT["cummin"], "cummin", seconds=0.3).text.endswith("the time ran out.")


def test_ctrl_c_stops_the_solver_and_is_not_taken_for_a_time_out(endless_question):
    def press():
        endless_question.wait()
        threading.Event().wait(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell's background job starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            prove(RIGHT["sort"], "sort", seconds=600)
    finally:
        signal.signal(signal.SIGINT, before)


def test_proofs_in_several_threads_share_no_context_of_z3(monkeypatch):
    monkeypatch.setattr(z3.z3, "main_ctx", lambda: pytest.fail("the default context was used"))
    tasks = ["cumsum", "cummin", "sort", "cumsum"]
    with ThreadPoolExecutor(len(tasks)) as pool:
        verdicts = pool.map(lambda task: prove(RIGHT[task], task, **UNHURRIED), tasks)
    assert all(verdict.every_length for verdict in verdicts)


@pytest.mark.parametrize(
    "fold",
    [
        Fold(lambda s, x: s + x * x / x),
        Fold(lambda s, x: s + x + 0 / (x - 5000.5)),
        Fold(lambda s, x: (1 % (s - 5000.5), s + x)[1]),
        Fold(lambda s, x: s + x, output=lambda s: s + 0 // (s - 5000.5)),
        Fold(lambda s, x: s + x, start=lambda x: x + 0 / (x - 5000.5)),
    ],
)
def test_a_fold_that_can_divide_by_zero_is_refuted_where_it_does(fold):
    verdict = prove(RIGHT["cumsum"], fold, **UNHURRIED)
    assert not verdict.proved
    with pytest.raises(ValueError, match="divides by zero"):
        fold(verdict.counterexample)


def test_a_division_that_cannot_meet_zero_is_proved():
    guarded = Fold(lambda s, x: s + x * x / x if x else s)
    assert prove(RIGHT["cumsum"], guarded, **UNHURRIED).every_length
    in_range = Fold(lambda s, x: s + x + 0 / x)
    assert prove(RIGHT["cumsum"], in_range, between=(1, 2), **UNHURRIED).every_length
    by_count = Fold(
        lambda s, x: (s[0] + x, s[1] + 1), start=(0, 0), output=lambda s: s[0] + 0 / s[1]
    )
    assert prove(RIGHT["cumsum"], by_count, **UNHURRIED).every_length


def test_the_users_python_is_run_before_a_proof_is_claimed(monkeypatch):
    monkeypatch.setattr(purity, "inspected", lambda function: function)
    fold = Fold(lambda s, x: 0 if (s >= 5000) is True else s + x)
    with pytest.raises(ValueError, match="does not do what was recorded"):
        prove(RIGHT["cumsum"], fold, **UNHURRIED)


def test_a_fold_is_not_proved_once_a_variable_that_it_reads_has_changed():
    limit = None
    fold = Fold(lambda s, x: s + x if limit is None else min(s + x, limit))
    limit = 1e30
    with pytest.raises(ValueError, match="has changed since it was recorded"):
        prove(RIGHT["cumsum"], fold, **UNHURRIED)


def test_a_fold_is_a_task_too():
    fold, algorithm = Fold(maximum), arithmetic([LAST], STATE, MAX)
    for task in (Task.from_function(fold), Task.from_function(posjax.scale_equivariant(fold))):
        assert prove(algorithm, task).every_length


def test_without_an_induction_the_proof_is_of_some_lengths():
    verdict = prove(arithmetic([LAST, LAST], STATE, MIN), "cummin", seconds=600, longest=6)
    assert (verdict.proved, verdict.every_length, verdict.longest) == (True, False, 6)


@pytest.mark.parametrize("function", BUILT_IN)
def test_a_built_in_meaning_is_the_tasks(function):
    meaning, x = BUILT_IN[function], np.random.default_rng(0).normal(size=(50, 9))
    np.testing.assert_allclose(getattr(meaning, "outputs", meaning)(x, FLOATS), function(x))


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("task", ["parity", "even_pairs", "cycle_navigation"])
def test_a_changed_entry_is_refuted_if_any_string_shows_it(task, per_example):
    right = automaton(task, per_example)
    inputs = [strings(right.num_symbols, n) for n in range(1, 7)]
    expected, refuted = [right.answer(TASKS[task].function(x)) for x in inputs], 0
    assert prove(right, task).every_length
    for name in ("transitions", "answers"):
        for entry in np.ndindex(getattr(right, name).shape):
            table = getattr(right, name).copy()
            table[entry] = (table[entry] + 1) % len(table)
            changed = dataclasses.replace(right, **{name: table})
            if all(map(np.array_equal, map(changed, inputs), expected)):
                assert prove(changed, task).every_length
            else:
                refuted += len(assert_refuted(changed, task)) > 0
    assert refuted >= right.transitions.size


def test_a_fault_that_only_a_long_string_shows_is_found():
    counter = np.minimum(np.arange(1, 302), 300)[:, None]
    task = Task.from_automaton(counter, outputs=np.arange(301) % 2)
    alternating = dataclasses.replace(RIGHT["parity"], transitions=np.array([[1], [0]]))
    assert len(assert_refuted(alternating, task)) == 301


def test_only_the_strings_that_an_automaton_allows_count():
    last_symbol = dataclasses.replace(RIGHT["parity"], transitions=np.array([[0, 1], [0, 1]]))
    assert prove(last_symbol, Task.from_automaton([[-1, 1], [0, -1]])).every_length
    assert_refuted(last_symbol, Task.from_automaton([[-1, 1], [0, 0]]))


def test_a_symbol_that_the_algorithm_lacks_refutes_it():
    verdict = prove(RIGHT["parity"], Task.from_automaton([[0, 1, 0], [1, 0, 1]]), longest=4)
    assert verdict.counterexample.tolist() == [2]
    assert "cannot run" in verdict.text


def test_an_algorithm_on_numbers_is_run_on_every_short_string():
    seen_a_one = Task.from_automaton([[0, 1], [1, 1]])
    verdict = prove(arithmetic([LAST, LAST], STATE, MAX), seen_a_one, seconds=600, longest=8)
    assert (verdict.proved, verdict.every_length, verdict.longest) == (True, False, 8)


@pytest.mark.parametrize("task", ["cummin", "sort", "maxsubarray", "even_pairs"])
def test_running_out_of_time_is_neither(task):
    verdict = prove(RIGHT[task], task, seconds=1e-9)
    assert (verdict.proved, verdict.every_length, verdict.counterexample) == (False, False, None)
    assert verdict.text.startswith("Undecided")
    assert verdict.text.endswith("the time ran out.")


@pytest.mark.parametrize("task", [np.cumsum, Task.from_function(np.cumsum), "khop"])
def test_a_task_that_cannot_be_read_is_neither(task):
    verdict = prove(RIGHT["cumsum"], task)
    assert (verdict.proved, verdict.counterexample) == (False, None)
    assert "no proof method applies" in verdict.text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: prove(np.sort, "sort"), "must be from extract"),
        (lambda: prove(RIGHT["sort"], "srot"), "nearest: sort"),
        (lambda: prove(RIGHT["sort"], 3), "must be a name, a Task or a Fold"),
        (lambda: prove(RIGHT["sort"], "sort", seconds=np.nan), "seconds=nan"),
        (lambda: prove(RIGHT["sort"], "sort", longest=0), "longest=0"),
        (lambda: prove(RIGHT["sort"], "sort", between=(1, 1)), "the lower first"),
        (lambda: prove(RIGHT["parity"], "parity", between=(0, 1)), "reads symbols"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
