"""`posjax.fit` as a library call, which must not disturb the program that calls it."""

import json
import signal

import jax
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.training.dispatch import Dispatcher
from support import (
    TINY,
    TINY_CHOICES,
    assert_same_run,
    relative_distance,
    results_of,
    run_python,
    tiny_fit,
    validation,
)

AS_THE_COMMAND = {"scales": [10, 1], "log_every": 10, "checkpoint_every": 20}

A_GUEST = """
import logging, os, signal, sys
import jax, posjax

def state():
    root, handlers = logging.getLogger(), [signal.getsignal(n) for n in (2, 15)]
    ours, absl = logging.getLogger("posjax"), logging.getLogger("absl")
    logs = [(list(log.handlers), log.level, log.propagate) for log in (root, ours, absl)]
    return logs, handlers, sys.unraisablehook, {k: jax.config.values[k] for k in names}

os.chdir(sys.argv[1])
signal.signal(15, lambda *_: None)
names = list(jax.config.values)
before = state()
small = dict(n=2, num_layers=1, steps=4, train_samples=8, eval_samples=4, optimizer="sgd")
posjax.fit("sort", **small)
assert not os.listdir() and "orbax.checkpoint" not in sys.modules
posjax.fit("sort", workdir="run", **small)
posjax.load("run")
assert not [name for name in sys.modules if name.startswith("posjax.theory")]
assert state() == before, (state(), before)
logging.basicConfig(format="mine: %(message)s")
logging.warning("hello")
"""


def test_it_is_the_command_with_or_without_a_folder(finished_run, tmp_path):
    stored = tiny_fit("min", workdir=tmp_path, steps=60.0, clip_norm=1, **AS_THE_COMMAND)
    assert_same_run(tmp_path, finished_run)
    assert stored.results["config"] == results_of(finished_run)["config"]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    loaded, unstored = posjax.load(tmp_path), tiny_fit("cummin", **AS_THE_COMMAND)
    assert type(stored) is type(loaded) is posjax.Predictor
    assert stored.results == loaded.results == results_of(tmp_path)
    assert stored.history == loaded.history == unstored.history == list(map(json.loads, lines))
    assert unstored.results["metrics"] == stored.results["metrics"]
    np.testing.assert_array_equal(unstored([3, 1, 2]), loaded([3, 1, 2]))


def test_it_leaves_logging_signals_and_jax_as_they_were_and_imports_no_theory(tmp_path):
    _, err = run_python(A_GUEST, tmp_path)
    assert err.splitlines()[-1] == "mine: hello"
    assert all(line.startswith(("step 4/4", "the task has")) for line in err.splitlines()[:-1])


@pytest.fixture
def usual_ctrl_c():
    """Installs the default Ctrl-C handler, since a shell's background job ignores SIGINT."""
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


@pytest.mark.usefixtures("usual_ctrl_c")
def test_ctrl_c_saves_and_is_still_a_keyboard_interrupt(finished_run, tmp_path, monkeypatch):
    advance = Dispatcher.advance

    def interrupted(self, first_steps, num_steps):
        if first_steps == [20]:
            signal.raise_signal(signal.SIGINT)
        return advance(self, first_steps, num_steps)

    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt, match="saved at step 30; the same call resumes"):
            tiny_fit("cummin", workdir=tmp_path, **AS_THE_COMMAND)
        # With no workdir, nothing is saved, so there is no message.
        with pytest.raises(KeyboardInterrupt, match=r"^$"):
            tiny_fit("cummin", **AS_THE_COMMAND)
    assert posjax.load(tmp_path).results is None
    tiny_fit("cummin", workdir=tmp_path, **AS_THE_COMMAND)
    assert_same_run(tmp_path, finished_run)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "x64"])
