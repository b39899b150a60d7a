"""The report on a folder of runs: its labels, its figures, and the files that it replaces."""

import csv
import dataclasses
import io
import json
import re
import shutil

import flax.linen as nn
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.reporting.figures import attention_figure
from posjax.sweeps.curves import ranked_curves, study_curves
from posjax.sweeps.folder import SweepFolder
from stored_runs import store_run, store_study, table_of
from support import ROOT, config_of, contents_of, tiny_fit


class Net(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1])(nn.Dense(self.features)(x))


def labels_of(workdir):
    return {entry.run: entry.variant for entry in SweepFolder(workdir).outcomes().finished}


def store_runs(workdir, **choices_by_name):
    for name, choices in choices_by_name.items():
        store_run(workdir, name, config_of("cummin", **choices))


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reported")
    store_runs(workdir, plain={}, slow={"learning_rate": 0.001})
    posjax.report(workdir)
    return workdir


@pytest.fixture
def workdir(reported, tmp_path):
    return shutil.copytree(reported, tmp_path / "runs")


def test_a_label_shows_the_users_choices_and_the_defaults_in_which_models_differ(tmp_path):
    store_runs(
        tmp_path,
        plain={"steps": 7},
        longer={"steps": 7, "n": 16},
        baseline={"steps": 7, "model": "standard"},
        paper={"steps": 7, "preset": "paper", "seed": 3},
    )
    assert labels_of(tmp_path) == {
        "plain": "positional preset=quick symmetries=True",
        "longer": "positional n=16",
        "baseline": "standard preset=fast symmetries=False",
        "paper": "positional preset=paper",
    }


@pytest.mark.parametrize(("name", "was"), [("preset", "fast"), ("steps", 9)])
def test_runs_under_other_defaults_are_not_pooled(name, was, tmp_path):
    older, today = config_of("cummin", seed=1, **{name: was}), config_of("cummin")
    store_run(tmp_path, "old", dataclasses.replace(older, chosen=frozenset({"task", "seed"})))
    store_run(tmp_path, "new", today)
    labels = {"old": f"positional {name}={was}", "new": f"positional {name}={today.values[name]}"}
    assert labels_of(tmp_path) == labels


def test_two_sizes_of_a_module_are_two_rows(tmp_path):
    for features, seed in [(64, 0), (2, 0), (2, 1)]:
        folder = tmp_path / f"{features}-{seed}"
        tiny_fit("cummin", model=Net(features), seed=seed, steps=0, optimizer="sgd", workdir=folder)

    def rows():
        _, curves = ranked_curves(SweepFolder(tmp_path).outcomes().finished)
        return {curve.label: curve.seeds for curve in curves}

    assert rows() == {"Net, features 64": 1, "Net, features 2": 2}
    for fields in tmp_path.glob("*/module/fields.json"):  # Format 1 did not store them.
        fields.unlink()
    assert rows() == {"Net, 451 parameters": 1, "Net, 17 parameters": 2}


def test_one_seed_with_two_outcomes_is_two_rows_and_a_copy_is_none(tmp_path):
    config = config_of(lambda x: x)
    for name in ("first", "copy"):
        store_run(tmp_path, name, config, {"validation": {"mse": 2.0}})
    (curve,) = ranked_curves(SweepFolder(tmp_path).outcomes().finished)[1]
    assert (curve.label, curve.seeds) == ("positional", 1)
    store_run(tmp_path, "copy", config, {"validation": {"mse": 1.0}})
    _, curves = ranked_curves(SweepFolder(tmp_path).outcomes().finished)
    assert [c.label for c in curves] == ["positional, folder copy", "positional, folder first"]


def test_a_seed_whose_error_overflowed_counts_in_the_median(tmp_path):
    for seed, error in enumerate([1.0, 2.0, np.inf]):
        metrics = {"validation": {"mse": 1.0}, "scale": {"1": {"mse": 1.0}, "9": {"mse": error}}}
        store_run(tmp_path, str(seed), config_of("sort", seed=seed), metrics)
    posjax.report(tmp_path)
    shutil.rmtree(tmp_path / "2")  # results.csv must keep the deleted run's rows.
    (curve,) = ranked_curves(SweepFolder(tmp_path).outcomes().finished)[1]
    assert curve.points["scale/9"] == (1, 2, np.inf)


