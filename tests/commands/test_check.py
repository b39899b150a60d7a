"""Each check of `posjax check` can fail, and the other checks still run."""

import functools
import itertools

import jax
import numpy as np
import pytest
from shortcuts import shortcuts  # noqa: F401

import posjax
from posjax.cli.commands import check
from posjax.cli.main import main
from posjax.distributed import hosts
from posjax.storage import orbax_files

NAMES = ["devices", "all-reduce", "training", "checkpoint"]
on_the_cpu = functools.cache(check.on_the_cpu)


@pytest.fixture
def run_check(tmp_path, capsys, monkeypatch):
    """Runs `posjax check` and returns the failed lines by name. Slow checks run only on request."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setattr(check, "on_the_cpu", on_the_cpu)

    def run(*flags, trying=()):
        for name in {"training", "checkpoint"} - set(trying):
            monkeypatch.setattr(check, f"_{name}", lambda *_: "left out")
        before = sorted(tmp_path.rglob("*"))
        status = main(["check", f"--workdir={tmp_path}", *flags])
        out, err = capsys.readouterr()
        lines = [line.split(maxsplit=2) for line in out.splitlines()]
        assert [name for _, name, _ in lines] == NAMES
        failed = {name: words for mark, name, words in lines if mark != "ok"}
        assert status == bool(failed)
        assert not failed or err.endswith(f"checks failed: {', '.join(failed)}\n")
        assert sorted(tmp_path.rglob("*")) == before
        return failed

    return run


@pytest.mark.slow
def test_a_sound_machine_passes(run_check):
    assert run_check("--expect_devices=4", trying=NAMES) == {}


def test_too_few_devices(run_check):
    failed = run_check("--expect_devices=8")
    assert list(failed) == ["devices"]
    assert failed["devices"].startswith("expected 8 devices, and found 4 x cpu")


def test_an_all_reduce_that_leaves_out_a_device(run_check, monkeypatch):
    summed = hosts.sum_over_devices
    monkeypatch.setattr(hosts, "sum_over_devices", lambda rows: summed(rows) - rows[-1])
    assert run_check() == {"all-reduce": "262,144 of 262,144 sums over 4 devices are wrong"}


def test_gradients_that_are_one_percent_off(run_check, monkeypatch):
    fit = posjax.fit
    monkeypatch.setattr(
        posjax, "fit", lambda task, **kw: fit(task, **kw | {"learning_rate": 0.101})
    )
    assert list(run_check(trying=["training"])) == ["training"]


@pytest.mark.parametrize("part", ["losses", "weights"])
@pytest.mark.parametrize("spoil", [lambda x: x.astype(jax.numpy.bfloat16), lambda x: x * np.nan])
def test_coarse_or_undefined_numbers(part, spoil, run_check, monkeypatch):
    def trained(batch_size, steps):
        sound = on_the_cpu(batch_size)[1]
        return sound | {part: spoil(np.array(sound[part])).astype(float)}

    monkeypatch.setattr(check, "trained", trained)
    assert list(run_check(trying=["training"])) == ["training"]


def test_a_workdir_that_cannot_be_written(run_check, tmp_path):
    (tmp_path / "file").touch()
    failed = run_check(f"--workdir={tmp_path / 'file'}", trying=["checkpoint"])
    assert list(failed) == ["checkpoint"]
    assert "must be a folder that can be written" in failed["checkpoint"]


def test_a_checkpoint_that_comes_back_changed(run_check, monkeypatch):
    flat, calls = orbax_files.by_path, itertools.count()

    def spoil_the_last(tree):
        return flat(jax.tree.map(np.negative, tree) if next(calls) >= 2 * 4 else tree)

    monkeypatch.setattr(orbax_files, "by_path", spoil_the_last)
    failed = run_check(trying=["checkpoint"])
    assert list(failed) == ["checkpoint"]
    assert failed["checkpoint"].endswith("did not come back whole")
