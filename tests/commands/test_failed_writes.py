"""Makes each write of an action fail in turn, and checks that the old contents still load."""

import errno
import os
import shutil
import sys

import matplotlib.figure
import numpy as np
import pytest
from shortcuts import shortcuts  # noqa: F401

import posjax
from posjax.cli.main import main
from posjax.paths import as_path
from posjax.trees import checksum
from support import TINY, assert_same_run, tiny_fit


class Disk:
    """Intercepts every file that Python opens for writing, renames or removes, from any code."""

    def __init__(self):
        self.folder = None
        sys.addaudithook(self._notice)

    def during(self, action, folder, failing=()):
        """Runs the action and returns its error, if any.

        `failing` has the indices of failing writes.
        """
        self.folder, self.failing, self.writes = str(folder), failing, 0
        try:
            action(folder)
        except (OSError, RuntimeError, ValueError) as error:
            return error
        finally:
            self.folder = None

    def _notice(self, event, arguments):
        if not self.folder or event not in ("open", "os.rename", "os.remove"):
            return
        flags = arguments[2] if event == "open" else os.O_WRONLY
        if flags & (os.O_WRONLY | os.O_RDWR) and str(arguments[0]).startswith(self.folder):
            self.writes += 1
            if self.writes in self.failing:
                if flags & os.O_TRUNC and os.path.exists(arguments[0]):
                    # The open succeeds and truncates the file, and then the write fails.
                    os.truncate(arguments[0], 0)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture(scope="module")
def disk():
    return Disk()


@pytest.fixture
def failures(disk, tmp_path):
    """Yields a copy of `before` on which the action has met a failure, and the action's error.

    A seeded choice makes each failure temporary or permanent. A permanent one acts like a kill.
    """

    def each(before, action, most=None):
        folder, rng = tmp_path / "copy", np.random.default_rng(0)
        assert disk.during(action, shutil.copytree(before, folder)) is None
        assert disk.writes
        for write in rng.permutation(disk.writes)[:most] + 1:
            shutil.rmtree(folder)
            failing = range(write, rng.choice([write + 1, 1000]))
            yield folder, disk.during(action, shutil.copytree(before, folder), failing)

    return each


def essence(predictor):
    return checksum(predictor.variables), predictor.results, predictor.history


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def test_save_leaves_the_old_predictor_if_it_raises_and_else_the_new(
    failures, finished_run, tmp_path
):
    old, new = posjax.load(finished_run), posjax.theory.exact_model("cumsum", 2)
    old.save(tmp_path / "old")
    raised = []
    for folder, error in failures(tmp_path / "old", lambda to: new.save(to, overwrite=True)):
        raised.append(bool(error))
        assert essence(posjax.load(folder)) == essence(old if error else new)
        old.save(folder, overwrite=True)
        assert files_in(folder) == files_in(tmp_path / "old")
        assert not any(path.is_dir() for path in folder.iterdir())
    assert set(raised) == {False, True}


def test_export_leaves_the_old_file(failures, tmp_path):
    (before := tmp_path / "old").mkdir()
    (before / "model").write_bytes(b"the old program")
    new = posjax.theory.exact_model("cumsum", 2)
    failed = failures(before, lambda folder: new.export(folder / "model", platforms=["cpu"]))
    kept = [(folder / "model").read_bytes() for folder, error in failed if error]
    assert set(kept) == {b"the old program"}


def test_report_leaves_each_file_old_or_new(failures, finished_run, tmp_path, monkeypatch):
    def sketch(figure, file, **options):
        file.write(str([options, *(len(axes.lines) for axes in figure.axes)]).encode())

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", sketch)
    before = shutil.copytree(finished_run, tmp_path / "old" / "first").parent
    posjax.report(before)
    tiny_fit("cummin", steps=0, workdir=before / "second")
    posjax.report(after := shutil.copytree(before, tmp_path / "new" / "copy"))
    old, new = files_in(before), files_in(after)
    assert old["results.csv"] != new["results.csv"]
    for folder, _ in failures(before, posjax.report):
        assert all(files_in(folder)[name] in (old[name], new[name]) for name in old)


@pytest.mark.parametrize("most", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_a_run_keeps_a_checkpoint_and_then_ends_bit_identical(
    most, failures, finished_run, tmp_path
):
    def run(folder):
        if main(["run", *TINY, "--tensorboard", f"--workdir={folder}"]):
            raise RuntimeError

    before = shutil.copytree(finished_run, tmp_path / "old")
    (before / "results.json").unlink()
    shutil.rmtree(before / "checkpoints" / "60")
    for folder, _ in failures(before, run, most):
        assert posjax.load(folder).history[-1]["step"] >= 40
        run(folder)
        assert_same_run(folder, finished_run)
        assert not (folder / "damaged_checkpoints").exists()


def test_a_file_that_is_replaced_keeps_its_permissions_and_its_links(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(0o600)
    link.symlink_to(private)
    as_path(link).write_bytes(b"new")
    assert (private.read_bytes(), private.stat().st_mode & 0o777) == (b"new", 0o600)