def test_tests_come_in_numeric_order(reported):
    headings = re.findall("<th>(.*?)</th>", (reported / "report.html").read_text())
    assert headings == ["MSE of", "seeds", "validation", "c = 1", "c = 2", "c = 10"]
    assert [row["test"] for row in table_of(reported)[:3]] == ["scale/1", "scale/2", "scale/10"]


def test_python_gets_the_figures_and_the_scale_panel_has_a_legend(reported):
    before = contents_of(reported)
    ((name, figure),) = posjax.report_figures(reported).items()
    assert (reported / f"{name}.png").exists()
    by_scale = figure.axes[1]
    legend = [text.get_text() for text in by_scale.get_legend().get_texts()]
    assert legend == ["positional", "positional, learning rate 0.001"]
    assert by_scale.lines[0].get_xydata().tolist() == [[1, 1], [2, 2], [10, 10]]
    assert contents_of(reported) == before


@pytest.mark.parametrize(("nodes", "ticks"), [(4, [0, 1, 2, 3]), (33, [0, 8, 16, 24, 32])])
def test_attention_maps_have_node_ticks(nodes, ticks):
    corner = attention_figure(np.ones((2, 2, nodes, nodes)) / nodes, "title").axes[2]
    assert corner.get_xticks().tolist() == corner.get_yticks().tolist() == ticks