def test_the_callers_mesh_or_float64_changes_nothing(kind, finished_run):
    if kind == "x64":
        context = jax.enable_x64(True)
    else:
        axes = (getattr(jax.sharding.AxisType, kind),)
        context = jax.set_mesh(jax.make_mesh((2,), ("data",), axes))
    with context:
        predictor = tiny_fit("cummin", **AS_THE_COMMAND)
        outputs = predictor([3, 1, 2]), posjax.load(finished_run)([3, 1, 2])
    assert predictor.results["metrics"] == results_of(finished_run)["metrics"]
    np.testing.assert_allclose(outputs, [posjax.load(finished_run)([3, 1, 2])] * 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "cumin"}, "task='cumin': unknown task"),
        ({"task": None}, "task is required"),
        ({"task": np.ones((2, 3))}, "task: got ndarray; must be a name"),
        ({"task": posjax.Task()}, "must be made by from_function"),
        ({"model": "lstm"}, "model='lstm': must be one of positional"),
        ({"model": posjax.LoopedTransformer}, "or a Linen or NNX module's instance"),
        ({"step": 5}, "step: unknown setting (nearest: steps)"),
        ({"in_features": 5}, "in_features: unknown setting"),
        ({"steps": "5"}, "steps='5': must be a whole number"),
        ({"steps": 2.5}, "steps=2.5: must be a whole number"),
        ({"steps": True}, "steps=True: must be a whole number"),
        ({"steps": None}, "steps=None: must be a whole number"),
        ({"residual": "false"}, "residual='false': must be True or False"),
        ({"scales": "1,2"}, "scales='1,2': must be a list"),
        ({"scales": [0.5]}, "scales: 0.5 lies inside"),
        ({"num_heads": 3}, "num_heads=3: must divide width=8"),
        ({"layout": "characters"}, "layout='characters': does not apply to task='cummin'"),
        ({"num_classes": 3}, "num_classes=3: the task fixes it at None"),
        ({"cpu_devices": 2}, "cpu_devices: sets up the whole process"),
        ({"tensorboard": True}, "tensorboard=True: needs a workdir"),
        ({"workdir": 5}, "workdir=5: must be a folder"),
        ({"init_from": "nowhere"}, "init_from: workdir='nowhere': holds no config.json"),
    ],
)
def test_an_error_names_the_argument_and_no_flag(arguments, message):
    with pytest.raises(ValueError, match=r"^((?!--).)*$") as refusal:
        posjax.fit(**TINY_CHOICES | arguments)
    assert message in str(refusal.value)


def test_a_finished_run_is_trained_further_from_its_folder(finished_run, tmp_path, refusal):
    sizes = [flag for flag in TINY if flag.split("=")[0] not in ("--task", "--n", "--width")]
    further = ["run", *sizes, f"--init_from={finished_run}"]
    assert main([*further, f"--workdir={tmp_path}"]) == 0
    before, after = posjax.load(finished_run), posjax.load(tmp_path)
    assert after.model == before.model
    assert after.history[0]["loss"] < before.history[0]["loss"] / 3
    assert validation(after, "mse") < validation(before, "mse")
    assert "holds another run" in refusal(*further, f"--workdir={finished_run}")
    assert "init_checksum" in refusal(*further, f"--init_from={tmp_path}", f"--workdir={tmp_path}")


def test_fine_tuning_starts_from_the_same_function_even_as_it_gains_biases(finished_run):
    source, lists = posjax.load(finished_run), np.float32([[3, 1, 2], [-1, 0, 1]])
    start = tiny_fit(lambda x: x + 1, init_from=source, steps=0)
    assert (source.model.network.use_bias, start.model.network.use_bias) == (False, True)
    np.testing.assert_allclose(start(lists), source(lists), atol=1e-5)


def test_biases_are_gained_by_what_the_task_does_and_not_by_its_name():
    source = tiny_fit(lambda x: x, steps=0)
    assert tiny_fit(lambda x: x + 1, init_from=source, steps=0).model.network.use_bias
    assert not tiny_fit("sort", init_from=source, steps=0).model.network.use_bias


def test_a_new_head_starts_afresh_and_other_misfits_are_refused(finished_run):
    source = posjax.load(finished_run)
    classifier = tiny_fit(np.argmin, num_classes=3, init_from=source, steps=0)
    ours, theirs = (p.variables["params"]["network"]["layer_0"] for p in (classifier, source))
    assert relative_distance(ours["out"]["kernel"], theirs["out"]["kernel"]) == 0
    assert classifier([3, 1, 2]).shape == (3,)
    for change, cause in [
        ({"n": 4}, "a network.layer_0.attention.key.kernel of"),
        ({"num_layers": 2}, "no network.layer_1"),
        ({"trials": 2}, "trials: would discard init_from"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tiny_fit("cummin", init_from=source, **change)


def test_a_users_own_task_is_not_guessed_from_its_name():
    source = tiny_fit(posjax.Task.from_function(np.sort, loss=lambda a, b: abs(a - b)), steps=0)
    with pytest.raises(ValueError, match="task is required"):
        posjax.fit(init_from=source)


@pytest.mark.slow
def test_an_exact_model_can_be_a_starting_point():
    start = tiny_fit("sort", init_from=posjax.theory.exact_model("sort", 3), steps=0)
    assert validation(start) < 1e-5
