"""Tests `posjax suites`, and that its folds match the tasks' published definitions."""

import itertools
import math
import re
import statistics

import numpy as np
import pytest

from posjax.algorithms.recurrences.algorithm import Recurrence
from posjax.benchmarks.suites import autolifter, loops, mips, running
from posjax.benchmarks.suites.modules import check_modules
from posjax.cli.main import main

NEGATED, ABSENT = [-1, 0], [0, -np.inf]
CUMMIN = Recurrence(
    *(False, "prefix", False, "max_plus", "number"),
    first=np.array([[NEGATED, ABSENT]]),
    step=np.array([[[0, 0], NEGATED, ABSENT]]),
    readout=np.array([[-1.0], [0]]),
)
PROBLEMS = mips.problems() | autolifter.problems()


def text(x):
    return "".join(map(str, x))


def segments(x):
    return [x[i:j] for i, j in itertools.combinations(range(len(x) + 1), 2)]


def longest(pattern):
    return lambda x: max((len(s) for s in segments(text(x)) if re.fullmatch(pattern, s)), default=0)


def count(pattern):
    return lambda x: len(re.findall(pattern, text(x)))


def prefix_sums(x):
    return list(itertools.accumulate(x, initial=0))


def mts(x):
    return max(prefix_sums(x[::-1]))


def signed(function, top=5):
    return lambda x: function([symbol - top for symbol in x])


def rises(x):
    return all(a < b for a, b in itertools.pairwise(x))


