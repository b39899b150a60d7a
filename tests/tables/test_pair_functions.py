"""Learning a user's function of two sequences."""

import jax
import numpy as np
import pytest
import textbook_tables as textbook
from Bio.Align import PairwiseAligner, substitution_matrices
from dtaidistance import dtw
from learned_tables import DNA, aligner_task, quantile_of, random_pairs, table_of
from rapidfuzz.distance import Indel

import posjax
from posjax import theory
from posjax.benchmarks import tables
from posjax.cli.main import main

AMINO_ACIDS = np.array(list("ARNDCQEGHILKMFPSTWYV"))
BLOSUM62 = substitution_matrices.load("BLOSUM62")
AFFINE = {"match_score": 2, "mismatch_score": -3, "open_gap_score": -5, "extend_gap_score": -2}
LOOPED = {"model": "looped", "progress": False, "eval_samples": 16, "lengths": (40,)}


def indel_distance(a, b):
    return Indel.distance(a.tolist(), b.tolist())


INDEL = posjax.Task.from_pair_function(indel_distance, num_symbols=3)


def test_a_run_is_stored_loaded_asked_and_explained(tmp_path, capsys):
    assert posjax.fit(INDEL, workdir=tmp_path, **LOOPED).results["exact"]
    predictor = posjax.load(tmp_path)
    assert predictor("kitten", "sitting") == predictor(("kitten", "sitting")) == 5
    assert predictor(([[1, 2], [1, 0]], [1, 2]), lengths=([2, 1], None)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="two sequences"):
        predictor("kitten")

    for a, b, expected in [
        ("kitten", "sitting", 5),
        ("10,2", "2", 1),
        ("10", "23", 4),
        ("", "ab", 2),
    ]:
        assert main(["predict", f"--workdir={tmp_path}", f"--a={a}", f"--b={b}"]) == 0
        assert capsys.readouterr().out == f"{expected}\n"
    assert main(["explain", f"--workdir={tmp_path}", f"--task={__name__}:INDEL"]) == 0
    explanation = capsys.readouterr().out
    assert "return d[m, n]" in explanation
    assert "Undecided: the extracted algorithm agrees" in explanation
    assert (tmp_path / "network.png").exists()


def alignment_score(aligner, a, b, columns, letters):
    total, previous_gap = 0, None
    for i, j in columns:
        gap = None if None not in (i, j) else i is None
        if gap is not None:
            total += aligner.extend_gap_score if gap == previous_gap else aligner.open_gap_score
        elif aligner.substitution_matrix is None:
            total += aligner.match_score if a[i] == b[j] else aligner.mismatch_score
        else:
            total += aligner.substitution_matrix[letters[a[i]], letters[b[j]]]
        previous_gap = gap
    return total


def assert_scores_and_aligns_as(aligner, algorithm, letters, count, longest):
    a, b = random_pairs(count, longest, len(letters), shortest=1)
    expected = list(map(aligner_task(aligner, letters).function, a, b))
    np.testing.assert_allclose(algorithm(a, b), expected, rtol=1e-12)
    for x, y, score in list(zip(a, b, expected, strict=True))[:6]:
        assert alignment_score(aligner, x, y, algorithm.alignment(x, y), letters) == score


def test_local_alignment_with_affine_gaps_gets_hidden_registers():
    aligner = PairwiseAligner(mode="local", **AFFINE)
    algorithm = table_of(aligner_task(aligner))
    assert "down[i, j] = max(d[i, j], down[i - 1, j] - 2)" in str(algorithm)
    assert str(algorithm).endswith("return best[m, n]")
    assert_scores_and_aligns_as(aligner, algorithm, DNA, count=16, longest=40)
    a, b = [0, 1, 2, 3, 3], [2, 0, 1, 2, 1]
    assert theory.interpret(algorithm.protocol(5), a, b).tolist() == [2, 4, 6, 6, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("letters", "scores"),
    [
        (AMINO_ACIDS, {"substitution_matrix": BLOSUM62, "gap_score": -4}),
        (DNA, AFFINE | {"open_gap_score": -10, "extend_gap_score": -0.5}),
    ],
    ids=["blosum", "affine"],
)
def test_it_learns_biopythons_scores(letters, scores):
    aligner = PairwiseAligner(**scores)
    algorithm = table_of(aligner_task(aligner, letters))
    assert_scores_and_aligns_as(aligner, algorithm, letters, count=1000, longest=500)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "num_symbols"),
    [
        (textbook.shortest_common_supersequence, 4),
        (textbook.amerced_time_warping, None),
        (textbook.least_ascii_sum_to_delete, 6),
        (textbook.frechet_distance, None),
        (textbook.edit_distance_with_real_penalty, None),
        (textbook.longest_common_substring, 4),
        (textbook.edits_to_some_substring, 4),
        (textbook.warping_to_some_stretch, None),
    ],
)
def test_it_learns_other_tables_and_aligns_with_them(function, num_symbols):
    algorithm = table_of(posjax.Task.from_pair_function(function, num_symbols))
    a, b = random_pairs(16, 60, num_symbols)
    np.testing.assert_allclose(algorithm(a, b), list(map(function, a, b)), rtol=1e-12)
    for x, y in zip(*random_pairs(6, 9, num_symbols, shortest=1), strict=True):
        columns = algorithm.alignment(x, y)
        aligned = (
            x[sorted({i for i, _ in columns} - {None})],
            y[sorted({j for _, j in columns} - {None})],
        )
        assert function(*aligned) == pytest.approx(function(x, y))


