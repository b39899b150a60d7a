import csv
import io
import json
import shlex
import shutil
import sys

import pytest

from posjax.cli.main import main
from posjax.errors import RunError
from posjax.storage.config import run_name
from posjax.sweeps import groups
from posjax.sweeps.curves import our_curve, published_curve
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import Request, make_plan
from support import ROOT, config_of, contents_of, results_of

TINY_SWEEP = [
    "sweep",
    "--experiment=ablations",
    "--tasks=cummin",
    "--models=standard_depth_1",
    "--seeds=0",
    "--steps=4",
]


@pytest.fixture(scope="module")
def tiny_sweep(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    assert main([*TINY_SWEEP, f"--workdir={workdir}"]) == 0
    return workdir


def plan_with_results(workdir, metrics_of, **request):
    """Writes a plan, and results for each entry that `metrics_of` has metrics for."""
    folder, plan = SweepFolder(workdir), make_plan(Request(**request))
    folder.write_plan(plan, worker=0)
    for entry in plan:
        if metrics := metrics_of(entry):
            folder.run(entry.run).write_results({"metrics": metrics})
    return folder


def table_of(workdir):
    return list(csv.DictReader((workdir / "results.csv").read_text().splitlines()))


def test_a_tiny_sweep_gives_a_report_of_its_runs(tiny_sweep, tmp_path):
    workdir = shutil.copytree(tiny_sweep, tmp_path / "a sweep")
    assert main(["report", f"--workdir={workdir}"]) == 0
    rows = [row for row in table_of(workdir) if row["test"] == "scale/3"]
    assert [row["value"] for row in rows] == ["2", "16"]
    for row in rows:
        results = results_of(workdir / row["run"])
        assert results["config"]["mlp_width"] == int(row["value"])
        assert float(row["mse"]) == pytest.approx(results["metrics"]["scale"]["3"]["mse"], rel=1e-4)
    page = (workdir / "report.html").read_text()
    assert "2 of 2 planned runs" in page
    assert 'src="data:image/png' in page
    assert (workdir / "small_standard-fast-4-steps.pdf").read_bytes().startswith(b"%PDF")

    # The table alone gives the same report.
    (tmp_path / "alone").mkdir()
    shutil.copy(workdir / "results.csv", tmp_path / "alone")
    assert main(["report", f"--workdir={tmp_path / 'alone'}"]) == 0
    assert table_of(tmp_path / "alone") == table_of(workdir)


def test_finished_runs_are_skipped_and_broken_ones_resumed(tiny_sweep, tmp_path, capsys):
    workdir = shutil.copytree(tiny_sweep, tmp_path / "sweep")
    whole, broken = sorted(workdir.glob("cummin-*"))
    before, metrics = contents_of(whole), results_of(broken)["metrics"]
    (broken / "results.json").unlink()
    assert main([*TINY_SWEEP, f"--workdir={workdir}"]) == 0
    assert "resuming from step 4" in capsys.readouterr().err
    assert contents_of(whole) == before
    assert results_of(broken)["metrics"] == metrics


def test_it_goes_on_past_a_failed_run_and_workers_share_the_rest(monkeypatch, tmp_path, capsys):
    tried = []

    def train(runs, _):
        tried.extend(run.log.workdir.rpartition("/")[2] for run in runs)
        if len(tried) == 1:
            raise RunError("the loss became non-finite")

    monkeypatch.setattr(groups, "train", train)
    flags = [*TINY_SWEEP, "--seeds=0,1,2", "--num_workers=3", f"--workdir={tmp_path}"]
    assert main([*flags, "--worker=0"]) == 1
    assert f"1 of 2 runs failed: {tried[0]}" in capsys.readouterr().err
    assert main([*flags, "--worker=1"]) == main([*flags, "--worker=2"]) == 0
    assert sorted(tried) == sorted(entry.run for entry in SweepFolder(tmp_path).outcomes().missing)
    assert len(tried) == 6


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_only_bias_free_variants_lose_their_biases(preset):
    plan = make_plan(Request(experiment="all", seeds=(0,), preset=preset))
    assert all(
        config.stored["use_bias"] == (e.variant != "bias_free") for e, (_, config) in plan.items()
    )


def test_a_sweep_reuses_a_lone_run_and_a_dry_run_writes_nothing(tmp_path, capsys):
    name = run_name(config_of(task="cummin").stored)
    SweepFolder(tmp_path).run(name).write_results({"metrics": {}})
    flags = ["--experiment=scale", "--tasks=min", "--seeds=0", f"--workdir={tmp_path}"]
    assert main(["sweep", *flags, "--dry_run"]) == 0
    assert capsys.readouterr().out.splitlines()[-2].split()[:3] == ["all", "5", "4"]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_published_table_is_of_runs_that_the_presets_still_make():
    published = SweepFolder(ROOT / "docs" / "results").outcomes().finished
    planned = [make_plan(Request(experiment="all", preset=name)) for name in ("fast", "paper")]
    planned.append(make_plan(Request(experiment="scale", preset="quick")))
    assert published
    assert not set(published).difference(*planned)


def test_a_partial_report_gives_medians_and_says_what_is_missing(tmp_path):
    errors = {0: 1.0, 1: 8.0, 2: 3.0}

    def metrics_of(entry):
        return entry.seed in errors and {"scale": {"3": {"mse": errors[entry.seed] * entry.value}}}

    request = {"tasks": ("sort",), "models": ("standard",), "seeds": (0, 1, 2, 3)}
    folder = plan_with_results(tmp_path, metrics_of, experiment="length", **request)
    curve = our_curve(folder.outcomes().finished, "sort", "standard", "scale/3", "mse")
    assert curve[4] == (4, 12, 32)
    assert list(published_curve("length", "sort", "standard", "scale/3")) == list(curve)
    assert main(["report", f"--workdir={tmp_path}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "15 of 20 planned runs" in page
    assert "--task=sort --model=standard --n=32 --preset=fast --seed=3" in page
    assert "Not planned in this folder: scale, samples," in page


@pytest.mark.parametrize("other", ["seen_names", "unseen_names"])
def test_seen_and_unseen_names_are_told_apart_under_either_preset(other, tmp_path):
    metrics = {"scale": {"2": {"mse": 1.0}}, other: {"2": {"mse": 2.0}}}
    request = {"tasks": ("mixed_min",), "models": ("standard",), "seeds": (0,)}
    folder = plan_with_results(tmp_path, lambda _: metrics, experiment="mixed", **request)
    (scores,) = folder.outcomes().finished.values()
    main_test = "unseen_names" if other == "seen_names" else "seen_names"
    assert scores == {f"{main_test}/2": {"mse": 1.0}, f"{other}/2": {"mse": 2.0}}


def test_a_name_that_a_user_chose_stays_text(tmp_path):
    name = "=1+1<b>$x_$:f"
    request = {"tasks": ("sort",), "models": ("standard",), "seeds": (0,)}
    metrics = {"scale": {"1": {"mse": 1.0}}}
    folder = plan_with_results(tmp_path, lambda _: metrics, experiment="scale", **request)
    (plan,) = tmp_path.glob("plans/*.json")
    plan.write_text(plan.read_text().replace('"sort"', json.dumps(name)))
    assert main(["report", f"--workdir={tmp_path}"]) == 0
    assert [row["task"] for row in table_of(tmp_path)] == ["'" + name]
    assert "=1+1&lt;b&gt;" in (tmp_path / "report.html").read_text()
    assert [entry.task for entry in folder.outcomes().finished] == [name]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--experiment is required"),
        ("--experiment=sizes", "must be one of scale, samples"),
        ("--experiment=scale --tasks=khop", "--tasks=khop: for this experiment, must be one of"),
        ("--experiment=scale --tasks=nowhere:f", "No module named 'nowhere'"),
        ("--experiment=khop --models=rope", "must be one of positional, standard, hybrid"),
        ("--experiment=all --tasks=khop --models=gpt2", "no experiment has these tasks"),
        ("--experiment=scale --seeds=", "--seeds is empty"),
        ("--experiment=scale --seeds=-1", "must be from 0"),
        ("--experiment=scale --worker=1", "must be below --num_workers=1"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(flags, message, refusal, tmp_path):
    assert message in refusal("sweep", *flags.split(), f"--workdir={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_a_report_overwrites_no_table_but_its_own(refusal, tmp_path):
    assert "holds no plan" in refusal("report", f"--workdir={tmp_path / 'nowhere'}")
    for foreign in ("name,score\nmine,1\n", "name,score\n"):
        (tmp_path / "results.csv").write_text(foreign)
        assert "is not one that `report` wrote" in refusal("report", f"--workdir={tmp_path}")
        assert (tmp_path / "results.csv").read_text() == foreign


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
    assert save_table(tmp_path, rows, "utf-8-sig", delimiter=delimiter).outcomes()[0] == expected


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


def test_a_printed_command_pastes_into_a_shell(tmp_path, monkeypatch):
    (tmp_path / "my $tasks.py").write_text("def f(values):\n    return values\n")
    monkeypatch.syspath_prepend(tmp_path)
    request = Request(experiment="scale", tasks=("my $tasks:f",), models=("standard",), seeds=(0,))
    (entry,) = make_plan(request)
    del sys.modules["my $tasks"]
    assert entry.command.startswith("posjax run --task='my $tasks:f' --model=standard")

    folder = SweepFolder(tmp_path)  # The first release's plan, unquoted, is of the same entry.
    folder.write_plan([entry._replace(command=" ".join(shlex.split(entry.command)))], worker=0)
    folder.write_plan([entry], worker=0)
    assert folder.outcomes().missing == [entry]