def added(base):
    def digit(x):
        total = sum((pair // base + pair % base) * base**at for at, pair in enumerate(x))
        return total // base ** (len(x) - 1) % base

    return digit


def lagged(x, lag):
    return x[-1 - lag] if lag < len(x) else 0


def newton(force):
    def position(x):
        v = p = 0
        for item in x:
            v = v + force(item, v, p)
            p = p + v
        return p

    return position


# Each gives the target of a whole list, by brute force.
DEFINITIONS = {
    "sum": sum,
    "min": min,
    "max": max,
    "length": len,
    "2nd-min": lambda x: sorted([*x, 5])[1],
    "3rd-min": lambda x: sorted([*x, 5, 5])[2],
    "mps": lambda x: max(prefix_sums(x)),
    "mts": mts,
    "mss": lambda x: max(0, *map(sum, segments(x))),
    "is_sorted": rises,
    "balanced": lambda x: min(prefix_sums([v - 1 for v in x])) >= 0,
    "line_sight": signed(lambda x: x[-1] >= max(0, *x)),
    "average": lambda x: sum(x) // len(x),
    "0s1s": lambda x: bool(re.fullmatch("1*0*", text(x))),
    "0after1": lambda x: "10" in text(x),
    "cnt_1s": count("1+"),
    "count10p": count("10"),
    "count10s2": count("10*2"),
    "count1s2s3s": count("01*2"),
    "dropwhile": lambda x: len(x) - len(text(x).lstrip("0")),
    **dict.fromkeys(["max_len_1s", "longest1s", "max_dist_between_zeros"], longest("1+")),
    "max_sum_between_ones": lambda x: max([0, *(sum(s) for s in segments(x) if 1 not in s)]),
    "largest_peak": signed(lambda x: max([0, *(sum(s) for s in segments(x) if min(s) > 0)])),
    "mps_p": signed(lambda x: max(np.argmax(prefix_sums(x)) - 1, 0)),
    "mts_p": signed(lambda x: max([-1, *(i for i, v in enumerate(x) if mts(x[:i]) + v < 0)])),
    "lis": lambda x: max(len(s) - 1 for s in segments(x) if rises(s)),
    "max_1s_p": lambda x: text(x).find("1" * longest("1+")(x)),
    "longest10s2": longest("10*2"),
    "longest00s": longest("(00)+"),
    "longest_odd10s": lambda x: max([0, *(k for k in (1, 3, 5) if count(f"(0+1){{{k}}}")(x))]),
    "atoi": lambda x: int(text(x)),
    "mpp": signed(lambda x: max(math.prod(x[: i + 1]) for i in range(len(x))), 3),
    "mtp": signed(lambda x: max(math.prod(x[i:]) for i in range(len(x))), 3),
    "msp": signed(lambda x: max(map(math.prod, segments(x))), 3),
    "Binary_Addition": added(2),
    **{f"Base_{base}_Addition": added(base) for base in range(3, 8)},
    "Bitwise_Xor": lambda x: x[-1] // 2 ^ x[-1] % 2,
    "Bitwise_Or": lambda x: x[-1] // 2 | x[-1] % 2,
    "Bitwise_And": lambda x: x[-1] // 2 & x[-1] % 2,
    "Bitwise_Not": lambda x: not x[-1],
    **{f"Parity_Last{k}": lambda x, k=k: sum(x[-k:]) % 2 for k in (2, 3, 4)},
    "Parity_All": lambda x: sum(x) % 2,
    "Parity_Zeros": lambda x: x.count(0) % 2,
    "Evens_Counter": count("[02468]"),
    "Sum_All": sum,
    **{f"Sum_Last{k}": lambda x, k=k: sum(x[-k:]) for k in range(2, 8)},
    "Current_Number": lambda x: x[-1],
    **{f"Prev{k}": lambda x, k=k: lagged(x, k) for k in range(1, 6)},
    "Previous_Equals_Current": lambda x: x[-1] == lagged(x, 1),
    "Diff_Last2": lambda x: x[-1] - lagged(x, 1),
    "Abs_Diff": lambda x: abs(x[-1] - lagged(x, 1)),
    "Abs_Current": lambda x: abs(x[-1]),
    "Diff_Abs_Values": lambda x: abs(x[-1]) - abs(lagged(x, 1)),
    "Min_Seen": min,
    "Max_Seen": max,
    **{f"Majority_0_{top}": lambda x: np.bincount(x).argmax() for top in (1, 2, 3)},
    "Evens_Detector": lambda x: x[-1] in range(0, 10, 2),
    "Perfect_Square_Detector": lambda x: x[-1] in (0, 1, 4, 9, 16),
    "Bit_Palindrome": lambda x: x == x[::-1],
    "Balanced_Parenthesis": lambda x: (
        2 * sum(x) == len(x) and min(prefix_sums([1 - 2 * v for v in x])) == 0
    ),
    "Parity_Bits_Mod2": lambda x: (len(x) - 1) % 2,
    "Alternating_Last3": lambda x: f"000{text(x)}".endswith(("010", "101")),
    "Alternating_Last4": lambda x: f"000{text(x)}".endswith(("0101", "1010")),
    "Bit_Shift_Right": lambda x: lagged(x, 1),
    "Bit_Dot_Prod_Mod2": lambda x: sum(v // 2 * (v % 2) for v in x) % 2,
    **{f"Div_{d}": lambda x, d=d: int(text(x), 2) // d % 2 for d in (3, 5, 7)},
    **{f"Add_Mod_{m}": lambda x, m=m: sum(x) % m for m in range(3, 9)},
    "Dithering": lambda x: sum(x) // 15 - sum(x[:-1]) // 15,
    "Newton_Freebody": newton(lambda x, v, p: x),
    "Newton_Gravity": newton(lambda x, v, p: x - 1),
    "Newton_Spring": newton(lambda x, v, p: x - p),
    "Newton_Magnetic": lambda x: np.array([newton(lambda x, v, p: complex(*x) + 1j * v)(x)]).view(
        float
    ),
}


def test_each_fold_is_its_tasks_definition():
    assert (len(mips.problems()), len(autolifter.problems())) == (62, 36)
    assert DEFINITIONS.keys() == PROBLEMS.keys()
    for name, (task, *_) in PROBLEMS.items():
        lists = task.draw(np.random.default_rng(0), 24, 10)
        expected = [[DEFINITIONS[name](x[: end + 1]) for end in range(10)] for x in lists.tolist()]
        np.testing.assert_array_equal(task.function(lists), expected, name)


def longest_segment(holds):
    return lambda x: max((len(s) for s in segments(x) if holds(s)), default=0)


def best_weighting(factors, may_adjoin):
    def best(x):
        choices = itertools.product(factors, repeat=len(x))
        allowed = (c for c in choices if all(map(may_adjoin, c, c[1:])))
        return max(sum(map(math.prod, zip(choice, x, strict=True))) for choice in allowed)

    return best


def any_two_meet(x):
    pairs = itertools.combinations({(start, start + width) for start, width in x}, 2)
    return any(a[0] <= b[1] and b[0] <= a[1] for a, b in pairs)


def trimmed_mean(x):
    kept = [v for v in x if 25 <= v <= 75]
    return sum(kept) / (len(kept) + 1)


LOOPS = {
    "best_no_neighbours": best_weighting((0, 1), lambda a, b: not (a and b)),
    "best_signs": best_weighting((-1, 0, 1), lambda a, b: a != b),
    "longest_first_is_least": longest_segment(lambda s: s[0] == min(s)),
    "longest_sum_at_most_10": longest_segment(lambda s: sum(s) <= 10),
    "longest_least_to_greatest": longest_segment(lambda s: (s[0], s[-1]) == (min(s), max(s))),
    "longest_extremes_above_length": longest_segment(lambda s: min(s) + max(s) > len(s)),
    "hamming": lambda x: sum(a != b for a, b in x),
    "count_of_minimum": lambda x: x.count(min(x)),
    "product": math.prod,
    "sum_until_negative": lambda x: sum(itertools.takewhile(lambda v: v >= 0, x)),
    "sum_of_evens": lambda x: sum(v for v in x if v % 2 == 0),
    "sum_above": lambda x: sum(v for v in x if v > 2),
    "last_index_of": lambda x: max((at for at, v in enumerate(x) if v == 2), default=0),
    "run_length_sum": lambda x: sum(map(math.prod, x)),
    "longest_1_2_3": longest("10*20*3"),
    "longest_gap_after_one": lambda x: longest("0+")(text(x).partition("1")[2]),
    "intervals_meet": any_two_meet,
    "sum_of_products": lambda x: sum(math.prod(x[:end]) for end in range(len(x) + 1)),
    "variance": np.var,
    "kurtosis": lambda x: np.mean((x - np.mean(x)) ** 4) / np.var(x) ** 2 - 3 if x[1:] else 0,
    "harmonic_mean": statistics.harmonic_mean,
    "spread": np.ptp,
    "trimmed_mean": trimmed_mean,
}


def test_each_loop_is_its_tasks_definition():
    assert LOOPS.keys() == loops.problems().keys()
    for name, (task, *_) in loops.problems().items():
        n = 6 if name.startswith("best") else 14
        lists = task.draw(np.random.default_rng(0), 12, n)
        expected = [[LOOPS[name](x[: end + 1]) for end in range(n)] for x in lists.tolist()]
        np.testing.assert_allclose(task.evaluate(lists), expected, atol=1e-8, err_msg=name)


def test_it_resumes_and_writes_one_table(tmp_path, monkeypatch, capsys, refusal):
    attempts, texts = [], {"txt": "the algorithm", "py": CUMMIN.source()}

    def attempt(problem, workdir, seed):
        attempts.append(workdir.rpartition("/")[2])
        return ("automata", True, True, "min" in workdir.rpartition("/")[2], 2.0), texts

    monkeypatch.setattr(running, "_attempt", attempt)
    assert main(["suites", f"--workdir={tmp_path}", "--only=min, Div_3"]) == 0
    (tmp_path / "seed_0/MIPS/Div_3.json").write_text("{")
    assert main(["suites", f"--workdir={tmp_path}", "--only=Div_3,min,max"]) == 0
    assert attempts == ["Div_3", "min", "Div_3", "max"]
    assert "AutoLifter: 1 of 2 proved" in capsys.readouterr().out
    assert (tmp_path / "seed_0/suites.csv").read_text().splitlines() == [
        "suite,task,family,learned,read_back,proved,seconds,module",
        "MIPS,Div_3,automata,True,True,False,2.0,",
        "AutoLifter,min,automata,True,True,True,2.0,both forms",
        "AutoLifter,max,automata,True,True,False,2.0,",
    ]
    assert "mni is neither" in refusal("suites", f"--workdir={tmp_path}", "--only=mni")


@pytest.mark.slow
def test_a_module_that_is_wrong_or_loops_or_needs_posjax_is_reported():
    source = CUMMIN.source()
    wrong = source.replace("(in_parallel if", "((lambda *a: in_parallel(a[0], -a[1], a[2])) if")
    sources = [wrong, f"{source}in_parallel = in_sequence", f"{source}import posjax"]
    verdicts = list(check_modules(sources, [PROBLEMS["min"].task] * 3))
    assert verdicts[:2] == ["its parallel form is wrong", "its parallel form has a loop"]
    assert verdicts[2].startswith("ModuleNotFoundError")


@pytest.mark.slow
def test_a_task_of_each_kind_is_proved(tmp_path, capsys):
    assert (
        main(["suites", f"--workdir={tmp_path}", "--only=Div_7,Newton_Spring,2nd-min,balanced,mtp"])
        == 0
    )
    printed = capsys.readouterr().out
    assert printed.count("learned, read back, proved") == 5
    assert "in both forms for 5" in printed


@pytest.mark.slow
def test_a_plain_function_is_checked_on_long_lists(tmp_path, capsys):
    assert main(["suites", f"--workdir={tmp_path}", "--only=hamming,variance"]) == 0
    assert "Loops: 2 of 2 exact and right on long lists" in capsys.readouterr().out
    assert "Loops,variance,statistics,True" in (tmp_path / "seed_0/suites.csv").read_text()