def test_a_partial_report_gives_medians_and_says_what_is_missing(tmp_path):
    errors = {0: 1.0, 1: 8.0, 2: 3.0}

    def metrics_of(entry):
        return entry.seed in errors and {"scale": {"3": {"mse": errors[entry.seed] * entry.value}}}

    folder = store_study(tmp_path, metrics_of, "length", ["sort"], ["standard"], range(4))
    _, ours, theirs = study_curves(folder.outcomes().finished, "sort", "scale/3", "mse")
    assert ours.points[4] == (4, 12, 32)
    assert (theirs.label, list(theirs.points)) == ("standard, paper", list(ours.points))
    assert main(["report", f"--workdir={tmp_path}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "15 of 20 planned runs" in page
    flags = "--task=sort --model=standard --nosymmetries --nomixed_shapes --preset=fast --n=32"
    assert f"{flags} --seed=3" in page
    assert "Not planned in this folder: scale, samples," in page


@pytest.mark.parametrize("other", ["seen_names", "unseen_names"])
def test_seen_and_unseen_names_are_told_apart_under_either_preset(other, tmp_path):
    metrics = {"scale": {"2": {"mse": 1.0}}, other: {"2": {"mse": 2.0}}}
    folder = store_study(tmp_path, lambda _: metrics, "mixed", ["mixed_min"], ["standard"])
    (scores,) = folder.outcomes().finished.values()
    main_test = "unseen_names" if other == "seen_names" else "seen_names"
    assert scores == {f"{main_test}/2": {"mse": 1.0}, f"{other}/2": {"mse": 2.0}}


def test_a_name_that_a_user_chose_stays_text(tmp_path):
    name, metrics = "=1+1<b>$x_$:f", {"scale": {"1": {"mse": 1.0}}}
    folder = store_study(tmp_path, lambda _: metrics, "scale", ["sort"], ["standard"])
    (plan,) = tmp_path.glob("plans/*.json")
    plan.write_text(plan.read_text().replace('"sort"', json.dumps(name)))
    assert main(["report", f"--workdir={tmp_path}"]) == 0
    assert [row["task"] for row in table_of(tmp_path)] == ["'" + name]
    assert "=1+1&lt;b&gt;" in (tmp_path / "report.html").read_text()
    assert [entry.task for entry in folder.outcomes().finished] == [name]


@pytest.mark.parametrize("name", ["report.html", "own-cummin.png", "own-cummin.pdf", "results.csv"])
def test_a_users_own_file_is_refused_and_nothing_is_written(name, workdir, refusal):
    store_runs(workdir, another={"n": 4})
    (workdir / name).write_text("name,score\n")
    before, line = contents_of(workdir), refusal("report", f"--workdir={workdir}")
    assert name in line
    assert "move th" in line
    assert contents_of(workdir) == before


def test_a_report_of_format_1_is_replaced_with_its_figures(workdir):
    page = (workdir / "report.html").read_text()
    (workdir / "report.html").write_text(re.sub('<meta name="generator".*\n', "", page))
    (workdir / "own-cummin.png").write_bytes(b"unmarked")
    posjax.report(workdir)
    assert (workdir / "report.html").read_text() == page
    assert (workdir / "own-cummin.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_with_no_runs_is_refused(refusal, tmp_path):
    assert "holds no plan" in refusal("report", f"--workdir={tmp_path / 'nowhere'}")


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig")])
def test_a_users_columns_stay_on_their_rows(delimiter, encoding, workdir):
    header, *rows = csv.reader((workdir / "results.csv").read_text().splitlines())
    note = 'slow; "très" bien,\nsee =A1'
    rows = [[note if row[6:9:2] == ["slow", "scale/2"] else "", *row, row[8]] for row in rows]
    save_table(workdir, [["My Notes", *header, ""], *rows[::-1]], encoding, delimiter=delimiter)
    store_runs(workdir, another={"n": 4})
    store_run(workdir, "slow", config_of("cummin", n=5), {"validation": {"mse": 3.0}})
    posjax.report(workdir)
    table = {(row["run"], row["test"]): row for row in table_of(workdir)}
    assert {at: r["My Notes"] for at, r in table.items() if r["My Notes"]} == {
        ("slow", "scale/2"): note
    }
    assert all(row[""] == ("" if run == "another" else test) for (run, test), row in table.items())
    assert table["slow", "validation"]["mse"] == "3"
    assert (workdir / "results.csv").read_bytes().startswith("".encode(encoding) + b"study,")


def test_a_note_may_be_typed_on_one_line_alone(workdir):
    header, first, *rest = (workdir / "results.csv").read_text().splitlines()
    (workdir / "results.csv").write_text("\n".join([f"{header},notes", f"{first},good", *rest]))
    posjax.report(workdir)
    assert [row["notes"] for row in table_of(workdir)] == ["good", *[""] * len(rest)]


@pytest.fixture
def published_rows():
    with (ROOT / "docs" / "results" / "results.csv").open() as table:
        return list(csv.reader(table))[:4]


def save_table(folder, rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    (folder / "results.csv").write_bytes(text.getvalue().encode(encoding))
    return SweepFolder(folder)


@pytest.mark.parametrize(("delimiter", "decimal_mark"), [(",", "."), (";", ","), ("\t", ".")])
def test_a_table_may_be_saved_by_a_spreadsheet(delimiter, decimal_mark, published_rows, tmp_path):
    expected = save_table(tmp_path, published_rows).outcomes().finished
    header, *rows = published_rows
    for row in rows:
        row[header.index("seed")] += ".0"
        for column in map(header.index, ("seed", "mse", "mape")):
            row[column] = row[column].replace(".", decimal_mark).upper()
    rows[-1][header.index("command")] += "\N{NO-BREAK SPACE}# again"
    header = [f" {name.replace('_', ' ').title()} " for name in header]
    blank = [""] * len(header)
    rows = [[], blank, header, rows[0], blank, [], *rows[1:], blank]
    assert expected
    assert (
        save_table(tmp_path, rows, "utf-8-sig", delimiter=delimiter).outcomes().finished == expected
    )


@pytest.mark.parametrize(
    ("line", "column", "cells", "message"),
    [
        (1, "mse", ["error"], "line 1: the header needs one column mse, and has 0"),
        (1, "mape", ["MSE"], "line 1: the header needs one column mse, and has 2"),
        (3, "seed", ["0.5"], "line 3: seed is 0.5, and must be a whole number"),
        (3, "seed", [""], "line 3: seed is '', and must be a plain number"),
        (2, "mse", ["1,234"], "line 2: mse is '1,234', and must be a plain number"),
        (4, "mape", [], "line 4: has 15 cells, and the header has 16"),
        (4, "mse", ["1", "5"], "line 4: has 17 cells, and the header has 16"),
        (2, "study", ["mine"], "line 2: no study mine"),
        (3, "test", ["scale/1"], "line 3: an earlier line has other scores for this run"),
    ],
)
def test_a_fault_in_a_table_is_named_with_its_line(
    line, column, cells, message, published_rows, refusal, tmp_path
):
    at = published_rows[0].index(column)
    published_rows[line - 1][at : at + 1] = cells
    save_table(tmp_path, published_rows)
    assert message in refusal("report", f"--workdir={tmp_path}")


def test_a_table_in_another_encoding_is_refused(published_rows, refusal, tmp_path):
    save_table(tmp_path, published_rows, "utf-16")
    assert "save it as UTF-8" in refusal("report", f"--workdir={tmp_path}")
