"""The paper's experiments as sweeps, and the sweeps that the releases stored."""

import shlex
import shutil
import sys
import tarfile

import pytest

from posjax.cli.flags import Flags
from posjax.cli.main import main
from posjax.errors import RunError
from posjax.sweeps.folder import SweepFolder
from stored_runs import plan_of, store_run, store_study, table_of
from support import DATA, ROOT, config_of, contents_of

PUBLISHED = ROOT / "docs" / "results"
TINY_SWEEP = (
    "sweep --experiment=ablations --tasks=cummin --models=standard_depth_1 --seeds=0 --steps=4"
)
TINY_GRID = (
    "sweep --tasks=cummin --grid=learning_rate=0.003,0.01 --seeds=0 --n=3 --scales=1,10 --steps=4 "
    "--train_samples=40 --eval_samples=6 --warmup_steps=2 --batch_size=8 --num_layers=1 --width=4 "
    "--mlp_width=4 --log_every=4"
)


def released(archive, name, tmp_path):
    with tarfile.open(DATA / f"{archive}.tar.xz") as tar:
        tar.extractall(tmp_path, [m for m in tar if m.name.startswith(name)], filter="data")
    return tmp_path / name


@pytest.fixture
def runs_to_do(capsys):
    def count(command, workdir, *flags):
        capsys.readouterr()
        assert main([*command.split(), f"--workdir={workdir}", *flags]) == 0
        lines = map(str.split, capsys.readouterr().out.splitlines())
        return next(int(words[2]) for words in lines if words[0] == "all")

    return count


@pytest.mark.parametrize(
    ("archive", "name", "command"),
    [("release_1", "sweep", TINY_SWEEP), ("release_3", "grid", TINY_GRID)],
    ids=["study", "grid"],
)
def test_a_released_sweep_trains_nothing_again(archive, name, command, runs_to_do, tmp_path):
    def scores():
        return {(row["run"], row["test"]): row["mse"] for row in table_of(workdir)}

    workdir = released(archive, name, tmp_path)
    before, runs = scores(), [contents_of(run) for run in workdir.glob("cummin-*")]
    assert runs_to_do(command, workdir) == 0
    assert main(["report", f"--workdir={workdir}"]) == 0
    assert scores() == before
    assert len(table_of(workdir)) == len(before)
    assert [contents_of(run) for run in workdir.glob("cummin-*")] == runs
    (workdir / "results.csv").unlink()
    assert runs_to_do(command, workdir) == 0


def test_a_released_run_gets_the_command_that_makes_it_today(runs_to_do, tmp_path):
    workdir = released("release_3", "grid", tmp_path)
    assert all("--preset=fast" in e.command for e in SweepFolder(workdir).outcomes().finished)
    shutil.rmtree(workdir / "plans")
    assert runs_to_do(TINY_GRID, workdir) == 0
    entry, _ = SweepFolder(workdir).outcomes().finished
    flags = Flags("run")
    flags.add_config()
    flags.parse(shlex.split(entry.command)[2:])
    assert config_of(**flags.choices()) == SweepFolder(workdir).stored_runs()[entry.run].config


@pytest.mark.slow
def test_a_deleted_run_is_to_do_again_and_the_new_one_takes_its_rows(runs_to_do, tmp_path):
    workdir = released("release_1", "sweep", tmp_path)
    before = table_of(workdir, "scale/3")
    shutil.rmtree(workdir / before[0]["run"])
    assert runs_to_do(TINY_SWEEP, workdir, "--dry_run") == 1
    config = config_of(
        "cummin", model="standard", num_layers=1, mlp_width=2, steps=4, mixed_shapes=False
    )
    store_run(workdir, config.name, config, {"scale": {"3": {"mse": 7.0}}})
    assert runs_to_do(TINY_SWEEP, workdir) == 0
    assert main(["report", f"--workdir={workdir}"]) == 0
    rows = [(row["run"], row["mse"]) for row in table_of(workdir, "scale/3")]
    assert rows == [(config.name, "7"), (before[1]["run"], before[1]["mse"])]
    assert "2 of 2 planned runs" in (workdir / "report.html").read_text()
    assert (workdir / "small_standard-fast-4-steps.pdf").read_bytes().startswith(b"%PDF")


