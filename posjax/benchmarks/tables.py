"""Benchmarks learned dynamic programs and the running median against specialised libraries."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from posjax.algorithms.extract import extract
from posjax.benchmarks.timing import median_seconds
from posjax.errors import InputError
from posjax.tasks.custom import Task
from posjax.training.fit import fit

HEADER = ["", "input", "ms", "beside", "its ms", "speed over it"]
_SHAPES = (1024, 200), (1, 10_000)  # Each is (pairs of sequences, length of a sequence).
_MEDIAN_LENGTH = 4096
_BASES, _AMINO_ACIDS = "ACGT", "ARNDCQEGHILKMFPSTWYV"


def time_tables(rounds: int) -> Iterator[list[str]]:
    """Learns each algorithm, checks that it agrees with the library, and times both.

    It yields rows with the columns of `HEADER`.
    """
    try:
        import pandas as pd
        from Bio.Align import PairwiseAligner, substitution_matrices
        from dtaidistance import dtw
        from rapidfuzz.distance import Levenshtein
    except ImportError as error:
        raise InputError(f"--only=tables: needs the `benchmark` extra ({error})") from None

    blosum62 = substitution_matrices.load("BLOSUM62")
    matches = PairwiseAligner(match_score=2, mismatch_score=-1, gap_score=-2).score
    substitutions = PairwiseAligner(substitution_matrix=blosum62, gap_score=-4).score
    warping = functools.partial(dtw.distance_fast, inner_dist="euclidean")
    cases: list[tuple[str, Any, str, str, Callable[..., float]]] = [
        ("alignment", _task_of(matches, _BASES), _BASES, "Biopython", matches),
        (
            "with BLOSUM62",
            _task_of(substitutions, _AMINO_ACIDS),
            _AMINO_ACIDS,
            "Biopython",
            substitutions,
        ),
        ("time warping", "dtw", "", "dtaidistance", warping),
        ("edit distance", "edit_distance", _BASES, "rapidfuzz", Levenshtein.distance),
    ]
    rng = np.random.default_rng(0)
    for name, task, letters, library, rival in cases:
        algorithm = _learned(task)
        for count, n in _SHAPES:
            shape = 2, count, n
            ours = rng.integers(len(letters), size=shape) if letters else rng.normal(size=shape)
            theirs = [[_text(row, letters) for row in side] for side in ours] if letters else ours
            calls = functools.partial(algorithm, *ours), functools.partial(_each, rival, *theirs)
            yield _row(name, f"{count:,} pair{'s' * (count > 1)} of {n:,}", library, *calls, rounds)
    median, x = _learned("cummedian"), rng.normal(size=_MEDIAN_LENGTH)
    calls = functools.partial(median, x), functools.partial(pd.Series(x).expanding().median)
    yield _row("running median", f"{_MEDIAN_LENGTH:,} values", "pandas", *calls, rounds)


def _learned(task: Any) -> Any:
    return extract(fit(task, model="looped", lengths=(), progress=False))


def _task_of(score: Callable[[str, str], float], letters: str) -> Task:
    def of_symbols(a: np.ndarray, b: np.ndarray) -> float:
        return score(_text(a, letters), _text(b, letters))

    return Task.from_pair_function(of_symbols, len(letters))


def _text(symbols: np.ndarray, letters: str) -> str:
    return "".join(letters[symbol] for symbol in symbols.tolist())


def _each(function: Callable[..., float], a: Any, b: Any) -> np.ndarray:
    return np.array(list(map(function, a, b)))


def _row(
    name: str, size: str, library: str, ours: Callable, theirs: Callable, rounds: int
) -> list[str]:
    np.testing.assert_allclose(
        ours(), theirs(), rtol=1e-9, err_msg=f"{name} differs from {library}"
    )
    own, other = median_seconds({"ours": ours, "theirs": theirs}, rounds).values()
    return [name, size, f"{1e3 * own:,.1f}", library, f"{1e3 * other:,.1f}", f"{other / own:.2f}"]