@pytest.mark.slow
def test_a_table_refuses_numbers_on_which_its_sampler_could_not_show_it_wrong():
    def coins(rng, count, n):
        return rng.integers(2, size=(count, n))

    def mismatches_when_warped(a, b):
        borders = textbook.no_way_in, textbook.no_way_in
        return textbook.filled(a, b, *borders, lambda *read: min(read[:3]) + (read[3] != read[4]))[
            -1
        ][-1]

    algorithm = table_of(posjax.Task.from_pair_function(mismatches_when_warped, sampler=coins))
    assert algorithm([0, 1, 1], [1, 0]) == 2
    with pytest.raises(ValueError, match="right only on whole numbers from 0 to 1"):
        algorithm([0, 5], [1])
    assert np.isnan(jax.jit(algorithm)(np.float32([0.5]), np.float32([1])))


@pytest.mark.slow
def test_a_gap_that_pays_only_on_long_pairs_is_not_missed_in_silence():
    aligner = PairwiseAligner(mode="local", match_score=1, mismatch_score=-1, gap_score=-100)
    aligner.extend_gap_score = 0
    assert not posjax.fit(aligner_task(aligner), **LOOPED).results["exact"]


def test_a_table_of_scores_takes_only_its_own_symbols():
    scores = substitution_matrices.Array("ACGT", 2, np.arange(16.0).reshape(4, 4) % 7 - 2)
    aligner = PairwiseAligner(substitution_matrix=scores, gap_score=-1.5)
    algorithm = table_of(aligner_task(aligner))
    assert "score = [\n    [-2, -1,  0,  1],\n" in str(algorithm)
    a, b = [0, 3, 2], [1, 1, 3]
    assert theory.interpret(algorithm.protocol(3), a, b)[-1] == aligner.score("ATG", "CCT")
    for bad, message in [("ACGT", "got text"), ([4], "from 0 to 3")]:
        with pytest.raises(ValueError, match=message):
            algorithm(bad, bad)


@pytest.mark.slow
def test_it_learns_the_root_of_a_sum_of_squares():
    algorithm = table_of(posjax.Task.from_pair_function(dtw.distance))
    assert str(algorithm).endswith("(a[i] - b[j]) ** 2\nreturn sqrt(d[m, n])")
    a, b = random_pairs(20, 30)
    np.testing.assert_allclose(algorithm(a, b), list(map(dtw.distance, a, b)), rtol=1e-12)


@pytest.mark.slow
def test_a_function_that_is_no_table_is_not_exact_and_gives_no_answer():
    task = posjax.Task.from_pair_function(lambda a, b: np.sin(len(a) * a.sum() - b.sum()))
    predictor = posjax.fit(task, n=6, **LOOPED | {"scales": (1,)})
    assert not predictor.results["exact"]
    with pytest.raises(ValueError, match="found no table"):
        predictor([1], [2])


@pytest.mark.parametrize(
    ("arguments", "choices", "message"),
    [
        ((3,), {}, "must be a function of two"),
        ((indel_distance, 1), {}, "from 2 to 256"),
        ((lambda a, b: a,), {}, "one number, not shape"),
        ((lambda a: 0,), {}, "failed on"),
        ((indel_distance, 3, lambda rng, count, n: np.zeros(count)), {}, "must give shape"),
        ((indel_distance, 3), {"model": "positional"}, "must be one of looped"),
        ((indel_distance, 3), {"lengths": (20_000,)}, "limit is 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_task_is_refused(arguments, choices, message):
    with pytest.raises(ValueError, match=message):
        posjax.fit(posjax.Task.from_pair_function(*arguments), **LOOPED | choices)


@pytest.mark.slow
def test_the_benchmark_has_a_row_for_each_rival(monkeypatch, capsys):
    monkeypatch.setattr(tables, "_SHAPES", [(2, 20)])
    monkeypatch.setattr(
        tables, "_learned", lambda t: quantile_of(t) if t == "cummedian" else table_of(t)
    )
    assert main(["benchmark", "--only=tables", "--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert all(rival in printed for rival in ("Biopython", "dtaidistance", "rapidfuzz", "pandas"))