def test_a_table_from_elsewhere_spares_its_runs_for_good(runs_to_do, tmp_path):
    shutil.copy(released("release_1", "sweep", tmp_path / "theirs") / "results.csv", tmp_path)
    assert runs_to_do(TINY_SWEEP, tmp_path) == runs_to_do(TINY_SWEEP, tmp_path) == 0
    assert runs_to_do(TINY_SWEEP, tmp_path, "--seeds=0,1", "--dry_run") == 2


@pytest.mark.parametrize("preset", ["fast", "quick", "paper"])
def test_the_published_table_has_the_commands_that_the_studies_give(preset, tmp_path):
    published = {e for e in SweepFolder(PUBLISHED).outcomes().finished if e.recipe == preset}
    experiment = "all" if preset == "fast" else "scale"
    plan = plan_of(tmp_path, experiment, seeds=(0, 1, 2), preset=preset)
    assert published
    assert {e._replace(run="") for e in published} <= {e._replace(run="") for e in plan}


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_study_has_only_what_its_names_say(preset, tmp_path):
    for entry, run in plan_of(tmp_path, "all", preset=preset).items():
        settings = run.config.values
        assert settings.get("use_bias", True) == (entry.variant != "bias_free")
        assert settings.get("random_codes", False) == entry.study.endswith("codes")
        assert not settings.get("symmetries")
        assert f" --preset={preset} " in entry.command


def test_it_goes_on_past_a_failed_run_and_workers_share_the_rest(monkeypatch, tmp_path, capsys):
    tried = []

    def train(runs, *_):
        tried.extend(run.workdir.rpartition("/")[2] for run in runs)
        raise RunError("the loss became non-finite")

    monkeypatch.setattr("posjax.sweeps.running.train_together", train)
    flags = [*TINY_GRID.split(), "--seeds=0,1,2", "--num_workers=3", f"--workdir={tmp_path}"]
    for worker in range(3):
        assert main([*flags, f"--worker={worker}"]) == 1
        assert f"2 of 2 runs failed: {tried[-2]}, {tried[-1]}" in capsys.readouterr().err
    assert sorted(tried) == sorted(entry.run for entry in SweepFolder(tmp_path).outcomes().missing)
    assert len(tried) == 6


def test_a_sweep_reuses_a_lone_run_and_a_dry_run_writes_nothing(runs_to_do, tmp_path):
    config = config_of("cummin", model="standard", mixed_shapes=False)
    store_run(tmp_path, config.name, config)
    assert runs_to_do("sweep --experiment=scale --tasks=min --seeds=0 --dry_run", tmp_path) == 4
    assert [path.name for path in tmp_path.iterdir()] == [config.name]


@pytest.mark.parametrize("ending", ["", "results.csv", "-0.json", "config.json", "results.json"])
@pytest.mark.parametrize("command", [TINY_SWEEP, "report"], ids=["sweep", "report"])
def test_a_bucket_that_cannot_be_read_gives_one_line(command, ending, bucket, tmp_path, capsys):
    store_study(tmp_path, lambda _: {"scale": {}}, "encodings", ["sort"], ["binary"])
    shutil.copy(released("release_1", "sweep", tmp_path / "theirs") / "results.csv", tmp_path)
    shutil.rmtree(tmp_path / "theirs")
    for path, (content, _) in contents_of(tmp_path).items():
        bucket.objects[f"runs/{path.relative_to(tmp_path)}"] = content
    before = dict(bucket.objects)
    bucket.fails = lambda verb, name: name.endswith(ending)
    assert main([*command.split(), "--workdir=gs://bucket/runs"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: HttpError: Service Unavailable, 503: could not read gs://bucket")
    assert bucket.objects == before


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


def test_a_printed_command_pastes_into_a_shell(tmp_path, monkeypatch):
    (tmp_path / "my $tasks.py").write_text("def f(values):\n    return values\n")
    monkeypatch.syspath_prepend(tmp_path)
    (entry,) = plan_of(tmp_path, "scale", ["my $tasks:f"], ["standard"])
    del sys.modules["my $tasks"]
    assert entry.command.startswith("posjax run --task='my $tasks:f' --model=standard")

    folder = SweepFolder(tmp_path)  # In a plan of format 1, the task's name may be unquoted.
    folder.write_plan([entry._replace(command=" ".join(shlex.split(entry.command)))], worker=0)
    assert folder.outcomes().missing == [entry]
